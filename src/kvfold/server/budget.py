"""Limits on the memory that requests hold outside the KV pool: bodies, token ids, outputs and log-probabilities."""

from typing import Any

from kvfold.engine.request import Request
from kvfold.engine.sampling_params import OptionError, SamplingParams
from kvfold.server.errors import ApiError
from kvfold.server.generation import SequenceFactory
from kvfold.utils.sizes import format_size

MOST_PROMPT_TOKENS = 1 << 21
MOST_LOGPROB_ENTRIES = 1 << 20
REQUEST_MEMORY = 384 << 20

_ADMITTED_SHARE = 0.75  # the rest is for outputs to grow into
_SMALL_BYTES = 256 << 10  # always admitted; the length of the queue bounds these
# What CPython's objects take, in bytes.
_BODY_BYTE = 4  # in a string that has one wide character
_CHOICE, _PROMPT_TOKEN, _OUTPUT_TOKEN, _BIAS, _LOGPROB, _ALTERNATIVE = 8192, 56, 256, 128, 200, 136


class RequestMemory:
    """One request's memory. It wraps the input processor, so that an oversized request is refused as it is built."""

    def __init__(self, input_processor: SequenceFactory, body_bytes: int) -> None:
        self.input_processor, self.nbytes = input_processor, _BODY_BYTE * body_bytes
        self._prompt_tokens = self._asked_entries = self._alternatives = 0
        self._counted_deltas: dict[Request, int] = {}
        self.entries = 0
        """The number of log-probabilities held, for the prompts and for the outputs so far."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self.input_processor, name)

    def add_body(self, body_bytes: int) -> None:
        self.nbytes += _BODY_BYTE * body_bytes

    def sequence(self, ids: list[int], continues_text: bool, options: SamplingParams) -> Any:
        self._prompt_tokens += len(ids)
        if self._prompt_tokens > MOST_PROMPT_TOKENS:
            message = f"A request's prompts, each counted n times, may have {MOST_PROMPT_TOKENS:,} tokens in all."
            raise OptionError("n", f"{message} Lower n, or send the prompts in several requests.")
        sequence = self.input_processor.sequence(ids, continues_text, options)
        self._counted_deltas[sequence.request] = 0
        self.nbytes += _CHOICE + _PROMPT_TOKEN * len(ids) + _BIAS * len(options.logit_bias)
        if options.logprobs is not None:
            self._alternatives, scored = options.logprobs, len(ids) * options.prompt_logprobs
            longest = min(options.max_tokens or 0, self.input_processor.prompts.limit or MOST_LOGPROB_ENTRIES)
            self._asked_entries += (scored + longest) * (1 + options.logprobs)
            _check_entries(self._asked_entries)
            self._add_logprobs(scored)
        return sequence

    def count_outputs(self) -> None:
        """Add the output that has been generated since the last call to `nbytes` and `entries`."""
        for request, counted in self._counted_deltas.items():
            if deltas := request.deltas[counted:]:
                self._counted_deltas[request] += len(deltas)
                self.nbytes += _OUTPUT_TOKEN * len(deltas)
                self._add_logprobs(sum(len(delta.logprobs) for delta in deltas))

    def _add_logprobs(self, tokens: int) -> None:
        self.entries += tokens * (1 + self._alternatives)
        self.nbytes += tokens * (_LOGPROB + _ALTERNATIVE * self._alternatives)


def _check_entries(count: int) -> None:
    if count > MOST_LOGPROB_ENTRIES:
        raise OptionError(
            "logprobs",
            f"A request may have {MOST_LOGPROB_ENTRIES:,} log-probabilities: one for each token of each choice, with "
            "echo also of its prompt, and one for each alternative. Lower n, max_tokens or the number of "
            "alternatives, or send the prompts in several requests.",
        )


class RequestMemoryBudget:
    """The total over a server's requests. Outputs count as they grow, since most end long before `max_tokens`.

    Only the event loop's thread may use it.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity, self._total = capacity, 0
        self._charged: dict[RequestMemory, int] = {}

    def admit(self, usage: RequestMemory) -> None:
        """Raises a 429 unless the request is small, is alone, or fits beside the others."""
        is_full = self._total + usage.nbytes > _ADMITTED_SHARE * self._capacity
        if is_full and self._charged and usage.nbytes > _SMALL_BYTES:
            raise self._full()
        self._charge(usage)

    def update(self, usage: RequestMemory) -> None:
        """Raises if the request has grown past its own limit, or past its fair share of a total that is used up."""
        before = usage.nbytes
        usage.count_outputs()
        self._charge(usage)
        _check_entries(usage.entries)
        is_full = self._total > self._capacity and len(self._charged) > 1
        if is_full and usage.nbytes > max(before, _SMALL_BYTES, self._capacity // len(self._charged)):
            raise self._full()

    def release(self, usage: RequestMemory) -> None:
        self._total -= self._charged.pop(usage, 0)

    def _charge(self, usage: RequestMemory) -> None:
        self._total += usage.nbytes - self._charged.get(usage, 0)
        self._charged[usage] = usage.nbytes

    def _full(self) -> ApiError:
        message = (
            f"The prompts, outputs and log-probabilities of the requests under way have filled the server's "
            f"--request-memory of {format_size(self._capacity)}. Try again later."
        )
        return ApiError(429, message, code="server_busy")
