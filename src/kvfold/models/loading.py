"""`kvfold.load_model`, and the loading of a model with its tokenizer for the commands."""

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase
from transformers.quantizers.auto import AutoHfQuantizer

from kvfold.models.generation import adopt_eos_tokens
from kvfold.models.identity.fingerprint import seal
from kvfold.models.tokenization.templates import adopt_chat_template
from kvfold.models.weights.formats import SCHEMES, WeightScheme, WeightsOption, parse_weights, scheme_of
from kvfold.models.weights.gguf_files import check_not_only_gguf, find_gguf
from kvfold.models.weights.narrow import narrow_weights
from kvfold.models.weights.reader import ModelReader, check_complete
from kvfold.models.weights.source import ModelSource
from kvfold.models.weights.weights_file import load_cached, read_weights
from kvfold.utils.archive import Archive
from kvfold.utils.devices.choice import choose_device
from kvfold.utils.errors import InputError, UnsupportedModelError, summarize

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
        name: A hub id, a folder, or a GGUF file: its path, `repo:file.gguf` or `repo:Q4_K_M`.
        weights: "q8" or "q4" quantises them, as does the path of a file from `kvfold calibrate`. By default, nothing
            is rounded.
        revision: A branch, a tag or a commit on the hub.
        dtype: What it computes in, or "auto" for the checkpoint's dtype, which is the default on a GPU. On a CPU the
            default is float32, with the checkpoint's 16-bit matrices held as they are until they are written to.
        device: "cpu", "cuda", "cuda:N" or "auto".
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"load_model takes a hub id or a path, not {type(name).__name__}.")
    wanted, chosen_device = parse_weights(weights), choose_device(str(device), runs_kernels=False)
    source, dtype_name = open_source(os.fspath(name), revision), str(dtype).removeprefix("torch.")
    if dtype_name in _DTYPES:
        chosen = _DTYPES[dtype_name]
    elif dtype not in (None, "auto"):
        raise InputError(f"The dtype must be float32, bfloat16, float16 or auto, not {dtype!r}.")
    elif wanted or (chosen_device.type == "cpu" and (dtype is None or source.packed_bytes)):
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
    loader = ModelLoader.open(name, dtype, device, weights=weights, revision=revision)
    return loader.load(), loader.tokenizer


@dataclass(frozen=True)
class ModelLoader:
    """`load` in two steps, so that a command can refuse its input before any weights are read."""

    source: ModelSource
    tokenizer: PreTrainedTokenizerBase
    dtype: torch.dtype
    device: torch.device
    weights: WeightScheme | Path | None
    reader: ModelReader | None
    """None for an adapter or another library's quantisation, which transformers loads."""

    @classmethod
    def open(
        cls,
        name: str,
        dtype: str = "auto",
        device: str = "cpu",
        *,
        weights: WeightsOption = None,
        revision: str | None = None,
    ) -> Self:
        """Read the configuration and the tokenizer."""
        wanted, chosen_device = parse_weights(weights), choose_device(device)
        silence_transformers()
        source, chosen = open_source(name, revision), chosen_dtype(dtype, chosen_device)
        tokenizer = load_tokenizer(source)
        if wanted:
            check_quantizable(source, chosen, chosen_device)
        with source.explaining("weights"):
            reader = ModelReader(source, chosen, is_for_cpu=chosen_device.type == "cpu") if source.is_plain() else None
        return cls(source, tokenizer, chosen, chosen_device, wanted, reader)

    def with_weights(self, weights: WeightScheme | Path | None) -> Self:
        return replace(self, weights=weights)

    def alternatives(self) -> list[Self]:
        """Return a loader for the lossless weights and for each scheme that suits the model, the largest first."""
        schemes = SCHEMES.values() if self.reader and self.reader.can_quantize else ()
        return [self.with_weights(weights) for weights in (None, *schemes)]

    @property
    def weights_bytes(self) -> int:
        """The least memory that the weights take, or 0 if that is not known."""
        return self.reader.least_bytes(scheme_of(self.weights)) if self.reader else 0

    def load(self) -> PreTrainedModel:
        model = load_weights(self.source, self.dtype, self.device, self.weights, self.reader)
        adopt_eos_tokens(model, self.tokenizer)
        seal(model)
        return model


def chosen_dtype(name: str, device: torch.device) -> torch.dtype:
    """Resolve `--dtype`. On a CPU, `auto` is float32: it rounds nothing, and decodes faster than 16-bit arithmetic."""
    if name != "auto":
        return _DTYPES[name]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.float32


def open_source(name: str, revision: str | None = None) -> ModelSource:
    """Find a model and read its configuration. Raises unless it is a decoder-only language model."""
    config = (source := find_source(name, revision)).config
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(f"{name} is a {config.model_type} model. kvfold runs decoder-only language models.")
    return source


def find_source(name: str, revision: str | None = None) -> ModelSource:
    """Return the source that a name means, without reading it."""
    if files := find_gguf(name, revision):
        from kvfold.models.weights.gguf_source import GgufSource  # the gguf package is slow to import

        return GgufSource(files)
    if os.path.exists(folder := Path(os.path.expanduser(name))):  # Path's own methods raise for some names
        name = str(folder)
        if not folder.is_dir():
            raise InputError(
                f"{name} is neither a GGUF file nor a folder. Name the model's folder. A file from kvfold calibrate "
                "goes in --weights or --calibration."
            )
        if not (folder / "config.json").is_file():
            raise InputError(f"{name} is not a model folder: it has no config.json in it.")
        if revision is not None:
            raise InputError(f"A revision is for a model on the hub, and {name} is a folder.")
    elif not name.strip() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no model folder '{name}'.")
    else:
        check_not_only_gguf(name, revision)
    return ModelSource(name, revision)


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_tokenizer(
    name: str | os.PathLike[str] | ModelSource, *, revision: str | None = None
) -> PreTrainedTokenizerBase:
    """Load the tokenizer and the chat template of whatever `load_model` takes, GGUF files included."""
    if not isinstance(name, str | os.PathLike | ModelSource):
        raise InputError(f"load_tokenizer takes a hub id or a path, not {type(name).__name__}.")
    source = name if isinstance(name, ModelSource) else find_source(os.fspath(name), revision)
    tokenizer = source.tokenizer()
    if not tokenizer("text", add_special_tokens=False).input_ids:
        raise InputError(f"The model '{source.name}' has no tokenizer files. Save its tokenizer beside its weights.")
    adopt_chat_template(tokenizer)
    return tokenizer


def load_weights(
    source: ModelSource,
    dtype: torch.dtype,
    device: torch.device,
    weights: WeightScheme | Path | None = None,
    reader: ModelReader | None = None,
) -> PreTrainedModel:
    if weights:
        check_quantizable(source, dtype, device)
    with source.explaining("weights"):
        if weights or source.is_plain():
            model = _read(reader or ModelReader(source, dtype, is_for_cpu=device.type == "cpu"), weights)
        else:
            check_quantizer(source)
            options: dict[str, Any] = {"dtype": dtype, "use_safetensors": True, "output_loading_info": True}
            model, report = source.fetch(AutoModelForCausalLM, "weights", **options)
            check_complete(source, report)
    model.eval().requires_grad_(False)
    if device.type != "cpu":
        try:
            model.to(device)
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


def check_quantizer(source: ModelSource) -> None:
    """Raise UnsupportedModelError for a checkpoint that another library quantised, unless that library can run here."""
    parts = source.config, source.config.get_text_config()
    if not (settings := next(filter(None, (getattr(part, "quantization_config", None) for part in parts)), None)):
        return
    method = settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else "an unnamed method")
    try:
        # transformers would load a method that it does not know as if nothing were quantised.
        if not AutoHfQuantizer.supports_quant_method(settings):
            raise ValueError("transformers does not know that method")
        quantizer = AutoHfQuantizer.from_config(copy.deepcopy(settings), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:  # the quantisers and their libraries share no narrower base
        raise UnsupportedModelError(
            f"'{source.name}' is quantised with {method!s:.40}, which cannot run here: {summarize(error)}. Name a GGUF "
            "file of the model, or the original model with --weights q4."
        ) from error


def _read(reader: ModelReader, weights: WeightScheme | Path | None) -> PreTrainedModel:
    if isinstance(weights, Path):  # a user's file may be overwritten at any time, so it is not mapped
        return read_weights(Archive.of_path(weights), reader)
    reader.check_room(weights)
    return load_cached(reader, weights) if weights else reader.read()
