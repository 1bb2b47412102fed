"""An evaluation as tables, and as one self-contained page."""

import math
from collections.abc import Iterator

from kvfold.models.weights.formats import LOSSLESS, describe_weights
from kvfold.tools.evaluation.intervals import Estimate
from kvfold.tools.evaluation.recall import DEPTHS
from kvfold.tools.evaluation.suite import Evaluation
from kvfold.tools.evaluation.verdict import Row
from kvfold.utils.reporting import BOTTOM, LEFT, RIGHT, TOP, Table, render, scale
from kvfold.utils.sizes import format_size, format_sizes

_LEAST_KL = 1e-4  # where the plot's logarithmic axis ends


def tables(evaluation: Evaluation) -> Iterator[Table]:
    rows, settings = evaluation.results, evaluation.settings
    full = rows[0]
    yield Table(
        f"Size and speed at {settings.context:,} tokens (n = {settings.samples} passages; 95% intervals)",
        ["Recipe", "Size", "Below 16-bit", "First token, s", "Tokens/s"],
        [
            [
                row.recipe,
                format_sizes(row.bytes, row.offloaded_bytes),
                f"{row.ratio:.2f}x",
                row.first_token_s.text(".2f"),
                row.tokens_per_s.text(".1f"),
            ]
            for row in rows
        ],
    )
    if (loss := evaluation.weights_loss) and loss.fidelity and loss.lossless_perplexity:
        kl, agreement, perplexity = loss.fidelity.kl, loss.fidelity.top1_agreement, loss.fidelity.perplexity
        yield Table(
            f"The weights against the lossless model (n = {kl.n} tokens; 95% intervals)",
            ["Weights", "KL, nats", "Top-1 agreement", "Perplexity"],
            [
                [LOSSLESS, "", "", loss.lossless_perplexity.text(".1f")],
                [evaluation.weights, kl.text(".4f"), agreement.text(".0%"), perplexity.text(".1f")],
            ],
        )
    if full.fidelity:
        on_top = ", on top of the weights' loss" * bool(loss)
        yield Table(
            f"Fidelity, token by token{on_top} (n = {full.fidelity.kl.n} tokens; 95% intervals)",
            ["Recipe", "KL, nats", "Top-1 agreement", "Perplexity"],
            [
                [
                    row.recipe,
                    fidelity.kl.text(".4f"),
                    fidelity.top1_agreement.text(".0%"),
                    fidelity.perplexity.text(".1f"),
                ]
                for row in rows
                if (fidelity := row.fidelity)
            ],
        )
    for index, task in enumerate(full.recall):
        yield Table(
            f"{task.task.capitalize()} recall by depth, question {task.question} (n = {task.overall.n}; 95% intervals)",
            ["Recipe", *(f"{depth:.0%}" for depth in DEPTHS), "All"],
            [
                [row.recipe, *map(_count, row.recall[index].by_depth.values()), row.recall[index].overall.text(".0%")]
                for row in rows
            ],
        )
    if full.qa:
        cut = f"; {full.qa.documents_cut} documents cut to the model's context" if full.qa.documents_cut else ""
        yield Table(
            f"Answers, question {full.qa.question} (n = {full.qa.f1.n} questions{cut}; 95% intervals)",
            ["Recipe", "F1"],
            [[row.recipe, row.qa.f1.text(".2f")] for row in rows if row.qa],
        )


def _count(estimate: Estimate) -> str:
    return f"{round(estimate.mean * estimate.n)}/{estimate.n}"


def page(evaluation: Evaluation) -> str:
    shown = [table for table in tables(evaluation) if " recall " not in table.title]
    return render(
        "tools/evaluation/report.html",
        evaluation=evaluation,
        weights=describe_weights(evaluation.weights),
        tables=shown,
        plot=_plot(evaluation.results),
        depths=DEPTHS,
        count=_count,
    )


def _plot(rows: list[Row]) -> dict[str, object]:
    """Return the plot of quality against bytes. Quality is KL, or else the first task that was run."""
    if rows[0].fidelity:
        return plot_against_bytes([(row.recipe, row.bytes, row.fidelity.kl) for row in rows if row.fidelity])
    scores = [(row.recipe, row.bytes, row.qa.f1 if row.qa else row.recall[1].overall) for row in rows]
    return plot_against_bytes(scores, "F1" if rows[0].qa else "Pass keys, question hidden")


def plot_against_bytes(points: list[tuple[str, int, Estimate]], score: str = "") -> dict[str, object]:
    """Return a plot in the page's coordinates. The estimates are of KL, or of a `score` from 0 to 1."""
    if score:
        label = f"{score} (higher is better)"
        y_of, y_ticks = scale(0, 1, BOTTOM, TOP, float), [(step / 4, f"{step / 4:.0%}") for step in range(5)]
    else:
        label = "KL from the full cache, nats (lower is better)"
        top = math.ceil(math.log10(max(10 * _LEAST_KL, *(estimate.high or estimate.mean for *_, estimate in points))))
        y_of = scale(math.log10(_LEAST_KL), top, BOTTOM, TOP, lambda kl: math.log10(max(kl, _LEAST_KL)))
        y_ticks = [(10.0**power, f"{10.0**power:g}") for power in range(round(math.log10(_LEAST_KL)), top + 1)]
        y_ticks[0] = _LEAST_KL, f"≤ {_LEAST_KL:g}"
    sizes = [size for _, size, _ in points]
    low, high = math.floor(math.log2(min(sizes)) - 0.2), math.ceil(math.log2(max(sizes)) + 0.2)
    x_of = scale(low, high, LEFT, RIGHT, math.log2)
    return {
        "label": label,
        "x_ticks": [
            (x_of(2**power), format_size(2**power).replace(".0", ""))
            for power in range(low, high + 1, 1 + (high - low) // 9)
        ],
        "y_ticks": [(y_of(value), text) for value, text in y_ticks],
        "points": [
            (
                name,
                x_of(size),
                *(
                    y_of(estimate.mean if value is None else value)
                    for value in (estimate.mean, estimate.low, estimate.high)
                ),
            )
            for name, size, estimate in points
        ],
    }
