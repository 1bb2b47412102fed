"""A real server and a client in one process, for benchmarks."""

import contextlib
import http.client
import json
import socket
import time
from collections.abc import Iterator
from typing import Any

from kvfold.engine.engine import Engine
from kvfold.server.app import Service
from kvfold.server.server import answering
from kvfold.utils.errors import Error

_MOST_BODY_BYTES = 1 << 26


class Client:
    def __init__(self, port: int) -> None:
        self._port = port

    def events(self, path: str, **body: Any) -> Iterator[dict[str, Any]]:
        body |= {"temperature": 0, "stream": True, "stream_options": {"include_usage": True}}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as connection:
            connection.request("POST", path, json.dumps(body))
            response = connection.getresponse()
            lines = (line[6:] for line in response if line.startswith(b"data: {"))
            for event in map(json.loads, lines if response.status == http.HTTPStatus.OK else [response.read()]):
                if "error" in event:
                    raise Error(event["error"]["message"])
                yield event

    def __call__(self, prompt: list[int], output_tokens: int) -> list[float]:
        """Generate exactly `output_tokens` tokens, and return the time at which each chunk arrived."""
        events = self.events("/v1/completions", prompt=prompt, max_tokens=output_tokens, ignore_eos=True)
        return [time.perf_counter() for event in events if event["choices"]]


@contextlib.contextmanager
def served(engine: Engine) -> Iterator[Client]:
    """Serve an engine on a free port, and close the engine at the end."""
    service = Service("model", None, _MOST_BODY_BYTES)
    with socket.create_server(("127.0.0.1", 0)) as listener, answering(service, listener), engine:
        service.attach(engine)
        yield Client(listener.getsockname()[1])
