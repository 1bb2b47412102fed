"""The chained hashes that entries are stored under. What they cover is part of the stored formats."""

import hashlib
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.signedinteger[Any]]


def root_key(*settings: object) -> bytes:
    return hashlib.sha256(json.dumps(["kvfold", *settings], sort_keys=True).encode()).digest()


class Chain:
    """Block 0 is the `opening` tokens and `step` more, and each later block is another `step`.

    An *end* is stored under the last block that its tokens fill, and the rest of them.
    """

    def __init__(self, root: bytes, ids: Ids, opening: int, step: int) -> None:
        self.root, self.ids, self._opening, self._step = root, ids, opening, step
        self._data = ids.astype("<u4").tobytes()
        self._parents: list[bytes] = []
        key = root
        for block in range(self.blocks_in(len(ids))):
            key = hashlib.sha256(
                key + b"B" + self._data[4 * self.tokens_in(block) : 4 * self.tokens_in(block + 1)]
            ).digest()
            self._parents.append(key)
        self.blocks = self._parents

    def blocks_in(self, tokens: int) -> int:
        return max(tokens - self._opening, 0) // self._step

    def tokens_in(self, blocks: int) -> int:
        return self._opening + blocks * self._step if blocks else 0

    def end(self, tokens: int) -> bytes:
        blocks = self.blocks_in(tokens)
        parent = self._parents[blocks - 1] if blocks else self.root
        return hashlib.sha256(parent + b"E" + self._data[4 * self.tokens_in(blocks) : 4 * tokens]).digest()

    def ends(self, longest: int, shortest: int, at_once: int = 2048) -> Iterator[dict[bytes, int]]:
        """Yield the key that an end of each length would have, longest first, `at_once` at a time."""
        for first in range(longest, shortest - 1, -at_once):
            yield {self.end(tokens): tokens for tokens in range(first, max(first - at_once, shortest - 1), -1)}


class AnchoredChain(Chain):
    """A block's key covers only the anchor, its offset, and the tokens from the start of its own span of the text."""

    def __init__(self, root: bytes, ids: Ids, opening: int, step: int, anchor: int, span: int) -> None:
        super().__init__(root, ids, opening, step)
        anchored, self.blocks = hashlib.sha256(root + b"A" + self._data[: 4 * anchor]), list(self._parents)
        digest, start, hashed = anchored, 0, 0
        for block in range(len(self.blocks)):
            begin, end = self.tokens_in(block), self.tokens_in(block + 1)
            if begin < span:
                continue
            if begin - begin % span != start:
                start = hashed = begin - begin % span
                (digest := anchored.copy()).update(start.to_bytes(8, "little"))
            digest.update(self._data[4 * hashed : 4 * (hashed := end)])
            self.blocks[block] = digest.digest()
