"""The bytes of single tokens, for log-probabilities."""

import functools
import re

from transformers import PreTrainedTokenizerBase
from transformers.convert_slow_tokenizer import bytes_to_unicode

from kvfold.models.tokenization.vocabulary import special_tokens

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}  # in byte-level vocabularies


class TokenBytes:
    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self._tokenizer = tokenizer
        self._anchor: list[int] = tokenizer.encode("a", add_special_tokens=False)  # keeps a token's leading space
        self._anchor_length = len(self.decode(self._anchor))
        self.silent = special_tokens(tokenizer).keys()
        self.bytes_of = functools.cache(self._bytes_of)

    def decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def _bytes_of(self, token: int) -> bytes:
        text = self.decode([*self._anchor, token])[self._anchor_length :]
        if "\N{REPLACEMENT CHARACTER}" in text:
            written = str(self._tokenizer.convert_ids_to_tokens(token))
            if byte := _BYTE_TOKEN.fullmatch(written):
                return bytes.fromhex(byte[1])
            if all(character in _BYTE_OF for character in written):
                return bytes(_BYTE_OF[character] for character in written)
        return text.encode()

    def name_of(self, token: int) -> str:
        """Return a token's text. A token that is not whole characters gets OpenAI's `bytes:` form."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
