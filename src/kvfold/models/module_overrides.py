"""Lets a cache take over some of a model's modules for its own passes. For any other pass they are as they were."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from kvfold.models.forward_context import forward_context
from kvfold.models.inputs import listening
from kvfold.models.probe import LayerShape, describe, find_models, watch
from kvfold.models.weights.narrow import W16A32Linear
from kvfold.models.weights.quantized import is_quantized
from kvfold.utils.errors import RecipeError

_HEADS = (("q_proj", "o_proj"), ("q_proj", "out_proj"), ("q_proj", "dense"))
_NEURONS = (("gate_proj", "up_proj", "down_proj"), ("up_proj", "down_proj"), ("fc1", "fc2"))
_TRIAL_TOKENS = 5


@dataclass(frozen=True)
class Units:
    """Heads or neurons. Each is some rows of the `makers`' weights, and some columns of the `taker`'s."""

    makers: list[torch.nn.Linear]
    taker: torch.nn.Linear
    count: int


@dataclass(frozen=True)
class DecoderLayer:
    whole: torch.nn.Module
    attention: torch.nn.Module
    width: int
    """The hidden size."""

    def units(self, shape: LayerShape) -> dict[str, Units]:
        heads, holder = shape.kv_heads * shape.group, getattr(self.whole, "mlp", self.whole)
        queries, neurons = _linear_layers(self.attention, _HEADS), _linear_layers(holder, _NEURONS)
        norm = getattr(getattr(self.attention, "q_norm", None), "weight", None)
        spans_heads = norm is not None and len(norm) > shape.head.key_width
        if (
            not queries
            or not neurons
            or spans_heads
            or is_quantized(self.whole)
            or any("sub_norm" in name for name, _ in self.whole.named_modules())
        ):
            raise RecipeError(
                f"dejavu needs heads and neurons that are rows of unquantised matrices of their own, and a "
                f"{type(self.whole).__name__}'s are not."
            )
        return {
            "heads": Units(queries[:-1], queries[-1], heads),
            "neurons": Units(neurons[:-1], neurons[-1], neurons[-1].in_features),
        }


def _linear_layers(holder: torch.nn.Module, choices: Iterable[tuple[str, ...]]) -> list[Any]:
    candidates = ([getattr(holder, name, None) for name in names] for names in choices)
    return next(
        (layers for layers in candidates if all(type(layer) in (torch.nn.Linear, W16A32Linear) for layer in layers)), []
    )


def find_layers(model: torch.nn.Module, method: str, wanted: list[int]) -> dict[int, DecoderLayer]:
    spec, whole = describe(model), find_models(model)[0]
    if not wanted:
        raise RecipeError(f"{method} leaves a model's first and last layers alone, and this one has no others for it.")
    ids = torch.arange(2, 2 + _TRIAL_TOKENS, device=whole.device).unsqueeze(0)
    with listening({call.module for call in watch(whole, len(spec.windows), input_ids=ids)}):
        calls = [call for call in watch(whole, len(spec.windows), input_ids=ids) if call.layer in wanted]
    parents = {child: parent for parent in whole.modules() for child in parent.children()}
    if not all(call.inputs and isinstance(hidden_states(*call.inputs), Tensor) for call in calls):
        raise RecipeError(f"{method} cannot find the input of {type(whole).__name__}'s attention.")
    return {
        call.layer: DecoderLayer(parents[call.module], call.module, hidden_states(*call.inputs).shape[-1])
        for call in calls
        if call.inputs
    }


def hidden_states(arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return options.get("hidden_states", arguments[0] if arguments else None)


def attach(modules: Iterable[torch.nn.Module]) -> None:
    """Let a cache's `module_overrides` replace these modules' `forward`."""
    for module in modules:
        if getattr(module.forward, "func", None) is not _forward:
            vars(module)["forward"] = functools.partial(_forward, module, module.forward)


class PassiveForward:
    """Stands in a module's attributes for its `forward`, and gives the same result."""


def is_passive(forward: object) -> bool:
    """Whether a module's instance-level `forward`, or None for none, computes what the stock one does."""
    if isinstance(forward, functools.partial) and forward.func is _forward:
        return getattr(forward.args[1], "__func__", None) is type(forward.args[0]).forward
    return forward is None or isinstance(forward, PassiveForward)


def _forward(module: torch.nn.Module, stock: Callable[..., Any], /, *arguments: Any, **options: Any) -> Any:
    if torch.compiler.is_compiling() or (cache := forward_context.cache) is None:
        return stock(*arguments, **options)
    if forward_context.overrides is None:  # by now the cache has begun its pass
        forward_context.overrides = cache.module_overrides()
    override = forward_context.overrides.get(module)
    return override(stock, *arguments, **options) if override else stock(*arguments, **options)


def on_some_tokens(
    forward: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any], order: Tensor | None
) -> Any:
    """Call an attention module on only the tokens listed in `order`, [rows, tokens], or on all if that is None.

    The other tokens get zeros. `order` is padded with an index past the end.
    """
    hidden = hidden_states(arguments, options)
    rows, count = hidden.shape[:2]
    if order is None:
        return forward(*arguments, **options)
    if not order.numel():
        return torch.zeros_like(hidden), None

    def gather(leaf: Any) -> Any:
        if not (isinstance(leaf, Tensor) and leaf.ndim in (2, 3) and leaf.shape[1] == count):
            return leaf
        chosen = order.clamp(max=count - 1).view(rows, -1, *[1] * (leaf.ndim - 2))
        return leaf.expand(rows, *leaf.shape[1:]).take_along_dim(chosen, 1)

    output, *rest = forward(*tree_map(gather, arguments), **tree_map(gather, options))
    return spread(output, order, count, 1), *rest


def spread(tensor: Tensor, order: Tensor, count: int, axis: int) -> Tensor:
    """Scatter the tokens along `axis` back to their places among `count`, with zeros elsewhere."""
    places = order.view(len(order), *[1] * (axis - 1), -1, 1).expand_as(tensor)
    whole = tensor.new_zeros(*tensor.shape[:axis], count + 1, tensor.shape[-1])
    return whole.scatter(axis, places, tensor).narrow(axis, 0, count)
