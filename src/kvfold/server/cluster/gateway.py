"""Stands where a lone server has its engine: routes each request to a replica, and brings back the reply."""

import asyncio
import concurrent.futures
import functools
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
from kvfold.engine.request import Request
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.waves import Waves
from kvfold.models.loading import load_tokenizer
from kvfold.models.tokenization.prompts import Prompts
from kvfold.server.cluster import wire
from kvfold.server.cluster.links import Link
from kvfold.server.cluster.settings import ClusterSettings
from kvfold.server.cluster.wire import ReplicaLost
from kvfold.server.errors import ApiError
from kvfold.server.router import Router, Ticket
from kvfold.utils.errors import Error, QueueFullError
from kvfold.utils.sizes import format_size
from kvfold.utils.stats import EngineStats

_ATTEMPTS = 4
_POLL_SECONDS = 0.1
_OUTAGE_SECONDS = 60  # that a request which has been accepted waits for any replica


@dataclass(eq=False)
class Call:
    """One choice of a request."""

    request: Request
    continues_text: bool
    options: SamplingParams
    salt: str
    blocks: list[int]
    is_streamed: bool = False
    accepted: "concurrent.futures.Future[None]" = field(default_factory=concurrent.futures.Future)


class _Door:
    """It checks what it can without the model. The replica checks the rest."""

    def __init__(self, prompts: Prompts) -> None:
        self.prompts = prompts

    def sequence(self, ids: list[int], continues_text: bool, options: SamplingParams) -> Call:
        salt = digest_of(options.cache_salt, "cache_salt")
        return Call(Request(ids), continues_text, options, salt, wire.blocks_of(salt, ids[:-1]))


class Gateway:
    """It works in a thread of its own."""

    failure: BaseException | None = None

    def __init__(self, settings: ClusterSettings, handles: list[DeploymentHandle[Any]]) -> None:
        self._settings, self.tokenizer = settings, load_tokenizer(settings.engine.model)
        own_store = disk.DEFAULT_CAP * (settings.engine.store is not None)
        self._links = [Link(name, own, own_store) for name, own in zip(settings.names, handles, strict=True)]
        self._router = Router(
            len(handles),
            wire.BLOCK_TOKENS,
            readers=settings.prefill_replicas,
            routing=settings.routing,
            objectives=settings.objectives,
        )
        self._counts: Counter[str] = Counter()
        self._calls: dict[Call, asyncio.Task[None]] = {}
        self._waves: Waves[Call] = Waves()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="kvfold-gateway", daemon=True)
        self._thread.start()
        self._watches = [asyncio.run_coroutine_threadsafe(own.watch(self._update), self._loop) for own in self._links]

    def wait_until_ready(self, check: Callable[[], None] = lambda: None) -> None:
        """For all the replicas. Raises what has kept one from starting."""
        while not all(own.traits for own in self._links):
            check()
            for error in filter(None, (own.error for own in self._links)):
                raise error
            time.sleep(5 * _POLL_SECONDS)
        about = self._links[0].about
        self.longest: int = about["longest"]
        self.input_processor = _Door(Prompts(about["vocabulary"], self.tokenizer, self.longest, about["date"]))

    def _update(self) -> None:
        for number, link in enumerate(self._links):
            self._router.update(number, link.traits)
        if self._settings.engine.redis:
            # What a tier that is out of order holds is of no use, and it may come back empty.
            tokens = int(remote.DEFAULT_CAP / max(own.token_bytes for own in self._links))
            self._router.set_shared(0 if any(own.traits and own.has_lost_redis for own in self._links) else tokens)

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
            if call not in self._calls:  # the first wave's acceptance stands for it
                call.accepted.set_result(None)

    def _start_due(self) -> None:
        """Slots are counted for one replica, since choices with one prompt may all go to the same."""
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
        """Unless it has ended already."""
        error = error or ApiError(503, "The server has shut down before the reply was finished.")
        if not call.accepted.done():
            call.accepted.set_exception(error)
        if not call.request.done:
            call.request.publish(outcome=error)

    async def _answer(self, call: Call) -> None:
        try:
            for attempt in range(_ATTEMPTS):
                self._counts["retries"] += attempt > 0
                if await self._attempt(call, await self._route(call)):
                    return
                if call.request.deltas:
                    raise Error("The replica was lost in the middle of the reply. Send the request again.")
            raise ApiError(503, f"{_ATTEMPTS} replicas in turn were lost with this request.")
        except Exception as error:
            self._end(call, error)

    async def _route(self, call: Call) -> Ticket:
        deadline = time.monotonic() + _OUTAGE_SECONDS * call.accepted.done()
        while not self._router.can_route:
            if time.monotonic() >= deadline:
                raise ApiError(503, "No replica is running. They are being started again.")
            await asyncio.sleep(_POLL_SECONDS)
        prompt, most = len(call.request.prompt_ids), call.options.max_tokens
        try:
            return self._router.route(
                time.monotonic(),
                prompt,
                math.inf if most is None else most,
                call.blocks,
                is_whole=prompt < 2 or call.options.prompt_logprobs,
                may_refuse=not call.accepted.done(),
            )
        except QueueFullError:
            self._counts["refusals"] += 1
            raise

    async def _attempt(self, call: Call, ticket: Ticket) -> bool:
        """Whether the request has ended. If not, a replica was lost."""
        links, task = (
            {self._links[ticket.reader], self._links[ticket.decoder]},
            asyncio.create_task(self._relay(call, ticket)),
        )
        for link in links:
            link.calls.add(task)
        try:
            await asyncio.wait([task])
            if not task.cancelled() and (error := task.exception()):
                if isinstance(error, Error):
                    raise error
                await asyncio.sleep(_POLL_SECONDS)  # for its link to notice too
            return call.request.done
        finally:
            task.cancel()
            for link in links:
                link.calls.discard(task)
            if call.request.done and not task.cancelled() and task.done():
                reply = call.request.result().token_ids
                self._router.finish(
                    ticket, len(reply), wire.blocks_of(call.salt, [*call.request.prompt_ids, *reply][:-1])
                )
            else:
                self._router.finish(ticket)

    async def _relay(self, call: Call, ticket: Ticket) -> None:
        request, reader = call.request, self._links[ticket.reader]
        order = {
            "ids": request.prompt_ids,
            "continues_text": call.continues_text,
            "options": wire.plain_options(call.options),
            "is_streamed": call.is_streamed,
            "may_fetch": ticket.may_fetch,
            "reader": (reader.handle.deployment_name, reader.handle.app_name)
            if ticket.reader != ticket.decoder
            else None,
        }
        response: Any = self._links[ticket.decoder].handle.answer.remote(order)
        try:
            async for kind, content in response:
                if kind == "error":
                    raise wire.error_of(content)
                if kind == "accepted" and not call.accepted.done():
                    call.accepted.set_result(None)
                elif kind == "handed":
                    self._counts["handovers"] += 1
                    self._counts["handover_bytes"] += content
                    self._router.has_been_read(ticket, time.monotonic())
                    reader.calls.discard(asyncio.current_task())
                elif kind == "begun":
                    request.prompt_logprobs = wire.logprobs_of(content)
                    self._router.has_been_read(ticket, time.monotonic())
                elif kind == "delta":
                    request.publish(wire.delta_of(content))
                elif kind == "end":
                    request.publish(wire.delta_of(content[0]), wire.reply_of(content[1]))
                    return
            raise ReplicaLost
        finally:
            if not request.done:
                response.cancel()

    def stats(self) -> dict[str, EngineStats]:
        return {own.name: stats for own in self._links if (stats := own.stats)}

    def own_metrics(self) -> Iterator[Metric]:
        is_up = GaugeMetricFamily("kvfold_replica_up", "Whether it takes requests.", labels=["replica"])
        for link in self._links:
            is_up.add_metric([link.name], link.traits is not None)
        yield is_up
        for name, meaning in (
            ("retries", "Requests that were sent again, since a replica was lost."),
            ("refusals", "Requests that would have missed an objective."),
            ("handovers", "Prompts that went from a prefill replica to a decode replica."),
            ("handover_bytes", "Their bytes."),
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
