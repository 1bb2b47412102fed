"""Turns a job's requests into sequences as they are wanted, and writes their answers as they end."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kvfold.engine.input_processor import InputProcessor
from kvfold.engine.sequence import Sequence
from kvfold.server.errors import ApiError
from kvfold.server.openai_request import OpenAIRequest
from kvfold.server.schema import ChatBody, CompletionBody
from kvfold.server.token_bytes import TokenBytes
from kvfold.tools.offline.placement import Workload
from kvfold.tools.offline.requests import BatchRequest
from kvfold.tools.offline.results import NO_MEMORY, SERVER_ERROR, Results
from kvfold.utils.errors import CacheFullError, Error, SpillError

_USUAL_REPLY = 256  # for planning, where a request sets no limit
_ORDERED_TOKENS = 2048
_SIZED_TOKENS = 16  # sizes are worked out for multiples of this


@dataclass(frozen=True, slots=True)
class _Entry:
    request: BatchRequest
    tokens: int
    """That it is expected to read and to write."""


def _expected_reply(sequence: Sequence) -> int:
    is_open = sequence.options.max_tokens is None
    return max(min(sequence.max_output, _USUAL_REPLY) if is_open else sequence.max_output, 1)


def _code(error: Exception, otherwise: str) -> str:
    return NO_MEMORY if isinstance(error, CacheFullError) else ApiError.of(error).code or otherwise


class BatchFeeder:
    def __init__(
        self, name: str, input_processor: InputProcessor, results: Results, on_progress: Callable[[int, int], None]
    ) -> None:
        """Reads all the missing requests once, for their sizes and their order."""
        assert input_processor.tokenizer is not None
        self._name, self.input_processor, self._results, self._on_progress = (
            name,
            input_processor,
            results,
            on_progress,
        )
        self._spelling, self._most_bytes = (
            TokenBytes(input_processor.tokenizer),
            functools.cache(input_processor.most_bytes),
        )
        self._open: dict[OpenAIRequest, _Entry] = {}
        self._done = self.prompt_tokens = self.completion_tokens = 0
        self.refused: list[tuple[BatchRequest, str, str]] = []
        sizes, keyed = [], []
        for request in results.missing:
            if order := self._order(request):
                own = [(one.prompt, _expected_reply(one), self.size_of(one)) for one in order.sequences]
                # Neighbours in this order share the longest beginnings.
                key = order.sequences[0].prompt_array[:_ORDERED_TOKENS].astype(">u4").tobytes()
                keyed.append((key, _Entry(request, sum(prompt + reply for prompt, reply, _ in own))))
                sizes += own
        self._entries = [entry for _, entry in sorted(keyed, key=lambda own: own[0])]
        self._total = sum(own.tokens for own in self._entries)
        prompt, reply, size = np.mean(sizes or [(0, 0, 0)], axis=0).tolist()
        usual = np.mean([self._size(*own[:2]) for own in sizes] or [0])
        largest = max((own for *_, own in sizes), default=0)
        self.work = Workload(len(sizes), prompt, reply, int(np.ceil(size)), largest, int(np.ceil(usual)))

    def size_of(self, sequence: Sequence) -> int:
        """The most that its cache can take."""
        return self._size(sequence.prompt, sequence.max_output)

    def _size(self, prompt: int, reply: int) -> int:
        return self._most_bytes(*(own + -own % _SIZED_TOKENS for own in (prompt, reply)))

    def _order(self, request: BatchRequest) -> OpenAIRequest | None:
        if request.problem:
            self.refused.append((request, "malformed_line", request.problem))
            return None
        try:
            body = (ChatBody if request.is_chat else CompletionBody).parse(request.body.encode())
            return OpenAIRequest(self._name, body, self.input_processor, self._spelling, max_text_bytes=None)
        except (Error, ApiError) as error:
            self.refused.append((request, _code(error, "invalid_request"), str(error)))
            return None

    def sequences(self, input_processor: InputProcessor | None = None) -> Iterator[Sequence]:
        """An engine has a `door` of its own."""
        self.input_processor = input_processor or self.input_processor
        for entry in self._entries:
            if order := self._order(entry.request):
                self._open[order] = entry
                yield from order.sequences
            else:
                self._done += entry.tokens

    def settle(self, check_runner: Callable[[], None] = lambda: None) -> None:
        """Writes what has ended or been refused. A fault of the machine is no answer, and stops the job."""
        while self.refused:
            self._results.fail(*self.refused.pop(0))
        for order in [own for own in self._open if all(one.request.done for one in own.sequences)]:
            entry = self._open.pop(order)
            try:
                answer = order.answer()
            except Error as error:
                check_runner()
                if isinstance(error, SpillError):
                    raise
                self._results.fail(entry.request, _code(error, SERVER_ERROR), str(error))
            else:
                self._results.answer(entry.request, answer)
                self.prompt_tokens += answer["usage"]["prompt_tokens"]
                self.completion_tokens += answer["usage"]["completion_tokens"]
            self._done += entry.tokens
        running = (own for order in self._open for own in order.sequences)
        begun = sum(min(own.cached, own.prompt + _expected_reply(own) - 1) for own in running)
        self._on_progress(self._done + begun, self._total)
