"""FlexGen's block schedule (arXiv 2303.06865): for each step, for each layer, for each micro-batch.

A finished request is replaced at once, so a step may both decode and prefill.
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
    kv_manager: KVCacheManager, kv_cache: PagedKVCache, token_ids: list[int], prompt: int | None = None
) -> ForwardBatch:
    """Begin and plan a batch that holds no more than one layer of a prompt unpacked."""
    batch = kv_manager.begin(kv_cache, token_ids, prompt, deferred=1 if prompt is None else 0)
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
class MicroBatchPass:
    """The forward batches of one micro-batch, which go through each layer together."""

    kv_manager: KVCacheManager
    forward_batches: list[ForwardBatch]
    wanted: list[int]
    """The indices of the tokens whose logits are needed."""
    activations: ActivationBuffer


def run_layers(model: StreamedModel, storage: MicroBatchStorage, passes: list[MicroBatchPass]) -> Tensor:
    """Return the last layer's output for the wanted tokens of all passes. Each layer's weights are read once."""
    calls, outputs = [], []
    for layer_pass in passes:
        hidden, by_layer = model.begin(
            layer_pass.kv_manager.runner.model_inputs(layer_pass.forward_batches, cache_type=_TieredCache)
        )
        layer_pass.activations.put(hidden)
        calls.append(by_layer)
    for layer in range(model.layer_count):
        with model.layer(layer) as run:
            for turn, layer_pass in enumerate(passes, 1):
                for forward_batch in passes[turn % len(passes)].forward_batches:
                    storage.fetch(forward_batch.kv_cache, layer + (turn == len(passes)))
                hidden = run(layer_pass.activations.take(), calls[turn - 1][layer])
                storage.release(layer_pass.kv_manager)
                if layer < model.layer_count - 1:
                    layer_pass.activations.put(hidden)
                else:
                    outputs.append(hidden.flatten(0, 1)[layer_pass.wanted])
    return torch.cat(outputs)


@torch.inference_mode()
def check_schedule(model: StreamedModel, storage: MicroBatchStorage) -> None:
    """Raise UnsupportedModelError if calling the layers one by one, on packed sequences, changes the logits."""
    (text, expected), kv_manager = model.trial, KVCacheManager(model.model, Recipe(), 0, None)
    texts = [text] if kv_manager.kv_config.needs_separate_rows else [[8, 9, 2] * 3, text]
    forward_batches = [begin(kv_manager, kv_manager.empty(), ids, len(ids)) for ids in texts]
    trial = MicroBatchPass(
        kv_manager, forward_batches, [sum(map(len, texts)) - 1], ActivationBuffer(MemoryTier.device, [])
    )
    try:
        logits = model.logits(run_layers(model, storage, [trial]))[0]
    except (TypeError, ValueError, AttributeError, IndexError, RuntimeError) as error:
        raise refusal(model.checkpoint.name, f"a trial failed with {type(error).__name__}") from error
    if not (logits - expected).norm() <= (1e-2 if model.dtype == torch.float32 else 0.25) * expected.norm():
        raise refusal(model.checkpoint.name, "its logits change when its layers are called one by one")


class _MicroBatch:
    def __init__(self, kv_manager: KVCacheManager, activations: MemoryTier, capacity: float) -> None:
        self.kv_manager, self.activations, self.free_bytes = kv_manager, activations, capacity
        self.running_batch = RunningBatch()
        self.reserved: dict[Sequence, int] = {}


class BlockSchedule:
    def __init__(
        self, model: StreamedModel, storage: MicroBatchStorage, placement: Placement, size_of: Callable[[Sequence], int]
    ) -> None:
        self._model, self._storage, self._placement, self._size_of = model, storage, placement, size_of
        cache_tiers, activation_tiers = (
            [tier for tier in MemoryTier for _ in range(counts[tier])]
            for counts in (placement.cache, placement.activations)
        )
        self._micro_batches = [
            _MicroBatch(
                storage.kv_manager_in(tier),
                activation_tier,
                math.inf if tier == MemoryTier.disk else placement.cache_bytes,
            )
            for tier, activation_tier in zip(cache_tiers, activation_tiers, strict=True)
        ]
        self._waiting: deque[Sequence] = deque()
        self.steps = 0

    def _admit(self, incoming: Iterator[Sequence]) -> None:
        while sequence := self._waiting.popleft() if self._waiting else next(incoming, None):
            size = self._size_of(sequence)
            have_room = [
                candidate
                for candidate in self._micro_batches
                if len(candidate.reserved) < self._placement.rows and size <= candidate.free_bytes
            ]
            if not have_room:
                assert any(candidate.reserved for candidate in self._micro_batches), (
                    "the placement has room for any one request"
                )
                self._waiting.append(sequence)
                return
            micro_batch = min(have_room, key=lambda candidate: len(candidate.reserved))
            micro_batch.reserved[sequence], sequence.prefill_left = size, sequence.prompt_len
            micro_batch.free_bytes -= size
            micro_batch.running_batch.add(sequence, micro_batch.kv_manager.empty())

    def _plan(self, micro_batch: _MicroBatch) -> list[tuple[ForwardBatch, list[Sequence]]]:
        running_batch, kv_manager = micro_batch.running_batch, micro_batch.kv_manager
        running_batch.arrange([seq for seq in micro_batch.reserved if not seq.prefill_left])
        planned, left = [], self._placement.tokens - len(running_batch.rows)
        if running_batch.kv_cache:
            last_ids = [seq.ids[-1] for seq in running_batch.rows]
            planned.append((begin(kv_manager, running_batch.kv_cache, last_ids), list(running_batch.rows)))
        for seq in running_batch.prefilling:
            assert seq.kv_cache is not None
            if (count := min(seq.prefill_left, left)) > 0:
                planned.append((begin(kv_manager, seq.kv_cache, seq.next_ids(count), seq.prompt_len), [seq]))
                left -= count
        return planned

    @torch.inference_mode()
    def step(self, incoming: Iterator[Sequence]) -> bool:
        """Admit requests, and run one forward pass for every micro-batch. Returns False if nothing was left to run."""
        self._admit(incoming)
        plans = [(micro_batch, planned) for micro_batch in self._micro_batches if (planned := self._plan(micro_batch))]
        if not plans:
            return False
        passes, spans, total = [], {}, 0
        for micro_batch, planned in plans:
            for together in (
                [[entry] for entry in planned] if micro_batch.kv_manager.kv_config.needs_separate_rows else [planned]
            ):
                wanted: list[int] = []
                end = 0
                for forward_batch, sequences in together:
                    for seq in sequences:
                        end += (count := len(forward_batch.token_ids) // len(sequences))
                        kept = seq.logits_needed(count)
                        wanted += range(end - kept, end)
                        spans[seq] = count, range(total, total := total + kept)
                activations = ActivationBuffer(micro_batch.activations, self._storage.directories)
                passes.append(
                    MicroBatchPass(
                        micro_batch.kv_manager, [forward_batch for forward_batch, _ in together], wanted, activations
                    )
                )
        hidden = run_layers(self._model, self._storage, passes)
        passes.clear()
        for micro_batch, planned in plans:
            self._store(micro_batch, planned)
        ended = self._advance(spans, hidden)
        for micro_batch, _ in plans:
            leaving = [seq for seq in micro_batch.reserved if seq in ended]
            micro_batch.running_batch.arrange([seq for seq in micro_batch.running_batch.rows if seq not in ended])
            for seq in leaving:
                micro_batch.running_batch.take(seq)
                micro_batch.free_bytes += micro_batch.reserved.pop(seq)
        self.steps += 1
        return True

    def _store(self, micro_batch: _MicroBatch, planned: list[tuple[ForwardBatch, list[Sequence]]]) -> None:
        while planned:
            forward_batch, sequences = planned.pop(0)
            kv_cache = forward_batch.commit(lambda: self._storage.release(micro_batch.kv_manager))
            micro_batch.running_batch.replace(sequences[0], kv_cache)
        self._storage.release(micro_batch.kv_manager, ends_step=True)

    def _advance(self, spans: dict[Sequence, tuple[int, range]], hidden: Tensor) -> set[Sequence]:
        """Sample from `hidden`, and return the finished sequences. Prompt logits are computed in bounded chunks."""
        ended, most = set(), self._placement.rows * len(self._micro_batches)
        logits, first = hidden[:0], 0
        for seq, (count, span) in spans.items():
            seq.cached_len, seq.prefill_left = seq.cached_len + count - len(span), max(seq.prefill_left - count, 0)
            while span and seq not in ended:
                if span.start >= first + len(logits):
                    del logits
                    logits, first = self._model.logits(hidden[span.start : span.start + most]), span.start
                ready = logits[span.start - first : span.stop - first]
                seq.cached_len, span = seq.cached_len + len(ready), span[len(ready) :]
                if _advance_sequence(seq, ready):
                    ended.add(seq)
                del ready
        return ended


def _advance_sequence(sequence: Sequence, logits: Tensor) -> bool:
    """Advance a sequence by the logits of its newest tokens. Returns whether it has finished."""
    try:
        reason = sequence.advance(logits, argmax_rows(logits))
    except Error as error:
        sequence.request.publish(outcome=error)
        return True
    if reason:
        sequence.end(reason)
    return bool(reason)
