"""Writes the grammar of a whole reply for llguidance: free reasoning, and then tool calls or a constrained answer."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

import llguidance
from llguidance.gbnf_to_lark import any_to_lark

from kvfold.engine.output_decoder import OutputFormat
from kvfold.engine.sampling_params import MOST_SCHEMA_CHARACTERS, OptionError, SamplingParams
from kvfold.models.tokenization.reasoning import HarmonyParser, TagParser
from kvfold.models.tokenization.vocabulary import pattern_of

# Free whitespace would let a model pad without end. These are also the separators with which templates write JSON.
_JSON_OPTIONS = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_ANY_TEXT = "/(?s:.*)/"
_NOT_AN_OBJECT = r"/\s*[^{\s](?s:.*)/"
_MOST_EXPANDED_CHARACTERS = 8 * MOST_SCHEMA_CHARACTERS


class _Rules:
    """Collects a grammar. What users wrote goes into grammars of its own, which the main one refers to by name."""

    def __init__(self, tokens: Mapping[str, int]) -> None:
        self._tokens, self._markers = tokens, pattern_of(tokens)
        self._lines: list[str] = []
        self._grammars: list[dict[str, Any]] = []
        self._schema_characters = 0

    def literal(self, text: str) -> str:
        pieces = enumerate(self._markers.split(text))
        return " ".join(f"<[{self._tokens[piece]}]>" if at % 2 else _quoted(piece) for at, piece in pieces if piece)

    def json(self, schema: Mapping[str, Any]) -> str:
        self._schema_characters += len(json.dumps(schema, ensure_ascii=False))
        if self._schema_characters > _MOST_EXPANDED_CHARACTERS:
            raise OptionError(
                "tools",
                f"tools cannot be enforced: this model needs a copy of $defs for each parameter with a $ref, and the "
                f"copies have over {_MOST_EXPANDED_CHARACTERS:,} characters. Use fewer or smaller definitions.",
            )
        return self.embedded(json_schema={**schema, "x-guidance": _JSON_OPTIONS})

    def until(self, ending: str) -> str:
        if ending in self._tokens:
            return f"{_ANY_TEXT} {self.literal(ending)}"
        return self.named(f"{_ANY_TEXT} {_quoted(ending)}", "[lazy]")

    def embedded(self, **grammar: object) -> str:
        self._grammars.append({"name": f"grammar_{len(self._grammars)}", **grammar})
        return f"@{self._grammars[-1]['name']}"

    def named(self, expression: str, attributes: str = "") -> str:
        self._lines.append(f"{(name := f'rule_{len(self._lines)}')}{attributes}: {expression}")
        return name

    def grammar(self, start: str) -> str:
        return json.dumps(
            {"grammars": [{"lark_grammar": "\n".join([f"start: {start}", *self._lines])}, *self._grammars]}
        )


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def reply_grammar(
    params: SamplingParams,
    output_format: OutputFormat,
    reasoning: HarmonyParser | TagParser | None,
    loose_tools: Collection[str] = (),
) -> str:
    """`reasoning` has read the prompt's end and no output. The `loose_tools` take any object as their arguments."""
    is_harmony, form = isinstance(reasoning, HarmonyParser), output_format.tools if params.may_call else None
    markers = [*output_format.markers.values(), *(form.markers if form else ())]
    rules = _Rules({marker: output_format.added[marker] for marker in markers if marker in output_format.added})
    answer, choices = _answer(params, rules), []
    if form:
        bodies = (
            form.body_rule(tool["name"], _arguments_schema(tool, is_loose=tool["name"] in loose_tools), rules)
            for tool in params.tools
        )
        calls = form.calls_rule(rules.named(" | ".join(bodies)), rules, is_parallel=params.parallel_tool_calls)
        opening, repeats = rules.literal(form.opening), form.may_repeat and params.parallel_tool_calls
        if form.is_bare:
            choices.append(f"({opening})? {calls}")
        elif params.tool_choice == "required" or answer or is_harmony:
            choices.append(f"{opening} {calls}" + f' ("\\n"? {opening} {calls})* "\\n"?' * repeats)
        else:  # the answer is the text that follows any calls
            answer = f"({rules.until(form.opening)} {calls})* {_ANY_TEXT}"
    if params.tool_choice != "required":
        final = rules.literal("<|channel|>final<|message|>" * is_harmony)
        choices.append(f"{final} {answer or (_NOT_AN_OBJECT if form and form.is_bare else _ANY_TEXT)}")
    return rules.grammar(f"{_thinking(reasoning, output_format, rules)} ({' | '.join(choices)})")


def _arguments_schema(tool: Mapping[str, Any], *, is_loose: bool) -> Mapping[str, Any]:
    schema = {} if is_loose else tool["parameters"]
    # JSON Schema allows any further property by default, which a tool that lists its own does not want. But
    # additionalProperties sees only the list beside it, and would ban those of a reference or a combination.
    is_closed = "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
    return {**({"additionalProperties": False} if is_closed else {}), **schema, "type": "object"}


def _answer(params: SamplingParams, rules: _Rules) -> str:
    if params.json_schema is not None:
        return rules.json(params.json_schema)
    if params.regex is not None:
        return rules.embedded(lark_grammar=f"start: /{llguidance.regex_to_lark(params.regex, 'd')}/")
    if params.choice is not None:
        return rules.embedded(lark_grammar=f"start: CHOICE\nCHOICE: {' | '.join(map(_quoted, params.choice))}")
    if params.grammar is None:
        return ""
    try:
        is_gbnf = re.search(r"^[ \t]*+[\w-]++\s*+::=", params.grammar, re.MULTILINE)
        return rules.embedded(lark_grammar=any_to_lark(params.grammar) if is_gbnf else params.grammar)
    except Exception as error:  # the converter raises nothing narrower
        raise OptionError("grammar", f"grammar is not valid GBNF: {error!s:.300}") from None


def _thinking(reasoning: HarmonyParser | TagParser | None, output_format: OutputFormat, rules: _Rules) -> str:
    if isinstance(reasoning, HarmonyParser):
        opening, closing = rules.literal("<|channel|>analysis<|message|>"), rules.literal("<|end|><|start|>assistant")
        return f"({opening} {_ANY_TEXT} {closing})?"
    if reasoning is None or output_format.reasoning is None or reasoning.has_closed_in_prompt:
        return ""
    rest = _ANY_TEXT + r" <[{}]> /\n\n?/?"
    if reasoning.closing is not None:
        return rest.format(reasoning.closing)
    # A vocabulary may have the tags although its model was never taught them.
    template = output_format.template
    blocks = [
        f"<[{opening}]> {rest.format(block.closing)}"
        for opening, block in output_format.reasoning.blocks.items()
        if template.is_mistral_common or output_format.markers[block.closing] in template.source
    ]
    return f"({' | '.join(blocks)})?" if blocks else ""
