"""Pretrained models, which are downloaded on first use."""

import pytest
import torch
from support import REAL_MODEL

import kvfold
from kvfold.models.loading import load
from kvfold.tools.evaluation.bench import compare, contenders_for, passages
from kvfold.utils.text import sample_text


@pytest.fixture(scope="module")
def model():
    return kvfold.load_model(REAL_MODEL)


@pytest.mark.parametrize(
    ("name", "largest_error"), [(REAL_MODEL, 1e-4), pytest.param("openai-community/gpt2", 3e-3, marks=pytest.mark.slow)]
)
def test_fidelity_token_by_token(model, tokenizer, name, largest_error, monkeypatch):
    # GPT-2's logits reach -300, and the baseline model's are 3e-3 from those in float64.
    if name != REAL_MODEL:
        model, tokenizer = load(name, "float32")
    monkeypatch.setattr("kvfold.tools.evaluation.bench._WARM_UP_TOKENS", 1)  # no time is asserted
    contenders = contenders_for(model, map(kvfold.Recipe.parse, ["exact", "q8", "q4"]))
    ids = passages(model, tokenizer, sample_text(), 1, 640)
    stock, exact, q8, q4 = compare(model, contenders, ids, steps=40, repeats=1)
    assert (stock.ratio, stock.kl) == (0.5, 0)
    assert exact.max_logit_error < largest_error
    assert 0 < q8.kl < 1e-4
    assert q8.kl < q4.kl < 0.008
    assert q4.ratio > 2.4


@torch.no_grad()
@pytest.mark.parametrize("recipe", ["q4", "recall(top=32)"])
def test_a_pass_key_is_recalled_after_compression(model, tokenizer, recipe):
    text = sample_text()
    document = f"{text[:600]}\nThe pass key is 48213. Remember it.\n{text[600:1800]}\nWhat is the pass key?"
    ids, cache = tokenizer(document + " The pass key is", return_tensors="pt").input_ids, kvfold.Cache(model, recipe)
    model(ids[:, :-10], cache=cache, logits_to_keep=1)
    assert "48213" in tokenizer.decode(model.generate(ids, cache=cache, max_new_tokens=8)[0, ids.shape[1] :])


def test_an_answer_comes_from_quantised_pages(model, tokenizer):
    """The answer is in tokens that are too old for the residual buffer, so it has to come from 4-bit pages."""
    text, fact = sample_text(), "The capital of Zembla is"
    inputs = tokenizer(f"{text[:100]}\n{fact} Onhava.\n{text[100:1000]}\n{fact}", return_tensors="pt")
    cache = kvfold.Cache(model, "q4")
    output = model.generate(**inputs, cache=cache, max_new_tokens=4)
    assert cache.stats().ratio > 1.5
    assert torch.equal(output, model.generate(**inputs, max_new_tokens=4))
    assert "Onhava" in tokenizer.decode(output[0, -4:])
