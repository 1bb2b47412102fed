"""Pretrained models, which are downloaded on first use."""

import pytest
import torch
from support import REAL_MODEL

import kvfold
from kvfold.conversation import Conversation, Sampling
from kvfold.evaluation.bench import compare, contenders_for, passages
from kvfold.models.loading import load
from kvfold.text import sample_text


@pytest.mark.parametrize(("name", "largest_error"), [(REAL_MODEL, 1e-4), ("openai-community/gpt2", 5e-4)])
def test_fidelity_token_by_token(name, largest_error):
    # GPT-2's logits are near -100, where float32 itself is coarser.
    model, tokenizer = load(name, "float32")
    contenders = contenders_for(model, map(kvfold.Recipe.parse, ["exact", "q8", "q4"]))
    ids = passages(model, tokenizer, sample_text(), 1, 640)
    stock, exact, q8, q4 = compare(model, contenders, ids, steps=40, repeats=1)
    assert (stock.ratio, stock.kl) == (0.5, 0)
    assert exact.max_logit_error < largest_error
    assert 0 < q8.kl < 1e-4
    assert q8.kl < q4.kl < 0.008
    assert q4.ratio > 2.4


def test_a_fact_is_recalled_from_packed_pages_in_a_later_turn():
    model, tokenizer = load(REAL_MODEL, "float32")
    conversation = Conversation(model, tokenizer, kvfold.Cache(model, "q4"))
    first = conversation.ask(f"The secret code is 48213. Remember it.\n\n{sample_text()[:1500]}", Sampling(4))
    second = conversation.ask("What is the secret code?", Sampling(16))
    assert "48213" in second.text
    assert second.cached_tokens >= first.prompt_tokens


def test_the_readme_example():
    model, tokenizer = load(REAL_MODEL, "float32")
    inputs = tokenizer("The capital of France is", return_tensors="pt")
    output = model.generate(**inputs, cache=kvfold.Cache(model, "q4"), max_new_tokens=5)
    assert torch.equal(output, model.generate(**inputs, max_new_tokens=5))
    assert "Paris" in tokenizer.decode(output[0])
