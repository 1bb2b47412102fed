"""A search's result in words, and as one self-contained page."""

from kvfold.models.weights.formats import LOSSLESS, describe_weights
from kvfold.tools.evaluation.report import plot_against_bytes
from kvfold.tools.tuning.results import Trial, Tuning
from kvfold.utils.reporting import Table, render
from kvfold.utils.sizes import format_size, format_sizes


def table(title: str, trials: list[Trial]) -> Table:
    has_answers = any(trial.f1 is not None for trial in trials)
    return Table(
        title,
        ["Recipe", "Size", "Below 16-bit", "KL, nats", "Tokens", "Speed", *["F1"] * has_answers],
        [
            [
                trial.recipe,
                format_sizes(trial.bytes, trial.offloaded_bytes),
                f"{trial.ratio:.1f}x",
                f"{trial.kl.mean:.4f}",
                f"{trial.kl.n:,}",
                f"{trial.speed:.2f}x",
                *["" if trial.f1 is None else f"{trial.f1:.2f}"] * has_answers,
            ]
            for trial in trials
        ],
    )


def frontier(tuning: Tuning) -> Table:
    title = (
        f"The frontier of {len(tuning.trials)} recipes at {tuning.context:,} tokens; speed is against the stock cache"
    )
    return table(title, tuning.frontier)


def weights_tables(tuning: Tuning) -> list[Table]:
    """Return the table of the weights, or none if only the lossless ones were tried."""
    rows = [
        [
            trial.weights,
            format_size(trial.bytes),
            f"{trial.kl.mean:.4f}" if trial.kl else "none" if trial.weights == LOSSLESS else "not measured",
            trial.recipe or "",
            "" if trial.total_kl is None else f"{trial.total_kl:.4f}",
        ]
        for trial in tuning.weights_trials
    ]
    header = ["Weights", "Size", "KL, nats", "Best recipe", "KL of both"]
    is_shown = any(trial.weights != LOSSLESS for trial in tuning.weights_trials)
    return [Table("The weights against the lossless model", header, rows)] * is_shown


def verdict(tuning: Tuning) -> list[str]:
    if not tuning.recipe:
        return tuning.notes
    lines = [f"Best within {format_size(tuning.max_bytes)}: {tuning.recipe}"]
    if tuning.weights != LOSSLESS:
        lines[0] += f", with {describe_weights(tuning.weights)}. The cache's losses come on top of theirs."
    if trial := tuning.confirmation:
        lines.append(
            f"On unseen text: KL {trial.kl.text('.4f')}, {format_sizes(trial.bytes, trial.offloaded_bytes)}, "
            f"{trial.speed:.2f} times the stock speed."
        )
    return lines + tuning.notes


def page(tuning: Tuning) -> str:
    ordered = tuning.frontier + [trial for trial in tuning.trials if trial not in tuning.frontier]
    return render(
        "tools/tuning/report.html",
        tuning=tuning,
        verdict=[*filter(None, [tuning.problem]), *verdict(tuning)],
        plot=plot_against_bytes([(trial.recipe, trial.bytes, trial.kl) for trial in ordered]),
        tables=[*weights_tables(tuning), frontier(tuning), table("All that were tried", tuning.trials)],
    )
