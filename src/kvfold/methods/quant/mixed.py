"""Our own format, which spends its bits where calibration shows that errors change the model's predictions."""

from dataclasses import dataclass

from kvfold.methods.quant.coded import CodedFormat


@dataclass(frozen=True, kw_only=True)
class Mixed(CodedFormat):
    name = "mixed"

    bits: float = 3.0
    """The mean over all layers' keys and values. A scale for each token of a head comes on top."""
    sinks: int = 4
    recent: int = 32

    def check(self) -> None:
        self._require("bits", 0.5 <= self.bits <= 7, "from 0.5 to 7")

    @property
    def calibrated_as(self) -> str:
        return "mixed"

    def token_bytes(self, heads: int, width: int, *, are_keys: bool) -> float:
        return heads * (self.bits * width / 8 + 2)
