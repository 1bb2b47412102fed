import json
import re
import subprocess
import sys

import pytest
from support import ROOT

import kvfold
from kvfold.engine.policies.settings import OPTIONS, PolicyConfig
from kvfold.methods.base import METHODS_BY_NAME
from kvfold.methods.catalogue import METHODS, OWN_PARTS, UNTRACED, find

PAGE = (ROOT / "docs/methods.md").read_text(encoding="utf-8")


def names(methods):
    return [method.name for method in methods]


def test_every_recipe_parses_and_has_its_part():
    for method in METHODS:
        if method.recipe:
            assert method.part in [part.name for part in kvfold.Recipe.parse(method.recipe).parts]


def test_every_part_and_policy_is_listed_or_our_own():
    built_in = {name for name, part in METHODS_BY_NAME.items() if part.__module__.startswith("kvfold.")}
    assert built_in - {method.part for method in METHODS} == set(OWN_PARTS)
    assert all(find(policy) for policy in OPTIONS if policy != "paced")


def test_every_paper_that_a_part_cites_is_listed_with_that_part():
    for name in {method.part for method in METHODS} - {None}:
        part = METHODS_BY_NAME[name]
        cited = set(re.findall(r"\d{4}\.\d{5}", f"{sys.modules[part.__module__].__doc__} {part.__doc__}"))
        assert cited, name
        assert cited <= {method.source.arxiv for method in find(name)}, name


@pytest.mark.parametrize("command", sorted({method.command for method in METHODS} - {None}))
def test_every_command_exists_with_its_options(run, command):
    program, name, *arguments = command.split()
    status, usage, _ = run(name, "--help")
    assert (program, status) == ("kvfold", 0)
    assert all(f"  {own} " in usage for own in arguments if own.startswith("--"))
    if "--policy" in arguments:
        PolicyConfig.parse(arguments[-1])


def test_the_page_has_a_row_for_each_method_that_agrees_with_the_catalogue():
    rows = [line[2:].split(" | ") for line in PAGE.splitlines() if line.startswith("| ") and "](http" in line]
    assert [row[0].removesuffix(" (experimental)") for row in rows] == names(METHODS)
    for method, (name, source, use, calibration, departure, measured) in zip(METHODS, rows, strict=True):
        assert name.endswith("(experimental)") == method.experimental
        assert source == f"[{method.source}]({method.source.url})"
        assert use == (f"`{method.recipe or method.command}`" if method.recipe or method.command else "Always on")
        assert calibration == ("Yes" if method.needs_calibration else "No")
        assert ".md" in departure
        assert "performance.md#" in measured or measured.startswith("Not measured")


def test_the_list_needs_no_torch():
    program = "import sys; sys.modules['torch'] = None; from kvfold.cli import main; main()"
    found = json.loads(subprocess.check_output([sys.executable, "-c", program, "methods", "--json"]))
    assert [own["name"] for own in found["methods"]] == names(METHODS)
    assert found["untraced"] == {"Anubis": ["gear", "palu"], "Linia": ["linear"]}
    assert {own["part"] for own in found["methods"] if own["experimental"]} == {"less", "linear", "dejavu", "depth"}


def test_calibration_goes_by_the_recipe_and_not_the_part(run):
    found = json.loads(run("methods", "mla", "--json")[1])["methods"]
    assert [(own["name"], own["needs_calibration"]) for own in found] == [("MLA", False), ("TransMLA", True)]
    assert (found[1]["source"]["arxiv"], found[1]["source"]["year"]) == ("2502.07864", 2025)


@pytest.mark.parametrize("width", [80, 100, 120])
def test_the_table_fits_the_terminal(run, monkeypatch, width):
    monkeypatch.setenv("COLUMNS", str(width))
    status, table, _ = run("methods")
    assert status == 0
    assert max(map(len, (table + run("methods", "keydiff")[1]).splitlines())) <= width
    assert all(f"\n{name}" in table for name in names(METHODS))
    assert re.search(r"^Palu .*2407\.21118 +palu +yes$", table, re.MULTILINE)
    assert ("Chang et al. 2024" in table) == (width == 120)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ("STREAMING llm", ["StreamingLLM"]),
        ("rotate", ["QuaRot"]),
        ("snapkv", ["SnapKV"]),
        ("Déjà Vu", ["Deja Vu"]),
        ("INF²", ["INF2"]),
        ("attentionstore", ["CachedAttention"]),
        ("arXiv:2402.02750", ["KIVI"]),
        ("kivi(bits=4)", ["KIVI"]),
        ("linear(kind=log)", ["Log-Linear Attention"]),
        ("depth", ["Mixture-of-Depths", "Router-Tuning"]),
    ],
)
def test_a_lookup(run, asked, expected):
    assert names(find(asked)) == expected
    status, cards, _ = run("methods", asked)
    assert status == 0
    assert all(method.source.url in cards for method in find(asked))


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ("anubis", "Anubis could not be traced to a paper or to code. Use gear or palu."),
        ("LINIA", "Linia could not be traced to a paper or to code. Use linear."),
        ("scisorhands", "Did you mean Scissorhands?"),
        ("flash", "Did you mean FlashAttention or Flash-Decoding?"),
        ("q4", "kvfold's own"),
        ("", "no method ''"),
        ("x\n" * 5000, "lists them all"),
    ],
    ids=lambda own: own[:12],
)
def test_what_is_not_a_method_gets_one_line(run, asked, message):
    status, output, error = run("methods", asked, "--json")
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert len(error) < 300


def test_the_page_points_from_the_untraced_names_to_real_parts():
    section = PAGE.partition("## Anubis and Linia")[2]
    assert all(part in METHODS_BY_NAME and f"`{part}`" in section for parts in UNTRACED.values() for part in parts)
