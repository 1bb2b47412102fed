import copy
import functools

import pytest
import torch
import transformers
from compression_support import calibrated, kl
from serving_support import assert_no_page_has_leaked, prompts_of, stock_reply
from support import HYBRIDS, assert_same_generation, build_model, feed, generate, left_padded, put, tokens

import kvfold
from kvfold import Cache, Engine
from kvfold.tools.evaluation.shared import SharedPrefill


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@functools.cache
def pair(family):
    return build_model(family), build_model(family, attention="eager")


@pytest.mark.parametrize("family", HYBRIDS)
def test_it_generates_as_the_stock_cache_does(family):
    (model, stock), (ids, mask) = pair(family), left_padded([40, 23])
    assert_same_generation(generate(model, ids, mask, 6, cache=Cache(model)), generate(stock, ids, mask, 6))
    cache = Cache(model)
    passes = torch.arange(40)[None].split([1, 20, 2, 1, 16], dim=1)
    actual = torch.cat(
        [model(ids[:1, positions[0]], position_ids=positions, cache=cache).logits for positions in passes], dim=1
    )
    torch.testing.assert_close(actual, stock(ids[:1]).logits, atol=2e-4, rtol=0)
    assert cache.stats().bytes == pytest.approx(kvfold.plan(model, 40).recipes[0].bytes, rel=0.03)


@pytest.mark.parametrize("family", ["qwen3_next", "kimi_linear", "lfm2"])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}], ids=["beams", "drafts"])
def test_beams_and_drafts(family, options):
    (model, stock), ids = pair(family), (tokens(1, 9) % 5 + 2).repeat(1, 4)
    expected = generate(stock, ids, new=8, num_beams=options.get("num_beams", 1))
    assert torch.equal(generate(model, ids, new=8, cache=Cache(model), **options).sequences, expected.sequences)


@pytest.mark.parametrize("dropped", [0, 1, 3, 5])
def test_drafts_are_taken_back_out_of_the_state(dropped):
    (model, stock), ids = pair("qwen3_next"), tokens(1, 30)
    feed(model, cache := Cache(model), ids[:, :20], 20)
    cache.activate_past_recording(recurrent_states_to_keep=4)
    with torch.no_grad():
        model(ids[:, 20:25], attention_mask=torch.ones(1, 25), cache=cache)
    cache.crop(-dropped)
    actual = feed(model, cache, ids[:, 25 - dropped :], 30)
    torch.testing.assert_close(actual, stock(ids).logits[:, 25 - dropped :], atol=2e-4, rtol=0)


@pytest.mark.parametrize("recipe", ["q8", "h2o(budget=280)+q4", "recall(top=200)", "kvquant", "auto"])
def test_forks_files_and_the_store_carry_the_state(recipe, tmp_path):
    (model, stock), ids = pair("qwen3_next"), tokens(1, 310)
    options = {"calibration": calibrated(model, recipe), "max_bytes": "120KiB" if recipe == "auto" else None}
    with kvfold.Store(ram="10MiB") as store:
        cache = put(store, model, ids[:, :300], recipe, **options)
        assert store.open(model, recipe, ids[:, :250], **options).get_seq_length() == 0
        stored = store.open(model, recipe, ids, **options)
    cache.save(tmp_path / "cache")
    others = cache.fork(), Cache.load(model, tmp_path / "cache", **options), stored
    expected = feed(model, cache, ids[:, 300:], 1)
    assert all(torch.equal(feed(model, other, ids[:, 300:], 1), expected) for other in others)
    assert kl(stock(ids).logits[:, 300:], expected) < 0.05


def test_a_pass_that_fails_in_its_last_recurrent_layer_changes_nothing():
    (model, stock), ids = pair("qwen3_next"), tokens(1, 30)
    feed(model, cache := Cache(model), ids[:, :20], 20)
    with model.model.layers[-1].mlp.register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        feed(model, cache, ids[:, 20:21], 1)
    torch.testing.assert_close(feed(model, cache, ids[:, 20:], 1), stock(ids).logits[:, 20:], atol=2e-4, rtol=0)


def test_what_it_refuses():
    model = pair("qwen3_next")[0]
    (cache := Cache(model)).prefill(tokens(1, 20))
    with pytest.raises(kvfold.InputError, match="recurrent layers"):
        cache.crop(-1)
    with pytest.raises(kvfold.CacheFullError):
        Cache(model, max_bytes=cache.stats().bytes - 1).prefill(tokens(1, 20))
    with pytest.raises(kvfold.InputError, match="another model"):
        copy.deepcopy(model)(tokens(1, 3), cache=cache)
    assert isinstance(model(tokens(1, 3), use_cache=True).cache, transformers.DynamicCache)


def test_a_shared_prefill_has_the_state():
    (model, stock), ids = pair("jamba"), tokens(1, 40)
    shared = SharedPrefill(model, None)
    cache = shared.fill(kvfold.Recipe(), shared.record(ids[:, 20:30], shared.record(ids[:, :20])))
    torch.testing.assert_close(feed(model, cache, ids[:, 30:], 1), stock(ids).logits[:, 30:], atol=2e-4, rtol=0)


@pytest.mark.parametrize(("family", "preemption"), [("qwen3_next", "swap"), ("kimi_linear", "recompute")])
def test_an_engine_batches_preempts_and_resumes(family, preemption):
    (model, stock), prompts = pair(family), prompts_of(50, 1, 61, 40)
    (alone := Cache(model)).prefill(prompts[0])
    memory = int(4.6 * alone.stats().bytes)
    with Engine(model, kv_memory=memory, preemption=preemption, policy="chunked", chunk_tokens=32) as engine:
        requests = [engine.submit(prompt, max_tokens=30) for prompt in prompts]
        assert [request.result().token_ids for request in requests] == [stock_reply(stock, ids, 30) for ids in prompts]
        assert sum(engine.stats().preemptions.values()) > 0
        first = engine.submit(prompts[0], max_tokens=5).result().token_ids
        turn = [*prompts[0], *first, 7, 8]
        reply = engine.submit(turn, max_tokens=5).result()
        assert (reply.token_ids, reply.cached_tokens) == (stock_reply(stock, turn, 5), 54)
        assert_no_page_has_leaked(engine)
