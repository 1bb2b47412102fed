"""What a policy knows of requests and of memory."""

from dataclasses import dataclass, field
from typing import Generic, Protocol, TypeVar


@dataclass(eq=False, slots=True)
class Job:
    """A request as a policy sees it. The engine or the simulator keeps its counts up to date."""

    arrival: float
    prompt_len: int
    max_output: int
    output_len: int = 0
    """Tokens generated so far. A preemption loses none."""
    cached_len: int = 0
    """The tokens in its cache."""
    prefill_left: int = 0
    """The tokens left to prefill before it decodes."""
    chunk_alignment: int = 0
    """If set, a chunk ends exactly at the next multiple of this, since where it ends changes a lossy cache."""
    preemptions: int = 0
    predicted: int = 0
    """The output length that `wait` expects."""
    has_stopped: bool = False
    """Whether its output ended with a stop, and was not cut off."""
    paused_s: float = 0
    """How long a policy has held it back for a threshold or a pace."""
    is_fetching: bool = False
    """Whether it was just refused only because its prefix is loading. Later jobs may then overtake it."""

    def chunk(self, budget: int) -> int:
        """Return the tokens of its next prefill chunk. An aligned chunk may exceed `budget`."""
        return min(
            self.prefill_left,
            self.chunk_alignment - self.cached_len % self.chunk_alignment if self.chunk_alignment else budget,
        )


J = TypeVar("J", bound=Job)


@dataclass(slots=True)
class SchedulerOutput(Generic[J]):
    """The decodes and the prefill chunks of one step."""

    decodes: list[J] = field(default_factory=list)
    chunks: dict[J, int] = field(default_factory=dict)
    """How many tokens each job prefills."""

    def __bool__(self) -> bool:
        return bool(self.decodes or self.chunks)

    def discard(self, job: J) -> None:
        if self.chunks.pop(job, None) is None and job in self.decodes:
            self.decodes.remove(job)


class Memory(Protocol[J]):
    """An engine's pool, or a simulation of one. Sizes are in the units of the policy's `Footprint`."""

    capacity: int

    def shared(self) -> float:
        """Return the memory that the running jobs save by sharing pages."""

    def admit(self, job: J, batch: SchedulerOutput[J], spare: int) -> bool:
        """Reserve room for all the job's tokens, if `spare` is then left beside the batch and earlier admissions.

        On success it sets `cached` and `prefill_left`. While the job's prefix loads, it refuses and sets `is_fetching`.
        """

    def fits(self, batch: SchedulerOutput[J]) -> bool:
        """Whether there is room for what the batch will add."""

    def preempt(self, job: J) -> None:
        """Free all the memory that the job holds."""
