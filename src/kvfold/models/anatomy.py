"""What each layer of a model caches, from its configuration alone. `probe.py` learns the same from a real model."""

from dataclasses import dataclass

from kvfold.models.configs import MOST_LAYERS, Config
from kvfold.paging.layout import HeadShape

# For files from before `layer_types`: one layer in this many has full attention, and the others slide.
_PERIODS = {"gemma2": 2, "gpt_oss": 2, "gemma3_text": 6, "cohere2": 4, "olmo3": 4, "exaone4": 4, "gemma3n_text": 5}
_KINDS = {
    "attention": "full_attention",
    "mamba": "linear_attention",
    "chunked_attention": "sliding_attention",
    "*": "full_attention",
    "M": "linear_attention",
    "-": "mlp",
    "E": "moe",
}
_ATTENDING = "full_attention", "sliding_attention", "hybrid"
_RECURRENT = "linear_attention", "conv", "hybrid"
_UNSIZED = "recurrent_gemma", "minimax", "minimax_text_01", "minimax_m1", "xlstm"


@dataclass(frozen=True)
class Attention:
    head: HeadShape
    kv_heads: int
    query_heads: int
    window: int = 0
    is_latent: bool = False
    is_shared: bool = False
    """Whether the layer reads an earlier layer's keys and values, and caches none."""


@dataclass(frozen=True)
class Recurrence:
    convolved: int
    """The elements of the convolution's state, which has the model's dtype."""
    state: int
    """The elements of the recurrent state, which is float32."""
    weights: int


@dataclass(frozen=True)
class Layer:
    kind: str
    attention: Attention | None
    recurrence: Recurrence | None


def layers_of(config: Config, dtype: str) -> list[Layer]:
    _check_family(config)
    kinds, layers = _kinds(config), []
    overrides = {str(key).lstrip("0") or "0": key for key in config.within("per_layer_config").settings}
    first_shared, modes = len(kinds) - config.count("num_kv_shared_layers", 0), config.listed("kv_sharing_modes", str)
    for index, kind in enumerate(kinds):
        if kind not in (*_ATTENDING, *_RECURRENT, "mlp", "moe"):
            raise config.error(f"layer {index} is {kind!r:.40}, whose cache kvfold cannot size")
        layer_config = config.updated(config.within("per_layer_config").within(overrides.get(str(index), "")).settings)
        is_shared = index >= first_shared or (modes or [])[index : index + 1] == ["reuse"]
        attention = _attention(layer_config, kind, dtype, is_shared=is_shared) if kind in _ATTENDING else None
        layers.append(Layer(kind, attention, _recurrence(layer_config, kind) if kind in _RECURRENT else None))
    return layers


def _check_family(config: Config) -> None:
    if config.family in _UNSIZED or config.family.startswith("rwkv"):
        raise config.error(f"the model is a {config.family!r:.40}, whose recurrent state kvfold cannot size")
    is_masked = any(name.endswith("ForMaskedLM") for name in config.listed("architectures", str) or [])
    if (is_masked or config.family.endswith(("bert", "berta"))) and not config.get("is_decoder"):
        raise config.error("the model is an encoder, which has no KV cache")


def _kinds(config: Config) -> list[str]:
    pattern = config.get("hybrid_override_pattern")
    if named := config.listed("layer_types", str) or (isinstance(pattern, str) and list(pattern)):
        if len(named) > MOST_LAYERS or len(named) != config.count("num_hidden_layers", len(named)):
            raise config.error(f"layer_types has {len(named)} entries, which is not num_hidden_layers")
        return [_KINDS.get(kind, kind) for kind in named]
    layers = range(config.count("num_hidden_layers"))
    if config.family == "falcon_h1":
        return ["hybrid"] * len(layers)
    if (attending := _attending_layers(config, layers)) is not None:
        recurrent_kind = "conv" if config.family.startswith("lfm2") else "linear_attention"
        return ["full_attention" if index in attending else recurrent_kind for index in layers]
    if not _window(config):
        return ["full_attention"] * len(layers)
    period = config.get("sliding_window_pattern", _PERIODS.get(config.family, 4 * (config.family == "llama4_text")))
    period = len(period) if isinstance(period, str) else period if isinstance(period, int) else 0
    first = config.count("max_window_layers", 0)
    slides = (index >= first and not (period and (index + 1) % period == 0) for index in layers)
    return ["sliding_attention" if is_sliding else "full_attention" for is_sliding in slides]


def _attending_layers(config: Config, layers: range) -> set[int] | None:
    """Return the attention layers of a recurrent hybrid, or None if the model is not one."""
    if config.get("attn_layer_period"):
        return set(layers[config.count("attn_layer_offset", 0) :: config.count("attn_layer_period")])
    if config.get("linear_attn_config"):
        return {number - 1 for number in config.within("linear_attn_config").listed("full_attn_layers") or []}
    if config.get("linear_num_value_heads"):
        interval = config.count("full_attention_interval", 4)
        return set(layers[interval - 1 :: interval])
    if config.get("full_attn_idxs") or config.family in ("bamba", "mamba", "mamba2", "falcon_mamba"):
        return set(config.listed("full_attn_idxs") or config.listed("attn_layer_indices") or [])
    return None


def _window(config: Config) -> int:
    if config.get("use_sliding_window") is False:
        return 0
    return config.count("sliding_window", 0) or config.count("attention_chunk_size", 0)


def _attention(config: Config, kind: str, dtype: str, *, is_shared: bool) -> Attention:
    heads, window = config.count("num_attention_heads"), 0
    if kind == "sliding_attention":
        window = config.count("attention_chunk_size", 0) or config.count("sliding_window")
    if config.get("kv_lora_rank"):
        head = HeadShape(config.count("qk_rope_head_dim", 64), config.count("kv_lora_rank"), dtype)
        return Attention(head, 1, heads, window, is_latent=True)
    if kind == "full_attention":
        names = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}
        config = config.updated(
            {name: config.get(global_name) for name, global_name in names.items() if config.get(global_name)}
        )
    is_multi_query = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if is_multi_query else config.count("num_key_value_heads", heads)
    if heads % kv_heads:
        raise config.error(f"num_key_value_heads ({kv_heads}) does not divide num_attention_heads ({heads})")
    head_dim = config.count("head_dim", 0) or max(config.count("hidden_size") // heads, 1)
    head = HeadShape(head_dim, config.count("v_head_dim", head_dim), dtype)
    return Attention(head, kv_heads, heads, window, is_shared=is_shared)


def _recurrence(config: Config, kind: str) -> Recurrence:
    hidden = config.count("hidden_size")

    def first(*names: str, default: int | None = None) -> int:
        return config.count(next((name for name in names if config.get(name)), names[0]), default)

    if kind == "conv":
        return Recurrence(hidden * config.count("conv_L_cache", 3), 0, 4 * hidden**2)
    if config.get("linear_num_value_heads"):  # a gated delta rule
        heads, head_dim = config.count("linear_num_value_heads"), config.count("linear_key_head_dim")
        keys, values = config.count("linear_num_key_heads") * head_dim, heads * config.count("linear_value_head_dim")
        kernel = config.count("linear_conv_kernel_dim", 4)
        return Recurrence((2 * keys + values) * kernel, head_dim * values, hidden * (2 * keys + 3 * values + 2 * heads))
    if config.get("linear_num_heads") or config.get("linear_attn_config"):  # Kimi's delta attention
        older = config.within("linear_attn_config")
        heads = config.count("linear_num_heads", older.get("num_heads"))
        head_dim = config.count("linear_head_dim", older.get("head_dim"))
        kernel = config.count("linear_conv_kernel_dim", older.get("short_conv_kernel_size", 4))
        inner = heads * head_dim
        return Recurrence(3 * inner * kernel, inner * head_dim, 4 * hidden * inner + 2 * head_dim * (hidden + inner))
    state = first("mamba_d_state", "ssm_state_size", "state_size")
    inner = config.count("mamba_d_ssm", first("mamba_expand", "expand", default=2) * hidden)
    if config.get("mamba_num_heads"):
        inner = config.count("mamba_num_heads") * config.count("mamba_head_dim")
    # From Mamba-2 on, the convolution also covers the state's input and output matrices.
    channels = inner + 2 * first("mamba_n_groups", "n_groups", default=0) * state
    kernel = first("mamba_d_conv", "conv_kernel", default=4)
    steps = 0 if channels > inner else inner * (hidden // 8 + 3 * state)
    return Recurrence(channels * kernel, inner * state, hidden * (2 * inner + channels) + steps)
