"""Writes the manual's reference from the code, between `<!-- generated: NAME -->` and `<!-- end -->`."""

import ast
import dataclasses
import enum
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer.main

import kvfold
from kvfold.cli import app
from kvfold.engine.request import Logprob, Request, RequestOutput, ToolCall
from kvfold.engine.sampling_params import SamplingParams
from kvfold.methods.base import METHODS_BY_NAME
from kvfold.methods.catalogue import METHODS
from kvfold.server import metrics
from scripts.pages import filled, region, table

DOCS = Path(__file__).parents[1] / "docs"
REGION = region("generated")
# These classes have other members too, which are internal.
MEMBERS = {
    kvfold.Cache: "prefill fork stats reset crop shift batch_select_indices batch_repeat_interleave save load",
    kvfold.Store: "open put prefetch stats flush close",
    kvfold.Engine: "generate submit stats close",
    Request: "result cancel",
    kvfold.Calibration: "save load",
    kvfold.Recipe: "parse",
}
RECORDS = (
    *(SamplingParams, RequestOutput, ToolCall, Logprob, kvfold.Stats, kvfold.StoreStats, kvfold.EngineStats),
    *(kvfold.Plan, kvfold.Tuning, kvfold.BatchReport),
)
_INTERNAL_FIELDS = {"samples_by_default", "has_default_length", "cuts_max_tokens", "truncates_first", "tools", "plain"}
_SHARED_BY = 5  # an option that so many commands have is listed once


def signature(function: Any) -> str:
    def written(parameter: inspect.Parameter) -> str:
        plain = parameter.replace(annotation=parameter.empty)
        return f"{parameter.name}=..." if callable(plain.default) and plain.default is not plain.empty else str(plain)

    parameters = [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]
    words = list(map(written, parameters))
    if keywords := [place for place, each in enumerate(parameters) if each.kind is each.KEYWORD_ONLY]:
        words.insert(keywords[0], "*")
    return f"({', '.join(words)})"


def prose(documented: Any) -> str:
    """Return a docstring as Markdown, with its arguments as a list."""
    text = re.sub(r"\n {8}", " ", inspect.getdoc(documented) or "").replace("Args:\n", "")
    return re.sub(r"(?m)^ {4}([\w, ]+):", r"- `\1`:", text)


def fields_of(record: type) -> str:
    """List a dataclass's fields and properties, each with its docstring if it has one."""
    listed = {}
    for base in reversed(record.__mro__[:-1]):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for node, following in zip(body, [*body[1:], None], strict=True):
            if isinstance(node, ast.AnnAssign):
                listed[node.target.id] = following.value.value if isinstance(following, ast.Expr) else None
            elif isinstance(node, ast.FunctionDef) and isinstance(vars(base)[node.name], property):
                listed[node.name] = ast.get_docstring(node)
    listed = {name: text for name, text in listed.items() if name not in _INTERNAL_FIELDS}
    fields = {field.name for field in dataclasses.fields(record)}
    plain = ", ".join(f"`{name}`" for name, text in listed.items() if not text and name in fields)
    explained = (f"- `{name}`: {' '.join(text.split())}" for name, text in listed.items() if text)
    return "\n".join([f"- {plain}"] * bool(plain) + list(explained))


def python_sections() -> Iterator[str]:
    exported = [getattr(kvfold, name) for name in kvfold.__all__]
    for cls, members in MEMBERS.items():
        yield f"## {cls.__name__}"
        if cls in (kvfold.Cache, kvfold.Store, kvfold.Engine):
            yield f"`kvfold.{cls.__name__}{signature(cls.__init__)}`"
        yield prose(cls)
        for name in members.split():
            yield f"**`{name}{signature(getattr(cls, name))}`**\n{prose(getattr(cls, name))}".strip()
    yield "## Functions"
    for function in filter(inspect.isfunction, exported):
        yield f"### {function.__name__}\n\n`kvfold.{function.__name__}{signature(function)}`\n\n{prose(function)}"
    yield "## Options and results"
    for record in RECORDS:
        yield f"### {record.__name__}\n\n{fields_of(record)}"
    errors = (each for each in exported if inspect.isclass(each) and issubclass(each, Exception))
    rows = ([f"`{error.__name__}`", f"`{error.__base__.__name__}`", " ".join(prose(error).split())] for error in errors)
    yield f"## Errors and warnings\n\n{table(['Class', 'Base', 'Meaning'], rows)}"


def commands_of(command: Any, name: str = "kvfold") -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name, command
    for word, below in getattr(command, "commands", {}).items():
        yield from commands_of(below, f"{name} {word}")


def option_row(option: Any) -> tuple[str, str, str]:
    meaning, _, default = (option.help or "").removesuffix("]").partition(" [default: ")
    value = option.default
    if isinstance(value, enum.Enum):
        meaning += f" One of {', '.join(choice.value for choice in type(value))}."
    if option.param_type_name == "argument":
        return f"`{option.metavar}`", "required" * option.required, meaning
    if not default and not option.is_flag and option.show_default and value not in (None, ""):
        default = f"`{getattr(value, 'value', value)}`"
    name = " ".join(filter(None, [(option.secondary_opts or option.opts)[0], option.metavar]))
    meaning = meaning.partition(" [default for")[0] + " It is on by default." * bool(option.secondary_opts)
    return f"`{name}`", "required" if option.required else default, meaning


def cli_sections() -> Iterator[str]:
    commands = dict(commands_of(typer.main.get_command(app)))
    rows = {name: list(map(option_row, command.params)) for name, command in commands.items()}
    everything, header = [row for listed in rows.values() for row in listed], ["Option", "Default", "Meaning"]
    shared = [row for row in dict.fromkeys(everything) if everything.count(row) >= _SHARED_BY and row[0][1:] != "DIR`"]
    yield f"## Common options\n\n{table(header, shared)}"
    explained = set(shared)
    for name, command in commands.items():
        yield f"## {name}\n\n{' '.join(command.help.split())}"
        if own := [row for row in rows[name] if row not in explained]:
            yield table(header, own)
        if known := [f"`{row[0].strip('`').split()[0]}`" for row in rows[name] if row in explained]:
            yield f"It {'also ' * bool(own)}takes {', '.join(known)}, as above."
        explained.update(own)


def parts() -> str:
    rows = []
    for name, part in METHODS_BY_NAME.items():
        if part.is_built_in():
            options = (
                field.name if field.default is None else f"{field.name}={str(field.default).lower()}"
                for field in dataclasses.fields(part)
            )
            rows.append([f"`{name}`", part.slot, ", ".join(f"`{option}`" for option in options)])
    return table(["Part", "Kind", "Options, with their defaults"], sorted(rows, key=lambda row: (row[1], row[0])))


def papers() -> str:
    rows = [
        [
            method.name + " (experimental)" * method.experimental,
            f"[{method.source}]({method.source.url})",
            f"`{method.recipe or method.command}`" if method.recipe or method.command else "Always on",
            "yes" * method.needs_calibration,
        ]
        for method in METHODS
    ]
    return table(["Method", "Source", "Recipe or command", "Calibration"], rows)


def metric_table() -> str:
    rows = [
        [f"`{name}{suffix}{f'{{{label}}}' * bool(label)}`", meaning]
        for listed, suffix in ((metrics._GAUGES, ""), (metrics._COUNTERS, "_total"))
        for name, (_, label, meaning) in listed.items()
    ]
    rows += [[f"`{name}_seconds`", f"{meaning} It is a histogram."] for name, meaning in metrics._LATENCIES.values()]
    return table(["Metric", "Meaning"], [*rows, ["`http_responses_total{status}`", "Responses under `/v1`."]])


def generated_files() -> dict[Path, str]:
    """Return the text that each page with a generated part should have."""
    texts = {"python": "\n\n".join(python_sections()), "cli": "\n\n".join(cli_sections())}
    texts |= {"parts": parts(), "papers": papers(), "metrics": metric_table()}
    return {page: filled(page, "generated", texts) for page in DOCS.rglob("*.md") if REGION.search(page.read_text())}


if __name__ == "__main__":
    for path, text in generated_files().items():
        path.write_text(text)
