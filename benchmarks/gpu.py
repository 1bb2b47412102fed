"""Decode attention on Llama-3-8B's shape, beside PyTorch's fused 16-bit attention. It downloads nothing.

python benchmarks/gpu.py [--device cuda:1] [--peak-gb-s 3350]
"""

import argparse
import functools
import itertools
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import kvfold
from kvfold.cli.output import print_table
from kvfold.kernels.choice import choose_backend
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.layout import HeadShape
from kvfold.paging.pool import Pool
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.devices.choice import choose_device
from kvfold.utils.devices.copies import synchronize

KV_HEADS, GROUP, HEAD_DIM, DTYPE = 8, 4, 128, torch.bfloat16
RECIPES = "exact", "q8", "q4", "q2"
BACKENDS = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
TARGET_CASE, TARGET_SPEEDS, TARGET_SHARE = (32768, 8), {"q4": 2.5, "exact": 0.9}, 0.6
EVICTING_BYTES = 256 << 20  # more than any L2 cache, which in a model the other layers would have filled


def seconds(calls: dict[str, Callable[[], object]], device: torch.device, turns: int) -> dict[str, float]:
    """The median on the device's own clock. Emptying the L2 cache before each call also lets the host get ahead."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    evicting = torch.empty(EVICTING_BYTES * (device.type == "cuda"), dtype=torch.uint8, device=device)
    for _, (name, call) in itertools.product(range(turns), calls.items()):
        if device.type != "cuda":
            began = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - began)
            continue
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for _ in range(4):
            evicting.sum(dtype=torch.uint8)  # by reading, so that nothing is left to be written back
        begin.record()
        call()
        end.record()
        end.synchronize()
        times[name].append(begin.elapsed_time(end) / 1000)
    return {name: statistics.median(runs) for name, runs in times.items()}


def host_seconds(call: Callable[[], object], device: torch.device, turns: int) -> float:
    synchronize(device)
    began = time.perf_counter()
    for _ in range(turns):
        call()
    return (time.perf_counter() - began) / turns


def fused(backend: SDPBackend, *inputs: torch.Tensor, is_folded: bool) -> torch.Tensor:
    """`is_folded` puts a group's queries on the axis of tokens. The result keeps that shape, as undoing it may copy."""
    queries, keys, values = inputs
    with sdpa_kernel(backend):
        shaped = queries.view(len(queries), KV_HEADS, GROUP, HEAD_DIM) if is_folded else queries
        return scaled_dot_product_attention(shaped, keys, values, enable_gqa=not is_folded)


def peers(*inputs: torch.Tensor) -> dict[str, Callable[[], torch.Tensor]]:
    """Every fused way that runs here."""
    calls = {}
    for backend, is_folded in itertools.product(BACKENDS, (False, True)):
        call = functools.partial(fused, backend, *inputs, is_folded=is_folded)
        with warnings.catch_warnings(action="ignore"):
            try:
                call()
            except torch.OutOfMemoryError:
                raise  # a slower peer would flatter us
            except RuntimeError:
                continue
        calls[backend.name.partition("_")[0].lower() + ", folded" * is_folded] = call
    return calls


def measure(tokens: int, batch: int, device: torch.device, turns: int) -> list[dict]:
    backend, rows = choose_backend(device), []
    queries = torch.randn(batch, KV_HEADS * GROUP, 1, HEAD_DIM, dtype=DTYPE, device=device)
    keys, values = (torch.randn(batch, KV_HEADS, tokens, HEAD_DIM, dtype=DTYPE, device=device) for _ in range(2))
    theirs = peers(queries, keys, values)
    expected = next(iter(theirs.values()))().reshape(queries.shape).transpose(1, 2).float()
    for recipe in RECIPES:
        layouts = kvfold.Recipe.parse(recipe).layouts(HeadShape(HEAD_DIM, HEAD_DIM, "bfloat16"))
        group_cache = GroupCache(Pool(device, backend.write), layouts, sequences=batch, layers=1, kv_heads=KV_HEADS)
        for row, head_ids in enumerate(group_cache.head_ids()):
            stored = (tensor[row, :, :-1].flatten(0, 1) for tensor in (keys, values))
            group_cache.append(head_ids, np.full(KV_HEADS, tokens - 1), *stored)
        attend = backend.prepare(group_cache.plan(np.array([(row, 0, 1) for row in range(batch)])))
        ours = functools.partial(attend, 0, queries, keys[:, :, -1:], values[:, :, -1:], scale=HEAD_DIM**-0.5)
        error = float((ours()[0] - expected).norm() / expected.norm())
        times = seconds({recipe: ours, **theirs}, device, turns)
        best = min(theirs, key=times.__getitem__)
        figures = {"seconds": times[recipe], "host": host_seconds(ours, device, turns), "bytes": group_cache.nbytes}
        rows.append({"recipe": recipe, "peer": best, "peer_seconds": times[best], "error": error, **figures})
        del group_cache, attend, ours
    return rows


def peak_bandwidth(device: torch.device) -> float:
    properties = torch.cuda.get_device_properties(device)
    return 2 * 1000 * properties.memory_clock_rate * properties.memory_bus_width / 8


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 32768, 131072])
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 8, 32])
    parser.add_argument("--turns", type=int, default=25)
    parser.add_argument("--peak-gb-s", type=float, help="by default from the card's clock and bus")
    arguments = parser.parse_args()
    try:
        device = choose_device(arguments.device)
    except kvfold.Error as error:
        parser.error(str(error))
    if device.type == "cuda":
        torch.cuda.set_device(device)
    elif not arguments.peak_gb_s:
        parser.error("on a CPU, give --peak-gb-s")
    peak, table, notes = 1e9 * (arguments.peak_gb_s or 0) or peak_bandwidth(device), [], []
    print(f"{describe_machine(device)}, kernel {choose_backend(device).name}, {peak / 1e9:,.0f} GB/s at most\n")
    failure = None
    for case in itertools.product(arguments.tokens, arguments.batch):
        try:
            rows = measure(*case, device, arguments.turns)
        except torch.OutOfMemoryError:
            notes.append(f"{case[1]} x {case[0]:,} tokens did not fit in this card's memory.")
            continue
        except RuntimeError as error:  # a fault ends all work on the card, and the earlier cases are worth keeping
            failure = error
            break
        for row in rows:
            speed, bandwidth = row["peer_seconds"] / row["seconds"], row["bytes"] / row["seconds"]
            times = (f"{1e6 * row[name]:,.0f}" for name in ("seconds", "host", "peer_seconds"))
            rates = f"{speed:.2f}x", f"{bandwidth / 1e9:,.0f}", f"{bandwidth / peak:.0%}", f"{row['error']:.3f}"
            table.append([f"{case[1]} x {case[0]:,}", row["recipe"], *times, row["peer"], *rates])
            if case == TARGET_CASE and (wanted := TARGET_SPEEDS.get(row["recipe"])):
                share = TARGET_SHARE * (row["recipe"] == "q4")
                verdict = "met" if speed >= wanted and bandwidth >= share * peak else "MISSED"
                notes.append(f"{row['recipe']}'s target of {wanted}x{f' and {share:.0%}' * bool(share)}: {verdict}.")
    columns = ["Case", "Recipe", "µs", "Host µs", "PyTorch µs", "Its best", "Speed-up", "GB/s", "Of peak", "Error"]
    print_table(columns, table)
    print("", *notes, sep="\n")
    if failure:
        failure.add_note(f"In the case of {case[1]} x {case[0]:,} tokens.")
        raise failure


if __name__ == "__main__":
    main()
