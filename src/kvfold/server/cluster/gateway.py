"""A cluster's `Backend`: routes each request to a replica, and relays the output to the HTTP server."""

import asyncio
import concurrent.futures
import functools
import logging
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from ray.serve.handle import DeploymentHandle

from kvfold.cache.store import disk, remote
from kvfold.cache.store.store_keys import digest_of
from kvfold.engine.request import Delta, Request
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.waves import Waves
from kvfold.models.loading import load_tokenizer, open_source, silence_transformers
from kvfold.models.tokenization.prompts import Prompts
from kvfold.server.cluster import wire
from kvfold.server.cluster.links import Link
from kvfold.server.cluster.settings import ClusterSettings
from kvfold.server.cluster.wire import ReplicaLost
from kvfold.server.errors import ApiError
from kvfold.server.router import Router, Ticket
from kvfold.utils.errors import Error, QueueFullError, summarize
from kvfold.utils.sizes import format_size
from kvfold.utils.stats import EngineStats

_log = logging.getLogger("kvfold")
_ATTEMPTS = 4
_POLL_SECONDS = 0.1
_OUTAGE_SECONDS = 60  # how long an accepted request waits for any replica to be up


@dataclass(eq=False)
class Call:
    """One choice of a request, on its way to a replica."""

    request: Request
    continues_text: bool
    options: SamplingParams
    salt: str
    blocks: list[int]
    is_streamed: bool = False
    accepted: "concurrent.futures.Future[None]" = field(default_factory=concurrent.futures.Future)


class _CallFactory:
    """The gateway's input processor. It checks what needs no model, and the replica checks the rest."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts

    def sequence(self, ids: list[int], continues_text: bool, options: SamplingParams) -> Call:
        salt = digest_of(options.cache_salt, "cache_salt")
        return Call(Request(ids), continues_text, options, salt, wire.blocks_of(salt, ids[:-1]))


class Gateway:
    """Routes and relays on a private event loop, in a background thread."""

    failure: BaseException | None = None

    def __init__(self, settings: ClusterSettings, handles: list[DeploymentHandle[Any]]) -> None:
        silence_transformers()
        source = open_source(settings.engine.model, settings.engine.revision)
        self._settings, self.tokenizer = settings, load_tokenizer(source)
        local_store_bytes = disk.DEFAULT_CAP * (settings.engine.store is not None)
        self._links = [
            Link(name, handle, local_store_bytes) for name, handle in zip(settings.names, handles, strict=True)
        ]
        self._router = Router(
            len(handles),
            wire.BLOCK_TOKENS,
            num_prefill=settings.prefill_replicas,
            routing=settings.routing,
            objectives=settings.objectives,
        )
        self._counts: Counter[str] = Counter()
        self._calls: dict[Call, asyncio.Task[None]] = {}
        self._waves: Waves[Call] = Waves()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kvfold-gateway", daemon=True)
        self._thread.start()
        self._watches = [asyncio.run_coroutine_threadsafe(link.watch(self._update), self._loop) for link in self._links]

    def wait_until_ready(self, check: Callable[[], None] = lambda: None) -> None:
        """Block until all replicas are up, calling `check` meanwhile. Raises the error of one that cannot start."""
        while not all(link.traits for link in self._links):
            check()
            for error in filter(None, (link.error for link in self._links)):
                raise error
            time.sleep(5 * _POLL_SECONDS)
        about = self._links[0].about
        self.max_model_len: int = about["max_model_len"]
        self.input_processor = _CallFactory(
            Prompts(about["vocabulary"], self.tokenizer, self.max_model_len, about["date"])
        )

    def _update(self) -> None:
        for number, link in enumerate(self._links):
            self._router.update(number, link.traits)
        if self._settings.engine.redis:
            # Forget what Redis held once it is unreachable, as it may come back empty.
            tokens = int(remote.DEFAULT_CAP / max(link.token_bytes for link in self._links))
            self._router.set_shared(0 if any(link.traits and link.has_lost_redis for link in self._links) else tokens)

    @property
    def is_available(self) -> bool:
        return self._router.can_route

    @property
    def unfinished(self) -> int:
        return len(self._calls)

    def describe(self) -> str:
        settings, first = self._settings, next(iter(self.stats().values()))
        split = f"{settings.prefill_replicas} prefill and {settings.decode_replicas} decode"
        return (
            f"{settings.engine.recipe} in {format_size(first.kv_memory)} on each of {settings.replicas or split} "
            f"replicas, policy {self._links[0].about['policy']}, kernel {first.kernel}"
        )

    async def accept(self, sequences: list[Call], *, is_streamed: bool) -> None:
        for call in sequences:
            call.is_streamed = is_streamed
            call.request.on_cancel = functools.partial(self._soon, self._cancel, call)
        self._loop.call_soon_threadsafe(self._enqueue, sequences)
        try:
            for call in sequences:
                await asyncio.shield(asyncio.wrap_future(call.accepted))
        except BaseException:
            for call in sequences:
                call.request.cancel()
            raise

    def _soon(self, action: Callable[[Call], None], call: Call) -> None:
        self._loop.call_soon_threadsafe(action, call)

    def _enqueue(self, calls: list[Call]) -> None:
        self._waves.add(calls)
        self._start_due()
        for call in calls:
            if call not in self._calls:  # the first wave's acceptance stands for the later waves
                call.accepted.set_result(None)

    def _start_due(self) -> None:
        """Start the next wave. Free slots are counted for one replica, which may get all choices of a prompt."""
        load = len(self._calls) // (self._settings.replicas or self._settings.decode_replicas)
        for call in self._waves.release(self._settings.engine.max_running - load):
            self._calls[call] = task = self._loop.create_task(self._answer(call))
            task.add_done_callback(functools.partial(self._on_done, call))

    def _on_done(self, call: Call, task: asyncio.Task[None]) -> None:
        self._end(call)
        self._start_due()
        del self._calls[call]  # last, so that `unfinished` is never 0 between two waves

    def _cancel(self, call: Call) -> None:
        if task := self._calls.get(call):
            task.cancel()
        elif self._waves.remove(call):
            self._end(call)

    def _end(self, call: Call, error: Exception | None = None) -> None:
        """Fail a call with `error` or a 503, unless it has ended already."""
        error = error or ApiError(503, "The server has shut down before the reply was finished.")
        if not call.accepted.done():
            call.accepted.set_exception(error)
        if not call.request.done:
            call.request.publish(outcome=error)

    async def _answer(self, call: Call) -> None:
        try:
            for attempt in range(_ATTEMPTS):
                self._counts["retries"] += attempt > 0
                if await self._attempt(call, await self._route(call, is_retry=attempt > 0)):
                    return
                if call.request.deltas:
                    raise Error("The replica was lost in the middle of the reply. Send the request again.")
            raise ApiError(503, f"{_ATTEMPTS} replicas in turn were lost with this request.")
        except Exception as error:
            self._end(call, error)

    async def _route(self, call: Call, *, is_retry: bool) -> Ticket:
        deadline = time.monotonic() + _OUTAGE_SECONDS * (is_retry or call.accepted.done())
        while not self._router.can_route:
            if time.monotonic() >= deadline:
                raise ApiError(503, "No replica is running. They are being started again.")
            await asyncio.sleep(_POLL_SECONDS)
        prompt, most = len(call.request.prompt_ids), call.options.max_tokens
        try:
            return self._router.route(
                time.monotonic(),
                prompt,
                math.inf if most is None or most > self.max_model_len - prompt else most,
                call.blocks,
                is_colocated=prompt < 2 or call.options.prompt_logprobs,
                may_refuse=not call.accepted.done(),
            )
        except QueueFullError:
            self._counts["refusals"] += 1
            raise

    async def _attempt(self, call: Call, ticket: Ticket) -> bool:
        """Run a call on the ticket's replicas. Returns True if it has ended, and False if a replica was lost."""
        links, task = (
            {self._links[ticket.prefill_replica], self._links[ticket.decode_replica]},
            asyncio.create_task(self._relay(call, ticket)),
        )
        for link in links:
            link.calls.add(task)
        try:
            await asyncio.wait([task])
            if not task.cancelled() and (error := task.exception()):
                if isinstance(error, Error):
                    raise error
                _log.warning("A request has lost its replica: %s", summarize(error))
                await asyncio.sleep(_POLL_SECONDS)  # so that the replica's link notices the loss before the retry
            return call.request.done
        finally:
            task.cancel()
            for link in links:
                link.calls.discard(task)
            if call.request.done and not task.cancelled() and task.done():
                output = call.request.result().token_ids
                self._router.finish(
                    ticket, len(output), wire.blocks_of(call.salt, [*call.request.prompt_ids, *output][:-1])
                )
            else:
                self._router.finish(ticket)

    async def _relay(self, call: Call, ticket: Ticket) -> None:
        request, prefill_replica = call.request, self._links[ticket.prefill_replica]
        payload = {
            "ids": request.prompt_ids,
            "continues_text": call.continues_text,
            "options": wire.plain_options(call.options),
            "is_streamed": call.is_streamed,
            "may_fetch": ticket.may_fetch,
            "prefill_replica": (prefill_replica.handle.deployment_name, prefill_replica.handle.app_name)
            if ticket.prefill_replica != ticket.decode_replica
            else None,
        }
        response: Any = self._links[ticket.decode_replica].handle.answer.remote(payload)
        try:
            async for kind, content in response:
                if kind == "error":
                    raise wire.error_of(content)
                if kind == "accepted" and not call.accepted.done():
                    call.accepted.set_result(None)
                elif kind == "transferred":
                    self._counts["handovers"] += 1
                    self._counts["handover_bytes"] += content
                    self._router.end_prefill(ticket, time.monotonic())
                    prefill_replica.calls.discard(asyncio.current_task())
                elif kind == "begun":
                    request.prompt_logprobs, request.cached_tokens = wire.logprobs_of(content[0]), content[1]
                    self._router.end_prefill(ticket, time.monotonic())
                elif kind == "delta":
                    for delta in wire.deltas_of(content):
                        request.publish(delta)
                elif kind == "end":
                    *earlier, last = wire.deltas_of(content[0]) or [Delta("")]
                    for delta in earlier:
                        request.publish(delta)
                    request.publish(last, wire.output_of(content[1]))
                    return
            raise ReplicaLost
        finally:
            if not request.done:
                response.cancel()

    def stats(self) -> dict[str, EngineStats]:
        return {link.name: stats for link in self._links if (stats := link.stats)}

    def extra_metrics(self) -> Iterator[Metric]:
        is_up = GaugeMetricFamily("kvfold_replica_up", "Whether the replica takes requests.", labels=["replica"])
        for link in self._links:
            is_up.add_metric([link.name], link.traits is not None)
        yield is_up
        for name, meaning in (
            ("retries", "Requests that were sent again, since a replica was lost."),
            ("refusals", "Requests that would have missed an objective."),
            ("handovers", "Prompts that went from a prefill replica to a decode replica."),
            ("handover_bytes", "Bytes of KV that went from prefill to decode replicas."),
        ):
            yield CounterMetricFamily(f"kvfold_{name}", meaning, self._counts[name])

    def report_latencies(self, observe: Callable[[str, float], None]) -> None:
        for link in self._links[self._settings.prefill_replicas :]:
            link.on_latency = observe

    def drain(self) -> None:
        for link in self._links:
            if link.traits:
                link.handle.options(stream=False).drain.remote()

    def close(self) -> None:
        async def end_all() -> None:
            for call in self._waves.held:
                self._cancel(call)
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

        if self._thread.is_alive():
            asyncio.run_coroutine_threadsafe(end_all(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
