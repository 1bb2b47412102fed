"""StreamingLLM: Efficient Streaming Language Models with Attention Sinks (arXiv 2309.17453)."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from kvfold.methods.eviction.base import Scorer

if TYPE_CHECKING:
    from torch import Tensor

    from kvfold.methods.eviction.view import HeadView


@dataclass(frozen=True, kw_only=True)
class Streaming(Scorer):
    """Keeps the sinks and the newest tokens."""

    name = "streaming"
    comparable = False
    continuous = True

    sinks: int = 4
    shift: bool = True
    """Positions are slots inside the cache, as in the paper, so a stream can run past the model's context.

    Only distances matter to a rotary embedding, so it is enough to move the sinks up to the oldest survivor.
    """

    def score(self, head: "HeadView") -> "Tensor":
        return head.positions - head.tokens_seen
