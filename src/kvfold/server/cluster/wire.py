"""Converts what passes between the gateway and the replicas to and from plain values. A message is (kind, content)."""

import dataclasses
from typing import Any

import numpy as np
import xxhash

from kvfold.engine.request import Delta, Logprob, RequestOutput, ToolCall
from kvfold.engine.sampling_params import OptionError, SamplingParams
from kvfold.utils import errors

BLOCK_TOKENS = 16
Message = tuple[str, Any]


class ReplicaLost(Exception):
    """A replica has stopped. The request may be retried on another."""


def blocks_of(salt: str, ids: list[int]) -> list[int]:
    """Return a hash for each whole block of tokens, which covers the salt and all tokens up to the block's end."""
    data, size, digest = np.array(ids, "<u4").tobytes(), 4 * BLOCK_TOKENS, xxhash.xxh3_64(salt.encode())
    blocks = []
    for end in range(size, len(data) + 1, size):
        digest.update(data[end - size : end])
        blocks.append(digest.intdigest())
    return blocks


def plain_options(options: SamplingParams) -> dict[str, Any]:
    return {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}


def plain_logprobs(logprobs: list[Logprob]) -> list[Any]:
    return [(entry.token_id, entry.logprob, entry.top, entry.is_content) for entry in logprobs]


def logprobs_of(plain: list[Any]) -> list[Logprob]:
    return [Logprob(*fields) for fields in plain]


def _plain_calls(calls: list[ToolCall]) -> list[Any]:
    return [dataclasses.astuple(call) for call in calls]


def _calls_of(plain: list[Any]) -> list[ToolCall]:
    return [ToolCall(*fields) for fields in plain]


def plain_deltas(deltas: list[Delta]) -> list[Any]:
    return [
        (run.text, plain_logprobs(run.logprobs), run.reasoning_content, _plain_calls(run.tool_calls))
        for run in Delta.runs(deltas)
    ]


def deltas_of(plain: list[Any]) -> list[Delta]:
    return [Delta(text, logprobs_of(scores), reasoning, _calls_of(calls)) for text, scores, reasoning, calls in plain]


def plain_output(output: RequestOutput) -> dict[str, Any]:
    scores = {name: plain_logprobs(getattr(output, name)) for name in ("logprobs", "prompt_logprobs")}
    return vars(output) | scores | {"tool_calls": _plain_calls(output.tool_calls)}


def output_of(plain: dict[str, Any]) -> RequestOutput:
    nested: dict[str, Any] = {name: logprobs_of(plain[name]) for name in ("logprobs", "prompt_logprobs")}
    nested["tool_calls"] = _calls_of(plain["tool_calls"])
    return RequestOutput(**plain | nested)


def plain_error(error: Exception) -> tuple[str, str, str | None]:
    if isinstance(error, ReplicaLost | errors.Error):
        return type(error).__name__, str(error), getattr(error, "option", None)
    return "Error", f"The request failed with {type(error).__name__}.", None


def error_of(plain: tuple[str, str, str | None]) -> Exception:
    name, message, option = plain
    if option is not None:
        return OptionError(option, message)
    error: Exception = (ReplicaLost if name == ReplicaLost.__name__ else getattr(errors, name, errors.Error))(message)
    return error
