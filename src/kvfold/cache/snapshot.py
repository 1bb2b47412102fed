"""The whole state of a cache as named arrays, for saved files and for the store."""

import numpy as np
import torch

from kvfold.cache.config import KVCacheConfig
from kvfold.cache.padding import HIDDEN, PADDING, PaddingMask
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.indexing import Indices
from kvfold.paging.layout import MAX_TOKENS
from kvfold.paging.page_table import PageTable
from kvfold.paging.transfer import as_bytes, export_heads, from_bytes, import_heads
from kvfold.utils.archive import Archive, Array, DeferredArray


def describe_layouts(kv_cache: PagedKVCache) -> list[object]:
    """All that gives the arrays their meaning. It is part of the stored formats."""

    def layout(stream: PageTable) -> list[object]:
        own, body = stream.layout, stream.layout.body
        window = [own.exact_dtype, own.sinks, own.recent, own.step] if own.residual else []
        return [
            body.kind,
            body.bits,
            body.tokens,
            body.width,
            body.group,
            own.framed,
            *window,
            *[body.size] * body.is_coded,
        ]

    return [
        [layer, heads.kv_heads, heads.window, layout(heads.keys), layout(heads.values)]
        for layer, heads, _ in kv_cache.layers()
    ]


def export_state(kv_cache: PagedKVCache, skipped: dict[int, int] | None = None) -> dict[str, Array | DeferredArray]:
    """`skipped` gives, by layer, how many body tokens are stored elsewhere."""
    tensors = export_common(kv_cache)
    for layer in sorted(kv_cache.places):
        tensors |= export_layer(kv_cache, layer, (skipped or {}).get(layer, 0))
    return tensors


def export_common(kv_cache: PagedKVCache) -> dict[str, Array | DeferredArray]:
    padding_mask = kv_cache.padding_mask
    tensors: dict[str, Array | DeferredArray] = {
        "shares": kv_cache.shares,
        "plain": kv_cache.origin.cacheable_prefix_len,
    }
    if padding_mask.marks is not None:
        tensors["marks"] = padding_mask.marks
    for name, own in kv_cache.kv_config.spec.states.items():
        tensors[name] = as_bytes(kv_cache.states[name].to(own.dtype).flatten(1).contiguous())
    return tensors


def export_layer(kv_cache: PagedKVCache, layer: int, skipped: int = 0) -> dict[str, Array | DeferredArray]:
    group, place = kv_cache.places[layer]
    heads, numbers = kv_cache.groups[group], kv_cache.groups[group].numbers(place).ravel()
    tensors: dict[str, Array | DeferredArray] = {f"{layer}.evicted": heads.evicted[numbers]}
    for side in ("keys", "values"):
        tensors |= export_heads(getattr(heads, side), numbers, f"{layer}.{side}", skipped)
    if heads.written_positions:
        tensors |= export_heads(heads.written_positions, numbers, f"{layer}.positions")
    for name, array in heads.records().items():
        tensors[f"{layer}.{name}"] = as_bytes(torch.as_tensor(array)[numbers].unsqueeze(1).flatten(1))
    return tensors


def check_rows(kv_config: KVCacheConfig, archive: Archive) -> int:
    """How many rows there are, which the archive's own size has to bear out."""
    rows = len(archive.read("shares", (None,), "F64"))
    archive.require(rows, "it has no rows")
    for group in kv_config.grouping.groups:
        for layer in group.layers:
            heads = 1 if layer in kv_config.projections else group.shape.kv_heads
            archive.read(f"{layer}.evicted", (rows * heads,), "I64")
    return rows


def import_state(
    kv_cache: PagedKVCache,
    archive: Archive,
    skipped: dict[int, int] | None = None,
    by_layer: dict[int, Archive] | None = None,
) -> None:
    """A layer at a time, so that one which spills is never in memory whole. Layers may have archives of their own."""
    rows, length = kv_cache.padding_mask.rows, archive.field("tokens", int, most=MAX_TOKENS)
    marks = archive.read("marks", (rows, None), "I8").copy() if "marks" in archive else None
    stored = np.full(rows, length)
    if marks is not None:
        archive.require(
            marks.shape[1] <= length and ((marks >= PADDING) & (marks <= HIDDEN)).all(), "marks are out of range"
        )
        stored -= (marks == PADDING).sum(1)
    kv_cache.padding_mask = PaddingMask(rows, length, marks)
    kv_cache.shares = archive.read("shares", (rows,), "F64").copy()
    archive.require((kv_cache.shares >= 0).all(), "shares are out of range")
    kv_cache.origin = kv_cache.origin.restored(archive.read("plain", (rows,), "I64"), archive.field("shifted", bool))
    kv_cache.states = {
        name: from_bytes(archive.read(name, (rows, own.nbytes)), own.dtype, own.device).view(rows, *own.shape).clone()
        for name, own in kv_cache.kv_config.spec.states.items()
    }
    for layer, heads, numbers in kv_cache.layers():
        archive = by_layer[layer] if by_layer else archive
        for side in ("keys", "values"):
            import_heads(getattr(heads, side), numbers, f"{layer}.{side}", archive, (skipped or {}).get(layer, 0))
        heads.evicted[numbers] = archive.read(f"{layer}.evicted", numbers.shape, "I64")
        if f"{layer}.positions.counters" in archive:
            import_heads(heads.write_positions(), numbers, f"{layer}.positions", archive)
        archive.require(_is_consistent(heads, numbers, stored), f"the counts of layer {layer} do not agree")
        _import_records(heads, numbers, layer, archive)
        heads.settle(numbers)


def _is_consistent(heads: GroupCache, numbers: Indices, stored: Indices) -> bool:
    keys, values, positions = heads.keys, heads.values, heads.written_positions
    conditions = [
        heads.evicted[numbers] >= 0,
        heads.seen[numbers] == np.repeat(stored, heads.kv_heads),
        keys.length[numbers] == values.length[numbers],
        keys.start[numbers] == values.start[numbers],
        (keys.start[numbers] == 0) | (heads.window > 0),
        (keys.sinks[numbers] == values.sinks[numbers]) | (not heads.spiller),
        *((side.sinks[numbers] == side.layout.sinks) | (not side.layout.body.is_coded) for side in (keys, values)),
    ]
    if positions:
        conditions += [positions.start[numbers] == 0, positions.length[numbers] <= keys.length[numbers]]
    return all(condition.all() for condition in conditions)


@torch.inference_mode(False)
def _import_records(heads: GroupCache, numbers: Indices, layer: int, archive: Archive) -> None:
    has_enough = heads.make_room_for(
        lambda name: archive.read(f"{layer}.{name}", (len(numbers), None)).shape[1], numbers
    )
    archive.require(has_enough, f"the records of layer {layer} are too few")
    for name, array in heads.records().items():
        own = torch.as_tensor(array)
        data = archive.read(f"{layer}.{name}", (len(numbers), own[0].numel() * own.itemsize))
        own[numbers] = from_bytes(data, own.dtype, own.device).view(len(numbers), *own.shape[1:])
    archive.require(heads.are_records_sound(numbers), f"the records of layer {layer} are out of range")
