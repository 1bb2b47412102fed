"""Runs a model's layers in one call of csrc/decoder/decoder.cpp. `forward.py` decides when."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvfold.kernels import _native
from kvfold.kernels.cpu import spill_error
from kvfold.models.hf_attention import AttendingCache, AttentionCall, Segment, is_routed
from kvfold.models.native.families import FAMILIES, NotNativeError
from kvfold.models.native.weights import (
    attention_softcap,
    check_stock,
    check_stock_class,
    convert_decoder,
    convert_head,
)
from kvfold.models.weights.quantized import is_quantized
from kvfold.paging.indexing import Indices

Floats = NDArray[np.float32]

_VARYING_ROPES = "dynamic", "longrope"
_TRIAL_POSITIONS = 0, 3, 7
_TRIAL_TOLERANCE = 1e-3
# A last bit that differs can change how an activation is rounded to 8 bits. Real models grow that to a tenth.
_QUANTIZED_TOLERANCE = 0.25
_TRIALS = 3  # since in any one, two experts may be all but tied


class NativeDecoder:
    """A model's layers in C++. It is valid while their modules are unchanged, and may be called by many threads."""

    def __init__(self, decoder: Any, kernel: str) -> None:
        """Raise NotNativeError unless the modules are those of a known family, as transformers made them."""
        self.family = family = FAMILIES[decoder.config.model_type]
        if not is_routed(decoder):
            raise NotNativeError("its attention implementation has been changed")
        check_stock_class(type(decoder))
        check_stock(module for module in decoder.modules() if module is not decoder)
        try:
            self._rotary = decoder.rotary_emb
            self._rope_types: list[str | None] = self._rotary.layer_types if family.has_rope_per_layer_type else [None]
            self._has_varying_rope = any(name in str(self._rotary.rope_type) for name in _VARYING_ROPES)
            self._decoder = convert_decoder(decoder, family, kernel, self._rope_types)
        except (AttributeError, TypeError, ValueError, RuntimeError) as error:
            raise NotNativeError(f"its modules do not fit the native decoder ({error})") from None
        self._attentions = [layer.self_attn for layer in decoder.layers[: decoder.config.num_hidden_layers]]
        self._hidden_size = decoder.embed_tokens.weight.shape[1]
        self._tolerance = _QUANTIZED_TOLERANCE if is_quantized(decoder) else _TRIAL_TOLERANCE
        self._rope_lock = threading.Lock()
        self.first_attention = self._attentions[0]
        self.layer_count = len(self._attentions)

    def forward(
        self,
        segments: Sequence[Segment],
        inputs: Indices | Floats,
        positions: Indices,
        *,
        head: "NativeHead | None" = None,
        output_tokens: list[int] | None = None,
        rope_length: int = 0,
    ) -> Floats:
        """Return the last hidden states, or with a head the logits, of `output_tokens` or else of all tokens.

        `inputs` are int64 ids [tokens] or float32 embeddings [tokens, hidden size], in the order of the segments.
        Rotary frequencies that depend on the length are those for the last position, or for `rope_length` if more.
        """
        count = len(positions) if output_tokens is None else len(output_tokens)
        output = np.empty((count, head.vocabulary if head else self._hidden_size), np.float32)
        arrays: Any = (inputs, None) if inputs.ndim == 1 else (None, inputs)
        try:
            self._decoder.forward(
                segments=[self._convert_segment(segment) for segment in segments],
                token_ids=arrays[0],
                embeddings=arrays[1],
                positions=positions,
                ropes=[self._rope(layer_type, positions, rope_length) for layer_type in self._rope_types],
                output_tokens=output_tokens,
                head=head.weights if head else None,
                output=output,
                threads=torch.get_num_threads(),
            )
        except _native.ReadError as error:
            raise spill_error(error) from None
        return output

    def _rope(self, layer_type: str | None, positions: Indices, length: int) -> _native.Rope:
        rotary, prefix = self._rotary, f"{layer_type}_" if layer_type else ""
        with self._rope_lock:  # the module chooses its frequencies when it is called, and keeps them
            if self._has_varying_rope:
                last = torch.tensor([[max(int(positions.max()), length - 1)]])
                rotary(torch.empty(0), last, *filter(None, [layer_type]))
            frequencies = rotary._buffers[f"{prefix}inv_freq"]
            return _native.Rope(frequencies.float().numpy(), vars(rotary)[f"{prefix}attention_scaling"])

    def _convert_segment(self, segment: Segment) -> _native.Segment:
        groups = [
            _native.LayerGroup(
                metadata=group.attend.native_metadata,
                layers=group.layers,
                keys=group.keys,
                values=group.values,
                queries=group.queries,
                log_sum_exp=group.log_sum_exp,
                peak_range=group.peak_range,
            )
            for group in segment.groups
        ]
        attend = functools.partial(self._call_back, segment.attend, segment.positions) if segment.attend else None
        return _native.Segment(rows=segment.rows, tokens=segment.tokens, groups=groups, attend=attend)

    def _call_back(
        self, attend: Callable[[AttentionCall], Tensor], positions: Tensor | None, layer: int, *arrays: Floats
    ) -> Floats:
        module = self._attentions[layer]
        queries, keys, values = (torch.from_numpy(array).transpose(1, 2) for array in arrays)
        softcap = attention_softcap(module, self.family)
        options = {"scaling": module.scaling, "softcap": softcap, "position_ids": positions}
        return attend(AttentionCall(layer, module, queries, keys, values, None, options)).contiguous().numpy()

    @torch.no_grad()
    def check_against(self, run_modules: Callable[..., Tensor], head: "NativeHead | None" = None) -> None:
        """Raise NotNativeError unless a few tokens give the modules' result. transformers may change a family."""
        cache, positions = _TrialCache([0] * self.layer_count), np.array(_TRIAL_POSITIONS)
        segment = Segment(1, len(positions), attend=cache.attend)
        for ids in np.arange(1, 1 + _TRIALS * len(positions)).reshape(_TRIALS, -1):
            inputs = {"input_ids": torch.from_numpy(ids)[None], "position_ids": torch.from_numpy(positions)[None]}
            expected = run_modules(**inputs, cache=cache, use_cache=True)[0]
            actual = torch.from_numpy(self.forward([segment], ids, positions, head=head))
            if actual.shape == expected.shape and (actual - expected).norm() <= self._tolerance * expected.norm():
                return
        raise NotNativeError("the native decoder gave another result in a trial")


class NativeHead:
    """The output layer of a model for causal language modelling."""

    def __init__(self, model: Any, decoder: torch.nn.Module) -> None:
        if type(model).__module__ != type(decoder).__module__ or not type(model).__name__.endswith("ForCausalLM"):
            raise NotNativeError(f"a {type(model).__name__} wraps its decoder")
        check_stock([model, decoder, model.lm_head])
        try:
            self.weights = convert_head(model, FAMILIES[model.config.model_type])
        except (AttributeError, TypeError, ValueError) as error:
            raise NotNativeError(f"its head does not fit the native decoder ({error})") from None
        self.vocabulary: int = model.lm_head.weight.shape[0]


class _TrialCache(AttendingCache):
    """Stores nothing, and lets every token see every other."""

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return 0

    def attend(self, call: AttentionCall) -> Tensor:
        group = call.queries.shape[1] // call.keys.shape[1]
        scores = call.queries @ call.keys.repeat_interleave(group, 1).mT * call.scale
        if call.softcap:
            scores = torch.tanh(scores / call.softcap) * call.softcap
        return (scores.softmax(-1) @ call.values.repeat_interleave(group, 1)).transpose(1, 2).contiguous()
