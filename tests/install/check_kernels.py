"""Checks an installed wheel without a download: its kernels load, have threads, and give the stock model's logits."""

import subprocess
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import kvfold

model = LlamaForCausalLM(LlamaConfig(vocab_size=64, hidden_size=128, num_attention_heads=2, num_hidden_layers=2)).eval()
ids, cache = torch.arange(200)[None] % 64, kvfold.Cache(model)
with torch.no_grad():
    cache.prefill(ids[:, :-1])
    torch.testing.assert_close(model(ids[:, -1:], cache=cache).logits, model(ids).logits[:, -1:], atol=1e-4, rtol=0)
assert cache.stats().kernel.startswith("cpu-")
# Offload workers load the module without PyTorch.
subprocess.run([sys.executable, "-c", "from kvfold.kernels import _native; assert _native.is_threaded()"], check=True)
print(f"kvfold works, with the kernel {cache.stats().kernel}.")
