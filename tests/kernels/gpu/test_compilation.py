"""What the compiler makes of the kernels, in a process without the interpreter."""

import json
import runpy
import subprocess
import sys

import pytest
import torch
from support import ROOT

BENCHMARKS = ROOT / "benchmarks"
CASES = "q4", "offload", "h2o, a prompt", "recall", "quest"
WITH_PRODUCTS = {"attend_to_pages", "attend_to_rest", "attend_to_chosen", "scan_sketches", "scan_boxes", "score_keys"}
SHARED_BYTES = {80: 99 << 10, 90: 227 << 10}  # of a block; sm_80's code also runs on cards with less than an A100


def compiled(target, *cases):
    command = [sys.executable, BENCHMARKS / "gpu_compile.py", "--json", f"--target={target}"]
    return json.loads(subprocess.check_output([*command, *(f"--case={case}" for case in cases)]))


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("target", [80, 90])
def test_kernels_use_tensor_cores_and_spill_nothing(target):
    kernels = compiled(target, *CASES)
    assert {kernel["kernel"] for kernel in kernels} == WITH_PRODUCTS | {
        "merge_slots",
        "pack_rows",
        "copy_rows",
        "fetch_pages",
    }
    for kernel in kernels:
        assert not kernel["spilled_bytes"], kernel
        assert kernel["shared_bytes"] <= SHARED_BYTES[target], kernel
        assert bool(kernel["tensor_core_instructions"]) == (kernel["kernel"] in WITH_PRODUCTS), kernel


@pytest.mark.slow
def test_the_widest_float32_heads_fit_in_shared_memory():
    assert max(kernel["shared_bytes"] for kernel in compiled(80, "float32, latent")) <= SHARED_BYTES[80]


@pytest.mark.usefixtures("gpu")
def test_the_benchmark_prints_what_it_had_when_a_case_fails(monkeypatch, capsys):
    main = runpy.run_path(BENCHMARKS / "gpu.py")["main"]
    measure = main.__globals__["measure"]

    def failing(tokens, *others):
        if tokens == 300:
            raise RuntimeError("CUDA error")
        if tokens == 200:
            raise torch.OutOfMemoryError
        return measure(tokens, *others)

    main.__globals__.update(measure=failing, RECIPES=["exact"], TARGET_CASE=(20, 1), EVICTING_BYTES=1024)
    monkeypatch.setattr(sys, "argv", ["gpu.py", "--tokens", "20", "200", "300", "--batch=1", "--turns=1"])
    with pytest.raises(RuntimeError, match="1 x 300 tokens"):
        main()
    output = capsys.readouterr().out
    assert all(text in output for text in ("| 1 x 20 |", "exact's target", "1 x 200 tokens did not fit"))


def test_the_benchmark_compares_like_with_like():
    rows = runpy.run_path(BENCHMARKS / "gpu.py")["measure"](
        300, 2, torch.device("cuda" if torch.cuda.is_available() else "cpu"), 1
    )
    errors = [row["error"] for row in rows]
    assert errors == sorted(errors)
    assert errors[1] < 0.02
