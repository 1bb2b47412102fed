"""All of a message reaches the model, or is refused by name."""

import json

import pytest
from serving_support import call

import kvfold

ASKED = {"role": "user", "content": "Hello"}


@pytest.fixture(scope="module")
def served(serving):
    with serving() as served:
        yield served


def chat(served, *messages):
    return call(served.port, "/v1/chat/completions", {"messages": messages, "max_tokens": 1})[:2]


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"images": ["AAAA"]}, "messages.0.images"),
        ({"audio": {"id": "a"}}, "messages.0.audio"),
        ({"content": [{"type": "text", "text": "a", "image_url": "b"}]}, "messages.0.content.image_url"),
    ],
)
def test_content_that_the_model_would_not_see_is_refused(served, fields, name):
    status, answer = chat(served, ASKED | fields)
    assert (status, answer["error"]["param"]) == (400, name)


def test_what_clients_send_back_passes(served):
    reply = {"role": "assistant", "content": "No"}
    echoed = reply | {"annotations": [{"type": "url_citation"}], "audio": None, "images": [], "thinking": "", "id": "1"}
    refused = {"role": "assistant", "content": None, "refusal": "No"}
    assert (
        len(
            {chat(served, ASKED, response, ASKED)[1]["usage"]["prompt_tokens"] for response in (reply, echoed, refused)}
        )
        == 1
    )


def test_the_engine_and_batch_jobs_refuse_it_too(served, model_folder, tmp_path):
    messages = [ASKED | {"images": ["AAAA"]}]
    with pytest.raises(kvfold.InputError, match="images"):
        served.engine.submit(messages)
    (tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages}))
    assert kvfold.run_batch(model_folder, tmp_path / "in.jsonl", tmp_path / "out").failed == 1
    assert "messages.0.images" in (tmp_path / "out").read_text()
