"""Sizes, caps, forks and misuse."""

import copy
import dataclasses
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import build_model, feed, generate, left_padded, model_pair, tokens

import kvfold

RECIPES = ["exact", "q4", "kivi(group=16, residual=32)"]
TOKEN_BYTES_16BIT = 2 * 2 * 2 * 32 * 2  # layers, heads, sides, channels, bytes


@pytest.fixture
def model():
    return model_pair("llama")[0]


def prefilled(model, recipe, count=200, **options):
    cache = kvfold.Cache(model, recipe, **options)
    feed(model, cache, tokens(1, count), count)
    return cache


def pool_of(cache):
    return cache.state.kv_cache.groups[0].keys.pool


def next_logits(model, cache):
    return feed(model, cache.fork(), tokens(1, 3, seed=9), 1)


@pytest.mark.parametrize("recipe", RECIPES)
def test_stats_count_all_that_the_pool_holds(model, recipe):
    assert dataclasses.astuple(kvfold.Cache(model, recipe).stats())[:6] == (0,) * 6
    cache = prefilled(model, recipe, 2000)
    stats = cache.stats()
    assert (stats.tokens_seen, stats.tokens_stored, stats.offloaded_bytes) == (2000, 2000, 0)
    assert stats.bytes_16bit == 2000 * TOKEN_BYTES_16BIT
    assert pool_of(cache).used_bytes < stats.bytes == stats.peak_bytes < 1.02 * pool_of(cache).used_bytes


def test_padding_is_not_stored(model):
    cache = kvfold.Cache(model)
    generate(model, *left_padded([640, 64]), new=1, cache=cache)
    stats = cache.stats()
    assert (stats.tokens_seen, stats.tokens_stored, stats.bytes_16bit) == (640, 352, 704 * TOKEN_BYTES_16BIT)
    assert stats.ratio == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("recipe", RECIPES)
def test_sliding_layers_stop_growing(recipe):
    model, _ = model_pair("mistral")
    cache = prefilled(model, recipe, 500)
    feed(model, cache, tokens(1, 128), 1)
    peak = cache.stats().peak_bytes
    feed(model, cache, tokens(1, 1400), 50)
    assert cache.stats().tokens_stored == 149
    assert pool_of(cache).used_bytes < cache.stats().peak_bytes == peak


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_the_cap_raises_before_anything_changes(family, recipe):
    model, _ = model_pair(family)
    needed = prefilled(model, recipe, 300).stats().bytes
    assert prefilled(model, recipe, 300, max_bytes=needed).stats().bytes == needed
    with pytest.raises(kvfold.CacheFullError, match=f"{needed:,} bytes"):
        prefilled(model, recipe, 300, max_bytes=needed - 1)

    cache = prefilled(model, recipe, 10, max_bytes=prefilled(model, recipe, 20).stats().bytes)
    before, logits = cache.stats(), next_logits(model, cache)
    with pytest.raises(kvfold.CacheFullError, match="raise max_bytes"):
        feed(model, cache, tokens(1, 300), 300)
    assert cache.stats() == before
    assert torch.equal(next_logits(model, cache), logits)
    cache.max_bytes = "1 GiB"
    feed(model, cache, tokens(1, 300), 300)
    assert cache.stats().tokens_seen == 310


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 5}], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_cap_holds_through_decode(model, recipe, options):
    cap = prefilled(model, recipe, 1000).stats().bytes
    cache = kvfold.Cache(model, recipe, max_bytes=cap)
    with pytest.raises(kvfold.CacheFullError):
        generate(model, tokens(1, 10).repeat(1, 2 if "num_beams" in options else 70), new=1100, cache=cache, **options)
    assert cap / 2 < cache.stats().peak_bytes <= cap


@pytest.mark.parametrize("recipe", RECIPES)
def test_forks_share_pages_and_do_not_disturb_each_other(model, recipe):
    cache = prefilled(model, recipe, 1900)
    pool, alone, logits = pool_of(cache), pool_of(cache).used_bytes, next_logits(model, cache)
    forks = [cache.fork(), copy.copy(cache), copy.deepcopy(cache)]
    assert pool.used_bytes == alone
    for seed, fork in enumerate(forks):
        fork_logits = feed(model, fork, tokens(1, 70, seed=seed), 10)
        assert torch.equal(fork_logits, feed(model, prefilled(model, recipe, 1900), tokens(1, 70, seed=seed), 10))
    assert pool.used_bytes < 1.7 * alone
    assert torch.equal(next_logits(model, cache), logits)
    del fork, forks
    gc.collect()
    assert pool.used_bytes == alone
    cache.reset()
    assert not any(pool.slabs)


def test_forks_can_run_in_threads(model):
    cache = prefilled(model, "q4")

    def answer(seed):
        return feed(model, cache.fork(), tokens(1, 80, seed=seed), 1)

    with ThreadPoolExecutor(4) as threads:
        logits = list(threads.map(answer, range(4)))
    torch.testing.assert_close(logits, [answer(seed) for seed in range(4)], atol=1e-3, rtol=0)


def test_a_dropped_cache_is_freed_without_the_garbage_collector(model):
    gc.disable()
    try:
        cache = kvfold.Cache(model, "q4")
        generate(model, tokens(1, 200), cache=cache)
        pool = pool_of(cache)
        del cache
        assert not any(pool.slabs)
    finally:
        gc.enable()


@pytest.mark.parametrize(("recipe", "tolerance"), [("exact", 1e-4), ("q8", 0.1), ("kivi(bits=8)", 0.1)])
@pytest.mark.parametrize("count", [1, 150, 298, 300])
def test_crop(model, recipe, tolerance, count):
    ids, cache = tokens(1, 300), prefilled(model, recipe, 300)
    cache.crop(-count)
    assert cache.stats().tokens_stored == 300 - count
    ids = torch.cat([ids[:, : 300 - count], tokens(1, 200, seed=3)], dim=1)
    expected = model_pair("llama")[1](ids).logits[:, -200:]
    torch.testing.assert_close(feed(model, cache, ids[:, -200:], 50), expected, atol=tolerance, rtol=0)


def test_a_crop_that_cannot_work_changes_nothing():
    model, _ = model_pair("gemma2")
    cache = prefilled(model, "q4")
    before = cache.stats()
    for count, message in ((-5, "sliding"), (5, "minus the number"), (-201, "from -200 to 0")):
        with pytest.raises(kvfold.InputError, match=message):
            cache.crop(count)
    assert cache.stats() == before


def test_rows_can_be_repeated_and_chosen(model):
    ids, cache = tokens(2, 641), kvfold.Cache(model)
    feed(model, cache, ids[:, :640], 640)
    before = cache.stats().bytes
    cache.batch_repeat_interleave(3)
    assert cache.stats().bytes < 1.02 * before
    cache.batch_select_indices(torch.tensor([4, 0, 3]))
    ids = ids[[1, 0, 1]]
    expected = model_pair("llama")[1](ids).logits[:, -1:]
    torch.testing.assert_close(feed(model, cache, ids[:, -1:], 1), expected, atol=1e-4, rtol=0)
    with pytest.raises(kvfold.InputError, match="3 rows"):
        cache.batch_select_indices([3])


@pytest.mark.parametrize("count", [1, 300])
def test_a_pass_that_fails_halfway_changes_nothing(model, count):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    cache = prefilled(model, "q4")
    before, logits = cache.stats(), next_logits(model, cache)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        feed(model, cache, tokens(1, count), count)
    assert cache.stats() == before
    assert torch.equal(feed(model, cache, tokens(1, 3, seed=9), 1), logits)


def test_a_cache_works_in_any_gradient_mode_and_refuses_backward(model):
    ids, cache = tokens(1, 203), kvfold.Cache(model)
    with torch.inference_mode():
        model(ids[:, :200], cache=cache)
    feed(model, cache, ids[:, 200:202], 1)
    logits = model(ids[:, 202:], cache=cache).logits
    torch.testing.assert_close(logits, model(ids).logits[:, 202:], atol=1e-4, rtol=0)
    with pytest.raises(kvfold.Error, match="no gradients"):
        logits.sum().backward()


def test_autocast(model):
    ids, cache = tokens(1, 120), kvfold.Cache(model, "q8")
    with torch.autocast("cpu"):
        logits = feed(model, cache, ids, [110, 1, 9])
    assert (logits - model(ids).logits).std() < 0.05


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"attention_mask": torch.ones(1, 1, 5, 205)}, "2-D attention_mask"),
        ({"attention_mask": torch.ones(1, 5)}, "200 cached tokens and the 5 new"),
        ({"position_ids": torch.arange(5)[None]}, "starts at position 0"),
        ({"output_attentions": True}, "ordinary cache"),
        ({"input_ids": tokens(1, 1900)}, "2,100 tokens, but the model's context is 2,048"),
    ],
)
def test_a_pass_that_does_not_fit_is_refused(model, arguments, message):
    cache = prefilled(model, "q4")
    before, logits = cache.stats(), next_logits(model, cache)
    with pytest.raises(kvfold.InputError, match=message):
        model(**{"input_ids": tokens(1, 5), **arguments}, cache=cache)
    assert cache.stats() == before
    assert torch.equal(next_logits(model, cache), logits)


def test_other_misuse_is_refused(model):
    cache = kvfold.Cache(model)
    generate(model, *left_padded([9, 4]), new=1, cache=cache)
    with pytest.raises(kvfold.InputError, match="holds 2 sequences, but the input has 3"):
        model(tokens(3, 1), cache=cache)
    with pytest.raises(kvfold.InputError, match="masked earlier"):
        model(tokens(2, 1), attention_mask=torch.ones(2, 10), cache=cache)
    with pytest.raises(kvfold.InputError, match="does not go through kvfold's attention"):
        model_pair("llama")[1](tokens(2, 1), cache=cache)
    other = build_model("llama", torch.float16, num_hidden_layers=1)
    half = kvfold.Cache(other)
    with pytest.raises(kvfold.InputError, match="another model"):
        other(tokens(2, 1), cache=cache)
    with pytest.raises(kvfold.InputError, match="in float16 on cpu, but layer 0"):
        other.float()(tokens(2, 1), cache=half)
    training = build_model("gpt2").train()
    with pytest.raises(kvfold.InputError, match=r"model.eval\(\)"):
        training(tokens(1, 2), cache=kvfold.Cache(training))
    with pytest.raises(kvfold.InputError, match="fork"):
        pickle.dumps(cache)
    with pytest.raises(kvfold.InputError, match="max_bytes must be"):
        kvfold.Cache(model, max_bytes="lots")
