"""An output belongs to one model, one recipe and one date."""

import datetime
import fcntl
import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from batch_support import completion, rows_of
from safetensors.torch import load_file, save_file
from samples import sample_model
from support import FIXTURES, build_model

import kvfold
from kvfold.models.identity.fingerprint import fingerprint
from kvfold.models.loading import load
from kvfold.tools.offline.checkpoint import Checkpoint
from kvfold.tools.offline.identity import checkpoint_fingerprint

TEMPLATE = "{{ strftime_now('%d') | int }} {% for message in messages %}{{ message.content }} {% endfor %}"


def chat(name):
    body = {"messages": [{"role": "user", "content": "5 6"}], "max_tokens": 4, "temperature": 0}
    return json.dumps({"custom_id": name, "body": body}) + "\n"


@pytest.fixture(scope="module")
def begun(save, tmp_path_factory):
    """A folder with a model, two requests, and the answer to the first from the 3rd of a month."""
    folder = tmp_path_factory.mktemp("job")
    shutil.copytree(save(build_model("llama")), folder / "model")
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    (folder / "in").write_text(chat("a"))
    kvfold.run_batch(folder / "model", folder / "in", folder / "out", date="2020-01-03")
    (folder / "in").write_text(chat("a") + chat("b"))
    return folder


@pytest.fixture
def job(begun, tmp_path):
    folder = shutil.copytree(begun, tmp_path / "job")
    return [folder / name for name in ("model", "in", "out")]


def edit_json(name, change):
    def edit(folder):
        change(settings := json.loads((folder / name).read_text()))
        (folder / name).write_text(json.dumps(settings))

    return edit


def edit_one_number(folder):
    """In place, and with the file's old time."""
    before = (path := folder / "model.safetensors").stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


CHANGES = {
    "weights": edit_one_number,
    "config": edit_json("config.json", lambda config: config["rope_parameters"].update(rope_theta=500.0)),
    "template": lambda folder: (folder / "chat_template.jinja").write_text(TEMPLATE + "9"),
    "tokenizer": edit_json("tokenizer.json", lambda saved: saved["model"]["vocab"].update({"50": 51, "51": 50})),
    "generation": edit_json("generation_config.json", lambda settings: settings.update(repetition_penalty=1.5)),
    "generation settings": edit_json("generation_config.json", lambda settings: settings.update(eos_token_id=7)),
}


@pytest.mark.parametrize("part", CHANGES)
def test_a_changed_model_is_refused_and_the_output_untouched(job, part):
    CHANGES[part](job[0])
    before = job[2].read_bytes()
    with pytest.raises(kvfold.InputError, match=f"another model.*{part}"):
        kvfold.run_batch(*job)
    assert job[2].read_bytes() == before


@pytest.mark.parametrize(
    ("options", "remedy"),
    [
        ({"dtype": "bfloat16"}, "--dtype float32"),
        ({"recipe": "q8"}, "--recipe exact"),
        ({"date": "2020-01-04"}, "01-03"),
    ],
)
def test_other_settings_are_refused_with_the_right_ones(job, options, remedy):
    with pytest.raises(kvfold.InputError, match=remedy):
        kvfold.run_batch(*job, **options)


@pytest.mark.parametrize("runner", [{}, {"micro_batches": 1}], ids=["engine", "schedule"])
def test_a_job_keeps_its_date_and_survives_saving_the_model_again(job, runner):
    model, tokenizer = load(str(job[0]))
    shutil.rmtree(job[0])
    model.save_pretrained(job[0], max_shard_size="100KB")
    tokenizer.save_pretrained(job[0])
    assert kvfold.run_batch(*job, **runner).resumed == 1
    expected = model.generate(torch.tensor([[3, 5, 6]]), max_new_tokens=4)[0, 3:].tolist()
    for row in rows_of(job[2]):
        assert list(map(int, row["response"]["body"]["choices"][0]["message"]["content"].split())) == expected
    assert len(rows_of(job[2])) == 2


def test_a_new_job_has_todays_date(job):
    days = [datetime.date.today()]
    kvfold.run_batch(job[0], job[1], output := job[2].with_name("new"))
    assert rows_of(output)[0]["id"].split("_")[3] in [f"{day:%Y%m%d}" for day in (*days, datetime.date.today())]


@pytest.mark.parametrize(
    ("family", "settings", "dtype"),
    [
        ("llama", {"tie_word_embeddings": True}, "float32"),
        ("gpt2", {}, "bfloat16"),
        ("mixtral", {"num_local_experts": 3}, "float32"),
        ("gpt_oss", {}, "float16"),
        ("deepseek_v3", {"first_k_dense_replace": 1, "n_routed_experts": 16, "moe_intermediate_size": 16}, "bfloat16"),
    ],
)
def test_the_streamed_fingerprint_is_the_loaded_models(save, monkeypatch, family, settings, dtype):
    monkeypatch.setattr("kvfold.tools.offline.checkpoint._CHUNK_ELEMENTS", 1000)
    folder = str(save(build_model(family, torch.bfloat16, **settings), max_shard_size="100KB"))
    assert checkpoint_fingerprint(Checkpoint(folder), getattr(torch, dtype)) == fingerprint(load(folder, dtype)[0])


def test_the_fingerprint_is_remembered_until_a_file_is_written_to(job, tmp_path, monkeypatch):
    def computed():
        return checkpoint_fingerprint(checkpoint := Checkpoint(str(job[0])), torch.float32), checkpoint.bytes_read

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("kvfold.utils.notes._SETTLED_SECONDS", 0)
    first, bytes_read = computed()
    assert bytes_read > 0
    assert computed() == (first, 0)
    edit_one_number(job[0])
    assert computed()[0] != first


def test_a_checkpoint_that_cannot_be_streamed_has_a_fingerprint_of_every_byte(job):
    path, output = job[0] / "model.safetensors", job[2].with_name("new")
    tensors = {name: weight.double() for name, weight in load_file(path).items()}
    save_file(tensors, path, {"format": "pt"})
    assert kvfold.run_batch(job[0], job[1], output).answered == 2
    edit_one_number(job[0])
    with pytest.raises(kvfold.InputError, match="another model"):
        kvfold.run_batch(job[0], job[1], output)


def test_weights_that_change_under_the_block_schedule_stop_it(job):
    before = job[2].read_bytes()
    with pytest.raises(kvfold.InputError, match="changed while the job ran"):
        kvfold.run_batch(*job, micro_batches=1, on_plan=lambda _: os.utime(job[0] / "model.safetensors", (1, 1)))
    assert job[2].read_bytes() == before


def test_a_refused_job_leaves_the_files_as_they_were(job):
    job[2].write_bytes(before := job[2].read_bytes() + b'{"id": "batch_')
    for output in (job[2], new := job[2].with_name("new")):
        with pytest.raises(kvfold.CacheFullError):
            kvfold.run_batch(job[0], job[1], output, memory="1KiB")
    os.link(job[1], link := job[1].with_name("link"))
    with pytest.raises(kvfold.InputError, match="overwrite the input"):
        kvfold.run_batch(job[0], job[1], link)
    with job[2].open() as held, pytest.raises(kvfold.InputError, match="Another job"):  # noqa: PT012
        fcntl.flock(held, fcntl.LOCK_EX)
        kvfold.run_batch(*job)
    assert (job[2].read_bytes(), new.exists(), job[1].read_text()) == (before, False, chat("a") + chat("b"))


@pytest.mark.parametrize(("version", "recipe"), [("v1", "q4"), ("v2", "f16")])
def test_a_job_that_a_release_began_is_resumed(save, tmp_path, run, version, recipe):
    samples, folder = FIXTURES / version / "batch", save(sample_model())
    output = Path(shutil.copy(samples / "output.jsonl", tmp_path))
    command = "batch", folder, shutil.copy(samples / "input.jsonl", tmp_path), "--output", output, "--json"
    status, _, log = run(*command, *(["--recipe", "q8"] if recipe == "f16" else []))
    assert (status, f"pass --recipe {recipe} " in log) == (2, True)
    report = json.loads(run(*command, "--recipe", recipe)[1])
    assert (report["resumed"], report["answered"], report["failed"]) == (2, 2, 1)
    assert output.read_bytes().startswith((samples / "output.jsonl").read_bytes())
    with open(command[2], "a") as file:
        file.write(json.dumps(completion(0, [3])))
    assert json.loads(run(*command, "--recipe", recipe)[1])["resumed"] == 3
    with pytest.raises(kvfold.InputError, match="another model"):
        kvfold.run_batch(save(sample_model(2)), command[2], output, recipe=recipe)
