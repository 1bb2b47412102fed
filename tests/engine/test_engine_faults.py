"""Bad input to the engine, and one request's trouble beside the others."""

import logging
import math
import os
from dataclasses import dataclass

import pytest
import torch
from serving_support import assert_no_page_has_leaked, gated, prompts_of, steady_model, stock_reply
from support import build_model, model_pair

import kvfold
from kvfold import Engine


@pytest.fixture(scope="module")
def engine():
    with Engine(model_pair("llama")[0], kv_memory="1MiB") as engine:
        yield engine


@pytest.mark.parametrize(
    ("prompt", "options", "error", "words"),
    [
        ([], {}, kvfold.InputError, "empty"),
        ([3, 101], {}, kvfold.InputError, "no token 101"),
        ([-1], {}, kvfold.InputError, "no token -1"),
        ([1.5], {}, kvfold.InputError, "A prompt is"),
        ("text", {}, kvfold.InputError, "Without a tokenizer"),
        ([3] * 2048, {}, kvfold.ContextLengthError, "2,048"),
        ([3] * 100, {"max_tokens": 2000}, kvfold.ContextLengthError, "max_tokens to 1,948"),
        ([3] * 1000, {}, kvfold.CacheFullError, "Shorten the prompt"),
        ([3] * 900, {"max_tokens": 200}, kvfold.CacheFullError, "max_tokens to 60"),
        ([3], {"max_new_tokens": 4}, kvfold.InputError, "Did you mean 'max_tokens'"),
        ([3], {"max_tokens": 1.5}, kvfold.InputError, "whole number"),
        ([3], {"temperature": math.nan}, kvfold.InputError, "temperature"),
        ([3], {"logit_bias": {101: 1}}, kvfold.InputError, "logit_bias"),
        ([3], {"stop": "a"}, kvfold.InputError, "tokenizer"),
        ([3], {"stop": [4]}, kvfold.InputError, "stop must be"),
    ],
)
def test_a_bad_request_is_refused_at_once(engine, prompt, options, error, words):
    with pytest.raises(error, match=words):
        engine.submit(prompt, **options)
    assert engine.stats().steps == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"kv_memory": 100}, "shortest request"),
        ({"kv_memory": "lots"}, "kv_memory"),
        ({"preemption": "swop"}, "'swap'"),
        ({"recipe": "h2o"}, "needs a size"),
        ({"chunk_tokens": 0}, "chunk_tokens"),
        ({"store": "kv/"}, "kvfold.Store"),
    ],
)
def test_bad_settings(options, words):
    with pytest.raises(kvfold.Error, match=words):
        Engine(model_pair("llama")[0], **options)


def test_a_model_that_ignores_positions_or_has_no_head_is_refused():
    model = build_model("gpt2")
    with pytest.raises(kvfold.UnsupportedModelError, match="no logits"):
        Engine(model.transformer)
    model.register_forward_pre_hook(lambda _, given, named: (given, named | {"position_ids": None}), with_kwargs=True)
    with pytest.raises(kvfold.UnsupportedModelError, match="share a pass"):
        Engine(model)


def test_a_full_queue_refuses_and_a_cancelled_request_frees_its_pages_by_the_next_step():
    model = model_pair("llama")[0]
    with Engine(model, max_running=1, max_waiting=2, share_prefixes=False) as engine, gated(model) as gate:
        running = engine.submit([3] * 500, max_tokens=100)
        gate.let(1)
        waiting = [engine.submit([4], max_tokens=3) for _ in range(2)]
        with pytest.raises(kvfold.QueueFullError):
            engine.submit([5])
        assert (engine.stats().running, engine.stats().waiting) == (1, 2)
        with pytest.raises(TimeoutError):
            running.result(0)
        running.cancel(), waiting[1].cancel()
        gate.let(1)
        assert (running.result(0).finish_reason, len(running.result(0).token_ids)) == ("cancelled", 2)
        assert engine.loop.core.memory.used_bytes == 0
        gate.open()
        assert [len(request.result().token_ids) for request in waiting] == [3, 0]


@pytest.mark.parametrize("recipe", ["exact", "keydiff(budget=40)+q4"])
@pytest.mark.parametrize("fault", ["prompt", "reply", "nan"])
def test_one_requests_failure_in_the_model_harms_no_other(recipe, fault, caplog):
    model, prompts = steady_model(), prompts_of(150, 30, 400, 60)
    with Engine(model, recipe, chunk_tokens=256) as engine:
        expected = [reply.token_ids for reply in engine.generate(prompts, max_tokens=12)]

    def trap(module, given, named, output):
        trapped = named["position_ids"] == (390 if fault == "prompt" else 404)
        if trapped.any() and fault != "nan":
            raise ValueError("the secret prompt")
        return output.masked_fill(trapped[..., None], math.nan)

    model.model.layers[1].register_forward_hook(trap, with_kwargs=True)
    with caplog.at_level(logging.INFO, "kvfold"), Engine(model, recipe, chunk_tokens=256) as engine:
        requests = [engine.submit(prompt, max_tokens=12) for prompt in prompts]
        with pytest.raises(kvfold.Error if fault == "nan" else ValueError):
            requests.pop(2).result()
        assert [request.result().token_ids for request in requests] == expected[:2] + expected[3:]
        assert engine.stats().finished == {"stop": 0, "length": 3, "cancelled": 0, "error": 1}
        assert_no_page_has_leaked(engine)
    assert "secret prompt" not in caplog.text.replace('raise ValueError("the secret prompt")', "")


@dataclass(frozen=True, kw_only=True)
class Brittle(kvfold.Scorer):
    name = "brittle_in_engine"

    def score(self, head):
        if head.tokens_seen > 300:
            raise ZeroDivisionError
        return head.positions.float()


def test_a_scorer_that_breaks_the_decoding_batch_fails_only_its_request():
    model, prompts = model_pair("llama")[0], prompts_of(90, 295, 70)
    with Engine(model, Brittle(budget=40), share_prefixes=False) as engine:
        expected = [reply.token_ids for reply in engine.generate(prompts[::2], max_tokens=30)]
        requests = [engine.submit(prompt, max_tokens=30) for prompt in prompts]
        with pytest.raises(ZeroDivisionError):
            requests.pop(1).result()
        assert [request.result().token_ids for request in requests] == expected
        assert engine.stats().recomputed_tokens > 0
        assert_no_page_has_leaked(engine)


def test_the_engine_outlives_a_damaged_spill_file():
    (model, stock), (prompt,) = model_pair("llama"), prompts_of(200)
    with Engine(model, "offload(resident=0)") as engine:
        with gated(model) as gate:
            request = engine.submit(prompt, max_tokens=10)
            gate.let(2)
            os.ftruncate(engine.kv_manager.pools[0].offload_segments[0].backing.fileno(), 0)
        with pytest.raises(kvfold.SpillError):
            request.result()
        assert engine.submit(prompt, max_tokens=10).result().token_ids == stock_reply(stock, prompt, 10)


def test_a_swap_that_cannot_be_written_is_recomputed(tmp_path):
    (model, stock), prompts = model_pair("llama"), prompts_of(120, 120)
    with Engine(model, kv_memory=400_000, policy="chunked", preemption="swap", spill_dirs=tmp_path / "swap") as engine:
        (tmp_path / "swap").rmdir()
        with pytest.warns(RuntimeWarning, match="Cannot swap"):
            replies = engine.generate(prompts, max_tokens=80)
        assert engine.stats().preemptions == {"swap": 0, "recompute": 1}
    assert replies[1].token_ids == stock_reply(stock, prompts[1], 80)


def test_rotary_frequencies_that_depend_on_the_length_bound_the_context():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = build_model("llama", max_position_embeddings=64, rope_parameters=rope)
    with Engine(model) as engine, pytest.raises(kvfold.ContextLengthError, match="64"):
        engine.submit(torch.full((1, 70), 3))
