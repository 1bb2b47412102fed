"""A simulated KV pool: each request's private pages, and the prefix blocks that requests share."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

from kvfold.engine.policies.costs import Load
from kvfold.engine.policies.jobs import Job, SchedulerOutput
from kvfold.server.router import use_blocks
from kvfold.tools.simulation.profile import Timing
from kvfold.tools.simulation.workload import BLOCK_TOKENS


@dataclass(eq=False, slots=True)
class SimulatedRequest(Job):
    length: int = 0
    """The true length of the output, which no policy may look at."""
    kept_prompt: int = 0
    most_kept: int = 0
    blocks: tuple[int, ...] = ()
    """The ids of the prompt's whole blocks."""
    kept: int = 0
    """The tokens for which the request holds memory."""
    held_blocks: int = 0
    is_swapped: bool = False
    hit: int | None = None
    may_fetch: bool = True
    fetched: int = 0
    """The tokens of the prefix hit that came from a store."""
    step: int = -1
    """The index of the step that generated the latest token."""
    first_token_at: float | None = None
    finished_at: float | None = None

    def kept_at(self, stage: int) -> int:
        return min(self.kept_prompt + stage, self.most_kept)


@dataclass(frozen=True)
class SimulatedStore:
    blocks: OrderedDict[int, None]
    """Least recently used first."""
    capacity: int
    fetch_s: float
    """The seconds to fetch one token."""

    def put(self, blocks: tuple[int, ...]) -> None:
        use_blocks(self.blocks, blocks)
        while len(self.blocks) > self.capacity:
            self.blocks.popitem(last=False)


class SimulatedMemory:
    store: SimulatedStore | None = None

    def __init__(
        self, capacity: int, sizes: list[int], block_size: int, timing: Timing, preemption: str, grain: int
    ) -> None:
        self.capacity, self._sizes, self._block_size = capacity, sizes, block_size
        self._timing, self._preemption, self._grain = timing, preemption, grain
        self.growths = [after - before for before, after in itertools.pairwise(sizes)] + [0]
        """The bytes that one more token takes, indexed by the tokens kept so far."""
        self._most_growth = max(self.growths)
        self.held = 0
        self.swapping_s = 0.0
        """The seconds of swapping and fetching that the next step has to wait for."""
        self._holders: dict[int, int] = {}
        self._references = 0
        self._idle: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def shared(self) -> float:
        return (self._references - len(self._holders)) * self._block_size

    def _has_room(self, batch: SchedulerOutput[SimulatedRequest], extra: int) -> bool:
        free, growths = self.capacity - self.held - extra, self.growths
        return len(batch.decodes) * self._most_growth <= free or free >= sum(
            [growths[job.kept] for job in batch.decodes if job.kept < job.most_kept]
        )

    def fits(self, batch: SchedulerOutput[SimulatedRequest]) -> bool:
        return self._has_room(batch, 0)

    def admit(self, job: SimulatedRequest, batch: SchedulerOutput[SimulatedRequest], spare: int) -> bool:
        hit_blocks = shared = 0
        for block in () if job.is_swapped else job.blocks:
            if block not in self._holders and block not in self._idle:
                break
            hit_blocks, shared = hit_blocks + 1, shared + (block in self._holders)
        if not self._has_room(batch, self._sizes[job.kept_at(job.output_len)] - shared * self._block_size + spare):
            return False
        if self.store and job.may_fetch and not job.is_swapped:
            pool_blocks = hit_blocks
            while hit_blocks < len(job.blocks) and job.blocks[hit_blocks] in self.store.blocks:
                hit_blocks += 1
            # Fetching delays the whole step here, while a real engine delays only the queue.
            self.swapping_s += (hit_blocks - pool_blocks) * BLOCK_TOKENS * self.store.fetch_s
            job.fetched += (hit_blocks - pool_blocks) * BLOCK_TOKENS * (job.hit is None)
        if not job.is_swapped:
            known = job.prompt_len + job.output_len
            job.cached_len, job.kept, job.chunk_alignment = (
                min(hit_blocks * BLOCK_TOKENS, known - 1),
                job.kept_at(job.output_len),
                self._grain,
            )
            job.prefill_left = known - job.cached_len
        job.hit = job.cached_len if job.hit is None else job.hit
        job.is_swapped = False
        self.held += self._sizes[job.kept]
        self.share_blocks(job, max(hit_blocks, job.cached_len // BLOCK_TOKENS))
        return True

    def share_blocks(self, job: SimulatedRequest, count: int) -> None:
        """Offer the job's first `count` blocks for sharing, and free its copy of any that another job holds."""
        for block in job.blocks[job.held_blocks : count]:
            holders = self._holders[block] = self._holders.get(block, 0) + 1
            self.held -= self._block_size if holders > 1 else 0
            self._idle.pop(block, None)
            self._references, job.held_blocks = self._references + 1, job.held_blocks + 1

    def trim(self) -> None:
        """Evict idle blocks until they fit beside the running requests."""
        while self._idle and self.held + len(self._idle) * self._block_size > self.capacity:
            self._idle.popitem(last=False)

    def release(self, job: SimulatedRequest) -> None:
        self.held -= self._sizes[job.kept]
        # The last block first, so that no block outlives its prefix.
        for block in reversed(job.blocks[: job.held_blocks]):
            if holders := self._holders.pop(block) - 1:
                self._holders[block] = holders
                self.held += self._block_size
            else:
                self._idle[block] = None
        self._references, job.held_blocks = self._references - job.held_blocks, 0

    def preempt(self, job: SimulatedRequest) -> None:
        self.release(job)
        if self._preemption == "restart":
            job.output_len = 0
        elif self._preemption != "recompute" and self._timing.swap_s is not None:
            swapping = self._timing.swap_s * self._sizes[job.kept]
            if self._preemption == "swap" or swapping < self._timing.costs.seconds(Load(job.cached_len)):
                job.is_swapped = True
                self.swapping_s += swapping
