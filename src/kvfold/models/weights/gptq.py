"""GPTQ (arXiv 2210.17323): measures each linear layer's inputs, so that the quantiser can offset one weight's error
with the weights that it has not rounded yet. csrc/isa/quantizer.hpp does the rounding.

It departs from the paper in two ways. The Hessian is kept only in blocks along its diagonal, so that those of all
layers fit in memory together. And their inputs come from one pass of the model as plain rounding quantises it.
"""

import contextlib
import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.models.probe import find_decoder
from kvfold.models.weights.formats import GROUP_INPUTS, WeightFormat
from kvfold.utils.errors import UnsupportedModelError

BLOCK_INPUTS = 1024
_DAMPING = 0.01
_SHARE_INPUTS = ("k_proj.weight", "v_proj.weight", "up_proj.weight")  # with the projection that runs before each


class _Hessian:
    """The sum of x xᵀ over a layer's inputs x, as diagonal blocks [blocks, block, block]."""

    def __init__(self, inputs: int) -> None:
        block_count = -(-inputs // BLOCK_INPUTS)
        block = -(-inputs // (block_count * GROUP_INPUTS)) * GROUP_INPUTS
        self.inputs, self.blocks = inputs, torch.zeros(block_count, block, block)

    def add(self, tokens: Tensor) -> None:
        block_count, block, _ = self.blocks.shape
        padded = functional.pad(tokens.reshape(-1, self.inputs), (0, block_count * block - self.inputs))
        columns = padded.view(-1, block_count, block).transpose(0, 1)
        self.blocks.baddbmm_(columns.mT, columns)

    def to_feedback(self, is_rotated: bool) -> Tensor:
        """Replace each block by the upper Cholesky factor of its inverse, and return them as [inputs, block]."""
        typical = self.blocks.diagonal(dim1=1, dim2=2).flatten()[: self.inputs].median()
        for block in self.blocks:
            hessian = block.double() / max(float(typical), 1e-20)
            hessian = _rotated(_rotated(hessian).T) if is_rotated else hessian
            # The median, since a few massive activations make the mean so large that its damping drowns the rest.
            hessian.diagonal().add_(_DAMPING + 1e-7 * float(hessian.diagonal().max()))
            lower = torch.linalg.cholesky(hessian.flip(0, 1))
            identity = torch.eye(len(block), dtype=torch.float64)
            block.copy_(torch.linalg.solve_triangular(lower.flip(0, 1), identity, upper=True))
        return self.blocks.flatten(0, 1)[: self.inputs]


@functools.cache
def _hadamard() -> Tensor:
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float64) / 2**0.5
    return functools.reduce(torch.kron, [pair] * (GROUP_INPUTS.bit_length() - 1))


def _rotated(rows: Tensor) -> Tensor:
    return (rows.reshape(len(rows), -1, GROUP_INPUTS) @ _hadamard()).flatten(1)


@torch.no_grad()
def measure_feedback(
    model: torch.nn.Module,
    formats: Mapping[str, WeightFormat],
    passages: Tensor,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> dict[str, Tensor]:
    """Run token ids [passages, tokens], and return the quantiser's feedback for the decoder's layers in `formats`."""
    decoder = find_decoder(model)
    linears = {module for module in decoder.modules() if type(module) is torch.nn.Linear}
    hessians: dict[str, _Hessian] = {}
    latest: list[tuple[Tensor, _Hessian]] = []

    def record(name: str, module: torch.nn.Module, arguments: tuple[Tensor, ...]) -> None:
        tokens = arguments[0]
        if latest and latest[0][0] is tokens:  # the query, key and value projections share their input
            hessians[name] = latest[0][1]
            return
        if name not in hessians:
            hessians[name] = _Hessian(tokens.shape[-1])
        hessians[name].add(tokens)
        latest[:] = [(tokens, hessians[name])]

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            if module in linears and (name := f"{path}.weight") in formats:
                hooks.enter_context(module.register_forward_pre_hook(functools.partial(record, name)))
        for done, passage in enumerate(passages):
            on_progress(done, len(passages))
            decoder(input_ids=passage[None], use_cache=False)
    factors: dict[_Hessian, Tensor] = {}
    for name, hessian in hessians.items():
        if not hessian.blocks.isfinite().all():
            raise UnsupportedModelError(f"The inputs of {name} are not finite, so the model cannot be calibrated.")
        if hessian not in factors:
            factors[hessian] = hessian.to_feedback(formats[name].is_rotated)
    on_progress(len(passages), len(passages))
    return {name: factors[hessian] for name, hessian in hessians.items()}


def feedback_bytes(skeleton: torch.nn.Module, formats: Mapping[str, WeightFormat]) -> int:
    """Return about the memory that `measure_feedback` takes for its Hessians. The model may be on the meta device."""
    linears = {module for module in find_decoder(skeleton).modules() if type(module) is torch.nn.Linear}
    with torch.device("meta"):
        return sum(
            _Hessian(module.in_features).blocks.nbytes
            for path, module in skeleton.named_modules()
            if module in linears and (name := f"{path}.weight") in formats and not name.endswith(_SHARE_INPUTS)
        )
