"""A simulated pool: each request's own pages, and blocks of prefixes that requests share."""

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
    """Of its reply. No policy looks at it."""
    kept_prompt: int = 0
    most_kept: int = 0
    blocks: tuple[int, ...] = ()
    """The whole blocks of its prompt."""
    kept: int = 0
    """The tokens that it has room for."""
    held_blocks: int = 0
    is_swapped: bool = False
    hit: int | None = None
    may_fetch: bool = True
    fetched: int = 0
    """Of its hit, the tokens that came from a store."""
    step: int = -1
    """The one that gave its last token."""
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
    """For a token."""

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
        """By the tokens kept before."""
        self._most_growth = max(self.growths)
        self.held = 0
        self.swapping_s = 0.0
        """To be added to the next step."""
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
        found = shared = 0
        for block in () if job.is_swapped else job.blocks:
            if block not in self._holders and block not in self._idle:
                break
            found, shared = found + 1, shared + (block in self._holders)
        if not self._has_room(batch, self._sizes[job.kept_at(job.output)] - shared * self._block_size + spare):
            return False
        if self.store and job.may_fetch and not job.is_swapped:
            own = found
            while found < len(job.blocks) and job.blocks[found] in self.store.blocks:
                found += 1
            # It holds up the step, where a real engine holds up only the queue.
            self.swapping_s += (found - own) * BLOCK_TOKENS * self.store.fetch_s
            job.fetched += (found - own) * BLOCK_TOKENS * (job.hit is None)
        if not job.is_swapped:
            known = job.prompt + job.output
            job.cached, job.kept, job.grain = min(found * BLOCK_TOKENS, known - 1), job.kept_at(job.output), self._grain
            job.unread = known - job.cached
        job.hit = job.cached if job.hit is None else job.hit
        job.is_swapped = False
        self.held += self._sizes[job.kept]
        self.share_blocks(job, max(found, job.cached // BLOCK_TOKENS))
        return True

    def share_blocks(self, job: SimulatedRequest, count: int) -> None:
        """Makes its first blocks known. Where one is held already, it gives up its own copy."""
        for block in job.blocks[job.held_blocks : count]:
            holders = self._holders[block] = self._holders.get(block, 0) + 1
            self.held -= self._block_size if holders > 1 else 0
            self._idle.pop(block, None)
            self._references, job.held_blocks = self._references + 1, job.held_blocks + 1

    def trim(self) -> None:
        """Drops idle blocks for what the requests have taken."""
        while self._idle and self.held + len(self._idle) * self._block_size > self.capacity:
            self._idle.popitem(last=False)

    def release(self, job: SimulatedRequest) -> None:
        self.held -= self._sizes[job.kept]
        # The deepest first, so that no block outlives one that it follows.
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
            job.output = 0
        elif self._preemption != "recompute" and self._timing.swap_s is not None:
            swapping = self._timing.swap_s * self._sizes[job.kept]
            if self._preemption == "swap" or swapping < self._timing.costs.seconds(Load(job.cached)):
                job.is_swapped = True
                self.swapping_s += swapping
