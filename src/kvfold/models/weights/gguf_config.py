"""Turns a GGUF header into the settings of a `config.json`. It needs no torch, so that `plan` can use it.

transformers' own converter is not used, because it drops settings that change results: rotary scaling, head sizes,
soft caps and multipliers. What a file does not state is what llama.cpp assumes for its architecture.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from gguf import GGMLQuantizationType

from kvfold.models.weights import gguf_types
from kvfold.models.weights.gguf_header import GgufHeader
from kvfold.utils.errors import DamagedError, InputError, UnsupportedModelError

Settings = dict[str, Any]

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
"""They hold settings, and are not weights."""

_LARGEST_SIZE = 1 << 20
_LARGEST_CONTEXT = 1 << 30
_OTHER_KINDS = {"adapter": "a LoRA adapter", "mmproj": "an image or audio encoder", "imatrix": "an importance matrix"}
# Keys that change nothing, or only repeat the tensors' shapes.
_IDLE_KEYS = "vocab_size", "expert_", "ssm.", "rope.scaling.finetuned", "rope.scaling.original_context_length"
_MISTRAL_V01 = {
    "num_hidden_layers": 32,
    "intermediate_size": 14336,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
}
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}


def model_settings(header: GgufHeader) -> Settings:
    """Raises InputError or UnsupportedModelError unless the file is a model that these settings describe exactly."""
    keys = _Keys(header, architecture_of(header))
    gguf_types.check_types(header)
    if not keys.get("attention.causal", bool, True) or keys.count("pooling_type", 0):
        raise keys.unsupported("it is a model for embeddings or ranking")
    settings = _shape(keys)
    settings |= _ARCHITECTURES[keys.architecture](keys, settings)
    rotated = int(settings["head_dim"] * settings["rope_parameters"].get("partial_rotary_factor", 1))
    if keys.count("rope.dimension_count", rotated) != rotated:
        raise keys.unsupported("it rotates only a part of each head")
    if unread := keys.unread():
        message = f"kvfold does not apply these settings of {header.files.name}: {', '.join(unread):.400}."
        warnings.warn(message, stacklevel=2)
    return settings


def architecture_of(header: GgufHeader) -> str:
    name, architecture = header.files.name, str(header.metadata.get("general.architecture", ""))
    kind = "mmproj" if architecture == "clip" else str(header.metadata.get("general.type"))
    if kind in _OTHER_KINDS:
        raise InputError(f"{name} is {_OTHER_KINDS[kind]}, not a language model. Name the model's own file.")
    if architecture not in _ARCHITECTURES:
        raise UnsupportedModelError(
            f"{name} has the architecture {architecture!r:.40}. kvfold reads GGUF files of "
            f"{', '.join(_ARCHITECTURES)}. Name the original model instead."
        )
    if "token_embd.weight" not in header.tensors:
        raise InputError(f"{name} has no token embeddings, so it is not a whole model.")
    return architecture


def token_id(header: GgufHeader, role: str) -> int | None:
    """Return the id of the token for a role such as "eos". Some files have -1 or an id past the end for none."""
    token, tokens = header.metadata.get(f"tokenizer.ggml.{role}_token_id"), header.metadata.get("tokenizer.ggml.tokens")
    return token if type(token) is int and isinstance(tokens, list) and 0 <= token < len(tokens) else None


class _Keys:
    """The keys under an architecture's name. It remembers which have been read."""

    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header, self.architecture, prefix = header, architecture, f"{architecture}."
        self._values = {key[len(prefix) :]: value for key, value in header.metadata.items() if key.startswith(prefix)}
        self._read: set[str] = set()

    def get(self, key: str, kind: Any, default: Any = None) -> Any:
        """Return a value of this type. Without a default, the key must be there."""
        self._read.add(key)
        if (value := self._values.get(key, default)) is None:
            raise self.damaged(f"it lacks {self.architecture}.{key}")
        if isinstance(value, list) and value and not isinstance(value, kind):  # one for each layer
            if value.count(value[0]) != len(value):
                raise self.unsupported(f"its layers differ in {key}")
            value = value[0]
        if not isinstance(value, kind):
            raise self.damaged(f"{key} is {value!r:.40}")
        return value

    def count(self, key: str, default: int | None = None, most: int = _LARGEST_SIZE) -> int:
        """Return a whole number, which must be above 0 unless the default is 0."""
        if not (default != 0) <= (value := self.get(key, int, default)) <= most:
            raise self.damaged(f"{key} is {value:,}")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        """Return a finite number. As in llama.cpp, 0 stands for the default."""
        if not 0 <= (value := self.get(key, int | float, default)) < math.inf:
            raise self.damaged(f"{key} is {value}")
        return float(value or default or 0)

    def per_layer(self, key: str, layers: int, period: int) -> list[bool]:
        """Return a flag for each layer. The key has them all, or a period whose last layer's flag is off."""
        if not isinstance(flags := self.get(key, int | list, period), list):
            return [flags < 1 or (layer + 1) % flags != 0 for layer in range(layers)]
        if len(flags) != layers:
            raise self.damaged(f"{key} is not for {layers} layers")
        return [*map(bool, flags)]

    def factors(self, tensor: str, channels: int) -> list[float]:
        factors = self.header.floats(tensor) if tensor in self.header.tensors else []
        if 2 * len(factors) != channels or not all(0 < factor < math.inf for factor in factors):
            raise self.damaged(f"{tensor} is not a factor for each pair of channels")
        return factors

    def has(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def unread(self) -> list[str]:
        return [key for key in self._values if key not in self._read and not key.startswith(_IDLE_KEYS)]

    def damaged(self, cause: str) -> DamagedError:
        return DamagedError(f"{self.header.files.name} is damaged: {cause}. Download it again.")

    def unsupported(self, cause: str) -> UnsupportedModelError:
        return UnsupportedModelError(f"Cannot run {self.header.files.name}: {cause}. Name the original model instead.")


def _shape(keys: _Keys) -> Settings:
    header, hidden, heads = keys.header, keys.count("embedding_length"), keys.count("attention.head_count")
    kv_heads = keys.count("attention.head_count_kv", heads)
    head_dim = keys.count("attention.key_length", hidden // heads or None)
    if keys.count("attention.value_length", head_dim) != head_dim:
        raise keys.unsupported("its keys and values differ in size")
    if heads % kv_heads or head_dim % 2:
        raise keys.damaged(f"it has {heads} heads of {head_dim} channels, and {kv_heads} KV heads")
    types = {info.type for info in header.tensors.values()}
    # Blocks are widened to bfloat16 on a GPU, where some models overflow float16.
    is_bfloat16 = gguf_types.is_quantized(header) or GGMLQuantizationType.BF16 in types
    settings = {
        "model_type": keys.architecture,
        "dtype": "bfloat16" if is_bfloat16 else "float16" if GGMLQuantizationType.F16 in types else "float32",
        "num_hidden_layers": keys.count("block_count", most=len(header.tensors)),
        "hidden_size": hidden,
        "intermediate_size": keys.count("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        "rms_norm_eps": keys.number("attention.layer_norm_rms_epsilon"),
        "max_position_embeddings": keys.count("context_length", most=_LARGEST_CONTEXT),
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": not keys.has("output.weight"),
        "bos_token_id": token_id(header, "bos"),
        "eos_token_id": token_id(header, "eos"),
        "pad_token_id": None,
    }
    return settings | {"rope_parameters": _rope(keys, settings)}


def _rope(keys: _Keys, shape: Settings) -> Settings:
    kind, theta = keys.get("rope.scaling.type", str, "linear"), keys.number("rope.freq_base", 10000.0)
    factor = keys.number("rope.scaling.factor", keys.number("rope.scale_linear", 1.0))
    amplitude, context = keys.number("rope.scaling.attn_factor", 1.0), shape["max_position_embeddings"]
    original = keys.count("rope.scaling.original_context_length", 0, _LARGEST_CONTEXT) or context
    rope = {"rope_theta": theta, "factor": factor, "original_max_position_embeddings": original}
    tensors, is_scaled = [*filter(keys.has, ROPE_TENSORS)], kind != "none" and factor != 1
    if kind not in ("none", "linear", "yarn", "longrope") or (kind == "longrope" and not tensors):
        raise keys.unsupported(f"its rotary scaling is {kind!r:.40}")
    if tensors and is_scaled:
        raise keys.unsupported(f"it has {kind} rotary scaling on top of {tensors[0]}")
    if tensors and not keys.has("rope_freqs.weight"):
        channels = keys.count("rope.dimension_count", shape["head_dim"])
        rope |= {f"{name}_factor": keys.factors(f"rope_factors_{name}.weight", channels) for name in ("short", "long")}
        return rope | {"rope_type": "longrope", "factor": context / original, "attention_factor": amplitude}
    if is_scaled and kind == "yarn":
        if keys.number("rope.scaling.yarn_ext_factor", 1.0) != 1:
            raise keys.unsupported("its YaRN has an extrapolation factor")
        return rope | {
            "rope_type": "yarn",
            "attention_factor": amplitude * (1 + 0.1 * math.log(factor)),
            "beta_fast": keys.number("rope.scaling.yarn_beta_fast", 32.0),
            "beta_slow": keys.number("rope.scaling.yarn_beta_slow", 1.0),
            "truncate": keys.get("rope.scaling.yarn_truncate", bool, True),
        }
    if amplitude != 1:
        raise keys.unsupported("it has an attention factor without YaRN or LongRoPE")
    if tensors:
        return _llama3_rope(keys, theta, shape["head_dim"])
    return {"rope_theta": theta} | (
        {"rope_type": "linear", "factor": factor} if is_scaled else {"rope_type": "default"}
    )


def _llama3_rope(keys: _Keys, theta: float, head_dim: int) -> Settings:
    """Find the parameters of Llama 3's scaling, of which the file has only the result: a divisor for each frequency."""
    divisors = np.array(keys.factors("rope_freqs.weight", head_dim))
    factor, frequencies = float(divisors.max()), theta ** -np.linspace(0, 1, len(divisors), endpoint=False)
    low, high = 1.0, 4.0
    for original in (8192, *(1 << power for power in range(4, 21))):
        smooth = np.clip((original * frequencies / (2 * math.pi) - low) / (high - low), 0, 1)
        if np.allclose(divisors * ((1 - smooth) / factor + smooth), 1, rtol=1e-4):
            limits = {"low_freq_factor": low, "high_freq_factor": high, "original_max_position_embeddings": original}
            return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **limits}
    raise keys.unsupported("its rope_freqs.weight is not Llama 3's rotary scaling")


def _biases(keys: _Keys) -> Settings:
    return {"attention_bias": keys.has("blk.0.attn_output.bias"), "mlp_bias": keys.has("blk.0.ffn_up.bias")}


def _window(keys: _Keys, default: int = 0) -> int | None:
    return keys.count("attention.sliding_window", default, _LARGEST_CONTEXT) or None


def _experts(keys: _Keys) -> Settings:
    count = keys.count("expert_count")
    # 1 is softmax. llama.cpp's graphs for these architectures take nothing else.
    if keys.count("expert_gating_func", 0) > 1 or keys.number("expert_weights_scale", 1.0) != 1:
        raise keys.unsupported("its router is not a plain softmax")
    return {"num_local_experts": count, "num_experts_per_tok": keys.count("expert_used_count", most=count)}


def _llama(keys: _Keys, shape: Settings) -> Settings:
    if keys.count("expert_count", 0):
        return {"model_type": "mixtral", "sliding_window": _window(keys), **_experts(keys)}
    # The converter drops Mistral 7B v0.1's window. Its later versions have no window, and another rotary base.
    if window := _window(keys) or (4096 if _MISTRAL_V01.items() <= shape.items() else None):
        return {"model_type": "mistral", "sliding_window": window}
    return _biases(keys)


def _qwen2(keys: _Keys, shape: Settings) -> Settings:
    return {}


def _qwen3(keys: _Keys, shape: Settings) -> Settings:
    return {"attention_bias": keys.has("blk.0.attn_output.bias")}


def _qwen3_moe(keys: _Keys, shape: Settings) -> Settings:
    experts = _experts(keys)
    size = keys.count("expert_feed_forward_length", shape["intermediate_size"] // experts["num_experts_per_tok"])
    own = {"model_type": "qwen3_moe", "moe_intermediate_size": size, "norm_topk_prob": True}
    return _qwen3(keys, shape) | experts | own


def _phi3(keys: _Keys, shape: Settings) -> Settings:
    head_dim, rope, context = shape["head_dim"], shape["rope_parameters"], shape["max_position_embeddings"]
    share, window = keys.count("rope.dimension_count", head_dim, head_dim) / head_dim, _window(keys)
    return {
        "sliding_window": window if window and window < context else None,
        "original_max_position_embeddings": rope.get("original_max_position_embeddings", context),
        "rope_parameters": rope | {"partial_rotary_factor": share},
    }


def _gemma(keys: _Keys, shape: Settings, window: int | None, period: int) -> Settings:
    layers = shape["num_hidden_layers"]
    slides = keys.per_layer("attention.sliding_window_pattern", layers, period)
    # No file has the scale of the queries. Only the 27B models do not take it from the size of a head.
    is_27b = layers == _GEMMA_27B_LAYERS[keys.architecture]
    return {
        "sliding_window": window or shape["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and flag else "full_attention" for flag in slides],
        "query_pre_attn_scalar": shape["hidden_size"] // shape["num_attention_heads"] if is_27b else shape["head_dim"],
    }


def _gemma2(keys: _Keys, shape: Settings) -> Settings:
    return _gemma(keys, shape, _window(keys, 4096), 2) | {
        "attn_logit_softcapping": keys.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": keys.number("final_logit_softcapping", 30.0),
    }


def _gemma3(keys: _Keys, shape: Settings) -> Settings:
    local = {"rope_type": "default", "rope_theta": keys.number("rope.freq_base_swa", 10000.0)}
    return _gemma(keys, shape, _window(keys), 6) | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": shape["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": keys.number("final_logit_softcapping", 0.0) or None,
    }


def _granite(keys: _Keys, shape: Settings) -> Settings:
    if not keys.get("rope.scaling.finetuned", bool, True):  # which is Granite's switch for positions
        raise keys.unsupported("it is a Granite without rotary embeddings")
    return _biases(keys) | {
        "attention_multiplier": keys.number("attention.scale", shape["head_dim"] ** -0.5),
        "embedding_multiplier": keys.number("embedding_scale", 1.0),
        "residual_multiplier": keys.number("residual_scale", 1.0),
        "logits_scaling": keys.number("logit_scale", 1.0),
    }


def _smollm3(keys: _Keys, shape: Settings) -> Settings:
    rotates = keys.per_layer("attention.rope_pattern", shape["num_hidden_layers"], 4)
    return _biases(keys) | {"no_rope_layers": [*map(int, rotates)]}


_ARCHITECTURES: dict[str, Callable[[_Keys, Settings], Settings]] = {
    "llama": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "granite": _granite,
    "smollm3": _smollm3,
}
"""By llama.cpp's name, what each adds to the settings that all share."""
