"""The size of a model's weights. Norms and biases are left out."""

from kvfold.models.anatomy import Attention, Layer
from kvfold.models.configs import Config
from kvfold.models.weights.formats import GROUP_INPUTS, TILE_OUTPUTS, WeightFormat, WeightScheme

_UNGATED = {"bloom", "falcon", "gpt2", "gpt_bigcode", "gpt_neox", "gptj", "nemotron", "nemotron_h", "opt"}
_UNGATED |= {"persimmon", "phi", "starcoder2"}
_LEARNED_POSITIONS = {"gpt2", "gpt_bigcode", "opt"}
_TRANSPOSED_EXPERTS = {"aria_text", "ergo", "gpt_oss", "llama4_text"}  # which stay in float32
_NARROW_BLOCK = 16
_SCALE_BITS = 0.25  # for each quantised weight


def count_weights(config: Config, layers: list[Layer], itemsize: int, *, narrow: bool = False) -> tuple[int, int]:
    """Return the count and the bytes of the weights.

    With `narrow`, those that `load_model` holds in 16 bits take two.
    """
    hidden, vocabulary = config.count("hidden_size"), config.count("vocab_size")
    rows = vocabulary * (1 if config.get("tie_word_embeddings", True) else 2)
    rows += config.count("max_position_embeddings", 0) * (config.family in _LEARNED_POSITIONS)
    per_layer_inputs = config.count("hidden_size_per_layer_input", 0) * len(layers)
    embeddings = rows * hidden + per_layer_inputs * (config.count("vocab_size_per_layer_input", 0) + 3 * hidden)
    attention = sum(_attention(config, layer.attention) for layer in layers if layer.attention)
    mixers = attention + sum(layer.recurrence.weights for layer in layers if layer.recurrence)
    feed_forward = sum(_feed_forward(config, index, layer.kind) for index, layer in enumerate(layers))
    total, quantisation = embeddings + mixers + feed_forward, config.within("quantization_config")
    if narrow and config.packed_bytes:
        return total, config.packed_bytes
    if bits := _quantised_bits(quantisation):
        packed = feed_forward + mixers * (quantisation.get("quant_method") != "mxfp4")
        return total, int((total - packed) * itemsize + packed * (bits + _SCALE_BITS * (bits < 8)) / 8)
    narrowed = 0
    if narrow and hidden % _NARROW_BLOCK == 0 and config.family != "gpt2":  # which has no linear layers
        narrowed = attention + embeddings * (vocabulary % _NARROW_BLOCK == 0)
        narrowed += feed_forward * (config.family not in _TRANSPOSED_EXPERTS)
    return total, (total - narrowed) * itemsize + 2 * narrowed


def can_quantize(config: Config) -> bool:
    """Whether `weights=` quantises all of the model's large matrices."""
    widths = (config.get(name, 0) for name in ("hidden_size", "intermediate_size", "moe_intermediate_size"))
    return (
        config.family not in ("gpt2", *_TRANSPOSED_EXPERTS)
        and not (config.packed_bytes or config.get("quantization_config"))
        and all(isinstance(width, int) and width % GROUP_INPUTS == 0 for width in widths)
    )


def quantized_bytes(config: Config, layers: list[Layer], scheme: WeightScheme) -> int:
    """Return the bytes of the weights of a model that `can_quantize`. Those that stay as they are count as float32."""
    hidden, total = config.count("hidden_size"), count_weights(config, layers, 4)[0]
    vocabulary = config.count("vocab_size") * hidden * (1 if config.get("tie_word_embeddings", True) else 2)
    plain = config.count("max_position_embeddings", 0) * hidden * (config.family in _LEARNED_POSITIONS)
    plain += (
        config.count("hidden_size_per_layer_input", 0) * config.count("vocab_size_per_layer_input", 0) * len(layers)
    )
    if experts := config.count("num_experts", 0):  # whose routers are not quantised
        plain += hidden * experts * sum(not _is_dense(config, index) for index in range(len(layers)))
    for layer in filter(None, (layer.attention for layer in layers)):
        if layer.is_latent:  # its up-projection
            up = config.count("qk_nope_head_dim") + config.count("v_head_dim")
            plain += layer.head.value_width * layer.query_heads * up

    def size(format: WeightFormat, count: int) -> int:
        return count * format.nbytes(TILE_OUTPUTS, hidden) // (TILE_OUTPUTS * hidden)

    return size(scheme.vocabulary, vocabulary) + size(scheme.linear, total - vocabulary - plain) + 4 * plain


def _quantised_bits(settings: Config) -> int:
    if settings.get("load_in_4bit") or settings.get("quant_method") == "mxfp4":
        return 4
    if groups := (within := settings.within("config_groups")).settings:  # of compressed-tensors
        return max(within.within(name).within("weights").count("num_bits", 0) for name in groups)
    return 8 if settings.get("load_in_8bit") or settings.get("quant_method") == "fp8" else settings.count("bits", 0)


def _attention(config: Config, layer: Attention) -> int:
    hidden, heads, head = config.count("hidden_size"), layer.query_heads, layer.head
    if layer.is_latent:
        plain, values = config.count("qk_nope_head_dim"), config.count("v_head_dim")
        query_dim, rank = heads * (plain + head.key_width), config.count("q_lora_rank", 0)
        queries = rank * (hidden + query_dim) if rank else hidden * query_dim
        latent = hidden * (head.key_width + head.value_width) + head.value_width * heads * (plain + values)
        return queries + latent + heads * values * hidden
    gates = heads * head.key_width * bool(config.get("linear_num_value_heads"))
    return hidden * ((heads + layer.kv_heads * (not layer.is_shared)) * (head.key_width + head.value_width) + gates)


def _feed_forward(config: Config, index: int, kind: str) -> int:
    hidden, family = config.count("hidden_size"), config.family
    if "mamba" in family or (family == "nemotron_h" and kind not in ("mlp", "moe")):
        return 0
    if isinstance(sizes := config.get("intermediate_size"), list) and sizes:
        config = config.updated({"intermediate_size": sizes[index % len(sizes)]})
    if "n_inner" in config.settings:  # where null means the default
        config = config.updated({"intermediate_size": None})
    matrices, experts = hidden * (2 if family in _UNGATED else 3), config.count("num_experts", 0)
    inner = config.count("intermediate_size", 4 * hidden if family in _UNGATED else None)
    if config.get("block_auto_adjust_ff_dim"):
        inner = 2 * inner // 3 + -(2 * inner // 3) % config.count("block_multiple_of", 256)
    if experts < 2 or kind == "mlp" or _is_dense(config, index):
        return matrices * config.count("intermediate_size_mlp", config.count("shared_intermediate_size", inner))
    each = config.count("moe_intermediate_size", inner)
    shared = each * config.count("n_shared_experts", int(family == "llama4_text"))
    for name in ("shared_expert_intermediate_size", "shared_intermediate_size", "moe_shared_expert_intermediate_size"):
        shared = config.count(name, 0) or shared
    return matrices * (experts * each + shared + inner * bool(config.get("enable_moe_block"))) + hidden * experts


def _is_dense(config: Config, index: int) -> bool:
    if kinds := config.listed("mlp_layer_types", str):
        return kinds[index : index + 1] == ["dense"]
    step = config.count("decoder_sparse_step", config.count("interleave_moe_layer_step", 1))
    return (
        index < config.count("first_k_dense_replace", 0)
        or index in (config.listed("mlp_only_layers") or [])
        or (index + 1) % step != 0
        or index % config.count("expert_layer_period", 1) != config.count("expert_layer_offset", 0)
    )
