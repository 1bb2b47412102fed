"""Runs a model on calibration text, and gives each layer's keys and values with the loss's gradients for them."""

import enum
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves

from kvfold.models.hf_attention import AttendingCache, AttentionCall
from kvfold.models.probe import ModelSpec
from kvfold.models.recurrent import RecurrentPass
from kvfold.utils.errors import UnsupportedModelError, summarize

_FAR_SHARE = 8  # of a passage, the last part is what reads the rest
_NEAR_TOKENS = 32


class Kind(enum.IntEnum):
    """Passes run in this order."""

    plain = 0
    whole = 1
    """With the gradient of the language-model loss."""
    far = 2
    """With that of later tokens only, whose labels the model draws itself. Its square is the curvature of the KL
    divergence for tokens that have left the exact window."""


@dataclass(frozen=True)
class Sample:
    """One layer on one passage. Tensors are float32 [KV heads, tokens, channels], padded as pages are."""

    layer: int
    keys: Tensor
    values: Tensor
    key_gradients: Tensor
    value_gradients: Tensor
    inputs: Tensor | None
    """[tokens, channels]: the attention module's."""
    module: torch.nn.Module


class _Recorder(AttendingCache):
    """Attention in plain PyTorch, which has gradients."""

    def __init__(self, spec: ModelSpec, past: dict[int, list[Tensor]]) -> None:
        super().__init__(spec.windows)
        self._spec, self._past = spec, past
        self.calls: dict[int, AttentionCall] = {}
        self.tokens: dict[int, list[Tensor]] = {}

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return next(iter(self._past.values()))[0].shape[2] if self._past else 0

    def attend(self, call: AttentionCall) -> Tensor:
        if call.layer not in self.calls:
            is_leaf = torch.is_grad_enabled() and not self._past
            self.calls[call.layer] = call
            self.tokens[call.layer] = [
                own.detach().requires_grad_() if is_leaf and not own.requires_grad else own
                for own in (call.keys, call.values)
            ]
        keys, values = self.tokens[call.layer]
        if self._past:
            keys, values = (torch.cat(own, dim=2) for own in zip(self._past[call.layer], (keys, values), strict=True))
        queries, window, count = call.queries, self._spec.layers[call.layer].window, keys.shape[2]
        places = torch.arange(count, device=keys.device)
        behind = places[-queries.shape[2] :, None] - places
        visible = (behind >= 0) & (behind < (window or count))
        keys, values = (own.repeat_interleave(queries.shape[1] // own.shape[1], dim=1) for own in (keys, values))
        if not call.softcap and call.sink_logits is None:
            is_causal = len(visible) == count and not window
            mask = None if is_causal else visible
            output = functional.scaled_dot_product_attention(
                queries, keys, values, mask, 0, is_causal, scale=call.scale
            )
            return output.transpose(1, 2).contiguous()
        scores = (queries @ keys.mT).float() * call.scale
        scores = (torch.tanh(scores / call.softcap) * call.softcap if call.softcap else scores).masked_fill(
            ~visible, -math.inf
        )
        if call.sink_logits is not None:
            scores = torch.cat([scores, call.sink_logits.float().view(-1, 1, 1).expand(*scores.shape[:-1], 1)], dim=-1)
        return (scores.softmax(-1)[..., :count].to(values.dtype) @ values).transpose(1, 2).contiguous()


def calls_of(model: torch.nn.Module, spec: ModelSpec, ids: Tensor) -> dict[int, AttentionCall]:
    recorder = _Recorder(spec, {})
    model(ids[None], cache=recorder, use_cache=True, logits_to_keep=1)
    return recorder.calls


def run(model: torch.nn.Module, spec: ModelSpec, ids: Tensor, kind: Kind, random: torch.Generator) -> Iterator[Sample]:
    split = len(ids) - len(ids) // _FAR_SHARE if kind == Kind.far else len(ids)
    recorder = _Recorder(spec, {})
    with torch.set_grad_enabled(kind == Kind.whole):
        logits = model(ids[None, :split], cache=recorder, use_cache=True, logits_to_keep=int(kind != Kind.whole)).logits
    tensors = [own for pair in recorder.tokens.values() for own in pair]
    gradients, labels, end = tensors, ids[1:], None
    with torch.enable_grad():
        if kind == Kind.far:
            for own in tensors:
                own.requires_grad_()
            positions = torch.arange(split, len(ids), device=ids.device)[None]
            later = _Recorder(spec, recorder.tokens)
            later.recurrent = RecurrentPass(
                recorder.recurrent.without(0), len(ids) - split, is_stepwise=spec.scan_forgets
            )
            logits = model(ids[None, split:], position_ids=positions, cache=later, use_cache=True).logits
            probs = logits[0].detach().float().softmax(-1).cpu()
            labels, end = torch.multinomial(probs, 1, generator=random)[:, 0].to(ids.device), -_NEAR_TOKENS
        if kind != Kind.plain:
            loss = functional.cross_entropy(logits[0, : len(labels)].float(), labels, reduction="sum")
            try:
                gradients = list(torch.autograd.grad(loss, tensors, materialize_grads=True))
            except RuntimeError as error:
                cause = summarize(error)
                raise UnsupportedModelError(
                    f"This recipe is fitted by gradients, and the model has none: {cause}."
                ) from error
    for index, (layer, call) in enumerate(recorder.calls.items()):
        widths = spec.layers[layer].head.padded_widths * 2
        four = *tensors[2 * index : 2 * index + 2], *gradients[2 * index : 2 * index + 2]
        keys, values, *slopes = (
            functional.pad(own.detach()[0, :, :end].float(), (0, width - own.shape[-1]))
            for own, width in zip(four, widths, strict=True)
        )
        given = [own for own in tree_leaves(call.inputs) if isinstance(own, Tensor) and own.ndim == 3]
        inputs = max(given, key=lambda own: own.shape[2]).detach()[0].float() if given else None
        yield Sample(layer, keys, values, slopes[0], slopes[1], inputs, call.module)
