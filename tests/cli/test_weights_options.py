"""`--weights`, `--revision` and `--threads`, and what the commands refuse before the weights load."""

import fcntl
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from batch_support import PROMPTS, completion, replies
from support import FIXTURES, build_model, tokens

import kvfold
from kvfold.engine.settings import EngineSettings
from kvfold.models import loading
from kvfold.models.weights import weights_file
from kvfold.models.weights.quantized import is_quantized
from kvfold.models.weights.reader import ModelReader
from kvfold.tools.tuning import candidates, tuner, weights_search

WORDS = " ".join(map(str, tokens(3000).tolist()))
COMMANDS = {
    "generate": "--prompt 5",
    "chat": "",
    "serve": "--port 0",
    "batch": "in.jsonl --output out.jsonl",
    "eval": "",
    "bench": "",
    "tune": "--context 128 --max-bytes 1MB",
    "calibrate": "--output out",
}


@pytest.fixture(scope="module")
def folder(save):
    return save(build_model("llama", torch.bfloat16, intermediate_size=512, max_position_embeddings=600))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words.txt").write_text(WORDS)
    Path("in.jsonl").write_text("".join(json.dumps(completion(*entry)) + "\n" for entry in enumerate(PROMPTS[:3])))


@pytest.fixture
def loads(monkeypatch):
    """The name of the weights of each model that is loaded."""
    names, load_weights = [], loading.load_weights

    def record(source, dtype, device, weights=None, *rest):
        names.append(getattr(weights, "name", "lossless"))
        return load_weights(source, dtype, device, weights, *rest)

    monkeypatch.setattr(loading, "load_weights", record)
    return names


def free(monkeypatch, size):
    monkeypatch.setattr("kvfold.tools.preflight.free_memory", lambda device: size)
    monkeypatch.setattr("kvfold.tools.preflight.activation_bytes", lambda *shapes: 0)


def held_bytes(folder, weights):
    return sum(getattr(one, "stored", one).nbytes for one in kvfold.load_model(folder, weights=weights).parameters())


def greedy(model, prompt, count):
    ids = torch.tensor([prompt])
    return model.generate(ids, cache=kvfold.Cache(model, "f16"), max_new_tokens=count, do_sample=False)[
        0, len(prompt) :
    ].tolist()


def test_bad_values_are_refused_without_torch(folder):
    bad = {
        "--weights q5": "is none of these",
        "--weights words.txt": "not a kvfold file",
        "--weights q4 --dtype bfloat16": "in float32",
        "--threads 0": "--threads",
        "--revision=": "--revision is empty",
    }
    cases = [
        (f"{name} {folder} {rest} {options}", cause)
        for name, rest in COMMANDS.items()
        for options, cause in bad.items()
    ]
    script = f"""
import contextlib, io, sys
from kvfold.cli import main
for command, cause in {cases!r}:
    sys.argv = ["kvfold", *command.split()]
    with contextlib.redirect_stderr(io.StringIO()) as notes:
        try:
            main()
        except SystemExit as ending:
            assert ending.code == 2 and cause in notes.getvalue(), (command, notes.getvalue())
print("torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, stdin=subprocess.DEVNULL) == "False\n"


@pytest.mark.parametrize("command", COMMANDS)
def test_the_revision_and_the_threads_arrive(run, folder, monkeypatch, command):
    counts = []
    monkeypatch.setattr("kvfold.utils.devices.threads.set_threads", counts.append)
    monkeypatch.setattr(sys.modules["kvfold.cli.serve"], "_log_to_standard_error", lambda: None)
    status, _, notes = run(
        command, folder, *COMMANDS[command].split(), "--weights", "q4", "--revision", "v2", "--threads", 3
    )
    assert (status, set(counts), "A revision is for a model on the hub" in notes) == (2, {3}, True)


def test_generate_runs_on_the_weights_and_says_when_it_quantises(run, folder):
    command = "generate", folder, "--prompt", "5 6 7", "--weights", "Q4", "--max-new-tokens", 12, "--json"
    (_, output, first), (_, again, second) = run(*command), run(*command)
    assert ("Quantising the weights to q4" in first, "Quantising" in second) == (True, False)
    reply, expected = json.loads(output), greedy(kvfold.load_model(folder, weights="q4"), [5, 6, 7], 12)
    assert (reply["weights"], reply["text"]) == ("q4", json.loads(again)["text"])
    assert list(map(int, reply["text"].split())) == expected != greedy(kvfold.load_model(folder), [5, 6, 7], 12)


def test_a_saved_chat_finds_only_the_cache_of_its_weights(run, folder):
    Path("document").write_text(WORDS[:900])
    common = "chat", folder, "--file", "document", "--history", "chat.json", "--store", "store", "--max-new-tokens", 2
    turns = [
        json.loads(run(*common, "--json", "--weights", name, stdin="5")[1]) for name in ("q4", "lossless", "q8", "q4")
    ]
    assert [turn["cached_tokens"] > 0 for turn in turns] == [False, False, False, True]


def test_an_engine_takes_weights_only_with_a_name(folder):
    with EngineSettings(model=str(folder), weights="q8", kv_memory=1 << 20).engine() as engine:
        assert is_quantized(engine.kv_manager.model)
    with kvfold.Engine(folder, weights="q4", kv_memory="1MiB") as engine:
        model = engine.kv_manager.model
    assert is_quantized(model)
    for options in ({"weights": "q4"}, {"revision": "main"}):
        for function, arguments in ((kvfold.Engine, ()), (kvfold.tune, (128, "1MB")), (kvfold.plan, (128,))):
            with pytest.raises(kvfold.InputError, match="given by its name"):
                function(model, *arguments, **options)


def test_replicas_get_the_options_and_find_the_weights_quantised(run, folder, cache_home, monkeypatch):
    started = []

    def start(cluster, address):
        started.append((cluster.engine.weights, cluster.engine.threads, len(list(cache_home.rglob("*.safetensors")))))
        raise kvfold.InputError("No further.")

    monkeypatch.setattr("kvfold.server.cluster.launch.running", start)
    monkeypatch.setattr("kvfold.utils.devices.threads.set_threads", lambda count: None)
    monkeypatch.setattr(sys.modules["kvfold.cli.serve"], "_log_to_standard_error", lambda: None)
    shutil.copy(FIXTURES / "v1/weights/q4.safetensors", "weights")
    for weights in ("Q4", "weights"):
        run("serve", folder, "--port", 0, "--replicas", 2, "--threads", 1, "--weights", weights)
    assert started == [("q4", 1, 1), (str(Path("weights").absolute()), 1, 1)]


def test_replicas_get_an_absolute_name_for_a_file_that_is_chosen_by_its_type(run, monkeypatch):
    def start(cluster, address):
        raise kvfold.InputError(f"They got {cluster.engine.model}.")

    monkeypatch.setattr("kvfold.server.cluster.launch.running", start)
    monkeypatch.setattr(sys.modules["kvfold.cli.serve"], "_log_to_standard_error", lambda: None)
    shutil.copy(FIXTURES / "gguf/llama-Q8_0.gguf", ".")
    assert f"They got {Path.cwd()}/.:Q8_0." in run("serve", ".:Q8_0", "--port", 0, "--replicas", 2)[2]


@pytest.mark.parametrize(
    "command",
    [
        "eval --html",
        "bench --profile-out",
        "tune --context 128 --max-bytes 1MB --html",
        "calibrate --recipe mixed --output",
        "batch in.jsonl --output",
    ],
)
def test_no_output_overwrites_the_model(run, folder, command):
    verb, *options = command.split()
    gguf, copy = shutil.copy(FIXTURES / "gguf/llama-Q8_0.gguf", "."), shutil.copytree(folder, "copy")
    for name, output in ((gguf, gguf), (".:Q8_0", gguf), (copy, "copy/model.safetensors")):
        status, _, notes = run(verb, name, *options, output)
        assert (status, "would overwrite" in notes) == (2, True)


def test_who_waited_for_another_quantisation_maps_its_file(folder, monkeypatch):
    kvfold.load_model(folder, weights="q4")
    (file,) = (cached := weights_file.cache_directory() / "weights-v1").iterdir()
    file.rename(aside := cached / "aside")
    fcntl.flock(lock := os.open(cached, os.O_RDONLY), fcntl.LOCK_EX)
    finish = threading.Timer(0.05, lambda: (aside.rename(file), os.close(lock)))
    monkeypatch.setattr(weights_file._log, "info", lambda *message: finish.start())
    monkeypatch.delattr(ModelReader, "read")
    assert is_quantized(kvfold.load_model(folder, weights="q4"))


@pytest.mark.parametrize(
    "command",
    ["generate --file words.txt", "chat --file words.txt", "bench --context 600", "eval --context 600",
     "eval --text words.txt --qa qa.jsonl --context 100", "tune --context 601 --max-bytes 1MB"],
)  # fmt: skip
def test_a_long_text_is_refused_before_the_weights_load(run, folder, loads, command):
    Path("qa.jsonl").write_text(json.dumps({"document": WORDS, "question": "5", "answer": "6"}))
    name, *options = command.split()
    status, _, notes = run(name, folder, *options)
    assert (status, loads, bool(re.search("context (is|of) 600", notes))) == (2, [], True)


def test_what_cannot_fit_is_refused_with_the_least_lossy_remedy(run, folder, loads, monkeypatch):
    sizes = {name: held_bytes(folder, name) for name in ("lossless", "q8", "q4")}
    cache = 500 * 2 * 2 * 2 * 32 * 2
    command = "generate", folder, "--prompt", "5 " * 498, "--max-new-tokens", 2
    for size, remedy in (
        (sizes["lossless"] + cache * 0.9, "--weights lossless --recipe 'q8'"),
        (sizes["q8"] + cache * 1.1, "--weights q8 --recipe 'f16'"),
        (sizes["q8"], "--weights q4 --recipe "),
    ):
        free(monkeypatch, size)
        loads.clear()
        status, _, notes = run(*command)
        assert (status, loads, remedy in notes) == (2, [], True), notes
        assert run(*command, *shlex.split(re.search("(--weights .*) would fit", notes)[1]))[0] == 0
    free(monkeypatch, sizes["q4"])
    assert "No other weights or recipe would fit" in run(*command)[2]
    free(monkeypatch, sizes["q8"] + 6.5 * cache)
    assert "--weights q8 would fit" in run("bench", folder, "--context", 490, "--steps", 10)[2]


def test_a_batch_job_resumes_only_with_its_weights(run, folder):
    def job(*options):
        return run("batch", folder, "in.jsonl", "--output", "out.jsonl", *options)

    assert job("--weights", "q4")[0] == 0
    model = kvfold.load_model(folder, weights="q4")
    assert replies(Path("out.jsonl")) == {f"r{n}": greedy(model, PROMPTS[n], 3 + n) for n in range(3)}
    assert "3 of them from before" in job("--weights", "q4")[1]
    file = kvfold.calibrate_weights(folder, "weights", WORDS, samples=1)
    for options in ((), ("--weights", "q8"), ("--weights", file)):
        assert "pass --weights q4 to go on" in job(*options)[2]
    Path("out.jsonl").unlink()
    assert "loaded whole" in job("--weights", "q4", "--memory", "50KB")[2]
    assert "Micro-batches" in job("--weights", "q4", "--micro-batches", 2)[2]
    assert job("--weights", file)[0] == 0
    kvfold.calibrate_weights(folder, file, WORDS, samples=2)
    assert "the weights of another file" in job("--weights", file)[2]


def test_eval_reports_both_losses(run, folder, loads, monkeypatch):
    command = "eval", folder, "--weights", "q4", "--recipe", "f16", "--text", "words.txt", "--task", "fidelity"
    command += "--context", 20, "--steps", 8, "--samples", 2
    report = json.loads(run(*command, "--json", "--html", "page.html")[1])
    assert loads == ["lossless", "q4"]
    ids = tokens(3000)[:58].view(2, 29)[:, :-1]
    expected, actual = (
        kvfold.load_model(folder, weights=name)(ids).logits[:, -8:].log_softmax(-1) for name in loads[:2]
    )
    kl = float((expected.exp() * (expected - actual)).sum(-1).mean())
    assert report["weights_loss"]["fidelity"]["kl"]["mean"] == pytest.approx(kl, rel=0.05)
    assert report["results"][1]["fidelity"]["kl"]["mean"] < kl / 10
    assert report["verdict"]["weights"] in ("lossy", "fails")
    assert (
        f"16-bit cache shows a KL of {report['results'][1]['fidelity']['kl']['mean']:.4f}" in report["verdict"]["text"]
    )
    assert "The weights against the lossless model" in Path("page.html").read_text()

    free(monkeypatch, held_bytes(folder, "lossless"))
    loads.clear()
    status, output, _ = run(*command)
    assert (status, loads, "The lossless model does not fit" in output) == (0, ["q4"], True)


def test_bench_names_the_weights(run, folder):
    options = "--weights", "q8", "--context", 20, "--steps", 2, "--repeats", 1
    assert "in float32 with q8 weights" in run("bench", folder, *options)[1]


def test_tune_shares_the_memory(run, folder, loads, monkeypatch):
    monkeypatch.setattr(tuner, "STEPS", 4)
    monkeypatch.setattr(tuner, "_MOST_PASSAGES", 2)
    monkeypatch.setattr(candidates, "SCORERS", candidates.SCORERS[:1])
    monkeypatch.setattr(candidates, "FORMATS", candidates.FORMATS[:1])
    monkeypatch.setattr(weights_search, "overhead_bytes", lambda *shapes, **options: 0)
    memory = held_bytes(folder, "lossless") + 40_000
    loads.clear()
    command = "tune", folder, "--context", 256, "--text", "words.txt", "--min-speed", 0, "--no-disk"
    tuning = json.loads(run(*command, "--memory", memory, "--json")[1])
    trials = {trial["weights"]: trial for trial in tuning["weights_trials"]}
    assert (tuning["weights"], trials["q4"]["recipe"]) == ("q8", None)
    assert 0 < trials["q8"]["kl"]["mean"] <= trials["q8"]["total_kl"] < trials["q4"]["kl"]["mean"]
    assert trials["q8"]["bytes"] + tuning["confirmation"]["bytes"] <= memory
    assert "--weights q4" in run(*command, "--max-bytes", "1MB", "--weights", "q4")[1].splitlines()[-1]
    assert "before any cache" in run(*command, "--max-bytes", "1MB", "--weights", "q4", "--max-kl", 1e-4)[2]
    assert "no room for a cache" in run(*command, "--memory", "10KB")[2]
