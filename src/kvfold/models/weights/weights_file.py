"""A quantised model's weights in one file, and the cache of such files. docs/reference/formats.md has the format."""

import contextlib
import fcntl
import logging
import mmap
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from kvfold.models.identity.digests import digest_json
from kvfold.models.weights.formats import FILE_KIND, WeightFormat, WeightScheme
from kvfold.models.weights.narrow_weight import stored
from kvfold.models.weights.quantized import QuantizedWeight
from kvfold.models.weights.reader import ModelReader
from kvfold.models.weights.source import ModelSource
from kvfold.utils import archive
from kvfold.utils.errors import InputError, StoreWarning
from kvfold.utils.paths import cache_directory, remove_partial_files, replacing

_ROUNDING_VERSION = 1  # of the quantiser's search. A new one makes new files in the cache.
_CACHE_LINE = 64

_log = logging.getLogger("kvfold.weights")


def write_weights(path: Path, model: PreTrainedModel, source: ModelSource, about: Mapping[str, object]) -> None:
    """Write a model that was quantised from `source`, atomically. `about` is further metadata."""
    distinct: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        distinct.setdefault(id(tensor), (name, tensor))
    # Tiles come first, since their sizes keep them aligned.
    tensors = dict(sorted(distinct.values(), key=lambda entry: not isinstance(entry[1], QuantizedWeight)))
    arrays = {name: stored(tensor).detach().reshape(-1).view(torch.uint8).numpy() for name, tensor in tensors.items()}
    described = {name: _describe(tensor) for name, tensor in tensors.items()}
    metadata = {"model": source.name, "checkpoint": source.digest(), **about, "tensors": described}
    with replacing(path) as file:
        archive.write(file, FILE_KIND, metadata, arrays, alignment=_CACHE_LINE)


def _describe(tensor: Tensor) -> dict[str, object]:
    if isinstance(tensor, QuantizedWeight):
        return {"shape": tensor.shape, "format": tensor.format.name, "rotated": tensor.format.is_rotated}
    return {"shape": tensor.shape, "dtype": str(stored(tensor).dtype).removeprefix("torch.")}


@dataclass(frozen=True)
class _ArchivedTensor:
    file: archive.Archive
    name: str
    shape: torch.Size
    dtype: torch.dtype | WeightFormat

    def read(self) -> Tensor:
        data = torch.from_numpy(self.file.read(self.name, (None,)))
        try:
            if not isinstance(self.dtype, WeightFormat):
                return data.clone().view(self.dtype).view(self.shape)
            tiles = data.view(*self.shape[:-2], *self.dtype.tiles_shape(*self.shape[-2:]))
            return QuantizedWeight(tiles, self.dtype, self.shape)
        except (RuntimeError, TypeError):
            raise self.file.damaged(f"{self.name} does not have the size of its shape") from None


def read_weights(file: archive.Archive, reader: ModelReader) -> PreTrainedModel:
    """Raises InputError if the file is damaged, or was not made from the reader's checkpoint."""
    if file.kind != FILE_KIND:
        raise InputError(f"{file.name} holds a {file.kind!s:.40}, not weights. Write those with kvfold calibrate.")
    if file.field("checkpoint", str) != reader.source.digest():
        raise InputError(
            f"{file.name} was made from another checkpoint ({file.field('model', str):.200}) than that of "
            f"'{reader.source.name}'. Run kvfold calibrate again."
        )
    tensors = {}
    try:
        for name, entry in file.field("tensors", dict).items():
            dtype = (
                WeightFormat(entry["format"], entry["rotated"]) if "format" in entry else vars(torch)[entry["dtype"]]
            )
            file.require(isinstance(dtype, WeightFormat | torch.dtype), f"{name} has no dtype")
            tensors[name] = _ArchivedTensor(file, name, torch.Size(entry["shape"]), dtype)
    except (KeyError, TypeError, ValueError):
        raise file.damaged("its list of tensors is malformed") from None
    return reader.assemble(tensors)


def load_cached(reader: ModelReader, scheme: WeightScheme) -> PreTrainedModel:
    """Map the model's quantised weights from the cache directory. The first time, quantise them and keep them there."""
    source, formats = reader.source, reader.formats(scheme)
    key = digest_json([source.digest(), {name: vars(format) for name, format in formats.items()}, _ROUNDING_VERSION])
    folder = cache_directory() / "weights-v1"
    if (model := _find_cached(folder, key, reader)) is not None:
        return model
    with _locked(folder):  # replicas start together, and each would quantise a copy of its own
        model = _find_cached(folder, key, reader)
        return _quantize_into(folder, key, reader, scheme) if model is None else model


def _find_cached(folder: Path, key: str, reader: ModelReader) -> PreTrainedModel | None:
    for path in folder.glob(f"*-{key}.safetensors"):
        with contextlib.suppress(OSError, ValueError):  # a damaged file is made again
            return read_weights(_mapped(path), reader)
    return None


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Let one process at a time quantise into the folder. One that cannot be locked only costs repeated work."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _log.info("Waiting for another process, which is quantising weights into %s", folder)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            remove_partial_files(folder)  # each is hidden, and may take gigabytes
        yield


def _quantize_into(folder: Path, key: str, reader: ModelReader, scheme: WeightScheme) -> PreTrainedModel:
    _log.info("Quantising the weights to %s. Later starts will find them in %s", scheme.name, folder)
    source, model = reader.source, reader.read(scheme)
    # Only the newest file of each model is kept, or a checkpoint that is saved again and again would fill the disk.
    place = Path(source.name).resolve() if Path(source.name).exists() else Path(source.name)
    stem = (
        f"{re.sub(r'[^A-Za-z0-9._]+', '-', place.name)[:60]}-{scheme.name}-{digest_json([place, source.revision])[:8]}"
    )
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for outdated in folder.glob(f"{stem}-*.safetensors"):
            outdated.unlink(missing_ok=True)
        write_weights(folder / f"{stem}-{key}.safetensors", model, source, {"scheme": scheme.name})
    except (OSError, InputError) as error:
        message = f"The quantised weights cannot be kept, so each start will make them again: {error}"
        warnings.warn(message, StoreWarning, stacklevel=2)
    return model


def _mapped(path: Path) -> archive.Archive:
    """Mapping is safe here, because a file in the cache is only ever replaced or deleted, and never rewritten."""
    with path.open("rb") as file:
        whole = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY), np.uint8)
    return archive.Archive(str(path), len(whole), lambda offset, count: whole[offset : offset + count])
