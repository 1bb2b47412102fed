"""The entries under which a store keeps a cache of one row: its blocks, its end, and the index of its passages."""

from collections.abc import Iterator, Sequence

from kvfold.cache.padding import PaddingMask
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.provenance import BlendRecord
from kvfold.cache.store.chains import Ids
from kvfold.cache.store.coded_blocks import blocks_of
from kvfold.cache.store.index import Entry
from kvfold.cache.store.passages import PassageEntries
from kvfold.cache.store.store_keys import StoreKeys


class RowEntries:
    """The keys are known at once. The bytes are made later, and only for the entries that a tier lacks."""

    def __init__(self, store_keys: StoreKeys, kv_cache: PagedKVCache, ids: Ids, length: int, dropped: str) -> None:
        blend, ids = kv_cache.provenance.blend, ids[: kv_cache.provenance.cacheable_prefix_len[0]]
        self._blocks, self._label, self._length = blocks_of(kv_cache), store_keys.label, length
        self.chain = chain = store_keys.chain(ids, length, _tag_of(blend) if blend else dropped)
        has_end = len(chain.ids) == length
        self.end_keys = [chain.end(length)] if has_end else []
        block_keys = chain.blocks[: self._blocks.count] if self._blocks.are_enough or has_end else []
        self._block_numbers = {key: number for number, key in enumerate(block_keys)}
        self.keys = block_keys + self.end_keys
        if has_end:
            kv_cache.padding_mask = PaddingMask(1, length)
        self._passages = None
        if kv_cache.kv_config.recipe.blend and not dropped:
            root = store_keys.chain(ids[:0], length).root
            self._passages = passages = PassageEntries(root, chain, self._blocks, self._label, has_end=has_end)
            # Nothing but its passages can lead to a blended cache's pages.
            self.keys = [key for key in self.keys if not blend or key in passages.pages] + passages.keys

    def make(self, places: Sequence[int]) -> Iterator[list[Entry]]:
        """Yield the entries of the keys at these places, a few at a time."""
        blocks, numbers = self._blocks, self._block_numbers
        wanted, frames = [self.keys[place] for place in places], blocks.frames() if places else ""
        wanted_blocks = [key for key in wanted if key in numbers]
        for first in range(0, len(wanted_blocks), blocks.at_once):
            batch = wanted_blocks[first : first + blocks.at_once]
            exported = blocks.export([numbers[key] for key in batch], [self._header(key, frames) for key in batch])
            yield list(map(self._entry, batch, exported))
        for key in set(self.end_keys).intersection(wanted):
            yield [self._entry(key, blocks.export_end(self._header(key, frames)))]
        if self._passages and (rest := [key for key in wanted if key not in numbers and key not in self.end_keys]):
            yield list(map(self._passages.entry, rest))

    def _tokens_at(self, key: bytes) -> int:
        return self.chain.tokens_in(self._block_numbers[key] + 1) if key in self._block_numbers else self._length

    def _header(self, key: bytes, frames: str) -> dict[str, object]:
        return {"key": key.hex(), "tokens": self._tokens_at(key), "label": self._label, "frames": frames}

    def _entry(self, key: bytes, data: bytes) -> Entry:
        return Entry(key, len(data), self._tokens_at(key), self._label, data)


def _tag_of(blend: BlendRecord) -> str:
    """It stands where the digest of a dropped text would, so no lookup of a prefix has a blended cache's root."""
    return " ".join(["blended", *(f"{span.start}-{span.stop}" for span in blend.spans)])
