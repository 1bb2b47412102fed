import json

import pytest

from kvfold import InputError
from kvfold.evaluation.questions import Question, read_questions

EXPECTED = [Question('One, two;\n"three"', "How many?", ("3",)), Question("Café", "Price?", ("1.50",))]
RECORDS = [{"document": own.document, "question": own.question, "answer": own.answers[0]} for own in EXPECTED]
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
        ("a,b,c\n1,2,3\n", "names the columns"),
        ("document,question,answer,Answer\n", "two columns named answer"),
        ("document,question,answer\n", "no questions"),
    ],
    ids=range(12),
)
def test_a_malformed_row_is_reported_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text)
