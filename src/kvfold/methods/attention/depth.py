"""Mixture-of-Depths, for the attention of a frozen model as in Router-Tuning."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvfold.methods.attention.base import AttentionMethod, RoutableBatch
from kvfold.methods.base import Method, Paper
from kvfold.methods.calibration.fitting import SINK_TOKENS, hooked, ridge
from kvfold.methods.eviction.base import Scorer
from kvfold.methods.lazy import codec, module_overrides, torch
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import KVCacheGroup, ModelContext
    from kvfold.models.forward_context import ModuleOverrides
    from kvfold.models.module_overrides import DecoderLayer
    from kvfold.paging.group_cache import GroupCache
    from kvfold.paging.pool import Pool

Routers = dict[int, tuple["torch.nn.Module", "Tensor"]]
"""By layer: its attention module, and its router."""

_PASSAGES_FOR_THRESHOLD = 4


@dataclass(frozen=True, kw_only=True)
class Depth(AttentionMethod[Routers]):
    """In the deeper layers, a router lets some tokens skip attention. They leave no keys or values there."""

    name = "depth"
    slot = "routing"
    papers = (
        Paper(
            "Mixture-of-Depths",
            "2404.02258",
            "Raposo et al.",
            "Mixture-of-Depths: Dynamically allocating compute in transformer-based language models",
            aliases=("MoD",),
        ),
        Paper(
            "Router-Tuning",
            "2410.13184",
            "He et al.",
            "Router-Tuning: A Simple and Effective Approach for Enabling Dynamic-Depth in Transformers",
        ),
    )
    is_experimental = True
    calibration_cost = 80
    is_sparse = False
    looks_ahead = False
    supports_selection = True

    skip: float = 0.25
    """The share of tokens, over all routed layers, on text like that of the calibration."""

    def check(self) -> None:
        self.require("skip", 0 <= self.skip < 1, "from 0 to below 1")

    def conflict(self, other: Method) -> str | None:
        if isinstance(other, Scorer):
            return "a budget would count tokens that were never stored"
        return super().conflict(other)

    def check_sizable(self) -> None:
        raise RecipeError("plan does not size depth. Measure it with kvfold eval.")

    def _routed_layers(self, model: ModelContext) -> dict[int, DecoderLayer]:
        """Return the layers with full attention in the model's deeper half, without the last."""
        shapes = model.spec.layers
        deeper = [layer for layer in list(shapes)[max(len(shapes) // 2, 1) : -1] if not shapes[layer].window]
        return module_overrides.find_layers(model.module, self.name, deeper)

    def bind(self, model: ModelContext) -> tuple[list[int], Routers]:
        routers = {
            layer: (decoder_layer.attention, model.fitted(self, layer, "router", decoder_layer.width + 1))
            for layer, decoder_layer in self._routed_layers(model).items()
        }
        module_overrides.attach([attention for attention, _ in routers.values()])
        return (list(routers), routers) if self.skip else ([], {})

    def make_group_cache(self, state: Routers, pool: Pool, group: KVCacheGroup, rows: int) -> GroupCache:
        from kvfold.methods.group_caches import RoutedGroupCache

        return RoutedGroupCache(
            pool, group.layouts, sequences=rows, layers=len(group.layers), kv_heads=group.shape.kv_heads
        )

    def overrides(self, state: Routers, batch: RoutableBatch, *, is_decoding: bool) -> ModuleOverrides:
        def route(layer: int, router: Tensor, forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
            hidden = module_overrides.hidden_states(arguments, options).detach()
            wanted = (margins(router, hidden) >= 0).cpu().numpy() | (batch.positions[:, 0].numpy() < SINK_TOKENS)
            return module_overrides.on_some_tokens(forward, arguments, options, batch.select_tokens(layer, wanted))

        return {attention: functools.partial(route, layer, router) for layer, (attention, router) in state.items()}

    @property
    def calibrated_as(self) -> str:
        return f"depth(skip={self.skip})"

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Regress how much each layer's attention adds to a token, and set one threshold for all layers."""
        layers = self._routed_layers(context)
        updates = _Updates(context, layers)
        with hooked(updates.hooks()):
            for passage in context.counted(context.passages, end=0.8):
                context.run(passage)
        routers = {layer: ridge(updates.inputs(layer), updates.log_shares(layer)) for layer in layers}
        fit = self._with_threshold(routers, updates)
        # Tokens that skip a layer change what the later ones get, so the threshold is set again with routing on.
        updates = _Updates(context, layers)
        for passage in context.counted(context.some_passages(_PASSAGES_FOR_THRESHOLD), begin=0.8):
            cache = context.cache(self, fit=fit)
            with hooked(updates.hooks()):
                cache.prefill(passage)
        return self._with_threshold(routers, updates)

    def _with_threshold(self, routers: dict[int, Tensor], updates: _Updates) -> Fit:
        """Move all biases by one threshold, so that the layers whose attention adds least are skipped most."""
        all_margins = torch.cat([margins(router, updates.inputs(layer)).cpu() for layer, router in routers.items()])
        threshold = all_margins.kthvalue(int(self.skip * len(all_margins)) + 1).values.item()
        return {
            layer: {"router": torch.cat([router[:-1], router[-1:] - threshold])} for layer, router in routers.items()
        }


def margins(router: Tensor, hidden: Tensor) -> Tensor:
    """Return a number for each token, which is negative if it skips attention. The router's last number is its bias."""
    return hidden.float() @ router[:-1] + router[-1]


class _Updates:
    """Records the input of each layer's attention, and the lengths of its output and of the residual stream."""

    def __init__(self, context: CalibrationContext, layers: dict[int, DecoderLayer]) -> None:
        self._context, self._layers = context, layers
        self._recorded: dict[tuple[int, str], list[Tensor]] = defaultdict(list)

    def hooks(self) -> Iterator[Any]:
        for layer, modules in self._layers.items():
            yield modules.whole.register_forward_pre_hook(functools.partial(self._before, layer), with_kwargs=True)
            yield modules.attention.register_forward_hook(functools.partial(self._after, layer), with_kwargs=True)

    def _before(self, layer: int, _: object, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        residual = self._context.some_tokens(module_overrides.hidden_states(arguments, options))
        self._recorded[layer, "residual"].append(residual.norm(dim=1))

    def _after(self, layer: int, _: object, arguments: tuple[Any, ...], options: dict[str, Any], output: Any) -> None:
        hidden = self._context.some_tokens(module_overrides.hidden_states(arguments, options))
        self._recorded[layer, "input"].append(codec.saturate(hidden, torch.float16))
        self._recorded[layer, "update"].append(self._context.some_tokens(output[0]).norm(dim=1))

    def inputs(self, layer: int) -> Tensor:
        return torch.cat(self._recorded[layer, "input"]).float()

    def log_shares(self, layer: int) -> Tensor:
        update, residual = (torch.cat(self._recorded[layer, name]).clamp(min=1e-12) for name in ("update", "residual"))
        return (update / residual).log()
