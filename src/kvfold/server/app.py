"""The HTTP routes."""

import hmac
import logging
import time
from collections.abc import Callable, Iterable
from pathlib import PurePath

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvfold.engine.engine import Engine
from kvfold.server.backend import Backend, LocalBackend
from kvfold.server.budget import REQUEST_MEMORY, RequestMemory, RequestMemoryBudget
from kvfold.server.choices import Json
from kvfold.server.errors import CLIENT_LEFT, ApiError
from kvfold.server.metrics import Metrics
from kvfold.server.openai_request import OpenAIRequest
from kvfold.server.origins import OriginGuard, Origins
from kvfold.server.responses import CompletionResponse
from kvfold.server.schema import ChatBody, CompletionBody
from kvfold.server.token_bytes import TokenBytes
from kvfold.server.uploads import Uploads
from kvfold.server.workers import WorkerThreads
from kvfold.utils.errors import Error, log_failure

_log = logging.getLogger("kvfold")

_Parse = Callable[[bytearray], ChatBody | CompletionBody]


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
    ) -> None:
        self.model, self._api_key, self.origins = model, api_key, Origins(allow_host, allow_origin)
        self._uploads, self._workers = Uploads(max_body_bytes), WorkerThreads()
        self._budget = RequestMemoryBudget(request_memory or REQUEST_MEMORY)
        self._created, self.is_draining = int(time.time()), False
        self._backend: Backend | None = None
        self._metrics = Metrics(lambda: self._backend)
        routes = FastAPI(openapi_url=None, redirect_slashes=False)
        routes.api_route("/health", methods=["GET", "HEAD"])(self._health)
        routes.get("/metrics")(self._report)
        routes.get("/v1/models")(self._models)
        routes.get("/v1/models/{name:path}")(self._one_model)
        routes.post("/v1/completions")(self._complete)
        routes.post("/v1/chat/completions")(self._chat)
        for kind in (ApiError, Error, HTTPException, Exception):
            routes.add_exception_handler(kind, _refuse)
        self.app: ASGIApp = _Logged(OriginGuard(routes, self.origins), self._metrics)

    def attach(self, given: Engine | Backend) -> Backend:
        backend = LocalBackend(given) if isinstance(given, Engine) else given
        self._token_bytes = TokenBytes(backend.tokenizer)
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
        if self._api_key and not (
            scheme.lower() == "bearer" and hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
        ):
            raise ApiError(401, "Send the server's API key as 'Authorization: Bearer KEY'.", code="invalid_api_key")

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

    async def _complete(self, http: HttpRequest) -> Response:
        return await self._answer(http, CompletionBody.parse)

    async def _chat(self, http: HttpRequest) -> Response:
        return await self._answer(http, ChatBody.parse)

    async def _answer(self, http: HttpRequest, parse: _Parse) -> Response:
        self._check_key(http)
        backend = self._ready()
        async with self._uploads.body_of(http) as data:
            prepared = await self._workers.prepare(lambda: self._prepare(backend, parse, data), len(data))
        if isinstance(prepared, Response):
            return prepared
        api_request, usage = prepared
        self._budget.admit(usage)
        try:
            await self._ready().accept(api_request.sequences, is_streamed=api_request.body.stream)
        except BaseException:
            self._budget.release(usage)
            raise
        return CompletionResponse(api_request, usage, self._budget, self._workers)

    def _prepare(
        self, backend: Backend, parse: _Parse, data: bytearray
    ) -> tuple[OpenAIRequest, RequestMemory] | Response:
        """Parse and tokenise a body. An error is returned, since a traceback would keep the parsed body alive."""
        try:
            body, usage = parse(data), RequestMemory(backend.input_processor, len(data))
            self._check_model(body.model)
            api_request = OpenAIRequest(self.model, body, usage, self._token_bytes)
            body.forget_prompts()
            return api_request, usage
        except (ApiError, Error) as error:
            return ApiError.of(error).response


async def _refuse(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        response = ApiError(error.status_code, f"{error.detail}: {http.method} {http.url.path:.200}.").response
        response.headers.update(error.headers or {})
        return response
    return ApiError.of(error).response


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
