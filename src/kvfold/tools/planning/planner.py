"""`kvfold.plan`."""

import contextlib
import functools
import json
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
from kvfold.paging.layout import MAX_TOKENS
from kvfold.tools.planning.overhead import overhead_bytes
from kvfold.tools.planning.scenarios import EVICTING, REASONS, SCENARIOS
from kvfold.tools.planning.weights import count_weights
from kvfold.utils.devices.host import checked_device, free_memory
from kvfold.utils.errors import InputError, RecipeError, suggest
from kvfold.utils.sizes import parse_count, parse_size

_LISTED = "exact", "f16", "q8", "q4", "mixed", "q2", EVICTING, "recall(bits=2)", "recall", "offload+f16", "offload+q4"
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
class Plan:
    model: str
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
    dtype: str = "auto",
    device: str = "cpu",
) -> Plan:
    """Return what each recipe would take for `users` texts of `context` tokens, and which to use.

    Args:
        model: A hub id, a folder or a `config.json`; or a transformers model or configuration.
        memory: The memory for all that the command holds at its peak. By default, what is free on the `device`.
        scenario: By default "long-context", or with several users "throughput".
        recipes: More recipes to list beside the usual ones.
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
    config = config_of(model)
    stored = stored_dtype(config)
    if dtype != "auto" or hasattr(model, "state_dict"):
        dtypes = [stored if dtype == "auto" else dtype]
    elif device == "cpu":  # 16-bit arithmetic is slow on most CPUs, so it is only for weights that do not fit otherwise
        dtypes = ["float32", "bfloat16" if stored == "float32" else stored]
    else:
        dtypes = ["bfloat16" if stored == "float32" else stored]
    planner = _Planner(config, dtypes[0], device, tokens, users, room, chosen)
    if not planner.recommendation.fits and len(dtypes) > 1:
        halved = _Planner(config, dtypes[1], device, tokens, users, room, chosen)
        planner = halved if halved.weights < planner.weights else planner
    size_model, choices = planner.size_model, [*planner.listed.values(), *map(planner.choice, extra)]
    notes = planner.notes() + [f"Memory is what is free on this machine's {device}."] * (memory is None)
    if planner.dtype != dtypes[0]:
        notes.append(f"The weights fit only in {planner.dtype}, in which most CPUs prefill several times slower.")
    return Plan(
        *(config.source, planner.dtype, tokens, users, room, chosen),
        planner.kinds(),
        planner.parameters,
        planner.weights,
        planner.overhead,
        size_model.token_bytes_16bit,
        size_model.state_bytes,
        users * size_model.bytes_16bit(tokens),
        list({choice.recipe: choice for choice in choices}.values()),
        planner.recommendation,
        notes,
    )


@functools.cache
def measured_losses() -> dict[str, dict[str, float]]:
    """Return the KL divergences of docs/performance.md, by model and recipe."""
    return dict(json.loads(resources.files("kvfold.tools.planning").joinpath("measured.json").read_text()))


class _Planner:
    def __init__(
        self, config: Config, dtype: str, device: str, tokens: int, users: int, memory: int, scenario: str
    ) -> None:
        self._device, self._scenario = device, SCENARIOS[scenario]
        self._config, self._tokens, self._users, self._memory = config, tokens, users, memory
        self._verb = "serve" if users > 1 else self._scenario.command
        self.dtype, self._layers, on_cpu = dtype, layers_of(config, dtype), device == "cpu"
        self.size_model = SizeModel.of_layers(self._layers, dtype)
        is_narrow = on_cpu and dtype == "float32" and stored_dtype(config) != "float32"
        self.parameters, self.weights = count_weights(config, self._layers, ITEM_BYTES[dtype], narrow=is_narrow)
        self.overhead = self._overhead(users)
        self._room = memory - self.weights - self.overhead
        self._limit = scaled_length(config.count("max_position_embeddings", 0), config.settings)
        self.listed = {}
        for name in _LISTED:
            with contextlib.suppress(RecipeError):  # it does not suit this model
                self.listed[name] = self.choice(self.fitted(name))
        self.recommendation = self._recommend()

    def _overhead(self, users: int, tokens: int = 0) -> int:
        options = {"on_cpu": self._device == "cpu", "serves": users > 1 or self._scenario.command == "serve"}
        return overhead_bytes(self._config, self._layers, tokens or self._tokens, users, **options)

    def _total(self, recipe: Recipe, tokens: int, users: int) -> int:
        return self.weights + self._overhead(users, tokens) + users * self._needed(recipe, tokens, users)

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

    def _needed(self, recipe: Recipe, tokens: int, users: int = 0) -> int:
        """Return the most bytes that one user's cache needs."""
        in_engine = (users or self._users) > 1 or self._scenario.command == "serve"
        return self.size_model.most_bytes(recipe, tokens, in_engine=in_engine)

    def fitted(self, name: str) -> Recipe:
        """Return the recipe of this name, with the largest budget that fits if it evicts."""
        if name != EVICTING:
            return Recipe.parse(name)

        def fits(budget: int) -> bool:
            return self._users * self._needed(Recipe.parse(name.format(budget=budget)), self._tokens) <= self._room

        # Where there is room to spare, it shows what forgetting half of the text saves.
        most = self._tokens if self._users * self._needed(Recipe.parse("q4"), self._tokens) > self._room else 0
        budget = largest(_LEAST_BUDGET, max(most, self._tokens // 2), fits)
        return Recipe.parse(name.format(budget=max(budget, _LEAST_BUDGET)))

    def choice(self, recipe: Recipe) -> Choice:
        check_sized(recipe)
        self.size_model.check(recipe)
        users, size, needed = (
            self._users,
            self.size_model.size(recipe, self._tokens),
            self._needed(recipe, self._tokens),
        )
        memory, most = self._memory, self._memory // needed + 1
        in_memory = recipe.without_transparent()  # which loses the same
        return Choice(
            str(recipe),
            users * size.bytes,
            users * size.offloaded_bytes,
            self.size_model.bytes_16bit(self._tokens) / size.bytes,
            self._total(recipe, self._tokens, users),
            users * needed <= self._room,
            largest(1, self._limit or MAX_TOKENS, lambda tokens: self._total(recipe, tokens, users) <= memory),
            largest(1, most, lambda count: self._total(recipe, self._tokens, count) <= memory),
            recipe.is_lossless,
            bool(recipe.calibrated_as),
            0.0 if recipe.is_lossless else measured_losses().get(self._config.source, {}).get(str(in_memory)),
        )

    def _recommend(self) -> Recommendation:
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
        return Recommendation(choice.recipe, choice.fits, choice.needed_memory, f"{scenario.aim} {reason}", command)

    def _command(self, recipe: Recipe, memory: int) -> str:
        """Return the command to run. It caps the caches, so that a text longer than planned is refused."""
        source, verb = self._config.source, self._verb
        model = str(Path(source).parent) if Path(source).expanduser().is_file() else source
        words = ["kvfold", verb, model, "--recipe", str(recipe), "--dtype", self.dtype]
        words += ["--device", self._device] * (self._device != "cpu")
        words += ["--file", "document.txt", "--prompt", "Your question"] * (verb == "generate")
        room = -((self.weights + self.overhead - memory) >> 20)
        words += ["--kv-memory" if verb == "serve" else "--max-bytes", f"{room}MiB"]
        words += ["--store", "kv-store"] * self._scenario.uses_store
        if not recipe.calibrated_as:
            return shlex.join(words)
        return f"{recipe.calibrating_command(model)} && {shlex.join(words)} --calibration calibration.safetensors"

    def notes(self) -> list[str]:
        config, notes = self._config, ["Sizes are for all users."]
        if config.get("has_other_towers"):
            notes.append("The weights are those of the text decoder alone.")
        if not self.size_model.groups or config.get("attention_chunk_size"):
            notes.append("kvfold can size this model, and cannot run chunked attention or a model without attention.")
        return notes
