"""Constrained replies, checked by `jsonschema` and `re`."""

import functools
import json
import re

import jsonschema
import pytest
from schemas import COUNT, SCHEMAS, record
from tool_support import ASKED, SPELLINGS, TOOLS, chat_model, saying, tokenizer_for

import kvfold

DEEP = functools.reduce(lambda inner, _: {"type": "array", "items": inner}, range(70), COUNT)


@pytest.fixture(scope="module")
def engine():
    with kvfold.Engine(chat_model(), tokenizer=tokenizer_for("hermes")) as engine:
        yield engine


def sampled(engine, count, prompt="Answer:", **options):
    return [
        engine.submit(prompt, **{"temperature": 1, "seed": seed, "max_tokens": 150} | options) for seed in range(count)
    ]


def test_two_hundred_sampled_replies_validate(engine):
    outputs = [[request.result() for request in sampled(engine, 10, json_schema=schema)] for schema in SCHEMAS]
    for schema, replies in zip(SCHEMAS, outputs, strict=True):
        finished = [reply for reply in replies if reply.finish_reason == "stop"]
        assert len(finished) >= 8
        for reply in finished:
            jsonschema.validate(json.loads(reply.text), schema, format_checker=jsonschema.FormatChecker())
        assert len({reply.text for reply in replies}) > 1


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"regex": r"(yes|no)/\d{2}"}, r"(yes|no)/[0-9]{2}"),
        ({"choice": ["a", "ab", 'c "d"', "é\n"]}, 'a|ab|c "d"|é\n'),
        ({"grammar": 'root ::= digit ("+" digit)?\ndigit ::= [0-9]'}, r"[0-9](\+[0-9])?"),
        ({"grammar": 'start: "(" WORD ")"\nWORD: /[a-c]{2}/'}, r"\([a-c]{2}\)"),
        ({"json_schema": '{"type": "object", "additionalProperties": false}'}, r"\{\}"),
        ({"choice": ["a"], "min_tokens": 9, "ignore_eos": True}, "a"),
        ({"regex": "a{1,2}", "min_tokens": 9}, "aa?"),
    ],
)
def test_regex_choice_and_grammar(engine, options, pattern):
    for request in sampled(engine, 6, **options):
        assert re.fullmatch(pattern, request.result().text)
        assert request.result().finish_reason == "stop"


def test_a_constraint_that_the_model_keeps_anyway_changes_nothing(engine):
    words = dict.fromkeys(engine.tokenizer.encode("one of the words that they have"), 50)
    free = engine.submit("Answer:", max_tokens=6, logprobs=0, logit_bias=words).result()
    held = engine.submit("Answer:", max_tokens=6, logprobs=0, logit_bias=words, regex="[a-z ]+").result()
    assert held.token_ids == free.token_ids
    assert held.logprobs[-1].logprob == pytest.approx(free.logprobs[-1].logprob, abs=1e-4)


def test_reasoning_is_free_and_the_answer_is_not(engine):
    with saying(engine.tokenizer, "<think>\nAny words.\n</think>\n\nmaybe", "<think>a long time that goes on"):
        output = engine.submit(ASKED, choice=["yes", "no"]).result()
        assert (output.reasoning_content, output.text in ("yes", "no")) == ("Any words.", True)
        output = engine.submit(ASKED, choice=["yes"], thinking_budget=3).result()
        assert (output.reasoning_content, output.reasoning_tokens, output.text) == ("a long", 4, "yes")
    with saying(engine.tokenizer, "<think>Not now</think>"):
        assert engine.submit(ASKED, choice=["yes"], reasoning_effort="none").result().reasoning_tokens == 0


def test_gpt_oss_reasons_in_a_channel_first():
    text = '<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>{"a": 1}'
    with kvfold.Engine(chat_model(), tokenizer=tokenizer_for("harmony")) as engine, saying(engine.tokenizer, text):
        output = engine.submit(ASKED, json_schema=record(a=COUNT)).result()
    assert (output.reasoning_content, output.text) == ("Hm.", '{"a": 1}')


def test_with_tools_a_reply_is_a_call_or_keeps_to_the_schema(engine):
    with saying(engine.tokenizer, SPELLINGS["hermes"].one_call, "Prose"):
        outputs = [
            engine.submit(
                ASKED,
                tools=TOOLS,
                choice=["yes"],
                reasoning_effort="none",
                max_tokens=99,
                logit_bias=dict.fromkeys(engine.tokenizer.encode("yes")[:1], 50),
            ).result()
            for _ in range(2)
        ]
    assert [(output.text, len(output.tool_calls)) for output in outputs] == [("", 1), ("yes", 0)]


def test_a_preempted_reply_keeps_its_place_in_the_grammar():
    settings = {"tokenizer": tokenizer_for("hermes"), "policy": "chunked", "preemption": "recompute"}
    with kvfold.Engine(chat_model(), kv_memory="400KiB", **settings) as engine:
        requests = sampled(engine, 6, regex="(1[a-z]){60}")
        assert all(re.fullmatch("(1[a-z]){60}", request.result().text) for request in requests)
        assert engine.stats().preemptions["recompute"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"json_schema": {"type": "text"}}, "json_schema cannot be enforced"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "other.json"}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "#"}}, "cannot be enforced"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"json_schema": DEEP}, "64 levels"),
        ({"json_schema": {"description": "a" * 300_000}}, "262,144"),
        ({"regex": "("}, "regex cannot be enforced"),
        ({"regex": "(" * 9000 + "a" + ")" * 9000}, "regex cannot be enforced"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"grammar": "root ::= " + "(" * 9000}, "GBNF"),
        ({"grammar": "start: " + "(" * 9000 + '"a"' + ")" * 9000}, "grammar cannot be enforced"),
        ({"choice": []}, "one or more"),
        ({"choice": ["a"], "regex": "a"}, "only one"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_constraint_is_refused_before_any_step(engine, options, words):
    with pytest.raises(kvfold.InputError, match=words):
        engine.submit("Answer:", **options)


def test_generate_and_batch_files_take_constraints(run, model_folder, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMAS[0]), "utf-8-sig")
    for given in (file, json.dumps(SCHEMAS[0])):
        jsonschema.validate(
            json.loads(run("generate", model_folder, "--prompt", "Hi", "--json-schema", given)[1]), SCHEMAS[0]
        )
    assert run("generate", model_folder, "--prompt", "Hi", "--choice", "yes", "--choice", "no")[1] in ("yes\n", "no\n")
    status, _, errors = run("generate", model_folder, "--prompt", "Hi", "--regex", "(")
    assert (status != 0, "regex cannot be enforced" in errors) == (True, True)

    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMAS[0]}}
    lines = [{"custom_id": "1", "body": {"messages": ASKED, "response_format": response_format}}]
    lines += [{"id": "2", "prompt": "Hi", "json_schema": SCHEMAS[0]}, {"id": "3", "prompt": "Hi", "guided_regex": "("}]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert kvfold.run_batch(model_folder, tmp_path / "in.jsonl", tmp_path / "out.jsonl").failed == 1
    results = {line["custom_id"]: line for line in map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())}
    for name in "12":
        jsonschema.validate(
            json.loads(results[name]["response"]["body"]["choices"][0]["message"]["content"]), SCHEMAS[0]
        )
