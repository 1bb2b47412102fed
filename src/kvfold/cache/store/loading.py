"""Finds the longest stored prefix of a text, and loads it."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.store.blocks import Blocks
from kvfold.cache.store.chains import Chain
from kvfold.cache.store.hierarchy import Found, Hierarchy
from kvfold.utils.archive import Array
from kvfold.utils.errors import DamagedError, InputError


@dataclass(frozen=True)
class Match:
    """What the tiers list, which may yet turn out damaged."""

    chain: Chain
    blocks: int
    ends: list[int]
    """Lengths, longest first."""
    tokens: int


def match(tiers: Hierarchy, chain: Chain, shape: Blocks) -> Match:
    # The last token has to be read again for its logits. Only blocks' own kind of cache can be cropped for that.
    length = len(chain.ids)
    blocks = tiers.leading(chain.blocks) if shape.layers else 0
    usable = chain.tokens_in(min(blocks, chain.blocks_in(length - 1))) if shape.are_enough else 0
    longest = length if shape.are_enough and length > 1 else length - 1
    if shape.layers:
        longest = min(longest, shape.opening + blocks * shape.step + shape.most_waiting)
    for keys in chain.ends(longest, max(usable, 1)):
        if found := tiers.present(list(keys)):
            ends = sorted((keys[key] for key in found), reverse=True)
            return Match(chain, blocks, ends, ends[0])
    return Match(chain, blocks, [], usable)


class _ShortError(Exception):
    def __init__(self, blocks: int) -> None:
        self.blocks = blocks


class Loader:
    def __init__(self, tiers: Hierarchy, found: Match, make_empty: Callable[[int], PagedKVCache]) -> None:
        """`make_empty` gives contents of one row, ready for this many tokens. It stops early once it `is_abandoned`."""
        self._tiers, self._match, self._chain, self._make_empty = tiers, found, found.chain, make_empty
        self.deepest_level = 0
        self.thread: threading.Thread | None = None

    def load(self) -> PagedKVCache | None:
        """The longest prefix that is whole, with every byte of it checked."""
        chain, available = self._chain, self._match.blocks
        for tokens in self._match.ends:
            for end in self._tiers.read([chain.end(tokens)]):
                try:
                    needed = end.archive.field("blocks", int, most=chain.blocks_in(tokens))
                    if needed <= available:
                        return self._with_end(needed, end, tokens)
                except _ShortError as short:
                    available = short.blocks
                except DamagedError:
                    self._tiers.discard(end.level, end.entry.key)
        shape = Blocks(self._make_empty(self._match.tokens))
        if not shape.are_enough or not self._load_blocks(shape, min(available, chain.blocks_in(len(chain.ids) - 1))):
            return None
        self._tiers.touch(chain.blocks[: shape.count])
        return shape.kv_cache

    def _with_end(self, needed: int, end: Found, tokens: int) -> PagedKVCache:
        shape = Blocks(self._make_empty(tokens))
        if (loaded := self._load_blocks(shape, needed)) < needed:
            raise _ShortError(loaded)
        end.archive.require(end.entry.tokens == tokens, "it has another length")
        end.archive.require(not needed or end.archive.about.get("frames") == shape.frames(), "it has other frames")
        shape.finish(end.archive)
        self._used([end], used := [*self._chain.blocks[:needed], end.entry.key])
        self._tiers.touch(used)
        return shape.kv_cache

    def _used(self, found: Sequence[Found], chain: Sequence[bytes]) -> None:
        self._tiers.promote(found, chain)
        self.deepest_level = max([self.deepest_level, *(own.level for own in found)])

    def _load_blocks(self, shape: Blocks, count: int) -> int:
        """Some at a time, so that a cache which spills is never in memory whole. Returns how many were sound."""
        done, frames = 0, None
        while done < count:
            keys = self._chain.blocks[done : min(count, done + shape.at_once)]
            sound: list[Found] = []
            data = []
            for block in self._tiers.read(keys):
                try:
                    if frames is None:
                        shape.begin(block.archive)
                        frames = shape.frames()
                    if block.archive.about.get("frames") != frames:
                        # They are from a cache that did not start from this first block, and of no use beside it.
                        ends = [self._chain.end(tokens) for tokens in self._match.ends]
                        self._tiers.forget(self._chain.blocks[done + len(sound) :] + ends)
                        break
                    data.append([shape.read(layer, block.archive) for layer in shape.layers])
                except DamagedError:
                    self._tiers.discard(block.level, block.entry.key)
                    break
                sound.append(block)
            if sound:
                pages = shape.make_room(range(done, done := done + len(sound)))
                for layer, own in zip(shape.layers, zip(*data, strict=True), strict=True):
                    shape.fill(layer, pages[layer], own)
                shape.settle()
                self._used(sound, self._chain.blocks[:done])
            if len(sound) < len(keys):
                break
        return done

    def load_by_layer(self) -> PagedKVCache | None:
        """Returns once the pages are set aside. A thread fills them, and a pass waits for each layer in turn."""
        chain = self._chain
        shape = Blocks(self._make_empty(self._match.tokens))
        count = min(self._match.blocks, chain.blocks_in(len(chain.ids) - 1))
        if not shape.are_enough or any(heads.spiller or heads.index for heads in shape.kv_cache.groups) or count < 2:
            return self.load()
        if not self._load_blocks(shape, 1):
            return None
        pages, arrival = shape.make_room(range(1, count)), Arrival()
        # A fork of its own keeps the pages from being used again while they are written.
        shape.kv_cache, kv_cache = shape.kv_cache.fork(), shape.kv_cache

        def fill() -> None:
            try:
                blocks = self._tiers.open(chain.blocks[1:count])
                for layer in shape.layers:
                    shape.fill(layer, pages[layer], [read(layer, block) for block in blocks])
                    arrival.add(layer)
                self._tiers.promote([block for block in blocks if block.entry.data], chain.blocks[:count])
                self._tiers.touch(chain.blocks[:count])
            except (InputError, OSError):
                pass  # whoever waits for a missing layer is told
            finally:
                arrival.end(len(shape.layers))

        def read(layer: int, block: Found) -> Array:
            try:
                return shape.read(layer, block.archive)
            except (DamagedError, OSError):
                self._tiers.discard(block.level, block.entry.key)
                raise

        kv_cache.wait_for, kv_cache.is_loading = arrival.wait_for, arrival.is_loading
        self.thread = threading.Thread(target=fill, name="kvfold-load")
        self.thread.start()
        return kv_cache


class Arrival:
    def __init__(self) -> None:
        self._layers: set[int] = set()
        self._is_whole: bool | None = None
        self._changed = threading.Condition()

    def add(self, layer: int) -> None:
        with self._changed:
            self._layers.add(layer)
            self._changed.notify_all()

    def end(self, layers: int) -> None:
        with self._changed:
            self._is_whole = len(self._layers) == layers
            self._changed.notify_all()

    def is_loading(self) -> bool:
        return self._is_whole is None

    def wait_for(self, layer: int | None) -> None:
        """None is all of them."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_whole is not None or layer in self._layers)
        if not self._is_whole and layer not in self._layers:
            raise DamagedError(
                "An entry of the store turned out damaged while its layers were loading. Open the text again, which "
                "gives the part that is sound, or call reset()."
            )
