"""What to use where. The scenarios are a survey's (arXiv 2603.20397), and the choices follow our measurements."""

from dataclasses import dataclass

EVICTING = "snapkv(budget={budget})+adakv+q4"
"""The evicting recipe, which is given the largest budget that fits."""
COMPACTING = "compact(keep=0.28)+q4", "compact(keep=0.125)+q4"
"""They make a long text about 10 and 20 times smaller."""

_COMPACTS = "It fits a few tokens to stand for each text, in the time of several prefills. Check it with kvfold eval."

REASONS = {
    "exact": "It loses nothing, and it fits.",
    "f16": "A plain 16-bit cache fits, so nothing has to be quantised.",
    "lossless": "It gives the output of f16 from a file, more slowly. For more speed, try --scenario drop-in.",
    "q8": "It halves the cache with next to no loss, and needs no calibration or disk.",
    "q4": "It takes under a third of the bytes, but can change an answer. Check it with kvfold eval.",
    "mixed": "Below q4's size, it loses the least of the formats that keep every token. It needs a calibration.",
    "recall(bits=2)": "It keeps only an index in memory, forgets nothing, and reads few tokens from disk in a step.",
    "recall": "It keeps only the smallest index in memory, forgets nothing, and reads few tokens from disk in a step.",
    "offload+f16": "It is a 16-bit cache on disk. Each step reads all of it, so it is fast only while that is cached.",
    **dict.fromkeys(COMPACTING, _COMPACTS),
    EVICTING: "No format that keeps every token fits without a disk, so it quantises and then forgets the rest.",
}


@dataclass(frozen=True)
class Scenario:
    aim: str
    preferred: tuple[str, ...]
    """Recipes from the least loss to the most. The first that fits is recommended."""
    command: str
    uses_store: bool = False
    quantizes_weights: bool = True


_IN_MEMORY = "f16", "q8", "q4"
_FORGETTING = *COMPACTING, EVICTING
_WITH_DISK = "f16", "lossless", "q8", "q4", "recall(bits=2)", "recall", "offload+f16"
SCENARIOS = {
    "long-context": Scenario("One long text, of which any part may matter.", _WITH_DISK, "generate"),
    "drop-in": Scenario("No calibration, no disk, and the least change.", (*_IN_MEMORY, *_FORGETTING), "generate"),
    "throughput": Scenario("All the users at once, in memory.", (*_IN_MEMORY, "mixed", *_FORGETTING), "serve"),
    "edge": Scenario("Little memory, and no disk to spare.", (*_IN_MEMORY, "mixed", *_FORGETTING), "chat"),
    "multi-turn": Scenario(
        "A later turn may ask about anything, so nothing is evicted, and a store keeps the cache between runs.",
        _WITH_DISK,
        "chat",
        uses_store=True,
    ),
    "prefill-heavy": Scenario(
        "Compression does not shorten a prefill, but a store does away with it for any text that comes again.",
        _WITH_DISK,
        "generate",
        uses_store=True,
    ),
    "accuracy": Scenario(
        "Nothing is quantised or forgotten.",
        ("exact", "f16", "lossless", "offload+f16"),
        "generate",
        quantizes_weights=False,
    ),
}
