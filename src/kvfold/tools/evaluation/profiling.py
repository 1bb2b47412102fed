"""Times a real engine's steps, and fits the simulator's costs to them."""

import contextlib
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.engine import sequence
from kvfold.engine.engine import Engine
from kvfold.engine.policies.costs import Costs, Load
from kvfold.engine.policies.jobs import SchedulerOutput
from kvfold.methods.recipe import Recipe
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.simulation.profile import Profile, Timing

_KNOTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64, 128, 256, 512)
_CROWD = 32
_ROUNDS = 2
_REWEIGHTINGS = 5

Ask = Callable[[list[int], int], object]
Steps = list[tuple[Load, float]]


def fit_profile(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    recipes: Sequence[Recipe],
    ids: list[int],
    on_progress: Callable[[int, int], None],
    **options: Any,
) -> Profile:
    """Return a profile with each recipe's timing.

    `ids` is the longest prompt to time, and `options` are the engine's.
    """
    timings, trials = {}, list(_trials(len(ids))) * _ROUNDS
    for index, recipe in enumerate(recipes):
        engine = Engine(
            model, recipe, tokenizer=tokenizer, policy="chunked", draft=None, share_prefixes=False, **options
        )
        with _asking(engine) as ask:
            steps: Steps = []
            _time(engine, ask, ids, [(8, 2)])  # warms it up
            for done, trial in enumerate(trials, index * len(trials) + 1):
                steps += _time(engine, ask, ids, trial)
                on_progress(done, len(recipes) * len(trials))
            costs, swap = fit_costs(steps), engine.loop.core.memory.swap
            size = int(engine.kv_manager.footprint.size(len(ids), 0))
            error = float(np.median([abs(costs.seconds(load) / seconds - 1) for load, seconds in steps]))
            timings[str(recipe)] = Timing(costs, swap.seconds_for(size) / size if swap else None, error)
            size_model, capacity = engine.kv_manager.size_model, engine.stats().kv_memory
    tokens = max(capacity // size_model.token_bytes_16bit, 1)
    model_name = f"{model.name_or_path} in {str(model.dtype).removeprefix('torch.')}"
    return Profile(
        model_name, describe_machine(model.device), size_model.groups, tokens, PAGE_TOKENS, len(ids), timings
    )


@contextlib.contextmanager
def _asking(engine: Engine) -> Iterator[Ask]:
    """Yield a function that makes a request, over HTTP, since on few cores streaming takes a fair part of a step."""
    try:
        from kvfold.server.loopback import served
    except ImportError:
        warnings.warn("Without the extra kvfold[serve], the profile leaves out the time of HTTP.", stacklevel=1)
        with engine:
            yield lambda prompt, output: engine.submit(prompt, max_tokens=output, ignore_eos=True).result()
    else:
        with served(engine) as client:
            yield client


def _trials(longest: int) -> Iterator[list[tuple[int, int]]]:
    """Yield sets of requests to make at once, as (prompt, output) lengths."""
    # They finish one after another, which passes through every size of batch.
    yield [(8, 3 + 2 * index) for index in range(_CROWD)]
    yield [(8, 8 * index + 8) for index in range(3)]  # the commonest sizes, once more
    yield from ([(tokens, 2)] for tokens in _KNOTS if _CROWD <= tokens < longest)
    yield [(longest - 32, 32), (longest // 2, 24), (longest // 2, 24), (longest // 4, 24), (longest // 4, 16)]


def watch_steps(engine: Engine) -> Callable[[], Steps]:
    """Record the engine's steps, and return a function that lists them. Each step lasts until the next begins."""
    kv_manager, loads, starts = engine.kv_manager, [], []

    def record(batch: SchedulerOutput[sequence.Sequence]) -> None:
        starts.append(time.perf_counter())
        kept_over, attended, pairs = kv_manager.footprint.kept_over, 0.0, 0.0
        if batch.decodes:
            prompts, stages = np.array([(job.prompt_len, job.output_len) for job in batch.decodes]).T
            attended = float(kept_over(prompts, stages, stages).sum())
        for job, count in batch.chunks.items():
            pairs += count * (min(job.cached_len, float(kept_over(job.prompt_len, 0, 0))) + count / 2)
        loads.append(Load(sum(batch.chunks.values()), len(batch.decodes), attended, pairs))

    engine.loop.core.on_batch = record
    return lambda: list(zip(loads, np.diff([*starts, time.perf_counter()]).tolist(), strict=True))


def _time(engine: Engine, ask: Ask, ids: list[int], lengths: list[tuple[int, int]]) -> Steps:
    prompts, steps = [ids[: max(prompt, 1)] for prompt, _ in lengths], watch_steps(engine)
    outputs = [
        min(output, engine.kv_manager.max_model_len - len(prompt))
        for prompt, (_, output) in zip(prompts, lengths, strict=True)
    ]
    with ThreadPoolExecutor(len(lengths)) as users:
        list(users.map(ask, prompts, outputs))
    return steps()


def fit_costs(steps: Steps) -> Costs:
    """Fit costs by non-negative least squares of the relative error, with little weight on disturbed steps."""
    loads, seconds = np.array([load for load, _ in steps]), np.array([step_s for _, step_s in steps])
    tokens = loads[:, 0] + loads[:, 1]
    knots = _supported_knots(tokens)
    hats = [np.interp(tokens, knots, row) for row in np.eye(len(knots))]
    matrix = np.column_stack([*hats, loads[:, 2:]]) / seconds[:, None]
    units, weights = np.maximum(np.abs(matrix).max(0), 1e-30), np.ones(len(steps))
    for _ in range(_REWEIGHTINGS):
        free, values = np.ones(len(units), bool), np.zeros(len(units))
        while True:
            values[free] = np.linalg.lstsq((matrix / units)[:, free] * weights[:, None], weights, rcond=None)[0]
            if values.min() >= 0:
                break
            free[values.argmin()], values[values.argmin()] = False, 0
        weights = 1 / np.sqrt(np.maximum(np.abs((matrix / units) @ values - 1), 0.2))
    *curve, read_s, pair_s = (values / units).tolist()
    least = float(seconds.min()) / 2
    return Costs(
        tuple((knot, max(step_s, least)) for knot, step_s in zip(knots, curve, strict=True)), 0, 0, read_s, pair_s
    )


def _supported_knots(tokens: np.ndarray) -> list[float]:
    """Return the knots that have a measured step nearby, and the largest step's tokens."""
    most = float(tokens.max())
    return [float(knot) for knot in _KNOTS if knot < 0.8 * most and (np.abs(tokens / knot - 1) < 0.1).any()] + [most]
