"""Tells models apart by all that shapes their keys and values. `fingerprint` is part of the stored formats."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor

from kvfold.models.identity.digests import digest_in_place, digest_json, digest_tensor
from kvfold.models.identity.patches import describe_patches, edits_of
from kvfold.models.probe import describe, find_models
from kvfold.models.weights.narrow import narrowed_weights, stored
from kvfold.utils.errors import UnsupportedModelError
from kvfold.utils.notes import remembered

_NOTED_ON_DISK_BYTES = 1 << 30  # a smaller model's fingerprint takes a fraction of a second
_THREADED_BYTES = 16 << 20
_ADAPTER_SETTINGS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
_IDLE_PREFIXES = ("_", "output_", "summary_", "transformers")
_IDLE_SUFFIXES = ("_token_id", "dropout", "_pdrop", "dtype", "initializer_range")
_IDLE = {"architectures", "id2label", "label2id", "problem_type", "return_dict", "task_specific_params", "use_cache"}


@dataclass(frozen=True)
class ModelIdentity:
    """A model at one moment. Equal identities give equal keys and values."""

    content: str
    """Covers every byte of the weights, the configuration, the active adapters, and edited attributes and code."""
    patches: str
    """Covers users' hooks and patched code, with the values that they refer to. It is empty for a stock model."""
    patch_code: str = field(compare=False)
    """As `patches`, without those values."""
    state: object = field(compare=False)
    """What `state_of` returned at that moment."""
    tensor_digests: Mapping[str, str | None] = field(compare=False, repr=False)


_sealed: weakref.WeakKeyDictionary[torch.nn.Module, ModelIdentity | None] = weakref.WeakKeyDictionary()
_weight_fingerprints: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, str]] = weakref.WeakKeyDictionary()


def seal(model: torch.nn.Module) -> None:
    """Promises that no user's code holds the model, so `identify` need not read its weights more than once."""
    _sealed.setdefault(model, None)


def state_of(model: torch.nn.Module) -> object:
    """Return a cheap token of the model's state, to compare within one process.

    It misses edits of a few elements through `.data`, and the values that hooks refer to.
    """
    return _weights_state(model), describe_patches(find_models(model)[0], with_values=False)[0]


def identify(model: torch.nn.Module) -> ModelIdentity:
    """Return the model's identity. It reads all weights, since nothing less would notice a write through `.data`."""
    patch_code, patches = describe_patches(find_models(model)[0])
    state = _weights_state(model), patch_code
    if (known := _sealed.get(model)) and (known.state, known.patches) == (state, patches):
        return known
    tensors = {name: stored(tensor) for name, tensor in _tensors_of(model).items()}
    digests = _digest_each(tensors, digest_in_place)
    described = {
        name: [tensor.dtype, tensor.shape, digests[name] or _version(tensor)] for name, tensor in tensors.items()
    }
    edits = filter(None, [patches and edits_of(model)])
    identity = ModelIdentity(digest_json([described, _settings_of(model), *edits]), patches, patch_code, state, digests)
    if model in _sealed:
        _sealed[model] = identity
    return identity


def fingerprint(model: torch.nn.Module, identity: ModelIdentity | None = None) -> dict[str, str]:
    """Return digests of the model that are the same in every process and on every device.

    `identity` is the model's current one, if the caller has it.
    """
    whole, identity = find_models(model)[0], identity or identify(model)
    dtypes = {shape.head.dtype for shape in describe(model).layers.values()}
    # Casting a loaded model also rounds its rotary frequencies, which loading it in that dtype does not.
    rounded = any(name.endswith("inv_freq") and buffer.itemsize < 4 for name, buffer in whole.named_buffers())
    if _weight_fingerprints.get(model, ("", ""))[0] != identity.content:
        _weight_fingerprints[model] = identity.content, _fingerprint_weights(model, identity)
    return {
        "weights": _weight_fingerprints[model][1],
        "configuration": configuration_of(whole),
        "dtype": "+".join(sorted(dtypes)) + " with rounded rotary frequencies" * rounded,
        **({"patches": identity.patches} if identity.patches else {}),
    }


def weights_fingerprint(
    tensors: Mapping[str, tuple[torch.dtype, Sequence[int], str | None]], adapters: Sequence[object] = ()
) -> str:
    """Return the fingerprint's `weights`, from the dtype, shape and `digest_tensor` of each state dict entry."""
    described = {name: [dtype, list(shape), digest] for name, (dtype, shape, digest) in tensors.items()}
    return digest_json([digest_json(described), list(adapters)])


def configuration_of(model: torch.nn.Module) -> str:
    config = find_models(model)[0].config
    return digest_json([config.model_type, _changed_settings(config)])


def adapter_settings(model: torch.nn.Module) -> list[object]:
    """Return the settings of each PEFT adapter layer, which PEFT keeps outside the weights."""
    return [[vars(layer).get(name) for name in _ADAPTER_SETTINGS] for layer in _adapter_layers(model)]


def _weights_state(model: torch.nn.Module) -> int:
    weights, corners = [], defaultdict(list)
    for parameter in model.parameters():
        tensor = stored(parameter)
        weights.append((id(parameter), _version(tensor), tensor.dtype))
        if type(data := tensor.data) is Tensor and not data.is_meta and data.is_contiguous():
            corners[data.device, data.dtype].append(data.view(-1)[-4:])  # `.data` escapes the version count
    return hash((*weights, *(digest_tensor(torch.cat(parts)) for parts in corners.values()), _settings_of(model)))


def _settings_of(model: torch.nn.Module) -> str:
    # PEFT chooses the adapters of one call through hooks.
    chosen = [
        [getattr(hook, "keywords", {}).get("adapter_names") for hook in layer._forward_pre_hooks.values()]
        for layer in _adapter_layers(model)
    ]
    config = _plain_settings(vars(find_models(model)[0].config))
    return repr((adapter_settings(model), [[*filter(None, names)] for names in chosen], config))


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _adapter_layers(model: torch.nn.Module) -> list[torch.nn.Module]:
    return [module for module in model.modules() if hasattr(type(module), "adapter_layer_names")]


def _plain_settings(settings: dict[Any, Any]) -> dict[str, Any]:
    return {
        name: _plain_settings(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if not ((name := str(key)) in _IDLE or name.startswith(_IDLE_PREFIXES) or name.endswith(_IDLE_SUFFIXES))
    }


def _changed_settings(config: transformers.PreTrainedConfig) -> dict[str, Any]:
    """Return the non-default settings, so that one which a later transformers adds does not change the model."""
    settings, defaults = _plain_settings(config.to_dict()), {}
    with contextlib.suppress(Exception):  # a few configurations cannot be made without arguments
        defaults = _plain_settings(type(config)().to_dict())
    return {name: value for name, value in settings.items() if defaults.get(name) != value}


def _tensors_of(model: torch.nn.Module) -> dict[str, Tensor]:
    return {name: value for name, value in model.state_dict(keep_vars=True).items() if isinstance(value, Tensor)}


def _digest_each(tensors: Mapping[str, Tensor], digest: Callable[[Tensor], str | None]) -> dict[str, str | None]:
    distinct = {id(tensor): tensor for tensor in tensors.values()}
    if sum(tensor.numel() for tensor in distinct.values() if tensor.is_cpu) < _THREADED_BYTES:
        digests = dict(zip(distinct, map(digest, distinct.values()), strict=True))
    else:
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            digests = dict(zip(distinct, threads.map(digest, distinct.values()), strict=True))
    return {name: digests[id(tensor)] for name, tensor in tensors.items()}


def _fingerprint_weights(model: torch.nn.Module, identity: ModelIdentity) -> str:
    """Narrowed weights count as the float32 that they stand for, and a GPU's are hashed on the host. Both take
    seconds for a large model, so the result is noted on disk, under the digests of the bytes as they lie.
    """
    parameters, narrowed_ids = _tensors_of(model), narrowed_weights(model)
    tensors = {name: stored(parameter) for name, parameter in parameters.items()}
    narrowed = {id(tensors[name]) for name, parameter in parameters.items() if id(parameter) in narrowed_ids}
    for name, digest in identity.tensor_digests.items():
        if digest is None:
            state = "not loaded" if tensors[name].is_meta else f"{type(tensors[name]).__name__} objects"
            raise UnsupportedModelError(f"Cannot fingerprint a model whose weights are {state}, such as {name}.")
    dtypes = {id(tensor): torch.float32 if id(tensor) in narrowed else tensor.dtype for tensor in tensors.values()}
    slow = {name: tensor for name, tensor in tensors.items() if id(tensor) in narrowed or not tensor.is_cpu}

    def compute() -> str:
        digests = {
            **identity.tensor_digests,
            **_digest_each(slow, lambda tensor: digest_tensor(tensor, dtypes[id(tensor)])),
        }
        described = {name: (dtypes[id(tensor)], tensor.shape, digests[name]) for name, tensor in tensors.items()}
        return weights_fingerprint(described, adapter_settings(model))

    if sum(tensor.nbytes for tensor in slow.values()) <= _NOTED_ON_DISK_BYTES:
        return compute()
    return remembered("fingerprints-v2", digest_json([identity.content, sorted(slow)]), compute)
