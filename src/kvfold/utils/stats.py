"""What a cache, a store and an engine report about themselves."""

from dataclasses import dataclass, field

NATIVE, MODULES = "native", "transformers"
"""The values of `decoder`."""


@dataclass(frozen=True)
class Stats:
    """A cache's size between two forward passes. Bytes cover the whole batch."""

    tokens_seen: int
    """The length of the input so far, with its padding."""
    tokens_stored: float
    """The mean over all KV heads."""
    bytes: int
    """All that the cache holds in the model's memory. A page that several rows share counts once."""
    peak_bytes: int
    offloaded_bytes: int
    """What the cache holds in the next tier."""
    bytes_16bit: int
    """A plain 16-bit cache of the tokens seen, without padding, and with sliding layers cut to their window."""
    kernel: str
    recipe: str = ""
    """How the tokens are stored now: with `auto`, its stage."""
    decoder: str = field(default="", compare=False)
    """What ran the layers of the last pass: "native", or "transformers" for the model's own modules."""

    @property
    def ratio(self) -> float:
        """How many times smaller than a 16-bit cache this one is."""
        return self.bytes_16bit / self.bytes if self.bytes else 1.0


@dataclass(frozen=True)
class StoreStats:
    hits: int
    """Calls of `open` that found any tokens."""
    misses: int
    asked_tokens: int
    hit_tokens: int
    damaged: int
    """Entries that were listed, and turned out damaged or gone."""
    failures: int
    """How often a tier was out of order."""
    hits_by_tier: dict[str, int]
    """By the furthest tier that a hit needed."""
    bytes_by_tier: dict[str, int]


@dataclass(frozen=True)
class EngineStats:
    """An engine after its last step. Counts are since its start."""

    kv_memory: int
    running_bytes: int
    """What the running requests hold. A page that several share counts once."""
    cached_bytes: int
    """The rest of the pool: prefixes, which give way to requests, and what the store is reading or writing."""
    peak_bytes: int
    bytes_16bit: int
    """Plain 16-bit caches of the running requests."""
    running: int
    peak_running: int
    waiting: int
    steps: int
    read_tokens: int
    """Of prompts, without those that were cached."""
    generated_tokens: int
    recomputed_tokens: int
    swapped_bytes: int
    hit_tokens: dict[str, int]
    """By tier: "pool", or the furthest of the store's that a hit needed."""
    hits: dict[str, int]
    preemptions: dict[str, int]
    """By "swap" and "recompute"."""
    finished: dict[str, int]
    """By "stop", "length", "cancelled" and "error"."""
    kernel: str
    recipe: str = ""
    """How requests are stored now: with `auto`, its stage."""
    decoder: str = ""
    """What ran the layers of the last step: "native", or "transformers" for the model's own modules."""

    @property
    def ratio(self) -> float:
        """How many times smaller than 16-bit caches those of the running requests are."""
        return self.bytes_16bit / self.running_bytes if self.running_bytes else 1.0
