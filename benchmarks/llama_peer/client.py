"""llama.cpp as a benchmark's contender. It runs in a process of its own, and only its own calls are timed."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import huggingface_hub
import numpy as np
import torch
from torch import Tensor

PEER = Path(__file__).parents[2] / "build/llama"
PINNED = {"OMP_PROC_BIND": "true"}
"""Unless they are pinned, its spinning threads at times share a core, and take ten times as long."""


@dataclass(frozen=True)
class Setting:
    weights: str
    cache: str = "f16"
    flash: bool = True
    chunk: int = 512
    """How many of a prompt's tokens it prefills at once. That is its default."""

    def __str__(self) -> str:
        quantised = "cache" if self.cache == "f16" or self.flash else "keys"  # it refuses such values without flash
        chunk = f", chunks of {self.chunk}" * (self.chunk != Setting.chunk)
        return f"{self.weights}, {self.cache} {quantised}, {'flash' if self.flash else 'no flash'}{chunk}"


class Worker:
    def __init__(self) -> None:
        program = [PEER / "bin/python", Path(__file__).with_name("worker.py")]
        self._process = subprocess.Popen(
            program, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | PINNED
        )

    def __call__(self, function: str, **options: object) -> Any:
        print(json.dumps([function, options]), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())


def gguf_file(worker: Worker, model: str, weights: str) -> Path:
    """Return the model in a GGUF type such as F16 or Q4_K_M, as llama.cpp's own converter and quantiser write it."""
    if not (path := PEER / f"{Path(model).name}-{weights}.gguf").exists():
        unfinished = path.with_suffix(".part")
        if weights == "F16":
            folder = huggingface_hub.snapshot_download(
                model, allow_patterns=["*.json", "*.jinja", "model*.safetensors"]
            )
            options = "--outtype", "f16", "--outfile", unfinished
            subprocess.run([sys.executable, PEER / "source/convert_hf_to_gguf.py", folder, *options], check=True)
        else:
            worker("quantize", source=str(gguf_file(worker, model, "F16")), target=str(unfinished), kind=weights)
        unfinished.rename(path)
        os.sync()  # or the writes would go on while something is timed
    return path


class Context:
    def __init__(self, worker: Worker, model: str, setting: Setting, rows: int, tokens: int) -> None:
        self._worker, self._name, self.path = worker, str(setting), gguf_file(worker, model, setting.weights)
        sizes = {"rows": rows, "tokens": tokens, "threads": torch.get_num_threads(), "chunk": setting.chunk}
        worker("create", name=self._name, path=str(self.path), cache=setting.cache, flash=setting.flash, **sizes)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._worker("close", name=self._name)

    def prefill(self, ids: Tensor) -> tuple[float, int]:
        """Return the seconds, and the cache's bytes."""
        return self._worker("prefill", name=self._name, ids=ids.tolist())

    def fill(self, ids: Tensor, tokens: int) -> None:
        self._worker("fill", name=self._name, ids=ids.tolist(), tokens=tokens)

    def extend(self, ids: Tensor) -> float:
        return self._worker("extend", name=self._name, ids=ids.tolist())

    def logits(self, ids: Tensor) -> Tensor:
        self._worker("all_logits", name=self._name, ids=ids.tolist(), path=str(PEER / "logits.npy"))
        return torch.from_numpy(np.load(PEER / "logits.npy"))

    def decode(self, ids: Tensor) -> tuple[Tensor, float]:
        seconds = self._worker("decode", name=self._name, ids=ids.tolist(), path=str(PEER / "logits.npy"))
        return torch.from_numpy(np.load(PEER / "logits.npy")), seconds
