"""The pool as a policy sees it: admission by real bytes, prefixes that give way, and preemption."""

import hashlib
import math
import time
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np

from kvfold.cache.contents import Contents
from kvfold.cache.replay import Requests
from kvfold.errors import Error
from kvfold.pages.indexing import Indices
from kvfold.pages.layout import PAGE_TOKENS
from kvfold.pages.pool import Pool
from kvfold.scheduling.jobs import Batch
from kvfold.serving.caches import Caches
from kvfold.serving.handover import take_over
from kvfold.serving.lookups import LEAST_LOAD_SECONDS, Lookup, Lookups
from kvfold.serving.prefixes import Hit, Prefixes, shared_length
from kvfold.serving.residents import Residents
from kvfold.serving.sequence import Sequence
from kvfold.serving.swap import Rate, Swap
from kvfold.serving.zipping import Zipping


def _pages_in(pool: Pool, holders: list[Contents]) -> Indices:
    streams = [stream for contents in holders for heads in contents.groups for stream in heads.streams]
    return np.concatenate([stream.pages for stream in streams if stream.pool is pool])


class PoolMemory:
    """What is in use is read off the pool. What will be is an upper bound, from the page tables."""

    def __init__(
        self,
        caches: Caches,
        capacity: int,
        *,
        preemption: str,
        swap: Swap | None,
        lookups: Lookups | None,
        shares_prefixes: bool,
        swap_bytes: int,
        replay_requests: Requests,
    ) -> None:
        self.caches, self.capacity, self.lookups = caches, capacity, lookups
        self._preemption, self.swap, self._shares_prefixes = preemption, swap, shares_prefixes
        self._swap_bytes = swap_bytes
        self.residents, self.prefixes = Residents(), Prefixes(caches, swap_bytes)
        self.zipping = Zipping(replay_requests)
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
        beside = self.prefixes.bytes_beside_pages + sum(contents.bytes_beside_pages for contents in self.residents)
        return beside + sum(pool.used_bytes for pool in self.caches.pools)

    def change_caches(self, caches: Caches) -> None:
        """The prefixes go. The running requests' contents are the caller's to move."""
        self.caches, self.prefixes = caches, Prefixes(caches, self._swap_bytes)

    def held_by(self, holders: Iterable[Contents]) -> int:
        holders = list(holders)
        if len(holders) < 2:
            return sum(contents.nbytes for contents in holders)
        beside = sum(contents.bytes_beside_pages for contents in holders)
        return beside + sum(pool.measure(_pages_in(pool, holders)) for pool in self.caches.pools)

    def shared(self) -> float:
        holders = list(self.residents)
        return sum(pool.measure_repeats(_pages_in(pool, holders)) for pool in self.caches.pools) if holders else 0

    def _promised(self, batch: Batch[Sequence], *, if_alone: bool = False) -> int:
        """What the batch will add, and the rest of every prompt that has been admitted."""
        residents, growth = self.residents, self.caches.growth
        residents.arrange(batch.decodes)
        total = growth(residents.batch, 1, if_alone=if_alone) if residents.batch else 0
        for own in residents.reading:
            assert own.contents is not None
            # A cache that slides or spills can be larger on the way than at the end.
            counts = {own.unread, batch.chunks.get(own, own.unread)}
            total += max(growth(own.contents, count, own.cached + own.unread, if_alone=if_alone) for count in counts)
        return total + (self._loading[1] if self._loading else 0)

    def _make_room(self, needed: Callable[[], int]) -> bool:
        while (used := self.used_bytes) + (wanted := needed()) > self.capacity:
            if not self.prefixes.evict() and not (self.lookups and self.lookups.drop_late_writes()):
                self.has_refused = True
                return False
            # Until something has been freed, only a copy that is no longer needed can change the answer.
            while used > (used := self.used_bytes) and used + wanted > self.capacity and self.prefixes.evict():
                pass
        return True

    def fits(self, batch: Batch[Sequence]) -> bool:
        if self._make_room(lambda: self._promised(batch)):
            return True
        # Running requests come first. The one that was loading will prefill its prompt instead.
        return self.give_up_load() and self.fits(batch)

    def _has_room(self, batch: Batch[Sequence], needed: Callable[[bool], int], *newcomer: Contents) -> bool:
        """As `_make_room` for a new request, but it drops no prefix in vain."""

        def total(if_alone: bool = False) -> int:
            return self._promised(batch, if_alone=if_alone) + needed(if_alone)

        beside = sum(contents.bytes_beside_pages for contents in newcomer)
        if self.used_bytes + beside + total() <= self.capacity:
            return True
        if total(True) + self.held_by([*self.residents, *newcomer]) > self.capacity:
            self.has_refused = True
            return False
        return self._make_room(lambda: total() + beside)

    def admit(self, job: Sequence, batch: Batch[Sequence], spare: int) -> bool:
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
        if lookup and lookup.loaded and lookup.loaded.timeline.length > hit.tokens:
            contents, tier = lookup.loaded, lookup.tier
        else:
            contents = (hit.tokens and self.prefixes.open(hit)) or caches.empty()
        if self._loading and self._loading[0] is lookup:
            self.give_up_load()
        if self._would_outgrow(job, contents):
            contents = caches.empty()
        if not self._takes(job, contents, batch, spare):
            if self.residents or not contents.timeline.length:
                return False
            del contents  # what others have left of a text can be larger than the recipe makes it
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
        return self.caches.long_from if job in self.long and self.caches.blueprint.runs_apart else 0

    def _would_outgrow(self, job: Sequence, contents: Contents) -> bool:
        """With no prompt left to read, nothing cuts an earlier reply to the share that the request was accepted for."""
        scorer, cached = self.caches.recipe.scorer, contents.timeline.length
        if not scorer or not scorer.keep or not cached or cached < self.caches.prefilled(job.prompt):
            return False
        return contents.nbytes + self.caches.growth(contents, job.max_output, if_alone=True) > self.capacity

    def _takes(self, job: Sequence, contents: Contents, batch: Batch[Sequence], spare: int) -> bool:
        caches, cached = self.caches, contents.timeline.length
        # A reply that has become long is prefilled again up to there, like a prompt.
        prompt = max(job.prompt, caches.long_from) if job in self.long else job.prompt
        prefilled = caches.prefilled(len(job.ids) if caches.is_lossless else prompt)
        prefilled = max(job.prompt - 1 if job.outgoing else prefilled, self.first_pass_tokens(job))

        def needed(if_alone: bool) -> int:
            prompt = prefilled if prefilled > cached else None
            return spare + caches.growth(contents, len(job.ids) - cached, prompt, if_alone=if_alone)

        if not self._has_room(batch, needed, contents):
            return False
        self._settle(job, contents, prefilled)
        return True

    def _settle(self, job: Sequence, contents: Contents, prefilled: int) -> None:
        job.cached, job.grain = contents.timeline.length, self.caches.grain
        job.unread = max(prefilled - job.cached, 0)
        if job.unread == 1 and self.caches.is_lossless and job.cached == len(job.ids) - 1:
            job.unread = 0
        self.residents.add(job, contents)

    def _note_hit(self, job: Sequence, hit: Hit, tier: str) -> None:
        caches = self.caches
        job.hit = job.furthest = job.cached
        if job.hit:
            self.hits[tier] += 1
            self.hit_tokens[tier] += job.hit
        if self.lookups and job.lookup:
            self.lookups.count(job, tier)
        self.forget_load(job)
        job.lookup = None
        # Where two texts part, such as after a system prompt, a third is likely to part too.
        branch = hit.common - hit.common % (caches.grain or 1)
        if not caches.resumes_anywhere and caches.resumes_within_prompts and branch >= job.hit + PAGE_TOKENS:
            job.checkpoint = branch

    def _follows_a_reader(self, job: Sequence, hit: Hit) -> bool:
        """Whether a running request is about to have read much more of this prompt."""
        for reader in self.residents.reading if self._shares_prefixes else ():
            if reader.output == 0 and reader not in self.mixed and self._prefix_key(reader) == self._prefix_key(job):
                end, shared = reader.cached + reader.unread, shared_length(reader.prompt_array, job.prompt_array[:-1])
                is_usable = self.caches.resumes_anywhere or shared >= end or shared >= reader.checkpoint > reader.cached
                if is_usable and shared >= min(hit.tokens + 2 * PAGE_TOKENS, max(job.prompt - 1, hit.tokens + 1)):
                    return True
        return False

    def _awaits_store(self, job: Sequence, hit: Hit, batch: Batch[Sequence], spare: int) -> bool:
        """Whether it waits, either for room to load its prefix into, or for the store until a deadline."""
        least = hit.tokens + (PAGE_TOKENS if hit.tokens else 1)
        if not self.lookups or not job.may_fetch or least >= job.prompt:
            return False
        lookup = self.lookups.lookup_of(job)
        if lookup.is_abandoned:
            return False
        if not lookup.is_idle.is_set():
            if lookup.deadline == math.inf:
                lookup.deadline = self.lookups.find_deadline(self.prefill_rate.of(job.prompt - hit.tokens))
        elif not (found := lookup.found) or found.tokens < least:
            return False
        else:
            patience = max(self.prefill_rate.of(found.tokens - hit.tokens), LEAST_LOAD_SECONDS)
            if not self._loading:
                size = self.caches.most_bytes(job.prompt, 1)
                if not self._has_room(batch, lambda _: size + spare):
                    return bool(self.residents) or (self.lookups.is_busy and self._may_wait(job, lookup, patience))
                self._loading, lookup.deadline = (lookup, size), time.monotonic() + patience
                self.lookups.load(lookup)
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

    def _swap_in(self, job: Sequence, batch: Batch[Sequence], spare: int) -> bool:
        swapped = job.swapped
        assert swapped is not None
        assert self.swap is not None
        size = max(swapped.nbytes, self.caches.most_bytes(job.prompt, job.output))
        if not self._has_room(batch, lambda _: min(size, self.capacity) + spare):
            return False
        job.swapped, contents = None, self.swap.bring_back(swapped)
        if contents is None:
            return self.admit(job, batch, spare)
        self._settle(job, contents, job.cached + job.unread)
        if job in self._swapped_unzipped:
            self.zipping.add(job)
        return True

    def _take_over(self, job: Sequence, batch: Batch[Sequence], spare: int) -> bool:
        size = min(self.caches.most_bytes(job.prompt, 1), self.capacity)
        if not self._has_room(batch, lambda _: size + spare):
            return False
        parts, job.incoming = job.incoming or {}, None
        try:
            contents = take_over(self.caches, parts, job.prompt - 1)
        except Error as error:
            warnings.warn(f"{error} The prompt is read again.", RuntimeWarning, stacklevel=1)
            job.hit = None
            return self.admit(job, batch, spare)
        if job.prompt >= self.caches.long_from:
            self.long.add(job)
        self._settle(job, contents, job.prompt - 1)
        job.furthest = job.cached
        return True

    def release(self, job: Sequence) -> Contents | None:
        """Lets go of its cache, and returns that if it is intact."""
        self.zipping.remove(job)
        return self.residents.take(job)

    def preempt(self, job: Sequence) -> None:
        (self._swapped_unzipped.add if job in self.zipping.due else self._swapped_unzipped.discard)(job)
        contents = self.release(job)
        if not contents or not job.cached:
            return
        if self.swap and self._prefers_swap(job, contents, self.swap):
            job.swapped = self.swap.put_away(contents)
        self.preemptions["swap" if job.swapped else "recompute"] += 1
        self.swapped_bytes += job.swapped.size if job.swapped else 0

    def _prefers_swap(self, job: Sequence, contents: Contents, swap: Swap) -> bool:
        if job.hit and not self.caches.is_lossless:
            return True  # it began from a state that other passes had made
        if self._preemption != "auto":
            return self._preemption == "swap"
        replayed = 0 if self.caches.is_lossless else max(job.cached - job.prompt + 1, 0)
        recomputing = self.prefill_rate.of(job.cached - replayed) + self.decode_rate.of(replayed)
        return swap.seconds_for(contents.nbytes + contents.offloaded_bytes) < recomputing

    def offer(self, job: Sequence, contents: Contents, *, is_last: bool) -> None:
        """Keeps the cache as it now is for later requests."""
        if not job.cached or (job.unread and not self.caches.resumes_within_prompts and job.cached != job.checkpoint):
            return
        if job in self.mixed:
            return
        ids = job.cached_ids()
        # The store would take a long text's beginning for a short text.
        is_storable = job not in self.long or job.cached >= self.caches.long_from
        if self.lookups and is_storable and (is_last or not self.caches.resumes_anywhere):
            self.lookups.put(job.salt, ids, contents)
        if self._shares_prefixes:
            self.prefixes.add(self._prefix_key(job), ids, contents if is_last else contents.fork())
            self._make_room(lambda: 0)
