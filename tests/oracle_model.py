"""A tiny model whose weights do not depend on the version of transformers, for comparisons with kvpress."""

import zlib

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

TOKENIZER = "openai-community/gpt2"
PROMPT = torch.from_numpy(np.random.RandomState(0).permutation(1000)[None, :320])
NEXT_TOKEN = torch.tensor([[7]])


def oracle_model(attention="sdpa"):
    config = LlamaConfig(
        vocab_size=50257,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=32,
        attn_implementation=attention,
        name_or_path=TOKENIZER,
    )
    model = LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            weights = np.random.RandomState(zlib.crc32(name.encode())).normal(0, 0.15, parameter.shape)
            parameter.data = torch.from_numpy(weights).float()
    return model
