import time

import pytest
from serving_support import assert_no_page_has_leaked, prompts_of, steady_model, stock_reply

from kvfold import Engine, Error, InputError, Store

POLICIES = [
    "prefill-first",
    "chunked",
    "paced",
    "wait(max_wait=0.05)",
    "wait(max_wait=0.05, thresholds=3, predictor=learned)",
    "nested-wait(max_wait=0.05, boundaries=1/2, thresholds=2/1)",
    "nested-wait-capped(max_wait=0.05, waits=true, cap=4)",
]
LENGTHS = [(150, 70), (20, 3), (90, 40), (1, 20), (130, 75), (60, 1), (120, 33), (40, 66)]


@pytest.fixture(scope="module")
def model():
    return steady_model()


@pytest.fixture(scope="module")
def expected(model):
    prompts = prompts_of(*(prompt for prompt, _ in LENGTHS))
    return [(prompt, stock_reply(model, prompt, new)) for prompt, (_, new) in zip(prompts, LENGTHS, strict=True)]


@pytest.mark.filterwarnings("ignore:.*wait.*:RuntimeWarning")
@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_finishes_all_requests_with_the_stock_tokens(model, expected, policy):
    with Engine(model) as sizer:
        tight = 2 * sizer.kv_manager.most_bytes(150, 70)
    with (
        Store(ram="8MiB") as store,
        Engine(model, policy=policy, kv_memory=tight, store=store, chunk_tokens=64) as engine,
    ):
        for _ in range(2):  # the second time it has learned, and finds prefixes
            requests = [engine.submit(prompt, max_tokens=len(reply), ignore_eos=True) for prompt, reply in expected]
            engine.submit(expected[0][0], max_tokens=50).cancel()
            assert [request.result(60).token_ids for request in requests] == [reply for _, reply in expected]
        assert engine.stats().peak_bytes <= tight
        assert_no_page_has_leaked(engine)


def test_paced_avoids_the_preemptions_of_chunked(model):
    counts = {}
    for policy in ("chunked", "paced"):
        with Engine(model) as sizer:
            memory = 3 * sizer.kv_manager.most_bytes(40, 150)
        with Engine(model, policy=policy, kv_memory=memory) as engine:
            engine.generate(prompts_of(*[40] * 8), max_tokens=150, ignore_eos=True)
            counts[policy] = sum(engine.stats().preemptions.values())
    assert counts["paced"] == 0 < counts["chunked"]


def test_wait_gathers_by_the_users_predictor_and_closing_ends_the_wait(model):
    def predict(ids, max_tokens):
        return {1: 5, 2: 500, 3: None}[len(ids)]

    with Engine(model, policy="wait(thresholds=2, max_wait=1000)", predictor=predict) as engine:
        short, long = engine.submit([5], max_tokens=100), engine.submit([5, 6], max_tokens=100)
        time.sleep(0.1)
        assert engine.stats().steps == 0
        with pytest.raises(Error, match="predictor must return a number"):
            engine.submit([5, 6, 7])
        assert engine.submit([7], max_tokens=1).result(60).finish_reason == "length"
        assert not long.done
    assert short.done
    assert long.result(0).token_ids


def test_settings_that_cannot_work_are_explained(model):
    with pytest.raises(InputError, match=r"infeasible.* times the memory of 1.0 MiB"):
        Engine(model, policy="wait(boundaries=500, thresholds=2)", kv_memory="1MiB")
    with pytest.raises(InputError, match="would not use your predictor"):
        Engine(model, policy="paced", predictor=max)
    with (
        Engine(model, policy="wait(max_wait=0)", kv_memory="1MiB") as engine,
        pytest.warns(RuntimeWarning, match="wait is infeasible"),
    ):
        assert [len(engine.generate([[3]] * 2, max_tokens=90, ignore_eos=True)) for _ in range(2)] == [2, 2]
