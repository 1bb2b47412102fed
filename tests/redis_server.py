import contextlib
import shutil
import socket
import subprocess
import threading
import time

import pytest
import redis


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


class Server:
    """A real Redis server for one test, on loopback. The options are those of redis-server."""

    def __init__(self, directory, *options):
        self.port = free_port()
        self.url, self._directory = f"redis://127.0.0.1:{self.port}", directory
        self._options = [str(option) for option in options]
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not program:
            pytest.skip("redis-server is not installed")
        options = "--port", str(self.port), "--bind", "127.0.0.1", "--save", "", "--dir", self._directory
        self.process = subprocess.Popen([program, *options, *self._options], stdout=subprocess.DEVNULL)
        for _ in range(1000):
            with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
                return
            time.sleep(0.01)
        pytest.fail("redis-server did not start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def entries(self):
        return [key for key in self.client.scan_iter() if len(key) > 64]


@contextlib.contextmanager
def throttled(server, bytes_a_second):
    """Yield the URL of a proxy that passes data to and from the server no faster than this."""

    def pump(source, sink):
        with contextlib.suppress(OSError), source:
            due = 0.0
            while data := source.recv(1 << 18):
                due = max(due, time.monotonic() - 0.05) + len(data) / bytes_a_second
                time.sleep(max(due - time.monotonic(), 0))
                sink.sendall(data)
            sink.shutdown(socket.SHUT_RDWR)

    def accept():
        with contextlib.suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(("127.0.0.1", server.port))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"redis://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)
