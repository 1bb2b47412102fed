"""The HTTP API, through the real `openai` client."""

import openai
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from serving_support import call, stock_reply

HELLO = [{"role": "user", "content": "Hello there"}]
TEXT = "Once upon a tíme 🦜, there"


@pytest.fixture(scope="module")
def served(serving):
    with serving(kv_memory="400KiB") as served:
        yield served


def chat(served, messages=HELLO, **options):
    return served.client.chat.completions.create(model="org/tiny", messages=messages, **{"max_tokens": 12, **options})


def complete(served, prompt=TEXT, **options):
    return served.client.completions.create(model="tiny", prompt=prompt, **{"temperature": 0, **options})


def test_models(served):
    assert [(model.id, model.max_model_len) for model in served.client.models.list()] == [("org/tiny", 600)]
    assert served.client.models.retrieve("org/tiny").object == "model"
    with pytest.raises(openai.NotFoundError, match="org/tiny"):
        served.client.completions.create(model="gpt-4", prompt="a")


def test_chat_gives_the_stock_models_reply_streamed_or_not(served, loaded):
    model, tokenizer = loaded
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    expected = tokenizer.decode(stock_reply(model, prompt, 12), skip_special_tokens=True)
    whole = chat(served, temperature=0, user="someone", tools=[], response_format={"type": "text"})
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 12)

    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello there"}]}]
    options = {"max_tokens": None, "max_completion_tokens": 12, "stream_options": {"include_usage": True}}
    *chunks, last = chat(served, parts, temperature=0, stream=True, **options)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.prompt_tokens_details.cached_tokens) == ([], len(prompt) - 1)
    salted = chat(served, extra_body={"cache_salt": "mine"})
    assert salted.usage.prompt_tokens_details.cached_tokens == 0


def test_completions_take_texts_and_ids_one_or_many(served, loaded):
    model, tokenizer = loaded
    ids = [tokenizer.encode(text) for text in (TEXT, "The end")]
    expected = [tokenizer.decode(stock_reply(model, prompt_ids, 16), skip_special_tokens=True) for prompt_ids in ids]
    assert [complete(served, prompt).choices[0].text for prompt in (TEXT, ids[0])] == [expected[0]] * 2
    for prompts in ([TEXT, "The end"], ids):
        many = complete(served, prompts, n=2)
        assert [(choice.index, choice.text) for choice in many.choices] == list(
            enumerate(expected[i // 2] for i in range(4))
        )
        assert (many.usage.prompt_tokens, many.usage.completion_tokens) == (len(ids[0] + ids[1]), 64)


def test_seeded_choices_differ_from_each_other_and_repeat(served):
    options = {"n": 3, "seed": 5, "top_p": 0.9, "presence_penalty": 0.5, "extra_body": {"top_k": 50}}
    whole, streamed = [choice.message.content for choice in chat(served, **options).choices], [""] * 3
    for chunk in chat(served, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
    assert streamed == whole
    assert len(set(whole)) == 3
    assert chat(served).choices[0].message.content != chat(served).choices[0].message.content


@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_string_that_spans_tokens_shows_nowhere(served, stream):
    free = complete(served, logprobs=0).choices[0]
    edge = free.logprobs.text_offset[5] - len(TEXT)
    stop = free.text[edge - 1 : edge + 2]
    answer = complete(served, stop=["never", stop], stream=stream, logprobs=0)
    choices = [chunk.choices[0] for chunk in answer] if stream else answer.choices
    assert "".join(choice.text for choice in choices) == free.text[: free.text.index(stop)]
    assert sum(len(choice.logprobs.tokens) for choice in choices) <= 4
    assert choices[-1].finish_reason == "stop"


@torch.no_grad()
def test_echo_scores_the_prompt_as_the_stock_model_does(served, loaded):
    model, tokenizer = loaded
    ids = tokenizer.encode(TEXT)
    expected = model(torch.tensor([ids])).logits[0].log_softmax(1)
    choice = complete(served, echo=True, logprobs=2, max_tokens=1).choices[0]
    scores = choice.logprobs
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    assert scores.token_logprobs[1:-1] == pytest.approx(expected[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-4)
    assert [max(top.values()) for top in scores.top_logprobs[1:]] == pytest.approx(expected.amax(1).tolist(), abs=1e-4)
    assert choice.text.startswith(TEXT)
    for token, offset in zip(scores.tokens, scores.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text[offset:].startswith(token)
    assert complete(served, ids, echo=True, max_tokens=0).choices[0].text == TEXT


def test_chat_logprobs_spell_the_reply(served):
    choice = chat(served, temperature=0, logprobs=True, top_logprobs=3).choices[0]
    content = choice.logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in content).decode(errors="replace") == choice.message.content
    assert all(len(entry.top_logprobs) == 3 and entry.top_logprobs[0].logprob == entry.logprob for entry in content)


def test_a_special_token_can_be_a_stop_string(served):
    forced = {"logit_bias": {"0": 100}, "logprobs": 0}
    assert set(complete(served, **forced).choices[0].logprobs.text_offset) == {len(TEXT)}
    assert complete(served, stop=["<|endoftext|>"], **forced).usage.completion_tokens == 1


def test_logit_bias_can_force_the_end(served, loaded):
    choice = chat(served, logit_bias={str(loaded[1].eos_token_id): 100}, logprobs=True).choices[0]
    assert (choice.message.content, choice.finish_reason, choice.logprobs.content) == ("", "stop", [])


@pytest.mark.parametrize(
    ("options", "param", "words"),
    [
        ({"tools": [{"type": "function"}]}, "tools.0", "must be like"),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, None, "cannot take tools"),
        ({"response_format": {"type": "xml"}}, "response_format", "json_schema"),
        ({"json_schema": {"type": "text"}}, "json_schema", "cannot be enforced"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "regex", "two different"),
        ({"mirostat": 2}, "mirostat", "Leave it out, or set it to 0"),
        ({"echo": True}, "echo", "not supported"),
        ({"temperature": "hot"}, "temperature", "from 0 to 2"),
        ({"top_p": 1.5}, "top_p", "from 0 to 1"),
        ({"n": 0}, "n", "greater"),
        ({"max_tokens": 0}, "max_tokens", "at least 1"),
        ({"min_tokens": 10**30}, None, "maximum context length is"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"logit_bias": {"9999999": 1}}, "logit_bias", "49151"),
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [{"role": "robot", "content": "a"}]}, "messages.0.role", "assistant"),
        ({"messages": [{"role": "user"}]}, "messages.0.content", "must be a text"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content", "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, None, "not text"),
        ({"messages": [{"role": "user", "content": "word " * 700}]}, None, "context is 600"),
        ({"messages": [{"role": "user", "content": "word " * 450}], "stream": True}, None, "KV memory is 400.0 KiB"),
    ],
)
def test_a_request_that_cannot_be_honoured_gets_a_400(served, options, param, words):
    status, body, _ = call(served.port, "/v1/chat/completions", {"messages": HELLO, **options})
    assert (status, body["error"]["type"], body["error"]["param"]) == (400, "invalid_request_error", param)
    assert words in body["error"]["message"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe\xfd", 400, "not valid JSON"),
        (b"[" * 90_000, 400, "nested"),
        (b"[]", 400, "object"),
        (b'{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        (b'{"prompt": "a", "max_tokens": 1, "n": "\\ud800"}', 400, "n:"),
        ({}, 400, "prompt"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": [1, "a"]}, 400, "prompt must be"),
        ({"prompt": [10**9]}, 400, "no token"),
        ({"prompt": "a", "suffix": "b"}, 400, "not supported"),
        ({"prompt": "a", "best_of": 3}, 400, "not supported"),
        ({"prompt": ["a"] * 100, "n": 2}, 400, "128 choices"),
        ({"prompt": "a" * 3_000_000}, 413, "limit"),
        (iter([b" " * 60_000] * 2), 413, "limit"),
    ],
    ids=lambda value: str(value)[:30].partition(" at ")[0],
)
def test_bad_bodies(served, body, status, words):
    answered, answer, _ = call(served.port, "/v1/completions", body)
    assert (answered, words in answer["error"]["message"]) == (status, True)


def test_keys_and_routes(served):
    for path, body in (("/v1/models", None), ("/v1/completions", {"prompt": "a"})):
        for key in ("", "wrong", "é"):
            status, answer, _ = call(served.port, path, body, key=key)
            assert (status, answer["error"]["code"]) == (401, "invalid_api_key")
    assert call(served.port, "/health", key="")[0] == 200
    assert [call(served.port, path)[0] for path in ("/v1/embeddings", "/v1/completions")] == [404, 405]
    assert call(served.port, "/v1/completions", b'\xef\xbb\xbf{"prompt": "a", "max_tokens": 1}')[0] == 200


def test_metrics(serving):
    with serving("q4") as served:
        for _ in range(2):
            complete(served, max_tokens=5)
        families = text_string_to_metric_families(call(served.port, "/metrics", key="")[1])
        stats = served.engine.stats()
    values = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert values["kvfold_pool_cached_bytes",] == stats.cached_bytes > 0
    assert values["kvfold_prefix_hits_total", "pool"] == 1
    assert (
        values["kvfold_requests_finished_total", "length"] == values["kvfold_time_to_first_token_seconds_count",] == 2
    )
    assert values["kvfold_time_between_tokens_seconds_count",] == 8
    assert values["kvfold_preemptions_total", "swap"] == values["kvfold_requests_waiting",] == 0
