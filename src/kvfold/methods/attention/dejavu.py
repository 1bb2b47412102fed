"""Deja Vu: a decode step computes only the query heads and the neurons that predictors choose. It saves no bytes."""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from kvfold.methods.attention.base import AttentionMethod, RoutableBatch
from kvfold.methods.base import Paper
from kvfold.methods.calibration.fitting import descend, hooked, spread_of
from kvfold.methods.lazy import codec, functional, module_overrides, narrow, np, quantized, torch
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.calibration.context import CalibrationContext, Fit
    from kvfold.methods.context import ModelContext
    from kvfold.models.forward_context import ModuleOverrides
    from kvfold.models.module_overrides import Units

_NEURON_STEP = 16  # that the native product takes
_RANK = 64
_STEPS, _BATCH, _RATE = 240, 512, 0.1


@dataclass(frozen=True)
class _Predictor:
    """Chooses `count` of a layer's heads, or of its neurons, from their input."""

    layer: int
    kind: str
    units: Units
    count: int
    inner: Tensor
    outer: Tensor
    bias: Tensor

    def choose(self, hidden: Tensor) -> Tensor:
        """Return [tokens, count]: the rising indices of the units that matter most."""
        logits = torch.addmm(self.bias, hidden.float() @ self.inner, self.outer)
        return logits.topk(self.count, sorted=False).indices.sort().values


@dataclass(frozen=True, kw_only=True)
class DejaVu(AttentionMethod[list[_Predictor]]):
    name = "dejavu"
    slot = "routing"
    papers = (
        Paper(
            "Deja Vu",
            "2310.17157",
            "Liu et al.",
            "Deja Vu: Contextual Sparsity for Efficient LLMs at Inference Time",
        ),
    )
    is_experimental = True
    calibrated_as = "dejavu"
    calibration_cost = 200
    acts_only_in_decode = True
    changes_prefill = False
    depends_on_passes = False
    needs_full_attention = False

    heads: float = 0.8
    """The share to compute."""
    neurons: float = 0.75
    dense_layers: int = 2
    """The first layers compute everything, as does the last."""

    def check(self) -> None:
        for option in ("heads", "neurons"):
            self.require(option, 0 < getattr(self, option) <= 1, "above 0 and at most 1")
        self.require("dense_layers", 1 <= self.dense_layers <= 10_000, "from 1 to 10000")

    @property
    def is_sparse(self) -> bool:
        return self.heads < 1

    def _units(self, model: ModelContext) -> Iterator[tuple[int, str, Units, int]]:
        """Yield the heads and the neurons of all layers but the first and the last, each with the hidden size."""
        if quantized.is_quantized(model.module):
            raise RecipeError(
                "dejavu picks single rows and columns of the weights, which quantised ones do not allow. "
                "Use lossless weights, or another recipe."
            )
        shapes = model.spec.layers
        for layer, decoder_layer in module_overrides.find_layers(model.module, self.name, list(shapes)[1:-1]).items():
            for kind, units in decoder_layer.units(shapes[layer]).items():
                yield layer, kind, units, decoder_layer.width

    def bind(self, model: ModelContext) -> tuple[list[int], list[_Predictor]]:
        predictors = []
        for layer, kind, units, hidden_size in self._units(model):
            # A sliding layer has no sparse kernel to skip heads with.
            if layer < self.dense_layers or (kind == "heads" and model.spec.layers[layer].window):
                continue
            inner = model.fitted(self, layer, f"{kind}_inner", hidden_size, None)
            outer = model.fitted(self, layer, f"{kind}_outer", inner.shape[1], units.count)
            bias = model.fitted(self, layer, f"{kind}_bias", units.count)
            module_overrides.attach([*units.makers, units.taker])
            step = 1 if kind == "heads" else _NEURON_STEP
            count = step * math.ceil(getattr(self, kind) * units.count / step - 1e-9)
            if count < units.count:
                predictors.append(_Predictor(layer, kind, units, count, inner, outer, bias))
        # All the full layers, so that they stay one group and an allocator sees them together.
        return model.full_layers, predictors

    def overrides(self, state: list[_Predictor], batch: RoutableBatch, *, is_decoding: bool) -> ModuleOverrides:
        overrides: ModuleOverrides = {}
        for predictor in state if is_decoding else ():
            choice, units = _Choice(predictor, batch), predictor.units
            overrides |= {maker: functools.partial(choice.make, maker) for maker in units.makers}
            overrides[units.taker] = functools.partial(choice.take, units.taker)
        return overrides

    def calibrate(self, context: CalibrationContext) -> Fit:
        """Train a predictor of which units add more to their layer's output than the median unit does."""
        all_units = {(layer, kind): units for layer, kind, units, _ in self._units(context)}
        inputs: dict[object, list[Tensor]] = defaultdict(list)
        labels: dict[object, list[Tensor]] = defaultdict(list)

        def record_input(key: tuple[int, str], _: object, arguments: tuple[Tensor]) -> None:
            inputs[key].append(codec.saturate(context.some_tokens(arguments[0]), torch.float16))

        def record_labels(key: tuple[int, str], _: object, arguments: tuple[Tensor]) -> None:
            lengths = contributions(all_units[key], context.some_tokens(arguments[0]))
            labels[key].append(lengths > lengths.median(1, keepdim=True).values)

        def hooks() -> Iterator[Any]:
            for key, units in all_units.items():
                yield units.makers[0].register_forward_pre_hook(functools.partial(record_input, key))
                yield units.taker.register_forward_pre_hook(functools.partial(record_labels, key))

        with hooked(hooks()):
            for passage in context.counted(context.passages, end=0.5):
                context.run(passage)
        fit: Fit = defaultdict(dict)
        for layer, kind in context.counted(all_units, begin=0.5):
            hidden, matters = torch.cat(inputs.pop((layer, kind))).float(), torch.cat(labels.pop((layer, kind)))
            fit[layer] |= {f"{kind}_{name}": tensor for name, tensor in _train(context, hidden, matters).items()}
        return fit


class _Choice:
    """One predictor's choice in one pass. It computes only the chosen units' rows and columns of their matrices."""

    def __init__(self, predictor: _Predictor, batch: RoutableBatch) -> None:
        self._predictor, self._batch = predictor, batch
        self._chosen: Tensor | None = None

    def _channels(self, chosen: Tensor, total: int) -> Tensor:
        size = total // self._predictor.units.count
        return chosen if size == 1 else (chosen[:, None] * size + torch.arange(size, device=chosen.device)).flatten()

    def _choose(self, hidden: Tensor) -> Tensor:
        predictor = self._predictor
        chosen = predictor.choose(hidden)
        if predictor.kind == "heads":
            is_chosen = np.zeros((len(chosen), predictor.units.count), bool)
            np.put_along_axis(is_chosen, chosen.cpu().numpy(), True, axis=1)
            self._batch.select_heads(predictor.layer, is_chosen)
        return chosen

    def make(self, module: torch.nn.Linear, _: Callable[..., Tensor], hidden: Tensor) -> Tensor:
        """Stand in for a linear layer that makes the units. Those that are not chosen are zero."""
        tokens = hidden.flatten(0, -2)
        if self._chosen is None:
            self._chosen = self._choose(tokens)
        output = tokens.new_zeros(len(tokens), module.out_features)
        for row, token, chosen in zip(output, tokens, self._chosen, strict=True):
            channels = self._channels(chosen, module.out_features)
            made = narrow.product(module, token, module.weight.index_select(0, channels))
            row[channels] = (made if module.bias is None else made + module.bias[channels]).to(row.dtype)
        return output.view(*hidden.shape[:-1], -1)

    def take(self, module: torch.nn.Linear, _: Callable[..., Tensor], units: Tensor) -> Tensor:
        """Stand in for the linear layer whose input is the units."""
        assert self._chosen is not None
        rows = []
        for token, chosen in zip(units.flatten(0, -2), self._chosen, strict=True):
            channels = self._channels(chosen, module.in_features)
            columns = module.weight.gather(1, channels.expand(module.out_features, -1))
            rows.append(narrow.product(module, token[channels], columns))
        output = torch.stack(rows).view(*units.shape[:-1], -1)
        return output if module.bias is None else output + module.bias


def contributions(units: Units, taken: Tensor) -> Tensor:
    """Return [tokens, units]: the length of what each unit adds to the layer's output, from the taker's input."""
    columns = units.taker.weight.float().unflatten(1, (units.count, -1))
    if columns.shape[2] == 1:
        return torch.mul(taken.abs(), columns[..., 0].square().sum(0).sqrt())
    by_unit = taken.unflatten(1, (units.count, -1)).transpose(0, 1)
    return torch.sum(by_unit @ torch.einsum("oua,oub->uab", columns, columns) * by_unit, 2).clamp(min=0).sqrt().T


def _train(context: CalibrationContext, hidden: Tensor, labels: Tensor) -> dict[str, Tensor]:
    """Return a predictor's tensors, and as `rates` how often each unit mattered, which a static choice would go by."""
    mean, rates, rank = hidden.mean(0), labels.float().mean(0), min(_RANK, labels.shape[1], hidden.shape[1])
    scale = 1 / (spread_of(hidden - mean) * math.sqrt(hidden.shape[1]))
    scaled, inner = (hidden - mean) * scale, context.normal(hidden.shape[1], rank, device=hidden.device)
    outer, bias = hidden.new_zeros(rank, labels.shape[1]), rates.logit(1e-3)

    def loss_at(step: int) -> Tensor:
        rows = torch.randint(len(hidden), (_BATCH,), generator=context.random).to(hidden.device)
        logits = scaled[rows] @ inner @ (outer / rank) + bias
        return functional.binary_cross_entropy_with_logits(logits, labels[rows].float())

    descend([inner, outer], loss_at, _STEPS, _RATE)
    inner, outer = inner * scale.T, outer / rank
    return {"inner": inner, "outer": outer, "bias": bias - mean @ inner @ outer, "rates": rates}
