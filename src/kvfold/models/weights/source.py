"""`ModelSource`: a model's files, wherever they lie. It reads tensors one at a time, into memory of their own.

transformers maps the files. Their pages then count as resident beside any converted copy, and a model that still
points into them changes, or crashes, when a file is overwritten.
"""

import contextlib
import json
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.modeling_utils import str_to_torch_dtype
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file, extract_commit_hash, get_checkpoint_shard_files
from transformers.utils.peft_utils import find_adapter_config_file

from kvfold.models.identity.digests import digest_json
from kvfold.models.weights.formats import WeightFormat
from kvfold.utils.errors import Error, InputError, summarize
from kvfold.utils.notes import remembered, stamp_of

_HASHED_AT_ONCE = 1 << 20


class StoredTensor(Protocol):
    """A tensor in a file, not yet read."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype | WeightFormat: ...

    def read(self) -> Tensor:
        """Return it as it is stored. That is a `QuantizedWeight` if `dtype` is a `WeightFormat`."""


@dataclass(frozen=True)
class FileTensor:
    """Plain bytes at an offset of an open file."""

    file: int
    offset: int
    dtype: torch.dtype
    shape: torch.Size

    def read(self) -> Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.read_into(tensor.view(-1).view(torch.uint8).numpy())
        return tensor

    def read_into(self, target: NDArray[np.uint8]) -> None:
        left, offset = target.reshape(-1), self.offset
        while len(left):
            if not (count := os.preadv(self.file, [left.data], offset)):
                raise OSError("a file was cut short while it was being read")
            left, offset = left[count:], offset + count

    def digest(self) -> str:
        state, end = xxhash.xxh3_128(), self.offset + self.shape.numel() * self.dtype.itemsize
        for offset in range(self.offset, end, _HASHED_AT_ONCE):
            state.update(os.pread(self.file, min(_HASHED_AT_ONCE, end - offset), offset))
        return state.hexdigest()


class ModelSource:
    """A folder or a hub repository in transformers' layout. A subclass reads another layout."""

    can_stream = True
    """Whether `kvfold batch` can read its files a layer at a time."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.revision = name, revision

    @cached_property
    def _commit(self) -> str | None:
        """The revision's commit. All files then come from one, and those on disk need no request to the hub."""
        config_file = None if Path(self.name).exists() else cached_file(self.name, CONFIG_NAME, revision=self.revision)
        return extract_commit_hash(config_file, None) or self.revision

    def fetch(self, loader: Any, what: str, **options: Any) -> Any:
        """Call `loader.from_pretrained`. Raises InputError, which says that `what` could not be loaded."""
        with self.explaining(what):
            return loader.from_pretrained(self.name, revision=self._commit, trust_remote_code=False, **options)

    @contextlib.contextmanager
    def explaining(self, what: str) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except Exception as error:  # the hub client, the parsers and safetensors share no narrower base
            hint = "" if Path(self.name).exists() else " Check the name, the network, and your access to the model."
            raise InputError(f"Cannot load the {what} of the model '{self.name}': {summarize(error)}.{hint}") from error

    @cached_property
    def config(self) -> PreTrainedConfig:
        config: PreTrainedConfig = self.fetch(AutoConfig, "configuration")
        return config

    def tokenizer(self) -> PreTrainedTokenizerBase:
        tokenizer: PreTrainedTokenizerBase = self.fetch(AutoTokenizer, "tokenizer")
        return tokenizer

    def generation_config(self) -> GenerationConfig:
        """Load generation_config.json or, as `from_pretrained` does without it, the settings in config.json."""
        with self.explaining("generation settings"):
            options: dict[str, Any] = {"revision": self._commit}
            try:
                return GenerationConfig.from_pretrained(self.name, **options)
            except OSError:
                return GenerationConfig.from_pretrained(self.name, "config.json", _from_model_config=True, **options)

    @property
    def is_quantized(self) -> bool:
        return any(getattr(part, "quantization_config", None) for part in (self.config, self.config.get_text_config()))

    @property
    def packed_bytes(self) -> int:
        """The memory that the weights take if they are stored in a `WeightFormat`, or else 0. It downloads nothing."""
        return 0

    def is_plain(self) -> bool:
        """Whether `open_tensors` gives the model. transformers opens an adapter or a quantised checkpoint itself."""
        settings = "quantization_config", "transformers_weights", "extra_files"
        parts = self.config, self.config.get_text_config()
        is_special = any(getattr(part, key, None) for part in parts for key in settings)
        return not is_special and not self._has_adapter

    @cached_property
    def _has_adapter(self) -> bool:
        return bool(find_adapter_config_file(self.name, revision=self._commit))

    @contextlib.contextmanager
    def open_tensors(self) -> Iterator[Mapping[str, StoredTensor]]:
        """Yield the tensors by their names in the checkpoint."""
        with self._open_files() as tensors:
            yield tensors

    def digest(self) -> str:
        """Return a digest of the name, type and bytes of every tensor. It is part of a weights file."""
        with self._open_files() as tensors:
            files = [os.fstat(file) for file in dict.fromkeys(tensor.file for tensor in tensors.values())]

            def compute() -> str:
                return digest_json({name: [t.dtype, list(t.shape), t.digest()] for name, t in tensors.items()})

            return remembered("checkpoint-digests-v1", digest_json([*map(stamp_of, files)]), compute, files)

    @contextlib.contextmanager
    def _open_files(self) -> Iterator[dict[str, FileTensor]]:
        with contextlib.ExitStack() as files:
            tensors = {}
            for path in self._paths:
                with safetensors.safe_open(path, "numpy"):  # which checks the header against the file
                    file = files.enter_context(open(path, "rb"))
                size = int.from_bytes(file.read(8), "little")
                for key, entry in json.loads(file.read(size)).items():
                    if key != "__metadata__":
                        offset, dtype = 8 + size + entry["data_offsets"][0], str_to_torch_dtype[entry["dtype"]]
                        tensors[key] = FileTensor(file.fileno(), offset, dtype, torch.Size(entry["shape"]))
            yield tensors

    @cached_property
    def _paths(self) -> list[str]:
        options: dict[str, Any] = {"revision": self._commit, "_raise_exceptions_for_missing_entries": False}
        if single := cached_file(self.name, SAFE_WEIGHTS_NAME, **options):
            return [single]
        if index := cached_file(self.name, SAFE_WEIGHTS_INDEX_NAME, **options):
            return list(get_checkpoint_shard_files(self.name, index, revision=self._commit)[0])
        raise OSError(f"it has no {SAFE_WEIGHTS_NAME}, and kvfold reads no pickled weights")
