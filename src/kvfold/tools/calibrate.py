"""`kvfold.calibrate`."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from kvfold.cache.groups import check_suits
from kvfold.engine.sampling_params import check_number
from kvfold.methods.base import Method
from kvfold.methods.calibration import passes
from kvfold.methods.calibration.conversion import MLAFitter
from kvfold.methods.calibration.file import Calibration, sketch_of
from kvfold.methods.calibration.fitters import Fitter, KVQuantFitter, MixedFitter, PaluFitter, SmoothFitter
from kvfold.methods.calibration.patterns import fit_minference
from kvfold.methods.calibration.routers import fit_dejavu, fit_depth
from kvfold.methods.calibration.states import fit_less, fit_linear
from kvfold.methods.calibration.study import CalibrationContext, Fit, Progress, as_arrays
from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.recipe import Recipe
from kvfold.models.identity.fingerprint import fingerprint
from kvfold.models.inputs import listening
from kvfold.models.probe import describe, find_models, name_of, watch
from kvfold.models.rotary import find_rotaries
from kvfold.models.tokenization.prompts import Prompts, vocabulary_of
from kvfold.utils.errors import InputError, RecipeError, UnsupportedModelError
from kvfold.utils.text import sample_text

LEAST_TOKENS = 2048
_LEAST_CONTEXT = 128
_MOST_CHARACTERS = 64  # for each token that is wanted; tokenising more would only take time
_FITTERS: dict[str, type[Fitter]] = {
    "kvquant": KVQuantFitter,
    "palu": PaluFitter,
    "mixed": MixedFitter,
    "smooth": SmoothFitter,
    "mla": MLAFitter,
}
_COSTS = {passes.Kind.plain: 2, passes.Kind.whole: 6, passes.Kind.far: 3}
_FITTERS_COST = 300
_STUDIES: dict[
    str, tuple[Callable[[CalibrationContext, Recipe, Progress], Fit], int]
] = {  # with their shares of the progress
    "minference": (fit_minference, 40),
    "linear": (fit_linear, 400),
    "less": (fit_less, 300),
    "dejavu": (fit_dejavu, 200),
    "depth": (fit_depth, 80),
}


def calibrate(
    model: torch.nn.Module,
    recipes: str | Method | Recipe | Iterable[str | Method | Recipe],
    text: str | Tensor | list[int] | None = None,
    *,
    tokenizer: PreTrainedTokenizerBase | None = None,
    samples: int = 16,
    context: int = 2048,
    seed: int = 0,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Calibration:
    """Fits what one recipe or several need, on up to `samples` passages of `context` tokens.

    `text` is token ids, or a text for the `tokenizer`. By default it is Python's language reference.
    """
    is_one = isinstance(recipes, str) or not isinstance(recipes, Iterable)
    listed = [Recipe.parse(own) for own in ([recipes] if is_one else recipes)]  # type: ignore[arg-type, union-attr]
    check_number("samples", samples, 1)
    check_number("context", context, _LEAST_CONTEXT)
    check_number("seed", seed, 0, 2**63 - 1)
    parts = {own.key_of(part): (own, part) for own in listed for part in own.parts if part.calibrated_as}
    if not parts:
        names = ", ".join([*_FITTERS, *_STUDIES])
        raise RecipeError(f"Nothing in {', '.join(map(str, listed))} needs calibration. These do: {names}.")
    spec, device = describe(model), find_models(model)[0].device
    for recipe in listed:
        check_suits(recipe, spec)
    limit = min(spec.context_length or context, spec.rotary_limit or context)
    ids = _passages(_token_ids(model, text, tokenizer, samples * context), samples, min(context, limit)).to(device)
    about = {"model": name_of(model), "fingerprint": fingerprint(model), "parts": list(parts), "tokens": ids.numel()}
    streamed = {key: part for key, (_, part) in parts.items() if part.name in _FITTERS}
    studied = {key: (recipe, *_STUDIES[part.name]) for key, (recipe, part) in parts.items() if key not in streamed}
    costs = [_FITTERS_COST * bool(streamed), *(cost for _, _, cost in studied.values())]

    def report(stage: int, share: float) -> None:
        on_progress(int(sum(costs[:stage]) + share * costs[stage]), sum(costs))

    arrays = {"sketch": sketch_of(model)}
    with _frozen(model), torch.inference_mode(False), torch.no_grad():
        study = CalibrationContext(model, spec, ids.clone(), tokenizer, seed, about)
        for key, fit in _run_fitters(study, streamed, functools.partial(report, 0)).items() if streamed else ():
            arrays |= as_arrays(key, fit)
        for stage, (key, (recipe, fit_part, _)) in enumerate(studied.items(), 1):
            # A study of its own, so that its random numbers do not depend on the other parts.
            arrays |= as_arrays(key, fit_part(dataclasses.replace(study), recipe, functools.partial(report, stage)))
    on_progress(sum(costs), sum(costs))
    return Calibration(about, arrays)


def _run_fitters(study: CalibrationContext, parts: dict[str, Method], progress: Progress) -> dict[str, Fit]:
    """These see each layer's keys, values and gradients once, and share the passes."""
    model, spec, ids, rotaries = study.model, study.spec, study.passages, find_rotaries(study.model, or_none=True)
    fitters = {
        (key, layer): _FITTERS[part.name](part, shape, rotaries[layer], ids.numel())
        for key, part in parts.items()
        for layer, shape in spec.layers.items()
        if not (shape.window and isinstance(part, CodedFormat))
    }
    if any(len(own.kinds) > 1 or own.kinds[0] for own in fitters.values()) and next(model.parameters()).is_inference():
        raise UnsupportedModelError(
            "This recipe is fitted by gradients. Load the model outside torch.inference_mode()."
        )
    kinds = sorted({kind for own in fitters.values() for kind in own.kinds})
    done, total = 0, len(ids) * sum(_COSTS[kind] for kind in kinds)
    with listening({call.module for call in watch(find_models(model)[0], len(spec.windows), input_ids=ids[:1, :3])}):
        for kind, passage in itertools.product(kinds, ids):
            progress(done / total)
            for sample in passes.run(model, spec, passage, kind, study.random):
                if not all(own.isfinite().all() for own in (sample.keys, sample.key_gradients, sample.value_gradients)):
                    raise UnsupportedModelError(
                        f"Layer {sample.layer} gave numbers that are not finite. Calibrate in float32."
                    )
                for key in parts:
                    if (fitter := fitters.get((key, sample.layer))) and kind in fitter.kinds:
                        _check_gradients(sample, kind)
                        fitter.observe(kind, sample)
            done += _COSTS[kind]
    return {key: {layer: own.finish() for (name, layer), own in fitters.items() if name == key} for key in parts}


def _check_gradients(sample: passes.Sample, kind: passes.Kind) -> None:
    if kind != passes.Kind.plain and not sample.value_gradients.any():
        raise UnsupportedModelError(
            f"This recipe is fitted by gradients, and none reach layer {sample.layer}, as with some quantised weights. "
            "Use a recipe that needs no calibration, such as q4."
        )


def _token_ids(model: torch.nn.Module, text: object, tokenizer: PreTrainedTokenizerBase | None, wanted: int) -> Tensor:
    vocabulary = vocabulary_of(find_models(model)[0])
    if text is None or isinstance(text, str):
        if tokenizer is None:
            raise InputError("To calibrate on a text, give the model's tokenizer. Without one, give token ids.")
        beginning = (sample_text() if text is None else text)[: _MOST_CHARACTERS * wanted]
        text = Prompts(vocabulary, tokenizer, None).encode_plain(beginning)
    try:
        ids = torch.as_tensor(text).flatten()
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The calibration text must be a text or token ids, not {type(text).__name__}.") from None
    if len(ids) and (ids.is_floating_point() or ids.min() < 0 or ids.max() >= vocabulary):
        raise InputError(f"Token ids must be whole numbers from 0 to {vocabulary - 1:,}.")
    return ids.long()


def _passages(ids: Tensor, samples: int, context: int) -> Tensor:
    """From all over the text. Each begins with its first token, which is the one that a tokenizer may put first."""
    if context < _LEAST_CONTEXT:
        raise InputError(f"Calibration needs a model with a context of at least {_LEAST_CONTEXT} tokens.")
    if len(ids) < LEAST_TOKENS:
        raise InputError(f"The calibration text has {len(ids):,} tokens, and at least {LEAST_TOKENS:,} are needed.")
    context = min(context, len(ids))
    count = min(samples, len(ids) // context)
    return torch.stack([torch.cat([ids[:1], own[1:context]]) for own in ids.tensor_split(count)])


@contextlib.contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    """Without dropout, and without keeping what the weights' own gradients would need."""
    weights, modules = (
        [own for own in model.parameters() if own.requires_grad],
        [own for own in model.modules() if own.training],
    )
    try:
        for weight in weights:
            weight.requires_grad_(False)
        model.eval()
        yield
    finally:
        for weight in weights:
            weight.requires_grad_(True)
        for module in modules:
            module.training = True
