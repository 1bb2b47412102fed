"""How near each kernel of a decode step comes to the memory's speed, in the shapes of SmolLM2-135M.

python benchmarks/bandwidth.py
"""

import itertools
import statistics
from collections.abc import Callable

import numpy as np
import torch
from kernel import CPU, seconds

from kvfold import Recipe
from kvfold.cli.output import note, print_table
from kvfold.kernels.choice import choose_backend
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.layout import HeadShape
from kvfold.paging.pool import Pool
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.sizes import format_size

LAYERS, KV_HEADS, GROUP, HEAD_DIM, TOKENS = 30, 3, 3, 64, 7680
MATRICES = [(576, 576), (192, 576), (192, 576), (576, 576), (1536, 576), (1536, 576), (576, 1536)] * LAYERS
ROUNDS = 21

Reader = tuple[int, Callable[[], object]]
"""A number of bytes, and a function that reads them."""


def linear(rows: int) -> Reader:
    multiply = choose_backend(CPU).multiply
    pairs = [
        (torch.ones(rows, shape[1]), torch.ones(shape, dtype=torch.bfloat16)) for shape in [*MATRICES, (49152, 576)]
    ]
    return sum(weight.nbytes for _, weight in pairs), lambda: [*itertools.starmap(multiply, pairs)]


def attention(recipe: str) -> Reader:
    layouts = Recipe.parse(recipe).format.layouts(HeadShape(HEAD_DIM, HEAD_DIM, "float32"))
    group_cache = GroupCache(Pool(CPU), layouts, sequences=1, layers=LAYERS, kv_heads=KV_HEADS)
    stored = torch.randn(2, KV_HEADS * TOKENS, HEAD_DIM)
    for layer in range(LAYERS):
        group_cache.append(group_cache.head_ids(layer).ravel(), np.full(KV_HEADS, TOKENS), *stored)
    attend = choose_backend(CPU).prepare(group_cache.plan(np.array([[0, 0, 1]])))
    new = torch.randn(1, KV_HEADS * GROUP, 1, HEAD_DIM), *torch.randn(2, 1, KV_HEADS, 1, HEAD_DIM)
    return group_cache.nbytes, lambda: [attend(layer, *new, scale=HEAD_DIM**-0.5) for layer in range(LAYERS)]


def main() -> None:
    """The kernels take turns, so none finds its bytes in the CPU's cache."""
    numbers = torch.ones(1 << 16, 1 << 11)
    plain = {"`torch.sum`": numbers.sum, "`torch.mv`": lambda: numbers @ numbers[0]}
    readers = {name: (numbers.nbytes, read) for name, read in plain.items()}
    readers |= {"Linear layers, one row": linear(1), "Linear layers, eight rows": linear(8)}
    readers |= {f"Attention, `{recipe}`": attention(recipe) for recipe in ("exact", "q8", "q4", "q2")}
    rounds = [{name: seconds(read, 1) for name, (_, read) in readers.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(round_[name] for round_ in rounds) for name in readers}
    speeds = {name: size / times[name] / 1e9 for name, (size, _) in readers.items()}
    best = max(map(speeds.get, plain))
    rows = [
        [name, format_size(readers[name][0]), f"{1000 * times[name]:.1f}", f"{speed:.1f}", f"{speed / best:.0%}"]
        for name, speed in speeds.items()
    ]
    note(describe_machine())
    print_table(["Kernel", "Reads", "ms", "GB/s", "Of the faster plain read"], rows)


if __name__ == "__main__":
    main()
