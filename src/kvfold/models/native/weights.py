"""Maps a model's modules onto the structs of csrc/decoder/decoder.hpp. The weights are borrowed, not copied."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import activations

from kvfold.kernels import _native
from kvfold.kernels.cpu import export
from kvfold.models import module_overrides
from kvfold.models.native.families import Family, NotNativeError
from kvfold.models.native.snapshot import code_of, hook_tables
from kvfold.models.weights.narrow import W16A32Linear
from kvfold.models.weights.narrow_weight import NarrowWeight, stored
from kvfold.models.weights.quantized import QuantizedWeight

_ACTIVATIONS = {
    nn.SiLU: _native.Activation.silu,
    activations.SiLUActivation: _native.Activation.silu,
    activations.GELUTanh: _native.Activation.gelu_tanh,
    activations.NewGELUActivation: _native.Activation.gelu_tanh,
}
_EXPERTS_IMPLEMENTATIONS = "eager", "auto", "grouped_mm", "batched_mm"
_LIBRARIES = "torch", "transformers", "kernels", "kvfold"
# transformers' hooks stay for good once a call has asked for hidden states. Neither kind changes a result.
_PASSIVE_HOOKS = "transformers.utils.output_capturing", "kvfold."


def check_stock(modules: Iterable[nn.Module]) -> None:
    """Raise NotNativeError if any of the modules would run code that the native decoder does not have."""
    for module in modules:
        name = type(module).__name__
        hooks = (hook for table in hook_tables(module) for hook in table.values())
        if not all(str(getattr(hook, "__module__", "")).startswith(_PASSIVE_HOOKS) for hook in hooks):
            raise NotNativeError(f"a {name} has a hook")
        if not module_overrides.is_passive(vars(module).get("forward")):
            raise NotNativeError(f"a {name} has its own forward")
        if module.training and (vars(module).get("attention_dropout") or vars(module).get("p")):
            raise NotNativeError("it is in training mode, with dropout")
        if module.training and vars(module).get("jitter_noise"):
            raise NotNativeError("it is in training mode, with router noise")
        check_stock_class(type(module))


def check_stock_class(kind: type) -> None:
    functions = [getattr(*place) for place in code_of(kind)]
    # By where the code is, since functools.wraps copies __module__.
    origins = [getattr(function, "__globals__", {}).get("__name__") or function.__module__ for function in functions]
    if any(origin.partition(".")[0] not in _LIBRARIES for origin in [kind.__module__, *origins]):
        raise NotNativeError(f"{kind.__name__} is not transformers' own code")


def convert_decoder(decoder: Any, family: Family, kernel: str, rope_types: list[str | None]) -> _native.Decoder:
    """`rope_types` are the layer types in the order of a step's ropes, or just None."""
    layers = decoder.layers[: decoder.config.num_hidden_layers]
    package = type(decoder).__module__
    for module in decoder.modules():
        is_generic = type(module) in (nn.Linear, W16A32Linear, nn.Embedding, nn.ModuleList, nn.Dropout, *_ACTIVATIONS)
        if not is_generic and type(module).__module__ != package:
            raise NotNativeError(f"it has a {type(module).__name__}")
    embedding = decoder.embed_tokens
    if embedding.max_norm is not None:
        raise NotNativeError("its embedding has a max_norm")
    return _native.Decoder(
        kernel=kernel,
        embedding=_matrix(embedding.weight),
        lookup_scale=float(embedding.embed_scale) if family.scales_embeddings else 1.0,
        input_scale=decoder.embedding_multiplier if family.has_multipliers else 1.0,
        layers=[_convert_layer(layer, index, family, rope_types) for index, layer in enumerate(layers)],
        final_norm=_norm(decoder.norm, family),
        head_dim=layers[0].self_attn.head_dim,
    )


def convert_head(model: Any, family: Family) -> _native.LmHead:
    config = model.config
    return _native.LmHead(
        _linear(model.lm_head),
        divisor=config.logits_scaling if family.has_multipliers else 1.0,
        softcap=(config.final_logit_softcapping if family.has_logit_softcap else None) or 0.0,
    )


def attention_softcap(attention: Any, family: Family) -> float:
    return (attention.attn_logit_softcapping if family.has_attention_softcap else None) or 0.0


def _convert_layer(layer: Any, index: int, family: Family, rope_types: list[str | None]) -> _native.DecoderLayer:
    attention = layer.self_attn
    if attention.layer_idx != index:
        raise NotNativeError("its layers have been rearranged")
    if family.has_fused_projections:
        query_width = attention.o_proj.in_features
        kv_width = (attention.qkv_proj.out_features - query_width) // 2
        query, key, value = _split(attention.qkv_proj, [query_width, kv_width, kv_width])
    else:
        query, key, value = map(_linear, (attention.q_proj, attention.k_proj, attention.v_proj))
    rope = rope_types.index(attention.layer_type if family.has_rope_per_layer_type else None)
    after_attention = _norm(layer.post_attention_layernorm, family)
    return _native.DecoderLayer(
        attention_norm=_norm(layer.input_layernorm, family),
        query=query,
        key=key,
        value=value,
        output=_linear(attention.o_proj),
        query_norm=_norm(attention.q_norm, family) if family.has_qk_norm else None,
        key_norm=_norm(attention.k_norm, family) if family.has_qk_norm else None,
        rope=None if family.has_nope_layers and not attention.use_rope else rope,
        attention_scale=attention.scaling,
        attention_softcap=attention_softcap(attention, family),
        attention_output_norm=after_attention if family.has_output_norms else None,
        mlp_norm=_norm(layer.pre_feedforward_layernorm, family) if family.has_output_norms else after_attention,
        mlp=_convert_shared_mlp(layer) if family.has_shared_mlp else _convert_mlp(layer.mlp, family),
        mlp_output_norm=_norm(layer.post_feedforward_layernorm, family) if family.has_output_norms else None,
        residual_scale=layer.residual_multiplier if family.has_multipliers else 1.0,
    )


def _convert_mlp(mlp: Any, family: Family) -> _native.FeedForward:
    if family.has_experts and hasattr(mlp, "experts"):
        return _convert_experts(mlp.gate, mlp.experts, family)
    if family.has_fused_projections:
        (gate, up), activation = _split(mlp.gate_up_proj, [mlp.down_proj.in_features] * 2), mlp.activation_fn
    else:
        gate, up, activation = _linear(mlp.gate_proj), _linear(mlp.up_proj), mlp.act_fn
    return _native.FeedForward.mlp(gate=gate, up=up, down=_linear(mlp.down_proj), activation=_activation(activation))


def _convert_shared_mlp(layer: Any) -> _native.FeedForward:
    if layer.has_experts:
        raise NotNativeError("it has experts beside a shared MLP")
    mlp = layer.shared_mlp
    (gate, up), down = _split(mlp.input_linear, [mlp.output_linear.in_features] * 2), _linear(mlp.output_linear)
    return _native.FeedForward.mlp(gate=gate, up=up, down=down, activation=_activation(mlp.activation))


def _convert_experts(router: Any, experts: Any, family: Family) -> _native.FeedForward:
    if (implementation := experts.config._experts_implementation) not in _EXPERTS_IMPLEMENTATIONS:
        raise NotNativeError(f"its experts implementation is {implementation}")
    return _native.FeedForward.experts(
        router=_matrix(router.weight),
        gate_up=_matrix(experts.gate_up_proj),
        down=_matrix(experts.down_proj),
        activation=_activation(experts.act_fn),
        top_k=router.top_k,
        renormalises=bool(router.norm_topk_prob) if family.may_skip_renormalising else True,
    )


def _activation(module: nn.Module) -> _native.Activation:
    if type(module) not in _ACTIVATIONS:
        raise NotNativeError(f"its activation is {type(module).__name__}")
    return _ACTIVATIONS[type(module)]


def _borrowed(weight: Any, *, may_be_narrow: bool = False) -> Tensor:
    tensor = stored(weight).detach()
    is_float32 = tensor.dtype == torch.float32 or (may_be_narrow and isinstance(weight, NarrowWeight))
    if not (isinstance(weight, nn.Parameter) and type(tensor) is Tensor and tensor.is_cpu and is_float32):
        raise NotNativeError("its weights are not plain float32 parameters on the CPU")
    if not tensor.is_contiguous():
        raise NotNativeError("a weight is not contiguous")
    return tensor


def _matrix(weight: Tensor) -> _native.Weights:
    """A stack of experts becomes one matrix, with the outputs of one expert after those of another."""
    if isinstance(weight, QuantizedWeight):
        shape = weight.shape[:-1].numel(), weight.shape[-1]
        return QuantizedWeight(weight.stored.view(-1, weight.stored.shape[-1]), weight.format, shape).native()
    return _native.Weights(export(_borrowed(weight, may_be_narrow=True).flatten(0, -2)))


def _split_matrix(weight: Tensor, sizes: list[int], biases: list[Any]) -> list[_native.Weights]:
    if isinstance(weight, QuantizedWeight):
        return [part.native(bias) for part, bias in zip(weight.split_rows(sizes), biases, strict=True)]
    parts = _borrowed(weight, may_be_narrow=True).split(sizes)
    return [_native.Weights(export(part), bias) for part, bias in zip(parts, biases, strict=True)]


def _linear(module: Any) -> _native.Weights:
    (weights,) = _split(module, [module.weight.shape[0]])
    return weights


def _split(module: Any, sizes: list[int]) -> list[_native.Weights]:
    if type(module) not in (nn.Linear, W16A32Linear):
        raise NotNativeError(f"it has a {type(module).__name__} in place of a linear layer")
    biases = [None] * len(sizes) if module.bias is None else [*map(export, _borrowed(module.bias).split(sizes))]
    return _split_matrix(module.weight, sizes, biases)


def _norm(module: Any, family: Family) -> _native.RmsNorm:
    epsilon = module.eps if family.norm_offset else module.variance_epsilon
    return _native.RmsNorm(export(_borrowed(module.weight)), epsilon=epsilon, offset=family.norm_offset)
