"""Imports the user's own recipe parts, so that the commands know them too."""

import functools
import importlib
import os
import runpy

from kvfold.utils.errors import InputError


def load_plugins() -> None:
    """`KVFOLD_PLUGINS` lists modules or `.py` files, separated by commas."""
    for name in filter(None, map(str.strip, os.environ.get("KVFOLD_PLUGINS", "").split(","))):
        _load(name)


@functools.cache
def _load(name: str) -> object:
    try:
        return runpy.run_path(name) if name.endswith(".py") else importlib.import_module(name)
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"Cannot load '{name}', which KVFOLD_PLUGINS names: {error}") from error
