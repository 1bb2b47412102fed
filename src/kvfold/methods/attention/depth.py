"""Mixture-of-Depths (arXiv 2404.02258), for the attention of a frozen model as in Router-Tuning (arXiv 2410.13184)."""

from dataclasses import dataclass

from kvfold.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class Depth(Method):
    """In the deeper layers, a router lets some tokens pass attention by. They leave no keys or values there."""

    name = "depth"
    axis = "routing"

    skip: float = 0.25
    """The share of tokens, over all routed layers, on text like that of the calibration."""

    def check(self) -> None:
        self._require("skip", 0 <= self.skip < 1, "from 0 to below 1")

    @property
    def calibrated_as(self) -> str:
        return f"depth(skip={self.skip})"
