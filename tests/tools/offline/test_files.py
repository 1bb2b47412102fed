"""A job's input and its output."""

import json

import pytest
from batch_support import completion, rows_of
from hypothesis import given
from hypothesis import strategies as st

import kvfold
from kvfold.tools.offline.requests import read_requests
from kvfold.tools.offline.results import Results
from kvfold.tools.offline.row_ids import JobIdentity

RECORDS = [completion(0, "Größe\u2028?"), completion(1, "b"), completion(2, "c")]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


def read(tmp_path, name, data, **defaults):
    (path := tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_requests(path, defaults)


def contents(requests):
    return [(request.custom_id, request.body, request.is_chat, request.problem) for request in requests]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("in.JSONL", "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n"),
        ("in.txt", "\n".join(LINES).encode("utf-16")),
        ("in.json", json.dumps(RECORDS, indent=2)),
        ("in.jsonl", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
    ],
    ids=range(4),
)
def test_requests_as_people_save_them(name, data, tmp_path):
    clean = contents(read(tmp_path, "clean.jsonl", "\n".join(LINES)))
    assert contents(read(tmp_path, name, data)) == clean
    assert json.loads(clean[0][1]) == {"prompt": "Größe\u2028?", "max_tokens": 3, "temperature": 0}


@pytest.mark.parametrize(
    "data",
    [
        'id,prompt,system\na,"One, two",\nb,"Three\nfour",Be brief',
        '\ufeffPrompts\r\n\r\nID;"Prompt";System;Notes\r\na;One, two;;\r\n;;;\r\nb;"Three\r\nfour";Be brief;\r\n',
        'Prompt\tcustom_id\tsystem\nOne, two\ta\n"Three\nfour"\tb\tBe brief\n',
    ],
    ids=range(3),
)
def test_tables(data, tmp_path):
    requests = read(tmp_path, "in.csv", data, max_tokens=9)
    user = [{"role": "user", "content": text} for text in ("One, two", "Three\nfour")]
    messages = [user[0]], [{"role": "system", "content": "Be brief"}, user[1]]
    assert [request.custom_id for request in requests] == ["a", "b"]
    assert [json.loads(request.body) for request in requests] == [
        {"messages": message, "max_tokens": 9, "temperature": 0} for message in messages
    ]


def test_a_text_has_a_prompt_on_each_line(tmp_path):
    requests = read(tmp_path, "in.txt", b"One, two\r\n\r\n{x}\r\nCaf\xe9\r\n")
    assert [(request.custom_id, json.loads(request.body)["messages"][0]["content"]) for request in requests[:2]] == [
        ("line-1", "One, two"),
        ("line-3", "{x}"),
    ]
    assert "not UTF-8" in requests[2].problem


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[1]", "must be an object"),
        ('{"body": {}}', "custom_id"),
        ('{"custom_id": "x", "url": "/v1/embeddings", "body": {}}', "embeddings"),
        ('{"custom_id": "x", "url": [], "method": "GET", "body": {}}', "POST"),
        ('{"custom_id": "x", "body": {"stream": true}}', "streamed"),
        ("[" * 100_000, "nested too deeply"),
        ("1" * 5000, "too long"),
        ("{", "not JSON"),
    ],
    ids=range(8),
)
def test_a_malformed_line_spoils_only_itself(line, cause, tmp_path):
    requests = read(tmp_path, "in.jsonl", "\n".join([line, *LINES]))
    assert cause in requests[0].problem
    assert [(request.line, request.problem) for request in requests[1:]] == [(2, ""), (3, ""), (4, "")]


def test_a_broken_request_in_an_array(tmp_path):
    requests = read(tmp_path, "in.json", "[\n" + ",\n".join([LINES[0], LINES[1][:-9], LINES[2]]) + "\n]")
    assert [(request.line, request.custom_id, bool(request.problem)) for request in requests] == [
        (2, "r0", False),
        (3, None, True),
        (4, "r2", False),
    ]
    with pytest.raises(kvfold.InputError, match="line 13: the record that starts here"):
        read(tmp_path, "in.json", json.dumps(RECORDS, indent=2).replace('"b"', '"b'))


def test_files_with_nothing_to_run(tmp_path):
    for name, data, cause in (
        ("a.csv", "x,y\n1,2", "names the columns"),
        ("a.csv", "prompt\n", "no requests"),
        ("a.jsonl", '{"sentence": "a"}', "custom_id"),
    ):
        with pytest.raises(kvfold.InputError, match=cause):
            read(tmp_path, name, data)


@given(st.lists(st.text(max_size=30) | st.sampled_from(LINES), max_size=5))
def test_any_lines_give_a_request_each(tmp_path_factory, lines):
    lines = ["".join(character for character in text if character.isprintable()) for text in lines]
    requests = read(tmp_path_factory.mktemp("in"), "in.jsonl", "\n".join([LINES[1], *lines]))
    assert [request.line for request in requests] == [1, *(line for line, text in enumerate(lines, 2) if text.strip())]


def opened(path, requests, model="1"):
    return Results(path, lambda: JobIdentity("float32", "exact", "", model * 16, "0" * 8, ""), requests)


def finish(path, requests, model="1"):
    with opened(path, requests, model) as results:
        results.begin()
        missing = results.missing
        for request in missing:
            results.fail(request, "bad", request.problem) if request.problem else results.answer(
                request, {"id": request.custom_id}
            )
    return missing


def test_an_output_that_is_cut_anywhere_is_completed(tmp_path):
    requests, path = read(tmp_path, "in.jsonl", "\n".join([*LINES, "{"])), tmp_path / "out"
    finish(path, requests)
    whole = path.read_bytes()
    for end in range(len(whole)):
        path.write_bytes(whole[:end] + b"\0" * 9 * (end % 2))
        finish(path, requests)
        assert path.read_bytes() == whole


def test_a_mended_line_and_a_new_one_are_answered(tmp_path):
    path = tmp_path / "out"
    finish(path, read(tmp_path, "in.jsonl", "\n".join([LINES[0], LINES[1][:-1]])))
    assert [request.custom_id for request in finish(path, read(tmp_path, "in.jsonl", "\n".join(LINES[::-1])))] == [
        "r2",
        "r1",
    ]
    assert [(row["custom_id"], row["error"]) for row in rows_of(path)] == [("r0", None), ("r2", None), ("r1", None)]


def test_a_job_in_which_every_request_failed_can_be_mended(tmp_path):
    path = tmp_path / "out"
    with opened(path, read(tmp_path, "in.txt", "a\nb", max_tokens=10**6)) as results:
        for request in results.missing:
            results.fail(request, "context_length_exceeded", "")
    with pytest.raises(kvfold.InputError, match="none of its rows"):
        finish(path, read(tmp_path, "in.jsonl", "\n".join(LINES)))
    finish(path, read(tmp_path, "in.txt", "a\nb", max_tokens=5))
    assert [row["error"] for row in rows_of(path)] == [None, None]


def test_another_jobs_output_is_left_as_it_is(tmp_path):
    requests, path = read(tmp_path, "in.jsonl", "\n".join(LINES)), tmp_path / "out"
    finish(path, requests)
    ours, changed = path.read_bytes(), read(tmp_path, "in.jsonl", "\n".join(LINES), seed=1)
    for data, inputs, settings, cause in (
        (ours, requests, "2", "another model"),
        (ours + b'{"id": "ba', changed, "1", "line 1 answers a request"),
        (ours, requests[:2], "1", "line 3 answers"),
        (ours.replace(b"_v2_", b"_v3_"), requests, "1", "later kvfold"),
        (b'{"id": "batch_req_123", "custom_id": "r0"}\n', requests, "1", "not written by"),
        (b"My notes", requests, "1", "not a row"),
    ):
        path.write_bytes(data)
        with pytest.raises(kvfold.InputError, match=cause):
            finish(path, inputs, settings)
        assert path.read_bytes() == data
