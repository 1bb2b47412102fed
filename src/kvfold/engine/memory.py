"""The KV pool as a scheduling policy sees it: admission by bytes, eviction of cached prefixes, and preemption."""

import dataclasses
import hashlib
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from kvfold.cache.blending.plan import BlendPlan
from kvfold.cache.blending.sources import LoadedPassage
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.kv_connector import KVConnector
from kvfold.engine.kv_transfer import receive_kv
from kvfold.engine.passages import passages_to_blend
from kvfold.engine.policies.jobs import SchedulerOutput
from kvfold.engine.prefix_cache import Hit, PrefixCache
from kvfold.engine.replay_queue import ReplayQueue
from kvfold.engine.running_batch import RunningBatch
from kvfold.engine.sequence import Sequence
from kvfold.engine.store_waits import StoreWaits
from kvfold.engine.swap import Swap
from kvfold.engine.timing import Rate
from kvfold.methods.eviction.base import ReplayPrompt
from kvfold.paging.indexing import Indices, shared_length
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.paging.pool import Pool
from kvfold.utils.errors import Error


def _pages_in(pool: Pool, kv_caches: list[PagedKVCache]) -> Indices:
    page_tables = [
        page_table
        for kv_cache in kv_caches
        for group_cache in kv_cache.groups
        for page_table in group_cache.page_tables
    ]
    return np.concatenate([page_table.pages for page_table in page_tables if page_table.pool is pool])


class PoolMemory:
    """Implements `Memory`. Used bytes are measured in the pool, and growth is bounded from the page tables."""

    def __init__(
        self,
        kv_manager: KVCacheManager,
        capacity: int,
        *,
        preemption: str,
        swap: Swap | None,
        connector: KVConnector | None,
        shares_prefixes: bool,
        swap_bytes: int,
        replay_prompt: ReplayPrompt,
    ) -> None:
        self.kv_manager, self.capacity, self.connector = kv_manager, capacity, connector
        self._preemption, self.swap, self._shares_prefixes = preemption, swap, shares_prefixes
        self._swap_bytes = swap_bytes
        self.running_batch, self.prefix_cache = RunningBatch(), PrefixCache(kv_manager, swap_bytes)
        self.replay_queue = ReplayQueue(replay_prompt)
        self.long_rope: weakref.WeakSet[Sequence] = weakref.WeakSet()
        """The sequences whose caches have `longrope`'s long frequencies."""
        self.unshareable: weakref.WeakSet[Sequence] = weakref.WeakSet()
        """The sequences whose caches were filled while the model changed, and so may serve no other request."""
        self._swapped_before_replay: weakref.WeakSet[Sequence] = weakref.WeakSet()
        self.prefill_rate, self.decode_rate = Rate(), Rate()
        self.store_waits = StoreWaits(connector, self.prefill_rate)
        self.hits: Counter[str] = Counter()
        self.hit_tokens: Counter[str] = Counter()
        self.continued_tokens = 0
        """Tokens that later turns have taken from blended caches."""
        self.preemptions = Counter(swap=0, recompute=0)
        self.swapped_bytes = 0
        self.has_refused = False
        """Set whenever a request finds no room."""

    @property
    def used_bytes(self) -> int:
        beside = self.prefix_cache.bytes_beside_pages + sum(
            kv_cache.bytes_beside_pages for kv_cache in self.running_batch
        )
        return beside + sum(pool.used_bytes for pool in self.kv_manager.pools)

    def set_kv_manager(self, kv_manager: KVCacheManager) -> None:
        """Switch to another manager and drop the prefix cache. The caller moves the running requests' caches."""
        self.kv_manager, self.prefix_cache = kv_manager, PrefixCache(kv_manager, self._swap_bytes)

    def held_by(self, kv_caches: Iterable[PagedKVCache]) -> int:
        """Return the bytes of these caches together, with shared pages counted once."""
        kv_caches = list(kv_caches)
        if len(kv_caches) < 2:
            return sum(kv_cache.nbytes for kv_cache in kv_caches)
        beside = sum(kv_cache.bytes_beside_pages for kv_cache in kv_caches)
        return beside + sum(pool.measure(_pages_in(pool, kv_caches)) for pool in self.kv_manager.pools)

    def shared(self) -> float:
        kv_caches = list(self.running_batch)
        return (
            sum(pool.measure_repeats(_pages_in(pool, kv_caches)) for pool in self.kv_manager.pools) if kv_caches else 0
        )

    def _reserved_bytes(self, batch: SchedulerOutput[Sequence], *, if_alone: bool = False) -> int:
        """Return the bytes that the batch will add, with the rest of every admitted prompt and any load in progress."""
        running_batch, growth = self.running_batch, self.kv_manager.growth
        running_batch.arrange(batch.decodes)
        total = growth(running_batch.kv_cache, 1, if_alone=if_alone) if running_batch.kv_cache else 0
        for seq in running_batch.prefilling:
            assert seq.kv_cache is not None
            # A cache that slides or spills can be larger on the way than at the end.
            counts = {seq.prefill_left, batch.chunks.get(seq, seq.prefill_left)}
            total += max(
                growth(seq.kv_cache, count, seq.cached_len + seq.prefill_left, if_alone=if_alone) for count in counts
            )
        return total + self.store_waits.reserved_bytes

    def _make_room(self, needed: Callable[[], int]) -> bool:
        """Evict cached prefixes until `needed()` more bytes fit. Returns False if they still do not."""
        while (used := self.used_bytes) + (wanted := needed()) > self.capacity:
            if not self.prefix_cache.evict() and not (self.connector and self.connector.drop_late_writes()):
                self.has_refused = True
                return False
            # Until something has been freed, only a copy that is no longer needed can change the answer.
            while used > (used := self.used_bytes) and used + wanted > self.capacity and self.prefix_cache.evict():
                pass
        return True

    def fits(self, batch: SchedulerOutput[Sequence]) -> bool:
        if self._make_room(lambda: self._reserved_bytes(batch)):
            return True
        # Running requests come first. The one that was loading will prefill its prompt instead.
        has_freed = self.store_waits.give_up_load() or self._drop_draft_caches() or self._drop_passages()
        return has_freed and self.fits(batch)

    def _drop_draft_caches(self) -> bool:
        """Free the draft caches, which only add speed. Returns whether there were any."""
        holders = [seq for seq in self.running_batch.sequences if seq.draft_cache]
        for seq in holders:
            seq.draft_cache = None
        return bool(holders)

    def _drop_passages(self) -> bool:
        """Free the passages that wait to be blended, which are then prefilled. Returns whether there were any."""
        holders = [seq for seq in self.running_batch.prefilling if seq.blend_plan]
        for seq in holders:
            seq.blend_plan = None
        return bool(holders)

    def has_room_for_drafts(self, batch: SchedulerOutput[Sequence], drafts: int, extra_bytes: int) -> bool:
        """Whether each of the batch's decodes can store `drafts` more tokens. No request is preempted for that."""
        kv_cache, growth = self.running_batch.kv_cache, self.kv_manager.growth
        # A step may run as several passes, and the others' decodes are then not in the batch.
        others = [seq.kv_cache for seq in self.running_batch.sequences if seq.kv_cache and not seq.prefill_left]

        def needed(if_alone: bool) -> int:
            assert kv_cache is not None
            drafted = growth(kv_cache, 1 + drafts, if_alone=if_alone) if drafts else 0
            return extra_bytes + drafted + sum(growth(other, 1, if_alone=if_alone) for other in others)

        return self._has_room(batch, needed)

    def _has_room(
        self, batch: SchedulerOutput[Sequence], needed: Callable[[bool], int], *newcomer: PagedKVCache
    ) -> bool:
        """Make room for a new request, but evict no prefix if the request would not fit anyway."""

        def total(if_alone: bool = False) -> int:
            return self._reserved_bytes(batch, if_alone=if_alone) + needed(if_alone)

        beside = sum(kv_cache.bytes_beside_pages for kv_cache in newcomer)
        if self.used_bytes + beside + total() <= self.capacity:
            return True
        if total(True) + self.held_by([*self.running_batch, *newcomer]) > self.capacity:
            self.has_refused = True
            return False
        return self._make_room(lambda: total() + beside)

    def admit(self, seq: Sequence, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        if seq.swapped:
            return self._swap_in(seq, batch, spare)
        if seq.incoming:
            return self._receive_kv(seq, batch, spare)
        if self.store_waits.is_pending(seq):
            return False
        kv_manager, is_new = self.kv_manager, seq.hit is None
        self.unshareable.discard(seq)
        (self.long_rope.add if len(seq.ids) >= kv_manager.long_rope_from else self.long_rope.discard)(seq)
        # A lossy cache is reproduced only by the same forward passes from the start.
        may_share = seq.may_reuse_prefix and (is_new or kv_manager.is_lossless)
        hit = self.prefix_cache.find(self._prefix_key(seq), np.array(seq.ids[:-1], np.int64)) if may_share else Hit()
        if may_blend := is_new and self._may_blend(seq):
            hit = max(
                hit, self.prefix_cache.find_continued(seq.salt, seq.prompt_array[:-1]), key=lambda hit: hit.tokens
            )
        if (
            is_new
            and may_share
            and (self._waits_for_running_prefill(seq, hit) or self._awaits_store(seq, hit, batch, spare))
        ):
            return False
        lookup, tier = seq.lookup, "pool"
        if lookup and lookup.loaded and lookup.loaded.padding_mask.length > hit.tokens:
            kv_cache, tier = lookup.loaded, lookup.tier
        else:
            kv_cache = (hit.tokens and self.prefix_cache.open(hit)) or kv_manager.empty()
        passages = self._passages(seq, kv_cache, spare) if may_blend else []
        self.store_waits.end_load_of(seq)
        if self._would_outgrow(seq, kv_cache):
            kv_cache = kv_manager.empty()
        if not self._try_admit(seq, kv_cache, batch, spare, passages):
            if self.running_batch or not (kv_cache.padding_mask.length or passages):
                return False
            del kv_cache, passages  # a prefix that other requests have left can be larger than a fresh prefill
            if not self._try_admit(seq, kv_manager.empty(), batch, spare, []):
                return False
        if is_new:
            self._record_hit(seq, hit, tier)
        return True

    def _may_blend(self, seq: Sequence) -> bool:
        """A cache that is sent to another engine may not be blended, as that would take it for an exact one."""
        return bool(self.kv_manager.recipe.blend) and seq.may_reuse_prefix and not seq.kv_sender

    def _passages(self, seq: Sequence, kv_cache: PagedKVCache, spare: int) -> list[LoadedPassage]:
        room = self.capacity - self.kv_manager.most_bytes(seq.prompt_len, 1) - spare
        loaded = seq.lookup.loaded_passages if seq.lookup else []
        return passages_to_blend(seq, kv_cache.padding_mask.length, self.prefix_cache, loaded, room)

    def _prefix_key(self, seq: Sequence) -> str:
        """Return the salt under which the sequence shares prefixes."""
        return hashlib.sha512(seq.salt.encode()).hexdigest()[:64] if seq in self.long_rope else seq.salt

    def first_pass_tokens(self, seq: Sequence) -> int:
        """Return how far the first forward pass must reach to get long frequencies, where no filler token can."""
        return (
            self.kv_manager.long_rope_from
            if seq in self.long_rope and self.kv_manager.kv_config.needs_separate_rows
            else 0
        )

    def _would_outgrow(self, seq: Sequence, kv_cache: PagedKVCache) -> bool:
        """Whether the request could outgrow the pool if it resumed from this cache.

        With no prompt left to prefill, nothing cuts an earlier output to the `keep` share that it was accepted for.
        """
        scorer, cached = self.kv_manager.recipe.scorer, kv_cache.padding_mask.length
        if not scorer or not scorer.keep or not cached or cached < self.kv_manager.prefill_len(seq.prompt_len):
            return False
        return kv_cache.nbytes + self.kv_manager.growth(kv_cache, seq.max_output, if_alone=True) > self.capacity

    def _try_admit(
        self,
        seq: Sequence,
        kv_cache: PagedKVCache,
        batch: SchedulerOutput[Sequence],
        spare: int,
        passages: list[LoadedPassage],
    ) -> bool:
        kv_manager, cached = self.kv_manager, kv_cache.padding_mask.length
        # An output that has reached the long frequencies is prefilled again up to there, like a prompt.
        prompt = max(seq.prompt_len, kv_manager.long_rope_from) if seq in self.long_rope else seq.prompt_len
        prefilled = kv_manager.prefill_len(len(seq.ids) if kv_manager.is_lossless else prompt)
        prefilled = max(seq.prompt_len - 1 if seq.kv_sender else prefilled, self.first_pass_tokens(seq))

        def needed(if_alone: bool) -> int:
            prompt = prefilled if prefilled > cached else None
            return spare + kv_manager.growth(kv_cache, len(seq.ids) - cached, prompt, if_alone=if_alone)

        if not self._has_room(batch, needed, kv_cache, *(passage.source for passage in passages)):
            return False
        self._start(seq, kv_cache, prefilled)
        seq.blended_tokens = 0  # after a preemption that was not a swap, it is prefilled in full
        seq.blend = kv_cache.provenance.blend
        seq.blend_plan = BlendPlan(seq.prompt_array, passages) if passages else None
        return True

    def _start(self, seq: Sequence, kv_cache: PagedKVCache, prefilled: int) -> None:
        seq.cached_len, seq.chunk_alignment = kv_cache.padding_mask.length, self.kv_manager.chunk_alignment
        seq.prefill_left = max(prefilled - seq.cached_len, 0)
        if seq.prefill_left == 1 and self.kv_manager.is_lossless and seq.cached_len == len(seq.ids) - 1:
            seq.prefill_left = 0
        self.running_batch.add(seq, kv_cache)

    def _record_hit(self, seq: Sequence, hit: Hit, tier: str) -> None:
        kv_manager = self.kv_manager
        seq.furthest = seq.cached_len
        seq.hit = seq.blend.exact_len if seq.blend else seq.cached_len
        seq.blended_tokens = seq.cached_len - seq.hit
        self.continued_tokens += seq.blended_tokens
        seq.blend = seq.blend_plan.record(seq.blend) if seq.blend_plan else seq.blend
        if seq.hit:
            self.hits[tier] += 1
            self.hit_tokens[tier] += seq.hit
        if self.connector and seq.lookup:
            self.connector.count(seq, tier)
        self.store_waits.forget(seq)
        seq.lookup = None
        # Where two prompts diverge, such as after a system prompt, a third is likely to diverge too.
        branch = hit.common - hit.common % (kv_manager.chunk_alignment or 1)
        if not kv_manager.resumes_anywhere and kv_manager.resumes_within_prompts and branch >= seq.hit + PAGE_TOKENS:
            seq.checkpoint = branch

    def _waits_for_running_prefill(self, seq: Sequence, hit: Hit) -> bool:
        """Whether a running request is about to have prefilled much more of this prompt than is cached."""
        for running in self.running_batch.prefilling if self._shares_prefixes else ():
            if (
                running.output_len == 0
                and running not in self.unshareable
                and self._prefix_key(running) == self._prefix_key(seq)
            ):
                end, shared = (
                    running.cached_len + running.prefill_left,
                    shared_length(running.prompt_array, seq.prompt_array[:-1]),
                )
                end = min(end, running.prompt_len - 1) if running.blend else end
                is_usable = (
                    (self.kv_manager.resumes_anywhere and not running.blend)
                    or shared >= end
                    or shared >= running.checkpoint > running.cached_len
                )
                if is_usable and shared >= min(hit.tokens + 2 * PAGE_TOKENS, max(seq.prompt_len - 1, hit.tokens + 1)):
                    return True
        return False

    def _awaits_store(self, seq: Sequence, hit: Hit, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        return self.store_waits.should_wait(
            seq,
            hit.tokens,
            blends_from=self.prefix_cache if self._may_blend(seq) else None,
            most_bytes=lambda: self.kv_manager.most_bytes(seq.prompt_len, 1),
            has_room=lambda size: self._has_room(batch, lambda _: size + spare),
            is_pool_in_use=bool(self.running_batch),
        )

    def _swap_in(self, seq: Sequence, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        swapped = seq.swapped
        assert swapped is not None
        assert self.swap is not None
        size = max(swapped.nbytes, self.kv_manager.most_bytes(seq.prompt_len, seq.output_len))
        if not self._has_room(batch, lambda _: min(size, self.capacity) + spare):
            return False
        seq.swapped, kv_cache = None, self.swap.swap_in(swapped)
        if kv_cache is None:
            return self.admit(seq, batch, spare)
        self._start(seq, kv_cache, seq.cached_len + seq.prefill_left)
        if seq in self._swapped_before_replay:
            self.replay_queue.add(seq)
        return True

    def _receive_kv(self, seq: Sequence, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        size = min(self.kv_manager.most_bytes(seq.prompt_len, 1), self.capacity)
        if not self._has_room(batch, lambda _: size + spare):
            return False
        parts, seq.incoming = seq.incoming or {}, None
        try:
            kv_cache = receive_kv(self.kv_manager, parts, seq.prompt_len - 1)
        except Error as error:
            warnings.warn(f"{error} The prompt is prefilled again.", RuntimeWarning, stacklevel=1)
            seq.hit = None
            return self.admit(seq, batch, spare)
        if seq.prompt_len >= self.kv_manager.long_rope_from:
            self.long_rope.add(seq)
        self._start(seq, kv_cache, seq.prompt_len - 1)
        seq.furthest = seq.cached_len
        return True

    def release(self, seq: Sequence) -> PagedKVCache | None:
        """Take the sequence's cache out of the running batch. Returns the cache if it is intact."""
        self.replay_queue.remove(seq)
        seq.draft_cache = seq.blend_plan = None
        return self.running_batch.take(seq)

    def preempt(self, seq: Sequence) -> None:
        (self._swapped_before_replay.add if seq in self.replay_queue.due else self._swapped_before_replay.discard)(seq)
        kv_cache = self.release(seq)
        if not kv_cache or not seq.cached_len:
            return
        if self.swap and self._prefers_swap(seq, kv_cache, self.swap):
            seq.swapped = self.swap.swap_out(kv_cache)
        self.preemptions["swap" if seq.swapped else "recompute"] += 1
        self.swapped_bytes += seq.swapped.size if seq.swapped else 0

    def _prefers_swap(self, seq: Sequence, kv_cache: PagedKVCache, swap: Swap) -> bool:
        if seq.blend or (seq.hit and not self.kv_manager.is_lossless):
            return True  # recomputing would not reproduce the blend, or the cached prefix, that it began from
        if self._preemption != "auto":
            return self._preemption == "swap"
        replayed = 0 if self.kv_manager.is_lossless else max(seq.cached_len - seq.prompt_len + 1, 0)
        recomputing = self.prefill_rate.of(seq.cached_len - replayed) + self.decode_rate.of(replayed)
        return swap.seconds_for(kv_cache.nbytes + kv_cache.offloaded_bytes) < recomputing

    def offer(self, seq: Sequence, kv_cache: PagedKVCache, *, is_last: bool) -> None:
        """Put the cache as it now is into the prefix cache and the store. With `is_last`, the sequence gives it up."""
        if not seq.cached_len or (
            seq.prefill_left and not self.kv_manager.resumes_within_prompts and seq.cached_len != seq.checkpoint
        ):
            return
        if seq in self.unshareable:
            return
        ids = seq.cached_ids()
        if seq.blend:  # which a cache forgets in the decode batch
            kv_cache.provenance = dataclasses.replace(kv_cache.provenance, blend=seq.blend.cropped(seq.cached_len))
        # The store would take a long text's beginning for a short text.
        is_storable = seq not in self.long_rope or seq.cached_len >= self.kv_manager.long_rope_from
        if self.connector and is_storable and (is_last or not self.kv_manager.resumes_anywhere):
            self.connector.put(seq.salt, ids, kv_cache)
        if self._shares_prefixes:
            self.prefix_cache.add(self._prefix_key(seq), ids, kv_cache if is_last else kv_cache.fork())
            self._make_room(lambda: 0)
