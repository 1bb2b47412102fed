import contextlib
import shutil
import socket
import subprocess
import time

import pytest
import redis


class Server:
    """A real Redis of the test's own, on loopback."""

    def __init__(self, directory):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url, self._directory = f"redis://127.0.0.1:{self.port}", directory
        self.client = redis.Redis.from_url(self.url)

    def start(self):
        program = shutil.which("redis-server") or shutil.which("valkey-server")
        if not program:
            pytest.skip("redis-server is not installed")
        options = "--port", str(self.port), "--bind", "127.0.0.1", "--save", "", "--dir", self._directory
        self.process = subprocess.Popen([program, *options], stdout=subprocess.DEVNULL)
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
