import copy

import pytest
import torch
from compression_support import calibrated, filled
from support import build_model, feed, tokens
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import kvfold
from kvfold.models.identity.fingerprint import fingerprint
from kvfold.models.weights.narrow import W16A32Linear


def loaded(folder, family="llama", dtype=torch.bfloat16, **settings):
    """Return one checkpoint as kvfold loads it, and as transformers does."""
    build_model(family, dtype, vocab_size=112, **settings).save_pretrained(folder)
    return kvfold.load_model(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_it_gives_the_float32_logits_from_16_bit_weights(tmp_path, kernel, dtype):
    (model, stock), ids = loaded(tmp_path, "qwen2", dtype), tokens(2, 120)
    assert model.dtype == torch.float32
    assert model.state_dict()["lm_head.weight"].dtype == (dtype if kernel.multiply else torch.float32)
    actual = feed(model, kvfold.Cache(model), ids, [110, 1, 3, 6])
    torch.testing.assert_close(actual, stock(ids).logits, atol=5e-5, rtol=0)


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss", "deepseek_v3", "qwen2_moe"])
def test_other_families(tmp_path, family):
    (model, stock), ids = loaded(tmp_path, family), tokens(1, 40)
    assert isinstance(model.lm_head, W16A32Linear)
    torch.testing.assert_close(feed(model, kvfold.Cache(model), ids, [39, 1]), stock(ids).logits, atol=1e-4, rtol=0)


def test_weights_that_need_32_bits_keep_them(tmp_path):
    model, _ = loaded(tmp_path, dtype=torch.float32)
    assert {weight.dtype for weight in model.state_dict().values()} == {torch.float32}


def test_it_opens_what_the_float32_model_stored(tmp_path):
    model, stock = loaded(tmp_path, tie_word_embeddings=True)
    assert fingerprint(model) == fingerprint(stock)
    calibration = calibrated(stock, "smooth+q4")
    filled(stock, "smooth+q4", tokens(1, 200), calibration).save(tmp_path / "cache")
    assert kvfold.Cache.load(model, tmp_path / "cache", calibration=calibration).get_seq_length() == 200
    assert filled(model.bfloat16(), "smooth+q4", tokens(1, 9), calibration).get_seq_length() == 9


@pytest.mark.parametrize("is_tied", [True, False])
@torch.no_grad()
def test_changed_weights_are_not_rounded(tmp_path, is_tied):
    (model, stock), ids = loaded(tmp_path, tie_word_embeddings=is_tied), tokens(1, 9)
    model(ids)
    for variant in (model, stock):
        variant.get_input_embeddings().weight[5] = 0.123
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=5e-5, rtol=0)
    for weight in stock.parameters():
        weight += 1e-3 * torch.randn_like(weight)
    (model := kvfold.load_model(tmp_path)).load_state_dict(stock.state_dict())
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=5e-5, rtol=0)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_sees_the_products(tmp_path):
    (ours, stock), hidden = (variant.model.layers[0].mlp for variant in loaded(tmp_path)), torch.randn(2, 64)
    torch.testing.assert_close(torch.jit.trace(ours, torch.ones(2, 64))(hidden), stock(hidden))


def test_it_stays_an_ordinary_model(tmp_path):
    (model, stock), ids = loaded(tmp_path / "first", tie_word_embeddings=True), tokens(1, 20)
    model.save_pretrained(tmp_path / "second")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "second", dtype=torch.float32)
    for other in (again, copy.deepcopy(model), copy.deepcopy(model).float()):
        torch.testing.assert_close(other(ids).logits, stock(ids).logits, atol=5e-5, rtol=0)
    inputs = torch.randn(1, 5, 64, requires_grad=True)
    slopes = [torch.autograd.grad(variant(inputs_embeds=inputs).logits.sum(), inputs) for variant in (model, stock)]
    torch.testing.assert_close(*slopes)


def test_weights_that_the_model_reads_itself_are_left_in_float32(tmp_path, monkeypatch):
    def forward(mlp, hidden):
        return mlp.down_proj(hidden.to(mlp.down_proj.weight.dtype) @ mlp.up_proj.weight.T)

    monkeypatch.setattr(LlamaMLP, "forward", forward)
    with pytest.warns(kvfold.SlowKernelWarning, match="stay in float32"):
        (model, stock), ids = loaded(tmp_path), tokens(1, 9)
    wide = {name.split(".")[-2] for name, weight in model.state_dict().items() if weight.dtype == torch.float32}
    assert {name for name in wide if "norm" not in name} == {"up_proj"}
    torch.testing.assert_close(model(ids).logits, stock(ids).logits, atol=5e-5, rtol=0)


def test_bad_names_are_refused(tmp_path):
    for name, cause in ((tmp_path, "no config.json"), (None, "hub id or a path")):
        with pytest.raises(kvfold.InputError, match=cause):
            kvfold.load_model(name)
