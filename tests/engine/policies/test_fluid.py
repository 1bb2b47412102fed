"""Against the paper's table, values that were worked out separately, and plain sums."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from simulation_support import papers_costs
from support import build_model, tokens

from kvfold import Cache, Recipe
from kvfold.cache.sizing import SizeModel
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.policies.costs import Costs, Load
from kvfold.engine.policies.fluid import Demand, Fluid
from kvfold.engine.policies.jobs import Job
from kvfold.engine.policies.lengths import Lengths, Predictor
from kvfold.engine.policies.thresholds import Segments, tail_exponent, wait_thresholds
from kvfold.tools.simulation.profile import A100

TWO_TYPES = [20] * 7 + [50] * 3
A100_COSTS = A100.timings["exact"].costs
RECIPES = "exact", "q4", "q2", "kivi", "h2o(budget=200)+q4", "keydiff(keep=0.3)", "h2o(keep=0.5)", "recall"


def fluid(rate, decodes, prompt=512, costs=None):
    return Fluid(Demand(rate, np.full(len(decodes), prompt), np.array(decodes)), costs or papers_costs())


@pytest.mark.parametrize(
    ("decodes", "rate", "arriving_work", "step_ms", "memory", "per_stage"),
    [
        ([20], 22, 241_164, 10.905, 2_629.8, 0.2399),
        (TWO_TYPES, 22, 349_569, 11.310, 3_953.6, 0.1742 + 0.0746),
        ([1000], 2, 2_026_024, 26.576, 53_844.4, 0.0532),
        ([1000], 2.5, 2_532_530, 44.880, 113_659.3, 0.1122),
        ([1000], 3, 3_039_036, 144.172, 438_145.3, 0.4325),
    ],
)
def test_equilibria(decodes, rate, arriving_work, step_ms, memory, per_stage):
    model = fluid(rate, decodes)
    equilibrium = model.equilibrium()
    assert rate * model.work == pytest.approx(arriving_work, abs=0.5)
    assert 1000 * equilibrium.step_s == pytest.approx(step_ms, abs=5e-4)
    assert equilibrium.memory == pytest.approx(memory, abs=0.05)
    assert equilibrium.per_stage == pytest.approx(per_stage, abs=1e-4)
    assert equilibrium.decodes_s == pytest.approx(rate * np.mean(decodes))


def test_limits():
    overloaded = fluid(4, [1000])
    assert (4 * overloaded.work, overloaded.equilibrium()) == (4_052_048, None)
    assert (overloaded.highest_rate(137_000), overloaded.highest_rate()) == pytest.approx((2.600, 3.226), abs=5e-4)
    small = fluid(4, [1], 1, papers_costs(0.4, 0.05)).equilibrium()
    assert (small.step_s, small.per_stage, small.memory, small.running) == pytest.approx((1, 4, 12, 8))


def test_the_papers_lmsys_table():
    # Requests of one stage whose mean work is the authors' 29,159.36.
    prompts, costs = np.array([29_159] * 64 + [29_160] * 36), papers_costs(0.0102485, 3.87768e-7)
    models = [Fluid(Demand(rate, prompts, np.zeros(100, int)), costs) for rate in (50, 60, 70, 80)]
    assert [model.equilibrium().memory for model in models] == pytest.approx([34_377, 55_758, 100_327, 250_508], abs=1)
    assert (models[0].highest_rate(137_000), models[0].highest_rate()) == pytest.approx((74.14, 88.44), abs=5e-3)


def test_the_default_profile_counts_prefill():
    assert A100.token_bytes == 524_288
    assert fluid(1, [20], costs=A100_COSTS).highest_rate(137_000) == pytest.approx(24.1, abs=0.05)
    assert fluid(1, [1000], costs=A100_COSTS).highest_rate(137_000) == pytest.approx(2.39, abs=0.005)
    assert fluid(25, [20], costs=A100_COSTS).equilibrium() is None
    vidur = {(512, 0, 0): 37.2, (512, 4, 4048): 42.1, (1024, 40, 20_900): 83.2, (2560, 100, 52_250): 201.2}
    assert [1000 * A100_COSTS.seconds(Load(*load)) for load in vidur] == pytest.approx([*vidur.values()], rel=0.1)


@given(st.lists(st.floats(0.001, 0.05), min_size=1, max_size=5), st.floats(0.1, 30), st.integers(0, 60))
def test_an_equilibrium_is_where_iteration_settles(rises, rate, decodes):
    costs = Costs(tuple(zip([1, 4, 16, 64, 256], np.cumsum(rises), strict=False)), read_s=1e-6, pair_s=1e-8)
    model, count = fluid(rate, [decodes, 3], 40, costs), 0
    for _ in range(3000):
        count = min(rate * costs.seconds(model.load.times(count)), 1e9)
    if equilibrium := model.equilibrium():
        assert count == pytest.approx(equilibrium.per_stage, rel=1e-2)
        assert model.highest_rate(equilibrium.memory) == pytest.approx(rate)
    else:
        assert count > 100


def test_waits_thresholds():
    thresholds = wait_thresholds([fluid(22, [20])], 137_000)
    assert (thresholds.counts, thresholds.memory, thresholds.keeps_up) == ((1,), 10_962, True)
    assert 1 / thresholds.step_s == pytest.approx(74.3, abs=0.05)
    assert wait_thresholds([fluid(74.4, [20])], 137_000).counts == (2,)
    assert wait_thresholds([fluid(0.1, [1000])], 137_000).memory == 1_013_012


@given(st.floats(1, 100), st.floats(1, 40))
def test_no_smaller_thresholds_keep_up(first, second):
    def keeps_up(counts):
        step = 0.0101 + 3.06e-7 * (counts[0] * 10_962 + counts[1] * 27_387)
        return first * step < counts[0] and second * step < counts[1]

    thresholds = wait_thresholds([fluid(first, [20]), fluid(second, [50])], math.inf)
    assert keeps_up(thresholds.counts)
    assert [counts for counts in np.ndindex(*np.add(thresholds.counts, 1)) if keeps_up(counts)] == [thresholds.counts]


def test_nested_waits_thresholds_and_buffer():
    exponents = [tail_exponent(0.3, *counts) for counts in ((2, 1), (10, 4), (100, 35))]
    assert exponents == pytest.approx([1.69460, 0.87106, 0.45143], abs=5e-6)
    segments = Segments(fluid(22, TWO_TYPES), (20, 50))
    thresholds = segments.thresholds(137_000, 150, 0.01, (2, 1))
    assert (thresholds.memory, round(thresholds.buffer), thresholds.keeps_up) == (38_349, 5_211, True)
    assert segments.thresholds(137_000, 150, 0.01).counts == (1, 1)
    assert Segments(fluid(100, TWO_TYPES), (20, 50, 90)).thresholds(137_000, 150, 0.01).counts == (3, 1)
    assert segments.caps(30, margin=0) == (21, 9)


@given(st.sampled_from(RECIPES), st.integers(1, 900), st.integers(0, 300), st.integers(0, 300))
def test_work_is_the_sum_of_sizes(recipe, prompt, first, more):
    footprint = SizeModel(A100.heads).footprint(Recipe.parse(recipe))
    assert footprint.work(prompt, first, first + more) == pytest.approx(
        footprint.size(prompt, np.arange(first, first + more + 1)).sum()
    )


def test_a_budget_caps_growth_and_a_format_shrinks_it():
    def work(recipe):
        return SizeModel(A100.heads).footprint(Recipe.parse(recipe), 1).work(512, 0, 1000) / A100.token_bytes

    assert work("exact") == 1_013_012
    assert work("streaming(budget=600, slack=0)") == pytest.approx(
        sum(min(512 + s, 600) for s in range(1001)), rel=0.01
    )
    assert work("q4(sinks=0, recent=0)") == pytest.approx(1_013_012 * 4.5 / 16 + 1001 * 63 * 11.5 / 16)


@pytest.mark.parametrize("recipe", [*RECIPES, "offload(resident=100KiB)"])
def test_a_footprint_is_near_the_real_size(recipe):
    model = build_model("llama", head_dim=64)
    cache, footprint = Cache(model, recipe), KVCacheManager(model, Recipe.parse(recipe), 512, None).footprint
    with torch.inference_mode():
        model(tokens(900)[None], cache=cache)
    buffers = sum(
        group_cache.spiller.buffer_bytes for group_cache in cache.state.kv_cache.groups if group_cache.spiller
    )
    assert footprint.paged_size(footprint.kept_tokens(900)[0]) == pytest.approx(cache.stats().bytes - buffers, rel=0.25)


def test_unfinished_replies_correct_the_estimate_of_lengths():
    random, lengths = np.random.default_rng(0), Lengths()
    true, seen = random.geometric(0.01, 1000), random.integers(1, 300, 1000)
    for length, cut in zip(true, seen, strict=True):
        lengths.add(Job(0, 1, 1000, min(length, cut), has_stopped=length <= cut))
    assert true[true <= seen].mean() < 70
    assert lengths.survival([])[[50, 100, 200]] == pytest.approx(0.99 ** np.array([50, 100, 200]), abs=0.04)
    assert np.median(lengths.typical([], 200)) == pytest.approx(69, abs=8)


def test_the_predictor_goes_by_like_prompts():
    predictor = Predictor()
    for prompt, output, has_stopped in [(10, 30, True), (1000, 7, True), (12, 34, True)] * 3 + [(10, 1, False)] * 9:
        predictor.add(Job(0, prompt, 500, output, has_stopped=has_stopped))
    asked = (11, 500), (900, 500), (11, 20), (100, 500)
    assert [predictor.predict(Job(0, *lengths)) for lengths in asked] == [34, 7, 20, 30]
