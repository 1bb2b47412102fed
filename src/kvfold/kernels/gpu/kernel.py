"""The Triton kernels, behind the contract in `plan.py`."""

from kvfold.kernels.backend import AttentionBackend
from kvfold.kernels.gpu.packing import write
from kvfold.kernels.gpu.scores import attention_scores
from kvfold.kernels.gpu.step import Step
from kvfold.paging.layout import Layouts

_WIDEST = 512


def _reads(layouts: Layouts) -> bool:
    keys, values = (side.body for side in layouts)
    is_alike = keys.is_packed == values.is_packed and (keys.is_packed or keys.kind == values.kind)
    return is_alike and not keys.is_coded and max(keys.width, values.width) <= _WIDEST


TRITON = AttentionBackend("triton", Step, attention_scores, write=write, reads=_reads)
