"""Transfers a prompt's KV, layer by layer, from the engine that has prefilled it to one that decodes."""

from collections.abc import Callable, Mapping

from kvfold.cache import serialization
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.utils import archive
from kvfold.utils.archive import Archive
from kvfold.utils.errors import DamagedError

COMMON = -1
"""The number of the part that belongs to no layer, and is sent last."""


class KVSender:
    """`send(part, data)` is called in the engine's thread. A part that comes again replaces the earlier one."""

    def __init__(self, send: Callable[[int, bytes], None]) -> None:
        self._send, self._sent = send, set[int]()

    def send_layer(self, kv_cache: PagedKVCache, layer: int) -> None:
        """Send a layer as soon as it has all its tokens, while later layers are still computing."""
        self._sent.add(layer)
        self._send(layer, archive.to_bytes("handover", {}, serialization.export_layer(kv_cache, layer)))

    def send_the_rest(self, kv_cache: PagedKVCache) -> None:
        for layer in sorted(kv_cache.places.keys() - self._sent):
            self.send_layer(kv_cache, layer)
        about = {"tokens": kv_cache.padding_mask.length, "shifted": False}
        self._send(COMMON, archive.to_bytes("handover", about, serialization.export_common(kv_cache)))


def receive_kv(kv_manager: KVCacheManager, parts: Mapping[int, bytes], tokens: int) -> PagedKVCache:
    """Return the cache of `tokens` that a `KVSender` has sent. Raises DamagedError."""
    kv_cache = kv_manager.empty(tokens)
    if parts.keys() != {COMMON, *kv_cache.places}:
        raise DamagedError("A KV transfer lacks some layers.")
    archives = {part: Archive.of_bytes("A KV transfer", data) for part, data in parts.items()}
    archives[COMMON].field("tokens", int, tokens, tokens)
    serialization.import_state(kv_cache, archives[COMMON], by_layer=archives)
    return kv_cache
