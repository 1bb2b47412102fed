"""Hashes of tensors and settings. `digest_tensor` and `digest_json` are part of the stored formats."""

import json

import torch
import xxhash
from torch import Tensor

_WIDENED_AT_ONCE = 1 << 15  # few enough to stay in the CPU's cache, and on one thread
_FOLD_BYTES = 8192


def digest_json(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True, default=str).encode())


def digest_tensor(tensor: Tensor, dtype: torch.dtype | None = None) -> str | None:
    """Hash the tensor's bytes, converted to `dtype` if given. Returns None if it has none, as on the meta device."""
    try:
        flat, digest = tensor.detach().cpu().contiguous().view(-1), xxhash.xxh3_128()
        for part in [flat] if dtype in (None, flat.dtype) else flat.split(_WIDENED_AT_ONCE):
            digest.update(part.to(dtype or flat.dtype).view(torch.uint8).numpy().data)
        return digest.hexdigest()
    except (RuntimeError, TypeError, NotImplementedError):
        return None


def digest_in_place(tensor: Tensor) -> str | None:
    """Hash every byte at the speed of the tensor's own memory. On a CPU, this is `digest_tensor`.

    A GPU's weights would take seconds to copy, so the GPU folds them into sums of rows and of columns.
    """
    if tensor.device.type != "cuda" or not tensor.is_contiguous():
        return digest_tensor(tensor)
    try:
        data = tensor.detach().view(-1).view(torch.uint8)
        folded = len(data) // _FOLD_BYTES * _FOLD_BYTES
        words = data[:folded].view(torch.int64).view(-1, _FOLD_BYTES // 8)
        return digest_tensor(torch.cat([torch.cat([words.sum(0), words.sum(1)]).view(torch.uint8), data[folded:]]))
    except (RuntimeError, NotImplementedError):  # unaligned, or a quantised subclass
        return digest_tensor(tensor)
