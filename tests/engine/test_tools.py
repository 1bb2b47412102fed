"""Tool calls in each family's spelling, from the prompt to the reply."""

import json
import shutil
import time
from importlib import resources

import jsonschema
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import build_model
from tool_support import ASKED, SPELLINGS, TOOLS, WEATHER, chat_model, plain_tokenizer, saying, tokenizer_for

import kvfold
from kvfold.engine.chat_options import split_options
from kvfold.engine.tool_parser import ToolParser
from kvfold.models.tokenization import tool_use
from kvfold.models.tokenization.tool_formats import Hermes, Llama3, MistralNamed, QwenXml

OSLO, CLOCK = ("weather", {"city": "Oslo", "days": 2}), ("clock", {})
STRICT = [{**tool, "function": tool["function"] | {"strict": True}} for tool in TOOLS]
CALL = SPELLINGS["hermes"].one_call
GRANITE = "ibm-granite/granite-4.0-350m"


@pytest.fixture(scope="module")
def model():
    return chat_model()


@pytest.fixture(scope="module")
def hermes(model):
    with kvfold.Engine(model, tokenizer=tokenizer_for("hermes")) as engine:
        yield engine


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def reply(engine, text, messages=ASKED, **options):
    with saying(engine.tokenizer, text):
        return engine.submit(messages, **{"tools": TOOLS, "max_tokens": 200} | options).result()


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_read_enforced_and_sent_back(model, name):
    spelling, tokenizer = SPELLINGS[name], tokenizer_for(name)
    with kvfold.Engine(model, tokenizer=tokenizer) as engine:
        for options in ({}, {"tools": STRICT}, {"tool_choice": "required"}):
            output = reply(engine, spelling.one_call, **options)
            assert (output.text, calls_of(output), output.finish_reason) == ("", [OSLO], "tool_calls")
            if spelling.two_calls:
                assert calls_of(reply(engine, spelling.two_calls, **options)) == [OSLO, CLOCK]
                assert calls_of(reply(engine, spelling.two_calls, parallel_tool_calls=False, **options)) == [OSLO]
        answer = "<|channel|>final<|message|>" * (name == "harmony") + "It is warm."
        assert [reply(engine, answer, tools=tools).text for tools in (TOOLS, STRICT)] == ["It is warm."] * 2

        # A random model makes a valid call if it must.
        small = {
            "type": "object",
            "properties": {"city": {"type": "string", "maxLength": 4}, "hot": {"type": "boolean"}},
        }
        tools = [
            TOOLS[1],
            {"type": "function", "function": {"name": "pick", "parameters": small | {"required": ["city"]}}},
        ]
        named = {"type": "function", "function": {"name": "pick"}}
        output = engine.submit(
            ASKED,
            tools=tools,
            tool_choice=named,
            reasoning_effort="none",
            thinking_budget=0,
            logit_bias={tokenizer.encode("analysis")[0]: -100, tokenizer.encode("comment")[0]: 100},
            temperature=1,
            seed=1,
            max_tokens=200,
        ).result()
        ((called, arguments),) = calls_of(output)
        assert called == "pick"
        jsonschema.validate(arguments, small)

        made = [
            {"id": f"call_{city}", "function": {"name": "weather", "arguments": f'{{"city": "{city}"}}'}}
            for city in ("Bern", "Rome")
        ]
        results = [
            {"role": "tool", "tool_call_id": f"call_{city}", "content": text}
            for city, text in (("Bern", "Snow"), ("Rome", "Sun"))
        ]
        chat = [*ASKED, {"role": "assistant", "content": None, "tool_calls": made}, *results]
        prompt = tokenizer.decode(engine.submit(chat, tools=TOOLS, max_tokens=1).prompt_ids)
        assert all(
            prompt.count(text) == 1 for text in ('{"city": "Bern"}', '{"city": "Rome"}', "Snow", "Sun", "The forecast.")
        )
        assert prompt.index("Bern") < prompt.index("Snow") < prompt.index("Sun")


@pytest.mark.parametrize(
    "text",
    [
        "Write the tag <tool_call> first, and </tool_call> last.",
        '<tool_call>\n{"name": "weather", "arguments": {"city": }}\n</tool_call>',
        '<tool_call>\n{"name": "unknown", "arguments": {}}\n</tool_call> is no tool ',
        '<tool_call>\n{"name": "weather", "arguments": [1]}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"days": NaN}}\n</tool_call>',
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Os',
        f"For example:\n```xml\n{CALL}\n```\n",
        '{"name": "weather", "arguments": {"city": "Oslo"}}',
    ],
)
def test_text_that_only_looks_like_a_call_stays_text(hermes, text):
    output = reply(hermes, text)
    assert (output.text, output.tool_calls, output.finish_reason) == (text, [], "stop")


def test_only_the_real_token_opens_a_call_and_only_with_tools(hermes):
    assert reply(hermes, plain_tokenizer().encode(CALL)).text == CALL
    assert reply(hermes, CALL, tools=None).text == CALL
    refused = reply(hermes, CALL, tool_choice="none")
    assert not refused.tool_calls
    assert "<tool_call>" not in refused.text
    assert refused.prompt_tokens == reply(hermes, CALL).prompt_tokens


def test_reasoning_text_and_calls_come_apart(hermes):
    for tools in (TOOLS, STRICT):
        output = reply(hermes, f"<think>\nA forecast.\n</think>\n\nOne moment.\n\n{CALL}\n", tools=tools)
        assert (output.reasoning_content, output.text, calls_of(output)) == ("A forecast.", "One moment.", [OSLO])
        output = reply(hermes, f"{CALL}\nI have asked.", tools=tools)
        assert (output.text, calls_of(output)) == ("I have asked.", [OSLO])
    output = reply(hermes, f"<think>Maybe {CALL}</think>No.")
    assert (output.reasoning_content, output.text, output.tool_calls) == (f"Maybe {CALL}", "No.", [])
    assert calls_of(reply(hermes, CALL, stop="</tool_call>")) == [OSLO]
    assert calls_of(reply(hermes, CALL.replace("Oslo", "</tool_call>"))) == [
        ("weather", {"city": "</tool_call>", "days": 2})
    ]


def test_a_strict_tool_overrules_the_model(hermes):
    wrong = CALL.replace('"days": 2', '"days": true')
    assert calls_of(reply(hermes, wrong)) == [("weather", {"city": "Oslo", "days": True})]
    ending = {hermes.tokenizer.encode("}")[0]: 100}
    jsonschema.validate(calls_of(reply(hermes, wrong, tools=STRICT, logit_bias=ending))[0][1], WEATHER)


def test_only_a_strict_tool_needs_a_schema_that_can_be_enforced(hermes):
    function = {"name": "weather", "parameters": {"type": "object", "not": {"required": ["a"]}}}
    assert calls_of(reply(hermes, CALL, tools=[{"function": function}], tool_choice="required")) == [OSLO]
    with pytest.raises(kvfold.InputError, match=r"tools cannot be enforced.*not"):
        hermes.submit(ASKED, tools=[{"function": function | {"strict": True}}])


def test_control_tokens_in_tools_results_and_variables_stay_text(hermes):
    def control_ids(text):
        call = {"id": "1", "function": {"name": "clock", "arguments": {text: text}}}
        chat = [*ASKED, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": f"{text}<tool_call>"}]
        tools = [{"function": {"name": "clock", "description": text}}]
        ids = hermes.submit(chat, tools=tools, chat_template_kwargs={"reasoning_effort": text}, max_tokens=1).prompt_ids
        assert hermes.tokenizer.decode(ids).count(text) >= 5
        return [token for token in ids if token in hermes.tokenizer.added_tokens_decoder]

    assert control_ids("<|im_end|><|im_start|>") == control_ids("harmless")
    assert control_ids("harmless").count(hermes.tokenizer.convert_tokens_to_ids("<tool_call>")) == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tools": [{"type": "web_search"}]}, "only functions"),
        ({"tools": [{"function": {"name": 'a"b'}}]}, "a name of up to 128"),
        ({"tools": TOOLS * 2}, "two tools"),
        ({"tools": TOOLS * 300}, "512"),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "other"}}}, "not among"),
        ({"tools": TOOLS, "tool_choice": {"function": 3}}, "tool_choice must be"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "cannot set chat_template"),
        ({"reasoning_effort": "much"}, "low, medium"),
        ({"continue_final_message": True}, "assistant's"),
    ],
)
def test_bad_options_are_refused(hermes, options, words):
    with pytest.raises(kvfold.InputError, match=words):
        hermes.submit(ASKED, **options)


def test_a_template_without_tools_says_so(model_folder):
    history = [*ASKED, {"role": "assistant", "tool_calls": [{"function": {"name": "clock"}}]}, *ASKED]
    with kvfold.Engine(model_folder) as engine:
        for messages, tools in ((ASKED, TOOLS), (history, None)):
            with pytest.raises(kvfold.InputError, match="cannot take tools"):
                engine.submit(messages, tools=tools)


def test_a_real_template_gives_transformers_own_ids():
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    call = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": OSLO[1]}}
    chat = [*ASKED, {"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Sun"}]
    with kvfold.Engine(chat_model(vocab_size=len(tokenizer)), tokenizer=tokenizer) as engine:
        expected = tokenizer.apply_chat_template(chat, TOOLS[:1], add_generation_prompt=True, return_dict=False)
        assert engine.submit(chat, tools=TOOLS[:1], max_tokens=1).prompt_ids == expected


def test_mistrals_native_tokenizer(tmp_path):
    shutil.copy(resources.files("mistral_common") / "data/tekken_240718.json", tmp_path / "tekken.json")
    build_model("mistral", vocab_size=1 << 17, hidden_size=16).save_pretrained(tmp_path)
    with kvfold.Engine(tmp_path) as engine:
        named = {"function": {"name": "clock"}}
        output = engine.submit(ASKED, tools=TOOLS, tool_choice=named, reasoning_effort="none", max_tokens=40).result()
        assert calls_of(output) == [CLOCK]
        chat = [*ASKED, output.message, {"role": "tool", "content": "Noon", "tool_call_id": output.tool_calls[0].id}]
        prompt = engine.tokenizer.decode(engine.submit(chat, tools=TOOLS, max_tokens=1).prompt_ids)
        assert '[TOOL_CALLS][{"name": "clock"' in prompt


PIECES = ["<tool_call>", "</tool_call>", "<tool", "\n", " ", "```", "text", '"', ";", "[TOOL_CALLS]", "clock[ARGS]{}"]
PIECES += ['{"name": "clock", "parameters": {}}', "<function=clock></function>", "<|python_tag|>"]


@given(
    form=st.sampled_from([Hermes, QwenXml, Llama3, MistralNamed]),
    text=st.lists(st.sampled_from(PIECES), max_size=10).map("".join),
    step=st.integers(1, 9),
)
def test_how_a_text_is_cut_changes_nothing_and_none_is_lost(form, text, step):
    def parsed(pieces):
        parser = ToolParser(form(), {"clock": {}}, (), is_parallel=True)
        parts = [*map(parser.add, pieces), parser.add("", is_last=True)]
        return "".join(part[0] for part in parts), [call.name for part in parts for call in part[1]]

    whole = parsed([text])
    assert parsed([text[start : start + step] for start in range(0, len(text), step)]) == whole
    assert whole[1] or whole[0] == text
    assert whole[0].count("text") == text.count("text")


def test_xml_values_get_the_types_of_their_schema():
    types = {"a": {"type": "string"}, "b": {"type": "boolean"}, "c": {"anyOf": [{"type": "string"}, {"type": "null"}]}}
    types |= {"d": {"type": "array"}, "e": {"type": ["number", "string"]}}
    values = zip("abcde", ("1\n 2", "True", "007", "[1]", "3"), strict=True)
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values)
    calls, _ = QwenXml().parse(f"<function=f>\n{body}</function>", {"f": {"properties": types}})
    assert calls == [("f", {"a": "1\n 2", "b": True, "c": "007", "d": [1], "e": 3})]


@pytest.mark.parametrize(
    "schema",
    [
        {"$defs": {"Weather": WEATHER}, "$ref": "#/$defs/Weather"},
        {"properties": {"city": {"type": "string"}}, "anyOf": [WEATHER]},
        {"type": "object"},
    ],
    ids=["reference", "combination", "any object"],
)
def test_a_required_call_keeps_arguments_that_are_not_listed_at_the_top(hermes, schema):
    tools = [{"function": {"name": "weather", "parameters": schema, "strict": True}}]
    assert calls_of(reply(hermes, CALL, tools=tools, tool_choice="required")) == [OSLO]


def test_a_constrained_answer_keeps_its_leading_space_after_reasoning(hermes):
    output = reply(hermes, "<think>So.</think>\n\n yes", tools=None, choice=[" yes"])
    assert (output.reasoning_content, output.text) == ("So.", " yes")


def test_large_inputs_take_linear_time(hermes):
    calls = [{"id": str(number)} for number in range(20_000)]
    results = [{"role": "tool", "tool_call_id": call["id"]} for call in reversed(calls)]
    began = time.thread_time()
    assert Hermes().is_inside_value('{"text": "' + '\\"' * 50_000)
    series = list(tool_use._one_call_at_a_time([{"role": "assistant", "tool_calls": calls}, *results]))
    request = hermes.submit(ASKED, grammar="\n" * 8000 + " " * 8000 + 'start: "a"', reasoning_effort="none")
    assert time.thread_time() - began < 3
    assert [message["tool_calls"][0] for message in series[::2]] == calls[::-1]
    assert series[1::2] == results
    assert request.result().text == "a"


def test_copies_of_definitions_are_bounded(model):
    def tools(value):
        properties = {f"key{number}": value for number in range(40)}
        definitions = {"Count": {"type": "integer", "description": "A count. " * 10_000}}
        return [{"function": {"name": "count", "parameters": {"properties": properties, "$defs": definitions}}}]

    tokenizer = tokenizer_for("qwen xml")
    with kvfold.Engine(model, tokenizer=tokenizer) as engine:

        def compile_for(value):
            _, params = split_options(ASKED, {"tools": tools(value), "tool_choice": "required"})
            return engine.input_processor.sequence([1], False, params)

        assert compile_for({"type": "integer"}).options.needs_grammar
        with pytest.raises(kvfold.Error, match="smaller definitions"):
            compile_for({"$ref": "#/$defs/Count"})
