"""The generated parts of the manual's pages, which stand between `<!-- KIND: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path


def region(kind: str) -> re.Pattern[str]:
    return re.compile(rf"(<!-- {kind}: (?P<name>[\w-]+) -->\n).*?(<!-- end -->)", re.S)


def filled(page: Path, kind: str, texts: Mapping[str, str]) -> str:
    """Return the page with the text of that name in each region of this kind."""
    return region(kind).sub(lambda found: f"{found[1]}\n{texts[found['name']]}\n\n{found[3]}", page.read_text())


def table(header: Sequence[str], rows: Iterable[Sequence[str]], *, has_figures: bool = False) -> str:
    """Figures are aligned to the right, in all columns but the first."""
    lines = [header, ["---", *["--:" if has_figures else "---"] * (len(header) - 1)], *rows]
    return "\n".join("| " + " | ".join(cell.strip().replace("|", " or ") for cell in cells) + " |" for cells in lines)
