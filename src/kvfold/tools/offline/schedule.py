"""FlexGen's block schedule (arXiv 2303.06865): for each step, for each layer, for each micro-batch.

A request that ends makes way for the next at once, so a step may both decode and read prompts.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.cache.forward_batch import ForwardBatch
from kvfold.cache.model_runner import PackedCache
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.running_batch import RunningBatch
from kvfold.engine.sampler import argmax_rows
from kvfold.engine.sequence import Sequence
from kvfold.methods.recipe import Recipe
from kvfold.models.hf_attention import AttentionCall
from kvfold.tools.offline.placement import MemoryTier, Placement
from kvfold.tools.offline.skeleton import refusal
from kvfold.tools.offline.storage import ActivationBuffer, MicroBatchStorage
from kvfold.tools.offline.streamed import StreamedModel
from kvfold.utils.errors import Error


def begin(
    caches: KVCacheManager, kv_cache: PagedKVCache, token_ids: list[int], prompt: int | None = None
) -> ForwardBatch:
    """Begin and plan a batch that holds no more than one layer of a prompt unpacked."""
    batch = caches.begin(kv_cache, token_ids, prompt, deferred=1 if prompt is None else 0)
    batch.plan()
    return batch


def attend_where_cached(batch: ForwardBatch, call: AttentionCall) -> Tensor:
    """Attend on the cache's device, which need not be the model's."""
    if (device := batch.kv_cache.kv_config.spec.layers[call.layer].device) == call.keys.device:
        return batch.attend(call)
    queries, keys, values = (tensor.to(device) for tensor in (call.queries, call.keys, call.values))
    options = {
        name: value.to(device) if isinstance(value, Tensor) else value
        for name, value in call.options.items()
        if name != "position_ids"
    }
    moved = dataclasses.replace(call, queries=queries, keys=keys, values=values, options=options)
    return batch.attend(moved).to(call.keys.device)


class _TieredCache(PackedCache):
    def attend_batch(self, batch: ForwardBatch, call: AttentionCall) -> Tensor:
        return attend_where_cached(batch, call)


@dataclass
class Pass:
    """Batches that go through the model's layers together."""

    caches: KVCacheManager
    segments: list[ForwardBatch]
    wanted: list[int]
    """The tokens whose logits are."""
    parking: ActivationBuffer


def run_layers(model: StreamedModel, homes: MicroBatchStorage, passes: list[Pass]) -> Tensor:
    """The last layer's output for the wanted tokens. Each layer's weights are read once."""
    calls, outputs = [], []
    for own in passes:
        hidden, by_layer = model.begin(own.caches.runner.model_inputs(own.segments, cache_type=_TieredCache))
        own.parking.put(hidden)
        calls.append(by_layer)
    for layer in range(model.layer_count):
        with model.layer(layer) as run:
            for turn, own in enumerate(passes, 1):
                for segment in passes[turn % len(passes)].segments:
                    homes.fetch(segment.kv_cache, layer + (turn == len(passes)))
                hidden = run(own.parking.take(), calls[turn - 1][layer])
                homes.release(own.caches)
                if layer < model.layer_count - 1:
                    own.parking.put(hidden)
                else:
                    outputs.append(hidden.flatten(0, 1)[own.wanted])
    return torch.cat(outputs)


@torch.inference_mode()
def check_schedule(model: StreamedModel, homes: MicroBatchStorage) -> None:
    """Refuses a model that does something between its layers, or minds where a token lies in a row."""
    (text, expected), caches = model.trial, KVCacheManager(model.model, Recipe(), 0, None)
    texts = [text] if caches.kv_config.runs_apart else [[8, 9, 2] * 3, text]
    segments = [begin(caches, caches.empty(), own, len(own)) for own in texts]
    trial = Pass(caches, segments, [sum(map(len, texts)) - 1], ActivationBuffer(MemoryTier.device, []))
    try:
        found = model.logits(run_layers(model, homes, [trial]))[0]
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise refusal(model.checkpoint.name, f"a trial failed with {type(error).__name__}") from error
    if not (found - expected).norm() <= (1e-2 if model.dtype == torch.float32 else 0.25) * expected.norm():
        raise refusal(model.checkpoint.name, "its logits change when its layers are called one by one")


class _MicroBatch:
    def __init__(self, caches: KVCacheManager, activations: MemoryTier, capacity: float) -> None:
        self.caches, self.activations, self.free_bytes = caches, activations, capacity
        self.running_batch = RunningBatch()
        self.reserved: dict[Sequence, int] = {}


class Schedule:
    def __init__(
        self, model: StreamedModel, homes: MicroBatchStorage, placement: Placement, size_of: Callable[[Sequence], int]
    ) -> None:
        self._model, self._homes, self._placement, self._size_of = model, homes, placement, size_of
        caches, activations = (
            [tier for tier in MemoryTier for _ in range(own[tier])] for own in (placement.cache, placement.activations)
        )
        self._batches = [
            _MicroBatch(homes.caches_in(tier), other, math.inf if tier == MemoryTier.disk else placement.cache_bytes)
            for tier, other in zip(caches, activations, strict=True)
        ]
        self._waiting: deque[Sequence] = deque()
        self.steps = 0

    def _admit(self, coming: Iterator[Sequence]) -> None:
        while sequence := self._waiting.popleft() if self._waiting else next(coming, None):
            size = self._size_of(sequence)
            have_room = [
                own for own in self._batches if len(own.reserved) < self._placement.rows and size <= own.free_bytes
            ]
            if not have_room:
                assert any(own.reserved for own in self._batches), "the placement has room for any one request"
                self._waiting.append(sequence)
                return
            batch = min(have_room, key=lambda own: len(own.reserved))
            batch.reserved[sequence], batch.free_bytes, sequence.unread = size, batch.free_bytes - size, sequence.prompt
            batch.running_batch.add(sequence, batch.caches.empty())

    def _plan(self, batch: _MicroBatch) -> list[tuple[ForwardBatch, list[Sequence]]]:
        running_batch, caches = batch.running_batch, batch.caches
        running_batch.arrange([own for own in batch.reserved if not own.unread])
        planned, left = [], self._placement.tokens - len(running_batch.rows)
        if running_batch.batch:
            planned.append(
                (
                    begin(caches, running_batch.batch, [own.ids[-1] for own in running_batch.rows]),
                    list(running_batch.rows),
                )
            )
        for own in running_batch.reading:
            assert own.kv_cache is not None
            if (count := min(own.unread, left)) > 0:
                planned.append(
                    (begin(caches, own.kv_cache, own.ids[own.cached : own.cached + count], own.prompt), [own])
                )
                left -= count
        return planned

    @torch.inference_mode()
    def step(self, coming: Iterator[Sequence]) -> bool:
        """Whether there was anything left to do."""
        self._admit(coming)
        plans = [(batch, planned) for batch in self._batches if (planned := self._plan(batch))]
        if not plans:
            return False
        passes, spans, total = [], {}, 0
        for batch, planned in plans:
            for together in [[own] for own in planned] if batch.caches.kv_config.runs_apart else [planned]:
                wanted: list[int] = []
                end = 0
                for segment, owners in together:
                    for own in owners:
                        end += (count := len(segment.token_ids) // len(owners))
                        kept = count if own.lacks_prompt_logprobs else int(own.cached + count == len(own.ids))
                        wanted += range(end - kept, end)
                        spans[own] = count, range(total, total := total + kept)
                parking = ActivationBuffer(batch.activations, self._homes.directories)
                passes.append(Pass(batch.caches, [segment for segment, _ in together], wanted, parking))
        hidden = run_layers(self._model, self._homes, passes)
        passes.clear()
        for batch, planned in plans:
            self._store(batch, planned)
        ended = self._advance(spans, hidden)
        for batch, _ in plans:
            leaving = [own for own in batch.reserved if own in ended]
            batch.running_batch.arrange([own for own in batch.running_batch.rows if own not in ended])
            for own in leaving:
                batch.running_batch.take(own)
                batch.free_bytes += batch.reserved.pop(own)
        self.steps += 1
        return True

    def _store(self, batch: _MicroBatch, planned: list[tuple[ForwardBatch, list[Sequence]]]) -> None:
        while planned:
            segment, owners = planned.pop(0)
            kv_cache = segment.commit(lambda: self._homes.release(batch.caches))
            if owners[0].kv_cache:
                owners[0].kv_cache = kv_cache
            else:
                batch.running_batch.batch = kv_cache
        self._homes.release(batch.caches, ends_step=True)

    def _advance(self, spans: dict[Sequence, tuple[int, range]], hidden: Tensor) -> set[Sequence]:
        """Returns those that have ended. Only scoring prompts takes more logits at once than there is room for."""
        ended, most = set(), self._placement.rows * len(self._batches)
        logits, first = hidden[:0], 0
        for own, (count, span) in spans.items():
            own.cached, own.unread = own.cached + count - len(span), max(own.unread - count, 0)
            while span and own not in ended:
                if span.start >= first + len(logits):
                    del logits
                    logits, first = self._model.logits(hidden[span.start : span.start + most]), span.start
                ready = logits[span.start - first : span.stop - first]
                own.cached, span = own.cached + len(ready), span[len(ready) :]
                if _use(own, ready):
                    ended.add(own)
                del ready
        return ended


def _use(sequence: Sequence, logits: Tensor) -> bool:
    """Take the logits of the last tokens in its cache. Return whether it has ended."""
    try:
        reason = sequence.advance(logits, argmax_rows(logits))
    except Error as error:
        sequence.request.publish(outcome=error)
        return True
    if reason:
        sequence.end(reason)
    return bool(reason)
