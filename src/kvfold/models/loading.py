"""Loads a model and its tokenizer for the commands."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils.peft_utils import find_adapter_config_file

from kvfold.models.generation import adopt_eos_tokens
from kvfold.models.identity.fingerprint import seal
from kvfold.models.narrow import narrow_weights, narrowable_weights
from kvfold.models.tokenization.templates import adopt_chat_template
from kvfold.models.weight_files import LazyTensor, open_tensors
from kvfold.utils.devices.choice import choose_device
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import Error, InputError, UnsupportedModelError, summarize
from kvfold.utils.sizes import format_size


def chosen_dtype(name: str, device: torch.device) -> torch.dtype:
    """On a CPU, `auto` is what `load_model` does: it rounds nothing, and decodes faster than 16-bit arithmetic."""
    if name != "auto":
        return getattr(torch, name)  # type: ignore[no-any-return]
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    return torch.float32


def load_model(name: str | os.PathLike[str]) -> PreTrainedModel:
    """Load an ordinary transformers model for inference, from a hub id or a folder.

    It is a float32 model that holds the checkpoint's 16-bit matrices as they are until they are written to, which
    loses nothing and decodes faster. It runs no code from the model's repository, and reads no pickled weights.
    """
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"load_model takes a hub id or a folder, not {type(name).__name__}.")
    model = load_weights(name := checked_name(os.fspath(name)), "float32", torch.device("cpu"))
    try:
        tokenizer = fetch(AutoTokenizer, name, "tokenizer")
    except InputError:  # a folder of weights alone is a model too
        tokenizer = None
    adopt_eos_tokens(model, tokenizer)
    return model


def load(name: str, dtype: str = "auto", device: str = "cpu") -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Load a model and its tokenizer for a command, with transformers' own messages turned off."""
    chosen, tokenizer = choose_device(device), load_tokenizer(name)
    model = load_weights(checked_name(name), dtype, chosen)
    adopt_eos_tokens(model, tokenizer)
    seal(model)
    return model, tokenizer


def load_tokenizer(name: str) -> PreTrainedTokenizerBase:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    tokenizer: PreTrainedTokenizerBase = fetch(AutoTokenizer, name := checked_name(name), "tokenizer")
    if not tokenizer("text", add_special_tokens=False).input_ids:
        raise InputError(f"The model '{name}' has no tokenizer files. Save its tokenizer beside its weights.")
    adopt_chat_template(tokenizer)
    return tokenizer


def checked_name(name: str) -> str:
    folder = Path(name).expanduser()
    if folder.exists():
        name = str(folder)
        if not (folder / "config.json").is_file():
            raise InputError(f"{name} is not a model folder: it has no config.json in it.")
    elif not name.strip() or name.startswith(("/", ".", "~")) or name.count("/") > 1:
        raise InputError(f"There is no model folder '{name}'.")
    config = fetch(AutoConfig, name, "configuration")
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedModelError(f"{name} is a {config.model_type} model. kvfold runs decoder-only language models.")
    return name


def load_weights(name: str, dtype: str, device: torch.device) -> PreTrainedModel:
    chosen = chosen_dtype(dtype, device)
    config = fetch(AutoConfig, name, "configuration")
    with _explained(name, "weights"):
        if device.type == "cpu" and _is_plain_checkpoint(name, config):
            model, report = _read_tensor_by_tensor(name, config, chosen)
        else:
            loader: Any = AutoModelForCausalLM
            model, report = loader.from_pretrained(
                name, dtype=chosen, use_safetensors=True, output_loading_info=True, trust_remote_code=False
            )
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The checkpoint of '{name}' lacks {len(missing)} of the model's weights, such as {missing[0]}."
        )
    model.eval().requires_grad_(False)
    if device.type != "cpu":
        try:
            model.to(device)
        except torch.OutOfMemoryError:
            raise InputError(
                f"The weights of '{name}' do not fit in the free memory of {device}. Use a 16-bit --dtype, or "
                "another --device."
            ) from None
    elif chosen == torch.float32:
        narrow_weights(model)
    loaded: PreTrainedModel = model
    return loaded


def _is_plain_checkpoint(name: str, config: PreTrainedConfig) -> bool:
    """Whether it is neither quantised nor an adapter. Otherwise transformers has to open the files itself."""
    settings = "quantization_config", "transformers_weights", "extra_files"
    is_special = any(getattr(part, key, None) for part in (config, config.get_text_config()) for key in settings)
    return not is_special and not find_adapter_config_file(name)


def _read_tensor_by_tensor(name: str, config: PreTrainedConfig, dtype: torch.dtype) -> tuple[Any, dict[str, Any]]:
    """Return the model and its loading report. Under float32, 16-bit matrices stay so for `narrow_weights`."""
    with torch.device("meta"):
        skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)
    if type(skeleton.config) is not type(config):  # only the text decoder of a larger model is loaded
        config = config.get_text_config()
    narrowable = narrowable_weights(skeleton) if dtype == torch.float32 else set()
    with open_tensors(name) as tensors:
        _check_room(name, skeleton, narrowable, [*tensors.values()])
        lazy = {
            key: dataclasses.replace(tensor, stays_narrow=bool(narrowable) and tensor.is_half_matrix)
            for key, tensor in tensors.items()
        }
        model, report = type(skeleton).from_pretrained(
            None, config=config, state_dict=lazy, dtype=dtype, output_loading_info=True, trust_remote_code=False
        )
    # With a state dict, transformers does not know where the model came from.
    model.config.name_or_path = name
    for part in model.modules():
        if isinstance(part, PreTrainedModel) and part.config is model.config:
            part.name_or_path = name
    if model.can_generate():
        try:
            model.generation_config = GenerationConfig.from_pretrained(name)
        except OSError:
            model.generation_config = GenerationConfig.from_pretrained(name, "config.json", _from_model_config=True)
    return model, report


def _check_room(name: str, skeleton: PreTrainedModel, narrowable: set[int], tensors: list[LazyTensor]) -> None:
    matrices = [tensor for tensor in tensors if len(tensor.shape) == 2]
    halves = sum(tensor.shape.numel() for tensor in matrices if tensor.is_half_matrix)
    saved_share = halves / max(sum(tensor.shape.numel() for tensor in matrices), 1) / 2
    needed = sum(weight.nbytes * (1 - saved_share * (id(weight) in narrowable)) for weight in skeleton.parameters())
    if needed > (free := free_memory("cpu")):
        halved = "use --dtype bfloat16, " * (2 * skeleton.num_parameters() <= free)
        raise InputError(
            f"The weights of '{name}' take {format_size(needed)}, and only {format_size(free)} of memory is free. "
            f"Free some, {halved}choose a smaller model, or use kvfold batch, which reads a layer at a time."
        )


def fetch(loader: Any, name: str, what: str, **options: Any) -> Any:
    with _explained(name, what):
        return loader.from_pretrained(name, trust_remote_code=False, **options)


@contextlib.contextmanager
def _explained(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except Exception as error:  # the hub client, the parsers and safetensors share no narrower base
        cause = summarize(error)
        hint = "" if Path(name).exists() else " Check the name, the network, and your access to the model."
        raise InputError(f"Cannot load the {what} of the model '{name}': {cause}.{hint}") from error
