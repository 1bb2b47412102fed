"""A reply that is a series of blocks, as in the Responses and Messages APIs: reasoning, text and tool calls."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from kvfold.engine.request import Delta, RequestOutput, ToolCall
from kvfold.server.apis.base import Json, Reply, encode
from kvfold.server.generation import Generation

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall | None = None
    pieces: list[str] = field(default_factory=list)
    """Of the text, or of a call's arguments."""
    is_open: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockReply(Reply):
    """Each abstract method but `_body` returns the events for its moment."""

    def __init__(self, generation: Generation, *, is_streamed: bool) -> None:
        super().__init__(generation, is_streamed=is_streamed)
        self._blocks: list[Block] = []
        self._has_begun = False

    @abstractmethod
    def _body(self, output: RequestOutput) -> Json: ...

    @abstractmethod
    def _on_begin(self) -> list[Json]: ...

    @abstractmethod
    def _on_open(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _on_text(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def _on_close(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _on_end(self, output: RequestOutput) -> list[Json]: ...

    def whole(self) -> Json:
        for _ in self._read():
            pass
        return self._body(self.generation.choices[0].request.result())

    def events(self) -> Iterator[str]:
        choice = self.generation.choices[0]
        yield self._written(list(self._read()))
        if choice.has_ended:
            yield self._written(self._on_end(choice.request.result()))

    def _written(self, events: list[Json]) -> str:
        return "".join(f"event: {event['type']}\ndata: {encode(event)}\n\n" for event in events)

    def _begin(self) -> list[Json]:
        has_begun, self._has_begun = self._has_begun, True
        return [] if has_begun else self._on_begin()

    def _read(self) -> Iterator[Json]:
        if not (taken := self.generation.choices[0].take()):
            return
        deltas, output = taken
        yield from self._begin()
        for delta in Delta.runs(deltas):
            yield from self._add_delta(delta)
        if output and not (output.text or output.tool_calls):  # clients expect one or the other
            yield from self._add("text", "")
        if output:
            yield from self._close()

    def _add_delta(self, delta: Delta) -> Iterator[Json]:
        if delta.reasoning_content:
            yield from self._add("reasoning", delta.reasoning_content)
        if delta.text:
            yield from self._add("text", delta.text)
        for call in delta.tool_calls:
            yield from self._add("call", call.arguments, call)
            yield from self._close()

    def _add(self, kind: Kind, text: str, call: ToolCall | None = None) -> Iterator[Json]:
        if not (self._blocks and self._blocks[-1].is_open and self._blocks[-1].kind == kind):
            yield from self._close()
            self._blocks.append(Block(len(self._blocks), kind, call))
            yield from self._on_open(self._blocks[-1])
        self._blocks[-1].pieces.append(text)
        yield from self._on_text(self._blocks[-1], text)

    def _close(self) -> Iterator[Json]:
        if self._blocks and self._blocks[-1].is_open:
            self._blocks[-1].is_open = False
            yield from self._on_close(self._blocks[-1])
