"""Builds the tokenizer and the generation settings that a GGUF header describes.

transformers supplies the patterns that split text, and SentencePiece's merges. Its whole conversion is not used,
because it ignores a pattern that it does not know, and loses control tokens such as DeepSeek's.
"""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import GenerationConfig, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS, convert_gguf_tokenizer

from kvfold.models.weights.gguf_config import architecture_of, token_id
from kvfold.models.weights.gguf_header import GgufHeader
from kvfold.utils.errors import InputError

# The names in these tables are the values of tokenizer.ggml.pre.
_SPLITS = GGUF_PRE_TOKENIZER_SPLITS | {"pixtral": GGUF_PRE_TOKENIZER_SPLITS["tekken"]}
_AS_GPT2 = "gpt-2", "phi-2", "mellum", "olmo", "granite-docling"
_DIGITS_THEN_GPT2 = "smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b"
_ADDS_BOS = "llama3", "llama-v3", "llama-bpe", "falcon3", "midm-2.0", "tekken", "pixtral"
_PREFERS_WHOLE_WORDS = *_ADDS_BOS, "smaug-bpe"
_COMPOSES_ACCENTS = "qwen2", "deepseek-r1-qwen"

_SPECIAL_TYPES = TokenType.CONTROL, TokenType.UNKNOWN
_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
# A file keeps only one of a model's end tokens, so llama.cpp knows the others by their spelling.
_ENDINGS = {"<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "</s>", "<eos>"}
_ENDINGS |= {"<end_of_turn>"}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}


def build_tokenizer(header: GgufHeader, context_length: int) -> PreTrainedTokenizerBase:
    """Raises InputError if the file has no tokenizer, or one that would split text differently here."""
    kind, tokens, splitter = _field(header, "model"), _field(header, "tokens"), _field(header, "pre")
    if kind not in ("gpt2", "llama") or not tokens:
        raise _refusal(header, f"its tokenizer is {kind!r:.40}" if tokens else "it has no tokenizer")
    if len(tokens) > header.tensors["token_embd.weight"].shape[0]:
        raise _refusal(header, "it has more tokens than embeddings")
    backend = _byte_level(header) if kind == "gpt2" else _sentencepiece(header)
    backend.add_tokens(_added_tokens(header))
    named = {name: tokens[token] for name, role in _ROLES.items() if (token := token_id(header, role)) is not None}
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        name_or_path=header.files.name,
        chat_template=_chat_templates(header),
        model_max_length=context_length,
        add_bos_token="bos_token" in named
        and _field(header, "add_bos_token", kind == "llama" or splitter in _ADDS_BOS),
        add_eos_token="eos_token" in named and _field(header, "add_eos_token", False),
        **dict.fromkeys(_ROLES) | named,
    )


def build_generation_config(header: GgufHeader) -> GenerationConfig:
    stated = {name: header.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    sampling = {name: value for name, value in stated.items() if value is not None}
    if sampling.get("top_k", 0) < 0:  # which turns it off
        sampling["top_k"] = 0
    if sampling:
        sampling = sampling | {"do_sample": True} if sampling.get("temperature", 1) > 0 else {"do_sample": False}
    ids = [token_id(header, role) for role in ("eos", "eot", "eom")]
    ids += [token for token, text, kind in _typed_tokens(header) if kind == TokenType.CONTROL and text in _ENDINGS]
    return GenerationConfig(
        bos_token_id=token_id(header, "bos"),
        eos_token_id=[token for token in dict.fromkeys(ids) if token is not None] or None,
        pad_token_id=token_id(header, "padding"),
        repetition_penalty=header.metadata.get("general.sampling.penalty_repeat"),
        **sampling,
    )


def _byte_level(header: GgufHeader) -> Tokenizer:
    name, steps = _field(header, "pre", "default"), list[Any]()
    if name in _SPLITS:
        steps.append(pre_tokenizers.Split(Regex(_SPLITS[name]), "isolated"))
    elif name in _DIGITS_THEN_GPT2:
        steps.append(pre_tokenizers.Digits(individual_digits=True))
    elif name not in _AS_GPT2:
        raise _refusal(header, f"its pre-tokenizer is {name!r:.40}, so kvfold does not know how it splits text")
    vocabulary = {text: token for token, text in enumerate(_field(header, "tokens"))}
    merges = [tuple(merge.split(" ")) for merge in _field(header, "merges", [])]
    backend = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name in _PREFERS_WHOLE_WORDS))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=name not in _SPLITS))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    if name in _COMPOSES_ACCENTS:
        backend.normalizer = normalizers.NFC()
    return backend


def _sentencepiece(header: GgufHeader) -> Tokenizer:
    vocabulary = {"tokenizer_type": "llama", "tokens": _field(header, "tokens"), "scores": _field(header, "scores")}
    is_gemma = architecture_of(header).startswith("gemma")
    # llama.cpp puts a space before each run of text, as Phi-3's tokenizer does. Since Mistral made [INST] a token,
    # its templates write that space themselves, so there only the first run gets one.
    style = "gemma" if is_gemma else "llama" if "[INST]" in vocabulary["tokens"] else "phi3"
    converted, _ = convert_gguf_tokenizer(style, vocabulary)
    # The converted tokenizer has Llama's or Gemma's special tokens added, whether the model has them or not.
    backend = Tokenizer(converted.model)
    backend.normalizer, backend.pre_tokenizer = converted.normalizer, converted.pre_tokenizer
    backend.decoder = converted.decoder
    if not (_field(header, "add_space_prefix", True) or is_gemma):
        backend.normalizer, backend.pre_tokenizer = None, pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
        backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    return backend


def _added_tokens(header: GgufHeader) -> list[AddedToken]:
    is_sentencepiece, architecture = _field(header, "model") == "llama", architecture_of(header)
    # Phi-3's turn markers take the white space after them. No file says so, and llama.cpp goes by the model's name.
    strips, added = is_sentencepiece and architecture == "phi3", []
    for _, text, kind in _typed_tokens(header):
        if is_sentencepiece and architecture.startswith("gemma") and not text.strip(" "):
            continue  # transformers has respelled the runs of spaces, and merges them
        if kind in _SPECIAL_TYPES or kind == TokenType.USER_DEFINED:
            rstrip = strips and text not in ("<unk>", "<s>", "<|endoftext|>")
            added.append(AddedToken(text, special=kind in _SPECIAL_TYPES, normalized=False, rstrip=rstrip))
    return added


def _chat_templates(header: GgufHeader) -> dict[str, str] | str | None:
    prefix = "tokenizer.chat_template."
    named = {key.removeprefix(prefix): str(text) for key, text in header.metadata.items() if key.startswith(prefix)}
    default = str(header.metadata.get("tokenizer.chat_template", ""))
    return named | ({"default": default} if default else {}) if named else default or None


def _typed_tokens(header: GgufHeader) -> list[tuple[int, str, int]]:
    """Return the id, the text and the type of each token that is not an ordinary one."""
    pairs = zip(_field(header, "tokens", []), _field(header, "token_type", []), strict=False)
    return [(token, text, kind) for token, (text, kind) in enumerate(pairs) if kind != TokenType.NORMAL]


def _field(header: GgufHeader, key: str, default: Any = None) -> Any:
    return header.metadata.get(f"tokenizer.ggml.{key}", default)


def _refusal(header: GgufHeader, cause: str) -> InputError:
    return InputError(f"Cannot use the tokenizer of {header.files.name}: {cause}. Name the original model instead.")
