"""Which parts the attention methods cannot work beside, and why."""

from typing import TYPE_CHECKING

from kvfold.methods.attention import DejaVu, Depth, Less, Linear, MInference
from kvfold.methods.offload import Offload
from kvfold.methods.quant.coded import CodedFormat
from kvfold.utils.errors import RecipeError

if TYPE_CHECKING:
    from kvfold.methods.recipe import Recipe


def check_pairs(recipe: "Recipe") -> None:
    pattern, routing, scorer, band = recipe.pattern, recipe.routing, recipe.scorer, recipe.band
    if recipe.residue and not scorer:
        raise RecipeError("less keeps a trace of what a scorer evicts. Add one, such as h2o(budget=256).")
    method = next(iter(recipe.methods), None)
    fitted = recipe.residue or (isinstance(pattern, Linear) and pattern)
    depth, dejavu = isinstance(routing, Depth) and routing, isinstance(routing, DejaVu) and routing
    near = isinstance(recipe.placement, Offload) and recipe.placement.near and recipe.placement
    selector = recipe.selection and (recipe.attention or recipe.placement)
    conflicts = (
        (
            method,
            isinstance(recipe.format, CodedFormat) and recipe.format,
            "coded pages are read only whole. Use q8, q4 or q2",
        ),
        (method, near, "with near=true, workers read all of their pages. Use offload without near"),
        (band, scorer, "both decide which tokens stay"),
        (band or dejavu, selector, "both choose what a decode step reads"),
        (pattern, scorer and scorer.needs.total_attention and scorer, "it adds up attention that is never computed"),
        (pattern, routing, "both choose the queries and the keys of a layer's attention"),
        (depth, scorer, "a budget would count tokens that were never stored"),
        (fitted, recipe.smooth or recipe.rotate or recipe.latent, "its maps are fitted to the model's own keys"),
        (isinstance(pattern, MInference) and pattern, recipe.latent, "it finds its patterns from ordinary keys"),
    )
    for part, other, reason in conflicts:
        if part and other:
            raise RecipeError(f"{part.name} does not go with {other.name}: {reason}.")


def check_model(recipe: "Recipe", *, is_latent: bool, slides: bool, shares_layers: bool) -> None:
    for part in recipe.methods:
        if slides and not isinstance(part, DejaVu):
            raise RecipeError(f"{part.name} is for layers with full attention, and all of this model's slide.")
        if is_latent and isinstance(part, Less | Linear | MInference | DejaVu | Depth):
            raise RecipeError(f"{part.name} is fitted to ordinary heads, so it does not go with latent attention.")
        if shares_layers and part.calibrated_as:
            raise RecipeError(f"{part.name} is fitted to each layer's own keys, and this model's layers share them.")
