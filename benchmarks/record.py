"""A benchmark's raw results, as JSON beside the hardware, the versions and the commit that gave them."""

import hashlib
import json
import platform
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch

from kvfold.cli.output import note
from kvfold.kernels.choice import choose_backend
from kvfold.tools.evaluation.machine import processor

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks/results"
WORK = ROOT / "build/benchmarks"
PLANNER_LOSSES = "src/kvfold/tools/planning/measured.json"
LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
_PRODUCT = "src", "csrc", "CMakeLists.txt", f":!{PLANNER_LOSSES}"

Json = dict[str, Any]
Result = TypeVar("Result")


@dataclass(frozen=True)
class Inputs:
    text: Path
    questions: Path
    trace: Path


def timed(work: Callable[[], Result]) -> tuple[Result, float]:
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def current_environment(inputs: Inputs) -> Json:
    """The commit is the last one that changed the package, so that committing results does not outdate them."""

    def git(*words: str) -> str:
        return subprocess.check_output(["git", *words, "--", *_PRODUCT], cwd=ROOT, text=True).strip()

    if git("status", "--porcelain"):
        raise SystemExit("Commit the changes to src/ and csrc/ first, since the results name their commit.")
    return {
        "commit": git("log", "-1", "--format=%H")[:10],
        "processor": processor(),
        "kernel": choose_backend(torch.device("cpu")).name,
        "threads": torch.get_num_threads(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {
            "Python": platform.python_version(),
            **{package: metadata.version(package) for package in ("torch", "transformers", "accelerate")},
        },
        "inputs_sha256": {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in vars(inputs).items()},
    }


class Record:
    """Results from another environment are not taken over, and the first new result replaces their file."""

    def __init__(self, name: str, environment: Json, folder: Path = RESULTS) -> None:
        self._path = folder / f"{name}.json"
        self._content = json.loads(self._path.read_text()) if self._path.exists() else {}
        if self._content.get("environment") != environment:
            self._content = {"environment": environment, "is_complete": False, "measured": {}}

    @property
    def is_complete(self) -> bool:
        return bool(self._content["is_complete"])

    def keep(self, key: str, measure: Callable[..., Any], *arguments: Any) -> None:
        """Call `measure` and save what it returns, unless an earlier run has."""
        if key not in self._content["measured"]:
            self._content["measured"][key], seconds = timed(lambda: measure(*arguments))
            self._save()
            note(f"{self._path.stem}: {key} took {seconds:.0f} s")

    def complete(self) -> None:
        self._content["is_complete"] = True
        self._save()

    def _save(self) -> None:
        rounded = json.loads(json.dumps(self._content), parse_float=lambda text: float(f"{float(text):.5g}"))
        measured = rounded.pop("measured")  # a line for each result
        lines = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in measured.items())
        text = json.dumps(rounded, indent=1).removesuffix("\n}") + f',\n "measured": {{\n{lines}\n }}\n}}\n'
        (unfinished := self._path.with_suffix(".part")).write_text(text)
        unfinished.replace(self._path)
