"""Writes every published table and plot from the JSON in benchmarks/results, and the losses that `plan` quotes.

In a page, `<!-- table: NAME -->` and `<!-- end -->` enclose what is written here.
"""

import importlib
import json
from pathlib import Path

from benchmarks.plot import plot
from benchmarks.record import LARGE, PLANNER_LOSSES, RESULTS, ROOT, SMALL, Json
from benchmarks.suite import NAMES
from benchmarks.tables import mean_kl
from kvfold import Recipe
from scripts.pages import filled, region

REGION = region("table")


def read_results(folder: Path = RESULTS) -> dict[str, Json]:
    """Return each benchmark's record. Exits unless all are complete, and from one machine, commit and input."""
    paths = {name: folder / f"{name}.json" for name in NAMES}
    records = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    if missing := [name for name in NAMES if not records.get(name, {}).get("is_complete")]:
        raise SystemExit(f"No table was written, because these are not complete: {', '.join(missing)}.")
    if others := [name for name in NAMES if records[name]["environment"] != records[NAMES[0]]["environment"]]:
        raise SystemExit(f"No table was written: {others[0]} is from another machine or commit than {NAMES[0]}.")
    return records


def describe(environment: Json) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in environment["versions"].items())
    return (
        f"All figures are from commit `{environment['commit']}` on one {environment['system']} machine: "
        f"{environment['processor']}, {environment['threads']} threads, {environment['memory_gib']} GiB, "
        f"kernel `{environment['kernel']}`, with {versions}."
    )


def published_files() -> dict[Path, str]:
    """Return the text that each file with figures should have."""
    records = read_results()
    measured = {name: records[name]["measured"] for name in NAMES}
    tables = {"environment": describe(records[NAMES[0]]["environment"])}
    for name in NAMES:
        tables |= importlib.import_module(f"benchmarks.suite.{name}").tables(measured[name])
    pages = ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/research/measurements.md"
    files = {page: filled(page, "table", tables) for page in pages}
    points = {
        model: {
            recipe: (result["ratio"], mean_kl(result["kl"]).mean)
            for group in measured[name].values()
            for recipe, result in group.items()
        }
        for model, name in ((LARGE, "recipes"), (SMALL, "methods"))
    }
    losses = {
        model: {str(Recipe.parse(name)): round(kl, 4) for name, (_, kl) in results.items() if ": " not in name}
        for model, results in points.items()
    }
    files[ROOT / PLANNER_LOSSES] = json.dumps(losses, indent=1) + "\n"
    files[ROOT / "docs/images/loss-against-size.svg"] = plot({Path(model).name: points[model] for model in points})
    return files


def main() -> None:
    for path, text in published_files().items():
        path.write_text(text)


if __name__ == "__main__":
    main()
