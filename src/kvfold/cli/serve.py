"""`kvfold serve`."""

import dataclasses
import enum
import importlib.util
import logging
import socket
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

from kvfold.cli.model_options import ModelOptions, takes_model
from kvfold.cli.options import (
    CalibrationOption,
    DraftModelOption,
    DraftOption,
    EffortOption,
    RecipeOption,
    SpillOption,
    StoreOption,
    read_calibration,
)
from kvfold.engine.policies.settings import DEFAULT_POLICY, OPTIONS, checked_policy
from kvfold.engine.sampling_params import checked_sampling
from kvfold.engine.settings import SIZE_OPTIONS, SWAP_BYTES, EngineSettings, imported_predictor
from kvfold.engine.speculation.options import DEFAULT_DRAFT, DraftConfig
from kvfold.methods.recipe import DEFAULT_RECIPE, Recipe
from kvfold.models.weights.formats import SCHEMES
from kvfold.models.weights.gguf_files import is_on_disk
from kvfold.server.cluster.settings import MOST_REPLICAS, ClusterSettings
from kvfold.server.router import ROUTINGS
from kvfold.utils.dates import parse_date
from kvfold.utils.devices.host import checked_device
from kvfold.utils.errors import InputError
from kvfold.utils.sizes import exact_size, parse_size

_BACKLOG = 2048


class Preemption(enum.StrEnum):
    auto = "auto"
    recompute = "recompute"
    swap = "swap"


def _count(meaning: str) -> Any:
    return typer.Option(min=0, max=MOST_REPLICAS, metavar="N", help=meaning, show_default=False)


def _size(meaning: str) -> Any:
    return typer.Option(metavar="SIZE", help=meaning)


def _default() -> Any:
    return typer.Option(metavar="N", help="For requests that leave it out.  [default: the model's]")


@takes_model
def serve(
    context: typer.Context,
    model: ModelOptions,
    recipe: RecipeOption = DEFAULT_RECIPE,
    kv_memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The KV pool that all requests share.  [default: a share of what is free]"),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(metavar="KEY", envvar="KVFOLD_API_KEY", help="Clients must then send it.")
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="On loopback, also accept this Host, such as a proxy's.")
    ] = None,
    allow_origin: Annotated[
        list[str] | None, typer.Option(metavar="URL", help="Let web pages from this origin use the server.")
    ] = None,
    served_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="What clients call the model.  [default: MODEL]")
    ] = None,
    temperature: Annotated[float | None, _default()] = None,
    top_k: Annotated[int | None, _default()] = None,
    top_p: Annotated[float | None, _default()] = None,
    min_p: Annotated[float | None, _default()] = None,
    repetition_penalty: Annotated[float | None, _default()] = None,
    reasoning_effort: EffortOption = None,
    date: Annotated[
        str | None, typer.Option(metavar="YYYY-MM-DD", help="The date in the chat template.  [default: today]")
    ] = None,
    store: StoreOption = None,
    disk_bytes: Annotated[str | None, _size("The cap on --store, which the directory remembers.")] = None,
    redis: Annotated[str | None, typer.Option(metavar="URL", help="Share caches through this Redis server.")] = None,
    redis_bytes: Annotated[str | None, _size("The cap on --redis, which that server remembers.")] = None,
    share_prefixes: Annotated[bool, typer.Option(help="Keep finished caches in the pool for later requests.")] = True,
    draft: DraftOption = DEFAULT_DRAFT,
    draft_model: DraftModelOption = None,
    policy: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(OPTIONS)}.")] = DEFAULT_POLICY,
    predictor: Annotated[
        str | None, typer.Option(metavar="MODULE:FUNCTION", help="Predicts output lengths for the policy wait.")
    ] = None,
    preemption: Annotated[
        Preemption, typer.Option(case_sensitive=False, help="How to preempt a request; auto takes the cheaper.")
    ] = Preemption.auto,
    swap_bytes: Annotated[str, _size("The cap on all swapped requests together.")] = exact_size(SWAP_BYTES),
    chunk_tokens: Annotated[int, typer.Option(min=1, help="The tokens of one step.")] = EngineSettings.chunk_tokens,
    max_running: Annotated[
        int, typer.Option(min=1, help="The most requests that run at once.")
    ] = EngineSettings.max_running,
    max_waiting: Annotated[
        int, typer.Option(min=0, help="The most requests that wait; more get a 429.")
    ] = EngineSettings.max_waiting,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="A larger request gets a 413.")] = "8MiB",
    request_memory: Annotated[
        str | None, _size("What all requests may hold outside the pool; more get a 429.  [default: 384MiB]")
    ] = None,
    drain_seconds: Annotated[float, typer.Option(min=0, help="How long requests may go on after SIGTERM.")] = 120,
    replicas: Annotated[int, _count("Run so many engines, as Ray Serve replicas.")] = 0,
    prefill_replicas: Annotated[int, _count("Instead of --replicas: those that only prefill.")] = 0,
    decode_replicas: Annotated[int, _count("Instead of --replicas: those that only decode.")] = 0,
    ray_address: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Of a Ray cluster.  [default: a new one, on loopback]")
    ] = None,
    replica_cpus: Annotated[
        float | None, typer.Option(metavar="N", help="The cores of each replica.  [default: all, in equal shares]")
    ] = None,
    routing: Annotated[str, typer.Option(metavar="NAME", help=f"One of {', '.join(ROUTINGS)}.")] = "global",
    max_ttft: Annotated[
        float | None, typer.Option(metavar="S", help="A request whose first token would take longer gets a 429.")
    ] = None,
    max_tbt: Annotated[
        float | None, typer.Option(metavar="S", help="A request whose tokens would come further apart gets a 429.")
    ] = None,
    calibration: CalibrationOption = None,
    spill_dir: SpillOption = None,
) -> None:
    """Serve a model over OpenAI's HTTP API."""
    parsed, most_body = Recipe.parse(recipe), parse_size(max_body, "--max-body")
    request_bytes = None if request_memory is None else parse_size(request_memory, "--request-memory")
    if (disk_bytes and store is None) or (redis_bytes and redis is None):
        raise InputError("--disk-bytes needs --store, and --redis-bytes needs --redis.")
    parse_date(date, "--date")
    DraftConfig.parse(draft)
    checked_policy(policy, imported_predictor(predictor))
    if api_key is not None and not (api_key := api_key.strip()):
        raise InputError("--api-key is empty. Give a key, or leave the option out to serve without one.")
    settings = _engine_settings(context.params, model)
    checked_sampling(settings.sampling)
    cluster, numbers = None, (max_ttft, max_tbt, replica_cpus)
    if replicas or prefill_replicas or decode_replicas or ray_address or routing != "global" or numbers != (None,) * 3:
        cluster = ClusterSettings(
            engine=dataclasses.replace(settings, model=_absolute(model.name)) if is_on_disk(model.name) else settings,
            replicas=replicas,
            prefill_replicas=prefill_replicas,
            decode_replicas=decode_replicas,
            routing=routing.lower(),
            max_ttft=max_ttft,
            max_tbt=max_tbt,
            replica_cpus=replica_cpus,
        )
    for package in ("fastapi", "prometheus_client", "uvicorn", *["ray"] * bool(cluster)):
        if not importlib.util.find_spec(package):
            extra = "ray" if cluster else "serve"
            raise InputError(f"The server needs the package {package}. Install kvfold with its extra: kvfold[{extra}].")
    from kvfold.server.origins import Origins

    hosts, origins = [*(allow_host or ())], allow_origin or ()
    Origins(hosts, origins)
    with _listen(host, port) as listener:
        # The name that the server was told to listen on is an allowed host too.
        hosts += [host.encode("idna").decode()] * (bool(host) and ":" not in host)
        read_calibration(calibration, [parsed], model.name)
        model.start()

        from kvfold.models.loading import load, open_source
        from kvfold.server import server
        from kvfold.server.app import Service
        from kvfold.server.cluster.launch import running
        from kvfold.utils.devices.choice import choose_device

        if not ray_address:  # before the server says that it is listening, or starts Ray
            chosen = choose_device(model.device)
            if cluster:
                open_source(model.name, model.revision)
                if settings.weights in SCHEMES:  # here it has all cores and a log, and the replicas then map the file
                    load(model.name, weights=settings.weights, revision=model.revision)
                cluster = dataclasses.replace(cluster, engine=dataclasses.replace(cluster.engine, device=chosen.type))
        if not api_key and not server.is_loopback(listener):
            warnings.warn(f"Anyone who can reach {host} can use this server. Set --api-key.", stacklevel=1)
        _log_to_standard_error()
        starting = running(cluster, ray_address) if cluster else settings.engine()
        service = Service(
            served_name or model.name,
            api_key,
            most_body,
            allow_host=hosts,
            allow_origin=origins,
            request_memory=request_bytes,
            reasoning_effort=reasoning_effort,
        )
        server.serve(service, listener, starting, drain_seconds)


def _engine_settings(options: dict[str, Any], model: ModelOptions) -> EngineSettings:
    """Take the engine's settings from the command's options. Paths become absolute, as a replica runs elsewhere."""
    weights = _absolute(model.weights_file) if model.weights_file else model.weights_name
    options = options | {"model": model.name, "weights": weights}
    names = (field.name for field in dataclasses.fields(EngineSettings))
    given = {name: options[name] for name in names if options[name] is not None}
    given |= {name: parse_size(given[name], f"--{name.replace('_', '-')}") for name in SIZE_OPTIONS if name in given}
    given |= {name: _absolute(given[name]) for name in ("store", "calibration") if name in given}
    if "draft_model" in given and is_on_disk(given["draft_model"]):
        given["draft_model"] = _absolute(given["draft_model"])
    given |= {name: str(given[name]) for name in ("preemption", "dtype")}
    given |= {"spill_dir": tuple(map(_absolute, given.get("spill_dir", ()))), "device": checked_device(given["device"])}
    return EngineSettings(**given)


def _absolute(path: Path | str) -> str:
    return str(Path(path).expanduser().absolute())


def _listen(host: str, port: int) -> socket.socket:
    """Open the listening socket. Call it before the model loads, so that a port in use is reported at once."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family, backlog=_BACKLOG)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise InputError(f"Cannot listen on {host!r}, port {port}: {cause}. Choose another --host or --port.") from None
    # Connections inherit it. Without it, a stream's small writes wait for each other's acknowledgements.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _log_to_standard_error() -> None:
    log, handler = logging.getLogger("kvfold"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.handlers, log.propagate = [handler], False
    log.setLevel(logging.INFO)
