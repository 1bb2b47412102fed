"""Recomputes keys and values from an attention module's input, by running the module as far as its cache update."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_unflatten

from kvfold.models.forward_context import forward_context
from kvfold.models.hf_attention import AttendingCache, AttentionCall, cache_among
from kvfold.models.probe import describe, find_models, watch
from kvfold.utils.errors import InputError, RecipeError

_TRIAL_TOKENS = 5


class _Reached(Exception):
    """Carries the keys and values out of the module."""


class _Stopper(AttendingCache):
    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> NoReturn:
        raise _Reached(key_states, value_states)

    def attend(self, call: AttentionCall) -> NoReturn:
        raise AssertionError("update() does not return")


def _note_inputs(module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if cache_among(arguments, options) is not None:
        forward_context.module_inputs = arguments, options


def _per_token(leaf: object, tokens: int) -> bool:
    return isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.ndim == 3 and leaf.shape[1] == tokens


def narrowed(call: AttentionCall, begin: int, rows: int, count: int) -> Any:
    """Return the call's `inputs` for `rows * count` tokens of its one row from `begin` on, as [rows, count, ...]."""

    def narrow(leaf: Any) -> Any:
        if not _per_token(leaf, call.keys.shape[2]):
            return leaf
        return leaf[0, begin : begin + rows * count].unflatten(0, (rows, count))

    return tree_map(narrow, call.inputs)


class Projection:
    """Recomputes one layer's keys and values from its tokens' inputs.

    A token's *input* is its hidden state and whatever else the module gets for it, such as rotary angles. So biases,
    norms and positions are all the model's own.
    """

    def __init__(self, call: AttentionCall) -> None:
        self._module, self._dtype, tokens = call.module, call.keys.dtype, call.keys.shape[2]
        leaves, self._structure = tree_flatten(call.inputs)
        self._places = [place for place, leaf in enumerate(leaves) if _per_token(leaf, tokens)]
        self._widths = [leaves[place].shape[2] for place in self._places]
        self.width = sum(self._widths)
        self._constants = [
            _Stopper([]) if isinstance(leaf, AttendingCache) else None if isinstance(leaf, Tensor) else leaf
            for leaf in leaves
        ]

    def listen(self) -> None:
        """Hook the module, since the attention function is not given its input. Other caches are not affected."""
        if _note_inputs not in self._module._forward_pre_hooks.values():
            self._module.register_forward_pre_hook(_note_inputs, with_kwargs=True)

    def record(self, call: AttentionCall) -> Tensor:
        """Return the tokens' inputs as [rows, tokens, `width`]."""
        rows, _, tokens, _ = call.keys.shape
        parts = [leaf.detach() for leaf in tree_leaves(call.inputs) if _per_token(leaf, tokens)]
        if [part.shape[2] for part in parts] != self._widths:
            raise InputError(f"Layer {call.layer} is not called as it was when this cache was built. Build a new one.")
        return torch.cat([part.expand(rows, -1, -1).to(self._dtype) for part in parts], dim=2)

    @torch.no_grad()
    def rebuild(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return keys and values [KV heads, tokens, head_dim] from inputs [tokens, `width` or more]."""
        leaves = list(self._constants)
        for place, part in zip(self._places, inputs[None, :, : self.width].split(self._widths, 2), strict=True):
            leaves[place] = part.to(self._dtype).contiguous()
        arguments, options = tree_unflatten(leaves, self._structure)
        try:
            self._module.forward(*arguments, **options)
        except _Reached as reached:
            keys, values = reached.args
            return keys[0], values[0]
        raise TypeError("the module did not use its cache")


def find_projections(model: torch.nn.Module, layers: list[int]) -> dict[int, Projection]:
    """Return the projections of these layers. Each is tried on a few reordered tokens, or `RecipeError` is raised."""
    spec, whole = describe(model), find_models(model)[0]
    ids = torch.arange(2, 2 + _TRIAL_TOKENS, device=whole.device).unsqueeze(0)
    with listening({call.module for call in watch(whole, len(spec.windows), input_ids=ids)}):
        calls = watch(whole, len(spec.windows), input_ids=ids)
    projections = {}
    for call in calls:
        if call.layer in layers:
            projections[call.layer] = projection = Projection(call)
            if spec.readers[call.layer] > 1 or not _reproduces(projection, call):
                raise RecipeError(
                    f"offload: xcache cannot make the keys and values of layer {call.layer} of "
                    f"{type(whole).__name__} from its input alone."
                )
    return projections


@contextlib.contextmanager
def listening(modules: set[torch.nn.Module]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(_note_inputs, with_kwargs=True))
        yield


def _reproduces(projection: Projection, call: AttentionCall) -> bool:
    try:
        rebuilt = projection.rebuild(projection.record(call)[0, 1:].flip(0))
    except (TypeError, ValueError, AttributeError, IndexError, KeyError, RuntimeError):
        return False
    tolerance = 64 * torch.finfo(call.keys.dtype).eps if call.keys.dtype == torch.float32 else 0.02
    return all(
        bool((actual.flip(1) - expected[0, :, 1:]).float().norm() <= tolerance * expected.float().norm())
        for actual, expected in zip(rebuilt, (call.keys, call.values), strict=True)
    )
