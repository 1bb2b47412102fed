"""Shares memory between the weights and the cache, by searching the recipes beside each kind of weights."""

import functools
import gc
import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedModel

from kvfold.cache.advice import config_of
from kvfold.models.anatomy import layers_of
from kvfold.models.loading import ModelLoader
from kvfold.models.weights.formats import describe_weights, scheme_of, weights_name
from kvfold.tools.evaluation.weights_loss import LosslessBaseline
from kvfold.tools.planning.losses import WEIGHT_LOSSES
from kvfold.tools.planning.overhead import overhead_bytes
from kvfold.tools.tuning.demands import Demands
from kvfold.tools.tuning.results import LEAST_KL, Tuning, WeightsTrial
from kvfold.utils.errors import CacheFullError, InputError, WeightsTooLargeError
from kvfold.utils.sizes import format_size

_COMPARED_TOKENS = 128  # at the end of each passage


def search_weights(
    loaders: list[ModelLoader],
    demands: Demands,
    passages: Tensor,
    search_recipes: Callable[[PreTrainedModel, Demands], Tuning],
) -> Tuning:
    """Return the search with the least total loss. `loaders` go from the least lossy, and one is loaded at a time."""
    candidates, steps = _with_room(loaders, demands), min(_COMPARED_TOKENS, demands.context // 4)
    baseline = functools.cache(lambda: LosslessBaseline(loaders[0], passages, steps))
    trials: list[WeightsTrial] = []
    notes: list[str] = []
    best, least, failure = None, math.inf, None

    def attempt(loader: ModelLoader, room: int, share: float) -> tuple[Tuning | None, float]:
        """Return the search beside these weights, if they are worth one, and its total loss."""
        compare = baseline().loss_of if loader.weights else None
        model, name = loader.load(), weights_name(loader.weights)
        loss = compare(model) if compare else None
        kl = loss.fidelity.kl if loss and loss.fidelity else None
        spent = kl.mean if kl else WEIGHT_LOSSES[weights_name(scheme_of(loader.weights))]
        if loss and loss.problem:
            notes.append(f"{loss.problem} For {describe_weights(name)}, a typical {spent:g} was assumed.")
        trials.append(WeightsTrial(name, loader.weights_bytes, kl, None, None))
        if spent >= min(least, demands.max_kl):
            return None, spent
        tuning = replace(search_recipes(model, demands.part(room, spent, share)), weights=name)
        winner = tuning.confirmation or next((trial for trial in tuning.trials if trial.recipe == tuning.recipe), None)
        if winner:
            trials[-1] = replace(trials[-1], recipe=winner.recipe, total_kl=spent + winner.kl.mean)
        return tuning, spent + winner.kl.mean if winner else math.inf

    was_interrupted, total = False, 0.0
    for index, (loader, room) in enumerate(candidates):
        try:
            tuning, total = attempt(loader, room, 1 / (len(candidates) - index))
        except (CacheFullError, WeightsTooLargeError) as error:  # smaller weights may leave enough room
            failure = type(error)(str(error))  # without the frames, which hold the model
            continue
        except KeyboardInterrupt:
            if not best:
                raise
            was_interrupted = True
            break
        finally:
            gc.collect()
        if tuning is None:  # and the smaller weights lose more yet
            break
        if total < least or math.isinf(least):
            best, least = tuning, total
        if (
            (was_interrupted := tuning.was_interrupted)
            or least <= LEAST_KL
            or (best and best.recipe and demands.left < 0)
        ):
            break
    if best is None:
        raise failure or InputError(
            f"With {describe_weights(trials[-1].weights)}, the KL divergence is {total:.4f} before any cache, which is "
            f"above {demands.max_kl:g}. Raise --max-kl, or allow larger weights."
        )
    changes = {"seconds": demands.elapsed, "was_interrupted": was_interrupted, "notes": best.notes + notes}
    return replace(best, weights_trials=trials, **changes)  # type: ignore[arg-type]


def _with_room(loaders: list[ModelLoader], demands: Demands) -> list[tuple[ModelLoader, int]]:
    """Return each loader that leaves the cache more room than those before it, with that room."""
    if demands.memory is None:
        return [(loaders[0], demands.max_bytes)]
    config, on_cpu = config_of(loaders[0].source.config), loaders[0].device.type == "cpu"
    overhead = overhead_bytes(config, layers_of(config, "float32"), demands.context, 1, on_cpu=on_cpu, serves=False)
    candidates: list[tuple[ModelLoader, int]] = []
    for loader in loaders:
        if not loader.weights_bytes:
            raise InputError(f"The size of the weights of '{loader.source.name}' is not known. Give only --max-bytes.")
        room = min(demands.memory - overhead - loader.weights_bytes, demands.max_bytes)
        if room > (candidates[-1][1] if candidates else 0):
            candidates.append((loader, room))
    if not candidates:
        raise CacheFullError(
            f"--memory is {format_size(demands.memory)}, which leaves no room for a cache: the weights take "
            f"{format_size(loaders[-1].weights_bytes)}, and the rest of the process {format_size(overhead)}."
        )
    return candidates
