"""One sequence's draft for one step, and how often its guesses have been right."""

from collections.abc import Callable
from dataclasses import dataclass

from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.engine.sequence import Sequence
from kvfold.engine.structured_output import Constraint

_CLASSES = 10  # of a source's confidence
_PRIOR_GUESSES = 3
_MEMORY = 0.97  # what a verified guess leaves of the earlier ones' weight


@dataclass(frozen=True)
class Candidate:
    token: int
    source: str
    confidence: float
    """The chance that its source gives it."""

    @property
    def key(self) -> tuple[str, int]:
        return self.source, int(self.confidence * _CLASSES)


class Acceptance:
    """Corrects a source's confidence by what became of its like guesses in the same request."""

    def __init__(self) -> None:
        self._counts: dict[object, tuple[float, float]] = {}

    def chance(self, key: object, prior: float) -> float:
        right, tried = self._counts.get(key, (0, 0))
        return (right + _PRIOR_GUESSES * prior) / (tried + _PRIOR_GUESSES)

    def add(self, key: object, *, was_right: bool) -> None:
        self.fade(key)
        right, tried = self._counts[key]
        self._counts[key] = right + was_right, tried + 1

    def fade(self, key: object) -> None:
        right, tried = self._counts.get(key, (0, 0))
        self._counts[key] = _MEMORY * right, _MEMORY * tried


class Draft:
    def __init__(self, sequence: Sequence, limit: int, acceptance: Acceptance) -> None:
        self.sequence, self.limit, self.acceptance = sequence, limit, acceptance
        self.cached_len = sequence.cached_len
        self.tokens: list[int] = []
        self.chance = 1.0
        """That all its tokens are accepted."""
        self.kv_cache: PagedKVCache | None = None
        """Of the model that drafts, which holds the first `fed` drafted tokens too."""
        self.fed = 0
        self._constraint: Constraint | None = sequence.constraint
        self._candidates: dict[tuple[int, str], Candidate] = {}

    @property
    def is_open(self) -> bool:
        return len(self.tokens) < self.limit

    def close(self) -> None:
        self.limit = len(self.tokens)

    def forced_token(self) -> int | None:
        return self._constraint.forced_token() if self._constraint else None

    def weigh(self, candidate: Candidate) -> float:
        """Return the chance of a candidate for the next token. Appended or not, `verify` will learn from it."""
        self._candidates[len(self.tokens), candidate.source] = candidate
        return self.acceptance.chance(candidate.key, candidate.confidence)

    def append(self, token: int, chance: float) -> bool:
        """Append a token, unless it would end the reply or break its grammar. Those close the draft."""
        if self._constraint and not self.tokens:
            self._constraint = self._constraint.fork()
        if token in self.sequence.eos_token_ids or (self._constraint and not self._constraint.try_advance(token)):
            self.close()
            return False
        self.tokens.append(token)
        self.chance *= chance
        return True

    def verify(self, advance: Callable[[int], str | None]) -> str | None:
        """Generate for as long as the sampled tokens are the drafted ones. Return any reason to finish.

        `advance(i)` samples from the logits after the first i drafted tokens. Every token is thus sampled as it is
        without drafts, by the same random number, and the draft only decides how many one step gives.
        """
        self.kv_cache = None
        for place in range(len(self.tokens) + 1):
            reason, token = advance(place), self.sequence.ids[-1]
            for (at, source), candidate in self._candidates.items():
                if at == place:
                    self.acceptance.add(candidate.key, was_right=candidate.token == token)
                    self.acceptance.add(source, was_right=candidate.token == token)
            if reason or self.tokens[place : place + 1] != [token]:
                break
        return reason

    @property
    def accepted(self) -> int:
        """After `verify`, how many of its tokens the cache keeps."""
        return self.sequence.cached_len - self.cached_len - 1
