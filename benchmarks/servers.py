"""Starts a server for a benchmark: kvfold's or llama.cpp's."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator

PEER_WEIGHTS = {"q4": "Q4_0", "q8": "Q8_0"}


@contextlib.contextmanager
def started(*command: object, environment: dict[str, str] | None = None) -> Iterator[str]:
    """Run a server on a free port of loopback, and yield its address once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | (environment or {})) as process,
    ):
        try:
            while process.poll() is None:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.2)
            else:
                log.seek(0)
                raise SystemExit(log.read())
            yield url
        finally:
            process.terminate()
