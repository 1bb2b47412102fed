"""The plug-ins under examples/, and oracles for them that use only the stock model."""

import contextlib
import math

import pytest
import torch
from support import ROOT
from transformers import DynamicCache

PLUGINS = [ROOT / "examples" / name for name in ("nf4.py", "triangle.py")]
NF4 = "nf4"
TRIANGLE = "triangle(dense_layers=1, sinks=2, window=20, last=10)"


def normal_float(numbers):
    """Rounds along the last axis, to levels that are derived as QLoRA derives them."""
    quantiles = torch.distributions.Normal(0, 1).icdf
    positive, negative = (quantiles(torch.linspace(0.9677083, 0.5, count)) for count in (9, 8))
    levels = (torch.cat([positive, -negative[:-1]]) / positive[0]).round(decimals=4)
    zero = numbers.mean(-1, keepdim=True).half().float()
    scale = (numbers - zero).abs().amax(-1, keepdim=True).half().float()
    return levels[(((numbers - zero) / scale).unsqueeze(-1) - levels).abs().argmin(-1)] * scale + zero


@torch.no_grad()
def nf4_logits(stock, ids, prefilled):
    """The prompt in one pass, and then a token at a time over a stock cache whose whole pages are rounded."""
    exact = DynamicCache()
    logits = [stock(ids[:, :prefilled], cache=exact).logits]
    for position in range(prefilled, ids.shape[1]):
        rounded, coded = DynamicCache(), slice(4, 4 + (position - 4 - 32) // 64 * 64)
        for index, layer in enumerate(exact.layers):
            keys, values = layer.keys.half().float(), layer.values.half().float()
            keys[:, :, coded] = normal_float(keys[:, :, coded].mT.unflatten(-1, (-1, 64))).flatten(-2).mT
            values[:, :, coded] = normal_float(values[:, :, coded])
            rounded.update(keys, values, index)
        logits.append(stock(ids[:, [position]], cache=rounded).logits)
        for index, layer in enumerate(rounded.layers):
            exact.update(layer.keys[:, :, -1:], layer.values[:, :, -1:], index)
    return torch.cat(logits, dim=1)[0]


@torch.no_grad()
def triangle_logits(stock, ids, prefilled):
    query, key = torch.arange(ids.shape[1])[:, None], torch.arange(ids.shape[1])
    visible = (key <= query) & ((key < 2) | (query - key < 20) | (query >= prefilled - 10))
    mask = {"attention_mask": torch.where(visible, 0.0, -math.inf)[None, None]}
    with contextlib.ExitStack() as hooks:
        for layer in stock.model.layers[1:]:
            hooks.enter_context(
                layer.self_attn.register_forward_pre_hook(
                    lambda _, given, named: (given, named | mask), with_kwargs=True
                )
            )
        return stock(ids, use_cache=False).logits[0]


# Rounding in one layer can tip a code in the next, so nf4 gets a tolerance that is still far below its loss.
CASES = [pytest.param(NF4, nf4_logits, 0.02, id="nf4"), pytest.param(TRIANGLE, triangle_logits, 2e-4, id="triangle")]
