"""Cuts a cache into the store's entries, and puts one together from them.

A *block* holds the same few whole pages of every layer that keeps all its tokens. An *end* holds all the rest of a
cache at one length: windows, part-filled pages, and the whole of layers that slide, evict or recur.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from kvfold.cache.padding import PaddingMask
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.snapshot import export_state, import_state
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.indexing import Indices, ranges
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.paging.page_table import PageTable
from kvfold.paging.transfer import export_opening, import_opening, read_frames, read_pages
from kvfold.utils import archive
from kvfold.utils.archive import Archive, Array

_BATCH_BYTES = 16 << 20
_SIDES = ("keys", "values")


class Blocks:
    """For contents of one row."""

    def __init__(self, kv_cache: PagedKVCache) -> None:
        self.kv_cache, kv_config = kv_cache, kv_cache.kv_config
        layers, limit = list(kv_cache.layers()), kv_config.spec.context_length
        self.layers = {
            layer: (heads, numbers)
            for layer, heads, numbers in layers
            if not kv_config.recipe.depends_on_passes and (not heads.window or (limit and heads.window > limit))
        }
        self.are_enough = len(self.layers) == len(layers) and not kv_cache.states
        """Whether a cache can resume after any block, without an end."""
        if not self.are_enough:
            # Another text's first block has other frames, and no hit could begin from it to take them over.
            self.layers = {layer: own for layer, own in self.layers.items() if not own[0].keys.layout.framed}
        streams = [getattr(heads, side) for heads, _ in self.layers.values() for side in _SIDES]
        self.opening = max((stream.layout.sinks for stream in streams), default=0)
        self.step = max([PAGE_TOKENS, *(stream.layout.body.tokens for stream in streams)])
        self.most_waiting = max((stream.layout.residual for stream in streams), default=0) + self.step
        """How many tokens an end can have after its last block."""
        block_bytes = sum(sum(self._sizes(*own)) for own in self.layers.values())
        self.at_once = max(1, _BATCH_BYTES // max(block_bytes, 1))
        """How many blocks are read or written together."""

    def _pages(self, stream: PageTable) -> int:
        return self.step // stream.layout.body.tokens

    def _sizes(self, heads: GroupCache, numbers: Indices) -> list[int]:
        return [len(numbers) * self._pages(side) * side.layout.body.nbytes for side in (heads.keys, heads.values)]

    @property
    def count(self) -> int:
        """How many blocks the contents fill."""
        filled = (
            side.body_tokens(numbers).min()
            for heads, numbers in self.layers.values()
            for side in (heads.keys, heads.values)
        )
        has_slid = any(heads.keys.start.any() for heads, _ in self.layers.values())
        return 0 if has_slid else int(min(filled, default=0)) // self.step

    def frames(self) -> str:
        """Packed rows mean something only beside the frames that they were coded against."""
        frames = [
            read_frames(heads.keys, numbers) for heads, numbers in self.layers.values() if heads.keys.layout.framed
        ]
        return xxhash.xxh3_64_hexdigest(b"".join(own.tobytes() for own in frames)) if frames else ""

    def _cells(self, stream: PageTable, numbers: Indices, blocks: Sequence[int]) -> tuple[Indices, Indices]:
        """In the order of block, head and page."""
        first = np.repeat(np.array(blocks) * self._pages(stream), len(numbers))
        owners, columns = ranges(first, first + self._pages(stream))
        return numbers[owners % len(numbers)], columns

    def export(self, blocks: Sequence[int], abouts: Sequence[dict[str, object]]) -> Iterator[bytes]:
        pages = {
            str(layer): np.hstack(
                [
                    read_pages(side, *self._cells(side, numbers, blocks)).reshape(len(blocks), -1)
                    for side in (heads.keys, heads.values)
                ]
            )
            for layer, (heads, numbers) in self.layers.items()
        }
        for place, (block, about) in enumerate(zip(blocks, abouts, strict=True)):
            tensors: dict[str, Array] = {name: own[place] for name, own in pages.items()}
            for layer, (heads, numbers) in self.layers.items() if block == 0 else ():
                for side in _SIDES:
                    tensors |= export_opening(getattr(heads, side), numbers, f"{layer}.{side}")
            yield archive.to_bytes("block", about, tensors)

    def export_end(self, about: dict[str, object]) -> bytes:
        about = {**about, "blocks": self.count, "shifted": self.kv_cache.origin.is_shifted}
        return archive.to_bytes(
            "end", about, export_state(self.kv_cache, dict.fromkeys(self.layers, self.count * self.step))
        )

    def begin(self, first: Archive) -> None:
        for layer, (heads, numbers) in self.layers.items():
            for side in _SIDES:
                import_opening(getattr(heads, side), numbers, f"{layer}.{side}", first)

    def make_room(self, blocks: range) -> dict[int, list[Indices]]:
        """Lengthens the heads by these blocks, and returns each layer's pages for `fill`."""
        pages: dict[int, list[Indices]] = {}
        for heads in dict.fromkeys(heads for heads, _ in self.layers.values()):
            layers = [layer for layer, (own, _) in self.layers.items() if own is heads]
            sides = []
            for side in (heads.keys, heads.values):
                cells = [self._cells(side, self.layers[layer][1], blocks) for layer in layers]
                sides.append(side.new_pages(*map(np.concatenate, zip(*cells, strict=True))).reshape(len(layers), -1))
                side.packed[:] = side.length[:] = side.sinks + blocks.stop * self.step
            pages |= {layer: [own[place] for own in sides] for place, layer in enumerate(layers)}
        self.kv_cache.padding_mask = PaddingMask(1, self.opening + blocks.stop * self.step)
        return pages

    def read(self, layer: int, block: Archive) -> Array:
        return block.read(str(layer), (sum(self._sizes(*self.layers[layer])),))

    def fill(self, layer: int, pages: list[Indices], data: Sequence[Array]) -> None:
        """With what `read` gave for each block."""
        heads, numbers = self.layers[layer]
        split = self._sizes(heads, numbers)[0]
        for own, part in zip(pages, (slice(split), slice(split, None)), strict=True):
            heads.keys.pool.write_pages(own, np.concatenate([block[part] for block in data]).reshape(len(own), -1))

    def settle(self) -> None:
        for heads in dict.fromkeys(heads for heads, _ in self.layers.values()):
            heads.settle(heads.numbers().ravel())

    def finish(self, end: Archive) -> None:
        import_state(self.kv_cache, end, dict.fromkeys(self.layers, self.count * self.step))
