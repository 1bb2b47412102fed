import subprocess
import sys

import pytest
from support import KERNELS, model_pair

import kvfold


def test_the_default_is_the_fastest_native_kernel():
    assert kvfold.Cache(model_pair("llama")[0]).stats().kernel == KERNELS[0].name
    assert [kernel.name for kernel in KERNELS[-2:]] == ["cpu-portable", "reference"]


def test_the_variable_is_read_when_each_cache_is_built(monkeypatch):
    caches = []
    for name in ("reference", " Portable "):
        monkeypatch.setenv("KVFOLD_KERNEL", name)
        caches.append(kvfold.Cache(model_pair("llama")[0]))
    assert [cache.stats().kernel for cache in caches] == ["reference", "cpu-portable"]


def test_an_unknown_kernel_is_refused(monkeypatch):
    monkeypatch.setenv("KVFOLD_KERNEL", "refrence")
    with pytest.raises(kvfold.Error, match="Did you mean 'reference'"):
        kvfold.Cache(model_pair("llama")[0])


def test_without_the_native_module_it_works_and_warns_once():
    code = """
import sys, warnings
sys.modules["kvfold.kernels._native"] = None
warnings.simplefilter("always")
import kvfold, torch, transformers
config = transformers.LlamaConfig(vocab_size=9, hidden_size=32, num_attention_heads=2, num_hidden_layers=1)
model = transformers.LlamaForCausalLM(config).eval()
for _ in range(2):
    cache = kvfold.Cache(model, "q4")
    model(torch.ones(1, 200, dtype=torch.long), cache=cache)
print(cache.stats().kernel, cache.stats().tokens_seen)
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert result.stdout.split() == ["reference", "200"]
    assert result.stderr.count("slow reference path") == 1
