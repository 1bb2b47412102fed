"""The simulator beside the real server, and the scheduling and routing policies in the simulator."""

import dataclasses
import functools
import json
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import kvfold
from benchmarks.record import SMALL, Inputs, Json, Record
from benchmarks.tables import table
from kvfold import InputError, Recipe
from kvfold.engine.policies.settings import PolicyConfig
from kvfold.models.loading import load
from kvfold.server.loopback import Client, served
from kvfold.tools.evaluation.bench import passages
from kvfold.tools.evaluation.profiling import fit_profile
from kvfold.tools.simulation.results import simulate
from kvfold.tools.simulation.simulator import Server
from kvfold.tools.simulation.workload import Workload, synthetic
from kvfold.utils.text import read_text


@dataclasses.dataclass(frozen=True)
class Load:
    lengths: str
    requests: int
    share: float
    """Of the highest rate that the fluid model allows."""
    kv_tokens: int
    policy: str = "paced"


LOADS = {
    "Light": Load("p96d24+p300d48", 16, 0.25, 50_000),
    "Busy": Load("p200d40+p700d20", 40, 0.9, 50_000),
    "Short of memory": Load("p64d127", 20, 1.5, 1408),
    "Short of memory, `chunked`": Load("p64d127", 20, 1.5, 1408, "chunked"),
}
POLICIES = "paced", "chunked", "prefill-first", "nested-wait-capped", "nested-wait", "wait"
WORKLOADS = {"p512d20": 22, "70%p512d20+30%p512d50": 22, "p512d1000": 4}
REPLICAS, RATE = 8, 2.8


def drive(client: Client, workload: Workload, texts: list[list[int]]) -> Json:
    """Make each request at its time, whatever has become of the earlier ones."""
    began = time.perf_counter()

    def latency(at: float, text: list[int], prompt: int, output: int) -> float:
        time.sleep(max(began + at - time.perf_counter(), 0))
        return client(text[:prompt], output)[-1] - began - at

    columns = workload.arrivals.tolist(), texts, workload.prompts.tolist(), workload.outputs.tolist()
    with ThreadPoolExecutor(len(workload.arrivals)) as users:
        latencies = list(users.map(latency, *columns))
    seconds = time.perf_counter() - began
    return {"tokens_per_s": int(workload.outputs.sum()) / seconds, "latency_s": statistics.mean(latencies)}


def beside_the_server(inputs: Inputs) -> Json:
    """The profile is fitted first, as `kvfold bench --profile-out` does it."""
    (model, tokenizer), recipe, results = load(SMALL), Recipe.parse("f16"), {}
    texts = passages(model, tokenizer, read_text(inputs.text), 40, 1024).tolist()
    profile = fit_profile(model, tokenizer, [recipe], texts[0], lambda done, total: None)
    for name, offered in LOADS.items():
        server = Server(profile, recipe, offered.kv_tokens, "recompute", knows_lengths=True, flushes=False)
        workload = synthetic(offered.lengths, offered.requests, 0)
        workload = workload.at(offered.share * server.fluid(workload).highest_rate(server.capacity), 0)
        options = {"kv_memory": server.capacity, "preemption": "recompute", "share_prefixes": False, "draft": None}
        with served(
            engine := kvfold.Engine(model, recipe, tokenizer=tokenizer, policy=offered.policy, **options)
        ) as client:
            real = drive(client, workload, texts)
        result = simulate(workload, server, engine.loop.core.policy.settings)
        simulated = {"tokens_per_s": result.throughput_tokens_s, "latency_s": result.mean_latency_s}
        results[name] = {"server": real, "simulator": simulated}
    return results


def latencies(policy: str) -> Json:
    """Return each workload's steady latency for three seeds, or None if the policy cannot run it."""

    def latency(lengths: str, seed: int) -> float | None:
        workload = synthetic(lengths, 1000 if "d1000" in lengths else 3000, seed).at(WORKLOADS[lengths], seed)
        try:
            return simulate(workload, Server(seed=seed), PolicyConfig(policy)).steady_latency_s
        except InputError:
            return None

    return {lengths: list(map(functools.partial(latency, lengths), (1, 2, 3))) for lengths in WORKLOADS}


def routings(inputs: Inputs) -> Json:
    options = "--replicas", str(REPLICAS), "--routing", "all", "--rate", str(RATE), "--json"
    output = subprocess.check_output([sys.executable, "-m", "kvfold", "simulate", inputs.trace, *options])
    fields = "prefix_hit_share", "mean_ttft_s", "p99_ttft_s"
    return {result["routing"]: {name: result[name] for name in fields} for result in json.loads(output)["results"]}


def measure(record: Record, inputs: Inputs) -> None:
    record.keep("server", beside_the_server, inputs)
    for policy in POLICIES:
        record.keep(policy, latencies, policy)
    record.keep("routing", routings, inputs)


def tables(measured: Json) -> dict[str, str]:
    def compared(result: Json, field: str) -> list[str]:
        real, simulated = result["server"][field], result["simulator"][field]
        return [f"{real:.3g}", f"{simulated:.3g} ({simulated / real - 1:+.0%})"]

    def mean(by_seed: list[float | None]) -> str:
        return "infeasible" if None in by_seed else f"{statistics.mean(by_seed):.3g} s"

    loads = [
        [name, *compared(result, "tokens_per_s"), *compared(result, "latency_s")]
        for name, result in measured["server"].items()
    ]
    policies = [[f"`{policy}`", *map(mean, measured[policy].values())] for policy in POLICIES]
    routing = [
        [
            f"`{name}`",
            f"{result['prefix_hit_share']:.0%}",
            f"{result['mean_ttft_s']:.2f} s",
            f"{result['p99_ttft_s']:.1f} s",
        ]
        for name, result in measured["routing"].items()
    ]
    return {
        "simulator": table(["Load", "Tokens/s", "Simulated", "Mean latency, s", "Simulated"], loads),
        "policies": table(["Policy", *(f"`{name}` at {rate}/s" for name, rate in WORKLOADS.items())], policies),
        "routing": table(["Routing", "Prefix hits", "Mean first token", "p99"], routing),
    }
