import copy

import pytest
import torch
from support import build_model, kept_positions

import kvfold
from kvfold.cli.conversation import Conversation, Sampling

FORGETFUL_TEMPLATE = "{% for m in messages %}{{ m.content if m.role == 'user' else 'Gone.' }}\n{% endfor %}"
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}


@pytest.mark.parametrize("template", ["default", FORGETFUL_TEMPLATE])
@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gemma2", {}), ("phi3", {"original_max_position_embeddings": 100, "rope_parameters": LONG_ROPE})],
)
def test_each_turn_is_the_stock_answer_to_the_whole_history(tokenizer, family, settings, template):
    tokenizer = copy.deepcopy(tokenizer)
    tokenizer.chat_template = tokenizer.chat_template if template == "default" else template
    model, stock = (
        build_model(family, attention=kind, vocab_size=len(tokenizer), **settings) for kind in (None, "eager")
    )
    conversation, messages = Conversation(model, tokenizer, kvfold.Cache(model), chunk_tokens=32), []
    for question in ("Hello there. " * 10, "And then? " * 40, "Why?"):
        pieces = []
        reply = conversation.ask(question, Sampling(6), on_text=pieces.append)
        messages.append({"role": "user", "content": question})
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").input_ids
        expected = stock.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6)[0, ids.shape[1] :]
        assert reply.text == "".join(pieces) == tokenizer.decode(expected, skip_special_tokens=True)
        messages.append({"role": "assistant", "content": reply.text})
    assert reply.cached_tokens > 150 or family == "gemma2"


def test_a_turn_that_fails_is_forgotten(tokenizer):
    model = build_model("llama", vocab_size=len(tokenizer))
    capped = Conversation(model, tokenizer, kvfold.Cache(model, max_bytes="200KiB"), chunk_tokens=64)
    fresh = Conversation(model, tokenizer, kvfold.Cache(model))
    for conversation in (capped, fresh):
        conversation.ask("Hello.", Sampling(4))
    with pytest.raises(kvfold.CacheFullError):
        capped.ask("word " * 1000, Sampling(4))
    with pytest.raises(kvfold.ContextLengthError, match="over"):
        capped.ask("word " * 1_000_000, Sampling(4))
    assert capped.ask("Again.", Sampling(4)).text == fresh.ask("Again.", Sampling(4)).text


@pytest.mark.parametrize("recipe", ["kvzip(keep=0.3)+q4", "h2o(budget=100)+q4", "streaming(budget=100)"])
def test_an_evicting_cache_has_the_last_question_whole(tokenizer, recipe):
    model = build_model("llama", vocab_size=len(tokenizer))
    cache = kvfold.Cache(model, recipe)
    conversation = Conversation(model, tokenizer, cache)
    for question in ("A long document. " * 120, "And a short question?"):
        reply = conversation.ask(question, Sampling(3))
    assert cache.stats().tokens_stored < reply.prompt_tokens / 2
    last = set(range(reply.prompt_tokens - 12, reply.prompt_tokens))
    assert all(last <= set(positions) for layer in kept_positions(cache) for positions in layer)
