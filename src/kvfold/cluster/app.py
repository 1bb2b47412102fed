"""`serve run kvfold.cluster.app:build model=... replicas=2`"""

from kvfold.server.cluster.app import build

__all__ = ["build"]
