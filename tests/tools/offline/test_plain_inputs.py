"""Tables and plain JSON records: every column reaches the model, or is refused by name."""

import csv
import gzip
import io
import json

import pytest
from batch_support import rows_of
from hypothesis import given
from hypothesis import strategies as st
from support import build_model

import kvfold
from kvfold.tools.offline.requests import read_requests


def read(folder, name, text, *ignored):
    (path := folder / name).write_bytes(gzip.compress(text.encode()) if name.endswith(".gz") else text.encode())
    return read_requests(path, {}, ignored)


def contents(requests):
    assert not any(request.problem for request in requests)
    return [[message["content"] for message in json.loads(request.body)["messages"]] for request in requests]


def test_a_job_answers_all_columns_as_it_would_the_messages(save, tmp_path, run):
    folder, output = save(build_model("llama")), tmp_path / "out.jsonl"
    (table := tmp_path / "in.csv").write_text("id,instruction,input,system_prompt,max_tokens,notes\na,5 6,7 8,9,4,x")
    status, _, log = run("batch", folder, table, "--output", output)
    assert (status, "--ignore-column notes" in log, output.exists()) == (2, True, False)
    assert run("batch", folder, table, "--output", output, "--ignore-column", "Notes")[0] == 0
    messages = [{"role": "system", "content": "9"}, {"role": "user", "content": "5 6 7 8"}]
    (lines := tmp_path / "in.jsonl").write_text(json.dumps({"messages": messages, "max_tokens": 4}))
    kvfold.run_batch(folder, lines, tmp_path / "expected.jsonl", recipe="f16")
    body, expected = (rows_of(path)[0]["response"]["body"] for path in (output, tmp_path / "expected.jsonl"))
    assert (body["choices"], body["usage"]["prompt_tokens"]) == (expected["choices"], 5)


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", "id,instruction,input,System Prompt\n1,Do,this,Be\n2,Go,,", [["Be", "Do\n\nthis"], ["Go"]]),
        ("a.csv", "question,context\nWho?,Ann", [["Ann\n\nWho?"]]),
        ("a.csv", 'prompt\nName a river, a sea\n"One,\ntwo"', [["Name a river, a sea"], ["One,\ntwo"]]),
        ("a.csv", "Name a river, a sea\nSay hi", [["Name a river, a sea"], ["Say hi"]]),
        ("a.csv", "Prompt\nid,prompt\n1,Hi", [["Hi"]]),
        ("a.csv", "Exported May 3, 2024\nid,prompt\n1,Hi", [["Hi"]]),
        ("a.csv", ",prompt,empty\n0,Hi,\n1,Ho,", [["Hi"], ["Ho"]]),
        ("a.csv", 'id,prompt\n1,"Hi\nthanks, bye"', [["Hi\nthanks, bye"]]),
        ("a.csv", 'messages\n"[{""role"": ""user"", ""content"": ""Hi""}]"', [["Hi"]]),
        ("a.tsv", 'prompt\n"Hello\nSay hi', [['"Hello'], ["Say hi"]]),
        ("a.tsv", 'id\tprompt\n1\t"Hi" she said\n2\tA nail of 5"', [['"Hi" she said'], ['A nail of 5"']]),
        ("a.csv.gz", "prompt\nHi", [["Hi"]]),
        ("a.txt", "id;prompt\n1;Hi", [["Hi"]]),
        (
            "a.jsonl",
            '{"prompt": "Name a river"}\n{"Question": "Who?", "context": "A"}',
            [["Name a river"], ["A\n\nWho?"]],
        ),
        ("a.jsonl", '{"model": "m", "system": "Be", "messages": [{"role": "user", "content": "Hi"}]}', [["Be", "Hi"]]),
        ("a.json", '[{"prompt": "Hi"}, {"prompt": "Hi"}]', [["Hi"], ["Hi"]]),
        ("a", '{"prompt": "Hi"}', [["Hi"]]),
        ("a.csv", "prompt\nSay hi\nPrompt\nSay ho", [["Say hi"], ["Prompt"], ["Say ho"]]),
        ("a.csv", "# Mine\n\nprompt\nHi", [["Hi"]]),
        ("a.csv", "id,prompt\n1,Hi\nid,prompt\n2, Ho ", [["Hi"], ["Ho"]]),
        ("a.csv", 'id,prompt\n1," def f():\n  pass\n"\nb,    pass', [[" def f():\n  pass\n"], ["    pass"]]),
        ("a.csv", "id, prompt, system\n1,  Hi, Be", [["Be", "Hi"]]),
        ("a.csv", 'id,prompt,system\n1, "A ""b"", c", Be', [["Be", 'A "b", c']]),
        ("a.txt", "Text, please\nHi", [["Text, please"], ["Hi"]]),
        ("a.jsonl", '{"prompt": 1.10}\n{"prompt": 1e3, "top_p": 0.50}', [["1.10"], ["1e3"]]),
        ("a.json", '[{"prompt": 1.10}]', [["1.10"]]),
    ],
    ids=range(26),
)
def test_what_the_model_is_asked(tmp_path, name, text, expected):
    assert contents(read(tmp_path, name, text)) == expected


def test_columns_of_options(tmp_path):
    (request,) = read(tmp_path, "a.csv", "prompt;Max tokens;temperature;stop;seed;top_p\nHi;1.000;0,5;1;7.0;")
    options = {name: value for name, value in json.loads(request.body).items() if name != "messages"}
    assert options == {"max_tokens": 1000, "temperature": 0.5, "stop": "1", "seed": 7}


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "prompt,tone,language\nHi,,\nHo,kind,French", r"in tone, language \(line 3\)"),
        ("a.csv", "id,,prompt\n1,Ann,Hi", "in column_2"),
        ("a.csv", "prompt,note,note\nHi,a,", "in note "),
        ("a.csv", "custom_id,id,prompt\na,b,Hi", "in id "),
        ("a.csv", "prompt,Prompt\nHi,Ho", "two columns named prompt"),
        ("a.csv", "1,Name a river\nid,prompt\n2,Hi", "line 1: it looks like a row"),
        ("a.csv", "Name a river\ntext\nSay hi", "line 1: it looks like a row"),
        ("a.csv", "Name of customer, Their review\nAnn, Good", "names the columns"),
        ("a.tsv", 'prompt\n"Hello\nSay hi\nA nail of 5"', "line 2: it is ambiguous .* line 4"),
        ("a.tsv", 'id\tprompt\na\t"Hello\nb\tSay hi\nc\tA nail of 5"', "line 2: it is ambiguous"),
        ("a.csv", 'id,prompt\n1,"Hello\n2,Say hi\n3,A nail of 5"', "line 2: it is ambiguous"),
        ("a.jsonl", '{"prompt": "Hi", "tone": "kind"}', "in tone "),
        ("a.jsonl", '{"custom_id": "1", "system": "Be", "body": {"prompt": "Hi"}}', "in system "),
        ("a.jsonl", '{"prompt": "Hi", "prompt": "Ho"}', "two fields named prompt"),
        ("a.jsonl", '{"prompt": ["Hi", "Ho"]}', "must be text"),
        ("a.csv", "Name a river\nName a sea\n\nQuestion\nName a hill", "line 1: .*ambiguous"),
        ("a.csv", "1,Name a river\n\nid,prompt\n2,Hi", "line 1: .*ambiguous"),
        ("a.csv", "id,prompt,system\n1,Name a river, a sea", "ambiguous whether 'a sea' is its system"),
        ("a.csv", "prompt,stop\nHi, END", "ambiguous whether 'END' is its stop"),
        ("a.txt", "question\tanswer\nWho?\tAnn", "in answer "),
        ("a.txt", "Prompt,Tone of voice\nHi,kind", "in tone_of_voice "),
        ("a.yaml", "- prompt: Hi\n  id: 1", "is a .yaml file"),
    ],
    ids=range(22),
)
def test_what_would_be_dropped_is_refused(tmp_path, name, text, cause):
    with pytest.raises(kvfold.InputError, match=cause):
        read(tmp_path, name, text)


@pytest.mark.parametrize(
    ("row", "stop"), [('Hi,"\n"', "\n"), ('Hi," END"', " END"), ("Hi\t END ", " END "), ("Hi, ", None)]
)
def test_a_stop_keeps_its_spaces(tmp_path, row, stop):
    (request,) = read(tmp_path, "a.csv", f"prompt{row[2]}stop\n{row}")
    assert json.loads(request.body).get("stop") == stop


def test_a_known_column_can_be_ignored_too(tmp_path):
    assert contents(read(tmp_path, "a.csv", "instruction,input,output\nDo,this,Done", "input", "output")) == [["Do"]]


@given(
    st.lists(st.text('ab ,;|"\n\t', max_size=8).map(lambda text: f"x{text}x"), min_size=1, max_size=4), st.booleans()
)
def test_any_prompts_that_a_csv_writer_saves_are_read_back(tmp_path_factory, prompts, has_ids):
    rows = [("id", "prompt"), *enumerate(prompts)]
    csv.writer(text := io.StringIO()).writerows(row[not has_ids :] for row in rows)
    assert contents(read(tmp_path_factory.getbasetemp(), "a.csv", text.getvalue())) == [[prompt] for prompt in prompts]
