"""The connection to Redis or Valkey: its URL, bounded waits, cluster redirects, and errors that hold no password."""

import re
import threading
import urllib.parse
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from kvfold.cache.store.tier import TierError, TierFullError
from kvfold.utils.errors import InputError

try:
    import redis
    from redis.backoff import NoBackoff
    from redis.retry import Retry
except ImportError:
    raise InputError("A store in Redis needs redis-py. Install kvfold with its redis extra.") from None

WAIT_SECONDS = 2.0

_SOCKET_SECONDS = 60.0  # it only ends a thread that was given up; `RedisClient.call` keeps the real deadlines
_BAD_URL = (
    "redis must be a URL such as redis://localhost:6379 or redis://user:password@host:6379/0, with only redis-py's "
    "options in its query, or start with rediss:// or unix://. In a password, write / as %2F, ? as %3F, # as %23, "
    "& as %26, % as %25 and brackets as %5B and %5D. The URL is not shown, as it may hold one."
)
_CAUSES = {
    redis.exceptions.ReadOnlyError: "it is a read-only replica",
    redis.exceptions.NoPermissionError: "its ACL forbids what kvfold needs",
    redis.exceptions.AuthenticationError: "it does not accept the URL's user and password",
    redis.exceptions.ClusterDownError: "its cluster is down",
    redis.exceptions.AskError: "its cluster is moving kvfold's hash slot",
    redis.exceptions.OutOfMemoryError: "it has reached its maxmemory",
}

T = TypeVar("T")


def _connection_options(url: str) -> dict[str, Any] | None:
    """Return redis-py's options for a URL, or None if it is malformed.

    An unescaped character in a password moves the rest of it into the host, the path, the query or the fragment.
    redis-py would ignore most of those and connect to another server, so each part is checked here.
    """
    try:
        parts = urllib.parse.urlsplit(url)
        urllib.parse.parse_qsl(parts.query, strict_parsing=bool(parts.query.strip("&")))
        is_sound: object
        if parts.scheme == "unix":
            is_sound = parts.path and "password=" not in parts.path and not (parts.netloc and "@" in parts.path)
        else:
            is_sound = re.fullmatch(r"[\w.:%-]*", parts.hostname or "") and re.fullmatch(r"[/0-9]*", parts.path)
        options: dict[str, Any] = {"socket_timeout": _SOCKET_SECONDS, "socket_connect_timeout": WAIT_SECONDS}
        options["protocol"] = 2
        options |= redis.connection.parse_url(url) | {"retry": Retry(NoBackoff(), 0), "decode_responses": False}
        options["protocol"] = int(options["protocol"])
        redis.ConnectionPool(**options).make_connection()  # refuses unknown options
    except (ValueError, TypeError, AttributeError, redis.RedisError):
        return None
    return options if is_sound and "#" not in url else None


class RedisClient:
    """Runs calls on the server that has kvfold's keys. It connects on first use."""

    def __init__(self, url: str) -> None:
        # Raised outside any handler, because the parser's own errors quote parts of the URL.
        if not (options := _connection_options(url)):
            raise InputError(_BAD_URL)
        parts = urllib.parse.urlsplit(url)
        self.where = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self._options = options
        self._client = self._first_client = self._make_client()

    def _make_client(self, **address: Any) -> Any:
        return redis.Redis(connection_pool=redis.ConnectionPool(**(self._options | address)))

    def call(self, function: Callable[[Any], T], extra_seconds: float = 0.0) -> T:
        """Return `function(client)`, or raise `TierError` if it fails or takes too long.

        It runs in a thread, because no socket timeout bounds a trickle or the look-up of a name.
        """
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(self._follow_redirect(function))
            except Exception as error:  # redis-py passes on those of sockets, TLS and its parser too
                outcome.set_exception(self._failure(error))

        try:
            threading.Thread(target=run, daemon=True).start()
        except RuntimeError:  # the interpreter is ending
            run()
        try:
            return outcome.result(WAIT_SECONDS + extra_seconds)
        except TimeoutError:
            self.close()  # which ends the thread
            raise TierError("it does not answer in time") from None

    def _follow_redirect(self, function: Callable[[Any], T]) -> T:
        """All of kvfold's keys have one hash tag, so in a cluster they are on one node, which any other node names."""
        try:
            return function(self._client)
        except redis.exceptions.MovedError as moved:
            if "path" in self._options:
                raise TierError("it is a node of a cluster, which needs a redis:// or rediss:// URL") from None
            self._client = self._make_client(host=moved.host or self._options.get("host"), port=moved.port)
            return function(self._client)
        except (redis.ConnectionError, redis.TimeoutError):
            self._client = self._first_client  # which knows the successor of a node that has failed
            raise

    def _failure(self, error: Exception) -> TierError:
        # A server quotes the arguments of a command that it does not know, and a pipeline those of one that fails.
        text = str(error).partition(", with args")[0].rpartition("caused error: ")[2].partition(" script: ")[0]
        if password := self._options.get("password"):
            text = text.replace(password, "***")
        text = text.strip(". ") or type(error).__name__
        cause = next((f"{cause} ({text})" for kind, cause in _CAUSES.items() if isinstance(error, kind)), text)
        failure = (TierFullError if isinstance(error, redis.exceptions.OutOfMemoryError) else TierError)(cause)
        failure.is_refusal = isinstance(error, redis.ResponseError)
        return failure

    def close(self) -> None:
        """Drop every connection. A later call makes a new one."""
        clients, self._client = {self._client, self._first_client}, self._first_client
        for client in clients:
            client.connection_pool.disconnect()
