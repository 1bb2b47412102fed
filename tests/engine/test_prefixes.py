"""Prefixes in the engine's pool and in a store."""

import threading

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from serving_support import assert_no_page_has_leaked, gated, prompts_of, steady_model, stock_reply, wait_until
from support import STORED_RECIPES, entry_files, model_pair

import kvfold
from kvfold import Engine, Recipe, Store
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.prefix_cache import PrefixCache

pytestmark = pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")


def ask(engine, prompt, new=8, **options):
    return engine.submit(prompt, max_tokens=new, **options).result()


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_hits_change_no_exact_reply(family):
    (model, stock), (system, *questions) = model_pair(family), prompts_of(150, 20, 30, 25, 9)
    with Engine(model, chunk_tokens=64) as engine:
        prompts = [system + question for question in questions[:3]]
        replies = [ask(engine, prompt) for prompt in prompts]
        prompts += [prompts[0], prompts[0] + replies[0].token_ids + questions[3]]
        replies += [ask(engine, prompt) for prompt in prompts[3:]]
        assert engine.stats().read_tokens == sum(map(len, prompts)) - sum(output.cached_tokens for output in replies)
    assert [reply.token_ids for reply in replies] == [stock_reply(stock, prompt, 8) for prompt in prompts]
    # Sliding layers cannot go back, so the second request leaves a state where the texts part.
    assert [reply.cached_tokens for reply in replies] == [0, 150 if family == "llama" else 0, 150, 169, 177]


@pytest.mark.parametrize("recipe", STORED_RECIPES[:-1])
def test_a_repeated_prompt_gets_the_same_reply_and_a_later_turn_prefills_only_its_new_tokens(recipe):
    prompt, question = prompts_of(230, 20)
    with Engine(model_pair("llama")[0], recipe, chunk_tokens=96) as engine:
        first, again = (ask(engine, prompt, logprobs=0) for _ in range(2))
        later = ask(engine, prompt + first.token_ids + question)
        assert (first.cached_tokens, again.cached_tokens, later.cached_tokens) == (0, 229, 237)
        assert [entry.logprob for entry in again.logprobs] == pytest.approx(
            [entry.logprob for entry in first.logprobs], abs=1e-4
        )
        assert_no_page_has_leaked(engine)


def test_concurrent_requests_read_and_hold_a_shared_prefix_once():
    system, *questions = prompts_of(900, *[10] * 6)
    with Engine(model_pair("llama")[0], "q4", chunk_tokens=128, share_prefixes=False) as engine:
        engine.generate([system + question for question in questions], max_tokens=60)
        apart = engine.stats()
    with Engine(model_pair("llama")[0], "q4", chunk_tokens=128) as engine:
        replies = engine.generate([system + question for question in questions], max_tokens=60)
        assert [reply.cached_tokens >= 836 for reply in replies] == [False] + [True] * 5
        assert engine.stats().peak_running == 6
    assert (apart.read_tokens, apart.cached_bytes) == (6 * 910, 0)
    with Engine(model_pair("llama")[0], "q4", chunk_tokens=128, kv_memory=apart.peak_bytes * 2 // 3) as engine:
        engine.generate([system + question for question in questions], max_tokens=60)
        assert (engine.stats().peak_running, sum(engine.stats().preemptions.values())) == (6, 0)


def test_salts_keep_users_apart():
    (prompt,) = prompts_of(100)
    with Engine(model_pair("llama")[0]) as engine:
        hits = [ask(engine, prompt, cache_salt=salt).cached_tokens for salt in ("a", "b", None, "a", None)]
    assert hits == [0, 0, 0, 99, 99]


def test_the_least_recently_used_prefix_gives_way():
    first, second, third = prompts_of(100, 100, 100)
    with Engine(model_pair("llama")[0], kv_memory=360_000) as engine:
        hits = [ask(engine, prompt).cached_tokens for prompt in (first, second, first, third, first, second)]
    assert hits == [0, 0, 99, 0, 99, 0]


def test_a_cancelled_prompt_is_a_hit_as_far_as_it_was_read():
    (model, stock), (prompt,) = model_pair("llama"), prompts_of(300)
    with Engine(model, chunk_tokens=64) as engine:
        with gated(model) as gate:
            request = engine.submit(prompt)
            gate.let(1)
            request.cancel()
        assert request.result().finish_reason == "cancelled"
        again = ask(engine, prompt)
    assert (again.cached_tokens, again.token_ids) == (128, stock_reply(stock, prompt, 8))


def test_a_lossy_request_that_began_from_a_hit_is_swapped_so_that_its_tokens_stay():
    model, (system, *questions) = steady_model(), prompts_of(200, 20, 20)
    results = []
    for is_squeezed in (False, True):
        with Engine(model, "q2", preemption="recompute") as engine, gated(model) as gate:
            requests = [engine.submit(system + question, max_tokens=30) for question in questions]
            gate.let(8)
            memory = engine.loop.core.memory
            memory.capacity = engine.stats().running_bytes - 1 if is_squeezed else memory.capacity
            gate.open()
            results.append([request.result().token_ids for request in requests])
            assert engine.stats().preemptions == {"swap": int(is_squeezed), "recompute": 0}
    assert results[0] == results[1]


texts = st.lists(st.sampled_from([2, 3, 256, 1 << 16]), min_size=1, max_size=6)


@given(st.lists(st.tuples(st.sampled_from(["", "a" * 64]), texts), max_size=12), texts, st.booleans())
def test_the_index_finds_what_trying_every_entry_would(entries, text, can_cut):
    caches = KVCacheManager(model_pair("llama")[0], Recipe.parse("q4"), 64, None)
    caches.cut_point = lambda kv_cache, tokens, prompt: tokens * (can_cut or tokens == lengths[kv_cache])
    prefixes, shared, lengths = PrefixCache(caches), [0], {}
    for salt, ids in entries:
        lengths[kv_cache := caches.empty()] = len(ids)
        prefixes.add(salt, np.array(ids), kv_cache)
        common = max(count for count in range(7) if ids[:count] == text[:count] and count <= min(len(ids), len(text)))
        shared.append(common if not salt and (can_cut or common == len(ids)) else 0)
    assert prefixes.find("", np.array(text)).tokens == max(shared)


@pytest.mark.parametrize("recipe", ["exact", "q4", "h2o(budget=150)+q4", "recall(top=20)"])
@pytest.mark.parametrize("tier", ["disk", "redis"])
def test_a_store_serves_a_later_engine_and_the_library(request, tmp_path, tier, recipe):
    model, (prompt, question) = model_pair("llama")[0], prompts_of(300, 20)
    place = {tier: tmp_path if tier == "disk" else request.getfixturevalue("server").url}
    with Store(**place) as store, Engine(model, recipe, store=store) as engine:
        turn = prompt + ask(engine, prompt).token_ids + question
        from_pool = ask(engine, turn[:-1])
        assert engine.stats().hits == {"pool": 1}
    with Store(**place) as store, Engine(model, recipe, store=store) as engine:
        assert store.open(model, recipe, torch.tensor([turn])).get_seq_length() >= 307
        assert ask(engine, turn, cache_salt="other").cached_tokens == 0
        from_store = ask(engine, prompt + turn[300:308] + question[::-1])
        assert from_store.cached_tokens == from_pool.cached_tokens == 307
        assert engine.stats().hit_tokens == {"pool": 0, tier: 307}
        assert (store.stats().hits, store.stats().misses) == (2, 1)
        assert_no_page_has_leaked(engine)
    if recipe == "exact":
        assert from_store.token_ids == stock_reply(model_pair("llama")[1], prompt + turn[300:308] + question[::-1], 8)


def test_decoding_goes_on_while_a_prefix_loads_and_the_queue_is_the_stores_hint(tmp_path, monkeypatch):
    model, (stored, other) = model_pair("llama")[0], prompts_of(300, 10)
    with Store(disk=tmp_path) as store, Engine(model, store=store) as engine:
        expected = ask(engine, stored).token_ids
    with Store(disk=tmp_path) as store, Engine(model, store=store) as engine:
        may_load, load = threading.Event(), store.backend.load
        monkeypatch.setattr(store.backend, "load", lambda *given: may_load.wait(60) and load(*given))
        decoding, loading = engine.submit(other, max_tokens=40), engine.submit(stored, max_tokens=8)
        assert len(decoding.result().token_ids) == 40
        assert not loading.done
        assert len(store.tiers.hints) >= 4
        may_load.set()
        assert (loading.result().cached_tokens, loading.result().token_ids) == (256, expected)


@pytest.mark.filterwarnings("ignore::kvfold.StoreWarning")
def test_a_damaged_entry_or_a_dead_redis_costs_only_the_hit(tmp_path, server):
    (model, stock), (prompt,) = model_pair("llama"), prompts_of(300)
    with Store(disk=tmp_path / "kv") as store, Engine(model, store=store) as engine:
        ask(engine, prompt)
    (damaged := entry_files(tmp_path / "kv")[2]).write_bytes(damaged.read_bytes()[:-9] + b"damaged!!")
    with Store(disk=tmp_path / "kv", redis=server.url) as store, Engine(model, store=store) as engine:
        server.stop()
        reply = ask(engine, prompt)
    assert (reply.cached_tokens, reply.token_ids) == (128, stock_reply(stock, prompt, 8))


def test_a_pool_for_one_request_still_works_beside_a_store(tmp_path):
    (model, stock), prompts = model_pair("llama"), prompts_of(180, 180, 180) * 2
    with Store(disk=tmp_path) as store, Engine(model, store=store, kv_memory=210_000) as engine:
        replies = [ask(engine, prompt) for prompt in prompts]
        cancelled = [engine.submit(prompt, max_tokens=8) for prompt in prompts]
        for request in cancelled:
            request.cancel()
        wait_until(lambda: all(request.done for request in cancelled))
        assert engine.stats().peak_bytes <= 210_000
        assert_no_page_has_leaked(engine)
    assert [reply.token_ids for reply in replies] == [stock_reply(stock, prompt, 8) for prompt in prompts]
    assert [reply.cached_tokens for reply in replies] == [0] * 3 + [128] * 3
    with pytest.raises(kvfold.InputError, match="is closed"):
        Engine(model, store=store)


def test_cancelling_during_a_load_holds_nobody_up(tmp_path):
    (model, _), (stored, other) = model_pair("llama"), prompts_of(300, 10)
    with Store(disk=tmp_path) as store, Engine(model, store=store) as engine:
        ask(engine, stored)
    with Store(disk=tmp_path) as store, Engine(model, store=store) as engine:
        load, began, may_end = store.backend.load, threading.Event(), threading.Event()
        store.backend.load = lambda *arguments: (began.set(), may_end.wait(60), load(*arguments))[2]
        running, loading = engine.submit(other, max_tokens=2000), engine.submit(stored)
        began.wait(60)
        loading.cancel()
        try:
            assert loading.result(30).finish_reason == "cancelled"
        finally:
            may_end.set()
        running.cancel()
        assert ask(engine, stored).cached_tokens > 200
        assert_no_page_has_leaked(engine)


def test_kvzip_compresses_short_turns_too():
    with Engine(model_pair("llama")[0], "kvzip(keep=0.25)") as engine:
        text = prompts_of(400)[0]
        for turn in range(7):
            text += ask(engine, text, 40).token_ids + prompts_of(30, seed=turn)[0]
        latest, _ = next(reversed(engine.loop.core.memory.prefix_cache._entries.values()))
        assert latest.tokens_stored() < 0.25 * len(text) + 160 < len(text) / 2


def test_a_hit_is_passed_over_if_the_reply_would_not_fit_after_it():
    (model, _), (prompt,) = model_pair("llama"), prompts_of(200)
    with Engine(model, "snapkv(keep=0.25)") as sizer:
        memory = sizer.kv_manager.most_bytes(200, 400)
    with Engine(model, "snapkv(keep=0.25)", kv_memory=memory) as engine:
        assert engine.submit(prompt + ask(engine, prompt, 300).token_ids).result().finish_reason == "length"
