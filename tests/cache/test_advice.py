import pytest
import torch
from support import build_model, left_padded, tokens

import kvfold
from kvfold.cache.advice import IN_MEMORY, ON_DISK, advice, recipe_that_fits

LENGTH, OUTPUT_TOKENS = 900, 70


def advised(model, **options):
    """Yield each recipe that the advice names as the cap shrinks, with the least cap at which it is named."""
    cap = 1 << 30
    while fitting := recipe_that_fits(model, LENGTH + OUTPUT_TOKENS, cap, **options):
        yield fitting
        cap = fitting[1] - 1


@pytest.mark.parametrize(("family", "rows"), [("llama", 1), ("gemma3_text", 2), ("deepseek_v3", 1), ("lfm2", 1)])
@torch.no_grad()
def test_the_named_recipe_fits_in_a_cache(family, rows):
    model = build_model(family)
    ids, mask = left_padded([LENGTH, 500][:rows])
    for recipe, cap in advised(model, rows=rows):
        cache = kvfold.Cache(model, recipe, max_bytes=cap)
        model.generate(
            ids, attention_mask=mask, cache=cache, max_new_tokens=OUTPUT_TOKENS, min_new_tokens=OUTPUT_TOKENS
        )
        assert 0.5 * cap * (recipe in IN_MEMORY) < cache.stats().bytes <= cap, recipe


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_the_named_recipe_fits_in_an_engine(family):
    model = build_model(family)
    for recipe, cap in advised(model, in_engine=True):
        with kvfold.Engine(model, recipe=recipe, kv_memory=cap) as engine:
            output = engine.submit(tokens(LENGTH).tolist(), max_tokens=OUTPUT_TOKENS, temperature=0).result()
        assert len(output.token_ids) == OUTPUT_TOKENS, recipe


def test_it_names_the_least_loss_that_fits():
    model = build_model("llama")
    for recipe in IN_MEMORY:
        cache = kvfold.Cache(model, recipe)
        cache.prefill(tokens(1, LENGTH))
        assert advice(model, LENGTH, cache.stats().bytes).startswith(f"The recipe {recipe} would fit")
        assert f"recipe {recipe} " not in advice(model, LENGTH, cache.stats().bytes - 1)
        assert f"recipe {recipe} " not in advice(model.config, LENGTH, 1 << 30, failed=recipe)
    assert not set(ON_DISK) & {recipe for recipe, _ in advised(model, disk=False)}
    assert advice(model, LENGTH, 100).startswith("No other recipe")
