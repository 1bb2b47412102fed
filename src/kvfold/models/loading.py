"""`kvfold.load_model`, and the loading of a model with its tokenizer for the commands."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from kvfold.models.generation import adopt_eos_tokens
from kvfold.models.identity.fingerprint import seal
from kvfold.models.narrow import narrow_weights
from kvfold.models.tokenization.templates import adopt_chat_template
from kvfold.models.weights.formats import WeightScheme, WeightsOption, parse_weights
from kvfold.models.weights.reader import ModelReader, check_complete
from kvfold.models.weights.source import ModelSource
from kvfold.models.weights.weights_file import load_cached, read_weights
from kvfold.utils.archive import Archive
from kvfold.utils.devices.choice import choose_device
from kvfold.utils.errors import InputError, UnsupportedModelError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: str | os.PathLike[str],
    *,
    weights: WeightsOption = None,
    revision: str | None = None,
    dtype: torch.dtype | str | None = None,
    device: torch.device | str = "cpu",
) -> PreTrainedModel:
    """Load a transformers model for inference. It runs no code from the repository, and reads no pickled weights.

    Args:
        name: A hub id or a folder.
        weights: "q8" or "q4" quantises them, as does the path of a file from `kvfold calibrate`. By default, nothing
            is rounded.
        revision: A branch, a tag or a commit on the hub.
        dtype: What it computes in, or "auto" for the checkpoint's dtype, which is the default on a GPU. On a CPU the
            default is float32, with the checkpoint's 16-bit matrices held as they are until they are written to.
        device: "cpu", "cuda", "cuda:N" or "auto".
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"load_model takes a hub id or a folder, not {type(name).__name__}.")
    wanted, chosen_device = parse_weights(weights), choose_device(str(device), runs_kernels=False)
    source, dtype_name = open_source(os.fspath(name), revision), str(dtype).removeprefix("torch.")
    if dtype_name in _DTYPES:
        chosen = _DTYPES[dtype_name]
    elif dtype not in (None, "auto"):
        raise InputError(f"The dtype must be float32, bfloat16, float16 or auto, not {dtype!r}.")
    elif wanted or (dtype is None and chosen_device.type == "cpu"):
        chosen = torch.float32
    else:
        chosen = _DTYPES.get(str(source.config.dtype).removeprefix("torch."), torch.float32)
    model = load_weights(source, chosen, chosen_device, wanted)
    try:
        tokenizer = source.tokenizer()
    except InputError:  # a folder of weights alone is a model too
        tokenizer = None
    adopt_eos_tokens(model, tokenizer)
    return model


def load(
    name: str, dtype: str = "auto", device: str = "cpu", *, weights: WeightsOption = None, revision: str | None = None
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model and its tokenizer for a command, with transformers' own messages turned off."""
    wanted, chosen_device = parse_weights(weights), choose_device(device)
    tokenizer = load_tokenizer(source := open_source(name, revision))
    model = load_weights(source, chosen_dtype(dtype, chosen_device), chosen_device, wanted)
    adopt_eos_tokens(model, tokenizer)
    seal(model)
    return model, tokenizer


def chosen_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `--dtype`. On a CPU, `auto` is float32: it rounds nothing, and decodes faster than 16-bit arithmetic."""
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.float32


def open_source(name: str, revision: str | None = None) -> ModelSource:
    """Find a model and read its configuration. Raises unless it is a decoder-only language model."""
    folder = Path(name).expanduser()
    if folder.exists():
        name = str(folder)
        if not (folder / "config.json").is_file():
            raise InputError(f"{name} is not a model folder: it has no config.json in it.")
        if revision is not None:
            raise InputError(f"A revision is for a model on the hub, and {name} is a folder.")
    elif not name.strip() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no model folder '{name}'.")
    config = (source := ModelSource(name, revision)).config
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(f"{name} is a {config.model_type} model. kvfold runs decoder-only language models.")
    return source


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer = source.tokenizer()
    if not tokenizer("text", add_special_tokens=False).input_ids:
        raise InputError(f"The model '{source.name}' has no tokenizer files. Save its tokenizer beside its weights.")
    adopt_chat_template(tokenizer)
    return tokenizer


def load_weights(
    source: ModelSource, dtype: torch.dtype, device: torch.device, weights: WeightScheme | Path | None = None
) -> PreTrainedModel:
    if weights:
        check_quantizable(source, dtype, device)
    with source.explaining("weights"):
        if weights or source.is_plain():
            model = _read(ModelReader(source, dtype, is_for_cpu=device.type == "cpu"), weights)
        else:
            options: dict[str, Any] = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
            model, report = source.fetch(AutoModelForCausalLM, "weights", **options)
            check_complete(source, report)
    model.eval().requires_grad_(False)
    if device.type != "cpu":
        try:
            model.to(device)  # type: ignore[arg-type]
        except torch.OutOfMemoryError:
            raise InputError(
                f"The weights of '{source.name}' do not fit in the free memory of {device}. Use a 16-bit --dtype, or "
                "another --device."
            ) from None
    elif dtype == torch.float32:
        narrow_weights(model)
    return model


def check_quantizable(source: ModelSource, dtype: torch.dtype, device: torch.device) -> None:
    if device.type != "cpu" or dtype != torch.float32:
        raise InputError("Quantised weights run on a CPU, in float32. Leave out the weights, or the dtype and device.")
    if source.is_quantized or not source.is_plain():
        raise InputError(
            f"'{source.name}' is already quantised, or is an adapter. Load it as it is, or name the original model."
        )


def _read(reader: ModelReader, weights: WeightScheme | Path | None) -> PreTrainedModel:
    if isinstance(weights, Path):  # a user's file may be overwritten at any time, so it is not mapped
        return read_weights(Archive.of_path(weights), reader)
    reader.check_room(weights)
    return load_cached(reader, weights) if weights else reader.read()
