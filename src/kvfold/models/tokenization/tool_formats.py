"""How each family of models spells a tool call: a way to read one, and a grammar that makes the model write one.

transformers' `ResponseParser` serves only checkpoints that ship a response template, which those of these families
do not, and it raises on a call that proves to be ordinary text.
"""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, Protocol

Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's arguments, by the tool's name."""
Call = tuple[str, dict[str, Any]]

_DECODER = json.JSONDecoder(strict=False)  # models often put a raw line break in a string
_CLOSED_STRINGS = re.compile(r'(?:[^"]|"(?:[^"\\]|\\.)*+")*+', re.DOTALL)
_JSON_TYPES = {type(None): "null", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_PYTHON_LITERALS = {"True": "true", "False": "false", "None": "null"}


class Rules(Protocol):
    """Each method returns an expression of llguidance's Lark syntax."""

    def literal(self, text: str) -> str:
        """Exactly this text, with any marker in it as its token."""

    def json(self, schema: Mapping[str, Any]) -> str: ...

    def until(self, ending: str) -> str:
        """Any text, and then the ending."""


class ToolFormat(ABC):
    """A call is `opening`, a body and `closing`. With no `closing`, the next opening or the reply's end closes it."""

    opening: ClassVar[str]
    closing: ClassVar[str] = ""
    inner_markers: ClassVar[tuple[str, ...]] = ()
    is_bare: ClassVar[bool] = False
    """Whether a call is a whole reply, whose opening may be left out."""
    may_repeat: ClassVar[bool] = True
    """Whether a reply may have several openings."""
    has_short_ids: ClassVar[bool] = False
    """Whether the template insists on call ids of nine letters and digits."""

    @property
    def markers(self) -> list[str]:
        return [marker for marker in (self.opening, self.closing, *self.inner_markers) if marker]

    @abstractmethod
    def heads(self, names: Collection[str]) -> Collection[str]:
        """Return the texts with which a body may begin, without whitespace."""

    @abstractmethod
    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        """Return a body's calls, and any text that follows them. Raises ValueError if it is no call."""

    @abstractmethod
    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        """Return the grammar of one call's body."""

    def calls_rule(self, body: str, rules: Rules, *, is_parallel: bool) -> str:
        """Return the grammar of what follows one opening, given that of a `body`."""
        return f"{body} {rules.literal(self.closing)}"

    def is_inside_value(self, body: str) -> bool:
        """Whether the body so far ends inside an argument, where a marker is only text."""
        return not _CLOSED_STRINGS.fullmatch(body)


def _call_of(value: object) -> Call:
    if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
        raise ValueError
    if value.keys() - {"name", "arguments", "parameters", "id", "type"}:
        raise ValueError
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments := _DECODER.decode(arguments) if isinstance(arguments, str) else arguments, dict):
        raise ValueError
    return name, arguments


def _object_rule(name: str, key: str, schema: Mapping[str, Any], rules: Rules) -> str:
    head = f'{{"name": "{name}", "{key}": '
    return f'{rules.literal(head)} {rules.json(schema)} "}}"'


class Hermes(ToolFormat):
    """`<tool_call>{"name": ..., "arguments": ...}</tool_call>`, as Qwen 2.5 and 3, SmolLM3 and Granite 4 write too."""

    opening, closing = "<tool_call>", "</tool_call>"

    def heads(self, names: Collection[str]) -> Collection[str]:
        return ['{"']

    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        return [_call_of(_DECODER.decode(body))], ""

    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        return f'"\\n"? {_object_rule(name, "arguments", schema, rules)} "\\n"?'

    @classmethod
    def spell(cls, name: str, arguments: Mapping[str, Any]) -> str:
        body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{cls.opening}\n{body}\n{cls.closing}"


class QwenXml(ToolFormat):
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`. Strings have no quotes."""

    opening, closing = "<tool_call>", "</tool_call>"
    _FUNCTION = re.compile(r"\s*<function=([^>\s]+)>(.*)</function>\s*", re.DOTALL)
    _PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)

    def heads(self, names: Collection[str]) -> Collection[str]:
        return ["<function="]

    def is_inside_value(self, body: str) -> bool:
        return body.rfind("<parameter=") > body.rfind("</parameter>")

    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        if not (function := self._FUNCTION.fullmatch(body)):
            raise ValueError
        properties, arguments = _properties(schemas.get(function[1], {})), {}
        parameters, place = function[2].strip(), 0
        while place < len(parameters):
            if not (parameter := self._PARAMETER.match(parameters, place)):
                raise ValueError
            arguments[parameter[1]], place = _typed(parameter[2], properties.get(parameter[1], {})), parameter.end()
        return [(function[1], arguments)], ""

    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        parts, ending = [rules.literal(f"\n<function={name}>\n")], "\n</parameter>\n"
        definitions = {key: schema[key] for key in ("$defs", "definitions") if key in schema}
        required = set(map(str, schema["required"])) if isinstance(schema.get("required"), list) else set()
        for key, value in _properties(schema).items():
            if not _is_plain_string(value):
                whole = {**definitions, **value} if '"$ref"' in json.dumps(value) else value
                rule = f"{rules.json(whole)} {rules.literal(ending)}"
            elif isinstance(value.get("enum"), list):
                rule = f"({' | '.join(rules.literal(f'{option}{ending}') for option in value['enum'])})"
            else:
                rule = rules.until(ending)
            head = rules.literal(f"<parameter={key}>\n")
            parts.append(f"({head} {rule}){'?' * (key not in required)}")
        return " ".join([*parts, rules.literal("</function>\n")])


def _properties(schema: Mapping[str, Any]) -> dict[str, Mapping[str, Any]]:
    given = schema["properties"] if isinstance(schema.get("properties"), Mapping) else {}
    return {key: value if isinstance(value, Mapping) else {} for key, value in given.items()}


def _is_plain_string(schema: Mapping[str, Any]) -> bool:
    return schema.get("type") == "string" and schema.keys() <= {"type", "enum", "title", "description", "default"}


def _typed(text: str, schema: Mapping[str, Any]) -> object:
    """Return an unquoted value as JSON, unless the schema would rather have it as a string."""
    if _is_plain_string(schema):
        return text
    try:
        value = _DECODER.decode(_PYTHON_LITERALS.get(text.strip(), text))
    except ValueError:
        return text
    options = [schema, *schema["anyOf"]] if isinstance(schema.get("anyOf"), list) else [schema]
    types = str([option.get("type") for option in options if isinstance(option, Mapping)])
    kind = _JSON_TYPES.get(type(value), "string")
    is_declared = kind in types or (kind == "integer" and "number" in types)
    return value if is_declared or "string" not in types else text


class Llama3(ToolFormat):
    """A reply that is only `{"name": ..., "parameters": ...}`, or several of those with semicolons between."""

    opening, is_bare, may_repeat = "<|python_tag|>", True, False

    def heads(self, names: Collection[str]) -> Collection[str]:
        return ['{"name"', '{"type"']

    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        calls = []
        while body := body.lstrip("; \n"):
            value, end = _DECODER.raw_decode(body)
            calls.append(_call_of(value))
            if not value.keys() & {"parameters", "arguments"}:  # any JSON answer may have a name
                raise ValueError
            body = body[end:]
        return calls, ""

    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        return _object_rule(name, "parameters", schema, rules)


class MistralList(ToolFormat):
    """`[TOOL_CALLS][{"name": ..., "arguments": ...}, ...]`, up to version 7 of Mistral's tokenizers."""

    opening, may_repeat, has_short_ids = "[TOOL_CALLS]", False, True

    def heads(self, names: Collection[str]) -> Collection[str]:
        return ["[{"]

    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        values, end = _DECODER.raw_decode(body := body.lstrip())
        return [_call_of(value) for value in values], body[end:]

    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        return _object_rule(name, "arguments", schema, rules)

    def calls_rule(self, body: str, rules: Rules, *, is_parallel: bool) -> str:
        return f'" "? "[" {body}' + f' (", " {body})*' * is_parallel + ' "]"'


class MistralNamed(ToolFormat):
    """`[TOOL_CALLS]NAME[ARGS]{...}` for each call, from version 11 of Mistral's tokenizers on."""

    opening, inner_markers, has_short_ids = "[TOOL_CALLS]", ("[ARGS]", "[CALL_ID]"), True

    def heads(self, names: Collection[str]) -> Collection[str]:
        return [f"{name}[" for name in names]

    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        head, _, rest = body.partition("[ARGS]")
        arguments, end = _DECODER.raw_decode(rest := rest.lstrip())
        return [_call_of({"name": head.partition("[CALL_ID]")[0].strip(), "arguments": arguments})], rest[end:]

    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        return f"{rules.literal(f'{name}[ARGS]')} {rules.json(schema)}"


class Harmony(ToolFormat):
    """gpt-oss's `<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{...}<|call|>`.

    `HarmonyParser` reads the header, and so a body here is the name, a space and the arguments.
    """

    opening, closing, may_repeat = "<|channel|>", "<|call|>", False

    def heads(self, names: Collection[str]) -> Collection[str]:
        return [f"{name}{{" for name in names]

    def parse(self, body: str, schemas: Schemas) -> tuple[list[Call], str]:
        name, _, arguments = body.partition(" ")
        return [_call_of({"name": name, "arguments": arguments})], ""

    def body_rule(self, name: str, schema: Mapping[str, Any], rules: Rules) -> str:
        return f"{rules.literal(f'commentary to=functions.{name} <|constrain|>json<|message|>')} {rules.json(schema)}"

    def calls_rule(self, body: str, rules: Rules, *, is_parallel: bool) -> str:
        return body


def format_in(rendered: str, name: str) -> ToolFormat | None:
    """Return the format in which a rendered chat spells its call of the tool `name`."""
    patterns: dict[str, type[ToolFormat]] = {
        rf"to=functions\.{name}": Harmony,
        rf"<tool_call>\s*<function={name}>": QwenXml,
        rf'<tool_call>\s*\{{[^<]*"{name}"': Hermes,
        rf'\[TOOL_CALLS\]\s*\[\{{[^\]]*"{name}"': MistralList,
        rf"\[TOOL_CALLS\]\s*{name}": MistralNamed,
        rf'\{{"name": "{name}", "parameters": \{{(?!"type")': Llama3,
    }
    return next((kind() for pattern, kind in patterns.items() if re.search(pattern, rendered)), None)
