import dataclasses
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kvfold
from kvfold import Recipe, RecipeError
from kvfold.formats import Q2, Q4, Q8, Exact, Kivi


@pytest.mark.parametrize(
    ("text", "canonical"),
    [
        ("q4", "q4"),
        ("  Q4 ( ) ", "q4"),
        ("q4(key_bits=4)", "q4"),
        ("Q4( VALUE_BITS = 2,\n key_bits=+8, )", "q4(key_bits=8, value_bits=2)"),
        ("kivi(residual=64,bits=4)", "kivi(bits=4, residual=64)"),
        ("exact+recall(top=256, bits=1)", "recall"),
        ("q8+OFFLOAD(resident = 32 MiB)+quest", "quest+offload+q8"),
        ("offload(resident=1.5g)", "offload(resident=1536MiB)"),
        ("offload(resident=1MB)", "offload(resident=1000000)"),
        ("offload(resident=0)", "offload(resident=0)"),
        ("offload(near=true, resident=0, xcache=true)", "offload(near=true, xcache=0.5)"),
        ("offload(near=true, resident=32m)", "offload(resident=32MiB, near=true)"),
    ],
)
def test_spelling_does_not_matter(text, canonical):
    assert str(Recipe.parse(text)) == canonical
    assert {Recipe.parse(text)} == {Recipe.parse(canonical)}


def test_parts_can_be_objects():
    recipe = Recipe(Q4(key_bits=8))
    assert recipe == Recipe.parse("q4(key_bits=8)") == Recipe.parse(Q4(key_bits=8)) == Recipe.parse(recipe)
    assert recipe != Recipe(Q8(value_bits=4))
    assert Recipe().format == Exact()
    with pytest.raises(dataclasses.FrozenInstanceError):
        recipe.format = Kivi()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("kivvi", "Did you mean 'kivi'"),
        ("q4(keybits=8)", "Did you mean 'key_bits'"),
        ("q4+q8", "one format, but has both q4 and q8"),
        ("q4+", "empty part"),
        ("", "empty part"),
        ("q4(key_bits=5)", "2, 4 or 8, not 5"),
        ("q4(key_bits=4.0)", "whole number"),
        ("q4(sinks=true)", "whole number"),
        ("q4(recent=-1)", "from 0 to"),
        ("q4(recent=1, recent=2)", "twice"),
        ("kivi(2, 32, 128)", "key=value"),
        ("kivi(residual=100)", r"multiple of group \(32\)"),
        ("exact(bits=4)", "no options"),
        ("q4(key_bits=8", "Cannot read"),
        ("q4(key_bits=__import__('os'))", "Cannot read"),
        ("q4+" * 1000, "at most 2000 characters"),
        (4, "not int"),
        ("recall+offload", "one placement"),
        ("recall+quest", "both choose"),
        ("recall(bits=4)", "1 or 2"),
        ("recall(top=0)", "from 1 to"),
        ("recall(reuse=true)+kivi", "in groups"),
        ("quest(top=16)", r"two pages \(32\)"),
        ("quest(page=24)", "power of two"),
        ("offload(resident=lots)", "positive size"),
        ("offload(resident=-1)", "positive size"),
        ("offload(xcache=0.5)", "need near=true"),
        ("offload(near=true, xcache=2)", "from 0 to 1"),
        ("offload(near=true, xcache=1)+q4", "exact or f16, not q4"),
        ("offload(near=true)+h2o(budget=99)", "h2o reads the stored keys"),
    ],
)
def test_errors_name_the_cause(text, message):
    with pytest.raises(RecipeError, match=message):
        Recipe.parse(text)


bits = st.sampled_from([2, 4, 8])


@given(st.sampled_from([Q2, Q4, Q8]), bits, bits, st.integers(0, 64), st.integers(0, 500))
def test_the_canonical_string_parses_back(part, key_bits, value_bits, sinks, recent):
    recipe = Recipe(part(key_bits=key_bits, value_bits=value_bits, sinks=sinks, recent=recent))
    assert Recipe.parse(str(recipe)) == recipe


@given(st.lists(st.sampled_from([*"()+=, .-e19٤\0", "q4", "kivi", "bits", "sinks", "1e999", "nan"])).map("".join))
def test_any_text_parses_or_is_refused(text):
    try:
        recipe = Recipe.parse(text)
    except kvfold.Error:
        return
    assert Recipe.parse(str(recipe)) == recipe


def test_recipes_and_the_command_line_do_not_import_torch():
    code = "import sys, kvfold.cli; kvfold.Recipe.parse('q4'); print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
