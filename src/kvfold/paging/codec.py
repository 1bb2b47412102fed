"""Uniform quantisation: turns rows of floats into rows of packed codes, and back.

An encoded row is int16: its groups' float16 scales, their zeros, then its codes. In each block of 16 codes, code c
is in word `c % bits`, at bit `bits * (c // bits)`.
"""

import torch
from torch import Tensor

from kvfold.paging.layout import CODE_BLOCK, PageFormat

_HALF_MAX = torch.finfo(torch.float16).max
LARGEST = _HALF_MAX / 2
"""The largest magnitude that a cache narrows to float16. The margin lets a key be rotated, or taken from an offset."""
SMALLEST_NORMAL = torch.finfo(torch.float16).smallest_normal
HALF_SUBNORMAL_STEP = 2.0**-25
TINY = 1e-20
FITTING_ROUNDS = 3


def saturate(elements: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`, without overflowing to infinity."""
    if dtype == torch.float16 and elements.dtype != dtype:
        elements = elements.float().clamp(-_HALF_MAX, _HALF_MAX)
    return elements.to(dtype)


def round_scales(scales: Tensor) -> Tensor:
    """Converts to float16. A subnormal scale has few digits, so it is rounded up, or the top codes would fall short."""
    return saturate(torch.where(scales < SMALLEST_NORMAL, scales + HALF_SUBNORMAL_STEP, scales), torch.float16)


def _fitted(groups: Tensor, scales: Tensor, zeros: Tensor, max_code: int) -> tuple[Tensor, Tensor]:
    """Refine scales and zeros by alternating rounding and least squares. Neither step can raise the error."""
    mean = groups.mean(-1, keepdim=True)
    centred, middle = groups - mean, (mean - zeros) / scales.clamp(min=TINY)
    for _ in range(FITTING_ROUNDS):
        codes = torch.addcdiv(middle, centred, scales.clamp(min=TINY)).round_().clamp_(0, max_code)
        middle = codes.mean(-1, keepdim=True)
        codes.sub_(middle)
        scales = (torch.linalg.vecdot(codes, centred) / torch.linalg.vecdot(codes, codes).clamp(min=TINY)).unsqueeze(-1)
    return scales, mean - scales * middle


def encode(elements: Tensor, page: PageFormat, *, fitted: bool = False) -> Tensor:
    """Quantise and pack [rows, columns] into encoded rows. Rows of a plain page are returned as they are."""
    if not page.is_packed:
        return elements
    max_code = 2**page.bits - 1
    groups = elements.float().clamp(-_HALF_MAX, _HALF_MAX).unflatten(1, (-1, page.group))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales, zeros = (
        _fitted(groups, (high - low) / max_code, low, max_code) if fitted else ((high - low) / max_code, low)
    )
    scales, zeros = round_scales(scales), saturate(zeros, torch.float16)
    # Against the scale and zero as stored, so that their rounding does not add to the error.
    codes = groups.sub_(zeros).div_(torch.where(scales > 0, scales, 1.0)).round_().clamp_(0, max_code)
    planes = codes.reshape(len(elements), -1, CODE_BLOCK // page.bits, page.bits).unbind(2)
    words = planes[0].clone()
    for index, plane in enumerate(planes[1:], 1):
        words.add_(plane, alpha=2 ** (page.bits * index))
    fields = scales.view(torch.int16), zeros.view(torch.int16), words.int().short()
    return torch.cat([field.flatten(1) for field in fields], dim=1)


def decode(encoded: Tensor, page: PageFormat) -> Tensor:
    """Dequantise encoded rows to float32 [rows, columns]. Rows of a plain page are returned as they are."""
    if not page.is_packed:
        return encoded
    groups = page.shape[1] // page.group
    scales, zeros = encoded[:, : 2 * groups].view(torch.float16).float().unsqueeze(-1).split(groups, dim=1)
    shifts = torch.arange(0, 16, page.bits, dtype=torch.int16, device=encoded.device).unsqueeze(1)
    codes = encoded[:, 2 * groups :].unflatten(1, (-1, 1, page.bits)) >> shifts & 2**page.bits - 1
    return torch.addcmul(zeros, codes.reshape(len(encoded), groups, page.group), scales).flatten(1)


def fit_frame(keys: Tensor) -> Tensor:
    """Return [2, head_dim]: an offset and a scale that even out each channel of keys [tokens, head_dim]."""
    keys = keys.float()
    spread = keys.std(0, correction=0)
    # A channel that has been quiet so far may not stay so, and would then take its whole row's range.
    floor = spread.mean().clamp(min=1e-3) / 2
    # With no scale below 1, no later key can leave float16's range. A power of two changes none of the codes.
    lift = floor.log2().floor().clamp(max=0).neg().exp2()
    return torch.stack([keys.mean(0), torch.maximum(spread, floor) * lift])
