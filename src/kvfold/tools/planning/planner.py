"""`kvfold.plan`."""

import contextlib
import functools
import json
import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from kvfold.cache.advice import config_of, stored_dtype
from kvfold.cache.sizing import ITEM_BYTES, SizeModel, check_sized, largest
from kvfold.methods.base import Method
from kvfold.methods.recipe import Recipe
from kvfold.models.anatomy import layers_of
from kvfold.models.configs import Config, scaled_length
from kvfold.models.weights.formats import (
    GROUP_INPUTS,
    LOSSLESS,
    SCHEMES,
    WeightScheme,
    WeightsOption,
    check_no_load_options,
    parse_weights,
    scheme_of,
    weights_name,
)
from kvfold.models.weights.gguf_files import find_gguf
from kvfold.paging.layout import MAX_TOKENS
from kvfold.tools.planning.losses import WEIGHT_LOSSES, total_loss
from kvfold.tools.planning.overhead import overhead_bytes
from kvfold.tools.planning.scenarios import COMPACTING, EVICTING, REASONS, SCENARIOS
from kvfold.tools.planning.weights import can_quantize, count_weights, quantized_bytes
from kvfold.utils.devices.host import checked_device, free_memory
from kvfold.utils.errors import InputError, RecipeError, suggest
from kvfold.utils.sizes import parse_count, parse_size

_IN_MEMORY = "exact", "f16", "q8", "q4", "mixed", "turboquant", "q2", *COMPACTING, EVICTING
_LISTED = *_IN_MEMORY, "lossless", "recall(bits=2)", "recall", "offload+f16", "offload+q4"
_SHORTER_SPANS = "", ", span=2048", ", chunk=512, span=512"  # each lowers the peak, and loses more
_LEAST_BUDGET = 128  # below it, eviction leaves a model little but its last sentences


@dataclass(frozen=True)
class Choice:
    """What one recipe would take. Sizes are for all users, without the weights."""

    recipe: str
    bytes: int
    offloaded_bytes: int
    ratio: float
    needed_memory: int
    """The peak: with the weights, the overhead, and what the cache holds only for a while."""
    fits: bool
    longest_context: int
    most_users: int
    is_lossless: bool
    needs_calibration: bool
    kl: float | None
    """None unless the recipe is lossless, or has been measured on this very model."""


@dataclass(frozen=True)
class Recommendation:
    """The recipe to use. If nothing that suits the scenario fits, it is the one that needs the least memory."""

    recipe: str
    fits: bool
    needed_memory: int
    reason: str
    command: str


@dataclass(frozen=True)
class WeightsChoice:
    """One way to hold the weights, with the recipe that would be recommended beside it."""

    weights: str
    bytes: int
    kl: float
    """What such weights lose in the model that we measured, before any calibration."""
    recipe: str
    fits: bool
    needed_memory: int


@dataclass(frozen=True)
class Plan:
    model: str
    weights: str
    """The recommended weights. The sizes, the recipes and the recommendation are for these."""
    dtype: str
    context: int
    users: int
    memory: int
    scenario: str
    layers: dict[str, int]
    """How many there are of each kind: full, sliding, latent, shared and recurrent."""
    parameters: int
    weights_bytes: int
    overhead_bytes: int
    """The interpreter, the tokenizer and the activations."""
    bytes_per_token: int
    """The bytes of a token in a 16-bit cache, over all layers with attention."""
    state_bytes: int
    """The bytes of one user's recurrent state."""
    bytes_16bit: int
    weights_choices: list[WeightsChoice]
    recipes: list[Choice]
    recommendation: Recommendation
    notes: list[str]


def plan(
    model: Any,
    context: int | str,
    *,
    users: int = 1,
    memory: int | str | None = None,
    scenario: str | None = None,
    recipes: Iterable[str | Method | Recipe] = (),
    weights: WeightsOption = None,
    revision: str | None = None,
    dtype: str = "auto",
    device: str = "cpu",
) -> Plan:
    """Return what each recipe would take for `users` texts of `context` tokens, and which weights and recipe to use.

    Args:
        model: A hub id, a folder or a `config.json`; or a transformers model or configuration.
        memory: The memory for all that the command holds at its peak. By default, what is free on the `device`.
        scenario: By default "long-context", or with several users "throughput".
        recipes: More recipes to list beside the usual ones.
        weights: As in `load_model`. By default, those that lose the least together with a recipe that then fits.
        revision: A branch, a tag or a commit on the hub.
        dtype: The arithmetic. By default a loaded model's, or else what the commands take on the `device`.
    """
    tokens, users = parse_count(context, "context"), parse_count(users, "users")
    device = checked_device(device)
    if device == "auto" or (device != "cpu" and memory is None):  # only then must the GPU be here, and torch imported
        from kvfold.utils.devices.choice import choose_device

        device = str(choose_device(device, runs_kernels=False))
    room = free_memory(device) if memory is None else parse_size(memory, "memory")
    chosen = ("throughput" if users > 1 else "long-context") if scenario is None else scenario
    if (chosen := str(chosen).strip().lower().replace("_", "-")) not in SCENARIOS:
        raise InputError(f"There is no scenario {scenario!r}. {suggest(chosen, SCENARIOS)}")
    if dtype not in ("auto", *ITEM_BYTES):
        raise InputError(f"There is no dtype {dtype!r}. {suggest(str(dtype), ['auto', *ITEM_BYTES])}")
    extra = [Recipe.parse(recipe) for recipe in ([recipes] if isinstance(recipes, str | Method | Recipe) else recipes)]
    if is_loaded := hasattr(model, "state_dict"):
        check_no_load_options(weights=weights)
    if not isinstance(model, str | os.PathLike):
        check_no_load_options(revision=revision)
    wanted, config = parse_weights(weights), config_of(model, revision)
    stored = stored_dtype(config)
    if dtype != "auto" or is_loaded:
        dtypes = [stored if dtype == "auto" else dtype]
    elif device == "cpu":  # 16-bit arithmetic is slow on most CPUs, so it is only for weights that do not fit otherwise
        dtypes = ["float32", "bfloat16" if stored == "float32" else stored]
    else:
        dtypes = ["bfloat16" if stored == "float32" else stored]
    is_quantizable = device == "cpu" and dtypes[0] == "float32" and can_quantize(config)
    if wanted and not is_quantizable:
        raise InputError(
            f"Cannot plan for quantised weights of {config.source}. They need a CPU, float32, and a model that is not "
            f"quantised yet and whose linear layers have multiples of {GROUP_INPUTS} inputs. Leave out the weights."
        )
    candidates = [_scheme_in(model) if is_loaded else wanted]
    if weights is None and is_quantizable and not is_loaded and SCENARIOS[chosen].quantizes_weights:
        candidates += SCHEMES.values()
    settings = device, tokens, users, room, chosen, revision
    planners = [_Planner(config, candidate, dtypes[0], *settings) for candidate in candidates]
    planner = _best(planners)
    if not planner.recommendation.fits and len(dtypes) > 1 and not wanted:
        halved = _Planner(config, None, dtypes[1], *settings)
        if halved.weights < planner.weights:
            planner, planners = halved, [halved]
    size_model, choices = planner.size_model, [*planner.listed.values(), *map(planner.choice, extra)]
    notes = planner.notes() + [f"Memory is what is free on this machine's {device}."] * (memory is None)
    if planner.dtype != dtypes[0]:
        notes.append(f"The weights fit only in {planner.dtype}, in which most CPUs prefill several times slower.")
    return Plan(
        *(config.source, planner.weights_name, planner.dtype, tokens, users, room, chosen),
        planner.kinds(),
        planner.parameters,
        planner.weights,
        planner.overhead,
        size_model.token_bytes_16bit,
        size_model.state_bytes,
        users * size_model.bytes_16bit(tokens),
        [other.weights_choice() for other in planners],
        list({choice.recipe: choice for choice in choices}.values()),
        planner.recommendation,
        notes,
    )


def _scheme_in(model: Any) -> WeightScheme | None:
    """Return the scheme by which a loaded model was quantised, if any."""
    formats = {getattr(weight, "format", None) for weight in model.parameters()}
    return next((scheme for scheme in SCHEMES.values() if scheme.linear in formats), None)


def _best(planners: list["_Planner"]) -> "_Planner":
    """Return the one that fits with the least loss, or else the one that needs the least memory."""
    if fitting := [planner for planner in planners if planner.recommendation.fits]:
        return min(fitting, key=lambda planner: planner.loss)
    return min(planners, key=lambda planner: planner.recommendation.needed_memory)


@functools.cache
def measured_losses() -> dict[str, dict[str, float]]:
    """Return the KL divergences of docs/benchmarks.md, by model and recipe."""
    return dict(json.loads(resources.files("kvfold.tools.planning").joinpath("measured.json").read_text()))


class _Planner:
    def __init__(
        self,
        config: Config,
        weights: WeightScheme | Path | None,
        dtype: str,
        device: str,
        tokens: int,
        users: int,
        memory: int,
        scenario: str,
        revision: str | None,
    ) -> None:
        self.weights_name, self._revision, scheme = weights_name(weights), revision, scheme_of(weights)
        self._scheme_name, self._loading_bytes = weights_name(scheme), 0
        self._device, self._scenario = device, SCENARIOS[scenario]
        self._config, self._tokens, self._users, self._memory = config, tokens, users, memory
        self._verb = "serve" if users > 1 else self._scenario.command
        self.dtype, self._layers, on_cpu = dtype, layers_of(config, dtype), device == "cpu"
        self.size_model = SizeModel.of_layers(self._layers, dtype)
        is_narrow = on_cpu and dtype == "float32" and stored_dtype(config) != "float32"
        self.parameters, self.weights = count_weights(config, self._layers, ITEM_BYTES[dtype], narrow=is_narrow)
        if scheme:
            self.weights = quantized_bytes(config, self._layers, scheme)
        if isinstance(weights, WeightScheme):  # the first start holds one tensor as it is stored, at most the embedding
            embedding = config.count("vocab_size") * config.count("hidden_size")
            self._loading_bytes = embedding * ITEM_BYTES[stored_dtype(config)]
        self.overhead = self._overhead(users)
        self._room = memory - self.weights - self.overhead
        self._limit = scaled_length(config.count("max_position_embeddings", 0), config.settings)
        self.listed = {}
        for name in _LISTED:
            with contextlib.suppress(RecipeError):  # it does not suit this model
                recipe = self.fitted(name)
                if on_cpu or not recipe.draft_cache_tokens:  # which only the CPU kernels fill
                    self.listed[name] = self.choice(recipe)
        best, self.recommendation = self._recommend()
        self.loss = total_loss(self._scheme_name, best, self._scenario.preferred)

    def weights_choice(self) -> WeightsChoice:
        best, loss = self.recommendation, WEIGHT_LOSSES[self._scheme_name]
        return WeightsChoice(self.weights_name, self.weights, loss, best.recipe, best.fits, best.needed_memory)

    def _overhead(self, users: int, tokens: int = 0) -> int:
        options = {"on_cpu": self._device == "cpu", "serves": users > 1 or self._scenario.command == "serve"}
        return overhead_bytes(
            self._config, self._layers, tokens or self._tokens, users, loading=self._loading_bytes, **options
        )

    def _total(self, recipe: Recipe, tokens: int, users: int) -> int:
        return self.weights + self._overhead(users, tokens) + self._needed(recipe, tokens, users)

    def kinds(self) -> dict[str, int]:
        names = ["recurrent" for layer in self._layers if layer.recurrence]
        for attention in filter(None, (layer.attention for layer in self._layers)):
            names.append(
                "shared"
                if attention.is_shared
                else "latent"
                if attention.is_latent
                else "sliding"
                if attention.window
                else "full"
            )
        return {name: names.count(name) for name in sorted(set(names))}

    def _needed(self, recipe: Recipe, tokens: int, users: int) -> int:
        """Return the most bytes that the users' caches need. A server compacts their prompts one after another."""
        most = self.size_model.most_bytes(recipe, tokens, in_engine=users > 1 or self._scenario.command == "serve")
        return users * most - (users - 1) * self.size_model.compaction_bytes(recipe, tokens)

    def _fits(self, recipe: Recipe) -> bool:
        return self._needed(recipe, self._tokens, self._users) <= self._room

    def fitted(self, name: str) -> Recipe:
        """Return the recipe of this name, with the largest budget that fits if it evicts, or span if it compacts."""
        if name in COMPACTING:
            recipes = [Recipe.parse(name.replace(")", f"{options})")) for options in _SHORTER_SPANS]
            return next(filter(self._fits, recipes), recipes[0])
        if name != EVICTING:
            return Recipe.parse(name)
        # Where there is room to spare, it shows what forgetting half of the text saves.
        most = self._tokens // 2 if self._fits(Recipe.parse("q4")) else self._tokens
        budget = largest(_LEAST_BUDGET, most, lambda budget: self._fits(Recipe.parse(name.format(budget=budget))))
        return Recipe.parse(name.format(budget=max(budget, _LEAST_BUDGET)))

    def choice(self, recipe: Recipe) -> Choice:
        check_sized(recipe)
        self.size_model.check(recipe)
        users, size, memory = self._users, self.size_model.size(recipe, self._tokens), self._memory
        most = memory // size.bytes + 1
        in_memory = recipe if recipe.blend else recipe.without_transparent()  # which loses the same
        is_lossless = recipe.is_lossless and not (recipe.storage_codec or recipe.blend)
        return Choice(
            str(recipe),
            users * size.bytes,
            users * size.offloaded_bytes,
            self.size_model.bytes_16bit(self._tokens) / size.bytes,
            self._total(recipe, self._tokens, users),
            self._fits(recipe),
            largest(1, self._limit or MAX_TOKENS, lambda tokens: self._total(recipe, tokens, users) <= memory),
            largest(1, most, lambda count: self._total(recipe, self._tokens, count) <= memory),
            is_lossless,
            bool(recipe.needed_calibration),
            0.0 if is_lossless else measured_losses().get(self._config.source, {}).get(str(in_memory)),
        )

    def _recommend(self) -> tuple[str, Recommendation]:
        """Return the recommendation, with its recipe's name in the scenario."""
        scenario, listed = self._scenario, self.listed
        suitable = [name for name in scenario.preferred if name in listed]
        if self._device != "cpu":  # where the coded formats have no kernel
            suitable = [name for name in suitable if not listed[name].needs_calibration]
        fitting = [name for name in suitable if listed[name].fits]
        best = fitting[0] if fitting else min(suitable, key=lambda name: listed[name].needed_memory)
        choice, reason = listed[best], REASONS[best] if fitting else "Nothing fits, and this needs the least."
        if fitting and (larger := suitable[: suitable.index(best)]):
            reason = f"{listed[larger[-1]].recipe} does not fit. {reason}"
        if self._limit and self._tokens > self._limit:
            reason += f" But the model is made for {self._limit:,} tokens, and a longer prompt is refused."
        command = self._command(Recipe.parse(choice.recipe), max(self._memory, choice.needed_memory))
        return best, Recommendation(
            choice.recipe, choice.fits, choice.needed_memory, f"{scenario.aim} {reason}", command
        )

    def _command(self, recipe: Recipe, memory: int) -> str:
        """Return the command to run. It caps the caches, so that a text longer than planned is refused."""
        source, verb = self._config.source, self._verb
        model = str(Path(source).parent) if Path(source).expanduser().is_file() and not find_gguf(source) else source
        loading = ["--weights", self.weights_name] * (self.weights_name != LOSSLESS)
        loading += ["--revision", self._revision] if self._revision else []
        words = ["kvfold", verb, model, *loading, "--recipe", str(recipe), "--dtype", self.dtype]
        words += ["--device", self._device] * (self._device != "cpu")
        words += ["--file", "document.txt", "--prompt", "Your question"] * (verb == "generate")
        outside = self.weights + self.overhead + self.size_model.reference_query_bytes(recipe, self._tokens)
        room = -((outside - memory) >> 20)
        words += ["--kv-memory" if verb == "serve" else "--max-bytes", f"{room}MiB"]
        words += ["--store", "kv-store"] * self._scenario.uses_store
        if not recipe.needed_calibration:
            return shlex.join(words)
        calibrating = " ".join([recipe.calibrating_command(model), *map(shlex.quote, loading)])
        return f"{calibrating} && {shlex.join(words)} --calibration calibration.safetensors"

    def notes(self) -> list[str]:
        config, notes = self._config, ["Sizes are for all users."]
        if self._scenario.uses_store and self.recommendation.recipe == "f16":
            notes.append("The recipe kvtc, which is lossy and needs a calibration, makes the store many times smaller.")
        if config.get("has_other_towers"):
            notes.append("The weights are those of the text decoder alone.")
        if not self.size_model.groups or config.get("attention_chunk_size"):
            notes.append("kvfold can size this model, and cannot run chunked attention or a model without attention.")
        return notes
