"""Learns what a model asks of its cache by watching one tiny forward pass."""

import contextlib
import math
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import get_layer_types_and_kwargs

from kvfold.models.configs import rope_settings, scaled_length
from kvfold.models.hf_attention import MASK_DTYPE, AttendingCache, AttentionCall, eager_attention, hook_decoder, route
from kvfold.models.latent import check_absorbable
from kvfold.models.recurrent import RecurrentPass, States, StateShape
from kvfold.paging.layout import MAX_WIDTH, HeadShape
from kvfold.utils.errors import UnsupportedModelError

_RECURRENT_LAYERS = {"linear_attention", "conv"}
_HYBRID_LAYERS = {"hybrid", "hybrid_sliding"}
_KNOWN_LAYERS = {"full_attention", "sliding_attention", "dummy"} | _RECURRENT_LAYERS | _HYBRID_LAYERS
_KNOWN_TENSORS = {"position_ids", "s_aux", "scaling"}
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PROBE_TOKENS = 3
_ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class LayerShape:
    """Layers with equal shapes are planned and stored together."""

    head: HeadShape
    kv_heads: int
    window: int
    device: torch.device
    group: int
    """Query heads for each KV head."""
    softcap: float
    has_sinks: bool = False
    is_latent: bool = False
    """Whether this is MLA: the one KV head's key is only the rotary part, and its value is the latent."""

    @property
    def query_head_dim(self) -> int:
        """A query's head_dim, padded as kernels take it."""
        return sum(self.head.padded_widths[: 1 + self.is_latent])


@dataclass(frozen=True)
class ModelSpec:
    layers: dict[int, LayerShape]
    """The layers that cache keys and values, by their index in the model."""
    windows: list[int]
    """The sliding window of every layer, or 0 for none."""
    readers: dict[int, int]
    """How many attention calls read each caching layer in a forward pass: several if layers share their KV."""
    first_attention: weakref.ref[torch.nn.Module]
    """Tells this model from others."""
    embedder: weakref.ref[torch.nn.Module]
    """The innermost transformers model that a forward pass calls with token ids."""
    context_length: int | None
    restart_length: int | None
    """Past this length, the model's `generate` replaces any cache that is truthy."""
    needs_restart: bool
    """Whether `generate` has reason to replace the cache, because the keys change there."""
    rotary_limit: int | None
    """The length past which the rotary frequencies change, if they depend on the length."""
    latents: dict[int, tuple[weakref.ref[torch.nn.Module], int]]
    """For each layer with latent attention: its module, and the channels of a query that have no rotary embedding."""
    states: dict[str, StateShape]
    """The states of a hybrid's recurrent layers."""
    scan_forgets: bool
    """Whether the recurrent layers use their cached state only in single-token passes, as Mamba-1's do."""

    def has_long_rope(self, length: int) -> bool:
        """Whether a pass that reaches this length gets a `longrope` model's long frequencies."""
        return self.needs_restart and length > (self.rotary_limit or length)

    def has_dynamic_rope(self, length: int) -> bool:
        """Whether a pass that reaches this length gets rotary frequencies that no other length has."""
        return not self.needs_restart and length > (self.rotary_limit or length)

    @cached_property
    def state_bytes(self) -> int:
        """The bytes of one row's recurrent states."""
        return sum(state.nbytes for state in self.states.values())

    @cached_property
    def alike(self) -> Counter[LayerShape]:
        return Counter(self.layers.values())

    @cached_property
    def devices(self) -> set[torch.device]:
        return {shape.device for shape in self.layers.values()}

    @cached_property
    def is_on_gpu(self) -> bool:
        return any(device.type == "cuda" for device in self.devices)


_specs: weakref.WeakKeyDictionary[PreTrainedModel, tuple[object, ModelSpec]] = weakref.WeakKeyDictionary()


def describe(model: object) -> ModelSpec:
    """Return the model's spec, and route its attention to kvfold.

    Raises `UnsupportedModelError`, and then leaves the model as it was.
    """
    whole, decoder = find_models(model)
    if whole.config.is_encoder_decoder:
        raise _refusal(whole, "it is an encoder-decoder model")
    before = route(decoder)
    state = _state_of(whole)
    if whole not in _specs or _specs[whole][0] != state:
        try:
            _specs[whole] = state, _probe(whole, decoder.config)
        except BaseException:
            decoder.set_attn_implementation(before)
            raise
    hook_decoder(find_decoder(whole))
    return _specs[whole][1]


def find_models(model: object) -> tuple[PreTrainedModel, PreTrainedModel]:
    """Return the transformers model inside any wrappers, and its text decoder."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    models = [module for module in modules if isinstance(module, PreTrainedModel)]
    if not models:
        raise UnsupportedModelError(
            f"kvfold.Cache takes a loaded transformers model, not {type(model).__name__}. "
            "Load one with AutoModelForCausalLM.from_pretrained()."
        )
    text_config = models[0].config.get_text_config(decoder=True)
    return models[0], next((inner for inner in models if inner.config is text_config), models[0])


def find_decoder(model: object) -> Any:
    """Return the module that calls the text decoder's layers."""
    base = find_models(model)[1].base_model
    return getattr(base, "decoder", base)


def name_of(model: torch.nn.Module) -> str:
    return find_models(model)[0].name_or_path or type(model).__name__


def context_length(config: PreTrainedConfig) -> int | None:
    """Return how many positions the model is made for, or None if its configuration does not say."""
    config = config.get_text_config(decoder=True)
    return scaled_length(getattr(config, "max_position_embeddings", None), vars(config))


def _state_of(model: PreTrainedModel) -> object:
    """Return all that could change what the probe sees."""
    placements = [(parameter.dtype, parameter.device) for parameter in model.parameters()]
    autocast = torch.is_autocast_enabled(model.device.type) if model.device.type != "meta" else False
    return placements, autocast, repr(vars(model.config))


def _refusal(model: PreTrainedModel, reason: object) -> UnsupportedModelError:
    return UnsupportedModelError(f"kvfold cannot run {type(model).__name__}: {reason}.")


def _probe(model: PreTrainedModel, config: PreTrainedConfig) -> ModelSpec:
    kinds, stock_options = get_layer_types_and_kwargs(config)
    if unknown := sorted(set(kinds) - _KNOWN_LAYERS):
        raise _refusal(model, f"it has {' and '.join(unknown)} layers, which kvfold does not handle")
    if set(kinds) <= _RECURRENT_LAYERS | {"dummy"}:
        raise _refusal(model, "it has no attention layer, and so no KV cache")
    if getattr(config, "output_attentions", False):
        raise _refusal(model, "its configuration sets output_attentions, and kvfold never forms the attention weights")
    if model.device.type == "meta":
        raise _refusal(model, "its weights are on the meta device")
    try:
        ids = torch.ones(1, _PROBE_TOKENS, dtype=torch.long, device=model.device)
        with _noting_embedders(model) as embedders:
            watcher = _watched(model, len(kinds), RecurrentPass({}), input_ids=ids)
        calls, states = watcher.calls, watcher.recurrent.without(0)
        layers = _layer_shapes(calls)
        recurrent = {index for index, kind in enumerate(kinds) if kind in _RECURRENT_LAYERS | _HYBRID_LAYERS}
        stateful = {int(name.partition(".")[0]) for name in states}
        if recurrent != stateful or any(len(state) != 1 for state in states.values()):
            raise UnsupportedModelError("its recurrent layers keep their states in a way of their own")
        scan_forgets = _forgets(model, len(kinds), ids, states, is_stepwise=False)
        if scan_forgets and _forgets(model, len(kinds), ids, states, is_stepwise=True):
            raise UnsupportedModelError("its recurrent layers cannot go on from a state with several tokens")
    except UnsupportedModelError as error:
        raise _refusal(model, error) from None
    except (TypeError, ValueError, AttributeError, IndexError, KeyError, RuntimeError) as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
        raise _refusal(model, f"a trial forward pass with a cache failed ({cause})") from error
    for index, options in enumerate(stock_options):
        window = options.get("sliding_window")
        if window and index in layers and not layers[index].window and window < (context_length(config) or math.inf):
            raise _refusal(
                model,
                f"its configuration has a sliding window of {window} that its mask ignores and the stock cache obeys. "
                "Set config.sliding_window to None for full attention",
            )
    ropes = {rope.get("rope_type"): rope for rope in rope_settings(vars(config))}
    restart = ropes.get("longrope", {}).get(_ORIGINAL_LENGTH) or getattr(config, _ORIGINAL_LENGTH, None)
    varies = bool(ropes.keys() & {"longrope", "dynamic"})
    return ModelSpec(
        layers,
        [layers[index].window if index in layers else 0 for index in range(max(len(kinds), max(layers) + 1))],
        dict(Counter(call.layer for call in calls)),
        weakref.ref(calls[0].module),
        weakref.ref(embedders[-1]),
        context_length(config),
        restart,
        "longrope" in ropes,
        (restart if "longrope" in ropes and restart else config.max_position_embeddings) if varies else None,
        {
            call.layer: (weakref.ref(call.module), call.queries.shape[-1] - call.keys.shape[-1])
            for call in calls
            if call.expanded
        },
        {name: StateShape(tuple(state.shape[1:]), state.dtype, state.device) for name, state in states.items()},
        scan_forgets,
    )


@contextlib.contextmanager
def _noting_embedders(model: PreTrainedModel) -> Iterator[list[torch.nn.Module]]:
    embedders: list[torch.nn.Module] = []

    def note(module: torch.nn.Module, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        if options.get("input_ids", arguments[0] if arguments else None) is not None:
            embedders.append(module)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, PreTrainedModel):
                hooks.enter_context(module.register_forward_pre_hook(note, with_kwargs=True))
        yield embedders


def _forgets(model: PreTrainedModel, layers: int, ids: Tensor, states: States, *, is_stepwise: bool) -> bool:
    """Whether a forward pass of several tokens ignores the recurrent state that it starts from."""
    if (name := next((key for key in states if ".recurrent." in key), None)) is None:
        return False
    perturbed = RecurrentPass(states | {name: states[name] + 1000}, ids.shape[1], is_stepwise=is_stepwise)
    same = RecurrentPass(states, ids.shape[1], is_stepwise=is_stepwise)
    for recurrent in (same, perturbed):
        _watched(model, layers, recurrent, input_ids=ids)
    return torch.equal(same.without(0)[name], perturbed.without(0)[name])


def watch(model: PreTrainedModel, layers: int, **inputs: Tensor) -> list[AttentionCall]:
    """Return the attention calls of a forward pass in which every token attends only to itself."""
    return _watched(model, layers, RecurrentPass({}), **inputs).calls


def _watched(model: PreTrainedModel, layers: int, states: RecurrentPass, **inputs: Tensor) -> "_Watcher":
    watcher = _Watcher(layers)
    watcher.recurrent = states
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False  # so that dropout draws no random numbers
        with torch.no_grad():
            model(**inputs, cache=watcher, use_cache=True)
    finally:
        for module, training in modes:
            module.training = training
    if not watcher.calls or set(watcher.cached) != {call.layer for call in watcher.calls}:
        raise UnsupportedModelError("it does not pass cached keys and values to its attention")
    return watcher


class _Watcher(AttendingCache):
    def __init__(self, layers: int) -> None:
        super().__init__([0] * layers, may_be_latent=True)
        self.cached: dict[int, Tensor] = {}
        self.calls: list[AttentionCall] = []

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        if self.announced is None:
            raise UnsupportedModelError("it builds its attention mask itself")
        if layer_idx in self.cached:
            raise UnsupportedModelError("it caches a layer twice in one pass")
        self.cached[layer_idx] = value_states
        return super().update(key_states, value_states, layer_idx)

    def attend(self, call: AttentionCall) -> Tensor:
        if not call.expanded and call.values is not self.cached[call.layer]:
            raise UnsupportedModelError("it changes the cached values before attention")
        self.calls.append(call)
        values = (call.expanded[1] if call.expanded else call.values)[:, :, -call.queries.shape[2] :]
        return values.repeat_interleave(call.queries.shape[1] // values.shape[1], dim=1).transpose(1, 2).contiguous()


def _layer_shapes(calls: list[AttentionCall]) -> dict[int, LayerShape]:
    layers: dict[int, LayerShape] = {}
    for call in calls:
        _check_call(call)
        dtype = str(torch.promote_types(call.keys.dtype, call.values.dtype)).removeprefix("torch.")
        head = HeadShape(call.keys.shape[-1], call.values.shape[-1], dtype)
        kv_heads, window = call.keys.shape[1], int(call.mask.flatten()[0])
        traits = call.softcap, call.sink_logits is not None, call.expanded is not None
        shape = LayerShape(head, kv_heads, window, call.keys.device, call.queries.shape[1] // kv_heads, *traits)
        if layers.setdefault(call.layer, shape) != shape:
            raise UnsupportedModelError("layers that share keys and values attend to them in different ways")
    return layers


def _check_call(call: AttentionCall) -> None:
    keys, values, options = call.keys, call.values, call.options
    if keys.dtype not in _DTYPES:
        raise UnsupportedModelError(f"its keys are {keys.dtype}; load it in float32, float16 or bfloat16")
    if keys.ndim != 4 or keys.shape[:3] != values.shape[:3] or keys.shape[2] != _PROBE_TOKENS:
        raise UnsupportedModelError("it does not cache one key and one value for each token and head")
    if max(keys.shape[-1], values.shape[-1]) > MAX_WIDTH:
        raise UnsupportedModelError(f"its heads are wider than {MAX_WIDTH} channels")
    if getattr(call.mask, "dtype", None) != MASK_DTYPE or call.mask.shape[1::2] != (1, 1):
        raise UnsupportedModelError("it changes the attention mask")
    if options.get("is_causal") is False or getattr(call.module, "is_causal", True) is False:
        raise UnsupportedModelError("its attention is not causal")
    if extra := [name for name, value in options.items() if isinstance(value, Tensor) and name not in _KNOWN_TENSORS]:
        raise UnsupportedModelError(f"its attention takes {' and '.join(extra)}")
    if call.expanded:
        check_absorbable(call)
    if eager_attention(type(call.module).forward) is None:
        raise UnsupportedModelError("it has no eager attention of the usual form")
