"""Builds a model from its stored tensors, converting each as it is read, so that none is held twice."""

import contextlib
import copy
import threading
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor
from tqdm import tqdm
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import logging as transformers_logging

from kvfold.models.weights.experts import expert_stacks
from kvfold.models.weights.formats import SCHEMES, TILE_OUTPUTS, WeightFormat, WeightScheme, fits_tiles
from kvfold.models.weights.narrow import HALVES, narrowable_weights
from kvfold.models.weights.quantized import QuantizedWeight
from kvfold.models.weights.source import ModelSource, StoredTensor
from kvfold.utils import heap
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import InputError, SlowKernelWarning, UnsupportedModelError, WeightsTooLargeError
from kvfold.utils.sizes import format_size

_LEAST_QUANTIZED_SHARE = 0.5
_NOTICEABLE_SHARE = 0.2
_ROUTERS = {"gate", "router", "shared_expert_gate"}


class ModelReader:
    """Reads one source into a model on the CPU that computes in `dtype`."""

    def __init__(self, source: ModelSource, dtype: torch.dtype, *, is_for_cpu: bool = True) -> None:
        self.source, self._dtype = source, dtype
        with torch.device("meta"):
            config = copy.deepcopy(source.config)
            self._skeleton = AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)
        uses_our_kernels = is_for_cpu and dtype == torch.float32
        self._parameters = dict(self._skeleton.named_parameters(remove_duplicate=False))
        self._narrowable = narrowable_weights(self._skeleton) if uses_our_kernels else set()
        self._roles = quantizable_weights(self._skeleton) if uses_our_kernels else {}

    @property
    def skeleton(self) -> PreTrainedModel:
        """The model on the meta device."""
        skeleton: PreTrainedModel = self._skeleton
        return skeleton

    def formats(self, scheme: WeightScheme) -> dict[str, WeightFormat]:
        """Return the format of each parameter that the scheme quantises, by name."""
        return {name: scheme.format_of(role) for name, role in self._roles.items()}

    @property
    def can_quantize(self) -> bool:
        quantized = (weight for name, weight in self._skeleton.named_parameters() if name in self._roles)
        enough: float = _LEAST_QUANTIZED_SHARE * self._skeleton.num_parameters()
        return not self.source.is_quantized and sum(map(Tensor.numel, quantized)) >= enough

    def least_bytes(self, scheme: WeightScheme | None) -> int:
        """Return the least memory that the weights take, without a download."""
        return self.source.packed_bytes if self.source.is_quantized else self._expected_bytes(scheme)

    def check_room(self, scheme: WeightScheme | None) -> None:
        """Raise unless the weights can be held so. It needs only the configuration, and so comes before a download."""
        if scheme and not self.can_quantize:
            raise UnsupportedModelError(
                f"Cannot quantise '{self.source.name}': most of its weights are not in linear layers with a multiple "
                "of 32 inputs. Load it with its own weights."
            )
        self._check_bytes(self.least_bytes(scheme))

    def read(self, scheme: WeightScheme | None = None, feedback: Mapping[str, Tensor] | None = None) -> PreTrainedModel:
        """Read the source's tensors. With a scheme, quantise them, using GPTQ's `feedback` for the names in it."""
        with self.source.open_tensors() as tensors:
            return self.assemble(tensors, scheme, feedback)

    def assemble(
        self,
        tensors: Mapping[str, StoredTensor],
        scheme: WeightScheme | None = None,
        feedback: Mapping[str, Tensor] | None = None,
    ) -> PreTrainedModel:
        """As `read`, from tensors under a checkpoint's names or the model's. 16-bit matrices await `narrow_weights`."""
        quantized = (key for key, tensor in tensors.items() if scheme or isinstance(tensor.dtype, WeightFormat))
        owners = {name: name for name in self._roles}
        if not all(key in self._parameters for key in quantized):  # asking transformers takes most of a second
            owners = self._parameter_names()
        jobs = {}
        for key, tensor in tensors.items():
            owner, held = owners.get(key, ""), self._held_as(tensor, owners.get(key), scheme)
            jobs[key] = _Conversion(key, tensor, held, (feedback or {}).get(owner), self._dtype)
        tied = [jobs[key].nbytes for key in self._skeleton.all_tied_weights_keys if key in jobs]
        self._check_bytes(sum(job.nbytes for job in jobs.values()) - sum(tied))
        _warn_of_widening(self.source, jobs.values())
        total, title = sum(tensor.shape.numel() for tensor in tensors.values()), "Quantising" if scheme else "Loading"
        with tqdm(total=total, desc=f"{title} weights", unit="", unit_scale=True, leave=False, disable=None) as bar:
            lock = threading.Lock()
            model = self._from_state_dict({key: _Slice(job, lock, bar.update) for key, job in jobs.items()})
        heap.trim()  # the tensors that were converted leave holes between those that stay
        return model

    def _held_as(
        self, tensor: StoredTensor, parameter: str | None, scheme: WeightScheme | None
    ) -> WeightFormat | torch.dtype | None:
        """Return how a tensor will be held. None leaves its dtype to transformers."""
        if isinstance(tensor.dtype, WeightFormat):
            return tensor.dtype if parameter else None
        if parameter and scheme and fits_tiles(*tensor.shape[-2:]):
            return scheme.format_of(self._roles[parameter])
        return tensor.dtype if self._narrowable and tensor.dtype in HALVES and len(tensor.shape) > 1 else None

    def _parameter_names(self) -> dict[str, str]:
        """Map each name that a checkpoint may have for a quantisable weight, or a part of one, to the parameter's."""
        names: dict[str, str] = {}
        prefix = f"{self._skeleton.base_model_prefix}."
        for name in self._roles:
            stand_in = torch.empty(self._skeleton.get_parameter(name).shape, device="meta")
            for key in (name, *revert_weight_conversion(self._skeleton, {name: stand_in})):
                names |= dict.fromkeys([key, key.removeprefix(prefix), prefix + key], name)
        return names

    def _from_state_dict(self, state_dict: Mapping[str, "_Slice"]) -> PreTrainedModel:
        config = self.source.config
        if type(self._skeleton.config) is not type(config):  # only the text decoder of a larger model is loaded
            config = config.get_text_config()
        had_bar = transformers_logging.is_progress_bar_enabled()
        transformers_logging.disable_progress_bar()
        try:
            model, report = type(self._skeleton).from_pretrained(
                None, config=copy.deepcopy(config), state_dict=state_dict, dtype=self._dtype, output_loading_info=True
            )
        finally:
            if had_bar:
                transformers_logging.enable_progress_bar()
        check_complete(self.source, report)
        # With a state dict, transformers does not know where the model came from.
        model.config.name_or_path = self.source.name
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and part.config is model.config:
                part.name_or_path = self.source.name
        if model.can_generate():
            model.generation_config = self.source.generation_config()
        loaded: PreTrainedModel = model
        return loaded

    def _expected_bytes(self, scheme: WeightScheme | None) -> int:
        """Return the least that the weights take, which is what they take if the checkpoint has 16 bits."""
        formats, total = self.formats(scheme) if scheme else {}, 0
        for name, weight in self._skeleton.named_parameters():
            narrow = torch.bfloat16 if id(weight) in self._narrowable else weight.dtype
            total += _nbytes(weight.shape, formats.get(name, narrow))
        return total

    def _check_bytes(self, needed: int) -> None:
        if needed <= (free := free_memory("cpu")):
            return
        sizes = {} if self.source.is_quantized else {name: self._expected_bytes(SCHEMES[name]) for name in SCHEMES}
        remedies = [f"use --weights {name} ({format_size(size)})" for name, size in sizes.items() if size <= free][:1]
        remedies += ["choose a smaller model"]
        remedies += ["use kvfold batch, which reads a layer at a time"] * self.source.can_stream
        *others, last = "Free some", *remedies
        raise WeightsTooLargeError(
            f"The weights of '{self.source.name}' take {format_size(needed)}, and only {format_size(free)} of memory "
            f"is free. {', '.join(others)}, or {last}."
        )


def check_complete(source: ModelSource, report: Mapping[str, Any]) -> None:
    """Raise InputError if transformers' loading report shows a weight that it had to make up."""
    if missing := sorted(report["missing_keys"]):
        raise InputError(
            f"The checkpoint of '{source.name}' lacks {len(missing)} of the model's weights, such as {missing[0]}."
        )


def _warn_of_widening(source: ModelSource, jobs: Collection["_Conversion"]) -> None:
    widened = sum(job.nbytes for job in jobs if isinstance(job.tensor.dtype, WeightFormat) and job.held is None)
    if widened > _NOTICEABLE_SHARE * sum(job.nbytes for job in jobs):
        warnings.warn(
            f"Quantised weights of '{source.name}' are widened to floats, and take {format_size(widened)}. They stay "
            "packed only on a CPU, in float32.",
            SlowKernelWarning,
            stacklevel=2,
        )


def quantizable_weights(model: PreTrainedModel) -> dict[str, str]:
    """Return the role of each parameter that can be quantised, by name: "vocabulary", or the name of its projection."""
    vocabulary, roles = (model.get_input_embeddings(), model.get_output_embeddings()), {}
    for path, module in model.named_modules():
        role = "vocabulary" if module in vocabulary else path.rpartition(".")[2]
        # Latent attention multiplies by kv_b_proj's weight itself, and a router's small errors change its choice.
        is_linear = type(module) is torch.nn.Linear and role != "kv_b_proj" and _ROUTERS.isdisjoint(path.split("."))
        is_table = module in vocabulary and isinstance(module, torch.nn.Embedding) and module.max_norm is None
        if (is_linear or is_table) and fits_tiles(*module.weight.shape):
            roles[f"{path}.weight"] = role
        for name, stack in expert_stacks(module).items():
            # A checkpoint holds the gate apart from the up projection, and only whole tiles can be joined.
            if fits_tiles(*stack.shape[1:]) and stack.shape[1] % (2 * TILE_OUTPUTS) == 0:
                roles[f"{path}.{name}"] = name
    return roles


def _nbytes(shape: torch.Size, held: WeightFormat | torch.dtype) -> int:
    if isinstance(held, WeightFormat):
        return shape[:-2].numel() * held.nbytes(*shape[-2:])
    return shape.numel() * held.itemsize


@dataclass(frozen=True)
class _Conversion:
    key: str
    tensor: StoredTensor
    held: WeightFormat | torch.dtype | None
    feedback: Tensor | None = field(repr=False)
    default_dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return _nbytes(self.tensor.shape, self.held or self.default_dtype)

    def run(self, dtype: torch.dtype | None) -> Tensor:
        tensor = self.tensor.read()
        if self.held is None:
            return (tensor.widened() if isinstance(tensor, QuantizedWeight) else tensor).to(dtype)
        if self.held == self.tensor.dtype:
            return tensor
        assert isinstance(self.held, WeightFormat)
        try:
            floats = tensor if tensor.dtype in HALVES else tensor.float()
            return QuantizedWeight.quantize(floats, self.held, self.feedback)
        except ValueError as error:
            raise InputError(f"Cannot quantise {self.key}: {error}.") from None


@dataclass(frozen=True)
class _Slice:
    """Stands in for a safetensors slice, which transformers' threads load by `slice[...].to(device, dtype)`."""

    conversion: _Conversion
    lock: threading.Lock
    on_progress: Callable[[int], object]

    @property
    def shape(self) -> torch.Size:
        return self.conversion.tensor.shape

    def __getitem__(self, everything: Any) -> Self:
        assert everything is Ellipsis
        return self

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        # A conversion uses every core, and holds its tensor twice. Plain reads go side by side.
        is_converted = self.conversion.held != self.conversion.tensor.dtype
        with self.lock if is_converted else contextlib.nullcontext():
            tensor = self.conversion.run(dtype)
        with self.lock:
            self.on_progress(tensor.numel())
        return tensor
