"""Whole jobs, against the stock model."""

import errno
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch
import transformers
from batch_support import PROMPTS, completion, place, replies, rows_of, stock_replies
from compression_support import calibrated
from openai.types import Completion
from openai.types.chat import ChatCompletion
from support import build_model

import kvfold
from kvfold.tools.offline.checkpoint import Checkpoint
from kvfold.tools.offline.streamed import StreamedModel

SCHEDULED = {"micro_batch_size": 2, "micro_batches": 2, "dtype": "float32"}


@pytest.mark.parametrize(("memory", "runner"), [(None, "engine"), ("80MiB", "engine"), ("7MiB", "block schedule")])
def test_the_answers_are_the_stock_models_in_any_memory(saved, files, memory, runner):
    (folder, stock), seen = saved, []
    report = kvfold.run_batch(
        folder, *files, memory=memory, dtype="float32", on_progress=lambda *progress: seen.append(progress)
    )
    assert (report.runner, report.answered, report.failed) == (runner, 6, 0)
    assert replies(files[1]) == stock_replies(stock)
    assert seen == sorted(seen)
    assert seen[-1] == (report.prompt_tokens + report.completion_tokens,) * 2
    if runner != "engine":
        assert report.placement["weights"]["disk"] > 0.5
        assert report.placement["bytes"]["ram"] <= 7 << 20


@pytest.mark.parametrize("drop_pages", [False, True])
def test_everything_is_split_over_ram_and_disk(saved, files, monkeypatch, drop_pages):
    place(monkeypatch, weights=(0, 5, 8), cache=(0, 1, 1), activations=(0, 1, 1), tokens=16)
    kvfold.run_batch(saved[0], *files, drop_pages=drop_pages, **SCHEDULED)
    assert replies(files[1]) == stock_replies(saved[1])


def test_weights_read_for_a_token_fall_with_the_number_of_micro_batches(saved, files, monkeypatch):
    place(monkeypatch, weights=(0, 0, 13))
    files[0].write_text(
        "".join(json.dumps(completion(number, [5, 6, number + 2], max_tokens=8)) + "\n" for number in range(8))
    )
    read, outputs = [], []
    for count in (1, 2, 4):
        output = files[1].with_name(f"{count}.jsonl")
        read.append(
            kvfold.run_batch(saved[0], files[0], output, **SCHEDULED | {"micro_batches": count}).weight_bytes_read
        )
        outputs.append(replies(output))
    weights = sum(file.stat().st_size for file in saved[0].glob("*.safetensors"))
    assert [count / weights for count in read] == pytest.approx([32, 16, 8], rel=0.02)
    assert outputs[0] == outputs[1] == outputs[2]


def test_the_next_layer_is_read_while_one_computes(saved):
    model = StreamedModel.of(checkpoint := Checkpoint(str(saved[0])), torch.float32, torch.device("cpu"))
    model.streamer.place({})
    before, size = checkpoint.bytes_read, sum(weight.nbytes for weight in model.streamer.units[0].weights)
    with model.layer(3):
        model.streamer._prefetch[1].result(10)
        assert checkpoint.bytes_read - before == 2 * size
    with model.layer(4):
        model.streamer._prefetch[1].result(10)
        assert checkpoint.bytes_read - before == 3 * size
    held = {
        parameter.untyped_storage().data_ptr(): parameter.untyped_storage().nbytes()
        for parameter in model.model.parameters()
    }
    assert sum(held.values()) < size / 10


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {}),
        ("gemma2", {"final_logit_softcapping": 2.0}),
        ("gpt_oss", {}),
        ("mixtral", {"num_local_experts": 3}),
        ("deepseek_v3", {}),
        ("qwen3_next", {}),
        ("jamba", {"num_experts": 2}),
    ],
)
def test_other_families(family, settings, save, files, monkeypatch):
    folder = save(build_model(family, torch.bfloat16, **settings))
    place(monkeypatch, weights=(0, 1, 0), cache=(0, 1, 1), tokens=40)
    kvfold.run_batch(folder, *files, **SCHEDULED)
    stock = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    assert replies(files[1]) == stock_replies(stock)


@pytest.mark.parametrize("recipe", ["q4", "h2o(budget=40)+q8", "kvquant"])
def test_a_lossy_cache_on_disk_gives_what_the_library_does(recipe, saved, files, monkeypatch):
    (folder, stock), expected = saved, {}
    calibration = calibrated(stock, recipe, context=128)
    place(monkeypatch, cache=(0, 0, 2), tokens=512)
    kvfold.run_batch(folder, *files, recipe=recipe, calibration=calibration, **SCHEDULED)
    for number, prompt in enumerate(PROMPTS):
        cache = kvfold.Cache(stock, recipe, calibration=calibration)
        output = stock.generate(torch.tensor([prompt]), cache=cache, max_new_tokens=3 + number % 4)
        expected[f"r{number}"] = output[0, len(prompt) :].tolist()
    assert replies(files[1]) == expected


def test_a_foreign_calibration_is_refused(saved, files):
    foreign = build_model("llama", num_hidden_layers=12, hidden_size=128, intermediate_size=1024)
    foreign.model.layers[5].mlp.up_proj.weight.data *= 2
    with pytest.raises(kvfold.InputError, match="another model"):
        kvfold.run_batch(saved[0], *files, recipe="smooth+q4", calibration=calibrated(foreign, "smooth"), **SCHEDULED)


def test_chats_without_a_limit_are_not_each_given_the_whole_context(saved, files):
    body = {"messages": [{"role": "user", "content": "5 6 7"}]}
    files[0].write_text("\n".join(json.dumps({"custom_id": str(number), "body": body}) for number in range(16)))
    report = kvfold.run_batch(saved[0], *files, memory="120MiB", dtype="float32", dry_run=True)
    assert (report.runner, report.placement["max_running"]) == ("engine", 16)


def test_both_runners_take_all_of_a_bodys_options(saved, files):
    chat = {"messages": [{"role": "user", "content": "5 6 7"}], "max_tokens": 4, "seed": 1, "n": 3, "logprobs": True}
    lines = [completion(0, PROMPTS[2], echo=True, logprobs=2), completion(1, [[4, 5], [6]], stop="1", max_tokens=30)]
    files[0].write_text("\n".join(map(json.dumps, [*lines, {"custom_id": "chat", "body": chat}])))
    outputs = []
    for name, options in (("engine", {"dtype": "float32"}), ("schedule", SCHEDULED)):
        kvfold.run_batch(saved[0], files[0], output := files[1].with_name(name), **options)
        outputs.append({row["custom_id"]: row["response"]["body"] for row in rows_of(output)})
    chats = [ChatCompletion.model_validate(bodies["chat"]).choices for bodies in outputs]
    assert [choice.message for choice in chats[0]] == [choice.message for choice in chats[1]]
    assert Completion.model_validate(outputs[0]["r1"]).choices == Completion.model_validate(outputs[1]["r1"]).choices
    scores = [bodies["r0"]["choices"][0]["logprobs"]["token_logprobs"] for bodies in outputs]
    assert len(scores[1]) == 33 + 3
    assert scores[0][1:] == pytest.approx(scores[1][1:], abs=1e-3)


def test_requests_are_ordered_to_share_prefixes(saved, files):
    prompts = [[*PROMPTS[4][number % 2 :], number + 2] for number in range(8)]
    files[0].write_text("\n".join(json.dumps(completion(*pair)) for pair in enumerate(prompts)))
    kvfold.run_batch(saved[0], *files, dtype="float32")
    cached = [row["response"]["body"]["usage"]["prompt_tokens_details"]["cached_tokens"] for row in rows_of(files[1])]
    assert sum(count >= 149 for count in cached) == 6


def test_bad_lines_become_rows_and_the_job_goes_on(saved, files, run):
    bad = [completion(7, [500]), completion(8, [3] * 3000), completion(9, [3], top_p=7), completion(0, [3])]
    files[0].write_text(files[0].read_text() + '{"custom_id": \n' + "\n".join(map(json.dumps, bad)))
    status, printed, log = run(
        "batch", saved[0], files[0], "--output", files[1], "--recipe", "exact", "--dtype", "float32"
    )
    assert (status, "6 answers and 5 errors" in printed, "100% done" in log) == (0, True, True)
    errors = {row["error"]["line"]: row["error"]["message"] for row in rows_of(files[1]) if row["error"]}
    for line, cause in {7: "not JSON", 8: "no token 500", 9: "context", 10: "top_p", 11: "line 1."}.items():
        assert errors[line].startswith(f"Line {line}: ")
        assert cause in errors[line]
    assert replies(files[1]) == stock_replies(saved[1])


def test_a_dry_run_writes_nothing(saved, files, run):
    status, printed, _ = run("batch", saved[0], files[0], "--output", files[1], "--memory", "8MiB", "--dry-run")
    assert (status, files[1].exists()) == (0, False)
    assert re.search(r"Weights +0% +\d+% +\d+%.*Predicted: [\d.e+]+ tokens/s", printed, re.S)


def test_a_dry_run_counts_what_cannot_be_run(saved, files, run):
    files[0].write_text(json.dumps(completion(0, [3] * 5000)))
    _, printed, _ = run("batch", saved[0], files[0], "--output", files[1], "--dry-run")
    assert printed.splitlines()[1:] == ["1 of them cannot be run, and will be error rows."]


def test_a_request_that_lacked_memory_is_answered_with_more(save, files):
    folder, options = save(build_model("llama", torch.bfloat16)), {"recipe": "kvzip(keep=0.5)", "dtype": "float32"}
    prompts = [[3] * 1000, *([4, number + 3] for number in range(20))]
    files[0].write_text("\n".join(json.dumps(completion(*pair, max_tokens=1)) for pair in enumerate(prompts)))
    kvfold.run_batch(folder, *files, memory="1800KiB", **options)
    assert [row["error"]["code"] for row in rows_of(files[1]) if row["error"]] == ["insufficient_memory"]
    report = kvfold.run_batch(folder, *files, **options)
    assert (report.resumed, report.answered, report.failed, len(rows_of(files[1]))) == (20, 21, 0, 21)


def test_a_limit_that_is_too_small_names_one_that_works(saved, files, monkeypatch):
    monkeypatch.setattr("kvfold.tools.offline.runner_choice._SLACK_BYTES", 0)
    with pytest.raises(kvfold.CacheFullError, match="smallest that works") as refusal:
        kvfold.run_batch(saved[0], *files, memory="1MiB", dtype="float32")
    least = int(re.search(r"(\d+)MiB\.$", str(refusal.value))[1])
    with pytest.raises(kvfold.CacheFullError):
        kvfold.run_batch(saved[0], *files, memory=f"{least - 1}MiB", dtype="float32")
    assert kvfold.run_batch(saved[0], *files, memory=f"{least}MiB", dtype="float32").answered == 6


@pytest.mark.parametrize("recipe", ["recall", "auto", "kvzip(keep=0.5)"])
def test_recipes_that_the_block_schedule_does_not_take(recipe, saved, files):
    with pytest.raises(kvfold.RecipeError, match="does not fit in memory, and"):
        kvfold.run_batch(saved[0], *files, recipe=recipe, memory="8MiB")
    with pytest.raises(kvfold.RecipeError, match="Leave them out"):
        kvfold.run_batch(saved[0], *files, recipe=recipe, micro_batches=2)


def test_a_full_disk_stops_the_job_and_answers_nothing_wrongly(saved, files, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    place(monkeypatch, cache=(0, 0, 2))
    with monkeypatch.context() as later, pytest.raises(kvfold.SpillError, match="No space left"):
        kvfold.run_batch(saved[0], *files, on_plan=lambda _: later.setattr(os, "posix_fallocate", fail), **SCHEDULED)
    assert kvfold.run_batch(saved[0], *files, **SCHEDULED).answered == 6


def test_a_killed_job_is_finished_by_the_same_command(saved, files):
    prompts = [[3 + number % 50, 2 + number // 50] for number in range(60)]
    files[0].write_text("\n".join(json.dumps(completion(*pair)) for pair in enumerate(prompts)))
    command = [sys.executable, "-m", "kvfold", "batch", saved[0], files[0], "--output", files[1], "--recipe", "exact"]
    with subprocess.Popen([*command, "--dtype", "float32", "--micro-batch-size", "1", "--micro-batches", "1"]) as child:
        while child.poll() is None and not (files[1].exists() and files[1].stat().st_size):
            time.sleep(0.01)
        child.send_signal(signal.SIGSTOP)
        with pytest.raises(kvfold.InputError, match="Another job"):
            kvfold.run_batch(saved[0], *files)
        child.kill()
    report = kvfold.run_batch(saved[0], *files, dtype="float32")
    assert 0 < report.resumed < 60 == report.answered == len(replies(files[1]))
    assert kvfold.run_batch(saved[0], *files).resumed == 60
    with pytest.raises(kvfold.InputError, match="pass --recipe exact"):
        kvfold.run_batch(saved[0], *files, recipe="q8")
