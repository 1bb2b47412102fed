"""What a model's modules hold when they have just been built from its configuration."""

import copy
import functools
import math
import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kvfold.models.identity.user_code import SCALARS, code_digest, is_library

MOST_BUFFER_ELEMENTS = 1 << 14
"""Larger buffers are masks and tables of positions, which take too long to compare in every pass."""

# They follow the weights' shapes, or change no key in inference.
_IDLE = {"training", "gradient_checkpointing", "name_or_path", "loss_type", "padding_idx", "vocab_size", "inplace"}
_IDLE |= {"in_features", "out_features", "num_embeddings"}
_IDLE_ENDINGS = "dropout", "_pdrop", "_token_id", "_implementation", "_cached"
_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType, types.MethodType, functools.partial


@dataclass(frozen=True)
class PristineModule:
    kind: str
    attributes: dict[str, object]
    """The `summary` of each attribute."""
    buffers: dict[str, Tensor]
    """The small buffers that are in no state dict, such as rotary frequencies."""
    shares_config: bool
    """Whether its `config` is the model's, or a part of that."""
    children: dict[str, "PristineModule"]


def pristine_modules(model: PreTrainedModel, code: str) -> PristineModule | None:
    """Describe the model as freshly built, or return None if no library's class builds it.

    `code` is a digest of the patches to the model's classes.
    """
    kind: Any = next(base for base in type(model).__mro__ if is_library(base))
    settings = repr([settings_of(config) for config in configs_in(model.config)])
    return _build(_Key(kind, settings, code, model.config)) if kind.forward is not torch.nn.Module.forward else None


def configs_in(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    inner = (value for value in vars(config).values() if isinstance(value, PreTrainedConfig))
    return [config, *(part for value in inner for part in configs_in(value))]


def settings_of(config: PreTrainedConfig) -> dict[str, Any]:
    settings = vars(config).items()
    return {name: value for name, value in settings if name[0] != "_" and not isinstance(value, PreTrainedConfig)}


def kind_of(kind: type) -> str:
    """Return a class's name. A user's class goes without its module, which may be `__main__` in only one process."""
    return f"{kind.__module__}.{kind.__qualname__}" if is_library(kind) else kind.__qualname__


def summary(value: object) -> object:
    """Return a comparable form of a number, a text, a function or a list of those, or else `NotImplemented`."""
    if isinstance(value, SCALARS):
        return "nan" if value != value else value
    if isinstance(value, list | tuple):
        parts = [summary(part) for part in value]
        return NotImplemented if any(part is NotImplemented for part in parts) else parts
    return code_digest(value) if isinstance(value, _FUNCTIONS) else NotImplemented


def attributes_of(module: torch.nn.Module) -> dict[str, object]:
    if isinstance(module, torch.nn.Dropout):
        return {}
    names = (name for name in vars(module) if not (name[0] == "_" or name in _IDLE or name.endswith(_IDLE_ENDINGS)))
    return {name: value for name in names if (value := summary(vars(module)[name])) is not NotImplemented}


def unsaved_buffers(module: torch.nn.Module) -> dict[str, Tensor]:
    buffers = ((name, module._buffers.get(name)) for name in sorted(module._non_persistent_buffers_set))
    return {name: buffer for name, buffer in buffers if buffer is not None}


@dataclass(frozen=True)
class _Key:
    kind: Any
    settings: str
    code: str
    config: PreTrainedConfig = field(compare=False)


@functools.lru_cache(maxsize=32)
def _build(key: _Key) -> PristineModule | None:
    try:
        config = copy.deepcopy(key.config)
        config._attn_implementation = "eager"  # which needs no kernel
        with torch.random.fork_rng(devices=[]):  # the caller may have seeded it for sampling
            with torch.device("meta"):
                skeleton = key.kind(config)
            _fill_buffers(skeleton)
    except Exception:  # a checkpoint's own class can raise anything, and is then described in full
        return None
    return _record(skeleton, {id(part) for part in configs_in(skeleton.config)})


def _fill_buffers(skeleton: PreTrainedModel) -> None:
    """Initialise the small buffers as `from_pretrained` does. One that the model does not initialise stays NaN."""
    for module in skeleton.modules():
        buffers = unsaved_buffers(module)
        for name, buffer in buffers.items():
            if buffer.is_meta and buffer.is_floating_point() and buffer.numel() <= MOST_BUFFER_ELEMENTS:
                module._buffers[name] = torch.full_like(buffer, math.nan, device="cpu")
        vars(module)["_is_hf_initialized"] = not (buffers or isinstance(module, PreTrainedModel))
    skeleton.initialize_weights()


def _record(module: torch.nn.Module, shared_configs: set[int]) -> PristineModule:
    buffers = {name: buffer for name, buffer in unsaved_buffers(module).items() if buffer.is_cpu}
    is_rescaled = any(kind in str(vars(module).get("rope_type")) for kind in ("dynamic", "longrope"))
    return PristineModule(
        kind_of(type(module)),
        attributes_of(module),
        {
            name: buffer
            for name, buffer in buffers.items()
            if buffer.is_floating_point() and not buffer.isnan().any()
            # Such an embedding changes its frequencies with the length, and keeps the first ones beside them.
            if not (is_rescaled and name.endswith("inv_freq") and "original" not in name)
        },
        id(vars(module).get("config")) in shared_configs,
        {name: _record(child, shared_configs) for name, child in module._modules.items() if child is not None},
    )
