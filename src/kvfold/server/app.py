"""The HTTP routes."""

import functools
import hmac
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from pathlib import PurePath
from typing import Any, TypeVar

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfold.engine.engine import Engine
from kvfold.engine.sampling_params import check_effort
from kvfold.server.apis import openapi
from kvfold.server.apis.anthropic import MessagesBody
from kvfold.server.apis.base import Context, GenerationBody, Json, Reply, UnknownFields
from kvfold.server.apis.chat import ChatBody
from kvfold.server.apis.completions import CompletionBody
from kvfold.server.apis.responses import ResponsesBody
from kvfold.server.apis.tokens import CountTokensBody, DetokenizeBody, TokenBody, TokenizeBody
from kvfold.server.backend import Backend, LocalBackend
from kvfold.server.budget import REQUEST_MEMORY, RequestMemory, RequestMemoryBudget
from kvfold.server.errors import CLIENT_LEFT, ApiError
from kvfold.server.generation import Generation
from kvfold.server.metrics import Metrics
from kvfold.server.origins import OriginGuard, Origins
from kvfold.server.sending import GenerationResponse
from kvfold.server.token_bytes import TokenBytes
from kvfold.server.uploads import Uploads
from kvfold.server.workers import WorkerThreads
from kvfold.utils.errors import Error, log_failure

_log = logging.getLogger("kvfold")

T = TypeVar("T")

_GENERATION_ROUTES: dict[str, type[GenerationBody]] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
_TOKEN_ROUTES: dict[str, type[TokenBody]] = {
    "/v1/messages/count_tokens": CountTokensBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}


class Service:
    """The ASGI application. It responds with 503 until `attach` gives it an engine."""

    def __init__(
        self,
        model: str,
        api_key: str | None,
        max_body_bytes: int,
        *,
        allow_host: Iterable[str] = (),
        allow_origin: Iterable[str] = (),
        request_memory: int | None = None,
        reasoning_effort: str | None = None,
    ) -> None:
        check_effort(reasoning_effort)
        self._reasoning_effort = reasoning_effort
        self.model, self._api_key, self.origins = model, api_key, Origins(allow_host, allow_origin)
        self._uploads, self._workers = Uploads(max_body_bytes), WorkerThreads()
        self._budget = RequestMemoryBudget(request_memory or REQUEST_MEMORY)
        self._created, self.is_draining = int(time.time()), False
        self._backend: Backend | None = None
        self._metrics = Metrics(lambda: self._backend)
        routes = FastAPI(openapi_url=None, redirect_slashes=False)
        routes.get("/health")(self._health)
        routes.head("/health", include_in_schema=False)(self._health)
        routes.get("/metrics")(self._report)
        routes.get("/v1/models")(self._models)
        routes.get("/v1/models/{name:path}")(self._one_model)
        routes.get("/v1/responses/{response_id}")(self._get_response)
        routes.delete("/v1/responses/{response_id}")(self._delete_response)
        for path, body in _GENERATION_ROUTES.items():
            routes.post(path, name=PurePath(path).name)(_route(self._generate, body))
        for path, token_body in _TOKEN_ROUTES.items():
            routes.post(path, name=PurePath(path).name)(_route(self._tokenize, token_body))
        description = functools.cache(lambda: openapi.describe(routes, {**_GENERATION_ROUTES, **_TOKEN_ROUTES}))
        routes.get("/openapi.json", include_in_schema=False)(lambda: JSONResponse(description()))
        for kind in (ApiError, Error, HTTPException, Exception):
            routes.add_exception_handler(kind, _refuse)
        self.app: ASGIApp = _Logged(OriginGuard(routes, self.origins), self._metrics)

    def attach(self, given: Engine | Backend) -> Backend:
        backend = LocalBackend(given) if isinstance(given, Engine) else given
        self._context = Context(self.model, TokenBytes(backend.tokenizer), UnknownFields(), self._reasoning_effort)
        backend.report_latencies(self._metrics.observe)
        self._backend = backend
        return backend

    def _ready(self) -> Backend:
        if self._backend is None:
            raise ApiError(503, "The model is still loading.")
        if self.is_draining or self._backend.failure:
            raise ApiError(503, "The server is shutting down.")
        return self._backend

    async def _health(self) -> Response:
        if not self._ready().is_available:
            raise ApiError(503, "No replica is running. They are being started again.")
        return JSONResponse({"status": "ok"})

    async def _report(self) -> Response:
        return Response(generate_latest(self._metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def _check_key(self, http: HttpRequest) -> None:
        scheme, _, key = http.headers.get("authorization", "").partition(" ")
        given = key if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", "")
        if self._api_key and not any(
            hmac.compare_digest(text.strip().encode("latin-1"), self._api_key.encode()) for text in given
        ):
            message = "Send the server's API key as 'Authorization: Bearer KEY' or as 'x-api-key: KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    def _check_model(self, name: str | None) -> None:
        if name not in (None, "", self.model, PurePath(self.model).name):
            message = f"This server has the model '{self.model}', and no '{name:.200}'."
            raise ApiError(404, message, param="model", code="model_not_found")

    def _describe(self) -> Json:
        about = {"id": self.model, "object": "model", "created": self._created, "owned_by": "kvfold"}
        return {**about, "max_model_len": self._ready().max_model_len}

    async def _models(self, http: HttpRequest) -> Response:
        self._check_key(http)
        return JSONResponse({"object": "list", "data": [self._describe()]})

    async def _one_model(self, http: HttpRequest, name: str) -> Response:
        self._check_key(http)
        self._check_model(name)
        return JSONResponse(self._describe())

    async def _get_response(self, http: HttpRequest, response_id: str, cache_salt: str = "") -> Response:
        self._check_key(http)
        self._ready()
        return JSONResponse(self._context.responses.get(response_id, cache_salt).body)

    async def _delete_response(self, http: HttpRequest, response_id: str, cache_salt: str = "") -> Response:
        self._check_key(http)
        self._ready()
        self._context.responses.delete(response_id, cache_salt)
        return JSONResponse({"id": response_id, "object": "response", "deleted": True})

    async def _tokenize(self, http: HttpRequest, kind: type[TokenBody]) -> Response:
        self._check_key(http)
        prompts = self._ready().input_processor.prompts

        def answer(data: bytearray) -> Response:
            body = kind.parse(data, self._context)
            self._check_model(body.model)
            return JSONResponse(body.answer(prompts, self._context))

        async with self._uploads.body_of(http) as data:
            return _raised(await self._workers.prepare(_caught(answer, data), len(data)))

    async def _generate(self, http: HttpRequest, kind: type[GenerationBody]) -> Response:
        self._check_key(http)
        backend = self._ready()
        async with self._uploads.body_of(http) as data:
            usage = RequestMemory(backend.input_processor, len(data))
            reply = _raised(await self._workers.prepare(_caught(self._prepare, kind, data, usage), len(data)))
            if not isinstance(reply, Reply):
                reply = _raised(await self._workers.compile(_caught(reply)))
        self._budget.admit(usage)
        try:
            await self._ready().accept(reply.generation.sequences, is_streamed=reply.is_streamed)
        except BaseException:
            self._budget.release(usage)
            raise
        return GenerationResponse(reply, usage, self._budget, self._workers)

    def _prepare(
        self, kind: type[GenerationBody], data: bytearray, usage: RequestMemory
    ) -> Reply | Callable[[], Reply]:
        """Parse and tokenise a body. If it has a grammar to compile, return the rest of the work instead."""
        body = kind.parse(data, self._context)
        self._check_model(body.model)
        request = body.request(self._context)
        usage.add_body(body.stored_bytes)
        encoded = request.encode(usage.prompts)

        def finish() -> Reply:
            return body.reply(Generation(request, encoded, usage), self._context)

        return finish if request.params.needs_grammar else finish()


def _route(handler: Callable[..., Awaitable[Response]], kind: type) -> Callable[[HttpRequest], Awaitable[Response]]:
    async def route(http: HttpRequest) -> Response:
        return await handler(http, kind)

    return route


def _caught(work: Callable[..., T], *arguments: Any) -> Callable[[], T | ApiError]:
    """Make `work` return a copy of its error, since a traceback would keep the parsed body alive."""

    def run() -> T | ApiError:
        try:
            return work(*arguments)
        except (ApiError, Error) as error:
            refusal = ApiError.of(error)
            return ApiError(refusal.status, str(refusal), param=refusal.param, code=refusal.code)

    return run


def _raised(result: T | ApiError) -> T:
    if isinstance(result, ApiError):
        raise result
    return result


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path:.200}.")
        response = refusal.response(http.url.path)
        response.headers.update(error.headers or {})
        return response
    return ApiError.of(error).response(http.url.path)


class _Logged:
    """Middleware that logs a line for each API call, with nothing in it that the client wrote."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began, status, is_whole = time.monotonic(), CLIENT_LEFT, False

        async def watch(message: Message) -> None:
            nonlocal status, is_whole
            status = message.get("status", status)
            is_whole = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            await self._app(scope, receive, watch)
        except Exception as error:  # the client has already got a 500
            log_failure(error)
        if scope["path"].startswith("/v1"):
            status = status if is_whole else CLIENT_LEFT
            self._metrics.responses.labels(status).inc()
            route = getattr(scope.get("route"), "path", "(no route)")
            _log.info("%s %d %.2f s", route, status, time.monotonic() - began)
