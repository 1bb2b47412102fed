"""The published methods that kvfold implements. docs/research/methods.md says where ours depart."""

import difflib
import re
import unicodedata
from dataclasses import KW_ONLY, dataclass

from kvfold.methods.base import METHODS_BY_NAME, Method
from kvfold.methods.recipe import Recipe
from kvfold.utils.errors import InputError

_BUILT_IN = [method for method in METHODS_BY_NAME.values() if method.is_built_in()]
UNPUBLISHED = {method.name for method in _BUILT_IN if not method.papers} | {"paced"}
"""The recipe parts and the scheduling policy that are named after no paper."""


@dataclass(frozen=True)
class Source:
    title: str
    authors: str
    year: int | None
    venue: str
    url: str
    arxiv: str | None = None

    @property
    def reference(self) -> str:
        return f"{self.venue} {self.arxiv}" if self.arxiv else self.venue

    def __str__(self) -> str:
        return f"{self.authors} {self.year}, {self.reference}" if self.year else self.reference


@dataclass(frozen=True)
class PublishedMethod:
    """With neither a recipe nor a command, it is how every cache works."""

    name: str
    source: Source
    recipe: str | None = None
    """A recipe that runs as it stands, with the method's part first."""
    _: KW_ONLY
    command: str | None = None
    aliases: tuple[str, ...] = ()
    experimental: bool = False

    @property
    def part(self) -> str | None:
        return self.recipe and _first_part(self.recipe)

    @property
    def needs_calibration(self) -> bool:
        return bool(self.recipe and Recipe.parse(self.recipe).needed_calibration)

    @property
    def family(self) -> str:
        return next(family for family, members in FAMILIES.items() if self in members)


def _arxiv(number: str, authors: str, title: str) -> Source:
    """The year is that of the first version, with which the number begins."""
    return Source(title, authors, 2000 + int(number[:2]), "arXiv", f"https://arxiv.org/abs/{number}", number)


def _declared(family: str) -> tuple[PublishedMethod, ...]:
    """Return the papers that the family's classes declare, oldest first, and last the add-ons and experiments."""

    def order(method: type[Method]) -> tuple[bool, bool, str]:
        return method.is_experimental, method.slot not in ("format", "scorer"), method.papers[0].arxiv

    return tuple(
        PublishedMethod(
            paper.name,
            _arxiv(paper.arxiv, paper.authors, paper.title),
            paper.recipe or method.name,
            aliases=paper.aliases,
            experimental=method.is_experimental,
        )
        for method in sorted((method for method in _BUILT_IN if method.papers and method.family == family), key=order)
        for paper in method.papers
    )


_VLLM = _arxiv(
    "2309.06180", "Kwon et al.", "Efficient Memory Management for Large Language Model Serving with PagedAttention"
)
_WAIT = _arxiv(
    "2504.11320", "Ao et al.", "Optimizing LLM Inference: Fluid-Guided Online Scheduling with Memory Constraints"
)

FAMILIES: dict[str, tuple[PublishedMethod, ...]] = {
    **{family: _declared(family) for family in ("Compression", "Eviction", "Hybrid memory", "Attention")},
    # No recipe names most of the rest, so no class declares them.
    "Hybrid models": (
        PublishedMethod(
            "Gated DeltaNet",
            _arxiv("2412.06464", "Yang et al.", "Gated Delta Networks: Improving Mamba2 with Delta Rule"),
            command="kvfold generate HYBRID_MODEL",
            aliases=("Qwen3-Next",),
        ),
        PublishedMethod(
            "Kimi Linear",
            _arxiv("2510.26692", "Kimi Team", "Kimi Linear: An Expressive, Efficient Attention Architecture"),
            command="kvfold generate HYBRID_MODEL",
            aliases=("Kimi Delta Attention", "KDA"),
        ),
    ),
    "Pages and kernels": (
        PublishedMethod("PagedAttention", _VLLM, aliases=("vLLM",)),
        PublishedMethod(
            "FlashAttention",
            _arxiv(
                "2205.14135",
                "Dao et al.",
                "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness",
            ),
        ),
        PublishedMethod(
            "Flash-Decoding",
            Source(
                "Flash-Decoding for long-context inference",
                "Dao et al.",
                2023,
                "PyTorch blog",
                "https://pytorch.org/blog/flash-decoding/",
            ),
        ),
    ),
    "Reuse": (
        PublishedMethod(
            "CachedAttention",
            _arxiv(
                "2403.19708",
                "Gao et al.",
                "Cost-Efficient Large Language Model Serving for Multi-turn Conversations with CachedAttention",
            ),
            command="kvfold chat --store DIR",
            aliases=("AttentionStore",),
        ),
        PublishedMethod(
            "Prefix caching",
            Source(
                "Automatic Prefix Caching",
                "The vLLM project",
                None,
                "vLLM docs",
                "https://docs.vllm.ai/en/latest/design/prefix_caching/",
            ),
            command="kvfold serve",
            aliases=("Automatic prefix caching",),
        ),
        *_declared("Reuse"),
    ),
    "Scheduling": (
        PublishedMethod(
            "Continuous batching",
            Source(
                "Orca: A Distributed Serving System for Transformer-Based Generative Models",
                "Yu et al.",
                2022,
                "OSDI",
                "https://www.usenix.org/system/files/osdi22-yu.pdf",
            ),
            command="kvfold serve",
            aliases=("Orca",),
        ),
        PublishedMethod(
            "Chunked prefill",
            _arxiv(
                "2403.02310", "Agrawal et al.", "Taming Throughput-Latency Tradeoff in LLM Inference with Sarathi-Serve"
            ),
            command="kvfold serve --policy chunked",
            aliases=("Sarathi", "Sarathi-Serve", "chunked"),
        ),
        PublishedMethod(
            "vLLM's scheduler",
            _VLLM,
            command="kvfold serve --policy prefill-first",
            aliases=("vLLM", "prefill-first"),
        ),
        PublishedMethod("WAIT", _WAIT, command="kvfold serve --policy wait"),
        PublishedMethod(
            "Nested WAIT",
            _WAIT,
            command="kvfold serve --policy nested-wait",
            aliases=("nested-wait-capped",),
        ),
        PublishedMethod("Fluid model", _WAIT, command="kvfold simulate"),
        PublishedMethod(
            "FlexGen",
            _arxiv(
                "2303.06865",
                "Sheng et al.",
                "FlexGen: High-Throughput Generative Inference of Large Language Models with a Single GPU",
            ),
            command="kvfold batch --memory SIZE",
        ),
        PublishedMethod(
            "Mooncake",
            _arxiv(
                "2407.00079", "Qin et al.", "Mooncake: A KVCache-centric Disaggregated Architecture for LLM Serving"
            ),
            command="kvfold serve --replicas 2",
        ),
    ),
}
METHODS = tuple(method for members in FAMILIES.values() for method in members)


def find(name: str) -> list[PublishedMethod]:
    """Look up a name, recipe, part or arXiv number, in any case and punctuation. Raise InputError if there is none."""
    by_key: dict[str, list[PublishedMethod]] = {}
    spellings: dict[str, str] = {}
    for method in METHODS:
        names = *method.aliases, method.part, method.name
        spellings |= {_key(spelling): spelling for spelling in filter(None, names)}
        for key in {_key(spelling) for spelling in (*names, method.recipe, method.source.arxiv) if spelling}:
            by_key.setdefault(key, []).append(method)
    asked, part = _key(name).removeprefix("arxiv"), _key(_first_part(name))
    if matches := by_key.get(asked) or by_key.get(part):
        return matches
    if part in UNPUBLISHED:
        raise InputError(f"{part} is kvfold's own, and not a published method. `kvfold methods` lists those.")
    longer = [key for key in spellings if len(part) > 2 and part in key]
    nearest = [spellings[key] for key in longer[:3] or difflib.get_close_matches(part, spellings, n=2)]
    guess = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    raise InputError(f"kvfold has no method {name[:80]!r}. {guess}`kvfold methods` lists them all.")


def _first_part(recipe: str) -> str:
    return re.split(r"[(+]", recipe)[0]


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))
