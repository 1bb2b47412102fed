"""`kvfold batch`."""

import dataclasses
import importlib.util
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvfold.cli.model_options import ModelOptions, takes_model
from kvfold.cli.options import (
    CalibrationOption,
    JsonOption,
    RecipeOption,
    SpillOption,
    read_calibration,
)
from kvfold.cli.output import check_writable, note, print_json
from kvfold.methods.recipe import DEFAULT_RECIPE, Recipe
from kvfold.utils.dates import parse_date
from kvfold.utils.errors import InputError
from kvfold.utils.sizes import format_size, parse_size

if TYPE_CHECKING:
    from kvfold.tools.offline.job import BatchReport

_LOG_SECONDS = 30


@takes_model
def batch(
    model: ModelOptions,
    input: Annotated[Path, typer.Argument(metavar="INPUT", help="JSON Lines, a CSV file, or a prompt a line.")],
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="JSON Lines. If it has some of the answers, the job goes on.")
    ],
    memory: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="The RAM for weights, caches and all else.  [default: most of what is free]"),
    ] = None,
    recipe: RecipeOption = DEFAULT_RECIPE,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="For requests that set none.  [default for plain prompts: 256]")
    ] = None,
    temperature: Annotated[
        float | None, typer.Option(min=0, max=2, help="For requests that set none.  [default for plain prompts: 0]")
    ] = None,
    ignore_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A column or JSON field of the input to leave out; repeat it."),
    ] = None,
    date: Annotated[
        str | None,
        typer.Option(metavar="YYYY-MM-DD", help="For a chat template that has one.  [default: the job's first day]"),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the placement and the predicted speed, and stop.")
    ] = False,
    micro_batch_size: Annotated[
        int | None,
        typer.Option(min=1, max=4096, help="Use the block schedule, with this many requests in a micro-batch."),
    ] = None,
    micro_batches: Annotated[
        int | None, typer.Option(min=1, max=4096, help="Use the block schedule, with this many micro-batches.")
    ] = None,
    drop_pages: Annotated[bool, typer.Option("--drop-pages", help="Keep the files out of the OS page cache.")] = False,
    device_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="As --memory, for a GPU.")] = None,
    calibration: CalibrationOption = None,
    spill_dir: SpillOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a file of requests, even if the model does not fit in memory."""
    parsed, pinned = Recipe.parse(recipe), parse_date(date, "--date")
    limits = [
        None if size is None else parse_size(size, name)
        for size, name in ((memory, "--memory"), (device_memory, "--device-memory"))
    ]
    check_writable(output, inputs=[*model.input_files, input, calibration])
    for package in ("scipy", "starlette"):
        if not importlib.util.find_spec(package):
            raise InputError(f"This needs the package {package}. Install kvfold with its extra: kvfold[batch].")
    fitted = read_calibration(calibration, [parsed], model.name)
    model.start()

    from kvfold.tools.offline.job import run_batch

    progress = _Progress()

    def show_plan(report: "BatchReport") -> None:
        if not dry_run:
            note(_plan(report))
        progress.began = time.monotonic()

    try:
        report = run_batch(
            model.name,
            input,
            output,
            recipe=parsed,
            memory=limits[0],
            device_memory=limits[1],
            max_tokens=max_tokens,
            temperature=temperature,
            ignore_columns=ignore_column or (),
            date=pinned,
            micro_batch_size=micro_batch_size,
            micro_batches=micro_batches,
            drop_pages=drop_pages,
            dry_run=dry_run,
            weights=model.weights,
            revision=model.revision,
            dtype=model.dtype.value,
            device=model.device,
            spill_dirs=spill_dir,
            calibration=fitted,
            on_plan=show_plan,
            on_progress=progress,
        )
    except KeyboardInterrupt:
        progress.close()
        note(f"Stopped. {output} has the answers so far, and the same command goes on from there.")
        raise typer.Exit(130) from None
    finally:
        progress.close()
    if as_json:
        print_json(dataclasses.asdict(report))
    else:
        print(_plan(report) if dry_run else _summary(report, output))


def _plan(report: "BatchReport") -> str:
    placement, lines = (
        report.placement,
        [f"{report.requests - report.resumed:,} of {report.requests:,} requests are left."],
    )
    if refused := report.answered + report.failed - report.resumed:
        lines.append(f"{refused:,} of them cannot be run, and will be error rows.")
    if report.runner == "engine":
        lines.append(
            f"It fits: the engine runs up to {placement['max_running']} at once, "
            f"with {format_size(placement['kv_memory'])} for their caches."
        )
    elif report.runner:
        lines.append(
            f"Block schedule: {placement['micro_batches']} x {placement['micro_batch_size']} requests at once, and "
            f"{placement['chunk_tokens']} tokens of each micro-batch in a step."
        )
        lines.append(f"{'':12}{'Device':>11}{'RAM':>11}{'Disk':>11}")
        for name in ("weights", "cache", "activations"):
            lines.append(f"{name.title():12}" + "".join(f"{share:11.0%}" for share in placement[name].values()))
        lines.append(f"{'In all':12}" + "".join(f"{format_size(size):>11}" for size in placement["bytes"].values()))
        lines.append(f"Predicted: {report.predicted_tokens_per_s:.3g} tokens/s, if every output runs to its limit.")
    return "\n".join(lines)


def _summary(report: "BatchReport", output: Path) -> str:
    text = f"{output} has {report.answered:,} answers and {report.failed:,} errors"
    text += f", {report.resumed:,} of them from before." if report.resumed else "."
    if report.seconds:
        text += (
            f" {report.completion_tokens:,} tokens in {_duration(report.seconds)}: {report.tokens_per_s:.1f} tokens/s."
        )
    return text


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    return (
        f"{seconds:.0f} s"
        if seconds < 100
        else f"{minutes} min"
        if minutes < 60
        else f"{minutes // 60} h {minutes % 60} min"
    )


class _Progress:
    """Shows progress on one line that is rewritten, or in a log on a new line now and then."""

    def __init__(self) -> None:
        self.began = self._shown = time.monotonic()
        self._tenths, self._is_open = 0, False

    def __call__(self, done: int, total: int) -> None:
        if not done:
            return
        now = time.monotonic()
        line = f"{done / total:.0%} done, {_duration((now - self.began) * (total - done) / done)} left"
        if sys.stderr.isatty():
            print(f"\r{line}\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_open = True
        elif 10 * done // total > self._tenths or now > self._shown + _LOG_SECONDS:
            self._tenths, self._shown = 10 * done // total, now
            note(line)

    def close(self) -> None:
        if self._is_open:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
            self._is_open = False
