"""What the reports share: tables, the scales of plots, and the frame of a page."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources

PLOT_BOX = LEFT, RIGHT, TOP, BOTTOM = 70, 620, 20, 300


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


def scale(
    low: float, high: float, start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    """Return a function from a value to its pixel: `warp(value)` from `low` to `high` maps onto `start` to `end`."""
    return lambda value: round(start + (warp(value) - low) / (high - low) * (end - start), 1)


def render(template: str, **values: object) -> str:
    """Render a self-contained HTML page from a template, whose path is relative to the package."""
    import jinja2

    loader = jinja2.FunctionLoader(lambda name: resources.files("kvfold").joinpath(name).read_text(encoding="utf-8"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(box=PLOT_BOX, **values)
