"""Splits a request's output tokens into text, reasoning and tool calls."""

import functools
from collections.abc import Sequence

from transformers import PreTrainedTokenizerBase

from kvfold.engine.detokenizer import Detokenizer
from kvfold.engine.request import Delta
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.tool_parser import ToolParser
from kvfold.models.tokenization.reasoning import Part, ReasoningFormat
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.tool_formats import Harmony, ToolFormat
from kvfold.models.tokenization.tool_use import ToolUse
from kvfold.models.tokenization.vocabulary import added_tokens, special_tokens
from kvfold.utils.errors import InputError


class OutputFormat:
    """A tokenizer's special tokens, reasoning markers and spelling of tool calls, which all of its requests share."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase | None) -> None:
        self.tokenizer = tokenizer
        self.special = {} if tokenizer is None else special_tokens(tokenizer)
        self.added = {} if tokenizer is None else {text: token for token, text in added_tokens(tokenizer).items()}
        self.reasoning = None if tokenizer is None else ReasoningFormat(tokenizer)
        self.markers = self.reasoning.markers if self.reasoning else {}
        self._openings = {spelling[:2] for spelling in (*self.special.values(), *self.markers.values())}

    @functools.cached_property
    def template(self) -> ChatTemplate:
        if self.tokenizer is None:
            raise InputError("Tools and structured output need the engine to have a tokenizer.")
        return ChatTemplate(self.tokenizer)

    @functools.cached_property
    def tools(self) -> ToolFormat:
        return ToolUse(self.template).format

    def spanning(self, stops: list[str]) -> list[str]:
        """Return the stop strings that may reach into a token which the text leaves out."""
        return [stop for stop in stops if any(opening in stop for opening in self._openings)]


class OutputDecoder:
    """Stop strings apply to the content and its calls. Only one that names a marker, as "</think>", ends reasoning."""

    def __init__(
        self, output_format: OutputFormat, prompt: Sequence[int], params: SamplingParams, *, continues_text: bool
    ) -> None:
        self._format, self._skips_special = output_format, params.skip_special_tokens
        tokenizer, stops, keeps_stop = output_format.tokenizer, params.stops, params.include_stop_str_in_output
        self._tool_parser, self._signs = None, {}
        if params.tools and params.tool_choice != "none":
            schemas = {tool["name"]: tool["parameters"] for tool in params.tools}
            self._tool_parser = ToolParser(
                output_format.tools, schemas, output_format.added, is_parallel=params.parallel_tool_calls
            )
            for marker, sign in self._tool_parser.signs.items():
                self._signs[output_format.added[marker]] = sign
                stops = [*stops, *(stop.replace(marker, sign) for stop in stops if marker in stop)]
        before = prompt if continues_text else []
        self.content = Detokenizer(tokenizer, before, stops, output_format.spanning(stops), keeps_stop=keeps_stop)
        if params.constraint_name:  # its grammar allows only line breaks after the reasoning, and a space is its own
            self.content.whitespace = "\n"
        self._current = self._reasoning = self.content
        self.reasoning_parser = None
        if output_format.reasoning and output_format.markers and not continues_text:
            self.reasoning_parser = output_format.reasoning.parser(prompt)
            named = [stop for stop in stops if any(marker in stop for marker in output_format.markers.values())]
            self._reasoning = Detokenizer(tokenizer, [], named, named)
            self._reasoning.skips_whitespace = True
        self._trailing = ""
        self.is_content = True
        """Whether the last token belongs to the content, and not to the reasoning."""

    @property
    def has_stopped(self) -> bool:
        return self._current.stop_string is not None or bool(self._tool_parser and self._tool_parser.has_stopped)

    @property
    def stop_string(self) -> str | None:
        stop = self._current.stop_string
        for marker, sign in self._tool_parser.signs.items() if self._tool_parser else ():
            stop = stop and stop.replace(sign, marker)
        return stop

    def add(self, token: int, *, may_stop: bool = True, is_eos: bool = False) -> Delta:
        output_format, parser = self._format, self.reasoning_parser
        part = parser.part_of(token) if parser else Part.CONTENT
        if self._tool_parser and parser and parser.recipient:
            if part is Part.MARKUP:  # the end of a harmony header, which has named the tool
                head = f"{self._tool_parser.signs[Harmony.opening]}{parser.recipient} "
                return self._switch_to(self.content) + self._routed(self.content.add_text(head))
            part = Part.CONTENT
        self.is_content = part is Part.CONTENT
        if self.is_content and not is_eos and token in self._signs:
            return self._switch_to(self.content) + self._routed(self.content.add_text(self._signs[token], may_stop))
        if part is Part.MARKUP or is_eos or (token in output_format.special and self._skips_special):
            spelling = output_format.special.get(token) or (
                output_format.reasoning.decode([token]) if output_format.reasoning else ""
            )
            return self._routed(self._current.add_hidden(spelling, may_stop=may_stop))
        earlier = self._switch_to(self.content if self.is_content else self._reasoning)
        if token in output_format.special:
            return earlier + self._routed(self._current.add_text(output_format.special[token], may_stop))
        return earlier + self._routed(self._current.add(token, may_stop=may_stop))

    def end(self) -> Delta:
        """Return all that was held back."""
        rest = self._routed(self._current.end())
        if not self._tool_parser:
            return rest
        text, calls = self._tool_parser.add("", is_last=True)
        return rest + Delta(text, tool_calls=calls)

    def _switch_to(self, target: Detokenizer) -> Delta:
        if target is self._current:
            return Delta("")
        earlier, self._current = self._routed(self._current.end()), target
        target.skips_whitespace = not target.length
        return earlier

    def _routed(self, text: str) -> Delta:
        if self._current is not self.content:
            text = self._trailing + text
            self._trailing = text[len(text.rstrip()) :]  # only pads the closing tag, unless more follows
            return Delta("", reasoning_content=text.rstrip())
        text, calls = self._tool_parser.add(text) if self._tool_parser else (text, [])
        return Delta(text, tool_calls=calls)
