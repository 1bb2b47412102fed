"""Measures the inputs of the placement: the sizes of the model's parts, and their speeds on this machine."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable

import torch

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.models.hf_attention import AttentionCall
from kvfold.models.probe import find_models
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.tools.offline.placement import CacheSpeed, Curve, MemoryTier, Sizes, Speeds, Workload
from kvfold.tools.offline.schedule import attend_where_cached, begin
from kvfold.tools.offline.storage import ActivationBuffer, MicroBatchStorage
from kvfold.tools.offline.streamed import LayerCall, StreamedModel
from kvfold.utils.devices.copies import synchronize
from kvfold.utils.devices.host import usable_cpus

_SEQUENCE_BYTES, _TOKEN_BYTES = 16 << 10, 100  # of Python's objects
_TRIAL_ROWS = 1, 4, 12, 32, 64, 128
_TRIAL_SECONDS = 0.05
_TRIAL_SEQUENCES, _TRIAL_TOKENS = 8, 256
_SAMPLING_SECONDS = 2e-4


def sizes_of(kv_manager: KVCacheManager, workload: Workload, model: StreamedModel | None, fixed_ram: int) -> Sizes:
    """Return the sizes for the block schedule. Without a streamed `model`, they are for the engine, with no weights."""
    whole, empty = find_models(kv_manager.model)[0], kv_manager.empty()
    (vocabulary, hidden_size), size = whole.get_input_embeddings().weight.shape, whole.dtype.itemsize  # type: ignore[misc]
    ends = whole.get_input_embeddings(), whole.get_output_embeddings()
    inner = (module for module in whole.modules() if module not in ends and not isinstance(module, torch.nn.Embedding))
    widest = max(
        max(weight.shape[-2:]) for module in inner for weight in module.parameters(recurse=False) if weight.ndim
    )
    units, layers = model.streamer.units if model else [], len(empty.places)
    tokens, storing = (
        math.ceil(workload.prompt + workload.output),
        sum(group_cache.working_bytes(1) for group_cache in empty.groups),
    )
    # Page tables and a scorer's state, which stay in memory wherever the pages are.
    beside = 2 * sum(
        group_cache.max_overhead_bytes(tokens, tokens) + len(group_cache.evicted) * (tokens // 8 + 128)
        for group_cache in empty.groups
    )
    unit = max((unit.nbytes for unit in units), default=0)
    return Sizes(
        units=len(units),
        unit=unit,
        weights=sum(unit.nbytes for unit in units),
        fixed_ram=fixed_ram + unit * whole.device.type.startswith("cuda"),
        fixed_working=2 * unit + max((unit.cast_bytes for unit in units), default=0),
        hidden=hidden_size * size,
        token_working=size * (4 * widest + 12 * hidden_size) + (0 if model else 2 * empty.unpacked_bytes(1)),
        row_working=4 * vocabulary * (1 + (size < 4))
        + 2 * empty.unpacked_bytes(1)
        + beside
        + _SEQUENCE_BYTES
        + _TOKEN_BYTES * tokens,
        storing=storing // layers if model else storing,
        spare_cache=kv_manager.most_bytes(1, 1),
        layers=model.layer_count if model else layers,
    )


def _seconds(device: torch.device, action: Callable[[], object]) -> float:
    action()
    times: list[float] = []
    while len(times) < 10 and sum(times) < _TRIAL_SECONDS * (20 if len(times) < 3 else 1):
        synchronize(device)
        began = time.perf_counter()
        action()
        synchronize(device)
        times.append(time.perf_counter() - began)
    return statistics.median(times)


@torch.inference_mode()
def measure(
    model: StreamedModel, storage: MicroBatchStorage, workload: Workload, sizes: Sizes, most_rows: int, cached: float
) -> Speeds:
    """Time the parts of a step, in a few seconds. `cached` is the share of the files that the page cache can hold."""
    layers, head = _curves(model, [count for count in _TRIAL_ROWS if count <= most_rows])
    (cold, cold_busy), (warm, warm_busy) = _read_speeds(model)
    # On a GPU, or with a core to spare, reading takes nothing from the model.
    is_shared = model.device.type == "cpu" and torch.get_num_threads() >= usable_cpus()
    elements = sum(
        weight.nbytes // weight.dtype.itemsize
        for unit in model.streamer.units[: model.layer_count]
        for weight in unit.weights
    )
    flop_seconds, cache = layers[-1][1] / layers[-1][0] / (2 * elements), {}
    for tier in storage.tiers:
        rows, tokens = (2, PAGE_TOKENS) if tier == MemoryTier.device else (_TRIAL_SEQUENCES, _TRIAL_TOKENS)
        cache[tier] = _cache_speed(
            _CacheTrial(storage, tier, model.device), workload, min(rows, max(most_rows // 8, 2)), tokens, flop_seconds
        )
    hidden, link = torch.zeros(16, sizes.hidden, dtype=torch.uint8, device=model.device), 0.0

    def round_trip(buffer: ActivationBuffer) -> None:
        buffer.put(hidden)
        buffer.take()

    activation_transfer = {
        tier: _seconds(model.device, functools.partial(round_trip, ActivationBuffer(tier, storage.directories)))
        / hidden.nbytes
        for tier in MemoryTier
    }
    if model.device.type != "cpu":
        pinned = torch.empty(min(sizes.unit, 16 << 20), dtype=torch.uint8, pin_memory=True)
        link = _seconds(model.device, lambda: pinned.to(model.device, non_blocking=True)) / pinned.nbytes
    busy = (cached * warm_busy + (1 - cached) * cold_busy) * is_shared
    return Speeds(layers, head, cache, activation_transfer, cached * warm + (1 - cached) * cold, busy, link)


def _curves(model: StreamedModel, counts: list[int]) -> tuple[Curve, Curve]:
    """Time the layers and the LM head by batch size, on one slice of the head and on two middle layers.

    Two, because the layers of a hybrid model differ.
    """
    device, chosen = model.device, sorted({model.layer_count // 2, max(model.layer_count // 2 - 1, 0)})
    layers, head = dict.fromkeys(counts, 0.0), {}

    def begin(rows: int) -> tuple[torch.Tensor, list[LayerCall]]:
        ids = torch.arange(rows, device=device)[:, None] % 8
        return model.begin({"input_ids": ids, "use_cache": False})

    for index in chosen:
        with model.layer(index) as run:
            for rows in counts:
                hidden, calls = begin(rows)
                seconds = _seconds(device, functools.partial(run, hidden, calls[index]))
                layers[rows] += seconds * model.layer_count / len(chosen)
    parts = sum(unit.nbytes for unit in model.head) / model.head[0].nbytes
    with model.streamer.using(model.head[0]) as (weight,):
        for rows in counts:
            hidden = begin(rows)[0]
            seconds = _seconds(device, functools.partial(model.product, hidden, weight))
            head[rows] = seconds * parts + rows * _SAMPLING_SECONDS
    return list(layers.items()), list(head.items())


def _read_speeds(model: StreamedModel) -> list[tuple[float, float]]:
    """Return the wall and CPU seconds to read a byte of weights, first from disk and then from the page cache."""
    checkpoint, units, speeds = model.checkpoint, model.streamer.units[1:5] or model.streamer.units, []
    for weight in (weight for unit in units for weight in unit.weights):
        checkpoint.drop(weight)
    for _ in ("cold", "warm"):
        began, busy = time.perf_counter(), time.process_time()
        for unit in units:
            with model.streamer.using(unit):
                pass
        size = max(sum(unit.nbytes for unit in units), 1)
        seconds = (time.perf_counter() - began) / size
        speeds.append((seconds, min((time.process_time() - busy) / size, seconds)))
    return speeds


class _CacheTrial:
    """Times attention and KV writes alone, on random keys and values.

    A cache in RAM is simulated by files that stay mapped, which takes no anonymous memory.
    """

    def __init__(self, storage: MicroBatchStorage, tier: MemoryTier, device: torch.device) -> None:
        self._storage, self._tier, self._device = storage, tier, device
        self.kv_manager = storage.kv_manager_in(MemoryTier.device if tier == MemoryTier.device else MemoryTier.disk)
        self.spec = self.kv_manager.kv_config.spec

    def _release(self, *, ends_step: bool = False) -> None:
        if self._tier == MemoryTier.disk:
            self._storage.release(self.kv_manager, ends_step=ends_step)

    def _call(self, layer: int, rows: int, tokens: int) -> AttentionCall:
        shape = self.spec.layers[layer]
        head, plain = shape.head, self.spec.latents[layer][1] if shape.is_latent else 0
        sizes = (shape.group, head.key_width + plain), (1, head.key_width), (1, head.value_width)
        queries, keys, values = (
            torch.randn(rows, shape.kv_heads * group, tokens, head_dim).to(self._device, getattr(torch, head.dtype))
            for group, head_dim in sizes
        )
        return AttentionCall(layer, self.kv_manager.model, queries, keys, values, None, {})

    def run(self, kv_cache: PagedKVCache, tokens: int, prompt: int | None = None) -> tuple[PagedKVCache, float]:
        rows = kv_cache.padding_mask.rows
        calls = {
            shape: self._call(layer, rows, tokens)
            for shape, layer in {layer_spec: layer for layer, layer_spec in self.spec.layers.items()}.items()
        }
        began, forward_batch = time.perf_counter(), begin(self.kv_manager, kv_cache, [1] * rows * tokens, prompt)
        for layer, shape in self.spec.layers.items():
            if self._tier == MemoryTier.disk:
                self._storage.fetch(forward_batch.kv_cache, layer + 1)
            for _ in range(self.spec.readers[layer]):
                attend_where_cached(forward_batch, dataclasses.replace(calls[shape], layer=layer))
            self._release()
        stored = forward_batch.commit(self._release)
        self._release(ends_step=prompt is None)
        synchronize(self._device)
        return stored, time.perf_counter() - began

    def step_seconds(self, kv_cache: PagedKVCache) -> float:
        times = []
        for _ in range(4):
            kv_cache, seconds = self.run(kv_cache, 1)
            times.append(seconds)
        return statistics.median(times[1:])


def _cache_speed(trial: _CacheTrial, workload: Workload, rows: int, tokens: int, flop_seconds: float) -> CacheSpeed:
    """Time `rows` sequences of up to `tokens` tokens, and scale the result to the workload's lengths."""
    reached = workload.prompt + workload.output / 2
    length = min(math.ceil(reached), tokens)
    filled, times = zip(*(trial.run(trial.kv_manager.empty(), length, length) for _ in range(rows + 1)), strict=True)
    single, many = trial.step_seconds(filled[0]), trial.step_seconds(filled[1].join(filled[2:]))
    row = max(many - single, many / 4) / (rows - 1)
    channels = sum(
        layer.kv_heads * layer.group * (layer.head.key_width + layer.head.value_width)
        for layer in trial.spec.layers.values()
    )
    further = max(workload.prompt - length, 0) * channels * flop_seconds
    return CacheSpeed(max(single - row, 0), row * max(reached / length, 1), statistics.median(times) / length + further)
