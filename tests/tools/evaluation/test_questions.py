import csv
import gzip
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfold import InputError
from kvfold.tools.evaluation.questions import Question, read_questions

EXPECTED = [Question('One, two;\n"three"', "How many?", ("3",)), Question("Café", "Price?", ("1.50",))]
RECORDS = [
    {"document": expected.document, "question": expected.question, "answer": expected.answers[0]}
    for expected in EXPECTED
]
CSV = 'document,question,answer\n"One, two;\n""three""",How many?,3\nCafé,Price?,1.50\n'


def read(tmp_path, text, name="qa", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return read_questions(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "\n\n".join(map(json.dumps, RECORDS)),
        json.dumps(RECORDS, indent=2).replace('"1.50"', "1.50").replace('"document"', '"Context"'),
        CSV,
        CSV.replace("\n", "\r\n"),
        "sep=;\nMy questions;;\n;;\n Answer ;QUESTION;Document;\n"
        '3;How many?;"One, two;\n""three""";\n;;\n1.50;Price?;Café\n',
        'id\tcontext\tquestion\tanswer\n1\t"One, two;\n""three"""\tHow many?\t3\n2\tCafé\tPrice?\t1.50',
    ],
    ids=range(6),
)
def test_every_way_of_saving_gives_the_same_questions(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding=encoding) == EXPECTED


def test_several_questions_and_several_right_answers(tmp_path):
    record = {"input": "Text", "instructions": ["A?", "B?"], "outputs": [[{"text": "a"}], {"text": ["b", "bee"]}]}
    assert read(tmp_path, json.dumps(record)) == [Question("Text", "A?", ("a",)), Question("Text", "B?", ("b", "bee"))]


def test_aliases_are_answers_and_notes_are_ignored(tmp_path):
    record = {"context": "D", "question": "Q?", "answer": "a", "answer_aliases": ["b"], "doc_id": 1, "note_hint": "h"}
    cells = ",context,question,answer,answer_aliases,Title\n0,D,Q?,a,['b'],T"
    assert read(tmp_path, json.dumps(record)) == read(tmp_path, cells) == [Question("D", "Q?", ("a", "b"))]


def table(*cells):
    csv.writer(text := io.StringIO()).writerows([("document", "question", "answer"), cells])
    return text.getvalue()


@pytest.mark.parametrize(
    ("cell", "answers"),
    [
        ("['42', 'forty-two']", ("42", "forty-two")),
        ('["42", "forty-two"]', ("42", "forty-two")),
        ("['42' 'forty-two']", ("42", "forty-two")),
        ("['it', 1.50,]", ("it", "1.50")),
        ("{'text': array(['42', 'forty-two'], dtype=object), 'answer_start': array([1, 9])}", ("42", "forty-two")),
        ("[0, 1]", ("[0, 1]",)),
        ("[citation needed]", ("[citation needed]",)),
        ("(A) Paris", ("(A) Paris",)),
    ],
)
def test_a_cell_may_hold_a_list_of_answers(tmp_path, cell, answers):
    assert read(tmp_path, table("D", "Q?", cell)) == [Question("D", "Q?", answers)]


@given(st.lists(st.text(max_size=12).map(lambda text: f"<{text}>"), min_size=1, max_size=3))
def test_any_list_that_python_prints_is_read_back(tmp_path_factory, answers):
    assert read(tmp_path_factory.getbasetemp(), table("D", "Q?", repr(answers)))[0].answers == tuple(answers)


def test_questions_that_hold_their_answers(tmp_path):
    responses = [{"worker_id": "6", "response_text": "A"}, {"worker_id": "1", "response_text": "B"}]
    asked = [{"question_text": text, "question_number": 1, "responses": responses} for text in ("Who?", "Why?")]
    record = {"metadata": {"uid": "1"}, "document": "Story", "questions": asked}
    assert read(tmp_path, json.dumps(record)) == [Question("Story", text, ("A", "B")) for text in ("Who?", "Why?")]


def test_passages_with_titles_in_gzip(tmp_path):
    passages = [{"title": "Nile", "text": "A river.", "isgold": True}, {"title": "", "text": "A sea."}]
    record = {"question": "What?", "answers": ["river"], "ctxs": passages, "nq_annotated_gold": {"title": "Nile"}}
    (path := tmp_path / "qa.jsonl.gz").write_bytes(gzip.compress(json.dumps(record).encode()))
    assert read_questions(path) == [Question("Nile\nA river.\n\nA sea.", "What?", ("river",))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(RECORDS[0]) + '\n\n{"document": "x"\n' + json.dumps(RECORDS[0]), "line 3: .*not JSON"),
        (json.dumps(RECORDS[0]) + '\n{"document": "x", "question": "y"}', "line 2: it has no answer"),
        (json.dumps(RECORDS[0]) + "\n[1]", "line 2: expected an object"),
        (json.dumps({**RECORDS[0], "answer": []}), "line 1: the answer is empty"),
        ('{"document": ' + "[" * 100_000, "line 1: .*too deeply"),
        (CSV + "Text,Why?\n", "line 5: the answer is empty"),
        (CSV + "Some, text,Why?,Because\n", "line 5: it has 4 cells"),
        (CSV + '"Text,Why?,Because\n', "line 5: a quote"),
        ("document,question,answer,\nParis, France,Where?,Paris", "line 2: it has 4 cells"),
        ("Paris,Where?,There\n" + CSV, "line 1: it looks like a row"),
        ("context,document,question,answer\nOne,Two,Q?,A", "line 2: the field context would not be used"),
        ("document,question,answer,Answer 2\nD,Q?,A,B", "the field answer_2 would not be used"),
        (json.dumps({**RECORDS[0], "choices": ["a", "b"]}), "the field choices would not be used"),
        (json.dumps({**RECORDS[0], "Answer": "4"}), "two fields named answer"),
        (json.dumps(RECORDS[0])[:-1] + ', "answer": "4"}', "two fields named answer"),
        (json.dumps({"document": "D", "questions": [], "answers": []}), "list of questions is empty"),
        (CSV + "D,Q?,\"['a', open('x')]\"", "line 5: .* begins like a list"),
        ("a,b,c\n1,2,3\n", "names the columns"),
        ("document,question,answer,Answer\n", "two columns named answer"),
        ("document,question,answer\n", "no questions"),
        ("document,question,answer,notes\nParis is big, and old,What is big?,Paris", "line 2: it is ambiguous"),
        *((json.dumps({**RECORDS[0], name: "x"}), f"field {name} would") for name in ("option_a", "choice1", "prompt")),
        (json.dumps({"text": "D", "questions": ["A", "B"], "answers": ["a", "b"], "aliases": ["c"]}), "aliases"),
    ],
    ids=range(25),
)
def test_a_malformed_row_is_reported_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
