import json
import shutil
import subprocess
import sys

import pytest
import safetensors.torch
from support import KERNELS, build_model

from kvfold.utils.text import sample_text

DOCUMENT = sample_text()[:1500]


def test_the_installed_command_starts():
    shown = subprocess.check_output([sys.executable, "-m", "kvfold", "--help"], text=True)
    assert all(command in shown for command in ("generate", "chat", "bench"))


def test_generate_streams_the_answer_and_ends_with_the_figures(run, model_folder, tmp_path):
    (tmp_path / "plain").write_text(DOCUMENT)
    (tmp_path / "windows").write_bytes(DOCUMENT.replace("\n", "\r\n").encode("utf-16"))
    common = "generate", model_folder, "--prompt", "Why [bold]?", "--max-new-tokens", 8, "--file"
    status, answer, notes = run(*common, tmp_path / "plain")
    report = json.loads(run(*common, tmp_path / "windows", "--json")[1])
    assert status == 0
    assert answer == report["text"] + "\n" == run(*common, "-", stdin=DOCUMENT)[1]
    assert (report["recipe"], report["new_tokens"], report["finish_reason"]) == ("f16", 8, "length")
    assert report["stats"]["tokens_seen"] == report["prompt_tokens"] + 7 > 300
    assert "Reading the prompt: 100%" in notes
    for figure in (
        f"{report['stats']['bytes']:,} bytes",
        f"{report['stats']['ratio']:.2f}x",
        "tokens/s",
        KERNELS[0].name,
    ):
        assert figure in notes.splitlines()[-1]


def test_dtype_and_seed(run, model_folder):
    def sampled(seed):
        options = "--dtype", "bfloat16", "--temperature", 1, "--seed", seed, "--max-new-tokens", 6, "--json"
        return json.loads(run("generate", model_folder, "--prompt", "Hi", *options)[1])

    assert sampled(1)["dtype"] == "bfloat16"
    assert sampled(1)["text"] == sampled(1)["text"] != sampled(2)["text"]


def test_the_models_generation_settings_do_not_get_in_the_way(run, model_folder, tmp_path):
    folder = shutil.copytree(model_folder, tmp_path / "model")
    settings = {"return_dict_in_generate": True, "do_sample": True, "num_return_sequences": 2, "stop_strings": ["zqx"]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    options = "--prompt", "Hi", "--max-new-tokens", 5
    assert run("generate", folder, *options)[:2] == run("generate", model_folder, *options)[:2]


def test_a_reply_stops_at_the_end_of_the_context(run, model_folder):
    report = json.loads(run("generate", model_folder, "--prompt", "word " * 550, "--json")[1])
    assert (report["prompt_tokens"] + report["new_tokens"], report["finish_reason"]) == (600, "length")


def test_chat_reads_its_history_once(run, model_folder):
    turns = "\ufeffHello\r\n\nMore\n/reset\nHello\n/exit\nUnread\n"
    status, output, _ = run("chat", model_folder, "--max-new-tokens", 5, "--json", stdin=turns)
    first, second, again = map(json.loads, output.splitlines())
    assert status == 0
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert (again["text"], again["cached_tokens"]) == (first["text"], 0)


@pytest.mark.parametrize("recipe", ["recall(top=32)+q8", "quest(top=64)+offload(resident=0)", "offload(near=true)"])
def test_a_chat_that_spills(run, model_folder, tmp_path, recipe):
    (tmp_path / "document").write_text(DOCUMENT)
    options = "--file", tmp_path / "document", "--recipe", recipe, "--spill-dir", tmp_path / "spill"
    output = run("chat", model_folder, *options, "--max-new-tokens", 5, "--json", stdin="Why?\nHow?\n")[1]
    first, second = map(json.loads, output.splitlines())
    assert second["cached_tokens"] >= first["prompt_tokens"]
    assert first["stats"]["offloaded_bytes"] > 0
    assert "offloaded; kernel" in run("generate", model_folder, *options, "--max-new-tokens", 2)[2]
    assert not list((tmp_path / "spill").iterdir())


def test_eval_with_recipes_that_spill(run, model_folder, tmp_path):
    options = "--context", 300, "--steps", 4, "--samples", 1, "--spill-dir", tmp_path / "spill", "--dtype", "float32"
    output = run(
        "eval", model_folder, "--recipe", "recall(top=4)", "--recipe", "offload(resident=0)", *options, "--json"
    )[1]
    full, recall, offload = json.loads(output)["results"]
    assert full["offloaded_bytes"] == 0 < recall["offloaded_bytes"] == offload["offloaded_bytes"] / 2
    assert offload["fidelity"]["kl"]["mean"] < 1e-6 < 1e-3 < recall["fidelity"]["kl"]["mean"]
    assert (tmp_path / "spill").is_dir()


def test_bench(run, model_folder):
    common = "bench", model_folder, "--steps", 10, "--repeats", 2, "--dtype", "float32"
    report = json.loads(run(*common, "--batch", 2, "--recipe", "exact", "--recipe", "q4", "--json")[1])
    stock, exact, q4 = report["results"]
    assert (report["context"], stock["cache"], stock["bytes"]) == (590, "DynamicCache", 2 * 590 * 2 * 2 * 2 * 32 * 4)
    assert exact["max_logit_error"] < 1e-4 < q4["kl"]
    assert q4["ratio"] == pytest.approx(stock["bytes"] / 2 / q4["bytes"])
    assert "| kivi(bits=4) |" in run(*common, "--recipe", "KIVI(bits=4)", "--context", 200)[1]


@pytest.fixture(scope="module")
def places(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("broken")
    (root / "binary").write_bytes(bytes(range(256)))
    (root / "long").write_text(sample_text())
    for name in ("bloom", "truncated", "incomplete"):
        shutil.copytree(model_folder, root / name)
    build_model("bloom").save_pretrained(root / "bloom")
    build_model("llama").save_pretrained(root / "no-tokenizer")
    (root / "truncated/model.safetensors").write_bytes(b"\x10")
    weights = safetensors.torch.load_file(model_folder / "model.safetensors")
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, root / "incomplete/model.safetensors")
    return {"model": model_folder, "root": root}


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate {model}", "Give a --prompt"),
        ("generate {model} --prompt x --recipe kiwi", "Did you mean 'kivi'"),
        ("generate {model} --prompt x --max-bytes 1KB", "past --max-bytes"),
        ("generate {model} --prompt x --max-bytes some", "--max-bytes must be"),
        ("generate {model} --prompt x --temperature inf", "--temperature must be"),
        ("generate {model} --file {root}/absent", "No such file"),
        ("generate {model} --file {root}/binary", "binary file"),
        ("generate {model} --file {root}/long", "the model's context is 600"),
        ("generate {root}/absent --prompt x", "no model folder"),
        ("generate ~no-such-user/model --prompt x", "no model folder"),
        ("plan ~no-such-user/model --context 1k", "no model folder"),
        ("generate {root} --prompt x", "no config.json"),
        ("generate {root}/binary --prompt x", "neither a GGUF file nor a folder"),
        ("generate {root}/bloom --prompt x", "cannot run BloomForCausalLM"),
        ("generate {root}/truncated --prompt x", "Cannot load the weights"),
        ("generate {root}/incomplete --prompt x", "such as model.norm.weight"),
        ("generate {root}/no-tokenizer --prompt x", "tokenizer"),
        ("generate {model} --prompt x --recipe recall --spill-dir {root}/binary", "not a directory"),
        ("generate {model} --prompt x --recipe recall+h2o --max-bytes 1MB", "max_bytes cannot set the size"),
        ("chat {model} --recipe q4(bits=4)", "no option 'bits'"),
        ("chat {model} --date 31.1.2025", "--date must be"),
        ("eval {model} --task qa", "needs --qa"),
        ("eval {model} --qa-limit 5", "needs --qa"),
        ("eval {model} --qa {root}/long", "line 1"),
        ("eval {model} --html {root}/absent/page.html", "Cannot write"),
        ("eval {model} --recipe h2o", "needs a size"),
        ("eval {model} --context 20", "--context of at least"),
        ("bench {model} --context 600", "the model's context is 600"),
        ("bench {model} --text {root}/bloom/generation_config.json", "Give a longer file"),
    ],
)
def test_errors_are_one_line_with_status_2(run, places, command, message):
    status, output, notes = run(*command.format(**places).split())
    assert (status, output) == (2, "")
    assert notes.splitlines()[-1].startswith("kvfold: error: ")
    assert message in notes.splitlines()[-1]
