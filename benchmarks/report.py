"""Writes every published table and plot from the JSON in benchmarks/results, and the losses that `plan` quotes.

In a page, `<!-- table: NAME -->` and `<!-- end -->` enclose what is written here.
"""

import importlib
import json
import re
from collections import defaultdict
from pathlib import Path

from benchmarks.plot import plot
from benchmarks.record import LARGE, PLANNER_LOSSES, RESULTS, ROOT, SMALL, Json
from benchmarks.suite import NAMES
from benchmarks.tables import mean_kl
from kvfold import Recipe

REGION = re.compile(r"(<!-- table: (?P<name>[\w-]+) -->\n).*?(<!-- end -->)", re.S)


def read_results(folder: Path = RESULTS) -> dict[str, Json]:
    """Return each benchmark's record. Exits unless all are complete, and from one machine with the same inputs."""
    paths = {name: folder / f"{name}.json" for name in NAMES}
    records = {name: json.loads(path.read_text()) for name, path in paths.items() if path.exists()}
    if missing := [name for name in NAMES if not records.get(name, {}).get("is_complete")]:
        raise SystemExit(f"No table was written, because these are not complete: {', '.join(missing)}.")
    machines = {name: record["environment"] | {"commit": None} for name, record in records.items()}
    if others := [name for name in NAMES if machines[name] != machines[NAMES[0]]]:
        raise SystemExit(f"No table was written: {others[0]} is from another machine than {NAMES[0]}.")
    return records


def describe(records: dict[str, Json]) -> str:
    environment, by_commit = records[NAMES[0]]["environment"], defaultdict(list)
    for name, record in records.items():
        by_commit[record["environment"]["commit"]].append(f"`{name}`")
    versions = ", ".join(f"{package} {version}" for package, version in environment["versions"].items())
    commits = (f"`{commit}`" + f" for {', '.join(names)}" * (len(by_commit) > 1) for commit, names in by_commit.items())
    return (
        f"All figures are from one {environment['system']} machine: {environment['processor']}, "
        f"{environment['threads']} threads, {environment['memory_gib']} GiB, kernel `{environment['kernel']}`, "
        f"with {versions}. The commit is {', and '.join(commits)}."
    )


def published_files() -> dict[Path, str]:
    """Return the text that each file with figures should have."""
    records = read_results()
    tables, measured = {"environment": describe(records)}, {name: records[name]["measured"] for name in NAMES}
    for name in NAMES:
        tables |= importlib.import_module(f"benchmarks.suite.{name}").tables(measured[name])
    files = {
        page: REGION.sub(lambda region: f"{region[1]}\n{tables[region['name']]}\n\n{region[3]}", page.read_text())
        for page in (ROOT / "README.md", ROOT / "docs/benchmarks.md", ROOT / "docs/research/measurements.md")
    }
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
