"""One KV cache's part of a forward pass, in four steps: begin, plan, attend and commit."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from kvfold.cache.draft_cache import DraftCache, draft_pages
from kvfold.cache.layer_io import NoGradient, check_shapes, from_cache_basis, to_cache_basis
from kvfold.cache.layer_tokens import LayerTokens, Observer, PendingTokens
from kvfold.cache.padding import PADDING
from kvfold.cache.paged_kv_cache import PagedKVCache
from kvfold.cache.range_check import RangeCheck
from kvfold.cache.stored_inputs import as_halves
from kvfold.kernels.backend import Attend, NativeAttend, Sparsity
from kvfold.models.forward_context import ModuleOverrides
from kvfold.models.hf_attention import AttentionCall, LayerGroup, Segment
from kvfold.models.module_overrides import spread
from kvfold.paging.budget import TokenBudget
from kvfold.paging.indexing import Indices, Mask, is_full, on_device
from kvfold.paging.metadata import Verification
from kvfold.utils.errors import InputError

# Up to either of these, storing all layers of a pass at once costs little memory and saves much time.
SHORT_PASS_TOKENS = 16
_SHORT_PASS_BYTES = 8 << 20
_MOST_FORKED_BYTES = 8 << 20  # of a cache that evicts
_NO_PEAKS = np.array([math.inf, 0], np.float32)


class ForwardBatch:
    """One cache's share of a forward pass. Construct it, `plan`, attend, and then `commit`.

    To attend, give `native_segment()` to the native decoder, or call `attend` for each layer.

    Attention only reads the cache, so a pass that fails before `commit` changes nothing. A short pass keeps the new
    keys and values of all layers until then. A long one would hold too much, so it stores each layer at once, in a fork
    of the cache. Only a large evicting cache on a CPU is changed in place, as a fork would double its peak.

    Args:
        kv_cache: The cache before the pass.
        valid: [rows, tokens], false for padding.
        budget: How many tokens each row may keep after the pass.
        token_ids: For `ModelRunner`, which feeds the model itself. They go row after row.
        prompt_lengths: In a prefill, each row's length at the end of its prompt.
        deferred: How many of the last tokens wait for `commit`. By default all of a short pass, and else none.
        drafts: How many of the last tokens may be taken back. Outside a prefill, that makes the pass a verification.
        draft_caches: For a verification to fill, one or None for each row.
        observer: Gets each layer's tokens, with their queries, in place of the cache. There is then nothing to commit.
    """

    def __init__(
        self,
        kv_cache: PagedKVCache,
        valid: Mask,
        budget: TokenBudget,
        *,
        token_ids: Sequence[int] = (),
        prompt_lengths: Indices | None = None,
        deferred: int | None = None,
        drafts: int = 0,
        draft_caches: Sequence[DraftCache | None] = (),
        observer: Observer | None = None,
    ) -> None:
        self.valid, self.budget, self.token_ids, self.prompt_lengths = valid, budget, token_ids, prompt_lengths
        self.rows, self.count = valid.shape
        if deferred is None:
            is_short = self.count <= SHORT_PASS_TOKENS or kv_cache.unpacked_bytes(self.count) <= _SHORT_PASS_BYTES
            deferred = self.count if is_short or observer else 0
        self._early_token_count = self.count - deferred
        self.kv_cache = kv_cache.fork() if self._early_token_count and not _works_in_place(kv_cache) else kv_cache
        self.recurrent = kv_cache.recurrent_pass(self.count, drafts)
        self.on_layer_stored: Callable[[PagedKVCache, int], None] | None = None
        """Called with the cache and the layer, after a long pass has stored that layer."""
        self._kv_config, self._observer = kv_cache.kv_config, observer
        self._verifies = bool(drafts) and not budget.is_prefill and not self._kv_config.recipe.attention_methods
        self._draft_caches = draft_caches
        self._past_lengths = kv_cache.padding_mask.live_counts
        self._keeps_queries = bool(observer) or self._kv_config.recipe.needs_queries
        self._range_check = RangeCheck(self._kv_config.range_limits)
        self._calls_left = dict(self._kv_config.spec.readers)
        self._attends: list[Attend] = []
        self._shared: dict[int, LayerTokens] = {}  # of layers whose keys and values later layers have yet to read
        self._unpaired: dict[int, LayerTokens] = {}  # of layers that are stored together with a later one
        self._deferred: dict[int, LayerTokens] = {}
        self._native_groups: list[LayerGroup] = []
        self._selected_heads: dict[int, Mask] = {}
        self._selected_tokens: dict[int, tuple[Mask, Tensor | None]] = {}
        self._position_offsets: list[Tensor | None] = []

    @functools.cached_property
    def positions(self) -> Tensor:
        """[rows, 1, tokens]: each new token's position, which is the number of tokens before it in its row."""
        return torch.from_numpy(self._past_lengths[:, None] + self.valid.cumsum(1) - 1).unsqueeze(1)

    @property
    def flat_positions(self) -> Indices:
        """[rows * tokens]: the `positions` of a batch without padding, row after row."""
        return self._past_lengths if self.count == 1 else (self._past_lengths[:, None] + np.arange(self.count)).ravel()

    @property
    def has_attended(self) -> bool:
        return self._calls_left != self._kv_config.spec.readers

    @property
    def is_complete(self) -> bool:
        """Whether every layer has attended."""
        return not self._calls_left

    def plan(self) -> None:
        """Prepare each group's attention. The page tables are read and checked here, once for all layers."""
        kv_cache, recipe, prompt_lengths = self.kv_cache, self._kv_config.recipe, self.prompt_lengths
        if recipe.attention_methods and not self._observer:
            if recipe.splits_prompts:
                kv_cache.provenance = kv_cache.provenance.up_to_context(
                    recipe, self._past_lengths, self.valid, prompt_lengths
                )
            if recipe.looks_ahead and prompt_lengths is not None and self.recurrent.drafts:
                kv_cache.provenance = kv_cache.provenance.cacheable_up_to(
                    0
                )  # its pages would show drafts that are dropped
        self._attends = [self._plan(group) for group in range(len(kv_cache.groups))]

    def _plan(self, group: int) -> Attend:
        if self._verifies and is_full(self.valid):
            return self._plan_verification(group, _whole_rows(self.rows, self.count))
        return _plan_group(self.kv_cache, group, self.valid, self.prompt_lengths)

    def _plan_verification(self, group: int, sequences: Indices) -> Attend:
        group_cache = self.kv_cache.groups[group]
        layout, pages = (
            group_cache.keys.layout,
            draft_pages(self._draft_caches, group_cache, group, sequences[:, 2].tolist()),
        )
        stored_as = layout.exact_dtype if layout.residual else layout.body.kind
        return self.kv_cache.plan_group(group, sequences, None, Verification(stored_as == "float16", pages))

    def native_segment(self, positions: Tensor | None = None) -> Segment:
        """Return what the native decoder needs to do the `attend` step. `positions` are the model's position ids.

        The decoder calls the kernel directly if no transform or method comes between, and otherwise calls `attend`.
        """
        kv_cache, attends = self.kv_cache, [attend for attend in self._attends if isinstance(attend, NativeAttend)]
        is_direct = len(attends) == len(self._attends) and self._kv_config.grouping.is_direct
        if not is_direct or self._early_token_count or self._observer or kv_cache.is_loading():
            return Segment(self.rows, self.count, attend=self.attend, positions=positions)
        kv_cache.wait_for(None)  # which raises if the load has failed
        for attend, layers, shape in zip(attends, kv_cache.group_layers, kv_cache.shapes, strict=True):
            size = self.rows, len(layers), shape.kv_heads, self.count, shape.head.key_width
            group = LayerGroup(attend, layers, np.empty(size, np.float32), np.empty(size, np.float32), _NO_PEAKS.copy())
            if self._keeps_queries:
                size = self.rows, len(layers), shape.kv_heads * shape.group, self.count, shape.head.key_width
                group.queries, group.log_sum_exp = np.empty(size, np.float32), np.empty(size[:-1], np.float32)
            self._native_groups.append(group)
        return Segment(self.rows, self.count, self._native_groups)

    def attend(self, call: AttentionCall) -> Tensor:
        """Attend over the cached tokens and the new ones. Return [rows, tokens, query heads, value head_dim]."""
        layer = call.layer
        if layer not in self._calls_left:
            raise InputError(f"The model has changed, and now has a layer {layer}. Build a new cache for it.")
        mapping = self._kv_config.grouping.layer_mappings[layer]
        check_shapes(call, self._kv_config.spec.layers[layer])
        self.kv_cache.wait_for(mapping.stored_with[0])
        tensors = [call.queries, call.keys, call.values]
        if needs_gradient := any(tensor.requires_grad for tensor in tensors):
            tensors = [tensor.detach() for tensor in tensors]
        attend, (selected, columns) = self._attends[mapping.group], self._selected_tokens.get(layer, (None, None))
        if columns is not None and selected is not None:
            tensors = [spread(tensor, columns, self.count, 2) for tensor in tensors]
            attend = _plan_group(self.kv_cache, mapping.group, selected, None)
        offsets = self._offsets(call) if mapping.rotary else None
        queries, keys, values = to_cache_basis(mapping, tensors, offsets, lambda: self.positions)

        options: dict[str, Any] = {"scale": call.scale, "softcap": call.softcap, "sink_logits": call.sink_logits}
        if (heads := self._selected_heads.get(layer)) is not None:
            band_starts = np.zeros((len(heads), mapping.shape.kv_heads, 1), np.int32)
            options["sparsity"] = Sparsity(band_starts, band_starts[..., 0], asking=heads)
        output, log_sum_exp = attend(mapping.place, queries, keys, values, **options)

        if layer not in self._shared:
            self._shared[layer] = self._layer_tokens(call, queries, keys, values, log_sum_exp)
        self._calls_left[layer] -= 1
        if not self._calls_left[layer]:
            self.add_layer(layer, self._shared.pop(layer))
        if columns is not None:
            output = output.take_along_dim(columns.clamp(max=output.shape[1] - 1)[..., None, None], 1)
        output = from_cache_basis(mapping, output, queries.dtype)
        return NoGradient.apply(output, call.queries, call.keys, call.values) if needs_gradient else output

    def _layer_tokens(
        self, call: AttentionCall, queries: Tensor, keys: Tensor, values: Tensor, log_sum_exp: Tensor
    ) -> LayerTokens:
        """Return what the cache stores of one layer's attention call."""
        if projection := self._kv_config.projections.get(call.layer):
            keys, values = as_halves(projection.record(call))
        if (heads := self._selected_heads.get(call.layer)) is not None:  # a skipped head gives no key any weight
            log_sum_exp = log_sum_exp.masked_fill(on_device(~heads[:, None], log_sum_exp.device), math.inf)
        scored = (queries.float() * call.scale, log_sum_exp.transpose(1, 2)) if self._keeps_queries else ()
        tokens = LayerTokens(*[tensor.unsqueeze(1) for tensor in (keys, values, *scored)])
        if call.layer not in self._selected_tokens:
            return tokens
        return replace(tokens, routed=torch.from_numpy(self._selected_tokens[call.layer][0][:, None, None]))

    def _offsets(self, call: AttentionCall) -> Tensor | None:
        """Return [rows, 1, 1]: how far the model's position ids lie past `positions`, or None if they are equal.

        By default the model's ids count a row's padding too. Moving all of a row's queries and keys changes no score.
        """
        if not self._position_offsets and call.positions is not None:
            gaps = np.where(self.valid, call.positions.cpu().numpy() - self.positions[:, 0].numpy(), 0)
            offsets = None
            if gaps.any():
                leading = np.hstack([self.kv_cache.padding_mask.all_marks() != PADDING, self.valid]).argmax(1)[:, None]
                if (gaps != leading * self.valid).any():
                    raise InputError(
                        f"{self._kv_config.recipe} undoes the rotary embedding, and needs position_ids that count "
                        "each row's tokens from 0, as generate() makes them."
                    )
                offsets = torch.from_numpy(leading[:, None])
            self._position_offsets.append(offsets)
        return next(iter(self._position_offsets), None)

    def module_overrides(self) -> ModuleOverrides:
        """Return what the recipe's attention methods run in place of some of the model's modules, in this pass."""
        is_decoding = self.count == 1 and bool(self._past_lengths.all())
        bindings = self._kv_config.grouping.bindings
        tables = (binding.method.overrides(binding.state, self, is_decoding=is_decoding) for binding in bindings)
        return {module: override for table in tables for module, override in table.items()}

    def select_heads(self, layer: int, heads: Mask) -> None:
        """Let only the query heads in the mask `heads` [rows, heads] attend in this layer."""
        self._selected_heads[layer] = heads

    def select_tokens(self, layer: int, wanted: Mask) -> Tensor | None:
        """Let only these tokens reach the layer's attention. Return their columns, as `on_some_tokens` takes them."""
        selected, shape = wanted & self.valid, self._kv_config.grouping.layer_mappings[layer].shape
        order = np.sort(np.where(selected, np.arange(self.count), self.count))[:, : selected.sum(1).max()]
        columns = None if selected.all() else on_device(np.ascontiguousarray(order), shape.device)
        self._selected_tokens[layer] = selected, columns
        if not selected.any():  # then the layer does not attend
            size, dtype = (self.rows, 1, shape.kv_heads, self.count), getattr(torch, shape.head.dtype)
            keys, values = (
                torch.zeros(*size, head_dim, dtype=dtype, device=shape.device) for head_dim in shape.head.padded_widths
            )
            self.add_layer(layer, LayerTokens(keys, values, routed=torch.from_numpy(selected[:, None, None])))
        return columns

    def add_layer(self, layer: int, tokens: LayerTokens) -> None:
        """Store or defer a layer's new tokens. Call it once no layer will attend to them again."""
        self._calls_left.pop(layer, None)
        if self._observer:
            self._observer(layer, tokens)
            return
        kv_cache, early, mapping = (
            self.kv_cache,
            self._early_token_count,
            self._kv_config.grouping.layer_mappings[layer],
        )
        if mapping.spans_heads or len(mapping.stored_with) > 1:
            self._unpaired[layer] = tokens
            if layer != mapping.stored_with[-1]:
                return
            layer, tokens = mapping.stored_with[0], mapping.as_stored([*map(self._unpaired.pop, mapping.stored_with)])
        if early:
            (group, layer_in_group), stored, valid = (
                kv_cache.places[layer],
                tokens.part(slice(early)),
                self.valid[:, :early],
            )
            self._range_check.add(group, [layer], stored, valid)
            if not self._kv_config.spec.is_on_gpu:
                self._range_check.verify()
            kv_cache.is_intact = False
            kv_cache.store(group, layer_in_group, stored, valid, self.budget)
            if self.on_layer_stored:
                self.on_layer_stored(kv_cache, layer)
            # Copies, as a view would keep the whole prompt's tensor alive.
            tokens = tokens.part(slice(early, None)).map(Tensor.clone)
        self._deferred[layer] = tokens

    def commit(self, after_layer: Callable[[], None] | None = None) -> PagedKVCache:
        """Store the new tokens, and return the cache. After a failure, `kv_cache.is_intact` says whether it is usable.

        With `after_layer`, layers are stored one at a time, which is slower and makes smaller temporary copies.
        """
        kv_cache, pending = self.finish_pass()
        if pending:
            kv_cache.store_pending(pending, self.budget, after_layer)
        return kv_cache

    def finish_pass(self) -> tuple[PagedKVCache, PendingTokens | None]:
        """Return the cache without the deferred tokens, and those tokens. Raise RecipeError if any is out of range."""
        kv_cache, early = self.kv_cache, self._early_token_count
        groups, valid = [], self.valid[:, early:] if early else self.valid
        for group, layers in enumerate(kv_cache.group_layers if valid.size else ()):
            groups.append(self._deferred_tokens(group, layers))
            peak_range = self._native_groups[group].peak_range.tolist() if self._native_groups else None
            self._range_check.add(group, layers, groups[-1], valid, peak_range)
        self._range_check.verify()
        if early:
            kv_cache.advance(self.valid[:, :early], self.budget)
        if not valid.size:
            kv_cache.states = self.recurrent.without(0)
            return kv_cache, None
        return kv_cache, PendingTokens(valid, groups, self.budget.is_prefill, self.recurrent)

    def _deferred_tokens(self, group: int, layers: list[int]) -> LayerTokens:
        if not self._native_groups:
            return LayerTokens.join([self._deferred[layer] for layer in layers if layer in self._deferred], axis=1)
        native_group = self._native_groups[group]
        arrays = native_group.keys, native_group.values, native_group.queries, native_group.log_sum_exp
        return LayerTokens(*[torch.from_numpy(array) for array in arrays if array is not None])


def _works_in_place(kv_cache: PagedKVCache) -> bool:
    """Return whether a long pass changes the cache itself, because a fork would double its peak memory."""
    kv_config = kv_cache.kv_config
    return bool(kv_config.recipe.scorer) and not kv_config.spec.is_on_gpu and kv_cache.nbytes > _MOST_FORKED_BYTES


@functools.lru_cache(maxsize=256)
def _whole_rows(rows: int, count: int) -> Indices:
    return np.array([(row, 0, count) for row in range(rows)])


def _plan_group(kv_cache: PagedKVCache, group: int, valid: Mask, prompt_lengths: Indices | None) -> Attend:
    """Plan one group's attention. Kernels need contiguous tokens, so padding within a row is moved to its end."""
    if is_full(valid):
        return kv_cache.plan_group(group, _whole_rows(*valid.shape), prompt_lengths)
    counts, starts = valid.sum(1), valid.argmax(1)
    has_gaps = (valid.shape[1] - valid[:, ::-1].argmax(1) - starts != counts)[counts > 0].any()
    sequences = np.stack([np.arange(len(valid)), np.zeros_like(starts) if has_gaps else starts, counts], axis=1)
    attend = kv_cache.plan_group(group, sequences, prompt_lengths)
    if not has_gaps:
        return attend
    columns = np.argsort(~valid, axis=1, kind="stable")

    def attend_packed(
        layer: int, queries: Tensor, keys: Tensor, values: Tensor, **options: Any
    ) -> tuple[Tensor, Tensor]:
        without_query, order = keys.shape[2] - queries.shape[2], on_device(columns, keys.device)
        inputs = functional.pad(queries, (0, 0, without_query, 0)), keys, values
        packed = (tensor.take_along_dim(order[:, None, :, None], 2) for tensor in inputs)
        output, log_sum_exp = attend(layer, *packed, **options)
        inverse_order = order.argsort(1)[:, without_query:, None]
        return output.take_along_dim(inverse_order[..., None], 1), log_sum_exp.take_along_dim(inverse_order, 1)

    return attend_packed
