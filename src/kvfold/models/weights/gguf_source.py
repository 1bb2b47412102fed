"""`GgufSource`: a GGUF file as the model that it was converted from, with transformers' names and layouts."""

import contextlib
import copy
import math
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from kvfold.models.identity.digests import digest_json
from kvfold.models.weights import gguf_types
from kvfold.models.weights.formats import WeightFormat
from kvfold.models.weights.gguf_config import ROPE_TENSORS, architecture_of, model_settings
from kvfold.models.weights.gguf_files import GgufFiles
from kvfold.models.weights.gguf_header import GgufHeader, TensorInfo, read_header
from kvfold.models.weights.gguf_tokenizer import build_generation_config, build_tokenizer
from kvfold.models.weights.quantized import QuantizedWeight
from kvfold.models.weights.source import FileTensor, ModelSource, StoredTensor
from kvfold.utils.errors import DamagedError, SlowKernelWarning, UnsupportedModelError
from kvfold.utils.notes import remembered, stamp_of
from kvfold.utils.sizes import format_size

_ARCHITECTURES = {name: architecture for architecture, name in gguf.MODEL_ARCH_NAMES.items()}
# For these, llama.cpp rotates neighbouring channels together, and transformers those half a head apart.
_INTERLEAVED = "llama", "granite", "smollm3"
_NOTICEABLE_SHARE = 0.05


@dataclass(frozen=True)
class _Parameter:
    """How a parameter of the model is made from the file's tensors."""

    infos: tuple[TensorInfo, ...]
    """One, or the experts' gate and up projections, whose outputs are joined."""
    shape: torch.Size
    interleaved_heads: int = 0
    offset: float = 0.0
    """What the converter added: the 1 that Gemma's norms add themselves."""

    @property
    def dtype(self) -> torch.dtype | WeightFormat:
        kinds = {_held_as(info) for info in self.infos}
        return kinds.pop() if len(kinds) == 1 and not self.offset else torch.float32


@dataclass(frozen=True)
class _GgufTensor:
    """Temporary buffers come from NumPy. glibc cannot reuse one of PyTorch's aligned buffers for another of the same
    size, so each would leave a hole as large as the weight, and the model would take twice its memory.
    """

    parameter: _Parameter
    files: Mapping[str, int]

    @property
    def shape(self) -> torch.Size:
        return self.parameter.shape

    @property
    def dtype(self) -> torch.dtype | WeightFormat:
        return self.parameter.dtype

    def read(self) -> Tensor:
        parts = [self._rows(info).view(*info.shape[:-1], -1) for info in self.parameter.infos]
        tensor = parts[0] if len(parts) == 1 else torch.cat(parts, -2)
        del parts
        if heads := self.parameter.interleaved_heads:  # blocks lie within a row, so rows move without rounding
            tensor = tensor.unflatten(0, (heads, -1, 2)).transpose(1, 2)
        if isinstance(self.dtype, WeightFormat):
            blocks = np.ascontiguousarray(tensor.numpy()).reshape(*self.shape[:-1], -1)
            return QuantizedWeight.from_gguf(torch.from_numpy(blocks), self.dtype, self.shape[-1])
        tensor = tensor.reshape(self.shape)
        return tensor - self.parameter.offset if self.parameter.offset else tensor

    def _rows(self, info: TensorInfo) -> Tensor:
        """Return a tensor's rows as blocks if the parameter stays packed, and otherwise as values."""
        stored = _bytes_of(info, self.files)
        if info.type in gguf_types.FLOATS and not self.parameter.interleaved_heads:  # the model may keep this buffer
            data = stored.read()
        else:
            data = torch.from_numpy(np.empty(stored.shape, np.uint8))
            stored.read_into(data.numpy())
        rows: NDArray[np.uint8] = data.numpy()
        if isinstance(self.dtype, WeightFormat):
            return torch.from_numpy(gguf_types.packed_rows(rows, info.type))
        if info.type in gguf_types.FLOATS:
            return data.view(getattr(torch, gguf_types.FLOATS[info.type])).to(self.dtype)
        return torch.from_numpy(gguf_types.widened_rows(rows, info.type))


def _held_as(info: TensorInfo) -> torch.dtype | WeightFormat:
    dtype: torch.dtype = getattr(torch, gguf_types.FLOATS.get(info.type, "float32"))
    return gguf_types.packed_format(info) or dtype


def _bytes_of(info: TensorInfo, files: Mapping[str, int]) -> FileTensor:
    shape = torch.Size([math.prod(info.shape[:-1]), info.row_bytes])
    return FileTensor(files[info.part], info.offset, torch.uint8, shape)


class GgufSource(ModelSource):
    """All but the tensors comes from the header, so a file on the hub is downloaded only once it is known to load."""

    can_stream = False

    def __init__(self, files: GgufFiles) -> None:
        super().__init__(files.name, files.revision)
        self._files = files

    @cached_property
    def header(self) -> GgufHeader:
        return read_header(self._files)

    @cached_property
    def config(self) -> PreTrainedConfig:
        with self.explaining("configuration"):
            config: PreTrainedConfig = AutoConfig.for_model(**model_settings(self.header))
        config.name_or_path = self.name
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        with self.explaining("tokenizer"):
            return build_tokenizer(self.header, self.config.max_position_embeddings)

    def generation_config(self) -> GenerationConfig:
        with self.explaining("generation settings"):
            return build_generation_config(self.header)

    @property
    def is_quantized(self) -> bool:
        return gguf_types.is_quantized(self.header)

    @property
    def packed_bytes(self) -> int:
        return gguf_types.packed_bytes(self.header)

    def is_plain(self) -> bool:
        return True

    @contextlib.contextmanager
    def open_tensors(self) -> Iterator[Mapping[str, StoredTensor]]:
        self._warn_of_widening(parameters := self._parameters)
        with self._open_parts() as files:
            yield {name: _GgufTensor(parameter, files) for name, parameter in parameters.items()}

    def digest(self) -> str:
        with self._open_parts() as files:
            statuses = [*map(os.fstat, files.values())]

            def compute() -> str:
                tensors = {name: _bytes_of(info, files).digest() for name, info in self.header.tensors.items()}
                return digest_json([[*self.header.digests.values()], tensors])

            return remembered("gguf-digests-v1", digest_json([*map(stamp_of, statuses)]), compute, statuses)

    @contextlib.contextmanager
    def _open_parts(self) -> Iterator[dict[str, int]]:
        with contextlib.ExitStack() as stack:
            files = {}
            for part in self._files.parts:
                files[part] = stack.enter_context(open(self._files.path(part), "rb")).fileno()
                self.header.check_unchanged(part, files[part])
            yield files

    @cached_property
    def _parameters(self) -> dict[str, _Parameter]:
        """Match the model's parameters with the file's tensors. Raises unless each has its own, and none is left."""
        config, architecture = self.config, architecture_of(self.header)
        tensors = self.header.tensors if architecture == "phi3" else _with_qkv_apart(self.header.tensors, config)
        names = gguf.get_tensor_name_map(_ARCHITECTURES[architecture], config.num_hidden_layers)
        heads = {"q_proj": config.num_attention_heads, "k_proj": config.num_key_value_heads}
        with torch.device("meta"):
            skeleton = AutoModelForCausalLM.from_config(copy.deepcopy(config))
        parameters, left = {}, tensors.keys() - set(ROPE_TENSORS)
        for name, weight in skeleton.named_parameters():
            keys = _keys_of(name, names)
            shape = (*weight.shape[:-2], weight.shape[-2] // 2, weight.shape[-1]) if keys[1:] else (*weight.shape,)
            for key in keys:
                if key not in tensors or tensors[key].shape != shape:
                    found = f"has the shape {list(tensors[key].shape)}" if key in tensors else "is missing"
                    raise DamagedError(
                        f"{self.name} does not match its own settings: the tensor {key} {found}, where "
                        f"{list(shape)} is expected. Download it again, or name the original model."
                    )
            left -= set(keys)
            module = name.split(".")[-2]
            parameters[name] = _Parameter(
                tuple(tensors[key] for key in keys),
                weight.shape,
                interleaved_heads=heads.get(module, 0) if architecture in _INTERLEAVED else 0,
                offset=float(architecture.startswith("gemma") and module.endswith("norm")),
            )
        if left:
            raise UnsupportedModelError(
                f"Cannot run {self.name}: a {config.model_type} model has no place for {len(left)} of its tensors, "
                f"such as {min(left):.80}. Name the original model instead."
            )
        return parameters

    def _warn_of_widening(self, parameters: Mapping[str, _Parameter]) -> None:
        widened = Counter[str]()
        for parameter in parameters.values():
            for info in parameter.infos:
                if parameter.dtype == torch.float32 and info.type not in gguf_types.FLOATS:
                    widened[info.type.name] += math.prod(info.shape)
        if (share := widened.total() / sum(one.shape.numel() for one in parameters.values())) > _NOTICEABLE_SHARE:
            warnings.warn(
                f"{share:.0%} of the weights of {self.name} are {' or '.join(sorted(widened))}, which kvfold widens to "
                f"float32. They take {format_size(4 * widened.total())}, and run slowly. Files of Q4_0, Q4_K_M, "
                "Q5_K_M, Q6_K or Q8_0 stay packed.",
                SlowKernelWarning,
                stacklevel=2,
            )


def _with_qkv_apart(tensors: Mapping[str, TensorInfo], config: PreTrainedConfig) -> dict[str, TensorInfo]:
    """Undo the converter's --fuse-qkv."""
    queries, keys = (heads * config.head_dim for heads in (config.num_attention_heads, config.num_key_value_heads))
    ranges = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
    apart: dict[str, TensorInfo] = {}
    for name, info in tensors.items():
        if ".attn_qkv." in name and info.shape[0] == queries + 2 * keys:
            apart |= {name.replace("qkv", letter): info.narrow(*rows) for letter, rows in ranges.items()}
        else:
            apart[name] = info
    return apart


def _keys_of(parameter: str, names: gguf.TensorNameMap) -> list[str]:
    """Return the names in the file of the tensors that make up a parameter."""
    path, suffix = (parameter.removesuffix(".bias"), "bias") if parameter.endswith(".bias") else (parameter, "weight")
    path = path.removesuffix(".weight")
    if not path.endswith("experts.gate_up_proj"):
        return [f"{names.get_name(path)}.{suffix}"]
    return [f"{names.get_name(path.replace('gate_up', half))}.{suffix}" for half in ("gate", "up")]
