"""The contract of an adapter."""

from abc import ABC, abstractmethod

from torch import Tensor

from kvfold.models.probe import LayerShape
from kvfold.paging.codec import saturate


class Adapter(ABC):
    shape: LayerShape
    """Of what it gives."""
    needs_positions = False

    @abstractmethod
    def inward(
        self, queries: Tensor, keys: Tensor, values: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Each is [rows, heads, tokens, width], and positions are [rows, 1, tokens]."""

    @abstractmethod
    def outward(self, output: Tensor) -> Tensor:
        """From and to [rows, tokens, query heads, width]."""


def times(vectors: Tensor, matrices: Tensor | None) -> Tensor:
    """[rows, heads, tokens, a] times [n, a, b], where consecutive heads share a matrix. The dtype stays."""
    if matrices is None:
        return vectors
    rows, heads, tokens, width = vectors.shape
    if rows == 1 and vectors.dtype == matrices.dtype:  # the same in fewer calls, which shows in a decode step
        return vectors.reshape(len(matrices), -1, width).bmm(matrices).view(1, heads, tokens, -1)
    grouped = vectors.to(matrices.dtype).transpose(0, 1).reshape(len(matrices), -1, width)
    return saturate(grouped.bmm(matrices).view(heads, rows, tokens, -1).transpose(0, 1), vectors.dtype)


def output_times(output: Tensor, matrices: Tensor | None) -> Tensor:
    return output if matrices is None else times(output.transpose(1, 2), matrices).transpose(1, 2)
