"""What a policy knows of requests and of memory."""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


@dataclass(eq=False, slots=True)
class Job:
    """A request. Whoever runs the batches keeps its counts up to date."""

    arrival: float
    prompt: int
    max_output: int
    output: int = 0
    """Tokens generated so far. A preemption loses none."""
    cached: int = 0
    """Tokens in its cache."""
    unread: int = 0
    """Tokens that it has to prefill before it decodes."""
    grain: int = 0
    """If set, a chunk ends exactly at the next multiple of this, since where it ends changes a lossy cache."""
    preemptions: int = 0
    predicted: int = 0
    """The length of reply that `wait` goes by."""
    has_stopped: bool = False
    """Whether its reply has ended by itself, and was not cut off."""
    paused_s: float = 0
    """How long a policy has held it back for a threshold or a pace."""
    is_fetching: bool = False
    """Whether the memory has just refused it only since its prefix is on its way. Later jobs may then pass it."""

    def chunk(self, budget: int) -> int:
        """The tokens of its next prefill. With a grain they may exceed the budget."""
        return min(self.unread, self.grain - self.cached % self.grain if self.grain else budget)


J = TypeVar("J", bound=Job)


@dataclass(slots=True)
class SchedulerOutput(Generic[J]):
    """One step."""

    decodes: list[J] = field(default_factory=list)
    chunks: dict[J, int] = field(default_factory=dict)
    """How many tokens each prefills."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

    def discard(self, job: J) -> None:
        if self.chunks.pop(job, None) is None and job in self.decodes:
            self.decodes.remove(job)


class Memory(Protocol[J]):
    """An engine's pool, or a simulation of one. Sizes are in the units of the policy's `Footprint`."""

    capacity: int

    def shared(self) -> float:
        """What the running jobs save by having pages in common."""

    def admit(self, job: J, batch: SchedulerOutput[J], spare: int) -> bool:
        """Sets room aside for all its known tokens, if that leaves `spare` beside the batch and earlier admissions.

        It then sets `cached` and `unread`. While the job's prefix is on its way, it refuses and sets `is_fetching`.
        """

    def fits(self, batch: SchedulerOutput[J]) -> bool:
        """Whether there is room for what the batch will add."""

    def preempt(self, job: J) -> None:
        """Frees all that the job holds."""
