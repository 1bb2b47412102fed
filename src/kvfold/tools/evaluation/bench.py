"""Caches side by side on the same tokens, taking turns so that a machine's drift hits them all alike."""

import copy
import functools
import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

import torch
import transformers
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from kvfold.cache.cache import Cache
from kvfold.cache.preflight import check_comparison_fits
from kvfold.engine.generate import generate_on_cache
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.speculation.options import DraftConfig
from kvfold.engine.speculation.speculator import Speculator
from kvfold.methods.calibration.file import Calibrated
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import context_length
from kvfold.models.tokenization.prompts import Prompts
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.utils.devices.copies import synchronize
from kvfold.utils.errors import ContextLengthError, InputError

STOCK = "DynamicCache"
_TURN_STEPS = 8
_WARM_UP_TOKENS = 160  # enough for every format to pack something

Contenders = dict[str, Callable[[], transformers.Cache]]


@dataclass(frozen=True)
class Result:
    """One cache's measurements. Speed-ups and fidelity are against the first contender."""

    cache: str
    kernel: str
    bytes: int
    offloaded_bytes: int
    ratio: float
    prefill_s: float
    prefill_speedup: float
    step_ms: float
    decode_speedup: float
    tokens_per_s: float
    kl: float
    top1_agreement: float
    max_logit_error: float
    acceptance: float | None = None
    """This and the next two are of a greedy continuation with drafts, if one was run."""
    tokens_per_step: float | None = None
    draft_speedup: float | None = None
    """Against the same cache without drafts."""


def contenders_for(
    model: PreTrainedModel, recipes: Iterable[Recipe], spill_dirs: SpillDirs = None, calibration: Calibrated = None
) -> Contenders:
    """Return a factory for the baseline cache, and then one for each recipe."""
    contenders: Contenders = {STOCK: functools.partial(DynamicCache, config=model.config)}
    for recipe in recipes:
        contenders[str(recipe)] = functools.partial(
            Cache, model, recipe, spill_dirs=spill_dirs, calibration=calibration
        )
        contenders[str(recipe)]()  # refuses now what would fail after minutes of measuring
    return contenders


def drafting_for(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    contenders: Contenders,
    ids: Tensor,
    steps: int,
    draft: DraftConfig,
    draft_model: str | None,
) -> dict[str, Callable[[Cache], None]]:
    """Return `compare`'s `drafting`, for one sequence. It continues the passage greedily."""
    drafting: dict[str, Callable[[Cache], None]] = {}

    def continue_passage(speculator: Speculator, cache: Cache) -> None:
        prompt, endless = ids[0, : ids.shape[1] - steps + 1].tolist(), SamplingParams(ignore_eos=True)
        generate_on_cache(
            model,
            tokenizer,
            prompt,
            cache,
            max_new_tokens=steps,
            is_chat=False,
            constraint=endless,
            speculator=speculator,
        )

    for name, make in contenders.items():
        if isinstance(cache := make(), Cache) and (
            speculator := Speculator.of(model, cache.state.kv_config, draft, draft_model, tokenizer)
        ):
            drafting[name] = functools.partial(continue_passage, speculator)
    return drafting


def check_memory(contenders: Contenders, model: PreTrainedModel, ids: Tensor) -> None:
    """Refuse a comparison whose caches would not fit. `exact` stands for the baseline cache, which is as large."""
    caches = [Cache(model) if name == STOCK else make() for name, make in contenders.items()]
    check_comparison_fits([cache for cache in caches if isinstance(cache, Cache)], ids.shape[1], len(ids))


def fitting_context(config: PreTrainedConfig, wanted: int, following: int) -> int:
    """Return as much of `wanted` as leaves room in the model's context for the tokens that follow."""
    limit = context_length(config)
    return max(1, min(wanted, limit - following)) if limit else wanted


def check_length(config: PreTrainedConfig, length: int) -> None:
    if (limit := context_length(config)) and length > limit:
        raise ContextLengthError(
            f"The context and the steps come to {length:,} tokens, but the model's context is {limit:,}."
        )


def passages(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, text: str, count: int, length: int, *, most: int = 0
) -> Tensor:
    """Return `passage_ids` on the model's device."""
    return passage_ids(model.config, tokenizer, text, count, length, most=most).to(model.device)


def passage_ids(
    config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, text: str, count: int, length: int, *, most: int = 0
) -> Tensor:
    """Return the ids [count, length] of consecutive passages from the text's start, or up to `most` if it has them.

    Each begins as the model's texts do, since a model that expects a BOS token predicts badly without it.
    """
    check_length(config, length)
    prompts = Prompts(config.get_text_config(decoder=True).vocab_size, tokenizer, None)
    opening = [token for token in prompts.encode_plain("a")[:1] if token == tokenizer.bos_token_id]
    each = length - len(opening)
    needed = count * each
    ids = prompts.encode_plain(text[: 16 * max(count, most) * length], add_special_tokens=False)
    if len(ids) < needed:
        ids = prompts.encode_plain(text, add_special_tokens=False)
    if len(ids) < needed:
        raise InputError(f"The text has {len(ids):,} tokens, and {needed:,} are needed. Give a longer file.")
    count = max(count, min(most, len(ids) // each))
    return torch.tensor([opening + ids[row * each : (row + 1) * each] for row in range(count)])


@torch.no_grad()
def compare(
    model: PreTrainedModel,
    contenders: Contenders,
    ids: Tensor,
    *,
    steps: int,
    repeats: int,
    prefill_repeats: int = 1,
    drafting: Mapping[str, Callable[[Cache], None]] | None = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> list[Result]:
    """Prefill all but the last `steps` tokens in one forward pass, and then decode those one at a time.

    A step's time is the mean over the steps, so that packing counts, and the median over the repeats. `drafting`
    has, for some contenders, what generates as many tokens with drafts after the same prefill.
    """
    context, total = ids.shape[1] - steps, (prefill_repeats + repeats) * steps
    on_progress(0, total)
    for make in contenders.values():
        cache = make()
        _timed_prefill(model, ids[:1, : min(context, _WARM_UP_TOKENS)], cache)
        timed_pass(model, ids[:1, :1], cache)

    prefills: dict[str, list[float]] = {name: [] for name in contenders}
    filled = {}
    for repeat in range(prefill_repeats):
        for index, (name, make) in enumerate(contenders.items(), 1):
            filled[name] = make()
            prefills[name].append(_timed_prefill(model, ids[:, :context], filled[name]))
            on_progress(repeat * steps + index * steps // len(contenders), total)

    decodes: dict[str, list[float]] = {name: [0.0] * repeats for name in contenders}
    differences: dict[str, list[Tensor]] = {name: [] for name in contenders}
    for repeat in range(repeats):
        caches = {name: copy.deepcopy(cache) for name, cache in filled.items()}
        for first in range(0, steps, _TURN_STEPS):
            turn = ids[:, context + first : context + first + _TURN_STEPS].split(1, dim=1)
            expected = None
            for name, cache in caches.items():
                logits, seconds = zip(*(timed_pass(model, token, cache) for token in turn), strict=True)
                decodes[name][repeat] += sum(seconds) / steps
                if repeat == 0:
                    expected = torch.cat(logits) if expected is None else expected
                    differences[name].append(differences_between(expected, torch.cat(logits)))
            on_progress((prefill_repeats + repeat) * steps + first + len(turn), total)

    baseline = next(iter(contenders))
    bytes_16bit = next(cache.stats().bytes_16bit for cache in filled.values() if isinstance(cache, Cache))
    results = []
    for name, cache in filled.items():
        size = cache.stats().bytes if isinstance(cache, Cache) else baseline_cache_bytes(cache)
        kl, agreement, error = torch.cat(differences[name]).T
        results.append(
            Result(
                cache=name,
                kernel=cache.stats().kernel if isinstance(cache, Cache) else "torch",
                bytes=size,
                offloaded_bytes=cache.stats().offloaded_bytes if isinstance(cache, Cache) else 0,
                ratio=bytes_16bit / size,
                prefill_s=statistics.median(prefills[name]),
                prefill_speedup=_median_ratio(prefills[baseline], prefills[name]),
                step_ms=1000 * statistics.median(decodes[name]),
                decode_speedup=_median_ratio(decodes[baseline], decodes[name]),
                tokens_per_s=len(ids) / statistics.median(decodes[name]),
                kl=float(kl.mean()),
                top1_agreement=float(agreement.mean()),
                max_logit_error=float(error.max()),
            )
        )
        if drafting and name in drafting and isinstance(cache, Cache):
            began = _clock(ids.device)
            drafting[name](cache)
            speedup, stats = steps * statistics.median(decodes[name]) / (_clock(ids.device) - began), cache.stats()
            if stats.drafted_tokens:
                results[-1] = replace(
                    results[-1],
                    acceptance=stats.acceptance,
                    tokens_per_step=stats.tokens_per_step,
                    draft_speedup=speedup,
                )
    return results


def _timed_prefill(model: PreTrainedModel, ids: Tensor, cache: transformers.Cache) -> float:
    if not (isinstance(cache, Cache) and cache.recipe.needs_replay):
        return timed_pass(model, ids, cache)[1]
    began = _clock(ids.device)
    cache.prefill(ids, chunk_size=ids.shape[1])
    return _clock(ids.device) - began


def _clock(device: torch.device) -> float:
    synchronize(device)
    return time.perf_counter()


def timed_pass(model: PreTrainedModel, ids: Tensor, cache: transformers.Cache) -> tuple[Tensor, float]:
    """Run one forward pass. Returns the last token's logits, and the seconds."""
    began = _clock(ids.device)
    logits = model(ids, cache=cache, use_cache=True, logits_to_keep=1).logits[:, -1]
    return logits, _clock(logits.device) - began


def differences_between(expected: Tensor, actual: Tensor) -> Tensor:
    """Return [tokens, 3]: the KL divergence in nats, whether the argmax agrees, and the largest error of a logit."""
    p, q = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    kl = (p.exp() * (p - q)).sum(-1)
    return torch.stack([kl, p.argmax(-1) == q.argmax(-1), (expected.float() - actual.float()).abs().amax(-1)], dim=1)


def _median_ratio(numerators: list[float], denominators: list[float]) -> float:
    return statistics.median(above / below for above, below in zip(numerators, denominators, strict=True))


def baseline_cache_bytes(cache: transformers.Cache) -> int:
    """Return the bytes of every tensor that a transformers cache holds, with the parts of quantised ones."""
    return sum(_bytes(vars(layer)) for layer in cache.layers)


def _bytes(held: object) -> int:
    if type(held) is Tensor:
        return held.nbytes
    if isinstance(held, Tensor):
        return _bytes(vars(held))
    if isinstance(held, dict):
        return sum(map(_bytes, held.values()))
    return sum(map(_bytes, held)) if isinstance(held, list | tuple) else 0
