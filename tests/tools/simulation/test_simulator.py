import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from simulation_support import listed, poisson, server_with, simulate
from support import FIXTURES

from kvfold import InputError, Recipe
from kvfold.engine.policies.costs import Costs, Load
from kvfold.tools.evaluation.profiling import fit_costs
from kvfold.tools.simulation.profile import read_profile, write_profile
from kvfold.tools.simulation.simulator import Server

SAMPLE = FIXTURES / "v1/profile.json"


@pytest.fixture
def report(run):
    def report(*arguments):
        status, output, notes = run("simulate", *arguments, "--json")
        assert status == 0, notes
        return json.loads(output)

    return report


def test_a_lone_request_takes_what_the_costs_say():
    result = simulate(listed((0, 1000, 4)), "chunked")
    decodes = [0.0101 + 3.06e-7 * cached for cached in (1001, 1002, 1003)]
    assert (result.p99_ttft_s, result.mean_latency_s) == pytest.approx((0.072, 0.072 + sum(decodes)))
    assert (result.peak_kv_tokens, result.p99_between_tokens_s) == (1003, pytest.approx(decodes[-1]))
    assert result.throughput_tokens_s == pytest.approx(4 / result.mean_latency_s)


def test_one_at_a_time_is_the_textbook_queue():
    server = server_with(Costs(((1, 0.1),)))
    result = simulate(poisson("p8d4", 1.2, 8000), "chunked(max_running=1)", server)
    assert result.mean_latency_s == pytest.approx(
        0.5 + 0.6 * 0.5 / (2 * (1 - 0.6)), rel=0.04
    )  # Pollaczek and Khinchine


def test_a_stable_load_settles_at_the_fluid_equilibrium():
    workload, server = poisson("p64d100", 30, 3000), Server()
    result, balance = simulate(workload, "chunked", server), server.fluid(workload).equilibrium()
    assert result.steady_latency_s * workload.rate == pytest.approx(balance.running, rel=0.15)  # by Little's law


def test_how_a_preempted_request_comes_back():
    workload, ends = listed((0, 10, 21), (0, 10, 21)), {}
    for mode in ("recompute", "restart", "swap"):
        server = server_with(Costs(((1, 1),)), 0.5 / 524_288, kv_tokens=40, preemption=mode)
        ends[mode] = simulate(workload, "chunked", server).duration_s
    assert ends["recompute"] == 21 + 10
    assert ends["swap"] == pytest.approx(21 + 10 + 0.5 * 20)
    assert ends["restart"] > ends["recompute"]


def test_prefixes_are_held_once_and_dropped_when_their_room_is_needed():
    blocks = [(1, 2, 3), (1, 2, 4), (5, 6, 7, 8), (1, 2, 9)]
    workload = listed((0, 1100, 50), (0.2, 1100, 50), (10, 1900, 2), (20, 1100, 2), blocks=blocks)
    roomy, tight = (simulate(workload, "chunked", Server(kv_tokens=tokens)) for tokens in (9000, 2500))
    assert (roomy.prefix_hit_share * 5200, tight.prefix_hit_share * 5200) == pytest.approx((2048, 1024 + 512))
    assert simulate(workload.first(2), "chunked").peak_kv_tokens < 1024 + 2 * (76 + 50)


def test_a_smaller_cache_serves_more():
    workload = poisson("p512d300", 20, 400)
    recipes = "exact", "q4", "h2o(budget=128)+q4"
    runs = [simulate(workload, "paced", Server(recipe=Recipe.parse(recipe), kv_tokens=12_000)) for recipe in recipes]
    assert runs[0].throughput_tokens_s < runs[1].throughput_tokens_s / 1.5 < runs[2].throughput_tokens_s / 1.5
    assert all(result.peak_kv_tokens <= 12_000 for result in runs)


def test_the_command_needs_no_torch_and_counts_every_request(tmp_path):
    (trace := tmp_path / "trace.csv").write_text("time,prompt,output\n0,100,10\n1,990,12\n2,990,11\n")
    program = "import sys; sys.modules['torch'] = None; from kvfold.cli import main; main()"
    arguments = "simulate", trace, "--policy", "paced", "--kv-tokens", "1000", "--json"
    result = json.loads(subprocess.check_output([sys.executable, "-c", program, *arguments]))
    counts = [
        result[key] for key in ("requests", "completed", "rejected", "preemptions", "peak_kv_tokens", "simulated")
    ]
    assert counts == [3, 2, 1, 0, 1000, True]
    assert 0 < result["p99_ttft_s"] < result["mean_latency_s"] < result["throughput_tokens_s"]


def test_rates(report, tmp_path):
    (trace := tmp_path / "lengths.csv").write_text("prompt,output\n" + "30,3\n" * 900)
    assert report(trace, "--rate", 5)["offered_requests_s"] == pytest.approx(5, rel=0.1)
    trace.write_text("time,prompt,output\n0,30,3\n1,30,3\n4,30,3\n")
    assert report(trace, "--rate-scale", 3)["offered_requests_s"] == pytest.approx(1.5)
    assert report(trace, "--rate", 7, "--requests", 2)["requests"] == 2
    assert report(trace, "--kv-tokens", 5, "--policy", "all", "--sweep")["results"][2]["rejected"] == 3


def test_the_sweep_ends_at_the_objective(report):
    result = report("p512d20", "--requests", 600, "--policy", "chunked", "--max-latency", 0.5)
    rate, points = result["sweep"]["highest_rate"], result["sweep"]["results"]
    above = next(point for point in points if point["offered_requests_s"] > rate)
    assert result["mean_latency_s"] <= 0.5 < above["mean_latency_s"]
    assert above["offered_requests_s"] < 1.02 * rate < result["fluid"]["highest_rate"]


def test_a_short_run_does_not_pass_the_fluid_limit(report):
    result = report("p512d200", "--requests", 60, "--max-ttft", 100)
    assert 0.9 < result["sweep"]["highest_rate"] / result["fluid"]["highest_rate"] <= 1
    assert "rough" in result["notes"][0]


def test_a_tuned_policy_can_be_given_back(report):
    common = "p512d20", "--rate", 23, "--requests", 200, "--policy"
    plain, tuned = report(*common, "nested-wait-capped"), report(*common, "nested-wait-capped", "--tune")
    assert report(*common, tuned["policy"])["mean_latency_s"] == tuned["mean_latency_s"] < plain["mean_latency_s"]


def test_the_page_and_the_table(run, tmp_path):
    (trace := tmp_path / "<b>&.csv").write_text("prompt,output\n" + "500,300\n600,20\n" * 10)
    options = "--rate", 2, "--policy", "paced", "--policy", "wait", "--html", tmp_path / "page.html"
    status, output, _ = run("simulate", trace, *options)
    page = (tmp_path / "page.html").read_text()
    body = ElementTree.fromstring(page[page.index("<body>") : page.index("</html>")].replace("<br>", ""))
    assert (status, body.find("h1").text) == (0, "<b>&.csv, simulated")
    assert [len(plot.findall("g/polyline")) for plot in body.iter("svg")] == [2, 2]
    assert all(text in shown for shown in (output, page) for text in ("Simulated, not measured", "wait is infeasible"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["p512d20"], "Give --rate"),
        (["p0d20", "--rate", 1], "above 0"),
        (["p512d20", "--rate", "nan"], "--rate must be"),
        (["p512d20", "--rate", 1, "--rate-scale", 0], "--rate-scale must be"),
        (["p512d20", "--rate", 1, "--recipe", "h2o"], "needs a size"),
        (["p512d20", "--rate", 1, "--preemption", "swap"], "no time for swapping"),
        (["p512d1000", "--rate", 1, "--policy", "wait"], "infeasible"),
        (["missing.csv"], "Cannot read missing.csv"),
    ],
)
def test_bad_arguments(run, arguments, cause):
    status, output, notes = run("simulate", *arguments)
    assert (status, output, notes.count("\n")) == (2, "", 1)
    assert cause in notes


def test_the_released_profile_opens(report, tmp_path):
    profile = read_profile(SAMPLE)
    assert (profile.token_bytes, list(profile.timings)) == (23_040, ["q4", "exact"])
    write_profile(tmp_path / "again.json", profile)
    assert read_profile(tmp_path / "again.json") == profile
    result = report("p100d10", "--rate", 0.1, "--requests", 9, "--profile", SAMPLE, "--recipe", "q2")
    assert (result["completed"], "q2 was not timed" in result["notes"][0]) == (9, True)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version": 1', '"version": 2', "newer kvfold"),
        ("kvfold-profile", "other", "not a kvfold profile"),
        ('"count": 90', '"count": -1', "count must be a number"),
        ('"read_s"', '"reading"', "lacks 'read_s'"),
        ('"heads": [', '"heads": [3,', "wrong shape"),
        ('"heads"', "heads", "not valid JSON at line"),
    ],
)
def test_a_bad_profile(tmp_path, old, new, cause):
    (path := tmp_path / "profile.json").write_text(SAMPLE.read_text().replace(old, new))
    with pytest.raises(InputError, match=cause):
        read_profile(path)


def test_the_fit_finds_known_costs_through_noise_and_stalls():
    random, true = np.random.default_rng(0), Costs(((1, 0.02), (8, 0.04), (512, 0.9)), read_s=2e-6, pair_s=4e-7)
    loads = [Load(0, count, count * random.integers(9, 3000)) for count in random.integers(1, 33, 300)]
    loads += [Load(count, 0, 0, count * random.integers(9, 3000)) for count in [64, 128, 256, 512] * 8]
    factors = random.normal(1, 0.02, len(loads)) * np.where(random.random(len(loads)) < 0.03, 5, 1)
    fitted = fit_costs([(load, true.seconds(load) * factor) for load, factor in zip(loads, factors, strict=True)])
    assert [fitted.seconds(load) for load in loads] == pytest.approx([true.seconds(load) for load in loads], rel=0.08)


def test_bench_writes_a_profile_that_simulate_takes(run, report, model_folder, tmp_path):
    options = "--recipe", "q4", "--context", 100, "--steps", 2, "--repeats", 1, "--json"
    status, output, _ = run("bench", model_folder, *options, "--profile-out", tmp_path / "profile.json")
    assert (status, json.loads(output)["context"]) == (0, 100)
    result = report("p50d10", "--rate", 1, "--requests", 20, "--recipe", "q4", "--profile", tmp_path / "profile.json")
    assert (result["completed"], result["notes"], str(model_folder) in result["model"]) == (20, [], True)
