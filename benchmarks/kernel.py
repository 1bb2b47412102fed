"""Attention alone, on `q4` pages, beside the best that PyTorch does on plain tensors.

python benchmarks/kernel.py
"""

import statistics
import time
from collections.abc import Callable

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from kvfold.cli.output import note, print_table
from kvfold.formats import Q4
from kvfold.kernels.choice import available_backends
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.layout import HeadShape
from kvfold.paging.pool import Pool
from kvfold.tools.evaluation.machine import describe_machine

CPU = torch.device("cpu")
ROUNDS = 15
CALLS = 4

# layers, KV heads, queries for each, channels, stored tokens, new tokens
SHAPES = [(30, 3, 3, 64, 7680, 1), (1, 8, 4, 128, 32768, 1), (4, 3, 3, 64, 7680, 8), (1, 3, 3, 64, 7680, 256)]


def by_matmul(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return (queries * queries.shape[-1] ** -0.5 @ keys.mT).softmax(-1) @ values


def pytorch_contenders(queries: torch.Tensor, layers: list[torch.Tensor]) -> dict[str, Callable[[], object]]:
    """A group's queries are folded into the query axis and nothing is masked, which is the fastest form."""
    contenders = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        folded = queries.view(1, layers[0].shape[2], -1, queries.shape[-1]).to(dtype)
        stored = [layer.to(dtype) for layer in layers]
        for name, attend in (("sdpa", scaled_dot_product_attention), ("matmul", by_matmul)):
            contenders[f"{name} {str(dtype).removeprefix('torch.')}"] = (
                lambda attend=attend, folded=folded, stored=stored: [attend(folded, *layer) for layer in stored]
            )
    return contenders


def seconds(run: Callable[[], object], calls: int) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - began) / calls


def measure(layers: int, kv_heads: int, group: int, head_dim: int, stored: int, new: int) -> list[str]:
    plain = [torch.randn(2, 1, kv_heads, stored, head_dim) for _ in range(layers)]
    layouts = Q4().layouts(HeadShape(head_dim, head_dim, "float32"))
    group_cache = GroupCache(Pool(CPU), layouts, sequences=1, layers=layers, kv_heads=kv_heads)
    for layer, tokens in enumerate(plain):
        group_cache.append(
            group_cache.head_ids(layer).ravel(), np.full(kv_heads, stored), *tokens.view(2, -1, head_dim)
        )
    queries, (keys, values) = (
        torch.randn(1, kv_heads * group, new, head_dim),
        torch.randn(2, 1, kv_heads, new, head_dim),
    )

    peers = pytorch_contenders(queries, plain)
    first_look = {name: min(seconds(run, 1) for _ in range(2)) for name, run in peers.items()}
    contenders = {name: peers[name] for name in peers if first_look[name] < 2 * min(first_look.values())}
    backends = available_backends(CPU)[:-1]
    for backend in backends:
        attend = backend.prepare(group_cache.plan(np.array([[0, 0, new]])))
        contenders[backend.name] = lambda attend=attend: [
            attend(layer, queries, keys, values, scale=head_dim**-0.5) for layer in range(layers)
        ]
    rounds = [{name: seconds(run, CALLS) for name, run in contenders.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(round_[name] for round_ in rounds) for name in contenders}
    best = min(peers.keys() & times.keys(), key=times.__getitem__)
    return [
        f"{layers} x {kv_heads} x {group} x {head_dim} x {stored:,}",
        str(new),
        f"{1000 * times[best]:.1f} ({best})",
        *(f"{1000 * times[backend.name]:.1f} ({times[best] / times[backend.name]:.1f}x)" for backend in backends),
    ]


if __name__ == "__main__":
    torch.manual_seed(0)
    note(describe_machine())
    names = [kernel.name for kernel in available_backends(CPU)[:-1]]
    print_table(["Shape", "New tokens", "PyTorch, ms", *names], [measure(*shape) for shape in SHAPES])
