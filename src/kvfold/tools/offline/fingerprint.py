"""Computes `kvfold.models.identity.fingerprint` of a checkpoint's model without loading it, a megabyte at a time."""

import contextlib
import functools
import time

import torch
import xxhash
from transformers import AutoConfig

from kvfold.models.identity.digests import digest_json, digest_tensor
from kvfold.models.identity.fingerprint import configuration_of, weights_fingerprint
from kvfold.models.loading import fetch
from kvfold.tools.offline.checkpoint import Checkpoint, Weight
from kvfold.tools.offline.skeleton import build_skeleton, locate
from kvfold.utils.errors import InputError, UnsupportedModelError
from kvfold.utils.paths import cache_directory, replacing

# A write this soon after the last one may leave a file's times as they are.
_SETTLED_SECONDS = 2.0

_Source = Weight | str
"""Where a tensor's bytes lie, or their digest."""
_Entries = dict[str, tuple[torch.dtype, tuple[int, ...], _Source]]


def checkpoint_fingerprint(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, str]:
    """Covers every byte of the weights, and the config.

    It equals the fingerprint of the model loaded in `dtype`. Where loading would compute the weights, as it does from
    quantised ones, it is that of the tensors as they are stored.
    """
    entries: _Entries = {}
    try:
        model = build_skeleton(checkpoint.name, dtype)
        located, configuration = locate(model, checkpoint), configuration_of(model)
        for name, tensor in model.state_dict().items():
            entries[name] = tensor.dtype, tuple(tensor.shape), located.get(name) or digest_tensor(tensor) or ""
    except UnsupportedModelError:
        settings = fetch(AutoConfig, checkpoint.name, "configuration").to_diff_dict()
        configuration = digest_json({**settings, "transformers_version": None})
        entries = {
            f"{name}:{stored.dtype}": (torch.uint8, stored.shape, Weight((stored.as_bytes(),), (stored.nbytes,)))
            for name, stored in checkpoint.tensors.items()
        }
    name = str(dtype).removeprefix("torch.")
    return {"weights": _remembered_weights(checkpoint, entries), "configuration": configuration, "dtype": name}


def _remembered_weights(checkpoint: Checkpoint, entries: _Entries) -> str:
    """Any write to a file changes its ctime, which no program can set back, so the note cannot outlive its bytes."""
    stamps = {
        file: [status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        for file, status in checkpoint.stamps.items()
    }

    def place(source: _Source) -> object:
        return source if isinstance(source, str) else [[stamps[part.file], part.offset] for part in source.parts]

    key = digest_json({name: [dtype, shape, place(source)] for name, (dtype, shape, source) in entries.items()})
    note = cache_directory() / "checkpoint-fingerprints-v1" / key
    with contextlib.suppress(OSError, ValueError):
        if len(known := note.read_text()) == len(key):
            return known
    is_settled = all(time.time() - status.st_ctime >= _SETTLED_SECONDS for status in checkpoint.stamps.values())
    result = _hashed_weights(checkpoint, entries)
    checkpoint.check_unchanged()
    if is_settled:
        with contextlib.suppress(OSError, InputError):  # it only saves time
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with replacing(note) as file:
                file.write(result.encode())
    return result


def _hashed_weights(checkpoint: Checkpoint, entries: _Entries) -> str:
    @functools.cache  # tied names are read once
    def digest(source: _Source, dtype: torch.dtype) -> str:
        if isinstance(source, str):
            return source
        state = xxhash.xxh3_128()
        for chunk in checkpoint.chunks(source):
            state.update(chunk.to(dtype).view(torch.uint8).numpy().data)
        return state.hexdigest()

    return weights_fingerprint(
        {name: (dtype, shape, digest(source, dtype)) for name, (dtype, shape, source) in entries.items()}
    )
