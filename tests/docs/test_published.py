"""The manual's tables follow from the raw results, and its reference from the code."""

import json
import re

import pytest
from support import ROOT

from benchmarks import report
from benchmarks.record import Record
from benchmarks.suite import NAMES
from kvfold.methods.catalogue import METHODS
from scripts import reference


def test_every_table_and_plot_is_what_the_results_give():
    for path, text in report.published_files().items():
        assert path.read_text() == text, f"Run make report, for {path.name}."


@pytest.mark.parametrize("page", ["benchmarks.md", "research/measurements.md"])
def test_no_table_of_figures_is_typed(page):
    assert not re.findall(r"(?m)^\|.*", report.REGION.sub("", (ROOT / "docs" / page).read_text()))


def test_the_reference_is_what_the_code_gives():
    for path, text in reference.generated_files().items():
        assert path.read_text() == text, f"Run make reference, for {path.name}."


def test_every_published_method_is_described():
    pages = "".join(reference.REGION.sub("", page.read_text()) for page in (ROOT / "docs/research").glob("*.md"))
    assert [method.name for method in METHODS if method.name.lower() not in pages.lower()] == []


def test_every_page_that_the_source_or_the_top_level_names_exists():
    files = [*(ROOT / "src").rglob("*.py"), *(ROOT / "csrc").rglob("*.?pp"), *ROOT.glob("*.md")]
    named = {
        name for path in files for name in re.findall(r"\b(?:docs|benchmarks)/[\w/]+\.(?:md|py)", path.read_text())
    }
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_a_stopped_benchmark_resumes_only_in_the_same_environment(tmp_path):
    def measure(record, value):
        record.keep("first", lambda: value)
        return json.loads((tmp_path / "name.json").read_text())["measured"]

    assert measure(Record("name", {"commit": "a"}, tmp_path), 1) == {"first": 1}
    resumed = Record("name", {"commit": "a"}, tmp_path)
    assert measure(resumed, 2) == {"first": 1}
    resumed.complete()
    assert Record("name", {"commit": "a"}, tmp_path).is_complete
    other = Record("name", {"commit": "b"}, tmp_path)
    assert not other.is_complete
    assert measure(other, 3) == {"first": 3}


@pytest.mark.parametrize("differing", ["processor", "commit"])
def test_results_are_published_only_if_all_are_complete_and_from_one_machine_and_commit(differing, tmp_path):
    for name in NAMES[:-1]:
        Record(name, {differing: "a"}, tmp_path).complete()
    with pytest.raises(SystemExit, match=f"not complete: {NAMES[-1]}"):
        report.read_results(tmp_path)
    Record(NAMES[-1], {differing: "b"}, tmp_path).complete()
    with pytest.raises(SystemExit, match="another machine"):
        report.read_results(tmp_path)
