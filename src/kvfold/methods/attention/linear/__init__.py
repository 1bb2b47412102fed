"""`linear`: softmax on sinks and a window, and linear attention on the rest, after LoLCATs.

The state may decay as in RetNet, or be split by age as in Log-Linear Attention. This file has the method and needs no
torch. `forms.py` has the arithmetic of the state, `state.py` its cache and attention, and `fitting.py` its training.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.attention.band import BandMethod, attend_to_band
from kvfold.methods.attention.base import AttentionStep
from kvfold.methods.base import Method, Paper
from kvfold.paging.layout import MAX_TOKENS

if TYPE_CHECKING:
    from kvfold.kernels.backend import SparseAttend
    from kvfold.methods.attention.linear.state import ConvertedLayers
    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import KVCacheGroup, ModelContext
    from kvfold.paging.group_cache import GroupCache
    from kvfold.paging.pool import Pool

_TOLERATED_KL = 0.03  # the sum of what the converted layers lose, each alone


@dataclass(frozen=True, kw_only=True)
class Linear(BandMethod["ConvertedLayers"]):
    """A token that leaves the window is added to a state, and dropped."""

    name = "linear"
    papers = (
        Paper(
            "Linear attention",
            "2006.16236",
            "Katharopoulos et al.",
            "Transformers are RNNs: Fast Autoregressive Transformers with Linear Attention",
        ),
        Paper("LoLCATs", "2410.10254", "Zhang et al.", "LoLCATs: On Low-Rank Linearizing of Large Language Models"),
        Paper(
            "Hedgehog",
            "2402.04347",
            "Zhang et al.",
            "The Hedgehog & the Porcupine: Expressive Linear Attentions with Softmax Mimicry",
        ),
        Paper(
            "RetNet",
            "2307.08621",
            "Sun et al.",
            "Retentive Network: A Successor to Transformer for Large Language Models",
            recipe="linear(kind=retention)",
            aliases=("Retention",),
        ),
        Paper(
            "Log-Linear Attention",
            "2506.04761",
            "Guo et al.",
            "Log-Linear Attention",
            recipe="linear(kind=log)",
            aliases=("Log-Linear",),
        ),
    )
    is_experimental = True
    calibration_cost = 400
    undoes_rotary = True

    kind: str = "plain"
    window: int = 64
    """The keys in a query's window, counting the token itself."""
    layers: int | str = "tolerant"
    """How many are converted, from the one that loses least: a number, `all`, or those that lose little."""
    prefix: int = 4
    """The first tokens stay in softmax."""
    features: int = 16

    def check(self) -> None:
        self.require("kind", self.kind in ("plain", "retention", "log"), "plain, retention or log")
        self.require("window", 1 <= self.window <= MAX_TOKENS, f"from 1 to {MAX_TOKENS}")
        is_known = self.layers >= 0 if isinstance(self.layers, int) else self.layers in ("all", "tolerant")
        self.require("layers", is_known, "a number from 0 up, all or tolerant")
        self.require("prefix", 0 <= self.prefix <= MAX_TOKENS, f"from 0 to {MAX_TOKENS}")
        self.require("features", 2 <= self.features <= 256 and self.features % 2 == 0, "even, and from 2 to 256")

    def conflict(self, other: Method) -> str | None:
        return "its maps are fitted to the model's own keys" if other.changes_basis else super().conflict(other)

    @property
    def band(self) -> tuple[int, int]:
        return self.prefix, self.window - 1

    @property
    def most_tokens(self) -> int | None:
        # Which layers it converts is in its calibration, so all count in full unless it converts all.
        return super().most_tokens if self.layers == "all" else None

    def bind(self, model: ModelContext) -> tuple[list[int], ConvertedLayers]:
        from kvfold.methods.attention.linear.state import ConvertedLayers, Maps

        model.check_fixed_rotary(self)
        converted = self._converted({layer: float(model.fitted(self, layer, "loss", 1)) for layer in model.full_layers})
        maps = {
            layer: Maps(**model.fitted_tensors(self, layer, Maps.shapes(self, model.spec.layers[layer])))
            for layer in converted
        }
        return converted, ConvertedLayers(self, maps, model.rotaries)

    def _converted(self, losses: dict[int, float]) -> list[int]:
        ranked = sorted(losses, key=losses.__getitem__)
        if isinstance(self.layers, int):
            return ranked[: self.layers]
        tolerated = sum(total <= _TOLERATED_KL for total in itertools.accumulate(losses[layer] for layer in ranked))
        return ranked if self.layers == "all" else ranked[: max(tolerated, 1)]

    def make_group_cache(self, state: ConvertedLayers, pool: Pool, group: KVCacheGroup, rows: int) -> GroupCache:
        return state.make_group_cache(pool, group, rows)

    def wrap(self, attend: SparseAttend, step: AttentionStep[ConvertedLayers]) -> SparseAttend:
        return step.state.with_state(attend_to_band(attend, step), step)

    @property
    def calibrated_as(self) -> str:
        return f"linear(kind={self.kind}, window={self.window}, features={self.features})"

    def calibrate(self, context: CalibrationContext) -> Fit:
        from kvfold.methods.attention.linear.fitting import fit_linear

        return fit_linear(self, context)
