"""What a client can make the server do is bounded. benchmarks/limits.py times the same requests."""

import contextlib
import json
import socket

import pytest
from hypothesis import given
from hypothesis import strategies as st
from serving_support import call, send, wait_until
from support import build_model

from kvfold.server import connections, parsing, uploads
from kvfold.server.errors import ApiError

HELLO = {"prompt": "Hello", "max_tokens": 1}


@pytest.fixture(scope="module")
def served(serving, tokenizer):
    model = build_model("llama", vocab_size=len(tokenizer), max_position_embeddings=131_072)
    with serving(model=model, max_body=8 << 20) as served:
        yield served


@contextlib.contextmanager
def uploading(port, sent, length=8_000_000):
    with socket.create_connection(("127.0.0.1", port), timeout=30) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n"
        connection.sendall(f"{head}Authorization: Bearer secret-key\r\n\r\n".encode() + b" " * sent)
        yield connection


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://pages.example", "Content-Type": "text/plain"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://localhost.pages.example"}, 403),
        ({"Host": "pages.example:8000"}, 403),
        ({"Host": "127.0.0.1.pages.example"}, 403),
        ({"Origin": "http://localhost:3000"}, 200),
        ({"Host": "LOCALHOST:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
    ],
)
def test_foreign_pages_are_refused_on_every_route(served, headers, status):
    assert call(served.port, "/v1/completions", HELLO, **headers)[0] == status
    assert call(served.port, "/metrics", **headers)[0] == status


def test_an_allowed_page_can_read_its_replies(serving):
    allowed = {"allow_origin": ["https://App.example:443/"], "allow_host": ["llm.example"]}
    with serving(service=allowed) as served:
        status, _, headers = call(served.port, "/health", Origin="https://app.example", Host="llm.example")
        assert (status, headers["access-control-allow-origin"]) == (200, "https://app.example")
        assert call(served.port, "/health", Origin="https://other.example")[0] == 403


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("chat/completions", lambda: {"messages": [{"role": "user", "content": "12,345.67\n" * 730_000}]}, "context"),
        ("completions", lambda: {"prompt": " " * 7_000_000 + "1" * 140_000}, "is 1,310,720"),
        ("completions", lambda: {"prompt": "12,345.67\n" * 130_000}, "has over"),
        ("completions", lambda: {"prompt": "a" * 8_000_000}, "context"),
        ("completions", lambda: {"prompt": ["12,345.67\n" * 6000] * 100}, "limit for several"),
        ("completions", lambda: '{"prompt": [' + "[]," * 2_600_000 + "[]]}", "lists and objects"),
        ("chat/completions", lambda: {"messages": [{"role": "user", "content": ""}] * 30_000}, "limit is 20,000"),
        ("completions", lambda: '{"prompt": ' + "[" * 5000 + "]" * 5000 + "}", "nested"),
        ("completions", lambda: '{"seed": ' + "9" * 100_000 + "}", "digits"),
        ("completions", lambda: {"prompt": [5] * 2000, "echo": True, "logprobs": 20, "n": 64}, "log-probabilities"),
        ("completions", lambda: {"prompt": [5] * 100_000, "n": 128}, "tokens in all"),
    ],
)
def test_past_a_limit_the_engine_does_no_work(served, route, body, words):
    steps = served.engine.stats().steps
    status, answer, _ = call(served.port, f"/v1/{route}", body())
    assert (status, served.engine.stats().steps) == (400, steps)
    assert words in answer["error"]["message"]


def test_an_answer_that_is_written_in_pieces_is_the_same_json(served):
    body = {"prompt": list(range(100, 400)), "echo": True, "max_tokens": 2, "temperature": 0}
    small, large = (call(served.port, "/v1/completions", body | {"logprobs": top})[1] for top in (0, 20))
    assert large["usage"] == small["usage"]
    assert large["choices"][0]["logprobs"]["token_logprobs"] == small["choices"][0]["logprobs"]["token_logprobs"]


def test_stalled_uploads_are_capped_and_lock_nobody_out(served, monkeypatch):
    monkeypatch.setattr(served.service._uploads, "_most_total", 1_000_000)
    with uploading(served.port, 700_000) as largest:
        wait_until(lambda: served.service._uploads._total == 700_000)
        with uploading(served.port, 400_000):
            assert largest.recv(100).startswith(b"HTTP/1.1 429")
            assert call(served.port, "/v1/completions", HELLO)[0] == 200
    wait_until(lambda: served.service._uploads._total == 0)


def test_a_silent_client_meets_a_deadline(served, monkeypatch):
    monkeypatch.setattr(uploads, "SILENCE_SECONDS", 0.1)
    monkeypatch.setattr(connections, "HEADER_SECONDS", 0.1)
    with uploading(served.port, 10) as stalled, socket.create_connection(("127.0.0.1", served.port), 30) as silent:
        assert stalled.recv(100).startswith(b"HTTP/1.1 408")
        with contextlib.suppress(ConnectionResetError):
            assert silent.recv(100) == b""


def test_what_requests_hold_outside_the_pool_is_capped(serving):
    body = {"prompt": [5] * 500, "echo": True, "logprobs": 20, "max_tokens": 90, "n": 8, "stream": True}
    with serving(service={"request_memory": 1 << 20}, max_running=1) as served:
        with contextlib.closing(send(served.port, "/v1/completions", body)) as first:
            assert first.getresponse().status == 200
            assert call(served.port, "/v1/completions", body)[1]["error"]["code"] == "server_busy"
        wait_until(lambda: served.service._budget._total == 0)


json_values = st.recursive(
    st.integers() | st.text('[]{},"\\a語'), lambda inner: st.lists(inner) | st.dictionaries(st.text('["\\'), inner)
)


def containers_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + sum(map(containers_in, inner))


@given(json_values, st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_the_scan_counts_what_the_parser_builds(value, encoding):
    data = json.dumps([value], ensure_ascii=False).encode(encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parsing, "MOST_CONTAINERS", containers_in([value]))
        assert parsing.parse_json(data) == [value]
        patch.setattr(parsing, "MOST_CONTAINERS", containers_in(value))
        with pytest.raises(ApiError, match="lists and objects"):
            parsing.parse_json(data)
