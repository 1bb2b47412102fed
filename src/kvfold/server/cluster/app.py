"""The cluster as a Ray Serve application: `serve run kvfold.cluster.app:build model=... replicas=2`."""

import asyncio
import dataclasses
import os
import typing
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kvfold.engine.settings import SIZE_OPTIONS, EngineSettings
from kvfold.methods.recipe import DEFAULT_RECIPE, Recipe
from kvfold.server.cluster.replica import Replica, listen_on_the_node_alone
from kvfold.server.cluster.settings import ClusterSettings
from kvfold.utils.errors import InputError, first_invalid_field, suggest
from kvfold.utils.sizes import parse_size

_ONGOING = 1 << 20  # no limit in Serve, since the engine has the queue and `max_waiting`
_QUIET = {"enable_access_log": False, "log_level": "WARNING"}
_FRONT: dict[str, Any] = {"served_name": None, "api_key": None, "max_body": "8MiB", "request_memory": None}
_FRONT |= {"allow_host": None, "allow_origin": None, "reasoning_effort": None}


def replicas_of(settings: ClusterSettings) -> list[serve.Application]:
    """Make a deployment for each replica, so that the router can address it by name, also after a restart."""
    resources = {"num_cpus": settings.replica_cpus or 1, "num_gpus": int(settings.engine.device.startswith("cuda"))}
    deployment = serve.deployment(
        Replica,
        max_ongoing_requests=_ONGOING,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=30,
        logging_config=_QUIET,
        ray_actor_options=resources,
    )
    engine, names = dataclasses.asdict(settings.engine), settings.names
    return [deployment.options(name=name).bind(engine, len(names)) for name in names]


class _Delegated(Response):
    def __init__(self, app: ASGIApp) -> None:
        super().__init__()
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._app(scope, receive, send)


class Ingress:
    def __init__(self, settings: ClusterSettings, front: dict[str, Any], *handles: DeploymentHandle[Any]) -> None:
        from kvfold.server.app import Service
        from kvfold.server.cluster.gateway import Gateway

        listen_on_the_node_alone()
        key = front["api_key"] or os.environ.get("KVFOLD_API_KEY")
        options = {name: front[name] for name in ("allow_host", "allow_origin", "request_memory", "reasoning_effort")}
        self._service = Service(front["served_name"] or settings.engine.model, key, front["max_body"], **options)
        self._gateway = Gateway(settings, list(handles))
        self._gateway.wait_until_ready()
        self._service.attach(self._gateway)

    async def __call__(self, request: Request) -> Response:
        return _Delegated(self._service.app)

    async def __del__(self) -> None:
        await asyncio.to_thread(self._gateway.close)


def build(arguments: Mapping[str, Any]) -> serve.Application:
    """Build the application. The arguments are `model` and the options of `kvfold serve`, with underscores."""
    given = {name.replace("-", "_"): value for name, value in arguments.items()}
    front = {name: given.pop(name, default) for name, default in _FRONT.items()}
    front["max_body"] = parse_size(front["max_body"], "max_body")
    front["request_memory"] = front["request_memory"] and parse_size(front["request_memory"], "request_memory")
    for name in ("allow_host", "allow_origin"):
        front[name] = front[name].split(",") if isinstance(front[name], str) else front[name] or []
    front["api_key"] = front["api_key"] and str(front["api_key"])
    if "model" not in given:
        raise InputError("Give the model, as in: serve run kvfold.cluster.app:build model=NAME replicas=2")
    kinds = [typing.get_type_hints(config) for config in (EngineSettings, ClusterSettings)]
    known = [*_FRONT, *(name for hints in kinds for name in hints if name != "engine")]
    for name in given.keys() - known:
        raise InputError(f"There is no argument '{name}'. {suggest(name, known)}")
    engine, cluster = (
        {name: _parsed(name, hints[name], given[name]) for name in given.keys() & hints} for hints in kinds
    )
    Recipe.parse(engine.get("recipe", DEFAULT_RECIPE))
    if not cluster.keys() & {"prefill_replicas", "decode_replicas"}:
        cluster.setdefault("replicas", 1)
    settings = ClusterSettings(engine=EngineSettings(**engine), **cluster)
    options: dict[str, Any] = {
        "max_ongoing_requests": _ONGOING,
        "logging_config": _QUIET,
        "ray_actor_options": {"num_cpus": 0},
    }
    ingress: Any = serve.deployment(Ingress, name="gateway", **options)
    application: serve.Application = ingress.bind(settings, front, *replicas_of(settings))
    return application


def _parsed(name: str, annotation: Any, value: Any) -> Any:
    """Convert an argument, which is text on the command line and any YAML value in a configuration file."""
    if name in SIZE_OPTIONS:
        return parse_size(value, name)
    if name == "spill_dir":
        return (value,) if isinstance(value, str) else tuple(map(str, value))
    try:
        return TypeAdapter(annotation).validate_python(str(value))
    except ValidationError as error:
        raise InputError(f"Cannot use {name}={value!r:.40}: {first_invalid_field(error)[1]}.") from None
