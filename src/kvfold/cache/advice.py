"""Names the least lossy recipe that fits, for the errors that say that a cache does not."""

import contextlib
import json
import os
from typing import Any

from kvfold.cache.sizing import ITEM_BYTES, SizeModel
from kvfold.methods.recipe import Recipe
from kvfold.models.anatomy import layers_of
from kvfold.models.configs import Config, decoder_config, read_config
from kvfold.utils.errors import Error, InputError, RecipeError
from kvfold.utils.sizes import format_size

IN_MEMORY = "f16", "q8", "q4"
"""From the least loss to the most."""
ON_DISK = "recall(bits=2)", "recall", "offload(resident=0)+f16"
"""For when nothing fits in memory. The last reads the whole cache from disk in every step."""


def recipe_that_fits(
    model: Any,
    tokens: int,
    max_bytes: int,
    *,
    rows: int = 1,
    failed: "Recipe | str | None" = None,
    in_engine: bool = False,
    disk: bool = True,
) -> tuple[str, int] | None:
    """Return the least lossy recipe that holds `rows` sequences of `tokens` in `max_bytes`, and its size.

    Args:
        model: A loaded model or its `ModelSpec`, a transformers configuration, a folder or a hub id.
        failed: The recipe that did not fit, which is never named.
        in_engine: Whether the bytes are an engine's pool, which admits a request by a looser bound.
        disk: Whether a recipe may move tokens to a disk.
    """
    size_model, skipped = size_model_of(model), failed and Recipe.parse(failed)
    for name in (*IN_MEMORY, *(ON_DISK if disk else ())):
        with contextlib.suppress(RecipeError):  # it does not suit this model
            size_model.check(recipe := Recipe.parse(name))
            # A batch may be padded, which takes a byte for each token.
            needed = rows * (size_model.most_bytes(recipe, tokens, in_engine=in_engine) + tokens * (rows > 1))
            if needed <= max_bytes and recipe != skipped:
                return name, needed
    return None


def advice(
    model: Any,
    tokens: int,
    max_bytes: int,
    *,
    rows: int = 1,
    failed: "Recipe | str | None" = None,
    in_engine: bool = False,
    disk: bool = True,
) -> str:
    """Return a sentence that names `recipe_that_fits`, or says that there is none. It never raises kvfold's errors."""
    try:
        fitting = recipe_that_fits(model, tokens, max_bytes, rows=rows, failed=failed, in_engine=in_engine, disk=disk)
    except Error:  # a model that cannot be sized must not hide the error that is being reported
        return "A smaller recipe may fit."
    if fitting is None:
        return "No other recipe that keeps every token would fit."
    name, needed = fitting
    return f"The recipe {name} would fit, in {format_size(needed)}{', with the rest on disk' * (name in ON_DISK)}."


def size_model_of(model: Any) -> SizeModel:
    """Return the size model of a loaded model from what it really caches, and otherwise from a configuration."""
    if hasattr(model, "state_dict"):
        from kvfold.models.probe import describe  # which imports torch, as the model already has

        model = describe(model)
    if not hasattr(model, "first_attention"):
        config = config_of(model)
        dtype = stored_dtype(config)
        return SizeModel.of_layers(layers_of(config, dtype), dtype)
    return SizeModel.of_spec(model)


def config_of(model: Any, revision: str | None = None) -> Config:
    """Return the decoder's configuration of a model, a transformers configuration, a folder or a hub id."""
    if isinstance(model, str | os.PathLike):
        return read_config(os.fspath(model), revision)
    if not hasattr(config := getattr(model, "config", model), "to_json_string"):
        raise InputError(f"plan takes a model, its configuration, a hub id or a path, not {type(model).__name__}.")
    settings = json.loads(config.to_json_string(use_diff=False))
    settings["dtype"] = str(getattr(model, "dtype", None))
    return decoder_config(config.name_or_path or type(config).__name__, settings)


def stored_dtype(config: Config) -> str:
    """Return the configuration's dtype, or float32 if it names none that the size model knows."""
    name = str(config.get("dtype")).removeprefix("torch.")
    return name if name in ITEM_BYTES else "float32"
