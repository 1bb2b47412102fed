"""Whether invented keys, hidden in natural text, can still be read back."""

import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from kvfold.methods.recipe import Recipe
from kvfold.tools.evaluation.intervals import Estimate, proportion
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.utils.errors import InputError

DEPTHS = (0.1, 0.3, 0.5, 0.7, 0.9)
_OWNERS = ("fox", "whale", "spider", "camel", "penguin", "tiger", "rabbit", "eagle")


@dataclass(frozen=True)
class Recall:
    task: str
    """ "pass-key" has one key in a text; "multi-key" has one at each depth."""
    question: str
    """Whether the question was "visible" or "hidden" when the cache was compressed."""
    overall: Estimate
    by_depth: dict[float, Estimate]


@dataclass(frozen=True)
class _Needle:
    depth: float
    statement: str
    question: str
    answer: str


def _trials(generator: random.Random) -> Iterator[tuple[str, list[_Needle]]]:
    def needle(depth: float, subject: str) -> _Needle:
        key = f" {generator.randrange(10_000, 100_000)}"
        return _Needle(
            depth, f"\nThe {subject} is{key}. Remember it.\n", f"\n\nWhat is the {subject}? The {subject} is", key
        )

    for depth in DEPTHS:
        yield "pass-key", [needle(depth, "pass key")]
    owners = generator.sample(_OWNERS, len(DEPTHS))
    yield "multi-key", [needle(depth, f"pass key of the {owner}") for depth, owner in zip(DEPTHS, owners, strict=True)]


def _hide(shared: SharedPrefill, text: Tensor, needles: list[_Needle]) -> Tensor:
    """Return the text with the needles in it, cut to its former length less a question and its answer."""
    statements = [shared.encode(needle.statement) for needle in needles]
    asking = max(shared.encode(needle.question + needle.answer).shape[1] for needle in needles)
    length = text.shape[1] - asking - sum(statement.shape[1] for statement in statements)
    if length < len(DEPTHS):
        raise InputError(
            f"The recall tasks need a --context of at least {text.shape[1] - length + 2 * len(DEPTHS)} tokens."
        )
    *before, last = text[:, :length].tensor_split([round(needle.depth * length) for needle in needles], dim=1)
    return torch.cat([*(part for pair in zip(before, statements, strict=True) for part in pair), last], dim=1)


def check_recall_fits(shared: SharedPrefill, passages: Tensor) -> None:
    for _, needles in _trials(random.Random(0)):
        _hide(shared, passages[:1], needles)


def measure_recall(
    shared: SharedPrefill, recipes: list[Recipe], passages: Tensor, seed: int, advance: Callable[[float], None]
) -> dict[Recipe, list[Recall]]:
    """Each passage gives one trial at each depth, for both tasks."""
    generator = random.Random(seed)
    recalled: dict[tuple[Recipe, str, str], dict[float, list[bool]]] = defaultdict(lambda: defaultdict(list))
    for passage in passages.split(1):
        for task, needles in _trials(generator):
            document = shared.record(_hide(shared, passage, needles))
            unasked = [shared.fill(recipe, document) for recipe in recipes]
            for needle in needles:
                question = shared.encode(needle.question)
                answer = shared.encode(needle.question + needle.answer)[:, question.shape[1] :]
                with_question = shared.record(question[:, :-1], after=document)
                for recipe, cache in zip(recipes, unasked, strict=True):
                    asked = shared.fill(recipe, with_question)
                    recalled[recipe, task, "visible"][needle.depth].append(
                        shared.continues_with(asked, question[:, -1:], answer)
                    )
                    recalled[recipe, task, "hidden"][needle.depth].append(
                        shared.continues_with(cache, question, answer)
                    )
                advance(1 / len(passages) / (2 * len(DEPTHS)))
    results = defaultdict(list)
    for (recipe, task, question_was), depths in recalled.items():
        overall = proportion([outcome for outcomes in depths.values() for outcome in outcomes])
        results[recipe].append(
            Recall(task, question_was, overall, {depth: proportion(outcomes) for depth, outcomes in depths.items()})
        )
    return results
