"""The pool as a policy sees it: admission by real bytes, prefixes that give way, and preemption."""

import hashlib
import math
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.kv_connector import LEAST_LOAD_SECONDS, KVConnector, Lookup
from kvfold.engine.kv_transfer import take_over
from kvfold.engine.policies.jobs import SchedulerOutput
from kvfold.engine.prefix_cache import Hit, PrefixCache, shared_length
from kvfold.engine.replay_queue import ReplayQueue
from kvfold.engine.running_batch import RunningBatch
from kvfold.engine.sequence import Sequence
from kvfold.engine.swap import Swap
from kvfold.engine.timing import Rate
from kvfold.methods.eviction.base import ReplayPrompt
from kvfold.paging.indexing import Indices
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.paging.pool import Pool
from kvfold.utils.errors import Error


def _pages_in(pool: Pool, holders: list[PagedKVCache]) -> Indices:
    streams = [stream for kv_cache in holders for heads in kv_cache.groups for stream in heads.streams]
    return np.concatenate([stream.pages for stream in streams if stream.pool is pool])


class PoolMemory:
    """What is in use is read off the pool. What will be is an upper bound, from the page tables."""

    def __init__(
        self,
        caches: KVCacheManager,
        capacity: int,
        *,
        preemption: str,
        swap: Swap | None,
        connector: KVConnector | None,
        shares_prefixes: bool,
        swap_bytes: int,
        replay_prompt: ReplayPrompt,
    ) -> None:
        self.caches, self.capacity, self.connector = caches, capacity, connector
        self._preemption, self.swap, self._shares_prefixes = preemption, swap, shares_prefixes
        self._swap_bytes = swap_bytes
        self.running_batch, self.prefixes = RunningBatch(), PrefixCache(caches, swap_bytes)
        self.replay_queue = ReplayQueue(replay_prompt)
        self.long: weakref.WeakSet[Sequence] = weakref.WeakSet()
        """Those whose caches have the rotary frequencies of a long text."""
        self.mixed: weakref.WeakSet[Sequence] = weakref.WeakSet()
        """Those whose caches were made while the model changed, and so serve no other request."""
        self._swapped_unzipped: weakref.WeakSet[Sequence] = weakref.WeakSet()
        self.prefill_rate, self.decode_rate = Rate(), Rate()
        self._loading: tuple[Lookup, int] | None = None
        self.hits: Counter[str] = Counter()
        self.hit_tokens: Counter[str] = Counter()
        self.preemptions = Counter(swap=0, recompute=0)
        self.swapped_bytes = 0
        self.has_refused = False
        """Set whenever it finds no room."""

    @property
    def used_bytes(self) -> int:
        beside = self.prefixes.bytes_beside_pages + sum(kv_cache.bytes_beside_pages for kv_cache in self.running_batch)
        return beside + sum(pool.used_bytes for pool in self.caches.pools)

    def change_caches(self, caches: KVCacheManager) -> None:
        """The prefixes go. The running requests' contents are the caller's to move."""
        self.caches, self.prefixes = caches, PrefixCache(caches, self._swap_bytes)

    def held_by(self, holders: Iterable[PagedKVCache]) -> int:
        holders = list(holders)
        if len(holders) < 2:
            return sum(kv_cache.nbytes for kv_cache in holders)
        beside = sum(kv_cache.bytes_beside_pages for kv_cache in holders)
        return beside + sum(pool.measure(_pages_in(pool, holders)) for pool in self.caches.pools)

    def shared(self) -> float:
        holders = list(self.running_batch)
        return sum(pool.measure_repeats(_pages_in(pool, holders)) for pool in self.caches.pools) if holders else 0

    def _promised(self, batch: SchedulerOutput[Sequence], *, if_alone: bool = False) -> int:
        """What the batch will add, and the rest of every prompt that has been admitted."""
        running_batch, growth = self.running_batch, self.caches.growth
        running_batch.arrange(batch.decodes)
        total = growth(running_batch.batch, 1, if_alone=if_alone) if running_batch.batch else 0
        for own in running_batch.reading:
            assert own.kv_cache is not None
            # A cache that slides or spills can be larger on the way than at the end.
            counts = {own.unread, batch.chunks.get(own, own.unread)}
            total += max(growth(own.kv_cache, count, own.cached + own.unread, if_alone=if_alone) for count in counts)
        return total + (self._loading[1] if self._loading else 0)

    def _make_room(self, needed: Callable[[], int]) -> bool:
        while (used := self.used_bytes) + (wanted := needed()) > self.capacity:
            if not self.prefixes.evict() and not (self.connector and self.connector.drop_late_writes()):
                self.has_refused = True
                return False
            # Until something has been freed, only a copy that is no longer needed can change the answer.
            while used > (used := self.used_bytes) and used + wanted > self.capacity and self.prefixes.evict():
                pass
        return True

    def fits(self, batch: SchedulerOutput[Sequence]) -> bool:
        if self._make_room(lambda: self._promised(batch)):
            return True
        # Running requests come first. The one that was loading will prefill its prompt instead.
        return self.give_up_load() and self.fits(batch)

    def _has_room(
        self, batch: SchedulerOutput[Sequence], needed: Callable[[bool], int], *newcomer: PagedKVCache
    ) -> bool:
        """As `_make_room` for a new request, but it drops no prefix in vain."""

        def total(if_alone: bool = False) -> int:
            return self._promised(batch, if_alone=if_alone) + needed(if_alone)

        beside = sum(kv_cache.bytes_beside_pages for kv_cache in newcomer)
        if self.used_bytes + beside + total() <= self.capacity:
            return True
        if total(True) + self.held_by([*self.running_batch, *newcomer]) > self.capacity:
            self.has_refused = True
            return False
        return self._make_room(lambda: total() + beside)

    def admit(self, job: Sequence, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        if job.swapped:
            return self._swap_in(job, batch, spare)
        if job.incoming:
            return self._take_over(job, batch, spare)
        caches, is_new, lookup = self.caches, job.hit is None, job.lookup
        if (
            lookup
            and not (lookup.is_idle.is_set() or lookup.is_abandoned)
            and time.monotonic() < lookup.deadline < math.inf
        ):
            job.is_fetching = True
            return False
        self.mixed.discard(job)
        (self.long.add if len(job.ids) >= caches.long_from else self.long.discard)(job)
        # A lossy cache comes out the same only by the same passes, from nothing.
        may_share = not job.lacks_prompt_logprobs and (is_new or caches.is_lossless)
        hit = self.prefixes.find(self._prefix_key(job), np.array(job.ids[:-1], np.int64)) if may_share else Hit()
        if is_new and may_share and (self._follows_a_reader(job, hit) or self._awaits_store(job, hit, batch, spare)):
            return False
        lookup, tier = job.lookup, "pool"
        if lookup and lookup.loaded and lookup.loaded.padding_mask.length > hit.tokens:
            kv_cache, tier = lookup.loaded, lookup.tier
        else:
            kv_cache = (hit.tokens and self.prefixes.open(hit)) or caches.empty()
        if self._loading and self._loading[0] is lookup:
            self.give_up_load()
        if self._would_outgrow(job, kv_cache):
            kv_cache = caches.empty()
        if not self._takes(job, kv_cache, batch, spare):
            if self.running_batch or not kv_cache.padding_mask.length:
                return False
            del kv_cache  # what others have left of a text can be larger than the recipe makes it
            if not self._takes(job, caches.empty(), batch, spare):
                return False
        if is_new:
            self._note_hit(job, hit, tier)
        return True

    def _prefix_key(self, job: Sequence) -> str:
        """Requests share a prefix only if this is the same."""
        return hashlib.sha512(job.salt.encode()).hexdigest()[:64] if job in self.long else job.salt

    def first_pass_tokens(self, job: Sequence) -> int:
        """How far a pass must reach for a long text's frequencies, where no filler can lie beside it."""
        return self.caches.long_from if job in self.long and self.caches.kv_config.runs_apart else 0

    def _would_outgrow(self, job: Sequence, kv_cache: PagedKVCache) -> bool:
        """With no prompt left to read, nothing cuts an earlier reply to the share that the request was accepted for."""
        scorer, cached = self.caches.recipe.scorer, kv_cache.padding_mask.length
        if not scorer or not scorer.keep or not cached or cached < self.caches.prefilled(job.prompt):
            return False
        return kv_cache.nbytes + self.caches.growth(kv_cache, job.max_output, if_alone=True) > self.capacity

    def _takes(self, job: Sequence, kv_cache: PagedKVCache, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        caches, cached = self.caches, kv_cache.padding_mask.length
        # A reply that has become long is prefilled again up to there, like a prompt.
        prompt = max(job.prompt, caches.long_from) if job in self.long else job.prompt
        prefilled = caches.prefilled(len(job.ids) if caches.is_lossless else prompt)
        prefilled = max(job.prompt - 1 if job.kv_sender else prefilled, self.first_pass_tokens(job))

        def needed(if_alone: bool) -> int:
            prompt = prefilled if prefilled > cached else None
            return spare + caches.growth(kv_cache, len(job.ids) - cached, prompt, if_alone=if_alone)

        if not self._has_room(batch, needed, kv_cache):
            return False
        self._settle(job, kv_cache, prefilled)
        return True

    def _settle(self, job: Sequence, kv_cache: PagedKVCache, prefilled: int) -> None:
        job.cached, job.grain = kv_cache.padding_mask.length, self.caches.grain
        job.unread = max(prefilled - job.cached, 0)
        if job.unread == 1 and self.caches.is_lossless and job.cached == len(job.ids) - 1:
            job.unread = 0
        self.running_batch.add(job, kv_cache)

    def _note_hit(self, job: Sequence, hit: Hit, tier: str) -> None:
        caches = self.caches
        job.hit = job.furthest = job.cached
        if job.hit:
            self.hits[tier] += 1
            self.hit_tokens[tier] += job.hit
        if self.connector and job.lookup:
            self.connector.count(job, tier)
        self.forget_load(job)
        job.lookup = None
        # Where two texts part, such as after a system prompt, a third is likely to part too.
        branch = hit.common - hit.common % (caches.grain or 1)
        if not caches.resumes_anywhere and caches.resumes_within_prompts and branch >= job.hit + PAGE_TOKENS:
            job.checkpoint = branch

    def _follows_a_reader(self, job: Sequence, hit: Hit) -> bool:
        """Whether a running request is about to have read much more of this prompt."""
        for reader in self.running_batch.reading if self._shares_prefixes else ():
            if reader.output == 0 and reader not in self.mixed and self._prefix_key(reader) == self._prefix_key(job):
                end, shared = reader.cached + reader.unread, shared_length(reader.prompt_array, job.prompt_array[:-1])
                is_usable = self.caches.resumes_anywhere or shared >= end or shared >= reader.checkpoint > reader.cached
                if is_usable and shared >= min(hit.tokens + 2 * PAGE_TOKENS, max(job.prompt - 1, hit.tokens + 1)):
                    return True
        return False

    def _awaits_store(self, job: Sequence, hit: Hit, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        """Whether it waits, either for room to load its prefix into, or for the store until a deadline."""
        least = hit.tokens + (PAGE_TOKENS if hit.tokens else 1)
        if not self.connector or not job.may_fetch or least >= job.prompt:
            return False
        lookup = self.connector.lookup_of(job)
        if lookup.is_abandoned:
            return False
        if not lookup.is_idle.is_set():
            if lookup.deadline == math.inf:
                lookup.deadline = self.connector.find_deadline(self.prefill_rate.of(job.prompt - hit.tokens))
        elif not (found := lookup.found) or found.tokens < least:
            return False
        else:
            patience = max(self.prefill_rate.of(found.tokens - hit.tokens), LEAST_LOAD_SECONDS)
            if not self._loading:
                size = self.caches.most_bytes(job.prompt, 1)
                if not self._has_room(batch, lambda _: size + spare):
                    return bool(self.running_batch) or (
                        self.connector.is_busy and self._may_wait(job, lookup, patience)
                    )
                self._loading, lookup.deadline = (lookup, size), time.monotonic() + patience
                self.connector.load(lookup)
            else:
                return self._may_wait(job, lookup, patience)
        job.is_fetching = time.monotonic() < lookup.deadline
        return job.is_fetching

    def _may_wait(self, job: Sequence, lookup: Lookup, patience: float) -> bool:
        """For the store's work on other requests, before its own load can begin."""
        if not lookup.is_queued:
            lookup.is_queued, lookup.deadline = True, time.monotonic() + patience
        job.is_fetching = time.monotonic() < lookup.deadline
        return job.is_fetching

    def forget_load(self, job: Sequence) -> None:
        """Stops the store's work for it, and frees the room that was set aside for its prefix."""
        if job.lookup:
            job.lookup.abandon()
            if self._loading and self._loading[0] is job.lookup:
                self._loading = None

    def give_up_load(self) -> bool:
        """The same for whichever request is loading. Returns whether there was one."""
        loading, self._loading = self._loading, None
        if loading:
            loading[0].abandon()
        return bool(loading)

    def _swap_in(self, job: Sequence, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        swapped = job.swapped
        assert swapped is not None
        assert self.swap is not None
        size = max(swapped.nbytes, self.caches.most_bytes(job.prompt, job.output))
        if not self._has_room(batch, lambda _: min(size, self.capacity) + spare):
            return False
        job.swapped, kv_cache = None, self.swap.bring_back(swapped)
        if kv_cache is None:
            return self.admit(job, batch, spare)
        self._settle(job, kv_cache, job.cached + job.unread)
        if job in self._swapped_unzipped:
            self.replay_queue.add(job)
        return True

    def _take_over(self, job: Sequence, batch: SchedulerOutput[Sequence], spare: int) -> bool:
        size = min(self.caches.most_bytes(job.prompt, 1), self.capacity)
        if not self._has_room(batch, lambda _: size + spare):
            return False
        parts, job.incoming = job.incoming or {}, None
        try:
            kv_cache = take_over(self.caches, parts, job.prompt - 1)
        except Error as error:
            warnings.warn(f"{error} The prompt is read again.", RuntimeWarning, stacklevel=1)
            job.hit = None
            return self.admit(job, batch, spare)
        if job.prompt >= self.caches.long_from:
            self.long.add(job)
        self._settle(job, kv_cache, job.prompt - 1)
        job.furthest = job.cached
        return True

    def release(self, job: Sequence) -> PagedKVCache | None:
        """Lets go of its cache, and returns that if it is intact."""
        self.replay_queue.remove(job)
        return self.running_batch.take(job)

    def preempt(self, job: Sequence) -> None:
        (self._swapped_unzipped.add if job in self.replay_queue.due else self._swapped_unzipped.discard)(job)
        kv_cache = self.release(job)
        if not kv_cache or not job.cached:
            return
        if self.swap and self._prefers_swap(job, kv_cache, self.swap):
            job.swapped = self.swap.put_away(kv_cache)
        self.preemptions["swap" if job.swapped else "recompute"] += 1
        self.swapped_bytes += job.swapped.size if job.swapped else 0

    def _prefers_swap(self, job: Sequence, kv_cache: PagedKVCache, swap: Swap) -> bool:
        if job.hit and not self.caches.is_lossless:
            return True  # it began from a state that other passes had made
        if self._preemption != "auto":
            return self._preemption == "swap"
        replayed = 0 if self.caches.is_lossless else max(job.cached - job.prompt + 1, 0)
        recomputing = self.prefill_rate.of(job.cached - replayed) + self.decode_rate.of(replayed)
        return swap.seconds_for(kv_cache.nbytes + kv_cache.offloaded_bytes) < recomputing

    def offer(self, job: Sequence, kv_cache: PagedKVCache, *, is_last: bool) -> None:
        """Keeps the cache as it now is for later requests."""
        if not job.cached or (job.unread and not self.caches.resumes_within_prompts and job.cached != job.checkpoint):
            return
        if job in self.mixed:
            return
        ids = job.cached_ids()
        # The store would take a long text's beginning for a short text.
        is_storable = job not in self.long or job.cached >= self.caches.long_from
        if self.connector and is_storable and (is_last or not self.caches.resumes_anywhere):
            self.connector.put(job.salt, ids, kv_cache)
        if self._shares_prefixes:
            self.prefixes.add(self._prefix_key(job), ids, kv_cache if is_last else kv_cache.fork())
            self._make_room(lambda: 0)
