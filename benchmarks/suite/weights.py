"""What the 1.7B model loses with quantised weights and 8-bit activations, beside llama.cpp. The caches lose nothing."""

import tempfile
from pathlib import Path

import torch
from torch import Tensor

import kvfold
from benchmarks.llama_peer.client import Context, Setting, Worker
from benchmarks.record import LARGE, Inputs, Json, Record, timed
from benchmarks.suite.llama_cpp import PEER_WEIGHTS
from benchmarks.tables import kl_text, mean_kl, table
from kvfold.models.weights.narrow import distinct_weights
from kvfold.tools.evaluation import bench
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text

PASSAGES, PASSAGE_TOKENS = 8, 256
CALIBRATED = "kvfold `q4`, calibrated"


class Losses:
    def __init__(self, inputs: Inputs) -> None:
        model, tokenizer = kvfold.load_model(LARGE), kvfold.load_tokenizer(LARGE)
        self._passages = bench.passages(model, tokenizer, read_text(inputs.text), 8 * PASSAGES, PASSAGE_TOKENS)[::8]
        self._expected, self._worker = self._logits(model), Worker()

    def _logits(self, model: torch.nn.Module) -> Tensor:
        return torch.cat([model(ids[None], cache=kvfold.Cache(model)).logits[0] for ids in self._passages])

    def _result(self, size: int, logits: Tensor) -> Json:
        kl, agreement, _ = bench.differences_between(self._expected, logits).T
        return {"bytes": size, "kl_by_16": kl.view(-1, 16).mean(1).tolist(), "top1": float(agreement.mean())}

    def own(self, weights: str | Path) -> Json:
        model = kvfold.load_model(LARGE, weights=weights)
        return self._result(sum(weight.nbytes for weight in distinct_weights(model)), self._logits(model))

    def calibrated(self) -> Json:
        with tempfile.TemporaryDirectory() as folder:
            path, seconds = timed(lambda: kvfold.calibrate_weights(LARGE, Path(folder, "q4.safetensors")))
            return self.own(path) | {"calibration_s": seconds}

    def peer(self, kind: str) -> Json:
        with Context(self._worker, LARGE, Setting(kind, flash=False), 1, PASSAGE_TOKENS) as peer:
            return self._result(peer.path.stat().st_size, torch.cat([peer.logits(ids) for ids in self._passages]))


def measure(record: Record, inputs: Inputs) -> None:
    losses = Losses(inputs)
    record.keep(CALIBRATED, losses.calibrated)
    for weights, kinds in PEER_WEIGHTS.items():
        record.keep(f"kvfold `{weights}`", losses.own, weights)
        for kind in kinds:
            record.keep(f"llama.cpp {kind}", losses.peer, kind)


def tables(measured: Json) -> dict[str, str]:
    rows = [
        [name, format_size(result["bytes"]), kl_text(mean_kl(result["kl_by_16"])), f"{result['top1']:.1%}"]
        for name, result in measured.items()
    ]
    note = f"The calibration takes {measured[CALIBRATED]['calibration_s']:.0f} s."
    return {"weights": f"{table(['Weights', 'Size', 'KL (95% interval)', 'Same top token'], rows)}\n\n{note}"}
