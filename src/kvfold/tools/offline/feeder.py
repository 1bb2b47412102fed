"""Turns a job's requests into sequences on demand, and writes their results as they finish."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from kvfold.engine.input_processor import InputProcessor
from kvfold.engine.sequence import Sequence
from kvfold.server.apis.base import Context, Reply
from kvfold.server.apis.chat import ChatBody
from kvfold.server.apis.completions import CompletionBody
from kvfold.server.errors import ApiError
from kvfold.server.generation import Generation
from kvfold.server.token_bytes import TokenBytes
from kvfold.tools.offline.placement import Workload
from kvfold.tools.offline.requests import BatchRequest
from kvfold.tools.offline.results import NO_MEMORY, SERVER_ERROR, Results
from kvfold.utils.errors import CacheFullError, Error, SpillError

_USUAL_OUTPUT = 256  # for planning, where a request sets no limit
_ORDERED_TOKENS = 2048
_SIZED_TOKENS = 16  # sizes are worked out for multiples of this


@dataclass(frozen=True, slots=True)
class _Entry:
    request: BatchRequest
    tokens: int
    """The expected tokens of the request's prompts and outputs, for the progress report."""


def _expected_output(sequence: Sequence) -> int:
    is_open = sequence.options.max_tokens is None
    return max(min(sequence.max_output, _USUAL_OUTPUT) if is_open else sequence.max_output, 1)


def _code(error: Exception, otherwise: str) -> str:
    return NO_MEMORY if isinstance(error, CacheFullError) else ApiError.of(error).code or otherwise


class BatchFeeder:
    def __init__(
        self, name: str, input_processor: InputProcessor, results: Results, on_progress: Callable[[int, int], None]
    ) -> None:
        """Tokenise each unanswered request once, to measure the workload and to sort the requests by prefix."""
        assert input_processor.tokenizer is not None
        self.input_processor, self._results, self._on_progress = input_processor, results, on_progress
        self._context = Context(name, TokenBytes(input_processor.tokenizer))
        self._most_bytes = functools.cache(input_processor.most_bytes)
        self._open: dict[Reply, _Entry] = {}
        self._done = self.prompt_tokens = self.completion_tokens = 0
        self.refused: list[tuple[BatchRequest, str, str]] = []
        sizes, keyed = [], []
        for request in results.missing:
            if reply := self._parse(request):
                request_sizes = [
                    (seq.prompt_len, _expected_output(seq), self.size_of(seq)) for seq in reply.generation.sequences
                ]
                # Neighbours in this order share the longest prefixes.
                key = reply.generation.sequences[0].prompt_array[:_ORDERED_TOKENS].astype(">u4").tobytes()
                keyed.append((key, _Entry(request, sum(prompt + output for prompt, output, _ in request_sizes))))
                sizes += request_sizes
        self._entries = [entry for _, entry in sorted(keyed, key=lambda pair: pair[0])]
        self._total = sum(entry.tokens for entry in self._entries)
        prompt, output, size = np.mean(sizes or [(0, 0, 0)], axis=0).tolist()
        usual = np.mean([self._size(*row[:2]) for row in sizes] or [0])
        largest = max((cache_bytes for *_, cache_bytes in sizes), default=0)
        self.workload = Workload(len(sizes), prompt, output, int(np.ceil(size)), largest, int(np.ceil(usual)))

    def size_of(self, sequence: Sequence) -> int:
        """Return the most bytes that a sequence's KV cache can take."""
        return self._size(sequence.prompt_len, sequence.max_output)

    def _size(self, prompt: int, output: int) -> int:
        return self._most_bytes(*(count + -count % _SIZED_TOKENS for count in (prompt, output)))

    def _parse(self, request: BatchRequest) -> Reply | None:
        if request.problem:
            self.refused.append((request, "malformed_line", request.problem))
            return None
        try:
            body = (ChatBody if request.is_chat else CompletionBody).parse(request.body.encode(), self._context)
            translated = body.request(self._context)
            encoded = translated.encode(self.input_processor.prompts, max_bytes=None)
            return body.reply(Generation(translated, encoded, self.input_processor), self._context)
        except (Error, ApiError) as error:
            self.refused.append((request, _code(error, "invalid_request"), str(error)))
            return None

    def sequences(self, input_processor: InputProcessor | None = None) -> Iterator[Sequence]:
        """Yield the sequences of all requests, lazily. To run them on an engine, pass its `input_processor`."""
        self.input_processor = input_processor or self.input_processor
        for entry in self._entries:
            if reply := self._parse(entry.request):
                self._open[reply] = entry
                yield from reply.generation.sequences
            else:
                self._done += entry.tokens

    def settle(self, check_runner: Callable[[], None] = lambda: None) -> None:
        """Write the results of finished and refused requests.

        An error that is not the request's fault, from `check_runner` or a spill file, is raised and stops the job.
        """
        while self.refused:
            self._results.fail(*self.refused.pop(0))
        for reply in [reply for reply in self._open if all(seq.request.done for seq in reply.generation.sequences)]:
            entry = self._open.pop(reply)
            try:
                answer = reply.whole()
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
        running = (seq for reply in self._open for seq in reply.generation.sequences)
        begun = sum(min(seq.cached_len, seq.prompt_len + _expected_output(seq) - 1) for seq in running)
        self._on_progress(self._done + begun, self._total)
