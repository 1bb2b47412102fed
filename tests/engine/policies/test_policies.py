import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from simulation_support import listed, papers_costs, poisson, server_with, simulate

from kvfold import InputError, Recipe
from kvfold.engine.policies.costs import Costs
from kvfold.engine.policies.policy import SchedulerContext
from kvfold.engine.policies.registry import POLICIES
from kvfold.engine.policies.settings import OPTIONS, PolicyConfig
from kvfold.tools.simulation.simulator import Server, Simulation

TWO_TYPES = "70%p512d20+30%p512d50"
SECOND_A_STEP = Costs(((1, 1),))


def steps_of(workload, policy, **options):
    """For each step, the requests that decode and the tokens that others prefill, by their place in the workload."""
    simulation, steps = Simulation(workload, server_with(SECOND_A_STEP, **options), PolicyConfig.parse(policy)), []
    plan, place = simulation.policy.schedule, simulation.requests.index

    def record(now):
        if batch := plan(now):
            steps.append((sorted(map(place, batch.decodes)), {place(job): n for job, n in batch.chunks.items()}))
        return batch

    simulation.policy.schedule = record
    simulation.run()
    return steps


def test_prefill_first_stalls_replies_and_takes_a_long_prompt_alone():
    steps = steps_of(listed((0, 100, 3), (1, 2000, 2), (1, 1500, 2), (1, 5000, 1)), "prefill-first")
    assert steps == [([], {0: 100}), ([], {1: 2000, 2: 1500}), ([], {3: 5000}), ([0, 1, 2], {}), ([0], {})]


def test_chunked_gives_decodes_their_tokens_first():
    steps = steps_of(listed((0, 100, 3), (1, 700, 1), (1, 400, 1)), "chunked")
    assert steps == [([], {0: 100}), ([0], {1: 511}), ([0], {1: 189, 2: 322}), ([], {2: 78})]


def test_a_type_moves_only_with_arrivals_of_that_type():
    workload = listed((0, 5, 3), (10, 5, 3), (20, 5, 9), (30, 5, 3), (40, 5, 3), (50, 5, 9))
    steps = steps_of(workload, "wait(thresholds=2)", flushes=False)
    assert steps == [([], {0: 5, 1: 5}), ([0, 1], {3: 5, 4: 5}), ([], {2: 5, 5: 5})]


def test_a_short_segment_pauses_itself_and_the_later_ones():
    workload = listed(*[(10 * index, 5, output) for index, output in enumerate([9, 2, 9, 2, 2, 2])])
    steps = steps_of(workload, "nested-wait(boundaries=1/8, thresholds=1/1)", flushes=False)
    assert [decodes for decodes, _ in steps] == [[], [0], [0, 1], [2], [0, 2, 3], [4]]


@pytest.mark.parametrize(("rate", "latency"), [(1, 20), (22, 0.94), (60, 0.38)])
def test_strict_wait_is_a_shift_register(rate, latency):
    result = simulate(poisson("p512d20", rate, 3000), "wait", server_with(papers_costs(), flushes=False))
    assert (result.derived["thresholds"], result.peak_kv_tokens, result.unfinished) == ([1], 10_962, 20)
    assert result.mean_latency_s == pytest.approx(latency, rel=0.06)


def test_wait_needs_no_more_memory_than_its_thresholds():
    result = simulate(poisson(TWO_TYPES, 22, 2000), "wait", server_with(papers_costs(), kv_tokens=10_962 + 27_387))
    assert (result.completed, result.preemptions, result.peak_kv_tokens) == (2000, 0, 10_962 + 27_387)


def test_nested_wait_stays_within_its_buffer():
    server, policy = server_with(papers_costs(), flushes=False), "nested-wait(boundaries=20/50, thresholds=2/1)"
    runs = [simulate(poisson(TWO_TYPES, 22, 3300, seed), policy, server) for seed in range(3)]
    assert all(38_349 <= result.peak_kv_tokens <= 43_560 and not result.preemptions for result in runs)
    assert np.mean([result.mean_latency_s for result in runs]) == pytest.approx(3.2, rel=0.06)


@pytest.mark.parametrize(
    ("lengths", "rate", "policy", "cause"),
    [
        ("p512d1000", 0.1, "wait", r"1,013,012 tokens, 7.39 times the memory of 137,000"),
        ("p512d1000", 0.1, "nested-wait", r"7.39 times"),
        ("p512d20", 30, "wait", r"no thresholds keep up with \S+ requests a second"),
        (TWO_TYPES, 30, "nested-wait", r"no thresholds keep up"),
        (TWO_TYPES, 10, "nested-wait(boundaries=20/50, thresholds=6/2)", r"are the safety buffer"),
    ],
)
def test_infeasible_settings_are_explained(lengths, rate, policy, cause):
    with pytest.raises(InputError, match=cause):
        simulate(poisson(lengths, rate, 1000), policy, Server(kv_tokens=100_000 if "6/2" in policy else 137_000))


def test_the_capped_form_holds_its_cap_and_spreads_admissions():
    steps = steps_of(listed(*[(0, 4, 41)] * 30), "nested-wait-capped(cap=10)")
    admissions = [index for index, (_, chunks) in enumerate(steps) if chunks]
    assert max(len(decodes) + len(chunks) for decodes, chunks in steps) == 10
    assert set(np.diff(admissions[1:10])) == {4}


def test_a_longest_wait_bounds_what_thresholds_add():
    workload = listed((0, 5, 20), (1000, 5, 20))
    for policy in ("wait(thresholds=3, ", "nested-wait(thresholds=3, ", "nested-wait-capped(waits=true, "):
        result = simulate(workload, policy + "max_wait=7)", server_with(SECOND_A_STEP, flushes=False))
        assert (result.completed, result.p99_latency_s) == (2, pytest.approx(27, abs=0.01))


def test_paced_nears_the_fluid_limit_where_chunked_throws_work_away():
    workload = poisson("p512d1000", 4, 1000)
    paced, chunked = (simulate(workload, f"{name}(max_running=256)") for name in ("paced", "chunked"))
    assert paced.steady_requests_s == pytest.approx(2.39, rel=0.03)
    assert paced.preemptions < 0.02 * 1000 < 0.3 * 1000 < chunked.preemptions


def test_paced_is_chunked_while_memory_is_plentiful():
    workload = listed(*[(index // 20 * 500, 50 + index, 10 + 7 * index % 90) for index in range(60)])
    assert steps_of(workload, "paced") == steps_of(workload, "chunked")


def test_paced_does_not_starve_a_large_request_among_small_ones():
    workload = listed(*[(index / 10, 2800 if index == 50 else 100, 60) for index in range(300)])
    order = [index for _, chunks in steps_of(workload, "paced", kv_tokens=3000) for index in chunks]
    assert list(dict.fromkeys(order)) == list(range(300))


REQUESTS = st.lists(
    st.tuples(st.sampled_from([0, 0, 0.01, 0.3, 5]), st.integers(1, 1500), st.integers(0, 60), st.integers(0, 2)),
    min_size=1,
    max_size=45,
)
ANY_POLICY = st.sampled_from(
    [
        *OPTIONS,
        "wait(thresholds=3, max_wait=1)",
        "wait(predictor=learned, segments=2)",
        "nested-wait(boundaries=3/9/20, thresholds=3/2/1)",
        "nested-wait-capped(waits=true, cap=6, segments=3)",
        "nested-wait-capped(cap=200, max_wait=0.1, chunk_tokens=64)",
        "paced(fill=0.2, max_running=3)",
    ]
)


@pytest.mark.parametrize("preemption", ["recompute", "restart", "swap"])
@given(REQUESTS, ANY_POLICY, st.integers(200, 4000), st.sampled_from(["exact", "q4", "h2o(budget=300)"]), st.booleans())
def test_memory_never_passes_the_cap_and_each_request_counts_once(preemption, drawn, policy, capacity, recipe, is_told):
    gaps, prompts, outputs, families = zip(*drawn, strict=True)
    blocks = [tuple(10 * family + depth for depth in range(3)) for family in families]
    workload = listed(*zip(np.cumsum(gaps), prompts, outputs, strict=True), blocks=blocks)
    server = server_with(papers_costs(), 1e-11, recipe=Recipe.parse(recipe), kv_tokens=capacity, preemption=preemption)
    settings = PolicyConfig.parse(policy)
    simulation = Simulation(workload, server, settings if is_told and "wait" not in policy else PolicyConfig("chunked"))
    memory = simulation.memory
    if not is_told or "wait" in policy:  # as in the server, where even infeasible settings have to run
        told = server.fluid(workload) if is_told and "capped" in policy else None
        try:
            simulation.policy = POLICIES[settings.name](
                memory, settings, SchedulerContext(server.footprint, fluid=told)
            )
        except InputError:
            return
    plan, ended = simulation.policy.schedule, []

    def checked(now):
        batch, running = plan(now), simulation.policy.running
        chosen = [*batch.decodes, *batch.chunks]
        assert len(set(chosen)) == len(chosen)
        assert set(chosen) <= set(running)
        assert not set(running) & set(simulation.policy.waiting)
        assert batch or not (running or simulation.policy.waiting) or "wait" in policy
        # Counted afresh, and not by the pool's counters.
        held = [block for job in running for block in job.blocks[: job.held_blocks]]
        sizes = [int(server.footprint.paged_size(job.kept_at(job.output_len - (job not in chosen)))) for job in running]
        assert sum(sizes) - (len(held) - len(set(held))) * memory._block_size <= server.capacity
        ended.extend(
            job for job in chosen if batch.chunks.get(job, 0) == job.prefill_left and job.output_len + 1 >= job.length
        )
        return batch

    simulation.policy.schedule = checked
    simulation.run()
    assert sorted(map(simulation.requests.index, ended)) == list(range(server.can_fit(workload).sum()))
    assert max(simulation.held, default=0) <= server.capacity
    assert memory.held == memory.shared() == 0


def test_settings_read_back():
    settings = PolicyConfig.parse(" Nested_WAIT( thresholds = 2 / 1, boundaries=20/50, max_wait=.5 ) ")
    assert str(settings) == "nested-wait(max_wait=0.5, boundaries=20/50, thresholds=2/1)"
    assert PolicyConfig.parse(str(settings)) == settings


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("pace", "Did you mean 'paced'"),
        ("chunked(cap=3)", "no option 'cap'"),
        ("wait(boundaries=50/20)", "rising"),
        ("wait(thresholds=0)", "from 1"),
        ("wait(thresholds=2/1)", "as many boundaries"),
        ("wait(boundaries=9, segments=2)", "not both"),
        ("paced(max_wait=nan)", "a number from 0"),
        ("paced(max_running=1.5)", "whole number"),
        ("wait(predictor=oracle)", "given or learned"),
        ("paced(", "Cannot read"),
    ],
)
def test_bad_settings(text, cause):
    with pytest.raises(InputError, match=cause):
        PolicyConfig.parse(text)
