"""Keeps web pages of other sites away from a server on loopback, which often has no key."""

import ipaddress
import re
from collections.abc import Iterable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from kvfold.server.errors import ApiError
from kvfold.utils.errors import InputError

_HOST = r"(?:\[(?P<address>[0-9a-f:.]+)\]|(?P<name>[a-z0-9_.-]+))(?::[0-9]{0,5})?"
_AUTHORITY, _ORIGIN = re.compile(_HOST), re.compile(rf"[a-z][a-z0-9+.-]*://{_HOST}")
_DEFAULT_PORT = re.compile(r"(http://.*):80|(https://.*):443")
_ANY = "*"


def _host_of(text: str, pattern: re.Pattern[str] = _AUTHORITY) -> str | None:
    match = pattern.fullmatch(text.lower())
    return match and (match["address"] or match["name"].removesuffix("."))


def is_local(host: str) -> bool:
    """Whether the name or address stands for this machine, whatever DNS says."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    address = getattr(address, "ipv4_mapped", None) or address
    return address.is_loopback or address.is_unspecified


class Origins:
    """The hosts and origins that a server accepts: those of this machine, and the ones that the user has allowed."""

    def __init__(self, allow_host: Iterable[str] = (), allow_origin: Iterable[str] = ()) -> None:
        self.is_enforced: bool | None = None
        """Whether the listener is on loopback. With None, as under Ray Serve, each connection's address decides."""
        self._hosts, self._origins = set[str](), set[str]()
        for text in allow_host:
            if not (host := text if text == _ANY else _host_of(text)):
                raise InputError(f"--allow-host takes a name such as llm.example.com, or '*', not {text!r}.")
            self._hosts.add(host)
        for text in allow_origin:
            origin = text.lower().removesuffix("/")
            if origin not in (_ANY, "null") and not _ORIGIN.fullmatch(origin):
                raise InputError(
                    f"--allow-origin takes an origin such as https://app.example.com, or '*', not {text!r}."
                )
            # Browsers leave a default port out.
            short = _DEFAULT_PORT.fullmatch(origin)
            self._origins.add(short[1] or short[2] if short else origin)

    def allows_host(self, header: str) -> bool:
        host = _host_of(header)
        return _ANY in self._hosts or (host is not None and (host in self._hosts or is_local(host)))

    def is_named(self, origin: str) -> bool:
        return bool(self._origins & {_ANY, origin.lower()})

    def allows_origin(self, header: str) -> bool:
        host = _host_of(header, _ORIGIN)
        return self.is_named(header) or (host is not None and is_local(host))

    def refusal(self, scope: Scope) -> ApiError | None:
        is_enforced = self.is_enforced
        if is_enforced is None:
            is_enforced = not scope.get("server") or is_local(scope["server"][0])
        if not is_enforced:
            return None
        headers = Headers(scope=scope)
        for name, allows in (("host", self.allows_host), ("origin", self.allows_origin)):
            for value in headers.getlist(name):
                if not allows(value):
                    message = (
                        f"This server listens on loopback, and refuses the {name.title()} {value[:100]!r}. "
                        f"If that is yours, start the server with --allow-{name}."
                    )
                    return ApiError(403, message, code=f"{name}_not_allowed")
        return None


class OriginGuard(CORSMiddleware):
    """Refuses foreign requests on every route, and adds the CORS headers that let pages of named origins read."""

    def __init__(self, app: ASGIApp, origins: Origins) -> None:
        super().__init__(app, allow_methods=["GET", "HEAD", "POST", "DELETE"], allow_headers=["*"])
        self._origins = origins

    def is_allowed_origin(self, origin: str) -> bool:
        return self._origins.is_named(origin)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and (refusal := self._origins.refusal(scope)):
            await refusal.response(scope["path"])(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)
