"""Routes a model's attention to kvfold's caches, through transformers' own registries.

transformers hands neither the mask function nor the attention function the cache. It does pass on what the cache
returns: a length to the first and the keys to the second. A kvfold cache tags both. Anything untagged is from an
ordinary cache, and goes to the implementation that the model had before.
"""

import functools
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from numpy.typing import NDArray
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.cache_utils import CacheLayerMixin
from transformers.masking_utils import causal_mask_function

from kvfold.kernels.backend import NativeAttend
from kvfold.models.forward_context import ModuleInputs, ModuleOverrides, forward_context
from kvfold.models.recurrent import RecurrentPass
from kvfold.utils.errors import InputError, UnsupportedModelError

# transformers gives special handling to any name that contains "sdpa".
_NAMES = {"eager": "kvfold_eager", "sdpa": "kvfold_fused"}
_TAG = "_kvfold_source"
MASK_DTYPE = torch.int32
"""kvfold's masks are placeholders that hold their sliding window. No stock mask has this dtype."""

_STOCK_ATTENTION, _STOCK_MASKS = AttentionInterface(), AttentionMaskInterface()


@dataclass(frozen=True)
class PassShape:
    """What the mask function learns about a forward pass."""

    rows: int
    count: int
    attention_mask: Tensor | None
    """Boolean [rows, history and new tokens], if the caller gave one."""


@dataclass(frozen=True)
class AttentionCall:
    layer: int
    """The layer whose keys and values these are. Later layers may read them too."""
    module: torch.nn.Module
    queries: Tensor
    keys: Tensor
    values: Tensor
    mask: Any
    options: dict[str, Any]
    inputs: ModuleInputs | None = None
    """What the attention module itself was called with, if `inputs.py` listens to it."""
    expanded: tuple[Tensor, Tensor] | None = None
    """In MLA, the per-head keys and values that the model made of `keys` (the rotary part) and `values` (latents)."""

    @property
    def scale(self) -> float:
        scaling = self.options.get("scaling")
        return float(self.queries.shape[-1] ** -0.5 if scaling is None else scaling)

    @property
    def softcap(self) -> float:
        return float(self.options.get("softcap") or 0.0)

    @property
    def sink_logits(self) -> Tensor | None:
        sinks: Tensor | None = self.options.get("s_aux")
        return None if sinks is None else sinks.detach()

    @property
    def positions(self) -> Tensor | None:
        """The position ids [rows or 1, tokens], or None if the model does not pass them on."""
        positions: Tensor | None = self.options.get("position_ids")
        return positions if positions is not None and positions.shape[1:] == self.keys.shape[2:3] else None

    def check(self) -> None:
        """Raise `InputError` if the call asks for dropout or for the attention weights."""
        if self.options.get("dropout"):
            raise InputError("The model is in training mode, with attention dropout. Call model.eval() first.")
        if self.options.get("output_attentions"):
            raise InputError("kvfold never forms the attention weights. Use an ordinary cache for output_attentions.")


@dataclass
class LayerGroup:
    """Layers that the native decoder attends in by itself, and the arrays that it fills with their new tokens.

    Each is float32 [rows, layers, heads, tokens, ...].
    """

    attend: NativeAttend
    layers: list[int]
    keys: NDArray[np.float32]
    values: NDArray[np.float32]
    peak_range: NDArray[np.float32]
    """The least and the greatest peak magnitude of any new key or value. The decoder widens this range."""
    queries: NDArray[np.float32] | None = None
    log_sum_exp: NDArray[np.float32] | None = None


@dataclass
class Segment:
    """One KV cache's tokens in a call of the native decoder. It has either `groups` for all layers, or `attend`."""

    rows: int
    tokens: int
    groups: Sequence[LayerGroup] = ()
    attend: Callable[[AttentionCall], Tensor] | None = None
    positions: Tensor | None = None
    """The position ids for `attend`'s calls."""


NativeRun = Callable[[list[Segment]], Any]


class _TaggedLength(int):
    cache: "AttendingCache"


class AttendingCache(transformers.Cache, ABC):
    """A transformers cache that does the attention itself."""

    def __init__(self, windows: list[int], *, may_be_latent: bool = False) -> None:
        super().__init__(layers=[_Layer(window) for window in windows])
        self._may_be_latent = may_be_latent
        self.announced: PassShape | None = None
        self.recurrent = RecurrentPass({})

    @abstractmethod
    def attend(self, call: AttentionCall) -> Tensor:
        """Return [rows, tokens, query heads, value head_dim]."""

    def announce(self, tokens: PassShape) -> None:
        """Called before the first layer of each forward pass, once for each kind of mask."""
        self.announced = tokens

    def enter_decoder(self, positions: Tensor | None) -> None:
        """Called before the decoder."""

    def leave_decoder(self) -> None:
        """Called after the decoder, unless it has failed."""

    def module_overrides(self) -> ModuleOverrides:
        """Return the overrides for the forward pass under way. See `module_overrides.py`."""
        return {}

    @property
    def native_kernel(self) -> str | None:
        """The kernel for the native decoder, or None if this pass needs the model's own modules."""
        return None

    def run_natively(self, first_attention: torch.nn.Module, layers: int, positions: Tensor, run: NativeRun) -> Any:
        """Take an announced pass through `run` and return its result, or None if the cache is another model's."""

    def recurrent_pass(self) -> RecurrentPass:
        return self.recurrent

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_pass().read(f"{layer_idx}.conv.{state_idx}")

    def update_conv_state(self, conv_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any) -> Tensor:
        size = kwargs.get("conv_kernel_size") or conv_states.shape[-1]
        return self.recurrent_pass().convolve(f"{layer_idx}.conv.{state_idx}", conv_states, size)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        return self.recurrent_pass().read(f"{layer_idx}.recurrent.{state_idx}")

    def update_recurrent_state(
        self, recurrent_states: Tensor, layer_idx: int, state_idx: int = 0, **kwargs: Any
    ) -> Tensor:
        return self.recurrent_pass().write(f"{layer_idx}.recurrent.{state_idx}", recurrent_states)

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return self.recurrent_pass().steps_wanted

    def is_recording_past(self, layer_idx: int = 0) -> bool:
        return False

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self.recurrent_pass().has_begun

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """The cache counts its tokens itself."""

    def get_mask_sizes(self, query_length: int, layer_idx: int = 0) -> tuple[int, int]:
        if torch.compiler.is_compiling():
            _refuse_compilation()
        length = _TaggedLength(self.get_seq_length() + query_length)
        length.cache = self
        return length, 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Stores nothing yet: the tokens are stored once they have been attended to."""
        if self.announced is None:
            raise InputError(
                "This forward pass does not go through kvfold's attention. Use the cache with the model that it was "
                "built for, give a 2-D attention_mask or none, and build a new cache after set_attn_implementation()."
            )
        setattr(key_states, _TAG, (self, layer_idx))
        if self._may_be_latent:  # then the model expands these, and the tag is lost
            forward_context.latent = weakref.ref(self), layer_idx, key_states, value_states
        return key_states, value_states


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _refuse_compilation() -> None:
    raise InputError("A kvfold cache does not work under torch.compile. Call the model that was not compiled.")


class _Layer(CacheLayerMixin):
    """Only tells transformers what kind of layer this is. The cache holds the state of all layers together."""

    is_croppable = True
    supports_early_init = False

    def __init__(self, window: int) -> None:
        super().__init__()
        self.is_sliding = window > 0
        self._window = window

    def get_max_length(self) -> int:
        return self._window or -1

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise InputError("The layers of a kvfold cache hold no tensors of their own. Call the cache's methods instead.")

    lazy_initialization = update = get_mask_sizes = get_seq_length = _refuse


def route(model: PreTrainedModel) -> str:
    """Route the decoder's attention through this module, and return the previous implementation's name."""
    before = str(model.config._attn_implementation)
    if before in _NAMES.values():
        return before
    stock = before if before in _NAMES else "sdpa" if model._supports_sdpa else "eager"
    if model._can_set_attn_implementation():
        model.set_attn_implementation(_NAMES[stock])
    if model.config._attn_implementation != _NAMES[stock]:
        raise UnsupportedModelError(
            f"kvfold cannot run {type(model).__name__}: it does not use transformers' attention interface."
        )
    if stock != before:
        warnings.warn(f"With ordinary caches, this model now uses {stock} attention instead of {before}.", stacklevel=4)
    return before


def is_routed(decoder: PreTrainedModel) -> bool:
    return decoder.config._attn_implementation in _NAMES.values()


def hook_decoder(decoder: torch.nn.Module) -> None:
    """Keep the forward context for the length of each pass. The hooks do nothing for other caches."""
    if _before_decoder not in decoder._forward_pre_hooks.values():
        decoder.register_forward_pre_hook(_before_decoder, with_kwargs=True)
        decoder.register_forward_hook(_after_decoder, with_kwargs=True, always_call=True)


def cache_among(arguments: tuple[Any, ...], options: dict[str, Any]) -> AttendingCache | None:
    if isinstance(cache := options.get("cache"), AttendingCache):
        return cache
    return next((value for value in (*arguments, *options.values()) if isinstance(value, AttendingCache)), None)


def _before_decoder(decoder: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
    if not torch.compiler.is_compiling() and (cache := cache_among(arguments, options)) is not None:
        forward_context.cache, forward_context.overrides = cache, None
        cache.enter_decoder(options.get("position_ids"))


def _after_decoder(
    decoder: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any], output: object
) -> None:
    if not torch.compiler.is_compiling() and (cache := cache_among(arguments, options)) is not None:
        forward_context.clear()
        if output is not None:
            cache.leave_decoder()


def eager_attention(forward: Callable[..., Any]) -> Callable[..., Any] | None:
    """Return the eager attention function that a module's `forward` calls. transformers keeps it in no registry."""
    while hasattr(forward, "__wrapped__"):
        forward = forward.__wrapped__
    names = [name for name in forward.__code__.co_names if "eager" in name and name in forward.__globals__]
    return forward.__globals__[names[0]] if names else None


def _attention(
    stock: str, module: torch.nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    latent = None if torch.compiler.is_compiling() else vars(forward_context).pop("latent", None)
    if source := getattr(key, _TAG, None):
        cache, layer = source
        inputs = vars(forward_context).pop("module_inputs", None)
        return cache.attend(AttentionCall(layer, module, query, key, value, attention_mask, options, inputs)), None
    if getattr(attention_mask, "dtype", None) == MASK_DTYPE:
        if not latent or not hasattr(module, "kv_b_proj"):
            raise UnsupportedModelError("it changes the cached keys before attention")
        reference, layer, latents, rotary = latent
        call = AttentionCall(layer, module, query, rotary, latents, attention_mask, options, None, (key, value))
        return reference().attend(call), None
    implementation = eager_attention(type(module).forward) if stock == "eager" else _STOCK_ATTENTION[stock]
    assert implementation is not None, "the probe refuses a model whose eager attention cannot be found"
    return implementation(module, query, key, value, attention_mask, **options)


def _mask(stock: str, **arguments: Any) -> Any:
    length, count = arguments["kv_length"], arguments["q_length"]
    if not isinstance(length, _TaggedLength):
        return _STOCK_MASKS[stock](**arguments)
    rows, window, device = arguments["batch_size"], arguments.get("local_size") or 0, arguments["device"]
    pattern = arguments["mask_function"]
    is_unused = arguments.get("local_size") == 0  # Qwen2-MoE makes a sliding mask even if no layer slides
    if count > 1 and pattern is not causal_mask_function and not is_unused:
        _check_pattern(pattern, rows, torch.arange(length - count, length, device=device), window)
    length.cache.announce(PassShape(rows, count, arguments.get("attention_mask")))
    return torch.full((rows, 1, count, 1), window, dtype=MASK_DTYPE, device=device)


def _check_pattern(pattern: Callable[..., Tensor], rows: int, queries: Tensor, window: int) -> None:
    """Refuse a mask that is neither causal nor a sliding window, by trying it at the edges of each query's range."""
    oldest = (queries + 1 - window).clamp(min=0) if window else torch.zeros_like(queries)
    keys = torch.stack([oldest - 1, oldest, queries, queries + 1], dim=1).clamp(0, int(queries[-1]))
    row = torch.arange(rows, device=queries.device).view(-1, 1, 1)
    expected = (keys >= oldest[:, None]) & (keys <= queries[:, None])
    if (pattern(row, torch.zeros_like(row), queries[None, :, None], keys[None]) != expected).any():
        raise UnsupportedModelError(
            "kvfold handles causal and sliding-window masks, and this pass has another pattern (such as image tokens "
            "that see each other)"
        )


for _stock, _name in _NAMES.items():
    AttentionInterface.register(_name, functools.partial(_attention, _stock))
    AttentionMaskInterface.register(_name, functools.partial(_mask, _stock))
