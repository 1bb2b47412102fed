import inspect
import json
import re
import subprocess
import sys

import pytest
from support import model_pair, tokens

import kvfold
from kvfold.engine.policies.settings import OPTIONS, PolicyConfig
from kvfold.methods.base import METHODS_BY_NAME
from kvfold.methods.catalogue import METHODS, find


def names(methods):
    return [method.name for method in methods]


@pytest.mark.filterwarnings("ignore:.* found no tokenizer")
@pytest.mark.parametrize("method", [method for method in METHODS if method.recipe], ids=lambda method: method.name)
def test_every_recipe_runs_as_it_stands_or_asks_for_the_calibration_that_is_listed(method):
    model = model_pair("deepseek_v3" if method.name == "MLA" else "llama", num_hidden_layers=4)[0]
    if method.needs_calibration:
        with pytest.raises(kvfold.RecipeError, match="needs calibration"):
            kvfold.Cache(model, method.recipe)
        return
    cache = kvfold.Cache(model, method.recipe)
    cache.prefill(tokens(1, 8))
    assert cache.get_seq_length() == 8
    assert method.name in [paper.name for part in cache.recipe.methods for paper in part.papers]


def test_every_part_and_policy_is_listed_or_original():
    built_in = {name for name, part in METHODS_BY_NAME.items() if part.is_built_in()}
    assert built_in - {method.part for method in METHODS} == {
        "exact",
        "f16",
        "q8",
        "q4",
        "q2",
        "mixed",
        "auto",
        "lossless",
    }
    assert all(find(policy) for policy in OPTIONS if policy != "paced")


def test_every_paper_that_a_methods_file_cites_is_listed_with_that_method():
    for name in {method.part for method in METHODS} - {None}:
        source = inspect.getsource(sys.modules[METHODS_BY_NAME[name].__module__])
        cited = set(re.findall(r"\b\d{4}\.\d{5}\b", source))
        assert cited == {method.source.arxiv for method in find(name)}, name


@pytest.mark.parametrize("command", sorted({method.command for method in METHODS} - {None}))
def test_every_command_exists_with_its_options(run, command):
    program, name, *arguments = command.split()
    status, usage, _ = run(name, "--help")
    assert (program, status) == ("kvfold", 0)
    assert all(f"  {word} " in usage for word in arguments if word.startswith("--"))
    if "--policy" in arguments:
        PolicyConfig.parse(arguments[-1])


def test_the_list_needs_no_torch(run):
    program = "import sys; sys.modules['torch'] = None; from kvfold.cli import main; main()"
    listing = json.loads(subprocess.check_output([sys.executable, "-c", program, "methods", "--json"]))
    assert [record["name"] for record in listing["methods"]] == names(METHODS)
    assert list(listing) == ["methods"]
    assert json.loads(run("methods", "--json")[1]) == listing
    assert {record["part"] for record in listing["methods"] if record["experimental"]} == {
        "less",
        "linear",
        "dejavu",
        "depth",
    }


def test_calibration_goes_by_the_recipe_and_not_the_part(run):
    listing = json.loads(run("methods", "mla", "--json")[1])["methods"]
    assert [(record["name"], record["needs_calibration"]) for record in listing] == [("MLA", False), ("TransMLA", True)]
    assert (listing[1]["source"]["arxiv"], listing[1]["source"]["year"]) == ("2502.07864", 2025)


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
        ("scisorhands", "Did you mean Scissorhands?"),
        ("flash", "Did you mean FlashAttention or Flash-Decoding?"),
        ("q4", "kvfold's own"),
        ("", "no method ''"),
        ("x\n" * 5000, "lists them all"),
    ],
    ids=lambda text: text[:12],
)
def test_what_is_not_a_method_gets_one_line(run, asked, message):
    status, output, error = run("methods", asked, "--json")
    assert (status, output, error.count("\n")) == (2, "", 1)
    assert message in error
    assert len(error) < 300
