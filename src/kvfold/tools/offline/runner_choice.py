"""Decides whether a job runs on the engine or on the block schedule, and with how much of each memory."""

import math
from dataclasses import dataclass

import numpy as np

from kvfold.methods.recipe import Recipe
from kvfold.tools.offline import placement
from kvfold.tools.offline.placement import MemoryTier, Program, Sizes, Workload
from kvfold.utils.errors import CacheFullError, RecipeError
from kvfold.utils.sizes import format_size

_LEAST_RUNNING, _MOST_RUNNING = 8, 128
_CHUNKS = 512, 128
_SLACK_BYTES = 6 << 20  # the tokenizer and the requests may take this much more in another run


@dataclass(frozen=True)
class EngineSize:
    kv_memory: int
    max_running: int
    chunk_tokens: int
    working_bytes: int

    @property
    def options(self) -> dict[str, int]:
        return {"kv_memory": self.kv_memory, "max_running": self.max_running, "chunk_tokens": self.chunk_tokens}


def cache_room(sizes: Sizes, free: int) -> int:
    """Return how many of the `free` bytes are left for the KV cache of a single request."""
    return max((free - _CHUNKS[-1] * sizes.token_working) * 8 // 9 - sizes.row_working - sizes.storing, 0)


def engine_size(workload: Workload, sizes: Sizes, free: int, *, must_run: bool) -> EngineSize | None:
    """Size an engine for the `free` bytes beside the weights.

    Returns None if too few requests could run at once. With `must_run`, one request is enough.
    """
    each, wanted = sizes.row_working + sizes.storing, 1 if must_run else min(workload.sequences, _LEAST_RUNNING)
    for chunk in _CHUNKS:
        room = (free - chunk * sizes.token_working) * 8 // 9  # a pool keeps up to an eighth more than it uses
        rows = min(room // (each + workload.usual_cache_bytes), _MOST_RUNNING, workload.sequences)
        if rows >= wanted and (must_run or room - rows * each >= workload.largest_cache_bytes):
            return EngineSize(room - rows * each, rows, chunk, chunk * sizes.token_working + rows * sizes.storing)
    return None


def unschedulable_reason(recipe: Recipe) -> str:
    """Return why the block schedule cannot run a recipe, or an empty string if it can."""
    if part := recipe.placement or (recipe.format if recipe.format.levels else None):
        return f"the block schedule places the cache itself, and takes no {part.name}"
    overriding = next((method for method in recipe.attention_methods if method.overrides_modules), None)
    if method := overriding or (recipe.scorer if recipe.needs_replay else None):
        return f"{method.name} needs whole forward passes through the model, which the block schedule does not make"
    return ""


def check_scheduled(recipe: Recipe, *, is_forced: bool) -> None:
    if reason := unschedulable_reason(recipe):
        if is_forced:
            raise RecipeError(
                f"Micro-batches are for the block schedule, but {reason}. Leave them out, or name a recipe such as f16."
            )
        raise RecipeError(
            f"The job does not fit in memory, and {reason}. Name a recipe such as f16, or give more memory."
        )


def fitting_programs(programs: list[Program], limits: dict[MemoryTier, int]) -> list[Program]:
    return [program for program in programs if program.fits(program.furthest(), limits)]


def too_small(programs: list[Program], limits: dict[MemoryTier, int], advice: str) -> CacheFullError:
    """Return the error for memory limits that none of the programs fits in."""

    def least(program: Program, tier: MemoryTier) -> int:
        return math.ceil(float(program.bytes_in(tier) @ np.append(program.furthest(), 1)))

    smallest = min(programs, key=lambda program: sum(least(program, tier) for tier in limits))
    tier = next(candidate for candidate, most in limits.items() if least(smallest, candidate) > most)
    option = "--memory" if tier == MemoryTier.ram else "--device-memory"
    return CacheFullError(
        f"{option} is {format_size(limits[tier])}, and too small: two layers and one request have to fit. {advice} "
        f"The smallest that works is {math.ceil((least(smallest, tier) + _SLACK_BYTES) / 2**20)}MiB."
    )


def programs_for(
    workload: Workload, sizes: Sizes, tiers: list[MemoryTier], rows: int | None, batches: int | None
) -> list[Program]:
    shapes = dict.fromkeys(placement.shapes(workload, rows, batches))
    return [Program(shape, workload, sizes, has_gpu=MemoryTier.device in tiers, cache_tiers=tiers) for shape in shapes]
