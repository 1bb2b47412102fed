"""Turns rows of numbers into rows of packed evenly spaced codes, and back.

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


def saturate(numbers: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts to `dtype`, without overflowing to infinity."""
    if dtype == torch.float16 and numbers.dtype != dtype:
        numbers = numbers.float().clamp(-_HALF_MAX, _HALF_MAX)
    return numbers.to(dtype)


def round_scales(scales: Tensor) -> Tensor:
    """Converts to float16. A subnormal scale has few digits, so it is rounded up, or the top codes would fall short."""
    return saturate(torch.where(scales < SMALLEST_NORMAL, scales + HALF_SUBNORMAL_STEP, scales), torch.float16)


def _fitted(groups: Tensor, scales: Tensor, zeros: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Takes turns at rounding and at least squares. Neither can raise the error, and the range usually narrows."""
    mean = groups.mean(-1, keepdim=True)
    centred, middle = groups - mean, (mean - zeros) / scales.clamp(min=TINY)
    for _ in range(FITTING_ROUNDS):
        codes = torch.addcdiv(middle, centred, scales.clamp(min=TINY)).round_().clamp_(0, top)
        middle = codes.mean(-1, keepdim=True)
        codes.sub_(middle)
        scales = (torch.linalg.vecdot(codes, centred) / torch.linalg.vecdot(codes, codes).clamp(min=TINY)).unsqueeze(-1)
    return scales, mean - scales * middle


def encode(numbers: Tensor, page: PageFormat, *, fitted: bool = False) -> Tensor:
    """[rows, columns] to encoded rows."""
    if not page.is_packed:
        return numbers
    top = 2**page.bits - 1
    groups = numbers.float().clamp(-_HALF_MAX, _HALF_MAX).unflatten(1, (-1, page.group))
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    scales, zeros = _fitted(groups, (high - low) / top, low, top) if fitted else ((high - low) / top, low)
    scales, zeros = round_scales(scales), saturate(zeros, torch.float16)
    # Against the scale and zero as stored, so that their rounding does not add to the error.
    codes = groups.sub_(zeros).div_(torch.where(scales > 0, scales, 1.0)).round_().clamp_(0, top)
    planes = codes.reshape(len(numbers), -1, CODE_BLOCK // page.bits, page.bits).unbind(2)
    words = planes[0].clone()
    for index, plane in enumerate(planes[1:], 1):
        words.add_(plane, alpha=2 ** (page.bits * index))
    fields = scales.view(torch.int16), zeros.view(torch.int16), words.int().short()
    return torch.cat([field.flatten(1) for field in fields], dim=1)


def decode(encoded: Tensor, page: PageFormat) -> Tensor:
    """Encoded rows to [rows, columns]: float32, or as they are for a plain page."""
    if not page.is_packed:
        return encoded
    groups = page.shape[1] // page.group
    scales, zeros = encoded[:, : 2 * groups].view(torch.float16).float().unsqueeze(-1).split(groups, dim=1)
    shifts = torch.arange(0, 16, page.bits, dtype=torch.int16, device=encoded.device).unsqueeze(1)
    codes = encoded[:, 2 * groups :].unflatten(1, (-1, 1, page.bits)) >> shifts & 2**page.bits - 1
    return torch.addcmul(zeros, codes.reshape(len(encoded), groups, page.group), scales).flatten(1)


def fit_frame(keys: Tensor) -> Tensor:
    """[2, width]: an offset and a scale for each channel of [tokens, width], that even the channels out."""
    keys = keys.float()
    spread = keys.std(0, correction=0)
    # A channel that has been quiet so far may not stay so, and would then take its whole row's range.
    floor = spread.mean().clamp(min=1e-3) / 2
    # With no scale below 1, no later key can leave float16's range. A power of two changes none of the codes.
    lift = floor.log2().floor().clamp(max=0).neg().exp2()
    return torch.stack([keys.mean(0), torch.maximum(spread, floor) * lift])
