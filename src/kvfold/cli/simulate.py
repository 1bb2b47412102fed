"""`kvfold simulate`."""

import enum
import itertools
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvfold.cli.options import HtmlOption, JsonOption, RecipeOption
from kvfold.cli.output import check_writable, note, print_json, print_table, print_tables, write_page
from kvfold.engine.policies.settings import DEFAULT_POLICY, OPTIONS, PolicyConfig
from kvfold.methods.recipe import DEFAULT_RECIPE, Recipe
from kvfold.server.router import ROUTINGS, Objectives
from kvfold.utils.errors import InputError, suggest
from kvfold.utils.sizes import parse_size

if TYPE_CHECKING:
    from kvfold.tools.simulation.cluster import ClusterResult
    from kvfold.tools.simulation.simulator import Server
    from kvfold.tools.simulation.workload import Workload

_SYNTHETIC_REQUESTS = 3000
_MOST_REQUESTS = 10_000_000
_MOST_KV_TOKENS = 10**12
_RUNS_A_NOTE = 10


class Preemption(enum.StrEnum):
    auto = "auto"
    recompute = "recompute"
    restart = "restart"
    swap = "swap"


def simulate(
    trace: Annotated[str, typer.Argument(metavar="TRACE", help="A file of requests, or lengths such as p512d20.")],
    policy: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{', '.join(OPTIONS)} or all; repeat it.  [default: {DEFAULT_POLICY}]"),
    ] = None,
    kv_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_KV_TOKENS, help="The memory, in 16-bit tokens.  [default: the profile's]"),
    ] = None,
    kv_memory: Annotated[str | None, typer.Option(metavar="SIZE", help="The memory, in bytes.")] = None,
    recipe: RecipeOption = DEFAULT_RECIPE,
    profile: Annotated[
        Path | None, typer.Option(metavar="FILE", help="From bench --profile-out.  [default: Llama-2-7B on an A100]")
    ] = None,
    rate: Annotated[float | None, typer.Option(help="Requests a second, on average.")] = None,
    rate_scale: Annotated[float, typer.Option(help="Requests come this many times as often.")] = 1,
    requests: Annotated[
        int | None,
        typer.Option(min=1, max=_MOST_REQUESTS, help="Only the first so many.  [default: all, or 3000 synthetic ones]"),
    ] = None,
    preemption: Annotated[
        Preemption, typer.Option(case_sensitive=False, help="How to preempt a request; restart discards its output.")
    ] = Preemption.auto,
    known_lengths: Annotated[
        bool, typer.Option("--known-lengths", help="Each request's max_tokens is its output's length.")
    ] = False,
    noise: Annotated[float, typer.Option(help="Blurs the lengths that wait is given, by a log-normal factor.")] = 0,
    flush: Annotated[bool, typer.Option(help="Drop the thresholds after the last arrival.")] = True,
    tune: Annotated[bool, typer.Option("--tune", help="Search each policy's options for the least latency.")] = False,
    sweep: Annotated[bool, typer.Option("--sweep", help="Find the highest rate within the objective.")] = False,
    max_latency: Annotated[float | None, typer.Option(metavar="S", help="The objective for mean latency.")] = None,
    max_ttft: Annotated[
        float | None, typer.Option(metavar="S", help="The objective for p99 time to first token.")
    ] = None,
    replicas: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Simulate this many replicas behind the router.")
    ] = None,
    routing: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{', '.join(ROUTINGS)} or all; repeat it.  [default: global]"),
    ] = None,
    store_tokens: Annotated[
        int | None,
        typer.Option(min=0, max=_MOST_KV_TOKENS, help="Each replica's share of the store.  [default: ten pools]"),
    ] = None,
    bandwidth: Annotated[str, typer.Option(metavar="SIZE", help="Bytes a second from the store.")] = "25GB",
    max_tbt: Annotated[
        float | None, typer.Option(metavar="S", help="The router's objective for the time between tokens.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="For synthetic requests, arrivals and noise.")] = 0,
    html: HtmlOption = None,
    as_json: JsonOption = False,
) -> None:
    """Simulate a server under a load, to compare policies and plan capacity."""
    names = [text for name in policy or [DEFAULT_POLICY] for text in (OPTIONS if name.lower() == "all" else [name])]
    policies, parsed = list(dict.fromkeys(map(PolicyConfig.parse, names))), Recipe.parse(recipe)
    positive = {
        "rate": rate,
        "rate-scale": rate_scale,
        "max-latency": max_latency,
        "max-ttft": max_ttft,
        "max-tbt": max_tbt,
    }
    for name, value in positive.items():
        if value is not None and not 1e-6 <= value <= 1e9:
            raise InputError(f"--{name} must be a number from 0.000001 to 1,000,000,000, not {value:g}.")
    if not 0 <= noise <= 10:
        raise InputError(f"--noise must be a number from 0 to 10, not {noise:g}.")
    if kv_tokens and kv_memory:
        raise InputError("Give --kv-tokens or --kv-memory, not both.")
    routings = _routings(
        routing,
        replicas,
        for_one=bool(tune or sweep or html or max_latency),
        for_many=store_tokens is not None or bool(max_tbt),
    )
    if html:
        check_writable(html, inputs=[Path(trace), profile])

    from kvfold.tools.simulation import report, study
    from kvfold.tools.simulation.profile import A100, read_profile
    from kvfold.tools.simulation.search import Objective
    from kvfold.tools.simulation.simulator import Server

    machine, sweeps = read_profile(profile) if profile else A100, bool(sweep or html or max_latency or max_ttft)
    if preemption == Preemption.swap and machine.timing(parsed).swap_s is None:
        raise InputError("This profile has no time for swapping. Fit your own with kvfold bench --profile-out.")
    if kv_memory:
        kv_tokens = min(max(parse_size(kv_memory, "--kv-memory") // machine.token_bytes, 1), _MOST_KV_TOKENS)
    server = Server(machine, parsed, kv_tokens or machine.kv_tokens, preemption, known_lengths, noise, flush, seed)
    workload = _workload(trace, requests, seed)
    workload = workload.at(rate, seed) if rate else workload
    if workload.arrivals is not None:
        workload = workload.faster(rate_scale)
    elif tune or replicas or not sweeps:
        raise InputError(f"{trace} has no arrival times. Give --rate, in requests a second.")
    if replicas:
        from kvfold.tools.simulation.cluster import Cluster, simulate_cluster

        stored = 10 * server.kv_tokens if store_tokens is None else store_tokens
        cluster = Cluster(replicas, stored, parse_size(bandwidth, "--bandwidth"), Objectives(max_ttft, max_tbt))
        results = [
            simulate_cluster(workload, server, config, cluster, name) for config in policies for name in routings
        ]
        _print_cluster(workload, server, replicas, results, as_json=as_json)
        return
    objective = (
        Objective(max_latency, max_ttft) if max_latency or max_ttft else study.default_objective(workload, server)
    )
    runs = itertools.count(1)

    def on_run() -> None:
        if (count := next(runs)) % _RUNS_A_NOTE == 0:
            note(f"Searching: {count} simulations so far")

    result = study.study(workload, server, policies, objective=objective if sweeps else None, tunes=tune, on_run=on_run)
    if as_json:
        print_json(result.document())
    else:
        print("\n".join(report.summary(result)))
        print_tables(report.tables(result))
        print("".join(f"\n{remark}" for remark in report.remarks(result)))
    if html:
        write_page(html, report.page(result))


def _routings(given: list[str] | None, replicas: int | None, *, for_one: bool, for_many: bool) -> list[str]:
    if replicas and for_one:
        raise InputError("--tune, --sweep, --max-latency and --html are for one server. Leave them or --replicas out.")
    if not replicas and (given or for_many):
        raise InputError("--routing, --store-tokens and --max-tbt need --replicas.")
    names = [
        choice for name in given or ["global"] for choice in (ROUTINGS if name.lower() == "all" else [name.lower()])
    ]
    for name in set(names) - set(ROUTINGS):
        raise InputError(f"There is no routing {name!r}. {suggest(name, ROUTINGS)}")
    return list(dict.fromkeys(names))


def _print_cluster(
    workload: "Workload", server: "Server", replicas: int, results: list["ClusterResult"], *, as_json: bool
) -> None:
    profile = server.profile
    if as_json:
        about = {"trace": workload.name, "model": profile.model, "machine": profile.machine, "replicas": replicas}
        print_json(
            {"simulated": True, **about, "offered_requests_s": workload.rate, "results": list(map(vars, results))}
        )
        return
    print(f"Simulated: {replicas} replicas of {profile.model} on {profile.machine}, with {server.recipe}.")
    print(f"{workload.name}: {len(workload.prompts):,} requests" + f", {workload.rate or 0:.3g} a second.\n")
    header = [
        "Routing",
        "Policy",
        "Completed",
        "Refused",
        "Hits",
        "Requests/s",
        "Mean TTFT s",
        "p99",
        "Between s",
        "Decision ms",
    ]
    rows = [
        [
            *(
                result.routing,
                result.policy,
                f"{result.completed:,}",
                f"{result.refused:,}",
                f"{result.prefix_hit_share:.1%}",
            ),
            *(
                "" if figure is None else f"{figure:.3g}" if figure < 1000 else f"{figure:,.0f}"
                for figure in (
                    result.throughput_requests_s,
                    result.mean_ttft_s,
                    result.p99_ttft_s,
                    result.mean_between_tokens_s,
                    result.decision_ms,
                )
            ),
        ]
        for result in results
    ]
    print_table(header, rows)


def _workload(trace: str, requests: int | None, seed: int) -> "Workload":
    from kvfold.tools.simulation.traces import read_trace
    from kvfold.tools.simulation.workload import synthetic

    made = None if os.path.exists(trace) else synthetic(trace, requests or _SYNTHETIC_REQUESTS, seed)
    return made or read_trace(Path(trace), requests)
