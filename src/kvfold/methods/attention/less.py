"""LESS: what the scorer evicts is added to a small linear state, which attention reads too."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from kvfold.methods.attention.base import AttentionMethod, AttentionStep, blend
from kvfold.methods.base import Method, Paper
from kvfold.methods.calibration.fitting import descend, spread_of
from kvfold.methods.head_state import HeadState
from kvfold.methods.lazy import functional, indexing, np, torch
from kvfold.utils.errors import InputError, RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.kernels.backend import SparseAttend
    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.calibration.examples import Example, OutputError
    from kvfold.methods.context import KVCacheGroup, ModelContext
    from kvfold.methods.eviction.view import Candidates
    from kvfold.methods.recipe import Recipe
    from kvfold.models.probe import LayerShape
    from kvfold.paging.group_cache import GroupCache
    from kvfold.paging.indexing import Indices

_STATE_NAME = "residue"  # in saved files too
_STEPS, _RATE = 160, 0.1
_PASSAGES = 12
_EVICTION_CHUNKS = 12


@dataclass(frozen=True)
class Kernels:
    """One layer's feature maps. The first axis is the KV head, and the fields' names are in calibration files."""

    query_inner: Tensor
    query_outer: Tensor
    key_inner: Tensor
    key_outer: Tensor
    key_mixing: Tensor
    log_scale: Tensor
    """Of the state's weight, for each query head. Scores are not shifted, so it may lie far from 0."""

    def of_queries(self, queries: Tensor) -> Tensor:
        """Return the features of [..., KV heads, query heads of each, tokens, head_dim]."""
        return functional.gelu(functional.gelu(queries @ self.query_inner) @ self.query_outer).abs()

    def of_keys(self, keys: Tensor, kv_head: int | slice = slice(None)) -> Tensor:
        inner = functional.gelu(functional.gelu(keys @ self.key_inner[kv_head]) @ self.key_outer[kv_head])
        return (inner + inner @ self.key_mixing[kv_head]).abs()


class Residue(HeadState):
    """Over a head's evicted tokens, the sum of each key's features times its value and a 1."""

    def __init__(self, sums: Tensor, features: Callable[[int, Tensor], Tensor]) -> None:
        self.sums, self._features = sums, features

    def before_cut(self, candidates: Candidates, kept: list[Indices]) -> None:
        heads = zip(candidates.heads.tolist(), kept, candidates.keys, candidates.values, strict=True)
        for head, entries, keys, values in heads:
            evicted = indexing.on_device(np.delete(np.arange(len(keys)), entries), keys.device)
            features = self._features(head, keys[evicted])
            self.sums[head, :, : values.shape[1]] += features.T @ values[evicted]
            self.sums[head, :, -1] += features.sum(0)


@dataclass(frozen=True, kw_only=True)
class Less(AttentionMethod[dict[int, Kernels]]):
    name = "less"
    slot = "residue"
    papers = (
        Paper(
            "LESS",
            "2402.09398",
            "Dong et al.",
            "Get More with LESS: Synthesizing Recurrence with KV Cache Compression for Efficient LLM Inference",
            recipe="less+h2o(budget=256)",
        ),
    )
    is_experimental = True
    calibration_cost = 300
    changes_prefill = False
    is_sparse = False
    looks_ahead = False
    supports_selection = True

    rank: int = 8
    hidden: int = 32
    """The size of the feature maps' inner layer."""

    def check(self) -> None:
        self.require("rank", 1 <= self.rank <= 256, "from 1 to 256")
        self.require("hidden", 1 <= self.hidden <= 1024, "from 1 to 1024")

    def conflict(self, other: Method) -> str | None:
        return "its maps are fitted to the model's own keys" if other.changes_basis else super().conflict(other)

    def check_recipe(self, recipe: Recipe) -> None:
        if not recipe.scorer:
            raise RecipeError("less keeps a trace of what a scorer evicts. Add one, such as h2o(budget=256).")

    def check_sizable(self) -> None:
        raise RecipeError("plan does not size less. Measure it with kvfold eval.")

    def _kernel_shapes(self, shape: LayerShape) -> dict[str, tuple[int, ...]]:
        inner, outer = (shape.query_head_dim, self.hidden), (self.hidden, self.rank)
        return {
            "query_inner": (shape.kv_heads, shape.group, *inner),
            "query_outer": (shape.kv_heads, shape.group, *outer),
            "key_inner": (shape.kv_heads, *inner),
            "key_outer": (shape.kv_heads, *outer),
            "key_mixing": (shape.kv_heads, self.rank, self.rank),
            "log_scale": (shape.kv_heads, shape.group, 1),
        }

    def bind(self, model: ModelContext) -> tuple[list[int], dict[int, Kernels]]:
        model.check_fixed_rotary(self)
        return model.full_layers, {
            layer: Kernels(**model.fitted_tensors(self, layer, self._kernel_shapes(model.spec.layers[layer])))
            for layer in model.full_layers
        }

    def equip(self, state: dict[int, Kernels], group_cache: GroupCache, group: KVCacheGroup) -> None:
        shape = group.shape

        def features(head: int, keys: Tensor) -> Tensor:
            place, kv_head = divmod(head % (len(group.layers) * shape.kv_heads), shape.kv_heads)
            padded = functional.pad(keys, (0, shape.query_head_dim - keys.shape[1]))
            return state[group.layers[place]].of_keys(padded, kv_head)

        size = len(group_cache.evicted), self.rank, group_cache.values.layout.body.width + 1
        with torch.inference_mode(False):
            sums = torch.zeros(size, dtype=torch.float32, device=shape.device)
        setattr(group_cache, _STATE_NAME, Residue(sums, features))

    def wrap(self, attend: SparseAttend, step: AttentionStep[dict[int, Kernels]]) -> SparseAttend:
        group_cache = step.group_cache
        if not group_cache.evicted.any():
            return attend
        residue, by_kv_head = cast(Residue, getattr(group_cache, _STATE_NAME)), (group_cache.kv_heads, -1)

        def attend_with_state(
            layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
        ) -> tuple[Tensor, Tensor]:
            # The scorer gets the log-sum-exp of the tokens that it has, as it does without a state.
            output, log_sum_exp = attend(layer, queries, keys, values, **options)
            kernels = step.state[step.layers[layer]]
            state = residue.sums.unflatten(0, (-1, group_cache.layers, group_cache.kv_heads))[:, layer].unsqueeze(2)
            kept, kept_weight = (tensor.transpose(1, 2).unflatten(1, by_kv_head) for tensor in (output, log_sum_exp))
            with torch.autocast(queries.device.type, enabled=False):
                sums = kernels.of_queries(queries.float().unflatten(1, by_kv_head)) @ state
                kept.copy_(blend(kept, sums, kernels.log_scale - kept_weight))
            return output, log_sum_exp

        return attend_with_state

    @property
    def calibrated_as(self) -> str:
        return f"less(rank={self.rank}, hidden={self.hidden})"

    def calibration_key(self, recipe: Recipe) -> str:
        """It is fitted to what its scorer evicts, so its key begins with the scorer and the allocators."""
        return "+".join([*map(str, recipe.eviction_methods), self.calibrated_as])

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Fit each layer's kernels to the attention that the evicted tokens would have had."""
        scorer, passages = context.recipe.scorer, context.some_passages(_PASSAGES)
        assert scorer is not None
        if not (scorer.budget or scorer.keep):
            raise RecipeError(f"less is fitted to what its scorer evicts, so give {scorer.name} a budget or keep.")
        evictions = [_eviction_times(context, passage) for passage in context.counted(passages, end=0.35)]
        length = passages.shape[1]
        if all((evictions[0][layer] >= length).all() for layer in context.full_layers):
            raise InputError(f"{scorer} evicts nothing from {length:,} tokens. Give a longer context and text.")

        def is_dropped(layer: int, passage: int, positions: Tensor) -> Tensor:
            return evictions[passage][layer].to(positions.device)[:, None, None] <= positions[:, None]

        fit, recordings = {}, context.record(passages, begin=0.35, end=0.5)
        for layer in context.counted(recordings, begin=0.5):
            shape, recording = context.spec.layers[layer], recordings.pop(layer)
            examples = recording.examples(functools.partial(is_dropped, layer))
            fit[layer] = vars(self._train(context, shape, examples, recording.error(shape)))
        return fit

    def _train(
        self, context: CalibrationContext, shape: LayerShape, examples: list[Example], error: OutputError
    ) -> Kernels:
        shapes = self._kernel_shapes(shape)
        learnt = {name: context.normal(*size, device=shape.device) for name, size in shapes.items()}
        if not examples:  # an allocator gave this layer a budget that it never reached
            return Kernels(**{name: 0 * tensor for name, tensor in learnt.items()})
        scales = {name: 1 / math.sqrt(size[-2]) * torch.ones((), device=shape.device) for name, size in shapes.items()}
        queries = torch.cat([example.queries for example in examples], dim=2)
        scales["query_inner"] = scales["query_inner"] / spread_of(queries).mT
        scales["key_inner"] = scales["key_inner"] / spread_of(examples[0].keys).mT
        scales["log_scale"].fill_(1)
        learnt["key_mixing"].zero_()

        def current() -> Kernels:
            return Kernels(**{name: tensor * scales[name] for name, tensor in learnt.items()})

        def sums_of(kernels: Kernels, example: Example) -> Tensor:
            weights = kernels.of_queries(example.queries) @ kernels.of_keys(example.keys).unsqueeze(1).mT
            return weights * example.is_dropped @ functional.pad(example.values, (0, 1), value=1.0).unsqueeze(1)

        gaps = [
            example.dropped_weight - sums_of(current(), example)[..., -1].clamp(min=1e-30).log() for example in examples
        ]
        learnt["log_scale"] = torch.cat(gaps, dim=2).quantile(0.3, dim=2, keepdim=True)

        def loss_at(step: int) -> Tensor:
            kernels, example = current(), examples[step % len(examples)]
            bias = kernels.log_scale - example.kept_weight
            return error(blend(example.kept_output, sums_of(kernels, example), bias), example)

        descend(learnt.values(), loss_at, _STEPS, _RATE)
        return current()


def _eviction_times(context: CalibrationContext, passage: Tensor) -> dict[int, Tensor]:
    """Return, by layer, [KV heads, tokens]: the first query that does not see each token, in a chunked prefill."""
    cache, chunks = context.cache(*context.recipe.eviction_methods), passage.tensor_split(_EVICTION_CHUNKS)
    times = {
        layer: torch.zeros(shape.kv_heads, len(passage), dtype=torch.int32)
        for layer, shape in context.spec.layers.items()
    }
    for layer_times in times.values():
        layer_times[:, : len(chunks[0])] = len(chunks[0])
    seen = 0
    for chunk, following in itertools.pairwise(chunks):
        cache.prefill(chunk)
        seen += len(chunk)
        end = seen + len(following)
        for layer, by_head in cache.kept_positions().items():
            for head_times, positions in zip(times[layer], by_head, strict=True):
                head_times[positions] = head_times[seen:end] = end
    return times
