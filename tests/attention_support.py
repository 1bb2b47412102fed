"""What the tests of the attention methods share."""

import functools
from unittest import mock

import torch
import transformers
from compression_support import TEXT
from support import build_model

import kvfold
from kvfold.methods.attention import dejavu, less
from kvfold.methods.attention.linear import fitting as linear

LESS = "h2o(budget=40)+less(rank=4, hidden=8)"
KINDS = [f"linear(kind={kind}, window=16, layers=all, features=8)" for kind in ("plain", "retention", "log")]
FITTED = ["minference(budget=128)", LESS, *KINDS, "dejavu(heads=0.5, neurons=0.5, dense_layers=1)", "depth(skip=0.4)"]
METHODS = ["star(block=64, anchor=32, query=16)", "longformer(window=20, dilation=2)", *FITTED]


def quickly_calibrated(model, recipes, steps=12):
    with (
        mock.patch.object(dejavu, "_STEPS", steps),
        mock.patch.object(less, "_STEPS", steps),
        mock.patch.object(linear, "_STEPS", steps),
    ):
        return kvfold.calibrate(model, recipes, TEXT, context=256, samples=3)


@functools.cache
def fitted():
    """A model of six layers, its twin with eager attention, and a calibration for all the recipes above."""
    model, stock = (build_model("llama", attention=attention, num_hidden_layers=6) for attention in (None, "eager"))
    return model, stock, quickly_calibrated(model, [*FITTED, "depth(skip=0.0)"])


def cache_of(recipe, **options):
    model, _, calibration = fitted()
    return kvfold.Cache(model, recipe, calibration=calibration, **options)


def masked_logits(stock, ids, visible):
    """Return the baseline model's logits under a custom mask [tokens, tokens]."""
    return stock(ids, attention_mask=torch.where(visible, 0.0, -torch.inf)[None, None], use_cache=False).logits


def with_attention(attend, **settings):
    """The same model, whose attention is `attend(layer, queries, keys, values)` on [heads, tokens, head_dim]."""

    def attention(module, *tensors, **_):
        queries, keys, values = (tensor[0].double() for tensor in tensors[:3])
        return attend(module.layer_idx, queries, keys, values).float().transpose(0, 1)[None], None

    transformers.AttentionInterface.register("oracle", attention)
    return build_model("llama", attention="oracle", **{"num_hidden_layers": 6, **settings})
