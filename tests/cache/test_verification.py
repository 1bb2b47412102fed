"""A pass that verifies drafts, against the same tokens decoded one at a time."""

import numpy as np
import pytest
import torch
from draft_support import needs_cpu_kernels
from support import build_model, decoded, model_pair, tokens
from weights_support import save_checkpoint

import kvfold
from kvfold.cache.draft_cache import DraftCache

pytestmark = needs_cpu_kernels


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def hidden(model, cache, ids):
    return model.model(input_ids=ids, cache=cache, use_cache=True).last_hidden_state


@torch.no_grad()
def assert_same_bits(model, recipe, prompt_len):
    """Each draft is partly right, and ends where the cache says that it would quantise."""
    ids, wrong = tokens(1, prompt_len + 90), tokens(1, 24, seed=1)
    (stepping := kvfold.Cache(model, recipe)).prefill(ids[:, :prompt_len])
    verifying, random = stepping.fork(), np.random.default_rng(0)
    expected = torch.cat([hidden(model, stepping, token) for token in ids[:, prompt_len:].split(1, 1)], 1)
    verifying.activate_past_recording()
    while (done := verifying.get_seq_length()) < ids.shape[1]:
        steady = int(verifying.state.kv_cache.steady_steps(verifying.state.decode_budget())[0])
        count = 1 + min(steady, random.integers(24))
        right = ids[:, done : done + 1 + random.integers(count)]
        kept, place = right.shape[1], done - prompt_len
        actual = hidden(model, verifying, torch.cat([right, wrong[:, : count - kept]], 1))
        verifying.crop(kept - count)
        assert torch.equal(actual[:, :kept], expected[:, place : place + kept]), done
    assert verifying.stats().decoder == "native"
    assert 0 < verifying.stats().acceptance < 1 < verifying.stats().tokens_per_step


@pytest.mark.sampled
@pytest.mark.parametrize("threads", [1, 2, 5], indirect=True)
@pytest.mark.parametrize("prompt_len", [1, 470, 990])
@pytest.mark.parametrize("query_heads", [2, 8, 32])
@pytest.mark.parametrize("recipe", ["exact", "f16", "q4", "q8", "q2(recent=7)"])
def test_verified_tokens_get_the_bits_of_decode_steps(recipe, query_heads, prompt_len, threads):
    assert_same_bits(build_model("llama", num_attention_heads=query_heads), recipe, prompt_len)


@pytest.mark.parametrize("weights", [None, "q8", "q4"])
def test_that_holds_for_all_weights_and_kernels(kernel, weights, tmp_path):
    if kernel.multiply:
        assert_same_bits(kvfold.load_model(save_checkpoint(tmp_path), weights=weights), "q4", 470)


@pytest.mark.parametrize("recipe", ["lossless", "offload(resident=0)+q4"])
def test_that_holds_for_pages_in_a_file(recipe):
    assert_same_bits(
        build_model("llama", num_hidden_layers=8, num_attention_heads=8, num_key_value_heads=8), recipe, 470
    )


@pytest.mark.parametrize("threads", [1, 16], indirect=True)
@torch.no_grad()
def test_a_verification_fills_the_draft_cache_with_the_most_attended_tokens(threads):
    model, ids, seen = model_pair("llama")[0], tokens(1, 706), {}
    (cache := kvfold.Cache(model, "lossless(top=64)")).prefill(ids[:, :700])
    full = cache.state.kv_cache.groups[0]
    keys, values = (decoded(table, head=1) for table in (full.keys, full.values))
    kvfold.cache.model_runner.observe(model, cache.state.kv_cache, ids[:, 700:], seen.__setitem__)
    logits = keys.double() @ seen[0].queries[0, 0, 2:].double().sum((0, 1))
    logits[:4] = logits[-16:] = torch.inf

    cache.state.draft_cache = draft_cache = DraftCache(cache.state.kv_config)
    cache.activate_past_recording()
    model(ids[:, 700:], cache=cache)
    cache.crop(-2)
    draft_cache.settle(2, 704)

    small, full = draft_cache.kv_cache.groups[0], cache.state.kv_cache.groups[0]
    kept = (decoded(small.keys, head=1)[:64, None] == keys).all(2).int().argmax(1)
    assert set(kept.tolist()) == set(logits.topk(64).indices.tolist())
    assert torch.equal(decoded(small.values, head=1)[:64], values[kept])
    assert torch.equal(decoded(small.keys, head=1)[64:], decoded(full.keys, head=1)[700:])
