"""A prompt's cache on its way from the engine that has read it to one that decodes, a layer at a time."""

from collections.abc import Callable, Mapping

from kvfold.cache import snapshot
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.utils import archive
from kvfold.utils.archive import Archive
from kvfold.utils.errors import DamagedError

COMMON = -1
"""The part that belongs to no layer, and comes last."""


class KVSender:
    """`send(part, data)` is called in the engine's thread. A part that comes again replaces the earlier one."""

    def __init__(self, send: Callable[[int, bytes], None]) -> None:
        self._send, self._sent = send, set[int]()

    def send_layer(self, kv_cache: PagedKVCache, layer: int) -> None:
        """As soon as it has all of its tokens, while the later layers are still computing."""
        self._sent.add(layer)
        self._send(layer, archive.to_bytes("handover", {}, snapshot.export_layer(kv_cache, layer)))

    def send_the_rest(self, kv_cache: PagedKVCache) -> None:
        for layer in sorted(kv_cache.places.keys() - self._sent):
            self.send_layer(kv_cache, layer)
        about = {"tokens": kv_cache.padding_mask.length, "shifted": False}
        self._send(COMMON, archive.to_bytes("handover", about, snapshot.export_common(kv_cache)))


def take_over(caches: KVCacheManager, parts: Mapping[int, bytes], tokens: int) -> PagedKVCache:
    kv_cache = caches.empty(tokens)
    if parts.keys() != {COMMON, *kv_cache.places}:
        raise DamagedError("A hand-over lacks some layers.")
    archives = {part: Archive.of_bytes("A hand-over", data) for part, data in parts.items()}
    archives[COMMON].field("tokens", int, tokens, tokens)
    snapshot.import_state(kv_cache, archives[COMMON], by_layer=archives)
    return kv_cache
