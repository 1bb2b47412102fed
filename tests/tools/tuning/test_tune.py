import json

import pytest
import torch
from compression_support import kl
from support import feed

import kvfold
from kvfold.models.loading import load
from kvfold.tools.evaluation.bench import passages
from kvfold.tools.tuning import candidates, search, tuner
from kvfold.utils.text import sample_text

CONTEXT = 512


@pytest.fixture(autouse=True)
def _a_short_search(monkeypatch):
    monkeypatch.setattr(tuner, "STEPS", 8)
    monkeypatch.setattr(tuner, "_MOST_PASSAGES", 3)
    monkeypatch.setattr(candidates, "SCORERS", candidates.SCORERS[:2] + candidates.SCORERS[4:5])
    monkeypatch.setattr(candidates, "FORMATS", candidates.FORMATS[:2])


@pytest.fixture(scope="module")
def loaded(model_folder):
    return load(str(model_folder), "float32")


def tune(loaded, max_bytes, **options):
    return kvfold.tune(
        loaded[0], CONTEXT, max_bytes, **{"tokenizer": loaded[1], "min_speed": 0, "minutes": 60, **options}
    )


def test_the_winner_is_what_a_separate_cache_shows(loaded):
    (model, tokenizer), tuning = loaded, tune(loaded, "90KiB", disk=False)
    assert all(trial.bytes <= 90 << 10 and not trial.offloaded_bytes for trial in tuning.trials)
    longest = [trial for trial in tuning.trials if trial.kl.n == max(other.kl.n for other in tuning.trials)]
    assert tuning.recipe == min(longest, key=lambda trial: trial.kl.mean).recipe
    assert any(kvfold.Recipe.parse(trial.recipe).scorer for trial in tuning.trials)

    ids, cache = passages(model, tokenizer, sample_text(), 1, CONTEXT), kvfold.Cache(model, tuning.recipe, "90KiB")
    cache.prefill(ids[:, :-8], tokenizer=tokenizer)
    loss = kl(model(ids).logits[:, -8:], feed(model, cache, ids[:, -8:], 1))
    assert tuning.confirmation.kl.mean == pytest.approx(loss, rel=0.01)


def test_the_command_with_a_disk_questions_and_a_page(run, model_folder, tmp_path):
    rows = [{"document": f"The sky is {colour}.", "question": "Which colour?", "answer": colour} for colour in "ab"]
    (tmp_path / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = "--max-bytes", "90kib", "--min-speed", 0, "--qa", tmp_path / "qa.jsonl", "--html", tmp_path / "page.html"
    status, output, _ = run("tune", model_folder, "--context", "0.5k", *options, "--json")
    tuning = json.loads(output)
    assert status == 0
    assert tuning["recipe"].startswith("offload")
    assert tuning["confirmation"]["kl"]["mean"] < 2e-4
    assert 0 <= tuning["confirmation"]["f1"] <= 1
    assert tuning["recipe"] in [trial["recipe"] for trial in tuning["frontier"]]
    assert (tmp_path / "page.html").read_text().count("<circle") == len(tuning["trials"])


def test_ctrl_c_keeps_the_best_so_far(loaded):
    calls = []

    def interrupt(done, total):
        calls.append(done)
        if len(calls) == 2:
            raise KeyboardInterrupt

    tuning = tune(loaded, "60KiB", disk=False, on_progress=interrupt)
    assert (tuning.was_interrupted, tuning.confirmation, len(tuning.trials)) == (True, None, 2)
    assert tuning.recipe == min(tuning.trials, key=lambda trial: trial.kl.mean).recipe


def test_without_time_it_tries_one_recipe_and_says_so(loaded):
    tuning = tune(loaded, "1MiB", minutes=1e-6)
    assert ([trial.recipe for trial in tuning.trials], tuning.recipe) == (["exact"], "exact")
    assert "no time" in tuning.notes[0]


def test_the_smallest_budget_that_it_names_works(loaded):
    with pytest.raises(kvfold.CacheFullError) as refusal:
        tune(loaded, 1000, disk=False)
    assert tune(loaded, str(refusal.value).partition("works is ")[2].partition(",")[0], disk=False, minutes=1e-6).recipe


def test_demands_that_nothing_meets_are_answered(run, loaded, model_folder):
    tuning = tune(loaded, "60KiB", disk=False, max_kl=1e-3, minutes=1e-6)
    assert (tuning.recipe, tuning.problem.endswith("with q8.")) == (None, True)
    options = "--max-bytes", "1m", "--min-speed", 1000, "--minutes", 1e-6
    status, output, error = run("tune", model_folder, "--context", CONTEXT, *options)
    assert (status, "| exact" in output, "Lower --min-speed" in error) == (2, True, True)


def test_answers_decide_only_when_they_differ_clearly():
    assert search._is_clearly_above([0.9, 0.8, 0.9, 0.7], [0.5, 0.5, 0.4, 0.4])
    assert not search._is_clearly_above([1.0, 0.0, 0.9, 0.7], [0.5, 0.5, 0.4, 0.8])
    assert not search._is_clearly_above([1.0, 1.0], [0.0, 0.0])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"minutes": 0}, "minutes must be"),
        ({"max_kl": float("nan")}, "max_kl must be"),
        ({"min_speed": -1}, "min_speed must be"),
        ({"text": "Too short."}, "1,024 are needed"),
        ({"text": torch.ones(3)}, "the text itself"),
        ({"tokenizer": None}, "needs the model's tokenizer"),
    ],
)
def test_bad_input_is_named(loaded, options, cause):
    with pytest.raises(kvfold.InputError, match=cause):
        tune(loaded, "1MiB", **options)
