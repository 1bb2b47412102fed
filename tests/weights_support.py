"""Tiny checkpoints, and the stock model that quantised weights are compared with."""

import torch
from support import FAMILIES, build_model
from transformers import AutoModelForCausalLM

import kvfold
from kvfold.models.weights.quantized import QuantizedWeight

EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 18, "num_experts_per_tok": 3, "moe_intermediate_size": 32},
}


def save_checkpoint(folder, family="llama", **settings):
    """Save a bfloat16 model, with norms and biases that are not the trivial ones."""
    if "layer_types" in (defaults := FAMILIES.get(family, {})):
        settings = {"layer_types": defaults["layer_types"] * (settings.get("num_hidden_layers", 2) // 2), **settings}
    if family.startswith("granite"):  # whose default of 1 makes attention so sharp that it magnifies any rounding
        settings["attention_multiplier"] = 0.2
    if family == "granitemoehybrid":  # as the dense Granite 4 models are
        settings |= {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}
    model = build_model(family, torch.bfloat16, **{"vocab_size": 112, **EXPERTS.get(family, {}), **settings})
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return folder


def stock_model(folder, like=None):
    """Load a checkpoint with transformers. With `like`, it holds the values of that model's quantised weights."""
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    for name, weight in like.named_parameters() if like else ():
        if isinstance(weight, QuantizedWeight):
            stock.get_parameter(name).data = weight.widened()
    return stock.requires_grad_(False)


def formats_of(model):
    return {name: weight.format for name, weight in model.named_parameters() if isinstance(weight, QuantizedWeight)}


def typical_error(actual, expected):
    """Return the median over tokens of the relative error. Rounding sends a few tokens to other experts."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()


def engine_error(model, stock, prompts):
    """Return the median error of an engine's log-probabilities, and the name of the decoder that it ran."""
    with kvfold.Engine(model, kv_memory="8MiB") as engine:
        replies = engine.generate(prompts, max_tokens=4, temperature=0, logprobs=0, prompt_logprobs=True)
        decoder = engine.stats().decoder
    errors = []
    for prompt, reply in zip(prompts, replies, strict=True):
        text = torch.tensor(prompt + reply.token_ids)
        expected = stock(text[None]).logits[0, :-1].log_softmax(-1).gather(1, text[1:, None])[:, 0]
        errors.append(torch.tensor([entry.logprob for entry in reply.prompt_logprobs + reply.logprobs]) - expected)
    return torch.cat(errors).abs().median(), decoder
