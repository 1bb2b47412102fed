"""Starts or joins a Ray cluster for `kvfold serve`, and stops all that it has started."""

import contextlib
import dataclasses
import logging
import math
import os
import secrets
import sys
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from kvfold.server.cluster.settings import ClusterSettings
from kvfold.utils.errors import InputError, summarize

if TYPE_CHECKING:
    from kvfold.server.cluster.gateway import Gateway

_PRIVATE = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_SERVE_LOG_TO_STDERR": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Despite its name, this variable makes a node listen on loopback alone.
_ON_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_FEW_RETRIES = {
    "RAY_NUM_REDIS_GET_RETRIES": "2",
    "RAY_py_gcs_connect_timeout_s": "3",
    "RAY_gcs_rpc_server_connect_timeout_s": "3",
}


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[None]:
    """Connect to the Ray cluster at `address`, or without one start a private Ray on loopback."""
    if address is None and "ray" in sys.modules and not _ON_LOOPBACK.items() <= os.environ.items():
        raise InputError("Ray has been imported already, and can no longer be held to loopback.")
    os.environ.update(_PRIVATE | (_FEW_RETRIES if address else _ON_LOOPBACK))
    import ray

    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with contextlib.ExitStack() as stack:
        try:
            if address:
                ray.init(address, **quiet)
            else:
                # Under /tmp, because the paths of Ray's Unix sockets have to be short.
                folder = stack.enter_context(
                    tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
                )
                with _without_api_server():
                    ray.init("local", include_dashboard=False, _temp_dir=folder, **quiet)
        except (ConnectionError, ValueError, RuntimeError, OSError) as error:
            cause = summarize(error)
            raise InputError(f"Cannot {f'reach Ray at {address}' if address else 'start Ray'}: {cause}.") from None
        stack.callback(ray.shutdown)
        yield


@contextlib.contextmanager
def _without_api_server() -> Iterator[None]:
    """Keep Ray from starting its API server, which queries cloud metadata services even with usage stats off."""
    from ray._private.node import Node

    start = Node.start_api_server
    Node.start_api_server = lambda *arguments, **options: None  # type: ignore[method-assign]
    try:
        yield
    finally:
        Node.start_api_server = start  # type: ignore[method-assign]


@contextlib.contextmanager
def running(settings: ClusterSettings, address: str | None) -> Iterator["Gateway"]:
    with connected(address), deployed(settings, owns_ray=address is None) as gateway:
        yield gateway


@contextlib.contextmanager
def deployed(settings: ClusterSettings, *, owns_ray: bool) -> Iterator["Gateway"]:
    """Deploy the replicas on the connected Ray cluster, yield their gateway, and delete them at the end."""
    import ray
    from ray import serve

    from kvfold.server.cluster.app import replicas_of

    logging.getLogger("ray.serve").setLevel(logging.ERROR)
    settings = _with_resources(settings)
    replicas = replicas_of(settings)
    prefix = f"kvfold-{secrets.token_hex(3)}"
    targets = [
        serve.RunTarget(replica, f"{prefix}-{name}", None)
        for replica, name in zip(replicas, settings.names, strict=True)
    ]
    had_serve = any(actor["namespace"] == "serve" for actor in ray.util.list_named_actors(all_namespaces=True))
    if not had_serve:
        serve.start(proxy_location="Disabled")
    try:
        handles = serve.run_many(targets, wait_for_applications_running=False)
        from kvfold.server.cluster.gateway import Gateway  # takes seconds, while the replicas start

        with contextlib.closing(Gateway(settings, handles)) as gateway:
            gateway.wait_until_ready(lambda: _check_deployments(prefix))
            yield gateway
    finally:
        others = [name for name in serve.status().applications if not name.startswith(prefix)]
        if owns_ray or had_serve or others:
            for target in targets:
                serve.delete(target.name)
        else:
            serve.shutdown()


def _with_resources(settings: ClusterSettings) -> ClusterSettings:
    """Fill in `replica_cpus`, by default an equal share. Raises if Ray would wait for ever to place a replica."""
    import ray

    count, nodes = len(settings.names), [node["Resources"] for node in ray.nodes() if node["Alive"]]
    free, largest = ray.available_resources(), max(node.get("CPU", 0) for node in nodes)
    share = min(free.get("CPU", 0) / count, largest)
    cpus = settings.replica_cpus or (math.floor(share) or math.floor(share * 100) / 100)
    while not settings.replica_cpus and cpus > 1 and sum(node.get("CPU", 0) // cpus for node in nodes) < count:
        cpus -= 1
    if not cpus or cpus > largest or cpus * count > free.get("CPU", 0) + 1e-6:
        raise InputError(
            f"Ray has {free.get('CPU', 0):g} CPUs free, too few for {count} replicas. Lower --replica-cpus."
        )
    if settings.engine.device.startswith("cuda") and free.get("GPU", 0) < count:
        raise InputError(f"Each of {count} replicas needs a GPU, and Ray has {free.get('GPU', 0):g} free.")
    return dataclasses.replace(settings, replica_cpus=cpus)


def _check_deployments(prefix: str) -> None:
    from ray import serve

    for name, application in serve.status().applications.items():
        if name.startswith(prefix) and application.status == "DEPLOY_FAILED":
            messages = [deployment.message for deployment in application.deployments.values()]
            cause = "".join(messages).strip().rpartition("\n")[2]
            raise InputError(f"Ray cannot start {name.removeprefix(prefix + '-')}: {cause}")
