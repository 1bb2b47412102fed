"""The added tokens of any of transformers' tokenizer backends."""

import re
from collections.abc import Iterable
from typing import Any

from transformers import PreTrainedTokenizerBase


def is_mistral_common(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Whether the tokenizer is mistral-common's, which has no template text and no table of added tokens."""
    return any(kind.__name__ == "MistralCommonBackend" for kind in type(tokenizer).__mro__)


def added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """The tokens that are matched whole, special or not, by id."""
    if is_mistral_common(tokenizer):
        return special_tokens(tokenizer)
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items()}


def special_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, str]:
    """The tokens that a reply's text leaves out, by id."""
    if is_mistral_common(tokenizer):
        ids = tokenizer.all_special_ids
        return dict(zip(ids, tokenizer.convert_ids_to_tokens(ids), strict=True))
    return {token: added.content for token, added in tokenizer.added_tokens_decoder.items() if added.special}


def pattern_of(spellings: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of these texts, as one group. It is a trie, since a vocabulary may reserve thousands."""
    trie: dict[str, Any] = {}
    for spelling in filter(None, spellings):
        node = trie
        for character in spelling:
            node = node.setdefault(character, {})
        node[""] = {}

    def written(node: dict[str, Any]) -> str:
        branches = [re.escape(character) + written(node[character]) for character in sorted(node, reverse=True)]
        return "".join(branches) if len(branches) < 2 else f"(?:{'|'.join(branches)})"

    return re.compile(f"({written(trie) or '(?!)'})")
