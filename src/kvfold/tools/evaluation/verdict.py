"""Says which recipe to use, from what `kvfold eval` has measured."""

from dataclasses import dataclass, replace
from typing import Literal

from kvfold.methods.recipe import DEFAULT_RECIPE
from kvfold.models.weights.formats import describe_weights
from kvfold.tools.evaluation.answers import Answers
from kvfold.tools.evaluation.fidelity import Fidelity
from kvfold.tools.evaluation.intervals import Estimate, is_clearly_below
from kvfold.tools.evaluation.recall import Recall
from kvfold.tools.evaluation.weights_loss import WeightsLoss
from kvfold.utils.sizes import format_size

# q8 stays far below the first. q4 lies between the two, and already changes answers about a document.
_NO_KL, _MOST_KL = 0.001, 0.05
_SCORE_MARGIN = 0.05  # a larger drop counts as a loss even where the intervals overlap
_LEAST_RECALL, _LEAST_F1 = 0.5, 0.1  # below these, the full cache has too little to lose

Outcome = Literal["passes", "lossy", "fails", "unknown"]


@dataclass(frozen=True)
class Row:
    """One recipe's results. The full cache's size and speed are `DynamicCache`'s, and its quality is `exact`'s."""

    recipe: str
    kernel: str
    bytes: int
    offloaded_bytes: int
    ratio: float
    first_token_s: Estimate
    tokens_per_s: Estimate
    fidelity: Fidelity | None
    recall: list[Recall]
    qa: Answers | None


@dataclass(frozen=True)
class Finding:
    recipe: str
    outcome: Outcome
    text: str


@dataclass(frozen=True)
class Verdict:
    recipe: str | None
    """The recipe to use, or None if the tasks could not tell."""
    text: str
    findings: list[Finding]
    failed_by_full_cache: list[str]
    """The tasks that the model fails with any cache, on which no recipe can pass."""
    weights: Outcome | None = None
    """How quantised weights do against the lossless model, by the limits on a recipe's KL divergence."""


@dataclass(frozen=True)
class _Score:
    task: str
    estimate: Estimate
    is_recall: bool

    @property
    def is_sound(self) -> bool:
        return self.estimate.mean >= (_LEAST_RECALL if self.is_recall else _LEAST_F1)

    def __str__(self) -> str:
        mean, count = self.estimate.mean, self.estimate.n
        return f"{round(mean * count)} of {count} keys" if self.is_recall else f"an F1 of {mean:.2f}"


def verdict_on(rows: list[Row], noise: float = 0.0) -> Verdict:
    """Choose the smallest recipe that has no measurable loss. The first row is the full cache.

    `noise` is the KL divergence that any change to the cache shows, and which is not held against a recipe.
    """
    full, *recipes = rows
    findings = {row.recipe: _judge(row, full, noise) for row in recipes}
    passing, lossy, failing, unknown = (
        sorted((row for row in recipes if findings[row.recipe].outcome == outcome), key=lambda row: row.bytes)
        for outcome in ("passes", "lossy", "fails", "unknown")
    )
    choice: str | None
    if passing and (passing[0].ratio > 1 or DEFAULT_RECIPE in findings):
        choice = passing[0].recipe
        sentences = [f"Use {choice}: it is the smallest recipe here with no measurable loss, at {_size(passing[0])}."]
    elif unknown:
        choice, sentences = None, ["These tasks cannot tell which recipe to use."]
    else:
        choice = "exact" if DEFAULT_RECIPE in findings else DEFAULT_RECIPE
        sentences = [f"Use {choice}: no recipe here is smaller than a 16-bit cache without a measurable loss."]
    if smaller := [row for row in lossy if row.ratio > 1 and all(row.bytes < other.bytes for other in passing)]:
        sentences.append(f"If that does not fit, {smaller[-1].recipe} takes {_size(smaller[-1])}, but loses a little.")
    sentences += [findings[row.recipe].text for row in failing]
    unsound = [score for score in _scores(full) if not score.is_sound]
    if unsound:
        sentences.append(
            f"The full cache itself fails {', '.join(f'{score.task} with {score}' for score in unsound)}, so no recipe "
            "is proven there. Try shorter texts or a larger model."
        )
    if noise:
        sentences.append(f"Quantised weights round their inputs, so even a 16-bit cache shows a KL of {noise:.4f}.")
    if full.qa and full.qa.documents_cut:
        sentences.append(f"{full.qa.documents_cut} of the documents were cut to the model's context.")
    return Verdict(choice, " ".join(sentences), list(findings.values()), [score.task for score in unsound])


def with_weights(verdict: Verdict, rows: list[Row], weights: str, loss: WeightsLoss | None) -> Verdict:
    """Extend the verdict on the recipes to the quantised weights that they ran on."""
    if loss is None:
        return verdict
    if loss.fidelity is None:
        return replace(verdict, text=f"{loss.problem} For the cache alone: {verdict.text}", weights="unknown")
    kl = loss.fidelity.kl
    text = f"With {describe_weights(weights)}, the KL divergence from the lossless model is {kl.text('.4f')}"
    outcome: Outcome
    if (kl.mean if kl.low is None else kl.low) > _MOST_KL:
        outcome, text = "fails", f"{text}, at which a recipe would fail. Use q8 weights if they fit."
        text += " If not, kvfold calibrate --weights q4 lowers the loss." * (weights == "q4")
    elif (kl.mean if kl.high is None else kl.high) > _NO_KL:
        outcome, text = "lossy", f"{text}: they lose a little."
    else:
        outcome, text = "passes", f"{text}: they pass."
    text += f" For the cache on top of them: {verdict.text}"
    if chosen := next((row.fidelity for row in rows if row.recipe == verdict.recipe), None):
        text += f" The two losses add up to about {kl.mean + chosen.kl.mean:.4f}."
    return replace(verdict, text=text, weights=outcome)


def _judge(row: Row, full: Row, noise: float) -> Finding:
    pairs = sorted(zip(_scores(row), _scores(full), strict=True), key=lambda pair: -_loss(*pair))
    kl = row.fidelity.kl if row.fidelity else None
    divergence = f"its KL divergence is {kl.text('.4f')}" if kl else ""
    for score, baseline in pairs:
        if is_clearly_below(score.estimate, baseline.estimate):
            return Finding(row.recipe, "fails", f"{row.recipe} fails: {_compared(score, baseline)}.")
    if kl and (kl.mean if kl.low is None else kl.low) > _MOST_KL:
        return Finding(row.recipe, "fails", f"{row.recipe} fails: {divergence}.")
    sound = [(score, baseline) for score, baseline in pairs if baseline.is_sound]
    losses = [divergence] if kl and (kl.mean if kl.high is None else kl.high) > _NO_KL + noise else []
    if sound and _loss(*sound[0]) > _SCORE_MARGIN:
        if not sound[0][0].is_sound and _loss(*sound[0]) >= sound[0][1].estimate.mean / 2:
            return Finding(row.recipe, "fails", f"{row.recipe} fails: {_compared(*sound[0])}.")
        losses.append(f"{_compared(*sound[0])}, which more samples may or may not confirm")
    if losses:
        return Finding(row.recipe, "lossy", f"{row.recipe} loses a little: {', and '.join(losses)}.")
    evidence = [divergence] * bool(kl) + ["its scores match the full cache's"] * bool(sound)
    if not evidence:
        return Finding(row.recipe, "unknown", f"{row.recipe} is not proven: the full cache fails every task.")
    return Finding(row.recipe, "passes", f"{row.recipe} passes: {', and '.join(evidence)}.")


def _scores(row: Row) -> list[_Score]:
    scores = [_Score(f"{task.task} recall (question {task.question})", task.overall, True) for task in row.recall]
    return scores + ([_Score("qa", row.qa.f1, False)] if row.qa else [])


def _loss(score: _Score, baseline: _Score) -> float:
    return baseline.estimate.mean - score.estimate.mean


def _compared(score: _Score, baseline: _Score) -> str:
    return f"in {score.task} it gets {score}, where the full cache gets {baseline}"


def _size(row: Row) -> str:
    on_disk = f" and {format_size(row.offloaded_bytes)} on disk" if row.offloaded_bytes else ""
    return f"{format_size(row.bytes)} ({1 / row.ratio:.0%} of a 16-bit cache){on_disk}"
