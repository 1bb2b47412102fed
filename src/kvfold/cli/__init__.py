"""The `kvfold` command: arguments and printing only. Commands import torch only once their arguments are sound."""

import logging
import os
import sys
import warnings
from typing import Annotated

import typer

import kvfold
from kvfold.cli import store
from kvfold.cli.batch import batch
from kvfold.cli.bench import bench
from kvfold.cli.calibrate import calibrate
from kvfold.cli.chat import chat, generate
from kvfold.cli.evaluate import evaluate
from kvfold.cli.methods import methods
from kvfold.cli.options import CommandGroup
from kvfold.cli.output import NoteHandler, print_error, print_warning
from kvfold.cli.plan import plan
from kvfold.cli.serve import serve
from kvfold.cli.simulate import simulate
from kvfold.cli.tune import tune

app = typer.Typer(
    cls=CommandGroup,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (generate, chat, plan, tune, evaluate, bench, serve, batch, simulate, calibrate, methods):
    app.command("eval" if _command is evaluate else None)(_command)
app.add_typer(store.app, name="store")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kvfold {kvfold.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Run Hugging Face models with a smaller, faster KV cache."""


def main() -> None:
    warnings.showwarning = print_warning
    log = logging.getLogger("kvfold.weights")
    log.handlers, log.propagate = [NoteHandler()], False
    log.setLevel(logging.INFO)
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")  # a reply may hold what the terminal's encoding lacks
    try:
        app(prog_name="kvfold")
    except kvfold.Error as error:
        print_error(error)
        sys.exit(2)
    except RuntimeError as error:
        if type(error).__name__ != "OutOfMemoryError":  # by name, as torch may not have been imported
            raise
        from kvfold.utils.devices.memory import REMEDY

        print_error(kvfold.CacheFullError(f"The GPU is out of memory. {REMEDY}"))
        sys.exit(2)
