"""Parts that change the basis in which keys and values are stored. Their arithmetic is in `adapters/`."""

from dataclasses import dataclass

from kvfold.methods.base import Method
from kvfold.paging.layout import MAX_WIDTH


@dataclass(frozen=True, kw_only=True)
class Smooth(Method):
    """SmoothAttention, from QServe (arXiv 2405.04532): large key channels are scaled down, and their queries up."""

    name = axis = "smooth"

    alpha: float = 0.5
    centre: bool = True
    """Also subtracts each head's mean key, which softmax does not notice."""

    def check(self) -> None:
        self._require("alpha", 0 <= self.alpha <= 1, "from 0 to 1")

    @property
    def calibrated_as(self) -> str:
        return "smooth"


@dataclass(frozen=True, kw_only=True)
class Rotate(Method):
    """A Hadamard matrix spreads large channels over all, as in QuaRot (arXiv 2404.00456)."""

    name = axis = "rotate"


@dataclass(frozen=True, kw_only=True)
class MLA(Method):
    """Multi-head latent attention. With a rank, a trained model is converted as in TransMLA (arXiv 2502.07864)."""

    name = "mla"
    axis = "latent"

    rank: int | None = None
    """The numbers of a token's latent in each layer."""
    rope: int | None = None
    """The key channels that keep their rotary embedding. By default, as many as one head has."""
    fold: int | None = None
    """How many neighbouring frequencies count as one. By default, the fewest that `rope` allows."""

    def check(self) -> None:
        for option in ("rank", "rope", "fold"):
            self._require(option, getattr(self, option) in (None, *range(1, MAX_WIDTH + 1)), f"from 1 to {MAX_WIDTH}")
        self._require("rank", bool(self.rank or not (self.rope or self.fold)), "given with rope and fold")

    @property
    def calibrated_as(self) -> str | None:
        return str(self) if self.rank else None
