"""Errors in OpenAI's shape."""

from typing import Any

from starlette.responses import JSONResponse

from kvfold.utils.errors import CacheFullError, ContextLengthError, Error, InputError, QueueFullError

CLIENT_LEFT = 499

_RETRY_SECONDS = "1"
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> "ApiError":
        if isinstance(error, ApiError):
            return error
        if isinstance(error, QueueFullError):
            return cls(429, str(error), code="queue_full")
        if isinstance(error, ContextLengthError | CacheFullError):
            return cls(400, str(error), code="context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error), param=getattr(error, "option", None))
        return cls(500, str(error) if isinstance(error, Error) else f"The request failed with {type(error).__name__}.")

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    @property
    def response(self) -> JSONResponse:
        headers = {"Retry-After": _RETRY_SECONDS} if self.status in (429, 503) else {}
        headers |= {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        headers |= {"Connection": "close"} if self.status == 408 else {}
        return JSONResponse(self.body, self.status, headers)
