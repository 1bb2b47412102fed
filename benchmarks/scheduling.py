"""The policies in the simulator, beside the paper's figures, and the simulator beside the real server.

python benchmarks/scheduling.py --azure AzureLLMInferenceTrace_conv.csv
"""

import argparse
import dataclasses
import statistics
import time
from pathlib import Path

import numpy as np

from kvfold import InputError, Recipe
from kvfold.cli.output import note, print_table
from kvfold.engine.policies.settings import OPTIONS, PolicyConfig
from kvfold.tools.simulation.profile import write_profile
from kvfold.tools.simulation.results import simulate
from kvfold.tools.simulation.search import Objective, sweep, tune
from kvfold.tools.simulation.simulator import Server
from kvfold.tools.simulation.traces import read_trace
from kvfold.tools.simulation.workload import Workload, synthetic

TWO_TYPES = "70%p512d20+30%p512d50"
PAIR = "chunked", "paced"
SEEDS = (1, 2, 3)  # tuning has 0


def poisson(lengths: str, rate: float, seed: int) -> Workload:
    return synthetic(lengths, 1000 if "d1000" in lengths else 3000, seed).at(rate, seed)


def mean_of(field: str, lengths: str, rate: float, settings: PolicyConfig, **options: object) -> str:
    try:
        runs = [simulate(poisson(lengths, rate, seed), Server(seed=seed, **options), settings) for seed in SEEDS]
    except InputError:
        return "infeasible"
    return f"{statistics.mean(getattr(run, field) for run in runs):.3g}"


def paper(arguments: argparse.Namespace) -> None:
    """Mean latency of the middle half: with the defaults, and tuned on other arrivals."""
    names, rows = ("prefill-first", "chunked", "nested-wait-capped", "paced", "wait"), []
    for lengths, rates in (("p512d20", (22, 23)), (TWO_TYPES, (22, 23)), ("p512d1000", (4, 4.5))):
        for rate in rates:
            cells = []
            for plain in map(PolicyConfig, names):
                tuned = tune(poisson(lengths, rate, 0), Server(), plain, lambda: None)
                figures = (
                    mean_of("steady_latency_s", lengths, rate, config) for config in dict.fromkeys((plain, tuned))
                )
                cells.append(" / ".join(figures))
            rows.append([f"{lengths} at {rate}", *cells])
        sweeps = [
            sweep(poisson(lengths, 1, 1), Server(), PolicyConfig(name), Objective(), lambda: None) for name in names
        ]
        highest = [f"{result.highest.offered_requests_s:.3g}" if result.highest else "none" for result in sweeps]
        rows.append([f"{lengths}, highest rate", *highest])
    print_table(["Workload", *names], rows)


def predictions(arguments: argparse.Namespace) -> None:
    contenders = [("wait(boundaries=32/50)", noise) for noise in (0, 0.25, 0.5, 1)]
    contenders += [("wait(predictor=learned)", 0), ("nested-wait", 0), ("nested-wait-capped", 0)]
    rows = []
    for policy, noise in contenders:
        cases = [("steady_latency_s", 12), ("steady_latency_s", 21), ("peak_kv_tokens", 21)]
        figures = [mean_of(field, TWO_TYPES, rate, PolicyConfig.parse(policy), noise=noise) for field, rate in cases]
        rows.append([policy, str(noise), *figures])
    print_table(["Policy", "Noise", "Latency at 12", "At 21", "Peak tokens at 21"], rows)


def pacing(arguments: argparse.Namespace) -> None:
    loads = [(f"p512d1000 at {rate}", poisson("p512d1000", rate, 1), 137_000) for rate in (4, 2, 0.5)]
    loads += [("p100d200 at 14", poisson("p100d200", 14, 1), 5000)]
    if arguments.azure:
        azure = read_trace(arguments.azure)
        loads += [(f"Azure x {x}", azure.faster(x), size) for x, size in ((1, 137_000), (0.3, 137_000), (0.8, 40_000))]
    rows = []
    for name, workload, tokens in loads:
        for suffix in ("", "(max_running=256)")[: 1 + name.endswith("at 4")]:
            runs = [
                simulate(workload, Server(kv_tokens=tokens), PolicyConfig.parse(policy + suffix)) for policy in PAIR
            ]
            figures = [(run.steady_requests_s, run.preemptions / run.requests, run.mean_latency_s) for run in runs]
            rows.append([name + suffix, f"{tokens:,}", *(f"{a:.3g} / {b:.3g}" for a, b in zip(*figures, strict=True))])
    print_table(["Load, chunked / paced", "Memory", "Requests/s", "Preemptions a request", "Mean latency s"], rows)


def speed(arguments: argparse.Namespace) -> None:
    if not arguments.azure:
        print("It needs --azure.")
        return
    began = time.perf_counter()
    azure = read_trace(arguments.azure)
    print(f"Reading it takes {time.perf_counter() - began:.2f} s.")
    arrivals = np.concatenate([azure.arrivals + turn * (azure.arrivals[-1] + 1) for turn in range(10)])
    tenfold = Workload("", "", arrivals, np.tile(azure.prompts, 10), np.tile(azure.outputs, 10))
    for workload in (azure, tenfold):
        began = time.perf_counter()
        simulate(workload, Server(), PolicyConfig("paced"))
        print(f"Simulating {len(workload.prompts):,} requests takes {time.perf_counter() - began:.1f} s.")


def server(arguments: argparse.Namespace) -> None:
    from load import Call, drive

    import kvfold
    from kvfold.models.loading import load
    from kvfold.server.loopback import served
    from kvfold.tools.evaluation.bench import passages
    from kvfold.tools.evaluation.profiling import fit_profile, watch_steps
    from kvfold.utils.text import sample_text

    model, tokenizer = load(arguments.model, arguments.dtype)
    texts, timings = passages(model, tokenizer, sample_text(), 48, 1024).tolist(), {}
    loads = [
        ("light", "p96d24+p300d48", 24, 0.25, "q4", 50_000, ["paced"]),
        ("busy", "p200d40+p700d20", 40, 0.9, "q4", 50_000, ["paced"]),
        ("short of memory", "p64d127", 20, 1.5, "exact", 1408, sorted(OPTIONS, key=len)),
    ]
    rows = []
    for name, lengths, count, share, recipe, tokens, policies in loads:
        if arguments.load not in name:
            continue
        if recipe not in timings:  # just before its use, since the machine's speed drifts
            profile = fit_profile(model, tokenizer, [Recipe.parse(recipe)], texts[0], lambda done, total: None)
            timings |= profile.timings
            note(f"{profile.model} on {profile.machine}: {recipe} fits to {timings[recipe].error:.1%}")
            if arguments.profile_out:
                write_profile(arguments.profile_out, dataclasses.replace(profile, timings=timings))
        simulated = Server(profile, Recipe.parse(recipe), tokens, "recompute", knows_lengths=True, flushes=False)
        workload = synthetic(lengths, count, 0)
        workload = workload.at(share * simulated.fluid(workload).highest_rate(simulated.capacity), 0)
        columns = workload.arrivals.tolist(), texts, workload.prompts.tolist(), workload.outputs.tolist()
        calls = [Call(at, text[:prompt], output) for at, text, prompt, output in zip(*columns, strict=False)]
        note(f"{name}: {count} of {lengths} at {workload.rate:.2f} a second, {recipe} in {tokens:,} tokens")
        for policy in policies:
            options = {"kv_memory": simulated.capacity, "preemption": "recompute", "share_prefixes": False}
            engine = kvfold.Engine(model, recipe, tokenizer=tokenizer, policy=policy, draft=None, **options)
            steps = watch_steps(engine)
            with served(engine) as client:
                measured, preemptions = drive(client, calls), sum(engine.stats().preemptions.values())
            # Far from 1, this shows that the machine's speed has changed since the fit.
            timed = [(seconds, timings[recipe].costs.seconds(step)) for step, seconds in steps()]
            drift = statistics.median(seconds / expected for seconds, expected in timed)
            real = measured.throughput, measured.latency.mean(), preemptions
            try:
                result = simulate(workload, simulated, engine.loop.core.policy.settings)
                predicted = [
                    f"{figure:.3g}"
                    for figure in (result.throughput_tokens_s, result.mean_latency_s, result.preemptions)
                ]
            except InputError:
                predicted = ["-"] * 3
            waits = (f"{np.percentile(times, 99):.2f}" for times in (measured.first_token, measured.between_tokens))
            rows.append(
                [
                    name,
                    policy,
                    *(f"{a:.3g} / {b}" for a, b in zip(real, predicted, strict=True)),
                    *waits,
                    f"{drift:.2f}",
                ]
            )
            note(str(rows[-1]))
    header = ["Tokens/s", "Mean latency s", "Preemptions", "p99 first token s", "p99 between s", "Step / profile's"]
    print_table(["Load, measured / simulated", "Policy", *header], rows)


def main() -> None:
    cases = {case.__name__: case for case in (paper, predictions, pacing, speed, server)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--azure", type=Path, help="Azure's conversation trace of 2023")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--load", default="", help="only the server's load that has this word in its name")
    parser.add_argument("--profile-out", type=Path, help="keeps the profile that is fitted")
    arguments = parser.parse_args()
    for name in arguments.cases or cases:
        note(f"\n{name}\n")
        cases[name](arguments)


if __name__ == "__main__":
    main()
