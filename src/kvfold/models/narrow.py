"""Holds a float32 model's linear weights in the 16 bits that they came in, which halves what a decode step reads."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvfold.errors import SlowKernelWarning
from kvfold.kernels.choice import choose_kernel

_HALVES = torch.bfloat16, torch.float16
_BLOCK = 16
_MOST_FEATURES = 1 << 20
_TRIAL_TOLERANCE = 1e-3  # of the largest logit; an activation rounded to bfloat16 costs several times that

_this_thread = threading.local()


class NarrowLinear(torch.nn.Linear):
    """Computes in its input's dtype, whatever that of its weight."""

    multiply: Callable[[Tensor, Tensor], Tensor]
    tied: torch.nn.Parameter | None
    """The embeddings that its weight is a copy of."""
    _tied_version = -1

    def _follow(self, tied: torch.nn.Parameter) -> None:
        """Ties the layer again if the embeddings have been edited."""
        if tied.is_inference() or tied._version == self._tied_version or torch.compiler.is_compiling():
            return
        self._tied_version = tied._version
        if self.weight.shape == tied.shape and not all(map(_are_equal, self.weight.split(1024), tied.split(1024))):
            self.weight = tied

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        given = state_dict.get(f"{prefix}weight")
        if isinstance(given, Tensor) and given.dtype == torch.float32 and not _are_equal(given.to(self.weight), given):
            self.weight = self.tied if self.tied is not None else torch.nn.Parameter(self.weight.float(), False)
        super()._load_from_state_dict(state_dict, prefix, *others)

    def forward(self, input: Tensor) -> Tensor:
        if self.tied is not None:
            self._follow(self.tied)
        weight, bias = self._parameters["weight"], self._parameters["bias"]  # faster than attributes
        assert weight is not None
        is_native = (
            input.dtype is torch.float32
            and weight.dtype in _HALVES
            and input.is_cpu
            and input.shape[-1] == weight.shape[1]
            and not (torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad))
            and not (torch.compiler.is_compiling() or torch.is_autocast_enabled("cpu") or torch._C._is_tracing())
        )
        if not is_native:
            return functional.linear(input, weight.to(input.dtype), bias)
        wrapper = vars(_this_thread).get("wrapper")
        output: Tensor = wrapper(self.multiply, input, weight) if wrapper else self.multiply(input, weight)
        return output if bias is None else output.add_(bias)


def _are_equal(narrow: Tensor, wide: Tensor) -> bool:
    return torch.equal(narrow.to(wide), wide)


@contextlib.contextmanager
def multiplying_with(wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """It gets this thread's native products, which PyTorch's dispatcher never sees: the function and its operands."""
    _this_thread.wrapper = wrapper
    try:
        yield
    finally:
        del _this_thread.wrapper


def product(layer: torch.nn.Linear, numbers: Tensor, part: Tensor) -> Tensor:
    """What the layer would give, without its bias, if this part of its weight were all."""
    is_native = (
        isinstance(layer, NarrowLinear) and numbers.is_cpu and numbers.dtype == torch.float32 and part.dtype in _HALVES
    )
    if is_native and not numbers.requires_grad and all(size % _BLOCK == 0 for size in part.shape):
        return vars(layer)["multiply"](numbers, part)  # type: ignore[no-any-return]
    return functional.linear(numbers, part.to(numbers.dtype))


def narrow_weights(model: torch.nn.Module) -> None:
    """In place, for each linear layer that loses nothing by it. Tied embeddings keep their own float32 copy."""
    multiply = choose_kernel(torch.device("cpu")).multiply
    # Latent attention multiplies by that one's weight itself.
    layers = [own for name, own in model.named_modules() if _is_narrowable(own) and not name.endswith("kv_b_proj")]
    if not multiply or not layers:
        return
    expected, narrowed = _trial(model), []
    embeddings = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for layer in layers:
        assert isinstance(layer, torch.nn.Linear)
        wide = layer.weight
        candidates = (wide.detach().to(dtype).contiguous() for dtype in _HALVES)
        if (narrow := next((own for own in candidates if _are_equal(own, wide)), None)) is not None:
            narrowed.append((layer, wide if id(wide) in embeddings else None))
            layer.__class__, layer.weight = NarrowLinear, torch.nn.Parameter(narrow, requires_grad=False)
            vars(layer).update(multiply=multiply, tied=narrowed[-1][1])
    try:
        if not narrowed or (_trial(model) - expected).abs().max() <= _TRIAL_TOLERANCE * expected.abs().max():
            return
    except RuntimeError:  # it multiplies by a layer's weight itself
        pass
    for layer, tied in narrowed:
        layer.weight = torch.nn.Parameter(layer.weight.float(), requires_grad=False) if tied is None else tied
        layer.__class__ = torch.nn.Linear
        del layer.multiply, layer.tied
    warnings.warn(
        f"{type(model).__name__} depends on the dtype of its weights, so they stay in float32, which is slower.",
        SlowKernelWarning,
        stacklevel=2,
    )


def narrowed_weights(model: torch.nn.Module) -> set[int]:
    """The ids of the weights that stand for float32 ones."""
    if next(model.parameters()).dtype != torch.float32:  # the whole model has been cast since
        return set()
    return {id(module.weight) for module in model.modules() if isinstance(module, NarrowLinear)}


def distinct_weights(model: torch.nn.Module) -> list[Tensor]:
    """The parameters that the model had before it was narrowed."""
    heads = (own for own in model.modules() if isinstance(own, NarrowLinear) and own.tied is not None)
    copies = {id(own.weight) for own in heads if own.weight is not own.tied}
    return [weight for weight in model.parameters() if id(weight) not in copies]


def _is_narrowable(module: torch.nn.Module) -> bool:
    return (
        type(module) is torch.nn.Linear
        and type(module.weight) is torch.nn.Parameter
        and module.weight.dtype == torch.float32
        and module.weight.is_cpu
        and can_narrow(module.weight.shape, _HALVES[0])
    )


def can_narrow(shape: Sequence[int], dtype: torch.dtype) -> bool:
    return dtype in _HALVES and all(0 < size <= _MOST_FEATURES and size % _BLOCK == 0 for size in shape)


@torch.no_grad()
def _trial(model: torch.nn.Module) -> Tensor:
    logits: Tensor = model(torch.arange(1, 5)[None], use_cache=False).logits
    return logits


def stored(tensor: Tensor) -> Tensor:
    """Return the plain tensor that holds a weight's bytes."""
    return getattr(tensor, "stored", tensor)
