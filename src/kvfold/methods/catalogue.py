"""The published methods that kvfold implements. docs/methods.md says where ours depart, and what they measured."""

import difflib
import re
import unicodedata
from dataclasses import KW_ONLY, dataclass

from kvfold.methods.recipe import Recipe
from kvfold.utils.errors import InputError

OWN_PARTS = "exact", "f16", "q8", "q4", "q2", "mixed", "auto"
"""The recipe parts that are named after no paper."""
UNTRACED = {"Anubis": ("gear", "palu"), "Linia": ("linear",)}
"""Names that some summaries list, with the parts that do what is said of them."""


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
    """One that runs as it stands, with the method's own part first."""
    _: KW_ONLY
    command: str | None = None
    aliases: tuple[str, ...] = ()
    experimental: bool = False

    @property
    def part(self) -> str | None:
        return self.recipe and _first_part(self.recipe)

    @property
    def needs_calibration(self) -> bool:
        return bool(self.recipe and Recipe.parse(self.recipe).calibrated_as)

    @property
    def family(self) -> str:
        return next(family for family, members in FAMILIES.items() if self in members)


# By arXiv number: the authors, and the title.
_PAPERS = {
    "2004.05150": ("Beltagy et al.", "Longformer: The Long-Document Transformer"),
    "2006.16236": (
        "Katharopoulos et al.",
        "Transformers are RNNs: Fast Autoregressive Transformers with Linear Attention",
    ),
    "2205.14135": ("Dao et al.", "FlashAttention: Fast and Memory-Efficient Exact Attention with IO-Awareness"),
    "2303.06865": (
        "Sheng et al.",
        "FlexGen: High-Throughput Generative Inference of Large Language Models with a Single GPU",
    ),
    "2305.17118": (
        "Liu et al.",
        "Scissorhands: Exploiting the Persistence of Importance Hypothesis for LLM KV Cache Compression at Test Time",
    ),
    "2306.14048": (
        "Zhang et al.",
        "H2O: Heavy-Hitter Oracle for Efficient Generative Inference of Large Language Models",
    ),
    "2307.08621": ("Sun et al.", "Retentive Network: A Successor to Transformer for Large Language Models"),
    "2309.06180": ("Kwon et al.", "Efficient Memory Management for Large Language Model Serving with PagedAttention"),
    "2309.17453": ("Xiao et al.", "Efficient Streaming Language Models with Attention Sinks"),
    "2310.17157": ("Liu et al.", "Deja Vu: Contextual Sparsity for Efficient LLMs at Inference Time"),
    "2401.18079": (
        "Hooper et al.",
        "KVQuant: Towards 10 Million Context Length LLM Inference with KV Cache Quantization",
    ),
    "2402.02750": ("Liu et al.", "KIVI: A Tuning-Free Asymmetric 2bit Quantization for KV Cache"),
    "2402.04347": ("Zhang et al.", "The Hedgehog & the Porcupine: Expressive Linear Attentions with Softmax Mimicry"),
    "2402.09398": (
        "Dong et al.",
        "Get More with LESS: Synthesizing Recurrence with KV Cache Compression for Efficient LLM Inference",
    ),
    "2403.02310": ("Agrawal et al.", "Taming Throughput-Latency Tradeoff in LLM Inference with Sarathi-Serve"),
    "2403.05527": (
        "Kang et al.",
        "GEAR: An Efficient KV Cache Compression Recipe for Near-Lossless Generative Inference of LLM",
    ),
    "2403.19708": (
        "Gao et al.",
        "Cost-Efficient Large Language Model Serving for Multi-turn Conversations with CachedAttention",
    ),
    "2404.00456": ("Ashkboos et al.", "QuaRot: Outlier-Free 4-Bit Inference in Rotated LLMs"),
    "2404.02258": (
        "Raposo et al.",
        "Mixture-of-Depths: Dynamically allocating compute in transformer-based language models",
    ),
    "2404.14469": ("Li et al.", "SnapKV: LLM Knows What You are Looking for Before Generation"),
    "2405.04434": ("DeepSeek-AI", "DeepSeek-V2: A Strong, Economical, and Efficient Mixture-of-Experts Language Model"),
    "2405.04532": ("Lin et al.", "QServe: W4A8KV4 Quantization and System Co-design for Efficient LLM Serving"),
    "2405.14256": (
        "He et al.",
        "ZipCache: Accurate and Efficient KV Cache Quantization with Salient Token Identification",
    ),
    "2405.14366": ("Liu et al.", "MiniCache: KV Cache Compression in Depth Dimension for Large Language Models"),
    "2406.02069": ("Cai et al.", "PyramidKV: Dynamic KV Cache Compression based on Pyramidal Information Funneling"),
    "2406.10774": ("Tang et al.", "Quest: Query-Aware Sparsity for Efficient Long-Context LLM Inference"),
    "2407.00079": ("Qin et al.", "Mooncake: A KVCache-centric Disaggregated Architecture for LLM Serving"),
    "2407.02490": (
        "Jiang et al.",
        "MInference 1.0: Accelerating Pre-filling for Long-Context LLMs via Dynamic Sparse Attention",
    ),
    "2407.11550": (
        "Feng et al.",
        "Ada-KV: Optimizing KV Cache Eviction by Adaptive Budget Allocation for Efficient LLM Inference",
    ),
    "2407.21118": ("Chang et al.", "Palu: Compressing KV-Cache with Low-Rank Projection"),
    "2410.10254": ("Zhang et al.", "LoLCATs: On Low-Rank Linearizing of Large Language Models"),
    "2410.13184": (
        "He et al.",
        "Router-Tuning: A Simple and Effective Approach for Enabling Dynamic-Depth in Transformers",
    ),
    "2411.17116": ("Acharya et al.", "Star Attention: Efficient LLM Inference over Long Sequences"),
    "2412.06464": ("Yang et al.", "Gated Delta Networks: Improving Mamba2 with Delta Rule"),
    "2502.07864": ("Meng et al.", "TransMLA: Multi-Head Latent Attention Is All You Need"),
    "2502.09921": (
        "Jang et al.",
        "INF2: High-Throughput Generative Inference of Large Language Models using Near-Storage Processing",
    ),
    "2504.11320": ("Ao et al.", "Optimizing LLM Inference: Fluid-Guided Online Scheduling with Memory Constraints"),
    "2504.15364": (
        "Park et al.",
        "KeyDiff: Key Similarity-Based KV Cache Eviction for Long-Context LLM Inference "
        "in Resource-Constrained Environments",
    ),
    "2505.23416": ("Kim et al.", "KVzip: Query-Agnostic KV Cache Compression with Context Reconstruction"),
    "2506.04761": ("Guo et al.", "Log-Linear Attention"),
    "2508.08256": ("Wang et al.", "FIER: Fine-Grained and Efficient KV Cache Retrieval for Long-context LLM Inference"),
    "2510.00636": (
        "Devoto et al.",
        "Expected Attention: KV Cache Compression by Estimating Attention from Future Queries Distribution",
    ),
    "2510.26692": ("Kimi Team", "Kimi Linear: An Expressive, Efficient Attention Architecture"),
}


def _arxiv(number: str) -> Source:
    """The year is that of the first version, with which the number begins."""
    authors, title = _PAPERS[number]
    return Source(title, authors, 2000 + int(number[:2]), "arXiv", f"https://arxiv.org/abs/{number}", number)


FAMILIES: dict[str, tuple[PublishedMethod, ...]] = {
    "Compression": (
        PublishedMethod("KIVI", _arxiv("2402.02750"), "kivi"),
        PublishedMethod("KVQuant", _arxiv("2401.18079"), "kvquant"),
        PublishedMethod("ZipCache", _arxiv("2405.14256"), "zipcache"),
        PublishedMethod("GEAR", _arxiv("2403.05527"), "gear"),
        PublishedMethod("Palu", _arxiv("2407.21118"), "palu"),
        PublishedMethod("MiniCache", _arxiv("2405.14366"), "minicache"),
        PublishedMethod("SmoothAttention", _arxiv("2405.04532"), "smooth+q4", aliases=("QServe",)),
        PublishedMethod("QuaRot", _arxiv("2404.00456"), "rotate+q4"),
        PublishedMethod("MLA", _arxiv("2405.04434"), "mla", aliases=("Multi-head latent attention", "DeepSeek-V2")),
        PublishedMethod("TransMLA", _arxiv("2502.07864"), "mla(rank=128)"),
    ),
    "Eviction": (
        PublishedMethod("StreamingLLM", _arxiv("2309.17453"), "streaming(budget=1024)", aliases=("Attention sinks",)),
        PublishedMethod("H2O", _arxiv("2306.14048"), "h2o(budget=512)"),
        PublishedMethod("Scissorhands", _arxiv("2305.17118"), "scissorhands(budget=512)"),
        PublishedMethod("SnapKV", _arxiv("2404.14469"), "snapkv(keep=0.25)"),
        PublishedMethod("KeyDiff", _arxiv("2504.15364"), "keydiff(keep=0.25)"),
        PublishedMethod("Expected Attention", _arxiv("2510.00636"), "expected(keep=0.25)"),
        PublishedMethod("KVzip", _arxiv("2505.23416"), "kvzip(keep=0.25)"),
        PublishedMethod("Ada-KV", _arxiv("2407.11550"), "adakv+snapkv(keep=0.25)"),
        PublishedMethod("PyramidKV", _arxiv("2406.02069"), "pyramid+snapkv(keep=0.25)"),
    ),
    "Hybrid memory": (
        PublishedMethod("FIER", _arxiv("2508.08256"), "recall"),
        PublishedMethod("INF2", _arxiv("2502.09921"), "offload(near=true)"),
        PublishedMethod("Quest", _arxiv("2406.10774"), "quest"),
    ),
    "Attention": (
        PublishedMethod("Star Attention", _arxiv("2411.17116"), "star"),
        PublishedMethod("MInference", _arxiv("2407.02490"), "minference"),
        PublishedMethod("Longformer", _arxiv("2004.05150"), "longformer"),
        PublishedMethod("LESS", _arxiv("2402.09398"), "less+h2o(budget=256)", experimental=True),
        PublishedMethod("Linear attention", _arxiv("2006.16236"), "linear", experimental=True),
        PublishedMethod("LoLCATs", _arxiv("2410.10254"), "linear", experimental=True),
        PublishedMethod("Hedgehog", _arxiv("2402.04347"), "linear", experimental=True),
        PublishedMethod(
            "RetNet", _arxiv("2307.08621"), "linear(kind=retention)", aliases=("Retention",), experimental=True
        ),
        PublishedMethod(
            "Log-Linear Attention", _arxiv("2506.04761"), "linear(kind=log)", aliases=("Log-Linear",), experimental=True
        ),
        PublishedMethod("Deja Vu", _arxiv("2310.17157"), "dejavu", experimental=True),
        PublishedMethod("Mixture-of-Depths", _arxiv("2404.02258"), "depth", aliases=("MoD",), experimental=True),
        PublishedMethod("Router-Tuning", _arxiv("2410.13184"), "depth", experimental=True),
    ),
    "Hybrid models": (
        PublishedMethod(
            "Gated DeltaNet", _arxiv("2412.06464"), command="kvfold generate HYBRID_MODEL", aliases=("Qwen3-Next",)
        ),
        PublishedMethod(
            "Kimi Linear",
            _arxiv("2510.26692"),
            command="kvfold generate HYBRID_MODEL",
            aliases=("Kimi Delta Attention", "KDA"),
        ),
    ),
    "Pages and kernels": (
        PublishedMethod("PagedAttention", _arxiv("2309.06180"), aliases=("vLLM",)),
        PublishedMethod("FlashAttention", _arxiv("2205.14135")),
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
            "CachedAttention", _arxiv("2403.19708"), command="kvfold chat --store DIR", aliases=("AttentionStore",)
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
            _arxiv("2403.02310"),
            command="kvfold serve --policy chunked",
            aliases=("Sarathi", "Sarathi-Serve", "chunked"),
        ),
        PublishedMethod(
            "vLLM's scheduler",
            _arxiv("2309.06180"),
            command="kvfold serve --policy prefill-first",
            aliases=("vLLM", "prefill-first"),
        ),
        PublishedMethod("WAIT", _arxiv("2504.11320"), command="kvfold serve --policy wait"),
        PublishedMethod(
            "Nested WAIT",
            _arxiv("2504.11320"),
            command="kvfold serve --policy nested-wait",
            aliases=("nested-wait-capped",),
        ),
        PublishedMethod("Fluid model", _arxiv("2504.11320"), command="kvfold simulate"),
        PublishedMethod("FlexGen", _arxiv("2303.06865"), command="kvfold batch --memory SIZE"),
        PublishedMethod("Mooncake", _arxiv("2407.00079"), command="kvfold serve --replicas 2"),
    ),
}
METHODS = tuple(method for members in FAMILIES.values() for method in members)


def find(name: str) -> list[PublishedMethod]:
    """By name, recipe, part or arXiv number, in any case and punctuation. Raises `InputError` if there is none."""
    known: dict[str, list[PublishedMethod]] = {}
    spellings = {_key(own): own for own in UNTRACED}
    for method in METHODS:
        names = *method.aliases, method.part, method.name
        spellings |= {_key(own): own for own in filter(None, names)}
        for key in {_key(own) for own in (*names, method.recipe, method.source.arxiv) if own}:
            known.setdefault(key, []).append(method)
    asked, part = _key(name).removeprefix("arxiv"), _key(_first_part(name))
    if found := known.get(asked) or known.get(part):
        return found
    for untraced, parts in UNTRACED.items():
        if part == _key(untraced):
            raise InputError(f"{untraced} could not be traced to a paper or to code. Use {' or '.join(parts)}.")
    if part in (*OWN_PARTS, "paced"):
        raise InputError(f"{part} is kvfold's own, and not a published method. `kvfold methods` lists those.")
    longer = [key for key in spellings if len(part) > 2 and part in key]
    nearest = [spellings[key] for key in longer[:3] or difflib.get_close_matches(part, spellings, n=2)]
    guess = f"Did you mean {' or '.join(nearest)}? " if nearest else ""
    raise InputError(f"kvfold has no method {name[:80]!r}. {guess}`kvfold methods` lists them all.")


def _first_part(recipe: str) -> str:
    return re.split(r"[(+]", recipe)[0]


def _key(name: str) -> str:
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", name).casefold()))
