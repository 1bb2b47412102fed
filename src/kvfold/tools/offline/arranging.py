"""Decides whether a job runs on the engine or on the block schedule, and with how much of each memory."""

import math
from dataclasses import dataclass

import numpy as np

from kvfold.methods.eviction import KVzip
from kvfold.methods.quant import Auto
from kvfold.methods.recipe import Recipe
from kvfold.tools.offline import placement
from kvfold.tools.offline.placement import MemoryTier, Program, Sizes, Workload
from kvfold.utils.errors import CacheFullError, RecipeError
from kvfold.utils.sizes import format_size

_LEAST_RUNNING, _MOST_RUNNING = 8, 128
_CHUNKS = 512, 128
_SLACK_BYTES = 6 << 20  # by which the tokenizer and the requests may measure more in another run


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
    """The bytes that are left for the cache of a single request."""
    return max((free - _CHUNKS[-1] * sizes.token_working) * 8 // 9 - sizes.row_working - sizes.storing, 0)


def engine_size(work: Workload, sizes: Sizes, free: int, *, must_run: bool) -> EngineSize | None:
    """For the `free` bytes beside the weights. None if too few requests could run at once, unless it `must_run`."""
    each, wanted = sizes.row_working + sizes.storing, 1 if must_run else min(work.sequences, _LEAST_RUNNING)
    for chunk in _CHUNKS:
        room = (free - chunk * sizes.token_working) * 8 // 9  # a pool keeps up to an eighth more than it uses
        rows = min(room // (each + work.usual_cache_bytes), _MOST_RUNNING, work.sequences)
        if rows >= wanted and (must_run or room - rows * each >= work.largest_cache_bytes):
            return EngineSize(room - rows * each, rows, chunk, chunk * sizes.token_working + rows * sizes.storing)
    return None


def unscheduled_part(recipe: Recipe) -> str:
    """Why the block schedule cannot run it, or nothing."""
    if part := recipe.placement or (isinstance(recipe.format, Auto) and recipe.format):
        return f"the block schedule places the cache itself, and takes no {part.name}"
    if other := recipe.routing or (isinstance(recipe.scorer, KVzip) and recipe.scorer):
        return f"{other.name} needs whole passes through the model, which the block schedule does not make"
    return ""


def check_scheduled(recipe: Recipe, *, is_forced: bool) -> None:
    if reason := unscheduled_part(recipe):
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
    """The error for limits that none of the programs fits in."""

    def least(program: Program, tier: MemoryTier) -> int:
        return math.ceil(float(program.bytes_in(tier) @ np.append(program.furthest(), 1)))

    smallest = min(programs, key=lambda own: sum(least(own, tier) for tier in limits))
    tier = next(own for own, most in limits.items() if least(smallest, own) > most)
    option = "--memory" if tier == MemoryTier.ram else "--device-memory"
    return CacheFullError(
        f"{option} is {format_size(limits[tier])}, and too small: two layers and one request have to fit. {advice} "
        f"The smallest that works is {math.ceil((least(smallest, tier) + _SLACK_BYTES) / 2**20)}MiB."
    )


def programs_for(
    work: Workload, sizes: Sizes, tiers: list[MemoryTier], rows: int | None, batches: int | None
) -> list[Program]:
    shapes = dict.fromkeys(placement.shapes(work, rows, batches))
    return [Program(own, work, sizes, has_gpu=MemoryTier.device in tiers, cache_tiers=tiers) for own in shapes]
