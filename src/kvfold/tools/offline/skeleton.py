"""Builds a model without its weights, and finds where in the checkpoint each of them lies."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import build_glob_alternation, revert_weight_conversion

from kvfold.models.loading import find_source
from kvfold.models.probe import name_of
from kvfold.tools.offline.checkpoint import DTYPES, Checkpoint, StoredTensor, Weight
from kvfold.utils.errors import UnsupportedModelError


def refusal(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"The model '{name}' cannot be read a layer at a time: {reason}.")


def build_skeleton(checkpoint: Checkpoint, dtype: torch.dtype) -> PreTrainedModel:
    """Build the model with its parameters on the meta device, and real buffers."""
    config = (source := find_source(name := checkpoint.name, checkpoint.revision)).config
    if not source.can_stream:
        raise refusal(name, "that needs safetensors files")
    if getattr(config, "quantization_config", None):
        raise refusal(name, "its weights are quantised")

    def to_meta(module: torch.nn.Module, _: str, parameter: torch.nn.Parameter) -> torch.nn.Parameter:
        return (
            parameter
            if parameter is None or parameter.is_meta
            else torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        )

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
    model.generation_config = source.generation_config()
    model.eval().requires_grad_(False)
    if kept_wide := model._get_dtype_plan(dtype):  # what from_pretrained keeps in float32 in a 16-bit model
        pattern = build_glob_alternation(list(kept_wide))[0]
        for name, tensor in model.state_dict(keep_vars=True).items():
            if pattern.search(name):
                tensor.data = tensor.data.float()
    return model


def decoder_layers(model: PreTrainedModel) -> list[torch.nn.Module]:
    count = model.config.get_text_config(decoder=True).num_hidden_layers
    lists = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == count]
    if not lists:
        raise refusal(name_of(model), "it has no list of layers")
    return list(max(lists, key=lambda layers: sum(weight.numel() for weight in layers.parameters())))


class _KeepingViews(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func in (Tensor.contiguous, Tensor.clone) else func(*args, **(kwargs or {}))


def locate(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[str, Weight]:
    """Map state dict names to stored weights, but for buffers that are not stored. Tied names may be stored apart.

    transformers renames some tensors, and joins others such as experts. Undoing that on meta tensors gives views, whose
    offsets say which stored tensor goes where.
    """
    tensors = model.state_dict(keep_vars=True)
    stand_ins = {name: torch.empty(tensor.shape, dtype=torch.uint8, device="meta") for name, tensor in tensors.items()}
    owners = {tensor.untyped_storage()._cdata: name for name, tensor in stand_ins.items()}
    with _KeepingViews():
        reverted = revert_weight_conversion(model, dict(stand_ins))
    prefix = f"{model.base_model_prefix}."

    def stored_as(name: str) -> StoredTensor | None:
        return next(filter(None, map(checkpoint.tensors.get, (name, name.removeprefix(prefix), prefix + name))), None)

    pieces: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name, view in reverted.items():
        stored, owner = stored_as(name), owners.get(view.untyped_storage()._cdata)
        if stored and owner and stored.shape == view.shape and view.is_contiguous():
            pieces[owner][int(view.storage_offset())] = stored
    located: dict[str, Weight] = {}
    for name, tensor in tensors.items():
        whole = stored_as(name)
        parts = (
            (whole,)
            if whole and whole.shape == tensor.shape
            else tuple(part for _, part in sorted(pieces[name].items()))
        )
        dtypes = {part.dtype for part in parts}
        if len(dtypes) == 1 and dtypes <= DTYPES.keys():
            weight = Weight(parts, tuple(tensor.shape))
            if weight.nbytes == tensor.numel() * weight.dtype.itemsize:
                located[name] = weight
        if whole and name not in located:
            raise refusal(checkpoint.name, f"its checkpoint holds {name} in another shape or type")
    by_tensor = {id(tensors[name]): weight for name, weight in reversed(located.items())}
    for name, tensor in tensors.items():
        if id(tensor) in by_tensor:
            located.setdefault(name, by_tensor[id(tensor)])
        elif tensor.is_meta:
            raise refusal(checkpoint.name, f"its checkpoint lacks {name}, or holds it in another form")
    return located


def bind(model: PreTrainedModel, checkpoint: Checkpoint) -> dict[int, Weight]:
    """Map the `id` of each parameter and stored buffer to its stored weight.

    As in `from_pretrained`, weights that the config ties are untied if the checkpoint holds different values for them.
    """
    tensors, bound = model.state_dict(keep_vars=True), dict[int, Weight]()
    located = locate(model, checkpoint)
    for name, tensor in tensors.items():
        if (weight := located.get(name)) is None or (first := bound.setdefault(id(tensor), weight)) == weight:
            continue
        if tensor.is_meta and not _are_equal(checkpoint, first, weight, tensor.dtype):
            path, _, attribute = name.rpartition(".")
            untied = torch.nn.Parameter(torch.empty_like(tensor), requires_grad=False)
            setattr(model.get_submodule(path), attribute, untied)
            bound[id(untied)] = weight
    return bound


def _are_equal(checkpoint: Checkpoint, left: Weight, right: Weight, dtype: torch.dtype) -> bool:
    pairs = zip(checkpoint.chunks(left), checkpoint.chunks(right), strict=False)
    return all(torch.equal(first.to(dtype), second.to(dtype)) for first, second in pairs)
