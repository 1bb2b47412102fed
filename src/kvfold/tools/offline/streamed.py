"""A transformers model whose matrices are in memory only while a layer needs them."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.kernels.choice import choose_kernel
from kvfold.models.module_overrides import hidden_states
from kvfold.models.narrow import W16A32Linear, can_narrow
from kvfold.tools.offline.checkpoint import Checkpoint, Weight
from kvfold.tools.offline.skeleton import bind, build_skeleton, decoder_layers, refusal
from kvfold.tools.offline.units import Streamer, Unit

_HEAD_ROWS = 64  # a multiple of it in each part of the output layer
_TRIAL_IDS = 3, 4, 5, 6, 7

Slot = tuple[torch.nn.Module, str]


class _Captured(Exception):
    pass


class _NeedsWideWeights(RuntimeError):
    pass


@dataclass(frozen=True)
class LayerCall:
    """What the model gives a layer, beside its hidden states."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    is_by_name: bool


def _placeholder(like: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """It takes no memory, and a use of it cannot go unnoticed."""
    return torch.nn.Parameter(torch.full((), math.nan, dtype=dtype, device=device).expand(like.shape), False)


class StreamedModel:
    """`model` can be called as any other. `begin`, `layer` and `logits` take a pass apart, for the block schedule."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, *, is_narrow: bool) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
        self.model = model = build_skeleton(checkpoint.name, dtype)
        self._located, self._layers = bind(model, checkpoint), decoder_layers(model)
        self._multiply = choose_kernel(device).multiply if is_narrow else None
        self.samplers = [
            (own.numel(), functools.partial(checkpoint.take, self._located[id(own)])) for own in model.parameters()
        ]
        """For each distinct parameter: its size, and what reads single numbers of it."""
        self._intercept: Callable[[int, tuple[Any, ...], dict[str, Any]], Tensor] | None = None
        self._forwards, self._extras = [own.forward for own in self._layers], dict[int, int]()
        self._slots: list[list[Slot]] = []
        units = [self._stream_layer(layer) for layer in self._layers]
        self.head = self._stream_ends(max(own.nbytes for own in units))
        self.streamer = Streamer(units + self.head, checkpoint, device)
        for index, layer in enumerate(self._layers):
            vars(layer)["forward"] = functools.partial(self._forward, index)
        self._load_the_rest()

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> "StreamedModel":
        """In float32 on a CPU, 16-bit weights are multiplied as they are, unless the model minds."""
        if dtype == torch.float32 and device.type == "cpu":
            with contextlib.suppress(RuntimeError):
                return cls(checkpoint, dtype, device, is_narrow=True)._tried()
        return cls(checkpoint, dtype, device, is_narrow=False)._tried()

    @torch.no_grad()
    def _tried(self) -> "StreamedModel":
        def check(_: object, arguments: tuple[Tensor]) -> None:
            if arguments[0].dtype != self.dtype:
                raise _NeedsWideWeights

        ids = torch.tensor([_TRIAL_IDS], device=self.device)
        with contextlib.ExitStack() as hooks:
            for module in (own for own in self.model.modules() if isinstance(own, W16A32Linear)):
                hooks.enter_context(module.register_forward_pre_hook(check))
            self.trial = list(_TRIAL_IDS), self.model(ids, use_cache=False).logits[0, -1].float()
        if not self.trial[1].isfinite().all():
            raise refusal(self.checkpoint.name, f"a trial in {self.dtype} gave logits that are not finite")
        return self

    def _is_narrow(self, module: torch.nn.Module, weight: Weight) -> bool:
        return bool(self._multiply) and type(module) is torch.nn.Linear and can_narrow(weight.shape, weight.dtype)

    def _stream_layer(self, layer: torch.nn.Module) -> Unit:
        slots, weights, dtypes = [], [], []
        # Latent attention multiplies by that one's weight itself, so it stays.
        for module in (own for name, own in layer.named_modules() if not name.endswith("kv_b_proj")):
            for name, own in [(name, own) for name, own in module.named_parameters(recurse=False) if own.ndim > 1]:
                weight, dtype = self._located[id(own)], own.dtype
                if self._is_narrow(module, weight):
                    module.__class__, dtype = W16A32Linear, weight.dtype
                    vars(module).update(multiply=self._multiply, tied=None)
                module._parameters[name] = _placeholder(own, dtype, self.device)
                slots.append((module, name))
                weights.append(weight)
                dtypes.append(dtype)
        self._slots.append(slots)
        return Unit(weights, dtypes)

    def _stream_ends(self, most_bytes: int) -> list[Unit]:
        """Embeddings are read by the row, and the output layer in parts as large as a layer."""
        table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if not isinstance(table, torch.nn.Embedding) or type(head) is not torch.nn.Linear:
            raise refusal(self.checkpoint.name, "its first or last layer is of a kind of its own")
        rows, weight = self._located[id(table.weight)], self._located[id(head.weight)]
        if len(rows.parts) + len(weight.parts) > 2:
            raise refusal(self.checkpoint.name, "its embeddings are stored in pieces")
        for module in (table, head):
            module._parameters["weight"] = _placeholder(module.weight, self.dtype, self.device)
        table.padding_idx = None
        vars(table)["forward"] = functools.partial(self._embed, table, table.forward, rows)
        vars(head)["forward"] = functools.partial(self._project, head)
        count, step = weight.shape[0], max(most_bytes * weight.shape[0] // weight.nbytes // _HEAD_ROWS, 1) * _HEAD_ROWS
        parts = [weight.rows(begin, min(begin + step, count)) for begin in range(0, count, step)]
        return [Unit([own], [own.dtype if self._is_narrow(head, own) else self.dtype]) for own in parts]

    def _load_the_rest(self) -> None:
        """Norms, biases and the like stay in memory."""
        loaded: dict[int, Any] = {}
        for module in self.model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, own in tensors.items():
                    if own is not None and (own.is_meta or tensors is module._buffers):
                        if id(own) not in loaded:
                            weight = self._located.get(id(own))
                            value = (self.checkpoint.read(weight) if weight else own).to(self.device, own.dtype)
                            loaded[id(own)] = own, torch.nn.Parameter(value, False) if own.is_meta else value
                        tensors[name] = loaded[id(own)][1]
        self.resident_bytes = sum(value.nbytes for _, value in loaded.values())
        del self._located  # ids mean nothing once the tensors are gone

    def _embed(self, table: torch.nn.Embedding, forward: Callable[..., Tensor], rows: Weight, ids: Tensor) -> Tensor:
        distinct, places = ids.cpu().unique(return_inverse=True)
        data = torch.empty(len(distinct), rows.nbytes // rows.shape[0], dtype=torch.uint8)
        for token, target in zip(distinct.tolist(), data.numpy(), strict=True):
            self.checkpoint.read_into(rows.rows(token, token + 1), target)
        with _bound([(table, "weight")], [data.view(rows.dtype).to(self.device, self.dtype)]):
            return forward(places.to(self.device))

    def _project(self, head: torch.nn.Linear, hidden: Tensor) -> Tensor:
        logits, begin = hidden.new_empty(*hidden.shape[:-1], head.out_features), 0
        for unit in self.head:
            with self.streamer.using(unit) as (weight,):
                logits[..., begin : (begin := begin + len(weight))] = self.product(hidden, weight)
        return logits if head.bias is None else logits.add_(head.bias)

    def product(self, hidden: Tensor, weight: Tensor) -> Tensor:
        if self._multiply and weight.dtype != hidden.dtype:
            return self._multiply(hidden, weight)
        return functional.linear(hidden, weight)

    @property
    def layer_count(self) -> int:
        return len(self._layers)

    def _forward(self, index: int, *arguments: Any, **options: Any) -> Any:
        if self._intercept:
            hidden = self._intercept(index, arguments, options)
            return (hidden, *[None] * self._extras[index]) if index in self._extras else hidden
        with self.streamer.using(self.streamer.units[index]) as tensors, _bound(self._slots[index], tensors):
            output = self._forwards[index](*arguments, **options)
        if isinstance(output, tuple):
            self._extras[index] = len(output) - 1
        return output

    def _pass_by_layers(self, intercept: Callable[..., Tensor], input_ids: Tensor, **inputs: Any) -> Any:
        self._intercept = intercept
        try:
            return self.model(input_ids, **inputs)
        finally:
            self._intercept = None

    def begin(self, inputs: dict[str, Any]) -> tuple[Tensor, list[LayerCall]]:
        """Runs the model up to its layers. Returns the hidden states, and what it would give each layer."""
        calls: list[LayerCall] = []

        def note(index: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
            others = {name: own for name, own in options.items() if name != "hidden_states"}
            calls.append(LayerCall(arguments[1:], others, not arguments))
            hidden: Tensor = hidden_states(arguments, options)
            if index == self.layer_count - 1:
                raise _Captured(hidden)
            return hidden

        try:
            self._pass_by_layers(note, **inputs)
        except _Captured as captured:
            return captured.args[0], calls
        raise refusal(self.checkpoint.name, "it does not call all of its layers")

    @contextlib.contextmanager
    def layer(self, index: int) -> Iterator[Callable[[Tensor, LayerCall], Tensor]]:
        def run(hidden: Tensor, call: LayerCall) -> Tensor:
            forward = functools.partial(self._forwards[index], **call.options)
            output = forward(hidden_states=hidden) if call.is_by_name else forward(hidden, *call.arguments)
            result: Tensor = output[0] if index in self._extras else output
            return result

        with self.streamer.using(self.streamer.units[index]) as tensors, _bound(self._slots[index], tensors):
            yield run

    def logits(self, hidden: Tensor) -> Tensor:
        """float32, from the last layer's output [tokens, width]."""
        ids = torch.ones(len(hidden), 1, dtype=torch.long, device=self.device)
        logits: Tensor = self._pass_by_layers(lambda *_: hidden.unsqueeze(1), ids, use_cache=False).logits
        return logits[:, 0].float()


@contextlib.contextmanager
def _bound(slots: list[Slot], tensors: list[Any]) -> Iterator[None]:
    before = [module._parameters[name] for module, name in slots]
    for (module, name), own in zip(slots, tensors, strict=True):
        module._parameters[name] = own
    try:
        yield
    finally:
        for (module, name), own in zip(slots, before, strict=True):
            module._parameters[name] = own
