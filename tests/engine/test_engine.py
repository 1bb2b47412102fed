"""The engine against the stock model and the library, alone, batched and preempted."""

import gc
import itertools
import threading

import pytest
import torch
from serving_support import assert_no_page_has_leaked, gated, prompts_of, steady_model, stock_reply, wait_until
from support import FAMILIES, STORED_RECIPES, build_model, model_pair

import kvfold
from kvfold import Engine

CHUNK = 96
pytestmark = pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")


@torch.no_grad()
def library_logprobs(model, recipe, prompt, reply):
    cache, read = kvfold.Cache(model, recipe), len(prompt) - 1
    if "kvzip" in recipe:
        cache.prefill(prompt[: (zipped := read - 64)], chunk_size=CHUNK)
        cuts = [zipped, *range(zipped - zipped % CHUNK + CHUNK, read, CHUNK), read]
        for begin, end in itertools.pairwise(cuts):
            model(torch.tensor([prompt[begin:end]]), cache=cache)
    else:
        cache.prefill(prompt[:read], chunk_size=CHUNK)
    steps = [model(torch.tensor([[token]]), cache=cache).logits[0, 0] for token in [prompt[-1], *reply[:-1]]]
    return torch.stack(steps).log_softmax(1)[range(len(reply)), reply]


@pytest.mark.parametrize("family", [*FAMILIES, "gemma4_text"])
def test_packed_requests_get_the_stock_models_tokens(family):
    sharing = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 24, "global_head_dim": 32}
    sharing |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "vocab_size_per_layer_input": 101}
    settings = sharing if family == "gemma4_text" else {}
    model, stock = build_model(family, **settings), build_model(family, attention="eager", **settings)
    prompts = prompts_of(170, 1, 33, 2, 90)
    with Engine(model, chunk_tokens=48) as engine:
        replies = engine.generate(prompts, max_tokens=10)
        assert engine.stats().peak_running > 2
    assert [reply.token_ids for reply in replies] == [stock_reply(stock, prompt, 10) for prompt in prompts]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("recipe", STORED_RECIPES)
def test_every_recipe_gives_the_librarys_result_and_survives_preemption(recipe):
    model, prompts, new = steady_model(4 if "xcache" in recipe else 2), prompts_of(210, 140, 175), 75
    with Engine(model, recipe, chunk_tokens=CHUNK) as engine:
        free = engine.generate(prompts, max_tokens=new, logprobs=0)
        assert engine.stats().peak_running == 3
        assert_no_page_has_leaked(engine)
    logprobs = torch.tensor([entry.logprob for entry in free[1].logprobs])
    expected = library_logprobs(model, recipe, prompts[1], free[1].token_ids)
    torch.testing.assert_close(logprobs, expected, atol=1e-4, rtol=0)

    for mode in ("recompute", "swap"):
        with Engine(model, recipe, chunk_tokens=CHUNK, preemption=mode) as engine, gated(model) as gate:
            memory, requests = engine.loop.core.memory, [engine.submit(prompt, max_tokens=new) for prompt in prompts]
            gate.let(25)
            # Leaves room for the largest alone, whatever the recipe's size.
            memory.capacity = min(memory.used_bytes - 1, memory.kv_manager.most_bytes(210, new))
            gate.let(2)
            memory.capacity = max(memory.capacity, memory.kv_manager.most_bytes(210, new))
            gate.open()
            replies, stats = [request.result() for request in requests], engine.stats()
            assert_no_page_has_leaked(engine)
        assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in free]
        assert stats.preemptions[mode] == sum(reply.preemptions for reply in replies) > 0
        assert (stats.swapped_bytes > 0, stats.recomputed_tokens > 0) == (mode == "swap", mode == "recompute")
        assert (stats.read_tokens, stats.generated_tokens) == (525, 3 * new)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("recipe", [*STORED_RECIPES[:-1], "offload(resident=60KiB)+q8"])
def test_the_least_pool_that_takes_a_request_serves_many_and_is_never_exceeded(family, recipe):
    model, (shared, *suffixes) = model_pair(family)[0], prompts_of(140, 60, 1, 50)
    prompts = [shared + suffixes[0], suffixes[1], shared + suffixes[2], shared + suffixes[0]]
    with Engine(model, recipe) as engine:
        least = engine.kv_manager.most_bytes(200, 12)
    with Engine(model, recipe, kv_memory=least, chunk_tokens=CHUNK) as engine:
        assert [len(reply.token_ids) for reply in engine.generate(prompts, max_tokens=12)] == [12] * 4
        assert least // 4 < engine.stats().peak_bytes <= least
        assert_no_page_has_leaked(engine)


def test_a_smaller_recipe_runs_more_requests_at_once():
    model, running = model_pair("llama")[0], {}
    for recipe in ("exact", "q4"):
        with Engine(model, recipe, kv_memory="1MiB") as engine:
            engine.generate(prompts_of(*[490] * 10), max_tokens=20)
            running[recipe] = engine.stats().peak_running
    assert running["exact"] in (1, 2)
    assert running["q4"] >= 7


def test_each_step_is_one_pass_of_decodes_and_chunks():
    model, shapes = build_model("llama"), []
    model.register_forward_pre_hook(lambda module, arguments: shapes.extend(tuple(ids.shape) for ids in arguments[:1]))
    with Engine(model, chunk_tokens=32) as engine, gated(model) as gate:
        shapes.clear()
        first = engine.submit([5] * 10, max_tokens=4)
        gate.let(0)
        second = engine.submit(prompts_of(70)[0], max_tokens=2)
        gate.open()
        first.result(), second.result()
    assert shapes == [(1, 10), (1, 1 + 31), (1, 1 + 31), (1, 1 + 8), (1, 1)]


@pytest.mark.parametrize(("swap_seconds", "chosen"), [(0.0, "swap"), (1e3, "recompute")])
def test_auto_takes_what_it_has_measured_as_cheaper(swap_seconds, chosen):
    with Engine(model_pair("llama")[0], kv_memory=400_000, policy="chunked") as engine:
        engine.loop.core.memory.swap._fixed_seconds = swap_seconds
        engine.loop.core.memory.prefill_rate.add(10, 1)
        engine.generate(prompts_of(120, 120), max_tokens=80)
        assert engine.stats().preemptions == {"swap": 0, "recompute": 0, chosen: 1}


def test_a_seeded_request_is_the_same_alone_batched_and_preempted():
    model, prompts, options = model_pair("llama")[0], prompts_of(120, 120), {"temperature": 1, "seed": 3}
    with Engine(model) as engine:
        alone = engine.submit(prompts[1], max_tokens=80, **options).result()
        assert engine.submit(prompts[1], max_tokens=80, temperature=1, seed=4).result().token_ids != alone.token_ids
    with Engine(model, kv_memory=400_000, policy="chunked", preemption="recompute") as engine:
        crowded = engine.generate(prompts, max_tokens=80, **options)[1]
    assert (crowded.token_ids, crowded.preemptions) == (alone.token_ids, 1)


@torch.no_grad()
def test_logprobs_are_the_stock_models():
    (model, stock), (prompt,) = model_pair("llama"), prompts_of(100)
    with Engine(model, chunk_tokens=32) as engine:
        engine.submit(prompt, max_tokens=1).result()  # a hit must not skip what has to be scored
        reply = engine.submit(prompt, max_tokens=5, logprobs=3, prompt_logprobs=True, temperature=1.5).result()
        only_scored = engine.submit(prompt, max_tokens=0, prompt_logprobs=True).result()
    ids = torch.tensor(prompt + reply.token_ids)
    expected, scored = stock(ids[None, :-1]).logits[0].log_softmax(1), reply.prompt_logprobs + reply.logprobs
    assert [entry.token_id for entry in scored] == ids[1:].tolist()
    logprobs = torch.tensor([entry.logprob for entry in scored])
    torch.testing.assert_close(logprobs, expected[range(104), ids[1:]], atol=1e-4, rtol=0)
    assert [[token for token, _ in entry.top] for entry in scored] == expected.topk(3).indices.tolist()
    assert (only_scored.token_ids, len(only_scored.prompt_logprobs)) == ([], 99)


def test_the_end_token_stops_a_reply():
    model, (prompt,) = build_model("llama"), prompts_of(20)
    whole = stock_reply(model, prompt, 12)
    model.generation_config.eos_token_id = [whole[3], 5000]
    with Engine(model) as engine:
        stopped = engine.submit(prompt, max_tokens=12).result()
        assert (stopped.token_ids, stopped.finish_reason) == (whole[: whole.index(whole[3]) + 1], "stop")
        assert engine.submit(prompt, max_tokens=12, ignore_eos=True).result().token_ids == whole
        assert whole[3] not in engine.submit(prompt, max_tokens=12, min_tokens=12).result().token_ids


def test_without_max_tokens_a_reply_ends_with_the_context_or_the_pool():
    model = build_model("llama", max_position_embeddings=150)
    for kv_memory, total in (("1MiB", 150), (140_000, 128)):
        with Engine(model, kv_memory=kv_memory) as engine:
            reply = engine.submit([4] * 120).result()
        assert (120 + len(reply.token_ids), reply.finish_reason) == (total, "length")


def test_streaming_goes_past_the_models_context():
    model, (prompt,), recipe = (
        build_model("llama", max_position_embeddings=200),
        prompts_of(450),
        "streaming(budget=64)",
    )
    with Engine(model, recipe, chunk_tokens=CHUNK) as engine:
        reply = engine.submit(prompt, max_tokens=8, logprobs=0).result()
    logprobs = torch.tensor([entry.logprob for entry in reply.logprobs])
    torch.testing.assert_close(logprobs, library_logprobs(model, recipe, prompt, reply.token_ids), atol=1e-4, rtol=0)


def test_text_and_chat_from_a_folder(model_folder):
    with Engine(model_folder, "q4") as engine:
        request = engine.submit([{"role": "user", "content": "Hello"}], max_tokens=9)
        assert "".join(request) == request.result().text == engine.tokenizer.decode(request.result().token_ids)
        assert engine.tokenizer.decode(request.prompt_ids).endswith("Hello<|im_end|>\n<|im_start|>assistant\n")
        assert engine.generate(["Hello there"], max_tokens=1)[0].prompt_tokens == 2


def test_threads_share_an_engine():
    (model, stock), prompts, outputs = model_pair("llama"), prompts_of(*range(20, 28)), {}
    with Engine(model) as engine:

        def ask(index):
            outputs[index] = engine.submit(prompts[index], max_tokens=6).result().token_ids

        threads = [threading.Thread(target=ask, args=(index,)) for index in range(8)]
        for action in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                action(thread)
    assert outputs == {index: stock_reply(stock, prompt, 6) for index, prompt in enumerate(prompts)}


def test_closing_drains_or_cancels_and_a_dropped_engine_ends_its_thread():
    model = model_pair("llama")[0]
    with Engine(model) as engine:
        drained = engine.submit([3, 4], max_tokens=20)
    assert len(drained.result(0).token_ids) == 20
    assert engine.stats().cached_bytes == 0
    with pytest.raises(kvfold.InputError, match="closed"):
        engine.submit([3])
    engine = Engine(model)
    cut = engine.submit([3, 4], max_tokens=2000)
    engine.close(0)
    assert cut.result(0).finish_reason == "cancelled"

    engine = Engine(model)
    thread, request = engine.loop._thread, engine.submit([3, 4], max_tokens=20)
    del engine
    gc.collect()
    assert request.result().finish_reason == "length"
    wait_until(lambda: not thread.is_alive())
