"""Runs a decoder layer's short passes from a tape. Python and small tensor operations would take half of a step."""

import logging
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from kvfold.models import steering
from kvfold.models.narrow import NarrowLinear
from kvfold.models.narrow_weight import NarrowWeight, stored
from kvfold.models.recording import Unrecordable
from kvfold.models.routing import MASK_DTYPE, RoutedCache, Shortcut
from kvfold.models.tape import PLAIN, LayerTape, Run, scratch_for

MOST_TOKENS = 32
_MOST_TAPES = 2 * MOST_TOKENS  # of a layer
_CAPTURING = "transformers.utils.output_capturing"

_log = logging.getLogger("kvfold")
_GLOBAL_HOOKS = torch.nn.modules.module._global_forward_hooks, torch.nn.modules.module._global_forward_pre_hooks


def record_layers(model: torch.nn.Module) -> None:
    """Each is recorded when it first meets a shape, under a kvfold cache. Other caches get the layer as it was."""
    latest = _Latest()
    for layer in model.modules():
        if isinstance(layer, GradientCheckpointingLayer) and any(type(own) is NarrowLinear for own in layer.modules()):
            vars(layer)["forward"] = Player(layer, latest)


class _Snapshot:
    """What a tape takes for granted: the attributes, hooks and weights of a layer's modules."""

    def __init__(self, layer: torch.nn.Module) -> None:
        from kvfold.kernels._native import have_values  # which is there if a layer was narrowed

        inner = [own for own in layer.modules() if own is not layer]
        hooks = [table for own in inner for table in (own._forward_hooks, own._forward_pre_hooks)]
        tensors = [*layer.parameters(), *layer.buffers()]
        self.weights = [*map(stored, tensors)]
        # A narrow weight never moves without changing its class.
        self._narrow = [tensor for tensor in tensors if isinstance(tensor, NarrowWeight)]
        self._plain = [tensor for tensor in tensors if not isinstance(tensor, NarrowWeight)]
        self._forwards = {type(own): type(own).forward for own in layer.modules()}
        self.is_plain = (
            not _has_foreign(*hooks)
            and all(not own.training and steering.is_own(vars(own).get("forward")) for own in inner)
            and all(map(_is_from_library, self._forwards.values()))
        )
        if not self.is_plain:
            _log.info("A %s runs in PyTorch, as it has hooks or code of yours, or is training.", type(layer).__name__)
        # Not its whole table, through which the layer's player would keep itself alive.
        self._settings = {name: own for name, own in vars(layer).items() if type(own) in PLAIN}.items()
        self.tapes: dict[tuple[Any, ...], LayerTape | None] = {}
        self._tables: list[dict[Any, Any]] = [*hooks, *map(vars, inner)]
        self._tables += [table for own in layer.modules() for table in (own._modules, own._parameters, own._buffers)]
        self._values = [value for table in self._tables for value in dict.values(table)]
        self._addresses, self._have_values = [*map(Tensor.data_ptr, self._plain)], have_values

    def holds(self, layer: torch.nn.Module) -> bool:
        return (
            self._have_values(self._tables, self._values)
            and [*map(Tensor.data_ptr, self._plain)] == self._addresses
            and {*map(type, self._narrow)} <= {NarrowWeight}
            and self._settings <= vars(layer).items()
            and [own.forward for own in self._forwards] == [*self._forwards.values()]
        )


def _is_from_library(function: object) -> bool:
    """Other code may read anything, and no snapshot would see that change."""
    return str(getattr(function, "__module__", "")).partition(".")[0] in ("torch", "transformers", "kvfold")


def _has_foreign(*hooks: dict[int, Any]) -> bool:
    """transformers' own hooks stay for good once a call has asked for hidden states, and change nothing."""
    return any(getattr(own, "__module__", "") != _CAPTURING for table in hooks for own in table.values())


@dataclass
class _Pass:
    """What a layer is called with, beside its hidden states. In one pass, most get the very same objects."""

    identities: list[object]
    alive: list[Any]
    """So that no identity or address is used again. The cache is not among them."""
    key: str
    addresses: list[int]
    cache_name: str
    output: Tensor | None = None
    """Of the latest layer."""
    player: "weakref.ref[Player] | None" = None
    ahead: dict["Player", Run] = field(default_factory=dict)


class _Latest:
    """A model's latest pass, which its players share."""

    known: _Pass | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Latest, ()


def _is_readable(tensor: Any) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.dtype is torch.float32
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not tensor.requires_grad
    )


def _is_short(hidden: Any) -> bool:
    return _is_readable(hidden) and hidden.ndim == 3 and 0 < hidden.shape[0] * hidden.shape[1] <= MOST_TOKENS


def _examine(hidden: Any, options: dict[str, Any], identities: list[object]) -> _Pass | None:
    if not _is_short(hidden):
        return None
    key, inputs, cache_name = [], [], None
    for name, value in options.items():
        if name.startswith("output_") and value is not None and value is not False:  # which hooks collect
            return None
        if type(value) in PLAIN:
            key.append((name, value))
        elif type(value) is tuple and all(map(_is_readable, value)):
            key.append((name, [own.shape for own in value]))
            inputs += [own.detach() for own in value]
        elif type(value) is Tensor and value.dtype in (torch.int64, MASK_DTYPE):  # which only attention can read
            key.append((name, Tensor))
        elif isinstance(value, RoutedCache):
            cache_name = name
        else:
            return None
    if cache_name is None:
        return None
    alive = [inputs, *(value for name, value in options.items() if name != cache_name)]
    return _Pass(identities, alive, repr(key), [*map(Tensor.data_ptr, inputs)], cache_name)


class Player:
    """Stands for a layer's `forward`."""

    def __init__(self, layer: torch.nn.Module, latest: _Latest | None = None) -> None:
        self._layer, self._latest = weakref.ref(layer), latest or _Latest()
        self._reference = weakref.ref(self)
        self._snapshot: _Snapshot | None = None
        self.next: Player | None = None
        self._follows = False
        """Whether it was last called with the output of the layer before, and the same options."""
        self._was_misled = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Player, (self._layer(), self._latest)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and len(arguments) == 1:
            output = self._played(arguments[0], options)
            if output is not None:
                return output
        layer: Any = self._layer()
        return type(layer).forward(layer, *arguments, **options)

    def _played(self, hidden: Any, options: dict[str, Any]) -> Tensor | None:
        known, identities = self._latest.known, [*options, *map(id, options.values())]
        if not known or known.identities != identities:
            known = self._latest.known = _examine(hidden, options, identities)
        self._follows = known is not None and hidden is known.output
        if not known or RoutedCache not in type(cache := options[known.cache_name]).__mro__:  # faster than isinstance
            return None
        run = known.ahead.pop(self, None)
        if run and not (hidden is run.hidden and hidden._version == 0):
            run, self._was_misled = None, True
        if run:
            cache._accept(run.tape.taped, run.kept, run.place)
        else:
            if self._follows and (before := known.player and known.player()):
                before.next = self
            known.ahead.clear()
            run = self._run(hidden, options, known, cache)
        known.output, known.player = run and run.output, self._reference
        return known.output

    def _run(self, hidden: Any, options: dict[str, Any], known: _Pass, cache: RoutedCache) -> Run | None:
        if not (_is_short(hidden) and cache._takes_tapes()) or _is_watched():
            return None
        if not (tape := self._tape(hidden, known, options)):
            return None
        if not (shortcut := cache._shortcut(tape.taped) if tape.is_plain else None):
            with scratch_for([tape]) as scratch:
                (run,) = tape.prepare(hidden, known.addresses, scratch)
                tape.play_halves(run, options, cache._attend)
            return run
        # Between two layers, the weights push all of Python out of the CPU's caches. So the following layers run at
        # once, and their own calls only check that they were rightly guessed.
        followers = self._followers(hidden, known, cache, tape.layout)
        players, tapes, shortcuts = zip((self, tape, shortcut), *followers, strict=True)
        with scratch_for([*tapes]) as scratch, torch.inference_mode(False):  # whose tensors have no versions
            runs = tape.prepare(hidden, known.addresses, scratch, *tapes[1:])
            for own, run in zip(shortcuts, runs, strict=True):
                own(run.buffers)
        known.ahead.update(zip(players[1:], runs[1:], strict=True))
        cache._accept(tape.taped, runs[0].kept, 0)
        return runs[0]

    def _followers(
        self, hidden: Tensor, known: _Pass, cache: RoutedCache, layout: str
    ) -> Iterator[tuple["Player", LayerTape, Shortcut]]:
        before, seen = self, {self}  # a model may run its layers in a loop
        if self._is_wrapped:
            return
        while (own := before.next) and own._follows and not (own._was_misled or own in seen or own._is_wrapped):
            tape = own._tape(hidden, known, None)
            if not (tape and tape.layout == layout and tape.is_plain and (shortcut := cache._shortcut(tape.taped))):
                return
            yield own, tape, shortcut
            seen.add(before := own)

    @property
    def _is_wrapped(self) -> bool:
        layer = self._layer()
        if not layer or vars(layer).get("forward") is not self:
            return True
        hooks = layer._forward_hooks, layer._forward_pre_hooks
        return any(hooks) and _has_foreign(*hooks)

    def _tape(self, hidden: Tensor, known: _Pass, options: dict[str, Any] | None) -> LayerTape | None:
        """With the options, it records one if there is none."""
        layer: Any = self._layer()
        if not (snapshot := self._snapshot) or not snapshot.holds(layer):
            snapshot = self._snapshot = _Snapshot(layer)
        if not snapshot.is_plain or (torch.is_grad_enabled() and any(own.requires_grad for own in snapshot.weights)):
            return None
        if (key := (hidden.shape, known.key)) not in snapshot.tapes and options is not None:
            if len(snapshot.tapes) >= _MOST_TAPES:
                snapshot.tapes.clear()
            try:
                snapshot.tapes[key] = LayerTape(layer, snapshot.weights, hidden, options, known.cache_name)
            except Unrecordable as reason:
                snapshot.tapes[key] = None
                _log.info("A %s runs in PyTorch, as %s.", type(layer).__name__, reason)
        return snapshot.tapes.get(key)


def _is_watched() -> bool:
    """By something that expects to see each operation, or to change it."""
    return bool(any(_GLOBAL_HOOKS) or torch.is_autocast_enabled("cpu") or torch._C._len_torch_dispatch_stack())
