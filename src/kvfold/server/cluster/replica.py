"""An engine as a Ray Serve replica."""

import asyncio
import contextlib
import dataclasses
import functools
import importlib
import time
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from kvfold.engine.kv_transfer import COMMON, KVSender
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.sequence import Sequence
from kvfold.engine.settings import EngineSettings
from kvfold.server.cluster import wire
from kvfold.server.cluster.wire import Message, ReplicaLost
from kvfold.utils.errors import Error, summarize

STATUS_SECONDS = 0.25
_FAILED_SECONDS = 30  # how long a replica that could not start reports its error, before it is replaced
_MOST_LATENCIES = 100_000
_FETCHED_BYTES_A_SECOND = 200e6  # until a load has been timed


def listen_on_the_node_alone() -> None:
    """Bind Serve's port for calls between deployments to the node's address. By default it is on all interfaces."""
    serving: Any = importlib.import_module("ray.serve._private.replica")
    add_port, host = serving.add_port_to_grpc_server, ray.util.get_node_ip_address()
    address = f"[{host}]:0" if ":" in host else f"{host}:0"
    serving.add_port_to_grpc_server = lambda server, wanted: add_port(server, address if wanted == "[::]:0" else wanted)


def neighbours_among(replicas: int) -> int:
    """Return how many replicas Ray could place on this node. They may all allocate their pools at the same moment."""
    context = ray.get_runtime_context()
    cpus = next(node["Resources"]["CPU"] for node in ray.nodes() if node["NodeID"] == context.get_node_id())
    return min(replicas, int(cpus / context.get_assigned_resources()["CPU"] + 1e-6))


class Replica:
    def __init__(self, settings: dict[str, Any], replicas: int) -> None:
        listen_on_the_node_alone()
        neighbours = 1 if settings["device"].startswith("cuda") else neighbours_among(replicas)
        self._open, self._failure = contextlib.ExitStack(), None
        self._latencies: deque[tuple[str, float]] = deque(maxlen=_MOST_LATENCIES)
        try:
            self._engine = self._open.enter_context(EngineSettings(**settings).engine(neighbours))
        except Error as error:  # reported by `watch`, since Serve would only retry
            self._failure = wire.plain_error(error), time.monotonic()
        else:
            self._engine.loop.core.ledger.on_latency = lambda *latency: self._latencies.append(latency)

    async def check_health(self) -> None:
        if time.monotonic() > self._failure[1] + _FAILED_SECONDS if self._failure else self._engine.loop.failure:
            raise Error("The engine is not running.")

    def __del__(self) -> None:
        if not self._failure:
            self._engine.close(0)
        self._open.close()

    async def watch(self) -> AsyncIterator[Message]:
        """Stream the replica's status for as long as it lives, so that the gateway learns of its end at once."""
        if self._failure:
            yield "error", self._failure[0]
            return
        engine, prompts = self._engine, self._engine.input_processor.prompts
        await asyncio.to_thread(engine.input_processor.warm_up)
        about = {
            "max_model_len": engine.kv_manager.max_model_len,
            "vocabulary": prompts.vocabulary,
            "policy": engine.policy,
        }
        yield "ready", about | {"date": prompts.date and prompts.date.isoformat()}
        while not engine.loop.failure:
            latencies = [self._latencies.popleft() for _ in range(len(self._latencies))]
            yield "status", {"stats": dataclasses.asdict(engine.stats()), "latencies": latencies, **self._traits()}
            await asyncio.sleep(STATUS_SECONDS)

    def _traits(self) -> dict[str, Any]:
        core = self._engine.loop.core
        memory, connector = core.memory, core.memory.connector
        token_bytes = max(memory.kv_manager.footprint.token_size, 1)
        step_s, decode_s, prefill_s = core.executor.step_times.fitted(
            memory.decode_rate.of(1), memory.prefill_rate.of(1)
        )
        return {
            "seconds": {"step": step_s, "decode": decode_s, "prefill": prefill_s},
            "fetch_s": (connector and connector.rate.of(1)) or token_bytes / _FETCHED_BYTES_A_SECOND,
            "token_bytes": token_bytes,
            "chunk_tokens": core.policy.chunk_tokens,
            "has_lost_redis": connector is not None and connector.is_tier_paused("redis"),
        }

    async def drain(self) -> None:
        self._engine.loop.core.policy.is_flushing = True

    async def _sequence(self, payload: dict[str, Any]) -> Sequence:
        if self._failure or self._engine.loop.failure:
            raise ReplicaLost
        params = SamplingParams(**payload["options"])
        make = functools.partial(
            self._engine.input_processor.sequence, payload["ids"], payload["continues_text"], params
        )
        sequence = await asyncio.to_thread(make) if params.needs_grammar else make()
        sequence.may_fetch = payload["may_fetch"]
        return sequence

    async def answer(self, payload: dict[str, Any]) -> AsyncIterator[Message]:
        """Run a request and stream its output. If the payload names a `prefill_replica`, the KV comes from there."""
        try:
            sequence = await self._sequence(payload)
            if payload["prefill_replica"]:
                async for message in self._receive_kv(payload, sequence):
                    yield message
            async for message in self._run(sequence, is_streamed=payload["is_streamed"]):
                yield message
        except Exception as error:
            yield "error", wire.plain_error(error)

    async def _run(self, sequence: Sequence, *, is_streamed: bool) -> AsyncIterator[Message]:
        request, changed, read, has_begun = sequence.request, _Signal(), 0, False
        request.on_delta = request.on_end = changed.set
        self._engine.submit_sequences([sequence])
        try:
            yield "accepted", None
            while True:
                await changed.wait()
                is_done, deltas = request.done, request.deltas[read:]
                if is_done and (self._engine.loop.failure or request.result().finish_reason == "cancelled"):
                    raise ReplicaLost
                if not has_begun:
                    has_begun = True
                    yield "begun", (wire.plain_logprobs(request.prompt_logprobs), request.cached_tokens)
                if is_done:
                    yield "end", (wire.plain_deltas(deltas), wire.plain_output(request.result()))
                    return
                if not is_streamed:
                    request.on_delta = lambda: None
                elif deltas:
                    read += len(deltas)
                    yield "delta", wire.plain_deltas(deltas)
        finally:
            request.cancel()

    async def prefill(self, payload: dict[str, Any]) -> AsyncIterator[Message]:
        """Prefill all but a prompt's last token, and stream each layer's KV as soon as it is ready."""
        parts: deque[tuple[int, bytes]] = deque()
        changed = _Signal()

        def send(part: int, data: bytes) -> None:
            parts.append((part, data))
            changed.set()

        try:
            options = payload["options"] | {"max_tokens": 1, "min_tokens": 0}
            sequence = await self._sequence(payload | {"options": options})
            sequence.kv_sender, sequence.request.on_end = KVSender(send), changed.set
            self._engine.submit_sequences([sequence])
            try:
                yield "accepted", None
                while parts or not sequence.request.done:
                    if parts:
                        # By value, since Ray frees a yielded reference before another node has fetched it.
                        yield "part", parts.popleft()
                    else:
                        await changed.wait()
            finally:
                sequence.request.cancel()
            if self._engine.loop.failure or (output := sequence.request.result()).finish_reason == "cancelled":
                raise ReplicaLost
            yield "prefilled", output.cached_tokens
        except Exception as error:
            yield "error", wire.plain_error(error)

    async def _receive_kv(self, payload: dict[str, Any], sequence: Sequence) -> AsyncIterator[Message]:
        parts: dict[int, bytes] = {}
        response: Any = _handle(*payload["prefill_replica"]).prefill.remote(payload)
        try:
            async for kind, content in response:
                if kind == "part":
                    parts[content[0]] = content[1]
                elif kind == "prefilled":
                    sequence.incoming, sequence.hit = parts, content
                    yield "transferred", sum(map(len, parts.values()))
                elif kind == "error":
                    raise wire.error_of(content)
                else:
                    yield kind, content
        except (ray.exceptions.RayError, serve.exceptions.RayServeException) as error:
            raise ReplicaLost(summarize(error)) from None
        finally:
            if not sequence.incoming:
                response.cancel()
        if COMMON not in parts:
            raise ReplicaLost


@functools.cache
def _handle(deployment: str, application: str) -> DeploymentHandle[Any]:
    return serve.get_deployment_handle(deployment, application, _check_exists=False).options(stream=True)


class _Signal:
    """An event that any thread can set, and an asyncio task can wait for."""

    def __init__(self) -> None:
        self.loop, self._event = asyncio.get_running_loop(), asyncio.Event()

    def set(self) -> None:
        with contextlib.suppress(RuntimeError):  # the replica has stopped
            self.loop.call_soon_threadsafe(self._event.set)

    async def wait(self) -> None:
        await self._event.wait()
        self._event.clear()
