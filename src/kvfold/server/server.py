"""Runs the server until a signal ends it."""

import contextlib
import functools
import gc
import ipaddress
import logging
import resource
import signal
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

import uvicorn

from kvfold.engine.engine import Engine
from kvfold.server.app import Service
from kvfold.server.backend import Backend
from kvfold.server.connections import KEEP_ALIVE_SECONDS, MOST_CONNECTIONS, Connection
from kvfold.utils.errors import Error
from kvfold.utils.garbage import freeze_objects

_log = logging.getLogger("kvfold")
_POLL_SECONDS = 0.05
_LAST_WRITES_SECONDS = 3
_FILE_DESCRIPTORS = 4 * MOST_CONNECTIONS


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def is_loopback(listener: socket.socket) -> bool:
    address = ipaddress.ip_address(listener.getsockname()[0])
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


@contextlib.contextmanager
def answering(service: Service, listener: socket.socket) -> Iterator[None]:
    """Serve HTTP from a background thread for the duration of the block."""
    service.origins.is_enforced = is_loopback(listener)
    protocol: Any = functools.partial(Connection, waiting={})
    config = uvicorn.Config(
        service.app,
        http=protocol,
        log_config=None,
        log_level="critical",
        access_log=False,
        lifespan="off",
        ws="none",
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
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


def serve(
    service: Service, listener: socket.socket, starting: AbstractContextManager[Engine | Backend], drain_seconds: float
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then let the requests finish. A second signal cancels them."""
    signals: list[int] = []
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < _FILE_DESCRIPTORS:  # often 1,024
        raised = min(_FILE_DESCRIPTORS, hard) if hard >= 0 else _FILE_DESCRIPTORS
        resource.setrlimit(resource.RLIMIT_NOFILE, (raised, hard))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that what has been started so far is stopped
    with answering(service, listener), starting as started:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda number, frame: signals.append(number))
        # Otherwise each full collection stops every thread while it walks the objects of torch and transformers.
        gc.collect()
        freeze_objects()
        if isinstance(started, Engine):
            started.input_processor.warm_up()
        backend = service.attach(started)
        _log.info("Serving %s at %s/v1, with %s", service.model, address_of(listener), backend.describe())
        while not signals and not backend.failure:
            time.sleep(_POLL_SECONDS)
        service.is_draining, deadline = True, time.monotonic() + drain_seconds
        backend.drain()
        _log.info("Shutting down, with %d requests to finish", backend.unfinished)
        while backend.unfinished and len(signals) == 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        backend.close()
        if backend.failure:
            raise Error(f"The engine has stopped with {type(backend.failure).__name__}.")
