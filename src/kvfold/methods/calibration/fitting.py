"""Small numerical tools for `calibrate` hooks. Importing them needs no torch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from kvfold.methods.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

SINK_TOKENS = 4
"""The first tokens are attention sinks. They are unlike all others, so fits leave them out."""


class Sums(dict[str, "Tensor"]):
    """Running totals by name."""

    def add(self, **terms: Tensor) -> None:
        """Add each term, in float64, to the total of its name."""
        for name, term in terms.items():
            self[name] = self.get(name, 0) + term.double()


def principal_axes(moments: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues and the eigenvectors, the largest first."""
    values, vectors = torch.linalg.eigh(moments)
    return values.flip(-1).clamp(min=0), vectors.flip(-1)


@contextlib.contextmanager
def hooked(handles: Iterable[torch.utils.hooks.RemovableHandle]) -> Iterator[None]:
    """Remove these hooks at the end of the block."""
    with contextlib.ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        yield


def descend(parameters: Iterable[Tensor], loss_at: Callable[[int], Tensor], steps: int, rate: float) -> None:
    """Train the parameters in place by Adam, with a short warm-up and a linear decay."""
    leaves = [parameter.requires_grad_() for parameter in parameters]
    optimiser = torch.optim.Adam(leaves, betas=(0.9, 0.98), eps=1e-12)
    with torch.enable_grad():
        for step in range(steps):
            optimiser.param_groups[0]["lr"] = rate * min((step + 1) / 10, 1 - step / steps)
            optimiser.zero_grad()
            torch.autograd.backward(loss_at(step))
            optimiser.step()
    for leaf in leaves:
        leaf.requires_grad_(False)


def ridge(inputs: Tensor, targets: Tensor, strength: float = 0.01) -> Tensor:
    """Regress [..., samples] on [..., samples, inputs]. Return the weights, and last the intercept."""
    means, spreads = inputs.mean(-2, keepdim=True), spread_of(inputs - inputs.mean(-2, keepdim=True))
    scaled, centre = (inputs - means) / spreads, targets.mean(-1, keepdim=True)
    gram = scaled.mT @ scaled + strength * inputs.shape[-2] * torch.eye(inputs.shape[-1], device=inputs.device)
    weights: Tensor = torch.linalg.solve(gram, scaled.mT @ (targets - centre).unsqueeze(-1)) / spreads.mT
    return torch.cat([weights[..., 0], centre - (means @ weights)[..., 0]], dim=-1)


def spread_of(vectors: Tensor) -> Tensor:
    """Return [..., 1, channels]: the root mean square, floored so that a quiet channel's noise is not magnified."""
    spreads = vectors.square().mean(-2, keepdim=True).sqrt()
    return spreads.maximum(0.3 * spreads.mean(-1, keepdim=True)).clamp(min=1e-6)
