"""The block schedule reads a checkpoint as transformers does."""

import json

import pytest
from batch_support import PROMPTS, completion, replies, stock_replies
from compression_support import calibrated
from safetensors.torch import load_file, save_file
from support import build_model
from transformers import AutoModelForCausalLM

import kvfold

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(completion(*pair)) for pair in enumerate(PROMPTS[:3])))
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def edit_config(folder, **settings):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))


def checkpoint(save, change, *, is_tied):
    folder = save(build_model("llama", tie_word_embeddings=False))
    change(tensors := load_file(folder / "model.safetensors"))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_config(folder, tie_word_embeddings=is_tied)
    return folder


def copy_embeddings(tensors):
    tensors[HEAD] = tensors[EMBEDDINGS].clone()


@pytest.mark.parametrize(
    "change",
    [lambda tensors: None, copy_embeddings, lambda tensors: tensors.pop(EMBEDDINGS)],
    ids=["its own head", "equal copies", "only the head"],
)
def test_a_config_that_says_tied(save, files, change):
    stock = AutoModelForCausalLM.from_pretrained(folder := checkpoint(save, change, is_tied=True))
    kvfold.run_batch(folder, *files, micro_batches=1)
    assert replies(files[1]) == stock_replies(stock, PROMPTS[:3])
    # A calibration knows its model by the distinct weights, so it shows whether both sides tied the same ones.
    options = {"recipe": "smooth+q8", "calibration": calibrated(stock, "smooth", context=128), "micro_batches": 1}
    assert kvfold.run_batch(folder, files[0], files[1].with_name("other"), dry_run=True, **options).requests == 3


@pytest.mark.parametrize(
    ("change", "is_tied"),
    [(lambda tensors: tensors.pop(HEAD), False), (lambda tensors: tensors.update({HEAD: tensors[HEAD][:50]}), True)],
    ids=["no head", "another shape"],
)
def test_a_head_that_cannot_be_used_is_refused(save, files, change, is_tied):
    with pytest.raises(kvfold.Error, match=HEAD):
        kvfold.run_batch(checkpoint(save, change, is_tied=is_tied), *files, micro_batches=1)
    assert not files[1].exists()


@pytest.mark.parametrize("runner", [{}, {"micro_batches": 1}], ids=["engine", "schedule"])
def test_generation_settings_that_are_only_in_the_config(save, files, runner):
    plain = stock_replies(model := build_model("llama"), PROMPTS[:3])
    (folder := save(model)).joinpath("generation_config.json").unlink()
    edit_config(folder, repetition_penalty=5.0, suppress_tokens=plain["r1"][:1])
    kvfold.run_batch(folder, *files, **runner)
    assert replies(files[1]) == stock_replies(AutoModelForCausalLM.from_pretrained(folder), PROMPTS[:3]) != plain
