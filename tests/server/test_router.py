"""The router by itself, and in front of simulated replicas."""

import dataclasses
import json

import numpy as np
import pytest

import kvfold
from kvfold.engine.policies.costs import Costs
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.engine.timing import StepTimes
from kvfold.server.cluster.wire import blocks_of
from kvfold.server.router import Objectives, Router, Traits
from kvfold.tools.simulation.cluster import Cluster, simulate_cluster
from kvfold.tools.simulation.results import simulate
from kvfold.tools.simulation.simulator import Server
from kvfold.tools.simulation.workload import Workload, synthetic

# A prompt's token takes a millisecond, and a decode step ten for each request.
TRAITS = Traits(Costs(((1, 1e-9),), prefill_s=1e-3, decode_s=1e-2), fetch_s=1e-4, pool_tokens=10**6)
TEXT = list(range(100))


def make_router(replicas=2, traits=TRAITS, shared=0, **options):
    router = Router(replicas, 10, **options)
    router.set_shared(shared)
    for number in range(replicas):
        router.update(number, traits)
    return router


def served(router, blocks, prompt=None):
    router.finish(ticket := router.route(0, prompt or 10 * len(blocks) + 1, 5, blocks), 5, blocks)
    return ticket


def test_the_longest_prefix_wins_until_its_queue_is_too_long():
    router = make_router()
    assert served(router, TEXT).prefill_replica == 0
    tickets = [router.route(0, 1401, 5, [*TEXT, *range(1000 * number, 1000 * number + 40)]) for number in range(1, 7)]
    assert [ticket.prefill_replica for ticket in tickets] == [0, 0, 0, 0, 0, 1]
    assert [ticket.prefill_s for ticket in tickets[-2:]] == pytest.approx([0.401, 1.401])


def test_a_prefix_is_not_given_up_to_gain_a_moment():
    router = make_router()
    served(router, TEXT[:1])
    assert [router.route(0, 21, 5, [0, 50 + number]).prefill_replica for number in range(5)] == [0, 0, 0, 0, 1]


def test_a_hot_prefix_is_fetched_if_that_beats_prefill_and_then_stays():
    router = make_router(shared=10_000)
    served(router, TEXT)
    _, first, second = (router.route(0, 1201, 5, TEXT) for _ in range(3))
    assert (first.prefill_replica, second.prefill_replica, second.may_fetch) == (0, 1, True)
    assert second.prefill_s == pytest.approx(0.1 + 0.201)
    router.update(0, None)
    assert router.route(0, 1001, 5, TEXT).prefill_s == pytest.approx(0.001, abs=1e-6)

    slow = make_router(traits=dataclasses.replace(TRAITS, fetch_s=1), shared=10_000)
    served(slow, TEXT)
    slow.update(0, None)
    assert (ticket := slow.route(0, 1001, 5, TEXT)).prefill_s == pytest.approx(1.001)
    assert not ticket.may_fetch


@pytest.mark.parametrize("seed", range(5))
def test_it_knows_what_each_replica_was_given(seed):
    random, router = (
        np.random.default_rng(seed),
        make_router(70, dataclasses.replace(TRAITS, pool_tokens=120), routing="random"),
    )
    held = [[] for _ in range(70)]  # the latest first
    for _ in range(500):
        blocks = [hash(tuple(path[: end + 1])) for path in [random.integers(2, size=8).tolist()] for end in range(8)]
        expected = [next((count for count, block in enumerate(blocks) if block not in known), 8) for known in held]
        assert [router._cached_blocks(blocks).get(number, 0) for number in range(70)] == expected
        prefill_replica = served(router, blocks).prefill_replica
        held[prefill_replica] = list(dict.fromkeys(blocks + held[prefill_replica]))[:12]
    assert not any(replica.requests or replica.tokens or replica.queued_s for replica in router._replicas)


def test_a_request_that_would_be_late_is_refused_and_leaves_no_trace():
    router = make_router(1, objectives=Objectives(first_token=1.5))
    ticket = router.route(0, 1000, 5, TEXT)
    with pytest.raises(kvfold.QueueFullError, match=r"objective is 1\.5 s"):
        router.route(0, 1000, 5, [])
    router.end_prefill(ticket, 1)
    assert router.route(1, 1000, 5, []).first_token_s < 1.1


def test_decode_load_is_predicted_for_when_the_prefill_has_ended():
    def after_three(output, prompt, *, are_prefilled):
        router = make_router(2, num_prefill=1, objectives=Objectives(between_tokens=0.035))
        for ticket in [router.route(0, 10, output, []) for _ in range(3)] * are_prefilled:
            router.end_prefill(ticket, 0)
        return router.route(0, prompt, 5, [])

    # The decoder is full now, and will be idle by then.
    assert after_three(20, 5000, are_prefilled=True).decode_replica == 1
    # It is idle now, and will be full.
    for options in ({"prompt": 10, "are_prefilled": False}, {"prompt": 10, "are_prefilled": True}):
        with pytest.raises(kvfold.QueueFullError, match="apart"):
            after_three(200, **options)


def test_blocks_stand_for_all_that_comes_before_and_for_the_salt():
    ids = list(range(50))
    assert blocks_of("", ids)[:2] == blocks_of("", [*ids[:33], 7])
    assert not set(blocks_of("", ids)) & {*blocks_of("salt", ids), *blocks_of("", [9, *ids[1:]])}


def test_step_times_are_learnt():
    times, random = StepTimes(), np.random.default_rng(0)
    for decodes, tokens in zip(random.integers(1, 9, 300), random.choice([0, 0, 100, 500], 300), strict=True):
        times.add(decodes, tokens, 0.03 + 0.002 * decodes + 0.001 * tokens)
    assert times.fitted(0.1, 0.005) == pytest.approx([0.03, 0.002, 0.001], rel=0.1)


def test_one_simulated_replica_is_the_simulated_server():
    workload, policy = synthetic("p300d40+p900d10", 200, 0).at(12, 0), PolicyConfig.parse("chunked")
    alone = simulate(workload, Server(kv_tokens=6000), policy)
    clustered = simulate_cluster(workload, Server(kv_tokens=6000), policy, Cluster(1, 0, 10**9, Objectives()), "global")
    assert (clustered.mean_ttft_s, clustered.mean_latency_s) == pytest.approx((alone.mean_ttft_s, alone.mean_latency_s))


def test_simulated_routings_on_conversations():
    random = np.random.default_rng(0)
    owners, turns = np.tile(np.arange(40), 5), np.repeat(np.arange(1, 6), 40)
    blocks = [tuple(range(100 * owner, 100 * owner + 4 * turn)) for owner, turn in zip(owners, turns, strict=True)]
    workload = Workload("", "", random.exponential(0.12, 200).cumsum(), turns * 2048 + 1, np.full(200, 10), blocks)

    def run(routing, objectives=None):
        cluster = Cluster(4, 10**6, 10**11, objectives or Objectives())
        return simulate_cluster(workload, Server(), PolicyConfig.parse("chunked"), cluster, routing)

    chance, least, local, best = map(run, ("random", "least-loaded", "local", "global"))
    assert best.prefix_hit_share == pytest.approx(2 / 3, abs=0.01)
    assert max(chance.prefix_hit_share, least.prefix_hit_share) < local.prefix_hit_share <= best.prefix_hit_share
    assert best.mean_ttft_s < 0.7 * least.mean_ttft_s
    strict = run("random", Objectives(first_token=1))
    assert strict.refused + strict.completed == 200 > strict.completed
    assert strict.p99_ttft_s < 1.5 < chance.p99_ttft_s


def test_the_commands(run):
    status, printed, _ = run(
        "simulate", "p100d5", "--rate", 50, "--requests", 50, "--replicas", 3, "--routing", "all", "--json"
    )
    assert (status, [result["completed"] for result in json.loads(printed)["results"]]) == (0, [50] * 4)
    assert (
        "least-loaded"
        in run("simulate", "p100d5", "--rate", 5, "--requests", 9, "--replicas", 2, "--routing", "Least-Loaded")[1]
    )
    for arguments, cause in (
        (("simulate", "p1d1", "--routing", "local"), "need --replicas"),
        (("simulate", "p1d1", "--replicas", 2, "--sweep"), "for one server"),
        (("simulate", "p1d1", "--replicas", 2, "--routing", "globl"), "global"),
        (("serve", "m", "--prefill-replicas", 1), "both"),
        (("serve", "m", "--max-ttft", 1), "need --replicas"),
        (("serve", "m", "--replicas", 2, "--max-tbt", 0), "above 0"),
        (("serve", "m", "--prefill-replicas", 1, "--decode-replicas", 1, "--recipe", "auto"), "cannot transfer KV"),
    ):
        status, _, error = run(*arguments)
        assert (status, cause in error) == (2, True), error


def test_an_idle_replica_tries_a_prompt_whose_time_it_can_only_guess():
    router = make_router(1, dataclasses.replace(TRAITS, is_learning=True), objectives=Objectives(first_token=1))
    short = router.route(0, 3, 1, [])
    with pytest.raises(kvfold.QueueFullError):
        served(router, [], 1500)
    router.finish(short, 1)
    assert served(router, [], 1500).first_token_s > 1
    with pytest.raises(kvfold.QueueFullError):
        served(router, [], 1500)


def test_a_replica_whose_warm_up_was_slow_is_tried_but_not_at_the_cost_of_a_prefix():
    router = make_router(2, quick := dataclasses.replace(TRAITS, is_learning=True))
    router.update(1, dataclasses.replace(quick, costs=Costs(((1, 1e-9),), prefill_s=0.1, decode_s=1)))
    assert served(router, TEXT).prefill_replica == 0
    assert served(router, TEXT).prefill_replica == 0
    assert served(router, [], 1000).prefill_replica == 1
    assert served(router, [], 1000).prefill_replica == 0
