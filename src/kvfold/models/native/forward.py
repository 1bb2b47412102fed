"""Sends a pass with a kvfold cache to the native decoder, and any other pass to transformers' modules."""

import functools
import logging
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast
from transformers.utils.generic import ModelOutput

from kvfold.models.hf_attention import MASK_DTYPE, AttendingCache, PassShape
from kvfold.models.module_overrides import PassiveForward
from kvfold.models.native.families import FAMILIES, NotNativeError
from kvfold.models.native.snapshot import ModuleSnapshot
from kvfold.models.probe import find_decoder, find_models

if TYPE_CHECKING:
    from kvfold.models.native.decoder import NativeDecoder, NativeHead

_KNOWN_ARGUMENTS = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache", "use_cache"}

_log = logging.getLogger("kvfold")


def install_native_forward(model: torch.nn.Module, kernel: str) -> None:
    """Give a decoder of a known family a `NativeForward`, unless something else has replaced its `forward`."""
    decoder = find_decoder(model)
    if decoder.config.model_type in FAMILIES:
        forward = vars(decoder).setdefault("forward", NativeForward(decoder))
        if isinstance(forward, NativeForward):
            forward.native_decoder(kernel)


def is_intercepted() -> bool:
    """Whether something on this thread expects to see, or to change, each of the modules' operations."""
    return bool(_global_forward_hooks or _global_forward_pre_hooks or torch.is_autocast_enabled("cpu"))


class NativeForward(PassiveForward):
    """Stands for one decoder's `forward`. It refers to the decoder weakly, so that no cycle keeps the weights alive."""

    def __init__(self, decoder: torch.nn.Module) -> None:
        self._decoder = weakref.ref(decoder)
        self._built: tuple[str, ModuleSnapshot, object, NativeDecoder | None] | None = None
        self._has_passed_trial = False

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeForward, (self._decoder(),)

    @property
    def __wrapped__(self) -> Any:
        """The stock method, which is also where `inspect.signature` looks."""
        decoder: Any = self._decoder()
        return type(decoder).forward.__get__(decoder)

    def __call__(self, *positional: Any, **named: Any) -> Any:
        if not torch.compiler.is_compiling() and not positional and isinstance(named.get("cache"), AttendingCache):
            output = self._run_natively(named["cache"], named)
            if output is not None:
                return output
        decoder: Any = self._decoder()
        return type(decoder).forward(decoder, *positional, **named)

    def native_decoder(self, kernel: str) -> "NativeDecoder | None":
        """Return a native decoder for the modules as they are now, or None if they must run themselves."""
        decoder: Any = self._decoder()
        # The decoder's own attributes cannot be in the snapshot, as they hold this object.
        settings = type(decoder).forward, vars(decoder).get("embedding_multiplier")
        built = self._built
        if not built or (built[0], built[2]) != (kernel, settings) or not built[1].is_current():
            inner = (module for module in decoder.modules() if module is not decoder)
            snapshot = ModuleSnapshot(inner, [decoder._modules, vars(decoder.config)])
            built = self._built = kernel, snapshot, settings, self._build(decoder, kernel)
        return built[3]

    def _build(self, decoder: Any, kernel: str) -> "NativeDecoder | None":
        from kvfold.models.native.decoder import NativeDecoder  # which needs the compiled module

        try:
            native = NativeDecoder(decoder, kernel)
            if not self._has_passed_trial:
                with torch.autocast("cpu", enabled=False):
                    native.check_against(lambda **inputs: self.__wrapped__(**inputs, return_dict=True)[0])
                self._has_passed_trial = True
        except NotNativeError as reason:
            _log.info("The model runs on transformers' modules, because %s.", reason)
            return None
        return native

    def _run_natively(self, cache: AttendingCache, arguments: dict[str, Any]) -> ModelOutput | None:
        ids, embeddings = arguments.get("input_ids"), arguments.get("inputs_embeds")
        inputs = ids if embeddings is None else embeddings
        if not cache.native_kernel or is_intercepted() or not self._is_plain_call(arguments, ids, embeddings):
            return None
        if not (native := self.native_decoder(cache.native_kernel)):
            return None
        assert self._built is not None
        assert inputs is not None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in [inputs, *self._built[1].plain_weights]):
            return None
        rows, count = inputs.shape[:2]
        if (positions := arguments.get("position_ids")) is None:
            positions = torch.arange(seen := cache.get_seq_length(), seen + count)[None]
        if positions.shape not in ((1, count), (rows, count)) or positions.is_floating_point():
            return None
        # A dict holds masks from kvfold's mask function, which has already announced the pass.
        if not isinstance(mask := arguments.get("attention_mask"), dict):
            cache.announce(PassShape(rows, count, None if mask is None else mask.bool()))
        flat_inputs = inputs.detach().numpy().reshape(rows * count, *inputs.shape[2:])
        flat_positions = positions.numpy().repeat(rows // len(positions), 0).reshape(-1)
        run = functools.partial(native.forward, inputs=flat_inputs, positions=flat_positions)
        if (hidden := cache.run_natively(native.first_attention, native.layer_count, positions, run)) is None:
            return None
        last_hidden_state: Any = torch.from_numpy(hidden.reshape(rows, count, -1))
        kind: Any = (
            MoeModelOutputWithPast
            if native.family.has_experts or native.family.has_shared_mlp
            else BaseModelOutputWithPast
        )
        output: ModelOutput = kind(last_hidden_state=last_hidden_state, cache=cache)
        return output

    def _is_plain_call(self, arguments: dict[str, Any], ids: Any, embeddings: Any) -> bool:
        """Whether the native decoder handles these arguments. transformers takes all others, and raises its errors."""
        decoder: Any = self._decoder()
        others = (arguments[name] for name in arguments.keys() - _KNOWN_ARGUMENTS - {"return_dict"})
        config, mask = vars(decoder.config), arguments.get("attention_mask")
        if any(value is not None and value is not False for value in others):
            return False
        if config.get("output_hidden_states") or config.get("output_router_logits"):
            return False
        if not (arguments.get("return_dict", True) and config.get("return_dict", True)):
            return False
        if isinstance(mask, dict):
            is_known_mask = all(getattr(part, "dtype", None) == MASK_DTYPE for part in mask.values())
        else:
            is_known_mask = mask is None or (type(mask) is Tensor and mask.ndim == 2)
        if embeddings is None:
            return is_known_mask and _is_plain(ids, 2, (torch.int64, torch.int32))
        return is_known_mask and ids is None and _is_plain(embeddings, 3, (torch.float32,))


def _is_plain(tensor: Any, axes: int, dtypes: tuple[torch.dtype, ...]) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.is_cpu
        and tensor.ndim == axes
        and tensor.dtype in dtypes
        and tensor.numel() > 0
    )


class NativeModel:
    """The decoder and the head together, for a caller that needs only logits and so can skip the model's `forward`."""

    def __init__(self, model: torch.nn.Module, kernel: str) -> None:
        self._model, self._decoder_module, self._kernel = model, find_decoder(model), kernel
        self._snapshot: ModuleSnapshot | None = None
        self._has_passed_trial = False
        self.decoder: NativeDecoder | None = None
        self.head: NativeHead | None = None
        """None unless both can run natively."""
        self.refresh()

    def refresh(self) -> None:
        """Rebuild the decoder and the head if the model has changed."""
        forward = vars(self._decoder_module).get("forward")
        self.decoder = forward.native_decoder(self._kernel) if isinstance(forward, NativeForward) else None
        if not self.decoder:
            self.head = self._snapshot = None
        elif not (self._snapshot and self._snapshot.is_current()):
            whole = find_models(self._model)[0]
            outer = [self._model, self._decoder_module, *filter(None, [whole.get_output_embeddings()])]
            self._snapshot, self.head = ModuleSnapshot(outer, [vars(whole.config)]), self._build_head(self.decoder)

    def _build_head(self, decoder: "NativeDecoder") -> "NativeHead | None":
        from kvfold.models.native.decoder import NativeHead

        try:
            head = NativeHead(self._model, self._decoder_module)
            if not self._has_passed_trial:
                with torch.autocast("cpu", enabled=False):
                    decoder.check_against(lambda **inputs: self._model(**inputs, return_dict=True).logits, head)
                self._has_passed_trial = True
        except NotNativeError as reason:
            _log.info("The model's head runs in PyTorch, because %s.", reason)
            return None
        return head
