"""Starts a server for a benchmark, or for an example of the manual."""

import contextlib
import os
import socket
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence

_START_SECONDS = 600


@contextlib.contextmanager
def started(command: Sequence[object], environment: dict[str, str]) -> Iterator[tuple[str, int]]:
    """Run a server on a free port of loopback. Yields its address and its process id, once it is ready."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{(port := probe.getsockname()[1])}"
    words = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words, stdout=log, stderr=log, env=os.environ | environment) as process,
    ):
        try:
            deadline = time.monotonic() + _START_SECONDS
            while process.poll() is None and time.monotonic() < deadline:
                with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health"):
                    break
                time.sleep(0.1)
            else:
                log.seek(0)
                raise SystemExit(f"The server has not become ready. Its log:\n{log.read()}")
            yield url, process.pid
        finally:
            process.terminate()
