"""The plug-ins under examples/, against the stock model with the same rounding or mask."""

import ast
import json
import runpy
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from attention_support import with_attention
from plugin_support import CASES, NF4, PLUGINS, TRIANGLE
from support import KERNELS, ROOT, build_model, feed, generate, model_pair, put, tokens

import kvfold
from kvfold.attention import AttentionMethod
from kvfold.models import module_overrides
from kvfold.models.loading import load

FAST_DECODER = "native" if KERNELS[0].multiply else "transformers"


@pytest.fixture(scope="module", autouse=True)
def _plugins():
    for path in PLUGINS:
        runpy.run_path(str(path))


@pytest.mark.parametrize(("recipe", "oracle", "tolerance"), CASES)
def test_generate_gives_the_oracles_logits(recipe, oracle, tolerance, kernel):
    (model, stock), ids = model_pair("llama", num_hidden_layers=3), tokens(1, 222)
    output = generate(model, ids, cache=kvfold.Cache(model, recipe))
    logits, text = torch.cat(output.logits), output.sequences[:, :-1]
    torch.testing.assert_close(logits, oracle(stock, text, 222)[221:], atol=tolerance, rtol=0)
    assert (logits - stock(text).logits[0, 221:]).abs().max() > 10 * tolerance


@pytest.mark.parametrize(("recipe", "edited"), [(NF4, "nf4(recent=33)"), (TRIANGLE, TRIANGLE.replace("20", "21"))])
def test_the_store_gives_the_same_output_and_an_edited_option_misses(recipe, edited, tmp_path):
    model, ids = model_pair("llama", num_hidden_layers=3)[0], tokens(1, 300)
    expected = generate(model, ids, cache=kvfold.Cache(model, recipe))
    with kvfold.Store(disk=tmp_path) as store:
        put(store, model, ids[:, :-1] if recipe == NF4 else ids, recipe)
    with kvfold.Store(disk=tmp_path) as store:
        cache = store.open(model, recipe, ids)
        assert store.open(model, edited, ids).get_seq_length() == 0
    # The triangle's last 10 tokens saw everything, so only the pages before them can be shared.
    assert cache.get_seq_length() == 299 if recipe == NF4 else 256 <= cache.get_seq_length() <= 290
    if recipe == NF4:  # the prompt's last token now attends to coded pages
        (prefilled := kvfold.Cache(model, recipe)).prefill(ids[:, :-1])
        expected = generate(model, ids, cache=prefilled)
    resumed = generate(model, ids, cache=cache)
    assert torch.equal(resumed.sequences, expected.sequences)
    torch.testing.assert_close(torch.cat(resumed.logits), torch.cat(expected.logits), atol=1e-4, rtol=0)


def test_the_commands_load_them_and_plan_sizes_them(model_folder, monkeypatch):
    monkeypatch.setenv("KVFOLD_PLUGINS", ",".join(map(str, PLUGINS)))
    recipes = [word for recipe in (NF4, f"{TRIANGLE}+q8") for word in ("--recipe", recipe)]
    command = [sys.executable, "-m", "kvfold", "plan", model_folder, "--context", "500", *recipes, "--json"]
    planned = {choice["recipe"]: choice["bytes"] for choice in json.loads(subprocess.check_output(command))["recipes"]}
    model = load(str(model_folder), "float32")[0]
    for recipe in recipes[1::2]:
        (cache := kvfold.Cache(model, recipe)).prefill(tokens(1, 500))
        assert planned[recipe] == pytest.approx(cache.stats().bytes, rel=0.03)


@pytest.mark.parametrize("path", [*PLUGINS, ROOT / "examples/key_norm.py"], ids=lambda path: path.stem)
def test_they_import_only_documented_names(path):
    page = (ROOT / "docs/guides/plugins.md").read_text()
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("kvfold"):
            assert all(f"{node.module}.{alias.name}`" in page for alias in node.names)
    assert f"examples/{path.name}" in page


def test_a_pattern_is_refused_beside_what_it_does_not_say_that_it_supports():
    for recipe, reason in (("triangle+quest", "decode step"), ("triangle+nf4", "only whole"), ("nf4+recall", "whole")):
        with pytest.raises(kvfold.RecipeError, match=reason):
            kvfold.Recipe.parse(recipe)


@dataclass(frozen=True, kw_only=True)
class Sharper(AttentionMethod):
    name = "sharper"

    def wrap(self, attend, step):
        return lambda layer, queries, keys, values, **options: attend(layer, 2 * queries, keys, values, **options)


def test_the_native_decoder_calls_a_wrapper_in_every_step():
    def attend(layer, queries, keys, values):
        keys, values = keys.repeat_interleave(2, 0), values.repeat_interleave(2, 0)
        return torch.nn.functional.scaled_dot_product_attention(2 * queries, keys, values, is_causal=True)

    model, ids = build_model("llama"), tokens(1, 24)
    logits = feed(model, cache := kvfold.Cache(model, "sharper"), ids, [20, 1, 1, 1, 1])
    expected = with_attention(attend, num_hidden_layers=2)(ids, use_cache=False).logits
    torch.testing.assert_close(logits, expected, atol=3e-4, rtol=0)
    assert cache.stats().decoder == FAST_DECODER


@dataclass(frozen=True, kw_only=True)
class NoFirstMLP(AttentionMethod):
    name = "no_first_mlp"
    slot = "routing"

    def bind(self, model):
        module_overrides.attach([mlp := model.module.model.layers[0].mlp])
        return [], mlp

    def overrides(self, state, batch, *, is_decoding):
        return {state: lambda forward, hidden: torch.zeros_like(hidden)}


def test_a_method_that_overrides_modules_runs_on_the_modules():
    model, stock, ids = build_model("llama"), build_model("llama"), tokens(1, 24)
    stock.model.layers[0].mlp.down_proj.weight.data.zero_()
    logits = feed(model, cache := kvfold.Cache(model, "no_first_mlp"), ids, [20, 1, 1, 1, 1])
    torch.testing.assert_close(logits, stock(ids).logits, atol=3e-4, rtol=0)
    feed(model, plain := kvfold.Cache(model), ids, [23, 1])
    assert (cache.stats().decoder, plain.stats().decoder) == ("transformers", FAST_DECODER)
