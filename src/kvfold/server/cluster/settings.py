"""The options that configure a cluster. It imports neither torch nor Ray."""

from dataclasses import dataclass

from kvfold.engine.settings import EngineSettings
from kvfold.methods.recipe import Recipe
from kvfold.server.router import ROUTINGS, Objectives
from kvfold.utils.errors import InputError, suggest

MOST_REPLICAS = 1024


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    engine: EngineSettings
    replicas: int = 0
    prefill_replicas: int = 0
    decode_replicas: int = 0
    routing: str = "global"
    max_ttft: float | None = None
    max_tbt: float | None = None
    replica_cpus: float | None = None

    def __post_init__(self) -> None:
        split = self.prefill_replicas, self.decode_replicas
        if not all(0 <= count <= MOST_REPLICAS for count in (self.replicas, *split)):
            raise InputError(f"There can be from 1 to {MOST_REPLICAS} replicas of a kind.")
        if any(split) and (self.replicas or not all(split)):
            raise InputError("Give --replicas, or else both --prefill-replicas and --decode-replicas.")
        if not self.names:
            raise InputError("--ray-address, --routing, --replica-cpus, --max-ttft and --max-tbt need --replicas.")
        if self.routing not in ROUTINGS:
            raise InputError(f"There is no routing {self.routing!r}. {suggest(self.routing, ROUTINGS)}")
        for name in ("max_ttft", "max_tbt", "replica_cpus"):
            if (value := getattr(self, name)) is not None and not 1e-6 <= value <= 1e9:
                raise InputError(f"--{name.replace('_', '-')} must be a number above 0, not {value:g}.")
        if any(split) and Recipe.parse(self.engine.recipe).format.levels:
            raise InputError(
                "With auto, two replicas may use different formats, and cannot transfer KV. Name a recipe."
            )

    @property
    def names(self) -> list[str]:
        """The replicas' names, with the prefill replicas first."""
        counts = {"prefill": self.prefill_replicas, "decode": self.decode_replicas, "replica": self.replicas}
        return [f"{role}-{number}" for role, count in counts.items() for number in range(count)]

    @property
    def objectives(self) -> Objectives:
        return Objectives(self.max_ttft, self.max_tbt)
