"""The recipes that the guides recommend, and their nearest rivals, on the 1.7B model."""

from benchmarks.record import LARGE, Inputs, Json, Record
from benchmarks.study import Study, recipe_table

GROUPS = {
    "in memory": (
        *(
            "q8",
            "q4",
            "q2",
            "turboquant",
            "mixed",
            "compact(keep=0.28)+q4",
            "compact(keep=0.125)+q4",
            "kvzip(keep=0.125)+q4",
        ),
        *("keydiff(keep=0.5, sinks=4, recent=64)+q4", "snapkv(keep=0.5)+adakv+q4"),
    ),
    "with a disk": ("recall(bits=2)", "recall", "offload+f16", "kvtc"),
}


def measure(record: Record, inputs: Inputs) -> None:
    study = Study(LARGE, inputs, "q8")
    for name, recipes in GROUPS.items():
        record.keep(name, study.compare, recipes, True)


def tables(measured: Json) -> dict[str, str]:
    return {"recipes": recipe_table(*(measured[name] for name in GROUPS))}
