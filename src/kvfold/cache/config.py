"""Checks a recipe against a model, and makes the heads that it calls for."""

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from kvfold.cache.groups import LayerGrouping, check_suits
from kvfold.cache.ranges import Ranges
from kvfold.cache.stored_inputs import input_layouts
from kvfold.kernels.backend import AttentionBackend
from kvfold.kernels.choice import available_kernels, choose_kernel, kernel_for
from kvfold.kernels.offload.backend import OffloadBackend
from kvfold.kernels.offload.worker_pool import check_workers
from kvfold.kernels.reference import REFERENCE
from kvfold.methods.calibration.file import Calibrated, Calibration, calibration_for
from kvfold.methods.context import KVCacheGroup, ModelContext
from kvfold.methods.eviction.evictor import EvictingGroupCache
from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.recipe import Recipe
from kvfold.models.inputs import Projection
from kvfold.models.native.forward import install_native_forward
from kvfold.models.probe import ModelSpec, describe
from kvfold.models.rotary import Rotary
from kvfold.paging.coded import CodedGroupCache
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.index import PageIndex
from kvfold.paging.pool import Pool
from kvfold.paging.spill import Spiller
from kvfold.paging.spill_dirs import SpillDirs, checked_directories

Pools = dict[tuple[torch.device, bool], tuple[Pool, OffloadBackend]]
"""By device, and by whether the layers store their input."""


@dataclass(frozen=True)
class KVCacheConfig:
    """What a cache and all its forks have in common."""

    spec: ModelSpec
    recipe: Recipe
    kernels: dict[torch.device, AttentionBackend]
    rotaries: dict[int, Rotary]
    directories: list[Path]
    projections: dict[int, Projection]
    """For the layers that store their attention's input, and not keys and values."""
    grouping: LayerGrouping
    calibration: Calibration | None
    ranges: Ranges
    homes: Pools | None = None
    """Where all its contents keep their pages. Without it, each has a pool that only its forks share."""

    @classmethod
    def of(
        cls,
        model: torch.nn.Module,
        recipe: Recipe,
        spill_dirs: SpillDirs = None,
        calibration: Calibrated = None,
        spec: ModelSpec | None = None,
    ) -> Self:
        """A `spec` may put the cache on other devices than the model."""
        spec = spec or describe(model)
        kernels = {shape.device: choose_kernel(shape.device) for shape in spec.layers.values()}
        check_suits(recipe, spec)
        fitted, directories = (
            calibration_for(model, recipe, calibration),
            checked_directories(spill_dirs) if recipe.placement else [],
        )
        context = ModelContext(model, spec, recipe, fitted)
        if recipe.placement and recipe.placement.uses_workers:
            check_workers()
        projections = recipe.placement.input_projections(context) if recipe.placement else {}
        for projection in projections.values():
            projection.listen()
        grouping = LayerGrouping.of(context, set(projections))
        rotaries = recipe.scorer.find_rotaries(context) | grouping.stored_rotaries() if recipe.scorer else {}
        ranges = Ranges(model, spec, recipe, grouping)
        kv_config = cls(spec, recipe, kernels, rotaries, directories, projections, grouping, fitted, ranges)
        for group in grouping.groups:
            kv_config.kernel_of(group)  # so that a slow one is reported now
        if kv_config.native_kernel:
            install_native_forward(model, kv_config.native_kernel)
        return kv_config

    def kernel_of(self, group: KVCacheGroup) -> AttentionBackend:
        if group.layers[0] in self.projections:
            return REFERENCE
        is_sparse = any(binding.method.is_sparse for binding in group.bindings)
        return kernel_for(self.kernels[group.shape.device], group.layouts, self.recipe, is_sparse=is_sparse)

    @functools.cached_property
    def group_kernels(self) -> list[AttentionBackend]:
        return [self.kernel_of(group) for group in self.grouping.groups]

    @functools.cached_property
    def kernel_name(self) -> str:
        return "+".join(sorted({kernel.name for kernel in self.group_kernels}))

    @functools.cached_property
    def native_kernel(self) -> str | None:
        """The kernel for the native decoder, or None if the recipe or the dtype needs the model's own modules."""
        shapes = self.spec.layers.values()
        if self.recipe.overrides_modules or self.projections or any(shape.head.dtype != "float32" for shape in shapes):
            return None
        kernel, *others = self.kernels.values()
        return kernel.name if kernel.multiply and not others else None

    def is_for(self, first_attention: torch.nn.Module, layers: int) -> bool:
        """Whether it was made for the model that has this first attention module, and this many layers."""
        return first_attention is self.spec.first_attention() and layers == len(self.spec.layers)

    @functools.cached_property
    def calibration_digest(self) -> str:
        return self.calibration.digest(self.recipe) if self.calibration else ""

    @property
    def runs_apart(self) -> bool:
        """Whether several texts cannot lie side by side in one row of a pass."""
        return bool(self.spec.states or self.recipe.overrides_modules)

    @property
    def is_endless(self) -> bool:
        """Whether a text may be longer than the model's context."""
        return bool(self.recipe.scorer and self.recipe.scorer.shifts_positions)

    def make_heads(self, pool: Pool, offload_backend: OffloadBackend, group: KVCacheGroup, rows: int) -> GroupCache:
        recipe, shape, layers, projection = (
            self.recipe,
            group.shape,
            group.layers,
            self.projections.get(group.layers[0]),
        )
        if group.sides:
            assert isinstance(recipe.format, CodedFormat)
            route, ranking = self.grouping.layer_mappings[layers[0]], recipe.format.ranking(shape)
            attended = len(layers) * len(route.stored_with), route.shape.kv_heads
            return CodedGroupCache(
                pool, group.sides, sequences=rows, layers=len(layers), attended=attended, ranking=ranking
            )
        layouts = input_layouts(projection, group.layouts[0].body.kind) if projection else group.layouts
        made = (binding.method.make_group_cache(binding.state, pool, group, rows) for binding in group.bindings)
        if special := next(filter(None, made), None):
            heads = special
        elif recipe.scorer:
            kernel = self.kernel_of(group)
            heads = EvictingGroupCache(
                pool, recipe, shape, sequences=rows, model_layers=layers, backend=kernel, rotaries=self.rotaries
            )
        else:
            kv_heads = 1 if projection else shape.kv_heads
            heads = GroupCache(
                pool, layouts, sequences=rows, layers=len(layers), kv_heads=kv_heads, window=shape.window
            )
        heads.is_latent = shape.is_latent
        for binding in group.bindings:
            binding.method.equip(binding.state, heads, group)
        if recipe.placement:
            by_token = recipe.placement.fetches_tokens
            heads.spiller = Spiller(offload_backend, layouts, rows, len(layers) * heads.kv_heads, by_token=by_token)
        if rule := recipe.selection:
            selects = np.tile(np.repeat(np.array(layers) >= rule.dense_layers, shape.kv_heads), rows)
            heads.index = PageIndex(pool, rule, layouts, selects, query_heads=shape.kv_heads * shape.group)
        return heads

    def make_pools(self) -> Pools:
        kinds = {(shape.device, layer in self.projections) for layer, shape in self.spec.layers.items()}
        return {
            (device, inputs): (self._pool(device), self._offload_backend(device, for_inputs=inputs))
            for device, inputs in kinds
        }

    def _pool(self, device: torch.device) -> Pool:
        return Pool(device, self.kernels[device].write, self.kernels[device].write_plain)

    def _offload_backend(self, device: torch.device, *, for_inputs: bool) -> OffloadBackend:
        near = self.recipe.placement and self.recipe.placement.uses_workers and not for_inputs
        own = self.kernels[device].name
        on_cpu = own if own.startswith("cpu") else available_kernels(torch.device("cpu"))[0].name
        return OffloadBackend(self.directories, device, on_cpu if near else None)
