"""`kvfold.calibrate_weights`."""

import contextlib
import gc
import os
from collections.abc import Callable
from pathlib import Path

from torch import Tensor

from kvfold.engine.sampling_params import check_number
from kvfold.models.loading import ModelLoader
from kvfold.models.probe import context_length
from kvfold.models.weights.formats import FILE_KIND, WeightScheme, parse_weights
from kvfold.models.weights.gptq import feedback_bytes, measure_feedback
from kvfold.models.weights.weights_file import write_weights
from kvfold.tools.calibrate import LEAST_CONTEXT, passages_of
from kvfold.tools.preflight import MemoryNeeds, check_fits
from kvfold.utils.archive import Archive
from kvfold.utils.errors import InputError
from kvfold.utils.paths import PathName, checked_path


def calibrate_weights(
    model: PathName,
    output: PathName,
    text: str | Tensor | list[int] | None = None,
    *,
    weights: str = "q4",
    revision: str | None = None,
    samples: int = 16,
    context: int = 512,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Path:
    """Quantise a model by GPTQ, on up to `samples` passages of `context` tokens. Returns the file, for `weights=`.

    `model` is a name, as in `load_model`. `text` is a text or token ids, and by default Python's language reference.
    """
    if not isinstance(model, str | os.PathLike):
        raise InputError(f"calibrate_weights takes a hub id or a path, not {type(model).__name__}.")
    if not isinstance(scheme := parse_weights(weights), WeightScheme):
        raise InputError(f"The weights to calibrate must be q8 or q4, not {str(weights)!r}.")
    check_number("samples", samples, 1)
    check_number("context", context, LEAST_CONTEXT)
    _check_output(path := checked_path(output, "output"))
    loader = ModelLoader.open(os.fspath(model), weights=weights, revision=revision)
    source, reader = loader.source, loader.reader
    assert reader is not None
    vocabulary, formats = source.config.get_text_config(decoder=True).vocab_size, reader.formats(scheme)
    passages = passages_of(
        text, loader.tokenizer, vocabulary, samples, min(context, context_length(source.config) or context)
    )
    hessians = feedback_bytes(reader.skeleton, formats)
    check_fits(
        loader, MemoryNeeds(loader, passages.shape[1]), "GPTQ's Hessians", hessians, "a machine with more memory"
    )
    steps = len(passages) + 1  # the last is the rounding
    feedback = measure_feedback(loader.load(), formats, passages, lambda done, total: on_progress(done, steps))
    gc.collect()  # the model has reference cycles, and the next one needs its memory
    with source.explaining("weights"):
        calibrated = reader.read(scheme, feedback)
    write_weights(path, calibrated, source, {"scheme": scheme.name, "tokens": passages.numel()})
    on_progress(steps, steps)
    return path


def _check_output(path: Path) -> None:
    """Raise now, and not after minutes of work. A slip must not overwrite the model's own weights."""
    if path.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}. Name a file in a folder that exists and that you may write to.")
    if path.is_file() and path.stat().st_size:
        with contextlib.suppress(OSError, InputError):
            if Archive.of_path(path).kind == FILE_KIND:
                return
        raise InputError(f"{path} is not a file of kvfold's weights, and would be overwritten. Name another file.")
