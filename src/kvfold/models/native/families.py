"""The model families that the native decoder runs, and how each differs from Llama."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama. Biases, the activation and scales are read from the modules instead."""

    has_fused_projections: bool = False
    """`qkv_proj` and `gate_up_proj`."""
    has_shared_mlp: bool = False
    """Granite 4's `shared_mlp`, which is all of the MLP in its dense models."""
    has_qk_norm: bool = False
    has_output_norms: bool = False
    """The outputs of attention and of the MLP are normalised before they join the residual."""
    norm_offset: float = 0.0
    """Added to each RMSNorm weight."""
    scales_embeddings: bool = False
    has_attention_softcap: bool = False
    has_logit_softcap: bool = False
    has_rope_per_layer_type: bool = False
    has_nope_layers: bool = False
    has_multipliers: bool = False
    """Whether the embeddings, the residual branches and the logits are scaled, as in Granite."""
    has_experts: bool = False
    """Whether some or all of its MLPs are mixtures of experts."""
    may_skip_renormalising: bool = False
    """Whether a router's `norm_topk_prob` says if the chosen experts' weights are scaled to a sum of 1."""


_GEMMA = Family(has_output_norms=True, norm_offset=1.0, scales_embeddings=True, has_logit_softcap=True)

FAMILIES = {
    "llama": Family(),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(has_qk_norm=True),
    "phi3": Family(has_fused_projections=True),
    "gemma2": replace(_GEMMA, has_attention_softcap=True),
    "gemma3_text": replace(_GEMMA, has_qk_norm=True, has_rope_per_layer_type=True),
    "granite": Family(has_multipliers=True),
    "granitemoehybrid": Family(has_multipliers=True, has_shared_mlp=True),
    "smollm3": Family(has_nope_layers=True),
    "mixtral": Family(has_experts=True),
    "qwen3_moe": Family(has_qk_norm=True, has_experts=True, may_skip_renormalising=True),
}
"""By `config.model_type`."""


class NotNativeError(Exception):
    """Its message completes "The model runs on transformers' modules, because"."""
