"""How many tokens a head may hold."""

from kvfold.methods.recipe import Recipe


def layer_budget(recipe: Recipe, layer: int, layers: int, mean: float, tokens: int) -> int:
    """The budget of one of `layers` layers that are alike, for a row that has seen `tokens`."""
    assert recipe.scorer is not None
    protected = sum(recipe.scorer.protected(0))
    if recipe.layer_allocator:
        budget = recipe.layer_allocator.budget_of(layer, layers, mean, tokens, protected)
    else:
        budget = int(mean + 1e-6)  # 0.29 * 100 is 28.999...
    return max(budget, protected, 1)
