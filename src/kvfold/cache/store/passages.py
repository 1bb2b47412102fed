"""The entries by which `blend` finds a stored text anywhere in a prompt, and the loading of such a passage.

A `text` entry holds the ids of a span of a cache, and the keys of the entries that have its pages. An `anchor` entry
points into a text. The first text that has an anchor keeps it, until the text turns out to be gone.
"""

import hashlib
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvfold.cache.blending.matching import EarlierText, Passage, anchors_of
from kvfold.cache.blending.sources import LoadedPassage, excerpt, reusable_spans
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.store.blocks import Blocks
from kvfold.cache.store.chains import Chain, Ids
from kvfold.cache.store.coded_blocks import blocks_of
from kvfold.cache.store.hierarchy import Hierarchy
from kvfold.cache.store.index import Entry
from kvfold.paging.layout import MAX_TOKENS
from kvfold.utils import archive
from kvfold.utils.archive import Archive, Array
from kvfold.utils.errors import DamagedError

_KEY_BYTES = 32


@dataclass(frozen=True)
class StoredText:
    key: bytes
    first_block: int
    blocks: list[bytes]
    end: bytes
    """The key of the entry that has the tokens after the blocks, or empty."""


StoredPassage = Passage[StoredText]


def _anchor_key(root: bytes, anchor: bytes) -> bytes:
    return hashlib.sha256(root + b"N" + anchor).digest()


def anchor_keys(root: bytes, ids: Ids) -> list[bytes]:
    return [_anchor_key(root, anchor) for _, anchor in anchors_of(ids)]


class PassageEntries:
    """The texts and anchors of one cache. `root` is that of its exact prefixes, also if `chain` is a blended one."""

    def __init__(self, root: bytes, chain: Chain, blocks: Blocks, label: str, *, has_end: bool) -> None:
        self._label, self._contents = label, dict[bytes, tuple[str, int, dict[str, object], dict[str, Array]]]()
        self.pages: set[bytes] = set()
        """The keys of the blocks and the end that the texts name."""
        count = min(blocks.count, len(chain.blocks))
        for span in reusable_spans(blocks.kv_cache, len(chain.ids) if has_end else chain.tokens_in(count)):
            needs_end = span.stop > chain.tokens_in(count)
            first, last = chain.blocks_in(span.start), min(chain.blocks_in(span.stop - 1) + 1, count)
            if needs_end:  # which is loaded on top of the last block that it leaves out
                first = min(first, max(blocks.count_before_end - 1, 0))
            keys, ids = chain.blocks[first:last], chain.ids[span.start : span.stop].astype(np.int64)
            end = chain.end(len(chain.ids)) if needs_end else b""
            self.pages.update(keys, [end])
            key = hashlib.sha256(b"".join([b"T", *keys, end, span.start.to_bytes(8, "little"), ids.tobytes()])).digest()
            tensors = {"ids": ids, "blocks": _as_array(b"".join(keys)).reshape(-1, _KEY_BYTES), "end": _as_array(end)}
            self._contents[key] = "text", span.start, {"first_block": first}, tensors
            for index, anchor in anchors_of(ids):
                content = "anchor", span.start + index, dict[str, object](), {"text": _as_array(key)}
                self._contents.setdefault(_anchor_key(root, anchor), content)

    @property
    def keys(self) -> list[bytes]:
        return list(self._contents)

    def entry(self, key: bytes) -> Entry:
        kind, position, about, tensors = self._contents[key]
        data = archive.to_bytes(kind, {"key": key.hex(), "tokens": position, "label": self._label, **about}, tensors)
        return Entry(key, len(data), position, self._label, data)


def _as_array(data: bytes) -> Array:
    return np.frombuffer(data, np.uint8)


class StoreIndex:
    """A `TextIndex` over the tiers, for the prompt of one chain."""

    def __init__(self, tiers: Hierarchy, chain: Chain) -> None:
        self._tiers, self._chain = tiers, chain
        self._texts: dict[bytes, list[EarlierText[StoredText]]] = {}

    def known(self, anchors: Sequence[bytes]) -> Container[bytes]:
        by_key = {_anchor_key(self._chain.root, anchor): anchor for anchor in anchors}
        return {by_key[key] for key in self._tiers.present(list(by_key))}

    def places(self, anchor: bytes) -> Iterable[tuple[EarlierText[StoredText], int]]:
        for pointer in self._tiers.read([key := _anchor_key(self._chain.root, anchor)]):
            try:
                text_key, position = pointer.archive.read("text", (_KEY_BYTES,)).tobytes(), pointer.entry.tokens
                if text_key not in self._texts:
                    entries = self._tiers.read([text_key])
                    self._texts[text_key] = list(self._stored_runs(entries[0].archive, text_key)) if entries else []
                for run in self._texts[text_key]:
                    if run.first <= position < run.first + len(run.ids):
                        return [(run, position - run.first)]
                self._tiers.forget([key])  # so that the next text with this anchor gets it
            except DamagedError:
                self._tiers.discard(pointer.level, key)
        return []

    def _stored_runs(self, entry: Archive, key: bytes) -> Iterator[EarlierText[StoredText]]:
        """Yield the runs of a text whose pages the tiers still list. Blocks that no passage uses are evicted first."""
        first, ids = entry.field("tokens", int, most=MAX_TOKENS), entry.read("ids", (None,), "I64")
        blocks = [block.tobytes() for block in entry.read("blocks", (None, _KEY_BYTES))]
        text = StoredText(
            key, entry.field("first_block", int, most=first), blocks, entry.read("end", (None,)).tobytes()
        )
        keys = [*blocks, text.end] if text.end else blocks
        edges = [self._chain.tokens_in(text.first_block + number) for number in range(len(keys))] + [MAX_TOKENS]
        present = self._tiers.present(keys)
        changes = np.flatnonzero(np.diff([0, *(key in present for key in keys), 0]))
        for begin, end in changes.reshape(-1, 2).tolist():
            start = max(edges[begin], first)
            yield EarlierText(ids[start - first : max(edges[end] - first, 0)], start, text)


def load_passage(tiers: Hierarchy, chain: Chain, passage: StoredPassage, empty: PagedKVCache) -> LoadedPassage | None:
    """Return as much of a passage of the prompt `chain` as is still stored, from its start on."""
    text, blocks = passage.source, blocks_of(empty)
    first, last = chain.blocks_in(passage.source_start), chain.blocks_in(passage.source_stop - 1) + 1
    available = text.first_block + len(text.blocks)
    ends, held = tiers.read([text.end]) if text.end and last > available else [], 0
    keys = []
    try:
        last = ends[0].archive.field("blocks", int, most=available) if ends else min(last, available)
        first = max(min(first, last - 1) if ends else first, text.first_block)
        keys = text.blocks[first - text.first_block : last - text.first_block]
        loaded = _load_blocks(tiers, blocks, keys, first)
        held = chain.tokens_in(first + loaded) if loaded else 0
        if ends and first + loaded == last:
            blocks.finish(ends[0].archive)
            tiers.promote(ends, keys := [*keys, text.end])
            held = blocks.kv_cache.padding_mask.length
    except DamagedError:
        tiers.discard(ends[0].level, text.end)
    kept = passage.within(0, passage.start + held - passage.source_start)
    anchors = anchor_keys(chain.root, chain.ids[kept.start : kept.stop])
    if kept.stop < passage.stop:  # the rest is prefilled, and that new text is to get its anchors
        tiers.forget(list(set(anchor_keys(chain.root, chain.ids[passage.start : passage.stop])) - set(anchors)))
    tiers.touch([*keys, text.key, *anchors])
    return excerpt(blocks.kv_cache, kept) if kept else None


def _load_blocks(tiers: Hierarchy, blocks: Blocks, keys: list[bytes], first: int) -> int:
    """Load these blocks at their own places, from block `first` on. Returns how many were intact."""
    for done in range(0, len(keys), blocks.at_once):
        batch, data = keys[done : done + blocks.at_once], []
        for entry in (entries := tiers.read(batch)):
            try:
                data.append([blocks.read(layer, entry.archive) for layer in blocks.layers])
            except DamagedError:
                tiers.discard(entry.level, entry.entry.key)
                break
        if data:
            blocks.add(first + done, data)
            tiers.promote(entries[: len(data)], keys)
        if len(data) < len(batch):
            return done + len(data)
    return len(keys)
