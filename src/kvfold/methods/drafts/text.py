"""`text`: what followed the last tokens before is likely to follow them again.

It is close to suffix decoding (arXiv 2411.04975), with a sorted array in place of its trees.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.drafts.base import Drafter, DraftRequest, Guess

if TYPE_CHECKING:
    from kvfold.methods.drafts.suffix_index import SuffixIndex

_DEPTH = 64  # the longest match that is looked for
_MOST_SALTS = 256


@dataclass(frozen=True, kw_only=True)
class Text(Drafter):
    name = "text"

    history: int = 1 << 18
    """How many tokens of earlier replies are kept, for all salts together."""

    def check(self) -> None:
        self.require("history", 0 <= self.history <= 1 << 22, "from 0 to 4194304")

    def guess(self, request: DraftRequest, draft: Sequence[int]) -> Guess | None:
        if request.state is None:
            request.state = _new_index()
        request.state.extend(request.token_ids[len(request.state) :])
        suffix = [*request.token_ids[-_DEPTH:], *draft][-_DEPTH:]
        length, followers = request.state.longest_match(suffix)
        if (replies := request.shared.get("replies", {}).get(request.salt)) and length < _DEPTH:
            length, followers = max((length, followers), replies.longest_match(suffix), key=lambda match: match[0])
        if not followers:
            return None
        token, count = Counter(followers).most_common(1)[0]
        return token, count / len(followers) * (length - 1) / (length + 2)

    def finish(self, request: DraftRequest) -> None:
        if not self.history or len(request.token_ids) == request.prompt_len:
            return
        by_salt: OrderedDict[str, SuffixIndex] = request.shared.setdefault("replies", OrderedDict())
        replies = by_salt.setdefault(request.salt, _new_index())
        by_salt.move_to_end(request.salt)
        replies.extend(request.token_ids[request.prompt_len :])
        replies.end_text()
        if len(replies) > self.history:
            replies.keep_last(self.history // 2)
        while len(by_salt) > _MOST_SALTS or sum(map(len, by_salt.values())) > self.history:
            by_salt.popitem(last=False)


def _new_index() -> SuffixIndex:
    from kvfold.methods.drafts.suffix_index import SuffixIndex  # which imports NumPy

    return SuffixIndex()
