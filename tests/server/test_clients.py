"""The three APIs through their real clients. Each raw reply and event is validated against the clients' own types."""

import asyncio
import itertools
import json

import anthropic
import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from serving_support import call, gated, send
from support import KERNELS
from tool_support import ASKED, SPELLINGS, TOOLS, WEATHER, chat_model, saying, tokenizer_for

import kvfold
from kvfold.server import response_store, sending
from kvfold.server.apis.anthropic import MessagesBody
from kvfold.server.apis.responses import ResponsesBody

TOKENIZER, CALL = tokenizer_for("hermes"), SPELLINGS["hermes"].one_call
EVERYTHING = f"<think>\nTwo things.\n</think>\n\nOne moment.\n{SPELLINGS['hermes'].two_calls}"
CALLS = [("weather", {"city": "Oslo", "days": 2}), ("clock", {})]
FLAT_TOOLS = [{"type": "function", **tool["function"]} for tool in TOOLS]
ANTHROPIC_TOOLS = [{"name": "weather", "description": "The forecast.", "input_schema": WEATHER}]
ANTHROPIC_TOOLS += [{"name": "clock", "description": "The time.", "input_schema": {"type": "object", "properties": {}}}]
BODIES = {
    "/v1/chat/completions": {"messages": ASKED, "tools": TOOLS, "stream_options": {"include_usage": True}},
    "/v1/responses": {"input": ASKED, "tools": FLAT_TOOLS},
    "/v1/messages": {"messages": ASKED, "tools": ANTHROPIC_TOOLS, "max_tokens": 99, "thinking": {"type": "adaptive"}},
}
TYPES = {
    "/v1/chat/completions": (ChatCompletion, ChatCompletionChunk),
    "/v1/responses": (Response, ResponseStreamEvent),
    "/v1/messages": (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


class Forecast(pydantic.BaseModel):
    is_warm: bool


@pytest.fixture(scope="module")
def model():
    return chat_model()


@pytest.fixture(scope="module")
def served(serving, model):
    with serving(model=model, tokenizer=TOKENIZER) as served:
        yield served


def claude(served, key="secret-key"):
    return anthropic.Anthropic(
        base_url=f"http://127.0.0.1:{served.port}", api_key=key, max_retries=0, timeout=60
    ).messages


def events_in(text):
    return [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]


def ask_chat(served, history, stream, **options):
    """Each `ask` extends the history by the reply, and returns its parts and its usage."""
    options |= {"model": "tiny", "messages": history, "tools": TOOLS}
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in served.client.chat.completions.create(
            **options, stream=True, stream_options={"include_usage": True}
        ):
            state.handle_chunk(chunk)
    reply = state.get_final_completion() if stream else served.client.chat.completions.create(**options)
    message, usage = reply.choices[0].message, reply.usage
    calls = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or ()]
    assert reply.choices[0].finish_reason == ("tool_calls" if calls else "stop")
    history += [
        message.model_dump(),
        *({"role": "tool", "tool_call_id": call.id, "content": "Sun " * 30} for call in message.tool_calls or ()),
    ]
    parts = getattr(message, "reasoning_content", ""), message.content or "", calls
    return parts, usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens


def ask_responses(served, history, stream, **options):
    options |= {"model": "tiny", "input": history, "tools": FLAT_TOOLS}
    if stream:
        with served.client.responses.stream(**options) as events:
            streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
            assert streamed == (reply := events.get_final_response()).output_text
    else:
        reply = served.client.responses.create(**options)
    calls = [item for item in reply.output if item.type == "function_call"]
    history += [
        *reply.output,
        *({"type": "function_call_output", "call_id": call.call_id, "output": "Sun " * 30} for call in calls),
    ]
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    parts = reasoning, reply.output_text, [(call.name, json.loads(call.arguments)) for call in calls]
    return parts, reply.usage.input_tokens, reply.usage.input_tokens_details.cached_tokens


def ask_messages(served, history, stream, numbers=itertools.count()):  # noqa: B008
    # As Claude Code does, it changes its first block and moves its mark in each turn.
    system = [{"type": "text", "text": f"x-anthropic-billing-header: cch={next(numbers)};"}]
    last = history[-1]["content"]
    last = [{"type": "text", "text": last}] if isinstance(last, str) else last
    marked = {"role": "user", "content": [*last[:-1], last[-1] | {"cache_control": {"type": "ephemeral"}}]}
    options = {"model": "tiny", "max_tokens": 32_000, "system": system, "messages": [*history[:-1], marked]}
    options |= {"tools": ANTHROPIC_TOOLS, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    if stream:
        with claude(served).stream(**options) as events:
            reply = events.get_final_message()
    else:
        reply = claude(served).create(**options)
    calls = [block for block in reply.content if block.type == "tool_use"]
    assert reply.stop_reason == ("tool_use" if calls else "end_turn")
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Sun " * 30} for call in calls]
    history += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": results}][
        : 1 + bool(calls)
    ]
    texts = (
        "".join(getattr(block, kind) for block in reply.content if block.type == kind) for kind in ("thinking", "text")
    )
    cached = reply.usage.cache_read_input_tokens
    return (*texts, [(call.name, call.input) for call in calls]), reply.usage.input_tokens + cached, cached


ASKS = ask_chat, ask_responses, ask_messages


@both_ways
def test_a_tool_loop_is_the_same_on_each_api(served, stream):
    sizes = set()
    for ask in ASKS:
        history = list(ASKED)
        with saying(TOKENIZER, EVERYTHING, "It is sunny."):
            first, second = ask(served, history, stream), ask(served, history, stream)
        assert (first[0], second[0]) == (("Two things.", "One moment.", CALLS), ("", "It is sunny.", []))
        assert second[2] >= first[1]
        sizes.add((first[1], second[1]))
    assert len(sizes) == 1


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("text", [EVERYTHING, "", "Long " * 120], ids=["everything", "empty", "cut"])
def test_replies_and_events_have_the_clients_types(served, path, text):
    whole, event = map(pydantic.TypeAdapter, TYPES[path])
    limit = {"max_output_tokens" if path == "/v1/responses" else "max_tokens": 99}
    with saying(TOKENIZER, text, text):
        whole.validate_python(call(served.port, path, BODIES[path] | limit)[1])
        events = events_in(call(served.port, path, BODIES[path] | limit | {"stream": True})[1])
    assert len(list(map(event.validate_python, events))) > 2
    assert [event.get("sequence_number", number) for number, event in enumerate(events)] == list(range(len(events)))


@pytest.mark.parametrize("ask", ASKS)
@pytest.mark.parametrize("recipe", ["f16", "q4"])
@pytest.mark.sampled
def test_a_ten_turn_loop_reuses_what_it_has_sent_also_after_a_restart(serving, model, tmp_path, ask, recipe):
    history, turns = [{"role": "user", "content": f"{'Read the notes. ' * 400}How warm is Oslo?"}], []
    for _ in range(2):
        with (
            kvfold.Store(disk=tmp_path) as store,
            serving(recipe, model, tokenizer=TOKENIZER, store=store) as served,
            saying(TOKENIZER, *[f"<think>Once more.</think>{CALL}"] * 5),
        ):
            turns += [ask(served, history, stream=turn % 2)[1:] for turn in range(5)]
    assert all(cached >= 0.95 * sent for (sent, _), (_, cached) in itertools.pairwise(turns))


@pytest.mark.parametrize(("family", "recipe"), [("llama", "f16"), ("mistral", "f16"), ("qwen3_next", "exact")])
def test_a_template_that_drops_thinking_reuses_the_prefix_up_to_there(family, recipe):
    """Neither a sliding layer nor a recurrent one can be cropped back to where the thinking began."""
    history = [{"role": "user", "content": "Read the notes. " * 50}]
    with kvfold.Engine(chat_model(family), recipe, tokenizer=TOKENIZER) as engine:
        first = engine.submit(history, reasoning_effort="none", max_tokens=3)
        history += [first.result().message, *ASKED]
        second = engine.submit(history, reasoning_effort="none", max_tokens=3).result()
        assert (
            second.token_ids
            == engine.submit(history, reasoning_effort="none", max_tokens=3, cache_prompt=False).result().token_ids
        )
    assert second.cached_tokens == first.prompt_ids.index(TOKENIZER.convert_tokens_to_ids("<think>"))


def test_each_client_parses_structured_output(served):
    client, options = (
        served.client,
        {"model": "tiny", "extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
    )
    replies = (
        client.chat.completions.parse(messages=ASKED, response_format=Forecast, **options).choices[0].message.parsed,
        client.responses.parse(input="Hello", text_format=Forecast, **options).output_parsed,
        claude(served).parse(messages=ASKED, output_format=Forecast, max_tokens=99, **options).parsed_output,
    )
    assert [type(reply) for reply in replies] == [Forecast] * 3


def test_previous_responses_are_bounded_and_kept_apart_by_salt(served, monkeypatch):
    def create(text, salt="mine", **options):
        return served.client.responses.create(model="tiny", input=text, extra_body={"cache_salt": salt}, **options)

    with saying(TOKENIZER, *["Hello."] * 6):
        first = create("Hi", instructions="Be brief.")
        second = create("Again", previous_response_id=first.id)
        whole = [
            {"role": role, "content": text}
            for role, text in (("user", "Hi"), ("assistant", "Hello."), ("user", "Again"))
        ]
        resent = create(whole, store=False)
        assert (
            resent.usage.input_tokens
            == second.usage.input_tokens
            == resent.usage.input_tokens_details.cached_tokens + 1
        )
        assert served.client.responses.retrieve(first.id, extra_query={"cache_salt": "mine"}) == first
        served.client.responses.delete(first.id, extra_query={"cache_salt": "mine"})
        for earlier, salt in ((second.id, "other"), (second.id, None), (resent.id, "mine"), (first.id, "mine")):
            with pytest.raises(openai.NotFoundError, match="no response"):
                create("Again", salt, previous_response_id=earlier)
        monkeypatch.setattr(response_store, "MOST_BYTES", 1500)
        create("Again", previous_response_id=second.id)
        with pytest.raises(openai.NotFoundError):
            create("Again", previous_response_id=second.id)


def test_anthropics_stops_prefills_counts_and_errors(served):
    messages, options = claude(served), {"model": "tiny", "messages": ASKED, "system": "Be brief."}
    with saying(TOKENIZER, "One, two", " warm.", "<think>Hm"):
        reply = messages.create(**options, max_tokens=9, stop_sequences=[","])
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("One", "stop_sequence", ",")
        assert (
            messages.count_tokens(**options).input_tokens
            == reply.usage.input_tokens + reply.usage.cache_read_input_tokens
        )
        begun = [*ASKED, {"role": "assistant", "content": "It is"}]
        assert messages.create(model="tiny", messages=begun, max_tokens=9).content[0].text == " warm."
    long = {"model": "tiny", "messages": [{"role": "user", "content": "word " * 9000}]}
    assert messages.count_tokens(**long).input_tokens > 9000
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA=="}}
    for error, words, attempt in (
        (anthropic.BadRequestError, "prompt is too long", lambda: messages.create(**long, max_tokens=9)),
        (
            anthropic.BadRequestError,
            "'image'",
            lambda: messages.count_tokens(model="tiny", messages=[{"role": "user", "content": [image]}]),
        ),
        (anthropic.NotFoundError, "org/tiny", lambda: messages.create(model="other", messages=ASKED, max_tokens=9)),
        (anthropic.AuthenticationError, "x-api-key", lambda: claude(served, "wrong").count_tokens(**options)),
    ):
        with pytest.raises(error, match=words) as raised:
            attempt()
        anthropic.types.ErrorResponse.model_validate(raised.value.body)


@pytest.mark.parametrize(
    ("path", "sign"),
    [
        ("/v1/chat/completions", ": keep-alive"),
        ("/v1/responses", "event: response.in_progress"),
        ("/v1/messages", "event: ping"),
    ],
)
def test_a_stream_is_kept_alive_during_a_prefill_and_reports_a_failure(served, model, monkeypatch, path, sign):
    monkeypatch.setattr(sending, "KEEP_ALIVE_SECONDS", 0.02)
    monkeypatch.setattr(sending, "_RECOUNT_SECONDS", 0.01)
    with gated(model) as gate, saying(TOKENIZER):  # with no text to say, the first token fails
        response = send(served.port, path, BODIES[path] | {"stream": True}).getresponse()
        signs = (line for line in response if line.decode().strip() == sign)
        assert len(list(itertools.islice(signs, 3))) == 3
        gate.open()
        last = events_in(response.read().decode())[-1]
    assert "IndexError" in last.get("response", last)["error"]["message"]
    if path == "/v1/responses":
        pydantic.TypeAdapter(ResponseStreamEvent).validate_python(last)


@both_ways
@pytest.mark.parametrize("api", ["responses", "chat"])
def test_openai_agents(served, monkeypatch, api, stream):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    import agents

    asked = []

    @agents.function_tool
    def weather(city: str, days: int) -> str:
        asked.append((city, days))
        return "Sun"

    async def run():
        async with openai.AsyncOpenAI(base_url=served.client.base_url, api_key=served.client.api_key) as client:
            model = (agents.OpenAIResponsesModel if api == "responses" else agents.OpenAIChatCompletionsModel)(
                "tiny", client
            )
            agent = agents.Agent("Forecaster", instructions="Help.", tools=[weather], model=model, output_type=Forecast)
            config = agents.RunConfig(tracing_disabled=True)
            if not stream:
                return await agents.Runner.run(agent, "Oslo?", run_config=config)
            result = agents.Runner.run_streamed(agent, "Oslo?", run_config=config)
            assert [event async for event in result.stream_events()]
            return result

    with saying(TOKENIZER, f"<think>Ask.</think>{CALL}", '{"is_warm": true}'):
        assert (asyncio.run(run()).final_output, asked) == (Forecast(is_warm=True), [("Oslo", 2)])


@both_ways
@pytest.mark.parametrize("use_responses_api", [False, True], ids=["chat", "responses"])
def test_langchain(served, monkeypatch, use_responses_api, stream):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.exceptions import ContextOverflowError
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    address = {"base_url": str(served.client.base_url), "api_key": served.client.api_key, "max_retries": 0}
    chat = ChatOpenAI(model="tiny", streaming=stream, use_responses_api=use_responses_api, **address).bind_tools(TOOLS)
    with saying(TOKENIZER, EVERYTHING, "It is sunny."):
        first = chat.invoke(ASKED)
        assert [(call["name"], call["args"]) for call in first.tool_calls] == CALLS
        results = [ToolMessage("Sun", tool_call_id=call["id"]) for call in first.tool_calls]
        assert chat.invoke([*ASKED, first, *results]).text == "It is sunny."
    with pytest.raises(ContextOverflowError):
        chat.invoke("word " * 9000)


def test_a_real_model_runs_a_tool_loop(serving):
    name = "ibm-granite/granite-4.0-350m"
    with serving("f16", kvfold.load_model(name, weights="q8"), tokenizer=kvfold.load_tokenizer(name)) as served:
        history = [{"role": "user", "content": "What is the weather in Oslo?"}]
        (_, _, calls), sent, _ = ask_chat(served, history, stream=True, temperature=0)
        assert [(name, arguments["city"]) for name, arguments in calls] == [("weather", "Oslo")]
        history[-1]["content"] = "Snow"
        (_, text, _), _, cached = ask_chat(served, history, stream=False, temperature=0, max_tokens=60)
        assert served.engine.stats().decoder == "native" or not KERNELS[0].multiply
    assert "snow" in text.lower()
    assert cached > sent


@pytest.mark.parametrize(("body", "name"), [(MessagesBody, "stop_sequences"), (ResponsesBody, "tools")])
def test_validation_stops_at_the_first_bad_item(body, name):
    with pytest.raises(pydantic.ValidationError) as caught:
        body.model_validate({"messages": ASKED, name: [1] * 9})
    assert caught.value.error_count() == 1


@both_ways
def test_blocks_keep_the_order_in_which_the_model_wrote_them(served, stream):
    options = {"model": "tiny", "max_tokens": 200, "messages": ASKED, "tools": ANTHROPIC_TOOLS}
    with saying(TOKENIZER, f"First.\n{CALL}\nThen.\n{CALL}"):
        if stream:
            with claude(served).stream(**options) as events:
                message = events.get_final_message()
        else:
            message = claude(served).create(**options)
    assert [block.type for block in message.content] == ["text", "tool_use", "text", "tool_use"]


@pytest.mark.parametrize(
    "fields",
    [
        {"metadata": {"key": "\udc00"}},
        {"tool_choice": {"type": "function", "name": "clock", "note": float("nan")}},
        {"text": {"format": {"type": "text", "name": "\udc00"}}},
    ],
    ids=["metadata", "tool_choice", "text"],
)
def test_what_a_response_could_not_echo_is_refused(served, fields):
    status, answer, _ = call(served.port, "/v1/responses", BODIES["/v1/responses"] | {"max_output_tokens": 1} | fields)
    assert (status, answer["error"]["message"].split()[0]) == (400, *fields)


def test_an_inherited_conversation_counts_as_request_memory(served, monkeypatch):
    budget, admitted = served.service._budget, []
    monkeypatch.setattr(budget, "admit", lambda usage: admitted.append(usage.nbytes))
    thought = {"type": "reasoning", "content": "x" * 90_000}  # which the template drops
    first = served.client.responses.create(model="tiny", input=[*ASKED, thought, *ASKED], max_output_tokens=1)
    served.client.responses.create(model="tiny", input="More", previous_response_id=first.id, max_output_tokens=1)
    assert admitted[1] >= admitted[0] > 90_000
