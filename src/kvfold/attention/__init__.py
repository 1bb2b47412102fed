"""What a query reads. Each class is the recipe part of the same name."""

from kvfold.attention.quest import Quest

__all__ = ["Quest"]
