"""Numbers that float16 cannot hold give the right result or an error, and never a wrong result."""

import math

import pytest
import torch
from support import build_model, feed, generate, left_padded, tokens

import kvfold

NARROWING = [
    "f16",
    "q8",
    "q4",
    "q2",
    "kivi",
    "gear",
    "zipcache",
    "minicache(start=0)",
    "recall",
    "offload(resident=0)+f16",
    "h2o(budget=100)+q8",
    "rotate+q4",
]
PARTNERS = {"keys": ("k_proj", "q_proj"), "values": ("v_proj", "o_proj")}


@torch.no_grad()
def rescale(model, side, factor):
    """Changes the size of the last layer's keys or values, and not what the model computes."""
    attention = model.model.layers[-1].self_attn
    maker, reader = (getattr(attention, name) for name in PARTNERS[side])
    maker.weight *= factor
    reader.weight /= factor
    return model


def trap(model, token, number):
    """Makes the last layer's values hold this number wherever this token is read."""
    seen = []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    model.model.layers[-1].self_attn.v_proj.register_forward_hook(
        lambda _, inputs, output: output.masked_fill((seen[-1] == token)[..., None], number)
    )
    return model


def error_against_stock(model, recipe, pieces=(150, 1, 1, 8)):
    ids = tokens(1, sum(pieces))
    with torch.no_grad():
        expected = model(ids).logits
    return float((feed(model, kvfold.Cache(model, recipe), ids, list(pieces)) - expected).norm())


@pytest.mark.parametrize("side", PARTNERS)
@pytest.mark.parametrize(("factor", "cause"), [(1e5, "reach"), (1e-5, "as small as"), (1e-7, "as small as")])
def test_a_rescaled_model_is_refused_in_its_first_pass(side, factor, cause):
    model = rescale(build_model("llama"), side, factor)
    for recipe in NARROWING + ["quest", "snapkv(budget=100)"] * (side == "keys"):
        for count in (4, 150):
            cache = kvfold.Cache(model, recipe)
            with pytest.raises(kvfold.RecipeError, match=f"{side} of layer [01] .*{cause}.*Use the recipe exact"):
                feed(model, cache, tokens(1, count), count)
            assert cache.get_seq_length() == cache.stats().bytes == 0
    assert error_against_stock(model, "exact") < 0.01


@pytest.mark.parametrize("side", PARTNERS)
@pytest.mark.parametrize("recipe", ["f16", "q8", "q4", "kivi", "gear", "zipcache", "streaming(budget=200)+q8"])
def test_what_is_accepted_is_as_good_as_without_rescaling(recipe, side):
    usual = error_against_stock(build_model("llama"), recipe)
    for factor in (2.0**12, 2.0**-12):
        assert error_against_stock(rescale(build_model("llama"), side, factor), recipe) < 2.5 * usual


def test_a_length_that_overflows_although_each_number_fits():
    model = trap(build_model("llama"), 1, 20_000.0)
    with pytest.raises(kvfold.RecipeError, match="reach 20,000"):
        feed(model, kvfold.Cache(model, "minicache(start=0)"), torch.ones(1, 3, dtype=torch.long), 3)


def test_keys_that_outgrow_the_frame_of_a_monotonous_beginning():
    """Without a rotary embedding a repeated token has one key, so the first keys have no spread at all."""
    model = build_model("smollm3", no_rope_layers=[0, 0])
    model.model.layers[0].self_attn.k_proj.weight.data *= 50
    model.model.layers[0].self_attn.q_proj.weight.data /= 50
    ids = torch.cat([torch.full((1, 60), 5), tokens(1, 100)], dim=1)
    logits = feed(model, kvfold.Cache(model, "keydiff(budget=500)+q8"), ids, [60, 99, 1])
    torch.testing.assert_close(logits[:, -1], model(ids).logits[:, -1], atol=0.1, rtol=0)


def test_one_tiny_channel_that_the_model_scales_up_is_refused():
    model = build_model("llama")
    attention = model.model.layers[0].self_attn
    attention.v_proj.weight.data[3] /= 1e7
    attention.o_proj.weight.data[:, [3, 35]] *= 1e7
    with pytest.raises(kvfold.RecipeError, match="values of layer 0 are as small as"):
        error_against_stock(model, "f16")


def test_tiny_numbers_that_stay_tiny_are_accepted():
    model = build_model("llama")
    model.model.layers[0].self_attn.v_proj.weight.data[:32] /= 1e9
    assert error_against_stock(model, "f16") < 0.05


def test_bfloat16_pages_hold_what_float16_cannot():
    plain, scaled = (rescale(build_model("llama", torch.bfloat16), "values", factor) for factor in (1, 2.0**20))
    logits = [feed(model, kvfold.Cache(model, "f16"), tokens(1, 81), [80, 1]) for model in (plain, scaled)]
    assert torch.equal(*logits)
    with pytest.raises(kvfold.RecipeError, match="reach"):
        feed(scaled, kvfold.Cache(scaled, "q8"), tokens(1, 1), 1)


@pytest.mark.parametrize("number", [-1e5, math.inf, math.nan])
def test_a_refused_pass_leaves_the_cache_as_it_was(number):
    model, ids = trap(build_model("llama"), 1, number), tokens(1, 131)
    for recipe in NARROWING:
        cache = kvfold.Cache(model, recipe)
        feed(model, cache, ids[:, :130], 130)
        expected, before = feed(model, cache.fork(), ids[:, 130:], 1), cache.stats()
        for count in (1, 150):
            with pytest.raises(kvfold.RecipeError, match="reach" if number < 0 else "not finite"):
                feed(model, cache, tokens(1, count).index_fill(1, torch.tensor(count - 1), 1), count)
            assert cache.stats() == before
        assert torch.equal(feed(model, cache, ids[:, 130:], 1), expected)


@pytest.mark.parametrize("recipe", ["f16", "h2o(budget=100)+q8"])
@pytest.mark.parametrize("position", [150, 203], ids=["prefill", "decode"])
def test_an_engine_fails_only_the_request_that_overflows(recipe, position):
    model, positions = build_model("llama"), []
    prompts = [tokens(count, seed=count).tolist() for count in (30, 200, 60)]
    with kvfold.Engine(model, recipe) as engine:
        expected = [reply.token_ids for reply in engine.generate(prompts[::2], max_tokens=8)]
    model.model.rotary_emb.register_forward_pre_hook(
        lambda _, inputs, named: positions.append(named.get("position_ids", inputs[-1])), with_kwargs=True
    )
    model.model.layers[1].self_attn.v_proj.register_forward_hook(
        lambda _, inputs, output: output.masked_fill((positions[-1] == position)[..., None], 1e5)
    )
    with kvfold.Engine(model, recipe) as engine:
        requests = [engine.submit(prompt, max_tokens=8) for prompt in prompts]
        with pytest.raises(kvfold.RecipeError, match="values of layer 1 reach"):
            requests.pop(1).result()
        assert [request.result().token_ids for request in requests] == expected


def test_padding_may_hold_anything():
    plain, trapped = build_model("llama"), trap(build_model("llama"), 0, 1e9)
    ids, mask = left_padded([150, 9])
    logits, expected = (
        generate(model, ids, mask, new=2, cache=kvfold.Cache(model, "f16")) for model in (trapped, plain)
    )
    assert torch.equal(logits.sequences, expected.sequences)


def test_the_input_that_xcache_stores_is_checked():
    model = build_model("gpt2")
    cache = kvfold.Cache(model, "offload(near=true, xcache=1)+f16")
    model.transformer.h[1].ln_1.weight.data *= 1e5
    model.transformer.h[1].attn.c_attn.weight.data /= 1e5
    with pytest.raises(kvfold.RecipeError, match="layer 1 reach"):
        feed(model, cache, tokens(1, 5), 5)


def test_auto_does_not_downgrade_to_a_format_that_cannot_hold_its_tokens():
    model, ids = rescale(build_model("llama"), "values", 1e5), tokens(1, 200)
    cache = kvfold.Cache(model, "auto", "150KiB")
    cache.prefill(ids[:, :100])
    with pytest.raises(kvfold.RecipeError, match="values of layer 1 reach"):
        cache.prefill(ids[:, 100:])
    assert (cache.stats().recipe, cache.get_seq_length()) == ("exact", 100)
    logits = feed(model, cache, ids[:, 100:101], 1)
    torch.testing.assert_close(logits, model(ids[:, :101]).logits[:, -1:], atol=1e-4, rtol=0)
