"""`kvfold.run_batch`."""

import contextlib
import dataclasses
import datetime
import functools
import gc
import itertools
import os
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from kvfold.cache.advice import advice
from kvfold.engine.engine import Engine
from kvfold.engine.input_processor import InputProcessor
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.engine.sampling_params import SamplingParams, check_number
from kvfold.engine.sequence import Sequence
from kvfold.engine.speculation.options import DEFAULT_DRAFT
from kvfold.methods.base import Method
from kvfold.methods.calibration.file import Calibrated, Calibration, opened, sketch_by
from kvfold.methods.recipe import Recipe
from kvfold.models import loading
from kvfold.models.identity.fingerprint import seal
from kvfold.models.weights.formats import WeightScheme, WeightsOption, parse_weights, scheme_of
from kvfold.models.weights.narrow import distinct_weights
from kvfold.models.weights.reader import ModelReader
from kvfold.paging.spill_dirs import SpillDirs, checked_directories
from kvfold.tools.offline import machine, runner_choice
from kvfold.tools.offline.checkpoint import Checkpoint
from kvfold.tools.offline.feeder import BatchFeeder
from kvfold.tools.offline.identity import identify_job
from kvfold.tools.offline.placement import MemoryTier, Placement, Program, best_placement
from kvfold.tools.offline.requests import read_requests
from kvfold.tools.offline.results import Results
from kvfold.tools.offline.runner_choice import EngineSize
from kvfold.tools.offline.schedule import BlockSchedule, check_schedule
from kvfold.tools.offline.storage import MicroBatchStorage
from kvfold.tools.offline.streamed import StreamedModel
from kvfold.utils import heap
from kvfold.utils.dates import parse_date
from kvfold.utils.devices.choice import choose_device
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import CacheFullError, Error, InputError, UnsupportedModelError
from kvfold.utils.paths import PathName, checked_path
from kvfold.utils.sizes import format_size, parse_size

_FREE_SHARE = 0.8
_NO_CAPACITY = 1 << 62
_PROGRESS_SECONDS = 0.5
_ADVISED_RECIPES = "f16", "q8", "q4"

Size = int | str | None


@dataclass(frozen=True)
class BatchReport:
    """Requests are counted for the whole job, and tokens and times for this run."""

    requests: int
    resumed: int
    """How many of the requests were in the output already."""
    answered: int
    failed: int
    runner: str = ""
    """Either "engine" or "block schedule", or empty if nothing was left."""
    placement: dict[str, Any] = field(default_factory=dict)
    """The engine's settings, or the block schedule's shape and its shares of each tier."""
    predicted_tokens_per_s: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    seconds: float = 0.0
    tokens_per_s: float = 0.0
    weight_bytes_read: int = 0


def run_batch(
    model: PathName,
    input: PathName,
    output: PathName,
    *,
    recipe: str | Method | Recipe = "exact",
    memory: Size = None,
    device_memory: Size = None,
    max_tokens: int | None = None,
    temperature: float | None = None,
    ignore_columns: Collection[str] = (),
    date: datetime.date | str | None = None,
    micro_batch_size: int | None = None,
    micro_batches: int | None = None,
    drop_pages: bool = False,
    dry_run: bool = False,
    weights: WeightsOption = None,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "cpu",
    spill_dirs: SpillDirs = None,
    calibration: Calibrated = None,
    on_plan: Callable[[BatchReport], None] = lambda report: None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> BatchReport:
    """Answers the requests in `input` that `output` lacks. `model`, `weights` and `revision` are as in `load_model`."""
    recipe, chosen = Recipe.parse(recipe), choose_device(device)
    source, target = checked_path(input, "input"), checked_path(output, "output")
    given = {"max_tokens": max_tokens, "temperature": temperature}
    SamplingParams.of(given)
    date, ignore_columns = parse_date(date), [ignore_columns] if isinstance(ignore_columns, str) else ignore_columns
    if not isinstance(ignore_columns, Collection) or not all(isinstance(column, str) for column in ignore_columns):
        raise InputError("ignore_columns must be a list of names.")
    for option, count in (("micro_batch_size", micro_batch_size), ("micro_batches", micro_batches)):
        check_number(option, 1 if count is None else count, 1, 4096)
    if not isinstance(model, str | os.PathLike) or dtype not in ("auto", "float32", "float16", "bfloat16"):
        raise InputError("run_batch takes a hub id or a folder, and a dtype of auto, float32, float16 or bfloat16.")
    if scheme_of(wanted := parse_weights(weights)) and (micro_batch_size or micro_batches):
        raise InputError("Micro-batches are for the block schedule, which reads only lossless weights. Leave them out.")
    if target.exists() and source.exists() and target.samefile(source):
        raise InputError(f"The output would overwrite the input file {source}.")
    limits = {MemoryTier.ram: _limit(memory, "memory", "cpu")}
    if chosen.type != "cpu":
        limits[MemoryTier.device] = _limit(device_memory, "device_memory", str(chosen))
    elif device_memory is not None:
        raise InputError("--device-memory is for a GPU. Give --device cuda too, or only --memory.")
    loading.silence_transformers()
    name = (origin := loading.open_source(os.fspath(model), revision)).name
    if wanted:
        loading.check_quantizable(origin, loading.chosen_dtype(dtype, chosen), chosen)
    # The model's code counts as the interpreter's own memory, and all that follows as the job's.
    AutoModelForCausalLM._model_mapping[type(origin.config)]
    baseline = heap.anonymous_bytes()
    defaults = {option: value for option, value in given.items() if value is not None}
    requests = read_requests(source, defaults, ignore_columns)
    fitted = opened(calibration) if recipe.calibrated_as else None
    checkpoint, tokenizer = Checkpoint(name, revision, drops_pages=drop_pages), loading.load_tokenizer(origin)
    settings = loading.chosen_dtype(dtype, chosen), str(recipe), fitted.digest(recipe) if fitted else ""
    identify = functools.partial(identify_job, checkpoint, tokenizer, *settings, wanted)
    with Results(target, identify, requests, date=date, is_dry=dry_run) as results, contextlib.ExitStack() as stack:
        report = BatchReport(len(requests), results.answered + results.failed, results.answered, results.failed)
        if not results.missing:
            if not dry_run:
                results.begin()
            return report
        if not dry_run:
            results.identity()  # now, while no weights take up the memory
        job = _Job(
            checkpoint,
            tokenizer,
            results.date,
            recipe,
            fitted,
            limits,
            baseline,
            wanted,
            dtype,
            chosen,
            spill_dirs,
            stack,
        )
        feeder, run, plan = job.prepare(
            functools.partial(BatchFeeder, name, results=results, on_progress=on_progress),
            micro_batch_size,
            micro_batches,
        )
        plan = plan if feeder.workload.sequences else {}
        on_plan(report := dataclasses.replace(report, failed=report.failed + len(feeder.refused), **plan))
        if dry_run:
            return report
        results.begin()
        feeder.settle()
        seconds, read = run()
        counts = {"answered": results.answered, "failed": results.failed, "weight_bytes_read": read}
        counts |= {"prompt_tokens": feeder.prompt_tokens, "completion_tokens": feeder.completion_tokens}
        speed = feeder.completion_tokens / seconds if seconds else 0.0
        return dataclasses.replace(report, seconds=seconds, tokens_per_s=speed, **counts)  # type: ignore[arg-type]


def _limit(size: Size, name: str, device: str) -> int:
    return int(free_memory(device) * _FREE_SHARE) if size is None else parse_size(size, name)


Run = Callable[[], tuple[float, int]]
"""Runs a job, and returns the seconds that it took and the bytes of weights that it read."""
Prepared = tuple[BatchFeeder, Run, dict[str, Any]]
"""The feeder, the function that runs the job, and the fields of the report that describe the plan."""


@dataclass
class _Job:
    checkpoint: Checkpoint
    tokenizer: PreTrainedTokenizerBase
    date: datetime.date
    recipe: Recipe
    calibration: Calibration | None
    limits: dict[MemoryTier, int]
    baseline: int
    weights: WeightScheme | Path | None
    dtype: str
    device: torch.device
    spill_dirs: SpillDirs
    stack: contextlib.ExitStack

    def prepare(
        self, make_feeder: Callable[[InputProcessor], BatchFeeder], rows: int | None, batches: int | None
    ) -> Prepared:
        """Choose the runner: the engine if the weights and enough caches fit in memory, or else the block schedule."""
        self._make_feeder, self._mapped_bytes = make_feeder, 0
        self._source = loading.find_source(self.checkpoint.name, self.checkpoint.revision)
        if self.weights:
            return self._quantized()
        dtype, is_forced = loading.chosen_dtype(self.dtype, self.device), bool(rows or batches)
        elements = sum(torch.Size(tensor.shape).numel() for tensor in self.checkpoint.tensors.values())
        # Loading in the usual way holds the weights in the model's dtype, and for a moment in 16 bits too.
        held, peak = elements * dtype.itemsize, elements * (dtype.itemsize + 2)
        if self.checkpoint.packed_bytes and dtype == torch.float32 and self.device.type == "cpu":
            held = peak = self.checkpoint.packed_bytes
        can_load = not is_forced and peak <= self.limits[MemoryTier.ram] and held <= self._compute_limit
        if can_load and 2 * peak <= self.limits[MemoryTier.ram] and (prepared := self._loaded(must_run=False)):
            return prepared
        try:
            return self._streamed(StreamedModel.of(self.checkpoint, dtype, self.device), rows, batches)
        except UnsupportedModelError as error:
            if can_load and (prepared := self._loaded(must_run=True)):
                return prepared
            raise UnsupportedModelError(
                f"{error} Loading it whole takes {format_size(peak)} and room for requests."
            ) from None

    def _quantized(self) -> Prepared:
        size = ModelReader(self._source, torch.float32).least_bytes(scheme_of(self.weights))
        if size > self._compute_limit:
            raise CacheFullError(
                f"Quantised weights are loaded whole, and take {format_size(size)} of the "
                f"{format_size(self._compute_limit)} of --memory. Give more, or leave out --weights to read a layer at "
                "a time."
            )
        prepared = self._loaded(must_run=True)
        assert prepared is not None
        return prepared

    @property
    def _compute_limit(self) -> int:
        return self.limits.get(MemoryTier.device, self.limits[MemoryTier.ram])

    def _survey(self, model: PreTrainedModel, recipe: Recipe) -> tuple[KVCacheManager, BatchFeeder]:
        if recipe.blend:
            raise InputError(f"A batch job cannot blend. Use {recipe.without_transparent()}, or send it to a server.")
        # auto is sized as the smallest of the formats that it takes to run more at once.
        sized = Recipe.parse("q4") if recipe.format.levels else recipe
        kv_manager = KVCacheManager(model, sized, 0, self.spill_dirs, self.calibration)
        return kv_manager, self._make_feeder(
            InputProcessor(model, self.tokenizer, recipe, [kv_manager], _NO_CAPACITY, date=self.date)
        )

    def _used_ram(self) -> int:
        gc.collect()
        heap.trim()
        return max(heap.anonymous_bytes() - self.baseline, 0)

    def _loaded(self, *, must_run: bool) -> Prepared | None:
        dtype, before = loading.chosen_dtype(self.dtype, self.device), self._used_ram()
        model = loading.load_weights(self._source, dtype, self.device, self.weights)
        kv_manager, feeder = self._survey(model, self.recipe)
        weights = sum(weight.nbytes for weight in distinct_weights(model))
        if self.weights:  # which are no part of the heap if they are mapped from the cache directory
            self._mapped_bytes = max(before + weights - self._used_ram(), 0)
        used = weights if MemoryTier.device in self.limits else max(self._used_ram() + self._mapped_bytes, weights)
        sizes = machine.sizes_of(kv_manager, feeder.workload, None, 0)
        free, needs_engine = self._compute_limit - used, bool(runner_choice.unschedulable_reason(self.recipe))
        settings = runner_choice.engine_size(feeder.workload, sizes, free, must_run=must_run or needs_engine)
        if must_run and not settings:
            room, tokens = runner_choice.cache_room(sizes, free), round(feeder.workload.prompt + feeder.workload.output)
            raise CacheFullError(
                f"This model has to be loaded whole, which leaves {format_size(room)} for caches, and a request needs "
                f"{format_size(feeder.workload.usual_cache_bytes)} with {self.recipe}. "
                f"{advice(model, tokens, room, failed=self.recipe, in_engine=True)} "
                "Give more memory, or shorten the requests."
            )
        return self._on_engine(model, feeder, settings, lambda: None) if settings else None

    def _streamed(self, model: StreamedModel, rows: int | None, batches: int | None) -> Prepared:
        self.stack.callback(model.streamer.close)
        if self.calibration:
            self.calibration.accept_by_sketch(model.model, self.recipe, sketch_by(model.samplers))
        kv_manager, feeder = self._survey(model.model, self.recipe)
        model.streamer.place({})
        sizes, compute_tier = machine.sizes_of(kv_manager, feeder.workload, model, self._used_ram()), self._compute_tier
        if compute_tier == MemoryTier.device:
            sizes = dataclasses.replace(sizes, fixed_working=sizes.fixed_working + model.resident_bytes)
        free = (
            self._compute_limit
            - sizes.weights
            - sizes.fixed_working
            + 2 * sizes.unit
            - sizes.fixed_ram * (compute_tier == MemoryTier.ram)
        )
        must_run, whole = (
            bool(runner_choice.unschedulable_reason(self.recipe)),
            machine.sizes_of(kv_manager, feeder.workload, None, 0),
        )
        if not (rows or batches) and (
            settings := runner_choice.engine_size(feeder.workload, whole, free, must_run=must_run)
        ):
            return self._on_engine(
                model.model, feeder, settings, lambda: model.streamer.place({compute_tier: sizes.units})
            )
        runner_choice.check_scheduled(self.recipe, is_forced=bool(rows or batches))
        if not feeder.workload.sequences:
            return feeder, lambda: (0.0, 0), {}
        storage = MicroBatchStorage(
            kv_manager, checked_directories(self.spill_dirs), drops_pages=self.checkpoint.drops_pages
        )
        self.stack.callback(storage.close)

        def programs_with(recipe: Recipe) -> list[Program]:
            recipe_manager, recipe_feeder = self._survey(model.model, recipe)
            recipe_sizes = machine.sizes_of(recipe_manager, recipe_feeder.workload, model, 0)
            recipe_sizes = dataclasses.replace(
                recipe_sizes, fixed_ram=sizes.fixed_ram, fixed_working=sizes.fixed_working
            )
            return runner_choice.programs_for(recipe_feeder.workload, recipe_sizes, storage.tiers, rows, batches)

        candidates = runner_choice.programs_for(feeder.workload, sizes, storage.tiers, rows, batches)
        if not (programs := runner_choice.fitting_programs(candidates, self.limits)):
            raise runner_choice.too_small(candidates, self.limits, self._advice(programs_with))
        check_schedule(model, storage)
        files = self.checkpoint.nbytes + min(feeder.workload.sequences, 256) * feeder.workload.cache_bytes
        cached = 0 if storage.drops_pages else min(max(free_memory("cpu") - self.limits[MemoryTier.ram], 0) / files, 1)
        storage.is_cold, storage.heap_limit = cached < 1, self._heap_limit(self.limits[MemoryTier.ram])
        model.streamer.looks_ahead = False
        speeds = machine.measure(
            model, storage, feeder.workload, sizes, max(program.shape.tokens for program in programs), cached
        )
        placement = best_placement(programs, speeds, self.limits)
        plan = {"runner": "block schedule", "placement": _described(placement)}
        predicted = feeder.workload.sequences * feeder.workload.output / placement.seconds

        def run() -> tuple[float, int]:
            heap.trim()
            model.streamer.place(placement.weights)
            storage.heap_limit = self._heap_limit(placement.tokens * sizes.token_working)
            schedule, incoming = BlockSchedule(model, storage, placement, feeder.size_of), feeder.sequences()
            began, read = time.perf_counter(), self.checkpoint.bytes_read
            while schedule.step(incoming):
                self.checkpoint.check_unchanged()  # each step reads the weights again
                feeder.settle()
            feeder.settle()
            return time.perf_counter() - began, self.checkpoint.bytes_read - read

        return feeder, run, plan | {"predicted_tokens_per_s": predicted}

    def _advice(self, programs_with: Callable[[Recipe], list[Program]]) -> str:
        """Return a sentence that names the least lossy recipe with which the block schedule fits."""
        for name in _ADVISED_RECIPES:
            with contextlib.suppress(Error):  # it does not suit the model
                if name != str(self.recipe) and runner_choice.fitting_programs(
                    programs_with(Recipe.parse(name)), self.limits
                ):
                    return f"The recipe {name} would fit."
        return "No other recipe would fit."

    def _heap_limit(self, working: int) -> int:
        """Return the heap size past which the next layer's activations could take the process over its limit."""
        room = self.limits[MemoryTier.ram] - self._mapped_bytes
        return self.baseline + room - working * 3 // 4 * (self._compute_tier == MemoryTier.ram)

    @property
    def _compute_tier(self) -> MemoryTier:
        return MemoryTier.device if MemoryTier.device in self.limits else MemoryTier.ram

    def _on_engine(
        self, model: PreTrainedModel, feeder: BatchFeeder, settings: EngineSize, load: Callable[[], None]
    ) -> Prepared:
        def run() -> tuple[float, int]:
            if not feeder.workload.sequences:
                return 0.0, 0
            load()
            limit = self._heap_limit(settings.working_bytes)
            for module in (
                layer for layers in model.modules() if isinstance(layers, torch.nn.ModuleList) for layer in layers
            ):
                module.register_forward_pre_hook(lambda *_: heap.trim(limit))
            options: dict[str, Any] = {
                "spill_dirs": self.spill_dirs,
                "calibration": self.calibration,
                # A job's full batches gain nothing from drafts, unless they save reads of a file.
                "draft": DEFAULT_DRAFT if self.recipe.draft_cache_tokens else None,
                **settings.options,
            }
            seal(model)
            with Engine(model, self.recipe, tokenizer=self.tokenizer, date=self.date, **options) as engine:
                began = time.perf_counter()
                _feed(engine, feeder, 2 * settings.max_running)
                return time.perf_counter() - began, 0

        return feeder, run, {"runner": "engine", "placement": settings.options}


def _feed(engine: Engine, feeder: BatchFeeder, most: int) -> None:
    """Run all requests with at most `most` submitted at a time, so that the queue never holds the whole job."""
    incoming, ended = feeder.sequences(engine.input_processor), threading.Event()
    live: list[Sequence] = []

    def check() -> None:
        if engine.loop.failure:
            raise Error(f"The engine has stopped with {type(engine.loop.failure).__name__}. Run the job again.")

    while True:
        ended.clear()
        live = [seq for seq in live if not seq.request.done]
        new = list(itertools.islice(incoming, most - len(live)))
        for sequence in new:
            sequence.request.on_end = ended.set
        check()
        engine.loop.submit(new, None, engine)
        feeder.settle(check)
        if not (live := live + new):
            return
        ended.wait(_PROGRESS_SECONDS)


def _described(placement: Placement) -> dict[str, Any]:
    def shares(counts: dict[MemoryTier, int]) -> dict[str, float]:
        return {str(tier): count / sum(counts.values()) for tier, count in counts.items()}

    return {
        "micro_batch_size": placement.rows,
        "micro_batches": sum(placement.cache.values()),
        "chunk_tokens": placement.tokens,
        **{name: shares(getattr(placement, name)) for name in ("weights", "cache", "activations")},
        "bytes": {str(tier): size for tier, size in placement.bytes.items()},
    }
