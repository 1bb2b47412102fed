import json
import math

import pytest
import torch
from support import REAL_MODEL, build_model, feed, kept_positions, tokens

import kvfold
from kvfold.models.loading import load
from kvfold.tools.evaluation.answers import f1
from kvfold.tools.evaluation.intervals import bootstrap, proportion
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.utils.text import sample_text


def test_f1():
    assert f1("The Eiffel Tower!", ("a bridge", "eiffel tower")) == 1
    assert f1("in old Paris", ("Paris",)) == 0.5
    assert f1("東京です", ("東京",)) == pytest.approx(2 / 3)
    assert f1("", ("Paris",)) == 0


def test_intervals_match_the_textbook():
    wilson = proportion([True] * 8 + [False] * 2)
    assert (wilson.low, wilson.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)
    estimate = bootstrap([[float(index % 2)] * 16 for index in range(400)])
    assert (estimate.mean, estimate.n) == (0.5, 6400)
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * 0.5 / 20, rel=0.1)


@pytest.mark.parametrize(
    "recipe", ["q8", "h2o(keep=0.3)", "snapkv(budget=60)+adakv", "expected(keep=0.5)", "kvzip(keep=0.4)"]
)
def test_a_shared_prefill_equals_a_real_one(recipe, tokenizer):
    model, ids = build_model("gemma2", vocab_size=len(tokenizer)), tokens(1, 200)
    shared, real = SharedPrefill(model, tokenizer), kvfold.Cache(model, recipe)
    real.prefill(ids, tokenizer=tokenizer)
    filled = shared.fill(real.recipe, shared.record(ids[:, 190:], after=shared.record(ids[:, :190])))
    assert (kept_positions(filled), filled.stats()) == (kept_positions(real), real.stats())
    torch.testing.assert_close(*(feed(model, cache, tokens(1, 3), 1) for cache in (filled, real)), atol=0.01, rtol=0)


def test_eval_reports_what_the_stock_model_gives(run, model_folder, tmp_path, monkeypatch):
    (tmp_path / "plugin.py").write_text(
        "import kvfold\nclass Old(kvfold.Scorer):\n name='old'\n score=lambda s, h: -h.positions"
    )
    (tmp_path / "qa.csv").write_text("document;question;answer\nIt is blue.;Colour?;blue\nIt is blue.;Size?;small\n")
    monkeypatch.setenv("KVFOLD_PLUGINS", str(tmp_path / "plugin.py"))
    folder = tmp_path / "<b>model"
    folder.symlink_to(model_folder)
    options = ["--recipe", "exact", "--recipe", "old(keep=0.2)", "--context", 200, "--steps", 20, "--samples", 1]
    options += ["--dtype", "float32", "--qa", tmp_path / "qa.csv", "--html", tmp_path / "page.html"]
    status, output, _ = run("eval", folder, *options, "--json")
    full, exact, old = json.loads(output)["results"]
    model, tokenizer = load(str(model_folder), "float32")
    ids = tokenizer(sample_text()[:3000], return_tensors="pt").input_ids[:, :221]
    loss = torch.nn.functional.cross_entropy(model(ids).logits[0, 200:220], ids[0, 201:]).item()
    assert status == 0
    assert full["fidelity"]["perplexity"]["mean"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert exact["fidelity"]["kl"]["mean"] == 0 < old["fidelity"]["kl"]["low"]
    assert (old["fidelity"]["kl"]["n"], old["qa"]["f1"]["n"], len(old["recall"])) == (20, 2, 4)
    assert old["bytes"] < full["bytes"] / 3
    page = (tmp_path / "page.html").read_text()
    assert (page.count("<circle"), page.count('class="cell"')) == (3, 3 * 4 * 5)
    assert "&lt;b&gt;model" in page
    assert not any(text in page for text in ("<b>", "<script", "http"))
    assert "Answers, question visible (n = 2" in run("eval", folder, *options, "--task", "qa", "--qa-visible")[1]


def test_a_document_past_the_context_is_cut_only_on_request(run, model_folder, tmp_path):
    (path := tmp_path / "qa.csv").write_text(f"document,question,answer\nShort,Why?,So\n{'Long ' * 700},Why?,So")
    options = "--task", "qa", "--context", 20, "--steps", 1, "--samples", 1, "--json"
    for command in (["eval", *options], ["tune", "--context", 200, "--max-bytes", "1MiB"]):
        status, _, errors = run(*command, model_folder, "--qa", path)
        assert (status, "question 2" in errors, "--qa-truncate" in errors) == (2, True, True)
    output = run("eval", model_folder, *options, "--qa", path, "--qa-truncate")[1]
    assert json.loads(output)["results"][0]["qa"]["documents_cut"] == 1


@pytest.mark.slow
def test_recall_on_a_real_model_shows_what_eviction_loses(run):
    options = "--recipe", "streaming(keep=0.4)", "--task", "recall", "--context", 300, "--steps", 1, "--samples", 1
    full, streaming = json.loads(run("eval", REAL_MODEL, *options, "--dtype", "float32", "--json")[1])["results"]
    assert (full["recall"][1]["task"], full["recall"][1]["question"]) == ("pass-key", "hidden")
    assert full["recall"][1]["overall"]["mean"] >= 0.8
    assert [estimate["mean"] for estimate in streaming["recall"][1]["by_depth"].values()][::2] == [0, 0, 1]
