"""`kvfold methods`."""

import dataclasses
import shutil
import textwrap
from collections.abc import Callable
from typing import Annotated

import typer

from kvfold.cli.options import JsonOption
from kvfold.cli.output import print_json
from kvfold.methods.catalogue import FAMILIES, METHODS, PublishedMethod, Source, find

_MORE = "docs/research/methods.md says where ours depart."
# From the widest to the one that fits 80 columns: two of the headings, and how a source is cited.
_LAYOUTS: tuple[tuple[str, str, Callable[[Source], str]], ...] = (
    ("Source", "Calibration", str),
    ("Source", "Calibration", lambda source: source.reference),
    ("arXiv", "Calib.", lambda source: source.arxiv or source.venue),
)


def methods(
    name: Annotated[
        str | None, typer.Argument(metavar="NAME", help="Look one up by its name, recipe part or arXiv number.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """List the published methods in kvfold, with their sources and recipes."""
    methods = METHODS if name is None else find(name)
    width = max(shutil.get_terminal_size((120, 24)).columns, 80)
    if as_json:
        print_json({"methods": list(map(_record, methods))})
    elif name is None:
        print(_table(width), _legend(width), sep="\n\n")
    else:
        print(*(_card(method, width) for method in methods), _MORE, sep="\n\n")


def _record(method: PublishedMethod) -> dict[str, object]:
    derived = {"family": method.family, "part": method.part, "needs_calibration": method.needs_calibration}
    return dataclasses.asdict(method) | derived


def _use(method: PublishedMethod) -> str:
    return method.recipe or method.command or "always on"


def _row(method: PublishedMethod, cite: Callable[[Source], str]) -> tuple[str, ...]:
    name = method.name + "*" * method.experimental
    return name, cite(method.source), _use(method), "yes" if method.needs_calibration else "no"


def _table(width: int) -> str:
    for source, calibration, cite in _LAYOUTS:
        header = "Method", source, "Recipe or command", calibration
        rows = {method: _row(method, cite) for method in METHODS}
        widths = [max(map(len, column)) for column in zip(header, *rows.values(), strict=True)]
        if sum(widths) + 2 * (len(widths) - 1) <= width:
            break

    def line(cells: tuple[str, ...]) -> str:
        return "  ".join(map(str.ljust, cells, widths)).rstrip()

    lines = [line(header)]
    for family, members in FAMILIES.items():
        lines += ["", f"-- {family} ".ljust(len(lines[0]), "-"), *(line(rows[method]) for method in members)]
    return "\n".join(lines)


def _legend(width: int) -> str:
    notes = (
        "* Experimental.",
        "Give a recipe as --recipe, in quotes. `kvfold calibrate` makes a calibration.",
        _MORE,
    )
    return "\n".join(textwrap.fill(note, width) for note in notes)


def _card(method: PublishedMethod, width: int) -> str:
    fields = {
        "Also called": ", ".join(method.aliases),
        "Title": method.source.title,
        "Source": str(method.source),
        "Link": method.source.url,
        "Recipe" if method.recipe else "Use": _use(method),
        "Calibration": "needed; `kvfold calibrate` makes it" if method.needs_calibration else "not needed",
    }
    lines = [f"{method.name} ({method.family.lower()}{', experimental' * method.experimental})"]
    for label, text in fields.items():
        lines += textwrap.wrap(
            text, width, initial_indent=f"  {label:13}", subsequent_indent=" " * 15, break_on_hyphens=False
        )
    return "\n".join(lines)
