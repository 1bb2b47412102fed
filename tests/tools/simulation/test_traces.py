import gzip
import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES

from kvfold import InputError
from kvfold.tools.simulation import cells
from kvfold.tools.simulation.traces import read_trace

EXPECTED = [0, 4.25, 1234.5], [374, 1200, 91], [44, 109, 1000]
AZURE = (
    "TIMESTAMP,ContextTokens,GeneratedTokens\r\n2023-11-16 23:59:46.5000000,374,44\r\n"
    "2023-11-16 23:59:50.7500000,1200,109\r\n2023-11-17 00:20:21.0000000,91,1000"
)
VIDUR = "arrived_at,num_prefill_tokens,num_decode_tokens\n10.0,374,44\n14.25,1200,109\n1244.5,91,1000\n"
MOONCAKE = "".join(
    json.dumps({"timestamp": 1000 * time, "input_length": prompt, "output_length": output, "hash_ids": ids}) + "\n"
    for time, prompt, output, ids in zip(*EXPECTED, ([7], [7, 8, 9], [3]), strict=True)
)


@pytest.fixture
def read(tmp_path):
    def read(content, name="trace.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_trace(tmp_path / name)

    return read


def dated(*times):
    return "timestamp;contexttokens;generatedtokens\n" + "".join(
        f"{time};{prompt};{output}\n" for time, prompt, output in zip(times, *EXPECTED[1:], strict=True)
    )


@pytest.mark.parametrize(
    "content",
    [
        AZURE,
        VIDUR,
        MOONCAKE,
        gzip.compress(AZURE.encode()),
        gzip.compress(MOONCAKE.encode()),
        VIDUR.replace(",", "\t").encode("utf-16"),
        "\ufeffMy trace;;\r\n;;\r\n" + VIDUR.upper().replace(",", ";").replace(".", ","),
        'Num Decode Tokens,Arrived At,Num Prefill Tokens\n"1,000","1,244.5",91\n44,10,374\n\n109,14.25,"1,200"\n',
        "arrived_at;num_prefill_tokens;num_decode_tokens\n10;374,0;44\n14,25;1.200,0;109\n1.244,5;91,0;1.000\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "5,,1,GPT-4,374,44,418,API log\n9.25,a,2,ChatGPT,1200,109,1309,API log\n1239.5,b,3,GPT-4,91,1000,1091,API log",
        dated("16.11.2023 23:59:46,5", "16.11.2023 23:59:50,75", "17.11.2023 00:20:21"),
        dated("11/16/23 11:59:46.5 PM", "11/16/23 11:59:50.75 PM", "11/17/23 12:20:21 AM"),
        dated("2023-11-16T23:59:46.5Z", "2023-11-17T00:59:50.75+01:00", "2023-11-16 19:20:21-0500"),
        dated("Nov 16, 2023 23:59:46.5", "16-Nov-2023 23:59:50.75", "Friday, 17 November 2023 00:20:21"),
        dated("2023/01/02 23:59:46.5", "2023/01/02 23:59:50.75", "2023/01/03 00:20:21"),
        dated("30/11/2023 23:59:46.5", "30/11/2023 23:59:50.75", "01/12/2023 00:20:21"),
        dated("Nov 16 2023 23:59:46.5 GMT", "Nov 17 2023 00:59:50.75 GMT+0100", "17th Nov 2023 at 12:20:21 a.m."),
        dated("01/02/2024 10:00:00", "01/02/2024 10:00:04.25", "01/02/2024 10:20:34.5"),
        dated("20231116235946.5", "20231116235950.75", "20231117002021"),
        "timestamp;input_length;output_length\n0;374;44\n4.250;1.200;109\n1.234.500;91;1.000\n",
        "time,input_length,output_length\n43200,374,44\n43204.25,1200,109\n44434.5,91,1000\n",
        "Time (ms),prompt_tokens,output_tokens\n0,374,44\n4250,1200,109\n1234500,91,1000\n",
        "created_at,prompt,prompt_tokens,output_tokens\n0,Hi,374,44\n4.25,Ho,1200,109\n1234.5,Ha,91,1000\n",
        dated(*(45_246.5 + time / 86_400 for time in EXPECTED[0])),
        dated(*(1_700_000_000_000 + 1000 * time for time in EXPECTED[0])),
    ],
    ids=lambda content: "",
)
def test_every_spelling_gives_the_same_requests(read, content):
    workload = read(content)
    assert workload.arrivals == pytest.approx(EXPECTED[0], abs=1e-5)
    assert (workload.prompts.tolist(), workload.outputs.tolist()) == EXPECTED[1:]


def test_layouts_blocks_and_failed_requests(read):
    assert [read(content).layout for content in (AZURE, VIDUR, MOONCAKE)] == ["Azure", "Vidur", "Mooncake"]
    table = 'timestamp,input_length,output_length,hash_ids\n0,374,44,[7]\n1,1200,109,"[7, 8, 9]"\n2,91,1000,[3]'
    assert read(MOONCAKE).blocks == read(table).blocks == [(0,), (0, 1, 2), (3,)]
    burst = read("Timestamp,Model,Request tokens,Response tokens\n5,a,10,0\n6,a,10,2\n")
    assert (burst.layout, burst.failed, burst.arrivals.tolist()) == ("BurstGPT", 1, [0])
    assert read("prompt_tokens,output_tokens\n5,6\n").arrivals is None


@given(st.permutations(range(12)))
def test_the_order_of_rows_does_not_matter_even_at_one_instant(tmp_path_factory, order):
    path, prompts = tmp_path_factory.getbasetemp() / "shuffled.csv", []
    for rows in (range(12), order):
        path.write_text("time,prompt,output\n" + "".join(f"{row // 5},{row + 1},3\n" for row in rows))
        prompts.append(read_trace(path).prompts.tolist())
    assert prompts[0] == prompts[1] != sorted(prompts[0])


@given(st.lists(st.integers(0, 10**7), max_size=5), st.sampled_from([",", ".", " ", "'", "\u202f", ""]))
def test_lengths_with_any_mark_for_thousands(numbers, mark):
    assert cells.lengths([f"{number:,}".replace(",", mark) for number in [7, *numbers]]).tolist() == [7, *numbers]


@given(st.text("0123456789.,:-+/ eTapmZ\u0663", max_size=30))
def test_any_cell_is_a_value_or_a_named_fault(cell):
    for parse in (cells.lengths, lambda column: cells.seconds(column, None)):
        try:
            assert parse([cell.strip()])[0] >= 0
        except cells.BadCell:
            continue


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (VIDUR.replace("109", "-109"), "line 3: the output length is negative"),
        ("Title\n" + VIDUR.replace("1200", ""), "line 4: the prompt length is missing"),
        (VIDUR.replace(",1000", ""), "line 4: the output length is missing"),
        (VIDUR.replace("374", "37.4"), "line 2: the prompt length is not a whole number"),
        (VIDUR.replace("374", "9" * 400), "line 2: the prompt length is not a whole number"),
        (VIDUR.replace("14.25", "nan"), "line 3: the time is not a number"),
        (VIDUR.replace("14.25", "14,25"), "line 3: it has 4 cells"),
        (MOONCAKE.replace('"output_length": 109', '"output_length": null'), "line 2: the output length is missing"),
        (MOONCAKE.replace("374", "true"), "line 1: the prompt cannot be"),
        (MOONCAKE[:-9], "line 3: the record that starts here is not JSON"),
        (dated("01/02/2024 10:00", "02/02/2024 10:00", "03/02/2024 10:00"), "line 3: the time is ambiguous"),
        (dated("13/02/2024 10:00", "14/02/2024 10:00", "02/15/2024 10:00"), "line 4: .* another order"),
        (dated("10:00:00", "10:00:04", "10:20:34"), "line 2: the time is no number, nor a date"),
        (dated(*["2023-11-16 10:00:01 CST"] * 3), "line 2: the time is no number, nor a date"),
        (dated("15:46.7", "15:51.0", "16:02.3"), "line 2: .* cut off its date and hour"),
        (dated("11/16/2023 18:15", "11/16/2023 18:15", "11/16/2023 18:16"), "line 2: the time has no seconds"),
        (dated("1,234", "2,345", "3,456"), "line 2: the time is ambiguous"),
        ("9,10,11\n" + VIDUR, "line 1: it looks like a row"),
        ("prompt_tokens,input_tokens,output_tokens\n5,6,7", "line 2: prompttokens and inputtokens differ"),
        ('{"prompt": 5, "output": 6}\n{"prompt": 5, "output": 6, "time": 1}', "line 1: the time is missing"),
        ("a,b,c\n1,2,3\n", "names the columns of a prompt's and an output's length"),
        (VIDUR.partition("\n")[0], "no requests"),
        (gzip.compress(AZURE.encode())[:-20], "damaged gzip"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_faults_name_their_line(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_the_first_requests_include_those_that_failed(tmp_path):
    rows = "".join(f"{time},10,{time % 2}\n" for time in range(100))
    (path := tmp_path / "burst.csv").write_text("Timestamp,Request tokens,Response tokens\n" + rows)
    assert (len(read_trace(path, 60).prompts), read_trace(path, 60).failed) == (30, 30)


def simulated(run, path, *options):
    status, printed, log = run("simulate", path, "--json", *options)
    assert status == 0, log
    return {name: value for name, value in json.loads(printed).items() if name != "trace"}


@pytest.mark.parametrize("rows_after", [0, 5000])
def test_only_the_first_rows_of_a_huge_trace_are_read(run, tmp_path, rows_after):
    rows = ["time,prompt_tokens,output_tokens\n", *(f"{row},{row % 90 + 1},3\n" for row in range(100 + rows_after))]
    (tmp_path / "first.csv").write_text("".join(rows[:101]))
    with (tmp_path / "huge.csv").open("w") as file:
        file.writelines(rows)
        file.truncate(1100 << 20)  # zeros that take no disk, and that no reader would accept
    assert simulated(run, file.name, "--requests", 100) == simulated(run, tmp_path / "first.csv")
    status, _, log = run("simulate", file.name)
    assert (status, "--requests" in log) == (2, True)


@pytest.mark.parametrize("write", [json.dumps, lambda record: json.dumps(record, indent=1)], ids=["lines", "indented"])
@pytest.mark.parametrize("step", [1, -1])
def test_the_first_requests_are_the_earliest_in_either_order(tmp_path, monkeypatch, write, step):
    monkeypatch.setattr("kvfold.tools.simulation.traces._ROWS_AHEAD", 22)
    records = [{"time": row, "prompt": row + 1, "output": 3} for row in range(300)][::step]
    (path := tmp_path / "trace.jsonl.gz").write_bytes(gzip.compress("\n".join(map(write, records)).encode()))
    assert read_trace(path, 40).prompts.tolist() == list(range(1, 41))


def test_a_bad_row_matters_only_if_it_is_wanted(tmp_path):
    (path := tmp_path / "trace.csv").write_text(VIDUR + "2000,many,5\n2001,5,5,5")
    assert read_trace(path, 3).prompts.tolist() == EXPECTED[1]
    with pytest.raises(InputError, match="line 5: the prompt length"):
        read_trace(path, 4)


def test_the_default_recipe_has_the_times_of_a_16_bit_profile(run, tmp_path):
    load = "p100d20", "--rate", 5, "--requests", 50
    default = simulated(run, *load)
    assert default == simulated(run, *load, "--recipe", "exact") | {"recipe": "f16"}
    released = (FIXTURES / "v1/profile.json").read_text()
    (tmp_path / "float32.json").write_text(re.sub("b?float16", "float32", released))
    old = simulated(run, *load, "--profile", tmp_path / "float32.json")
    assert (old["completed"], "f16 was not timed" in old["notes"][0]) == (50, True)


def test_the_limit_holds_for_unpacked_data(read, monkeypatch):
    monkeypatch.setattr("kvfold.tools.simulation.traces.MAX_TRACE_BYTES", 2048)
    with pytest.raises(InputError, match=r"limit of 2\.0 KiB"):
        read(gzip.compress(VIDUR.encode() * 500))
