"""Refuses work that the free memory cannot hold, before the weights are read, and says what would fit."""

import contextlib
from collections.abc import Sequence

from kvfold.cache.advice import IN_MEMORY, ON_DISK, config_of
from kvfold.cache.sizing import SizeModel, check_sized
from kvfold.methods.recipe import Recipe
from kvfold.models.anatomy import layers_of
from kvfold.models.loading import ModelLoader
from kvfold.models.weights.formats import weights_name
from kvfold.tools.evaluation.bench import check_length
from kvfold.tools.planning.losses import total_loss
from kvfold.tools.planning.overhead import activation_bytes
from kvfold.utils.devices.host import free_memory
from kvfold.utils.errors import CacheFullError, Error, RecipeError
from kvfold.utils.sizes import format_size


class MemoryNeeds:
    """What `rows` texts of `tokens` take beside the weights.

    What the configuration cannot size counts as 0, and is left to the checks on the loaded model.
    """

    def __init__(self, loader: ModelLoader, tokens: int, rows: int = 1) -> None:
        self._tokens, self._rows, self._size_model, self.activations = tokens, rows, SizeModel(()), 0
        with contextlib.suppress(Error):
            config, dtype = config_of(loader.source.config), str(loader.dtype).removeprefix("torch.")
            layers = layers_of(config, dtype)
            self._size_model = SizeModel.of_layers(layers, dtype)
            self.activations = activation_bytes(config, layers, tokens, rows)

    def cache(self, recipe: Recipe) -> int:
        try:
            check_sized(recipe)
            self._size_model.check(recipe)
            return self._rows * self._size_model.most_bytes(recipe, self._tokens)
        except RecipeError:
            return 0


def check_generation_fits(loader: ModelLoader, recipe: Recipe, tokens: int, max_bytes: int | None = None) -> None:
    """Raise CacheFullError, naming the least lossy weights and recipe that would fit, unless these do."""
    needs, free = MemoryNeeds(loader, tokens), free_memory(str(loader.device))
    cache = min(needs.cache(recipe), max_bytes or needs.cache(recipe))
    if loader.weights_bytes + cache + needs.activations <= free:
        return
    order = (*IN_MEMORY, *ON_DISK)
    sizes = {
        (weights_name(other.weights), name): other.weights_bytes + size + needs.activations
        for other in loader.alternatives()
        for name in order
        if (size := needs.cache(Recipe.parse(name)))
    }
    if fitting := [choice for choice, size in sizes.items() if size <= free]:
        best = min(fitting, key=lambda choice: total_loss(choice[0], choice[1], order))
        remedy = f"--weights {best[0]} --recipe '{best[1]}' would fit, in {format_size(sizes[best])}. Or free"
    else:
        remedy = "No other weights or recipe would fit. Choose a smaller model, free"
    raise CacheFullError(
        f"{_shortfall(loader, f'the {recipe} cache of {tokens:,} tokens', cache, needs, free)} "
        f"{remedy} some memory, or shorten the text."
    )


def check_comparison_fits(loader: ModelLoader, recipes: Sequence[Recipe], tokens: int, rows: int = 1) -> None:
    """Raise unless the context holds `tokens`, and the memory the full cache and the recipes', each with a copy."""
    check_length(loader.source.config, tokens)
    needs = MemoryNeeds(loader, tokens, rows)
    caches = 2 * sum(map(needs.cache, [Recipe(), *recipes]))
    check_fits(
        loader, needs, f"the caches of {rows} x {tokens:,} tokens", caches, "a shorter --context, or fewer recipes"
    )


def check_fits(loader: ModelLoader, needs: MemoryNeeds, what: str, size: int, smaller: str) -> None:
    """Raise CacheFullError unless `what`, of `size` bytes, fits beside the weights. `smaller` says what takes less."""
    free = free_memory(str(loader.device))
    if loader.weights_bytes <= (room := free - size - needs.activations):
        return
    fitting = [weights_name(other.weights) for other in loader.alternatives() if other.weights_bytes <= room]
    remedy = f"--weights {fitting[0]} would fit. Or choose" if fitting else "Choose"
    raise CacheFullError(f"{_shortfall(loader, what, size, needs, free)} {remedy} {smaller}.")


def _shortfall(loader: ModelLoader, what: str, size: int, needs: MemoryNeeds, free: int) -> str:
    weights = loader.weights_bytes
    return (
        f"The weights of '{loader.source.name}' ({format_size(weights)}), {what} ({format_size(size)}) and the "
        f"activations would take {format_size(weights + size + needs.activations)}, and only {format_size(free)} of "
        "memory is free."
    )
