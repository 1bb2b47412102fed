"""Draws loss against size as an SVG, with a panel for each model."""

import math
import re
from collections import defaultdict

from kvfold.utils.reporting import scale

FAMILIES = {
    "q8, q4 and q2": ("#1b1f24", r"q\d"),
    "compact+q4": ("#0b5cad", r"compact.*"),
    "kvzip+q4": ("#cf222e", r"kvzip.*q4"),
    "recall, with a disk": ("#1a7f37", r"recall.*"),
    "kvtc, on disk": ("#8250df", r"kvtc"),
    "mixed": ("#bf3989", r"mixed"),
    "kvpress, Ada-SnapKV": ("#9a6700", r"kvpress: Ada.*"),
    "kvpress, KVzip": ("#d1620b", r"kvpress: KVzip.*"),
    "llama.cpp": ("#0598a3", r"llama.*"),
    "other recipes": ("#afb8c1", r".*"),
}
PANEL, TOP, BOTTOM = 420, 30, 380
LEAST_KL = 0.001


def plot(panels: dict[str, dict[str, tuple[float, float]]]) -> str:
    """`panels` has each recipe's ratio and KL divergence. Those that compress by 1.5x to 45x are drawn."""
    width, height = PANEL * len(panels) + 230, BOTTOM + 50
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    y_of = scale(math.log10(LEAST_KL), 0.5, BOTTOM, TOP, lambda kl: math.log10(min(max(kl, LEAST_KL), 10**0.5)))

    def text(x: float, y: float, words: object, anchor: str = "middle") -> None:
        parts.append(f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#1b1f24">{words}</text>')

    def series(points: list[tuple[float, float]], family: str) -> None:
        colour, line = FAMILIES[family][0], " ".join(f"{x},{y}" for x, y in sorted(points))
        if family != "other recipes":
            parts.append(f'<polyline points="{line}" fill="none" stroke="{colour}"/>')
        parts.extend(f'<circle cx="{x}" cy="{y}" r="3.5" fill="{colour}"/>' for x, y in points)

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
        points = defaultdict(list)
        for recipe, (ratio, kl) in results.items():
            family = next(family for family, (_, pattern) in FAMILIES.items() if re.fullmatch(pattern, recipe))
            points[family] += [(x_of(ratio), y_of(kl))] if 1.5 <= ratio <= 45 and "offload" not in recipe else []
        for family in reversed(FAMILIES):
            series(points[family], family)
    for row, family in enumerate(FAMILIES):
        series([(width - 205, TOP + 10 + 22 * row)], family)
        text(width - 190, TOP + 14 + 22 * row, family, "start")
    box = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {box}>', *parts, "</svg>\n"])
