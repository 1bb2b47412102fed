"""Errors in OpenAI's shape, and in Anthropic's."""

from typing import Any

from starlette.responses import JSONResponse

from kvfold.utils.errors import CacheFullError, ContextLengthError, Error, InputError, QueueFullError

CLIENT_LEFT = 499

_RETRY_SECONDS = "1"
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {403: "permission_error", 404: "not_found_error", 413: "request_too_large"}
_ANTHROPIC_TYPES |= {500: "api_error", 503: "overloaded_error"}
# LiteLLM, LangChain and Claude Code each know an overflow by some of these words, and then shorten their history.
_OVERFLOW = "The prompt is too long: this model's maximum context length is exceeded."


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
            return cls(400, f"{_OVERFLOW} {error}", code="context_length_exceeded")
        if isinstance(error, InputError):
            return cls(400, str(error), param=getattr(error, "option", None))
        return cls(500, str(error) if isinstance(error, Error) else f"The request failed with {type(error).__name__}.")

    @property
    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message, param = (text and text.encode(errors="replace").decode() for text in (str(self), self.param))
        return {"error": {"message": message, "type": kind, "param": param, "code": self.code}}

    @property
    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.body["error"]["message"]}}

    def response(self, path: str) -> JSONResponse:
        """Return the error in the shape of the API that `path` belongs to."""
        headers = {"Retry-After": _RETRY_SECONDS} if self.status in (429, 503) else {}
        headers |= {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        headers |= {"Connection": "close"} if self.status == 408 else {}
        return JSONResponse(self.anthropic_body if path.startswith("/v1/messages") else self.body, self.status, headers)
