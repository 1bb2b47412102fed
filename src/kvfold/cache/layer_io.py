"""Converts a layer's queries, keys and values to the form that the cache stores, and attention's output back."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.cache.groups import LayerMapping
from kvfold.models.hf_attention import AttentionCall
from kvfold.models.probe import LayerShape
from kvfold.paging.codec import saturate
from kvfold.utils.errors import InputError


def check_shapes(call: AttentionCall, shape: LayerShape) -> None:
    """Raise InputError unless the call's keys and values are what the cache was built for."""
    keys, head = call.keys, shape.head
    _, kv_heads, _, key_dim = keys.shape
    actual = kv_heads, key_dim, call.values.shape[-1], keys.device
    # float32 holds anything that autocast may produce.
    dtypes = (
        (torch.float32, torch.float16, torch.bfloat16) if head.dtype == "float32" else (getattr(torch, head.dtype),)
    )
    if actual != (shape.kv_heads, head.key_width, head.value_width, shape.device) or keys.dtype not in dtypes:
        raise InputError(
            f"This cache was built for {shape.kv_heads} KV heads of {head.key_width} channels in {head.dtype} on "
            f"{shape.device}, but layer {call.layer} gave {kv_heads} of {key_dim} in {keys.dtype} on {keys.device}. "
            "Build a new cache for this model."
        )


def to_cache_basis(
    mapping: LayerMapping, qkv: list[Tensor], offsets: Tensor | None, positions: Callable[[], Tensor]
) -> tuple[Tensor, Tensor, Tensor]:
    """Move rotary positions back by `offsets`, apply the layer's transforms, and pad to whole blocks of channels."""
    queries, keys, values = qkv
    if mapping.rotary and offsets is not None:
        queries, keys = (mapping.rotary.unrotate(tensor, offsets).to(tensor.dtype) for tensor in (queries, keys))
    for transform in mapping.transforms:
        token_positions = positions() if transform.needs_positions else None
        queries, keys, values = transform.inward(queries, keys, values, token_positions)
    is_latent, (key_dim, value_dim) = mapping.shape.is_latent, mapping.shape.head.padded_widths
    if is_latent and key_dim != keys.shape[-1]:
        queries = torch.cat([_pad(queries[..., : keys.shape[-1]], key_dim), queries[..., keys.shape[-1] :]], -1)
    return _pad(queries, key_dim + value_dim * is_latent), _pad(keys, key_dim), _pad(values, value_dim)


def from_cache_basis(mapping: LayerMapping, output: Tensor, dtype: torch.dtype) -> Tensor:
    """Remove the padding channels from attention's output, undo the layer's transforms, and cast to `dtype`."""
    if output.shape[-1] != mapping.shape.head.value_width:
        output = output[..., : mapping.shape.head.value_width].contiguous()
    for transform in reversed(mapping.transforms):
        output = transform.outward(output).contiguous()
    return output if output.dtype == dtype else saturate(output, dtype)


def _pad(tensor: Tensor, head_dim: int) -> Tensor:
    return tensor if tensor.shape[-1] == head_dim else functional.pad(tensor, (0, head_dim - tensor.shape[-1]))


class NoGradient(torch.autograd.Function):
    """Lets a pass run outside `no_grad()`, and fails where a gradient would silently be wrong."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, *inputs: Tensor) -> Tensor:
        return output.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise InputError("A kvfold cache is for inference and has no gradients. Train without it.")
