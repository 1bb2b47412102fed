"""Draws loss against size as an SVG, with a panel for each model."""

import math
from collections.abc import Sequence

from kvfold.utils.reporting import scale

COLOURS = (
    *("#0b5cad", "#cf222e", "#bf3989", "#9a6700", "#d1620b", "#8250df", "#1b1f24", "#1a7f37", "#0598a3"),
    *("#57606a", "#d1620b", "#9a6700", "#cf222e", "#1b1f24"),
)
GREY = "#afb8c1"
PANEL, TOP, BOTTOM = 420, 30, 380
LEAST_KL = 0.001

Families = dict[str, list[str]]


def plot(
    panels: dict[str, dict[str, tuple[float, float]]], ours: Families, peers: Families, others: Sequence[str]
) -> str:
    """`panels` has each recipe's ratio and KL divergence. The peers are dashed, and `others` are grey points."""
    width, height = PANEL * len(panels) + 230, BOTTOM + 50
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    y_of = scale(math.log10(LEAST_KL), 0.5, BOTTOM, TOP, lambda kl: math.log10(min(max(kl, LEAST_KL), 10**0.5)))
    colours = dict(zip([*ours, *peers], COLOURS, strict=True))

    def text(x: float, y: float, words: object, anchor: str = "middle") -> None:
        parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#1b1f24">{words}</text>')

    def series(points: list[tuple[float, float]], colour: str, *, is_peer: bool = False) -> None:
        line, dashes = " ".join(f"{x},{y}" for x, y in points), ' stroke-dasharray="4 3"' * is_peer
        parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"{dashes}/>')
        fill = "#fff" if is_peer else colour
        parts.extend(f'<circle cx="{x}" cy="{y}" r="3.5" fill="{fill}" stroke="{colour}"/>' for x, y in points)

    for number, (name, results) in enumerate(panels.items()):
        left, size = 60 + PANEL * number, PANEL - 60
        x_of = scale(math.log2(1.5), math.log2(45), left, left + size, math.log2)
        text(left + size / 2, 16, f"{name}: KL in nats")
        text(left + size / 2, BOTTOM + 40, "Times smaller than a 16-bit cache")
        for ratio in (2, 3, 5, 10, 20, 40):
            parts.append(f'<path d="M{x_of(ratio)} {TOP}V{BOTTOM}" stroke="#e4e8ec"/>')
            text(x_of(ratio), BOTTOM + 18, ratio)
        for kl in (LEAST_KL, 0.01, 0.1, 1):
            parts.append(f'<path d="M{left} {y_of(kl)}h{size}" stroke="#e4e8ec"/>')
            text(left - 5, y_of(kl) + 4, "≤ " * (kl == LEAST_KL) + str(kl), "end")
        for family, recipes in [*((recipe, [recipe]) for recipe in others), *peers.items(), *reversed(ours.items())]:
            points = [(x_of(results[recipe][0]), y_of(results[recipe][1])) for recipe in recipes if recipe in results]
            series(points, colours.get(family, GREY), is_peer=family in peers)
    for row, family in enumerate([*ours, "other formats", *peers]):
        x, y = width - 215, TOP + 10 + 22 * row
        series([(x, y), (x + 18, y)], colours.get(family, GREY), is_peer=family in peers)
        text(x + 28, y + 4, family, "start")
    box = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {box}>', *parts, "</svg>\n"])
