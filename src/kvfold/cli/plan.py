"""`kvfold plan`."""

import dataclasses
from typing import Annotated

import typer

from kvfold.cli.options import ContextOption, DeviceOption, Dtype, JsonOption, RevisionOption
from kvfold.cli.output import print_json, print_tables
from kvfold.tools.planning.scenarios import SCENARIOS
from kvfold.utils.errors import InputError
from kvfold.utils.sizes import format_size, parse_count, parse_size, size_above


def plan(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A hub id, a folder, a GGUF file or a config.json.")],
    context: ContextOption,
    users: Annotated[str, typer.Option(metavar="N", help="Texts that are held at once.")] = "1",
    memory: Annotated[
        str | None, typer.Option(metavar="SIZE", help="For all that the command holds.  [default: what is free]")
    ] = None,
    scenario: Annotated[
        str | None,
        typer.Option(metavar="NAME", help=f"One of {', '.join(SCENARIOS)}.  [default: long-context or throughput]"),
    ] = None,
    recipe: Annotated[list[str] | None, typer.Option(help="Also list this recipe; repeat it.")] = None,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE", help="lossless, q8, q4, or a file from kvfold calibrate.  [default: the best]"
        ),
    ] = None,
    revision: RevisionOption = None,
    dtype: Annotated[
        Dtype, typer.Option(case_sensitive=False, help="The model's arithmetic; auto is as in the other commands.")
    ] = Dtype.auto,
    device: DeviceOption = "cpu",
    as_json: JsonOption = False,
) -> None:
    """Say what fits and which weights and recipe to use, from a model's configuration alone."""
    from kvfold.tools.planning import planner, report

    result = planner.plan(
        model,
        parse_count(context, "--context"),
        users=parse_count(users, "--users"),
        memory=None if memory is None else parse_size(memory, "--memory"),
        scenario=scenario,
        recipes=recipe or [],
        weights=weights,
        revision=revision,
        dtype=dtype.value,
        device=device,
    )
    if as_json:
        print_json(dataclasses.asdict(result))
    else:
        print(report.opening(result))
        print_tables(report.tables(result))
        print(report.closing(result), flush=True)
    if not (best := result.recommendation).fits:
        raise InputError(
            f"Nothing for {result.scenario} fits in {format_size(result.memory)}, where the weights take "
            f"{format_size(result.weights_bytes)} and the rest of the process {format_size(result.overhead_bytes)}. "
            f"The smallest that works is "
            f"--memory {size_above(best.needed_memory)}, with {report.recommended(result)}."
        )
