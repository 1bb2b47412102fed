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

from kvfold.kernels.choice import choose_backend
from kvfold.models.module_overrides import hidden_states
from kvfold.models.weights.narrow import W16A32Linear, can_narrow
from kvfold.tools.offline.checkpoint import Checkpoint, Weight
from kvfold.tools.offline.skeleton import bind, build_skeleton, decoder_layers, refusal
from kvfold.tools.offline.weight_streamer import WeightStreamer, WeightUnit

_HEAD_ROWS = 64  # a multiple of it in each part of the output layer
_TRIAL_IDS = 3, 4, 5, 6, 7

Slot = tuple[torch.nn.Module, str]


class _Captured(Exception):
    pass


class _NeedsWideWeights(RuntimeError):
    pass


@dataclass(frozen=True)
class LayerCall:
    """The arguments that the model passes to a layer, beside the hidden states."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]
    is_by_name: bool


def _placeholder(like: Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """Return a parameter of NaNs that takes no memory, so that an accidental use shows in the logits."""
    return torch.nn.Parameter(torch.full((), math.nan, dtype=dtype, device=device).expand(like.shape), False)


class StreamedModel:
    """`model` runs as any other model. `begin`, `layer` and `logits` split a forward pass, for the block schedule."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, *, is_narrow: bool) -> None:
        self.checkpoint, self.dtype, self.device = checkpoint, dtype, device
        self.model = model = build_skeleton(checkpoint, dtype)
        self._located, self._layers = bind(model, checkpoint), decoder_layers(model)
        self._multiply = choose_backend(device).multiply if is_narrow else None
        self.samplers = [
            (parameter.numel(), functools.partial(checkpoint.take, self._located[id(parameter)]))
            for parameter in model.parameters()
        ]
        """For each distinct parameter: its size, and a function that reads single elements of it."""
        self._intercept: Callable[[int, tuple[Any, ...], dict[str, Any]], Tensor] | None = None
        self._forwards, self._extras = [layer.forward for layer in self._layers], dict[int, int]()
        self._slots: list[list[Slot]] = []
        units = [self._stream_layer(layer) for layer in self._layers]
        self.head = self._stream_ends(max(unit.nbytes for unit in units))
        self.streamer = WeightStreamer(units + self.head, checkpoint, device)
        for index, layer in enumerate(self._layers):
            vars(layer)["forward"] = functools.partial(self._forward, index)
        self._load_the_rest()

    @classmethod
    def of(cls, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device) -> "StreamedModel":
        """Build and test the model. In float32 on a CPU it multiplies by 16-bit weights directly, if that works."""
        if dtype == torch.float32 and device.type == "cpu":
            with contextlib.suppress(RuntimeError):
                return cls(checkpoint, dtype, device, is_narrow=True).checked_by_trial()
        return cls(checkpoint, dtype, device, is_narrow=False).checked_by_trial()

    @torch.no_grad()
    def checked_by_trial(self) -> "StreamedModel":
        def check(_: object, arguments: tuple[Tensor]) -> None:
            if arguments[0].dtype != self.dtype:
                raise _NeedsWideWeights

        ids = torch.tensor([_TRIAL_IDS], device=self.device)
        with contextlib.ExitStack() as hooks:
            for module in (child for child in self.model.modules() if isinstance(child, W16A32Linear)):
                hooks.enter_context(module.register_forward_pre_hook(check))
            self.trial = list(_TRIAL_IDS), self.model(ids, use_cache=False).logits[0, -1].float()
        if not self.trial[1].isfinite().all():
            raise refusal(self.checkpoint.name, f"a trial in {self.dtype} gave logits that are not finite")
        return self

    def _is_narrow(self, module: torch.nn.Module, weight: Weight) -> bool:
        return bool(self._multiply) and type(module) is torch.nn.Linear and can_narrow(weight.shape, weight.dtype)

    def _stream_layer(self, layer: torch.nn.Module) -> WeightUnit:
        slots, weights, dtypes = [], [], []
        # Latent attention multiplies by kv_b_proj's weight itself, so that module stays in memory.
        for module in (child for name, child in layer.named_modules() if not name.endswith("kv_b_proj")):
            for name, parameter in [
                (name, parameter) for name, parameter in module.named_parameters(recurse=False) if parameter.ndim > 1
            ]:
                weight, dtype = self._located[id(parameter)], parameter.dtype
                if self._is_narrow(module, weight):
                    module.__class__, dtype = W16A32Linear, weight.dtype
                    vars(module).update(multiply=self._multiply, tied=None)
                module._parameters[name] = _placeholder(parameter, dtype, self.device)
                slots.append((module, name))
                weights.append(weight)
                dtypes.append(dtype)
        self._slots.append(slots)
        return WeightUnit(weights, dtypes)

    def _stream_ends(self, most_bytes: int) -> list[WeightUnit]:
        """Stream the embeddings by row, and the LM head in slices as large as a layer. Returns the head's units."""
        table, head = self.model.get_input_embeddings(), self.model.get_output_embeddings()
        if not isinstance(table, torch.nn.Embedding) or type(head) is not torch.nn.Linear:
            raise refusal(self.checkpoint.name, "its first or last layer is not a plain embedding or linear layer")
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
        return [WeightUnit([part], [part.dtype if self._is_narrow(head, part) else self.dtype]) for part in parts]

    def _load_the_rest(self) -> None:
        """Load the norms, biases and other small tensors, which stay in memory."""
        loaded: dict[int, Any] = {}
        for module in self.model.modules():
            for tensors in (module._parameters, module._buffers):
                for name, tensor in tensors.items():
                    if tensor is not None and (tensor.is_meta or tensors is module._buffers):
                        if id(tensor) not in loaded:
                            weight = self._located.get(id(tensor))
                            value = (self.checkpoint.read(weight) if weight else tensor).to(self.device, tensor.dtype)
                            loaded[id(tensor)] = tensor, torch.nn.Parameter(value, False) if tensor.is_meta else value
                        tensors[name] = loaded[id(tensor)][1]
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
        """Run the model up to its layers. Returns the hidden states, and the arguments for each layer."""
        calls: list[LayerCall] = []

        def note(index: int, arguments: tuple[Any, ...], options: dict[str, Any]) -> Tensor:
            others = {name: value for name, value in options.items() if name != "hidden_states"}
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
        """Bring in a layer's weights, and yield a function that runs the layer."""

        def run(hidden: Tensor, call: LayerCall) -> Tensor:
            forward = functools.partial(self._forwards[index], **call.options)
            output = forward(hidden_states=hidden) if call.is_by_name else forward(hidden, *call.arguments)
            result: Tensor = output[0] if index in self._extras else output
            return result

        with self.streamer.using(self.streamer.units[index]) as tensors, _bound(self._slots[index], tensors):
            yield run

    def logits(self, hidden: Tensor) -> Tensor:
        """Return float32 logits from the last layer's output, [tokens, hidden_size]."""
        ids = torch.ones(len(hidden), 1, dtype=torch.long, device=self.device)
        logits: Tensor = self._pass_by_layers(lambda *_: hidden.unsqueeze(1), ids, use_cache=False).logits
        return logits[:, 0].float()


@contextlib.contextmanager
def _bound(slots: list[Slot], tensors: list[Any]) -> Iterator[None]:
    before = [module._parameters[name] for module, name in slots]
    for (module, name), tensor in zip(slots, tensors, strict=True):
        module._parameters[name] = tensor
    try:
        yield
    finally:
        for (module, name), tensor in zip(slots, before, strict=True):
            module._parameters[name] = tensor
