"""A drafter as a plug-in. It guesses that token ids go on rising by `step`, which only shows the contract.

KVFOLD_PLUGINS=examples/counting.py kvfold generate MODEL --prompt "Count." --draft "counting(step=1)"
"""

from collections.abc import Sequence
from dataclasses import dataclass

from kvfold.drafts import Drafter, DraftRequest


@dataclass(frozen=True, kw_only=True)
class Counting(Drafter):
    name = "counting"

    step: int = 1

    def guess(self, request: DraftRequest, draft: Sequence[int]) -> tuple[int, float] | None:
        *_, before, last = [-1, *request.token_ids[-2:], *draft]
        return (last + self.step, 0.9) if last - before == self.step else None
