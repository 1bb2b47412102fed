"""A live engine answers from the model as it is now."""

import threading

import pytest
import torch
from serving_support import gated, prompts_of, stock_reply
from support import build_model

import kvfold

ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


def scale_output(module, inputs, output):
    return output * 3


CHANGES = {
    "load_state_dict": lambda model: model.load_state_dict(
        {name: -value for name, value in model.state_dict().items()}
    ),
    "one row through .data": lambda model: model.model.layers[0].self_attn.v_proj.weight.data[3].add_(5),
    "hook": lambda model: model.model.layers[0].self_attn.k_proj.register_forward_hook(scale_output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_misses_and_stores_under_another_key(change, tmp_path):
    model, (prompt,) = build_model("llama"), prompts_of(150)
    before = stock_reply(model, prompt, 8)
    with kvfold.Store(disk=tmp_path) as store:
        with kvfold.Engine(model, store=store) as engine:
            engine.generate([prompt], max_tokens=8)
            CHANGES[change](model)
            first, second = (engine.generate([prompt], max_tokens=8)[0] for _ in range(2))
        assert (first.cached_tokens, second.cached_tokens) == (0, 149)
        assert first.token_ids == second.token_ids == stock_reply(model, prompt, 8) != before
        for owner, expected in ((model, first.token_ids), (build_model("llama"), before)):
            with kvfold.Engine(owner, store=store) as engine:
                (reply,) = engine.generate([prompt], max_tokens=8)
            assert (reply.cached_tokens > 100, reply.token_ids) == (True, expected)


def test_a_running_request_goes_on_with_the_new_model():
    model, (prompt,) = build_model("llama"), prompts_of(100)
    with kvfold.Engine(model) as engine, gated(model) as gate:
        request = engine.submit(prompt, max_tokens=12)
        gate.let(3)
        CHANGES["load_state_dict"](model)
        gate.open()
        reply = request.result().token_ids
    assert reply[4:] == stock_reply(model, prompt + reply[:4], 8)


@pytest.mark.parametrize("recipe", ["exact", "f16"])
@torch.no_grad()
def test_longrope_requests_get_the_tokens_of_passes_without_a_cache(recipe):
    model = build_model("phi3", rope_parameters=ROPE, original_max_position_embeddings=64, max_position_embeddings=256)
    prompts = prompts_of(20, 58, 64, 100)
    with kvfold.Engine(model, recipe, chunk_tokens=32) as engine:
        replies = engine.generate(prompts, max_tokens=10) + engine.generate([prompts[3][:60]], max_tokens=10)
    for ids, reply in zip([*prompts, prompts[3][:60]], replies, strict=True):
        expected = list(ids)
        for _ in range(10):
            expected.append(int(model(torch.tensor([expected]), use_cache=False).logits[0, -1].argmax()))
        assert reply.token_ids == expected[len(ids) :]


def test_swapping_stops_at_its_cap(tmp_path):
    model, prompts = build_model("llama"), prompts_of(100, 100, 100)
    options = {"kv_memory": 500_000, "preemption": "swap", "spill_dirs": tmp_path}
    for cap, mode in (("1GiB", "swap"), ("50KiB", "recompute")):
        with kvfold.Engine(model, swap_bytes=cap, **options) as engine:
            replies = engine.generate(prompts, max_tokens=100)
            assert [name for name, count in engine.stats().preemptions.items() if count] == [mode]
        assert replies[2].token_ids[-5:] == stock_reply(model, prompts[2], 100)[-5:]


@pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")
def test_others_decode_while_kvzip_replays():
    model, (short, document), generated = build_model("llama"), prompts_of(5, 1000), []
    with kvfold.Engine(model, "kvzip(keep=0.5, chunk=200)", chunk_tokens=128) as engine:
        running = engine.submit(short, max_tokens=2000)
        replay_queue = engine.loop.core.memory.replay_queue
        advance = replay_queue.advance
        replay_queue.advance = lambda *given: generated.append(engine.stats().generated_tokens) or advance(*given)
        engine.submit(document, max_tokens=1).result()
        running.cancel()
    assert len(set(generated)) >= 5


def test_a_tier_that_hangs_holds_up_no_request(tmp_path, monkeypatch):
    model, (prompt, other), released = build_model("llama"), prompts_of(300, 20), threading.Event()
    with kvfold.Store(disk=tmp_path) as store:
        with kvfold.Engine(model, store=store) as engine:
            (expected,) = engine.generate([prompt], max_tokens=4)
        load = store.backend.load
        monkeypatch.setattr(store.backend, "load", lambda *given: released.wait(60) and load(*given))
        with kvfold.Engine(model, store=store) as engine:
            replies = [request.result(30) for request in [engine.submit(ids, max_tokens=4) for ids in (prompt, other)]]
            released.set()
    assert (replies[0].cached_tokens, replies[0].token_ids) == (0, expected.token_ids)
