import subprocess
import sys

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support import KERNELS, build_model, tokens
from transformers import AutoModelForCausalLM

import kvfold
from kvfold.models.identity.fingerprint import fingerprint

IDS = tokens(1, 9)


def assert_loads_as_transformers_does(folder):
    model, stock = kvfold.load_model(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    assert (type(model), model.name_or_path) == (type(stock), stock.name_or_path)
    assert model.config.to_dict() == stock.config.to_dict()
    assert model.generation_config.to_dict() == stock.generation_config.to_dict()
    actual, expected = (
        {**dict(loaded.named_parameters()), **dict(loaded.named_buffers())} for loaded in (model, stock)
    )
    assert {name: tensor.dtype for name, tensor in actual.items()} == {k: v.dtype for k, v in expected.items()}
    assert all(torch.equal(tensor, expected[name]) for name, tensor in actual.items())
    assert fingerprint(model) == fingerprint(stock)
    torch.testing.assert_close(model(IDS).logits, stock(IDS).logits, atol=1e-4, rtol=0)


def rewrite(folder, change):
    tensors = safetensors.torch.load((path := folder / "model.safetensors").read_bytes())
    path.write_bytes(safetensors.torch.save(change(tensors), {"format": "pt"}))


@pytest.mark.parametrize("family", ["gemma3_text", "gpt2", "qwen2_moe", "jamba"])
@pytest.mark.filterwarnings("error::kvfold.SlowKernelWarning")
def test_shards_experts_and_buffers(tmp_path, family):
    model = build_model(family, torch.bfloat16, vocab_size=112, **{"num_experts": 4} if "moe" in family else {})
    model.generation_config.repetition_penalty = 1.1
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert_loads_as_transformers_does(tmp_path)


def test_mixed_dtypes_and_a_head_that_is_not_really_tied(tmp_path):
    def change(tensors):
        dtypes = torch.bfloat16, torch.float16, torch.float32
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
        return {name: tensors[name].to(dtypes[index % 3]) for index, name in enumerate(sorted(tensors))}

    build_model("llama", vocab_size=112, tie_word_embeddings=True).save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    (tmp_path / "generation_config.json").unlink()
    assert_loads_as_transformers_does(tmp_path)


def test_the_decoder_of_a_larger_model(tmp_path):
    text = build_model("gemma3_text", vocab_size=112).config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(tmp_path)
    assert_loads_as_transformers_does(tmp_path)


def test_an_adapter_beside_the_weights_is_loaded(tmp_path):
    (model := build_model("llama", torch.bfloat16, vocab_size=112)).save_pretrained(tmp_path)
    peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False)).save_pretrained(tmp_path)
    assert_loads_as_transformers_does(tmp_path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_model_outlives_its_file(tmp_path, dtype):
    build_model("llama", dtype, vocab_size=112).save_pretrained(tmp_path)
    expected = (model := kvfold.load_model(tmp_path))(IDS).logits
    rewrite(tmp_path, lambda tensors: {name: -tensor for name, tensor in tensors.items()})
    assert torch.equal(model(IDS).logits, expected)


LIMITED = """
import resource, sys, psutil, kvfold
kvfold.load_model(sys.argv[1])
for room in (40 << 20, 130 << 20):
    resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + room, resource.RLIM_INFINITY))
    try:
        print(kvfold.load_model(sys.argv[2]).num_parameters())
    except kvfold.InputError as error:
        print(error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or not KERNELS[0].multiply, reason="it needs Linux, and 16-bit weights")
def test_it_loads_in_less_than_float32_takes_or_is_refused_at_once(tmp_path):
    build_model("llama", torch.bfloat16).save_pretrained(tmp_path / "tiny")
    model = build_model("llama", torch.bfloat16, hidden_size=512, intermediate_size=4096, num_hidden_layers=6)
    model.save_pretrained(tmp_path / "large")
    arguments = sys.executable, "-c", LIMITED, tmp_path / "tiny", tmp_path / "large"
    refusal, count = subprocess.run(arguments, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "of memory is free" in refusal
    assert count == str(model.num_parameters())
    assert 4 * int(count) > 130 << 20
