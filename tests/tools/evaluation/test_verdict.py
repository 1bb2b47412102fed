"""The verdict of `kvfold eval`, for results whose right reading is plain."""

import json

import pytest

from kvfold.tools.evaluation.answers import Answers
from kvfold.tools.evaluation.fidelity import Fidelity
from kvfold.tools.evaluation.intervals import Estimate, is_clearly_below, proportion
from kvfold.tools.evaluation.recall import Recall
from kvfold.tools.evaluation.verdict import Row, verdict_on


def keys(recalled, trials=15):
    return proportion([True] * recalled + [False] * (trials - recalled))


def row(recipe, ratio, kl=None, recalled=None, f1=None):
    one = Estimate(1, None, None, 1)
    fidelity = None if kl is None else Fidelity(Estimate(kl, kl / 2, 2 * kl, 192), one, one)
    recall = [] if recalled is None else [Recall("pass-key", "hidden", keys(recalled), {})]
    answers = None if f1 is None else Answers(Estimate(f1, f1 - 0.02, f1 + 0.02, 200), "hidden", 0)
    return Row(recipe, "", int(2**20 / ratio), 0, ratio, one, one, fidelity, recall, answers)


FULL, F16, Q8 = row("full", 0.5, 0, 15), row("f16", 1, 1e-6, 15), row("q8", 1.8, 1e-4, 15)
Q4, SNAPKV = row("q4", 3, 0.008, 15), row("snapkv", 6, 0.01, 0)


@pytest.mark.parametrize(
    ("rows", "recipe", "outcomes", "phrase"),
    [
        ([FULL, F16, Q4, Q8, SNAPKV], "q8", "passes lossy passes fails", "0 of 15 keys, where the full cache gets 15"),
        ([FULL, Q4], "f16", "lossy", "If that does not fit, q4"),
        ([FULL, SNAPKV], "f16", "fails", "snapkv fails"),
        ([FULL, row("q2", 5, 0.2, 15)], "f16", "fails", "KL divergence is 0.2000"),
        ([FULL, row("q8", 1.8, 1e-4, 13)], "f16", "lossy", "loses a little"),
        ([FULL, row("f16", 1, 3.0, 0)], "exact", "fails", "f16 fails"),
        ([FULL, row("exact", 0.5, 0, 15)], "f16", "passes", "16-bit"),
        ([row("full", 0.5, recalled=1), row("q4", 3, recalled=1)], None, "unknown", "full cache itself fails pass-key"),
        ([row("full", 0.5, f1=0.6), row("q8", 2, f1=0.6), row("q2", 5, f1=0.4)], "q8", "passes fails", "F1 of 0.40"),
    ],
)
def test_the_smallest_recipe_without_a_loss_wins(rows, recipe, outcomes, phrase):
    verdict = verdict_on(rows)
    assert (verdict.recipe, [finding.outcome for finding in verdict.findings]) == (recipe, outcomes.split())
    assert phrase in verdict.text


def test_a_difference_is_clear_where_a_z_test_says_so():
    # Against 56 of 70, the two-proportion z is 2.65 for 48 of 80, and 1.89 for 53 of 80.
    assert is_clearly_below(keys(48, 80), keys(56, 70))
    assert not is_clearly_below(keys(56, 70), keys(48, 80))
    assert not is_clearly_below(keys(53, 80), keys(56, 70))


def test_eval_ends_with_the_verdict_everywhere(run, model_folder, tmp_path):
    options = "eval", model_folder, "--context", 200, "--steps", 4, "--samples", 1
    report = json.loads(run(*options, "--json")[1])
    assert [result["recipe"] for result in report["results"]] == ["full cache", "f16"]
    # A random model recalls nothing.
    assert (report["verdict"]["recipe"], len(report["verdict"]["failed_by_full_cache"])) == ("f16", 4)
    more = "--task", "fidelity", "--recipe", "streaming(keep=0.2)", "--html", tmp_path / "page.html"
    last = run(*options, *more)[1].splitlines()[-1]
    assert last.startswith("Verdict: Use f16")
    assert "streaming(keep=0.2) fails" in last
    assert last in (tmp_path / "page.html").read_text()
