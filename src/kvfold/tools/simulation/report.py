"""A study as text, as tables, and as one self-contained page."""

import math
from collections.abc import Callable, Iterator

from kvfold.tools.simulation.results import Result
from kvfold.tools.simulation.study import Study
from kvfold.utils.reporting import BOTTOM, LEFT, RIGHT, TOP, Table, render, scale

_COLOURS = ("#0b5cad", "#d1620b", "#1a7f37", "#8250df", "#cf222e", "#57606a", "#0598a3", "#9a6700")
_TIMES: dict[str, Callable[[Result], float | None]] = {
    "Mean latency s": lambda result: result.mean_latency_s,
    "p99": lambda result: result.p99_latency_s,
    "p99 first token s": lambda result: result.p99_ttft_s,
    "p99 between s": lambda result: result.p99_between_tokens_s,
}

Lines = list[list[tuple[float, float]]]


def _figure(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def summary(study: Study) -> Iterator[str]:
    workload, server, profile = study.workload, study.server, study.server.profile
    rate = f" at {_figure(workload.rate)} a second" if workload.rate else ""
    yield f"Simulated, not measured: {len(workload.prompts) + workload.failed:,} requests of {workload.name}{rate}."
    yield f"{profile.model} on {profile.machine}; {server.recipe} in the memory of {server.kv_tokens:,} 16-bit tokens."
    if fluid := study.fluid:
        balance = ""
        if fluid["kv_tokens"]:
            balance = (
                f" This load needs {fluid['kv_tokens']:,.0f} tokens, with {_figure(fluid['running'])} requests running."
            )
        elif workload.rate:
            balance = " No amount of memory would keep up with this load."
        hits = ", without prefix hits" if workload.blocks else ""
        yield f"Fluid limit: {_figure(fluid['highest_rate'])} requests a second{hits}.{balance}"


def remarks(study: Study) -> Iterator[str]:
    yield from study.notes()
    for finding in study.findings:
        yield from [finding.infeasible] if finding.infeasible else ()
        if result := finding.result:
            yield from result.notes
            if result.derived:
                parts = (
                    f"{name.replace('_', ' ')} {'/'.join(map(str, value)) if isinstance(value, list) else value}"
                    for name, value in result.derived.items()
                )
                yield f"{result.policy} ran with {', '.join(parts)}."
            if result.unfinished:
                yield f"{result.policy} left {result.unfinished:,} requests unfinished."
            if result.prefix_hit_share:
                yield f"{result.policy} found {result.prefix_hit_share:.1%} of the prompts' tokens cached."


def _row(name: str, result: Result) -> list[str]:
    counts = result.completed, result.rejected, result.preemptions, result.peak_kv_tokens
    figures = result.throughput_tokens_s, result.steady_requests_s, *(read(result) for read in _TIMES.values())
    return [name, *(f"{count:,}" for count in counts), *map(_figure, figures)]


def tables(study: Study) -> Iterator[Table]:
    header = ["Completed", "Rejected", "Preemptions", "Peak tokens", "Tokens/s", "Requests/s", *_TIMES]
    if rows := [_row(finding.policy, finding.result) for finding in study.findings if finding.result]:
        yield Table("Simulated results", ["Policy", *header], rows)
    if study.objective:
        rows = [
            [finding.policy, _figure(finding.highest_rate) if finding.highest_rate else "none"]
            for finding in study.findings
        ]
        yield Table(f"The highest rate that is kept up with, with {study.objective}", ["Policy", "Requests/s"], rows)


def page(study: Study) -> str:
    latencies = [
        [
            (result.offered_requests_s or 0, result.mean_latency_s)
            for result in finding.sweep.results
            if result.mean_latency_s
        ]
        if finding.sweep
        else []
        for finding in study.findings
    ]
    memory = [finding.result.memory if finding.result else [] for finding in study.findings]
    most_latency = study.objective.mean_latency_s if study.objective else None
    plots = [
        _plot("Latency against load", "Requests a second", "Mean latency, s", latencies, most_latency, "objective"),
        _plot("Memory over time", "Seconds", "Tokens in use", memory, study.server.kv_tokens, "capacity", is_log=False),
    ]
    return render(
        "tools/simulation/report.html",
        name=study.workload.name,
        summary=summary(study),
        remarks=remarks(study),
        tables=tables(study),
        plots=filter(None, plots),
        legend=[(finding.policy, _COLOURS[index % len(_COLOURS)]) for index, finding in enumerate(study.findings)],
    )


def _ticks(most: float) -> list[float]:
    power = 10 ** math.floor(math.log10(most / 6))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 6 >= most)
    return [step * index for index in range(math.ceil(most / step) + 1)]


def _plot(
    title: str, x_label: str, label: str, lines: Lines, limit: float | None, meaning: str, *, is_log: bool = True
) -> dict[str, object] | None:
    if not (points := [point for line in lines for point in line]) or not any(x for x, _ in points):
        return None
    heights, x_ticks = [y for _, y in points] + ([limit] if limit else []), _ticks(max(x for x, _ in points))
    if is_log:
        low, high = math.floor(math.log10(min(heights))), math.floor(math.log10(max(heights))) + 1
        y_of, y_ticks = scale(low, high, BOTTOM, TOP, math.log10), [10.0**power for power in range(low, high + 1)]
    else:
        y_ticks = _ticks(max(heights))
        y_of = scale(0, y_ticks[-1], BOTTOM, TOP, float)
    x_of = scale(0, x_ticks[-1], LEFT, RIGHT, float)
    return {
        "title": title,
        "label": label,
        "x_label": x_label,
        "x_ticks": [(x_of(tick), _figure(tick)) for tick in x_ticks],
        "y_ticks": [(y_of(tick), f"{tick / 1000:,g}k" if tick >= 10_000 else _figure(tick)) for tick in y_ticks],
        "lines": [[(x_of(x), y_of(y)) for x, y in line] for line in lines],
        "limit": limit and (y_of(limit), meaning),
        "has_dots": is_log,
    }
