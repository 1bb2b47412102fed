"""Runs the server until a signal ends it."""

import contextlib
import ipaddress
import logging
import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator

import uvicorn

from kvfold.errors import Error
from kvfold.serving.engine import Engine
from kvfold.serving.http.app import Service
from kvfold.sizes import format_size

_log = logging.getLogger("kvfold")
_POLL_SECONDS = 0.05
_LAST_WRITES_SECONDS = 3
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep theirs, so that none is closed just as it is used


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


@contextlib.contextmanager
def answering(service: Service, listener: socket.socket) -> Iterator[None]:
    """HTTP is served from a thread of its own meanwhile."""
    config = uvicorn.Config(
        service.app,
        log_config=None,
        log_level="critical",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_LAST_WRITES_SECONDS,
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="kvfold-http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()


def serve(service: Service, listener: socket.socket, start: Callable[[], Engine], drain_seconds: float) -> None:
    """The first SIGTERM or Ctrl-C lets the requests finish, and a second one does not."""
    signals: list[int] = []
    with answering(service, listener), start() as engine:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, frame: signals.append(number))
        service.attach(engine)
        stats = engine.stats()
        _log.info(
            "Serving %s at %s/v1, with %s in %s, policy %s, kernel %s",
            *(service.model, address_of(listener), engine.recipe, format_size(stats.kv_memory)),
            *(engine.policy, stats.kernel),
        )
        while not signals and not engine._loop.failure:
            time.sleep(_POLL_SECONDS)
        service.is_draining, deadline, stats = True, time.monotonic() + drain_seconds, engine.stats()
        engine._loop.runner.policy.is_flushing = True
        _log.info("Shutting down, with %d requests to finish", stats.running + stats.waiting)
        while stats.running + stats.waiting and len(signals) == 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            stats = engine.stats()
        engine.close(0)
        if engine._loop.failure:
            raise Error(f"The engine has stopped with {type(engine._loop.failure).__name__}.")
