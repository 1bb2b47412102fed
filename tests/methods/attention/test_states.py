"""`linear` and `less`."""

import math

import numpy as np
import pytest
import torch
from attention_support import KINDS, LESS, cache_of, fitted, quickly_calibrated, with_attention
from compression_support import attended, kl
from support import build_model, feed, kept_positions, tokens
from torch.nn import functional

from kvfold import Cache, Calibration, InputError, RecipeError
from kvfold.cache.model_runner import observe
from kvfold.methods.attention.linear.forms import LogLinear, Plain, Retention, level_of

DECAY = torch.tensor([0.9, 0.99], dtype=torch.float64)
FORMS = {"plain": Plain(), "retention": Retention(DECAY.log()), "log": LogLinear()}


def close(actual, expected, tolerance=3e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def weights_by_definition(kind, seen, count, levels, decay):
    """[KV heads, group, queries, tokens]"""
    weights = torch.zeros(*levels.shape[:-1], count, dtype=torch.float64)
    for query, last in enumerate((seen - 1).tolist()):
        older = range(last + 1)
        if kind == "log":
            chosen = [min((last ^ token).bit_length(), levels.shape[-1] - 1) for token in older]
            weights[:, :, query, : len(older)] = levels[:, :, query, chosen]
        else:
            ages = last - torch.arange(len(older))
            weights[:, :, query, : len(older)] = decay[:, None, None] ** ages if kind == "retention" else 1
    return weights


@pytest.mark.parametrize("kind", FORMS)
def test_the_three_forms_are_equal(kind):
    form, count, seen = FORMS[kind], 301, torch.arange(1, 302)
    sizes = (2, 3, count, 5), (2, 3, count, 7), (2, count, 5), (2, count, 4)
    queries, levels, keys, values = (torch.rand(size, dtype=torch.float64) for size in sizes)
    weights = weights_by_definition(kind, seen, count, levels, DECAY)
    expected, state = (queries @ keys[:, None].mT * weights) @ values[:, None], torch.zeros(2, 1, 5, 4).double()
    close(form.parallel(queries, levels, seen, keys, values), expected, 1e-9)
    close(form.chunked(state, 0, queries, levels, seen, keys, values), expected, 1e-9)
    at_once = form.add(form.add(state, 0, keys[:, :77], values[:, :77]), 77, keys[:, 77:], values[:, 77:])
    for t in range(count):
        state = form.step(state, t, keys[:, [t]], values[:, [t]])
        close(form.read(state, queries[:, :, [t]], levels[:, :, [t]]), expected[:, :, [t]], 1e-9)
        assert state[0].flatten(1).any(1).sum() == (t.bit_count() + 1 if kind == "log" else 1)
    close(at_once, state, 1e-9)


def test_the_levels_of_the_fenwick_tree():
    assert level_of(6, torch.arange(7)).tolist() == [3, 3, 3, 3, 2, 2, 0]


def unrotated(vectors):
    angles = torch.arange(vectors.shape[1])[:, None] * 10_000.0 ** -(torch.arange(16).double() / 16)
    first, second = vectors.chunk(2, dim=-1)
    return torch.cat([first * angles.cos() + second * angles.sin(), second * angles.cos() - first * angles.sin()], -1)


@pytest.mark.sampled
@pytest.mark.parametrize("kind", FORMS)
@pytest.mark.parametrize("prefix", [4, 50])
def test_linear_is_its_quadratic_form_however_the_text_is_fed(kind, prefix):
    (model, _, calibration), ids = fitted(), tokens(1, 230)
    t, s = torch.arange(230)[:, None], torch.arange(230)
    seen = (t[:, 0] - 15 - prefix).clamp(min=0)

    def attend(layer, queries, keys, values):
        def fit(name):
            return torch.tensor(
                calibration.arrays[f"linear(kind={kind}, window=16, features=8)/{layer}.{name}"]
            ).double()

        def mapped(vectors, name):
            outputs = functional.pad(vectors, (0, 1), value=1) @ fit(name)
            return (
                torch.cat([outputs[..., :4].softmax(-1), (-outputs[..., :4]).softmax(-1)], -1),
                outputs[..., 4],
                outputs[..., 5:],
            )

        scores = queries.view(2, 2, 230, 32) @ keys[:, None].mT / math.sqrt(32)
        near = scores.exp() * ((s <= t) & ((s < prefix) | (t - s < 16)))
        asking, gates, levels = mapped(unrotated(queries).view(2, 2, 230, 32), "queries")
        features, salience, _ = mapped(unrotated(keys)[:, prefix:], "keys")
        levels = functional.softplus(levels) if kind == "log" else gates[..., None]
        far = asking @ (features * (8 * (salience / 8).tanh()).exp()[..., None])[:, None].mT
        far = far * weights_by_definition(kind, seen, 230 - prefix, levels, (-fit("decay").exp()).exp())
        total, powers = near.sum(-1), fit("powers")
        far = far * (gates.exp() * total ** (1 - powers[..., :1]) / seen.clamp(min=1) ** powers[..., 1:])[..., None]
        weights = near + functional.pad(far, (prefix, 0))
        return (weights / weights.sum(-1, keepdim=True) @ values[:, None]).flatten(0, 1)

    expected = with_attention(attend)(ids, use_cache=False).logits
    for pieces in (230, [10, *[1] * 100, 7, 90, *[1] * 23]):
        cache = cache_of(f"linear(kind={kind}, window=16, layers=all, features=8, prefix={prefix})")
        close(feed(model, cache, ids, pieces), expected, 1e-3)


@pytest.mark.parametrize("recipe", KINDS)
def test_the_bytes_stay_level(recipe):
    cache, sizes = cache_of(recipe), []
    for part in tokens(1, 2000).split(250, dim=1):
        cache.prefill(part)
        sizes.append(cache.stats().bytes)
    one_slot = 6 * 2 * 8 * 33 * 4
    assert np.diff(sizes).tolist() == [slots * one_slot * ("log" in recipe) for slots in (1, 1, 0, 1, 0, 0, 0)]


def test_linear_converts_the_layers_that_lose_least():
    (model, stock, calibration), ids = fitted(), tokens(1, 200)
    losses = [
        float(calibration.arrays[f"linear(kind=plain, window=16, features=8)/{layer}.loss"][0]) for layer in range(6)
    ]
    divergences = []
    for layers in (1, 3, 6):
        cache = cache_of(f"linear(window=16, features=8, layers={layers})")
        divergences.append(kl(stock(ids).logits, feed(model, cache, ids, 200)))
        short = [layer for layer, heads in enumerate(kept_positions(cache)) if len(heads[0]) < 200]
        assert short == sorted(np.argsort(losses)[:layers])
    assert divergences == sorted(divergences)


def test_fitting_beats_the_window_and_the_scorer_alone():
    (model, stock, _), ids = fitted(), tokens(1, 256, seed=5)
    calibration, expected = quickly_calibrated(model, [KINDS[0], LESS], steps=40), stock(ids).logits
    for recipe, plain in ((KINDS[0], "longformer(window=20)"), (LESS, "h2o(budget=42)")):
        logits, baseline = (
            feed(model, Cache(model, variant, calibration=calibration), ids, 16) for variant in (recipe, plain)
        )
        assert kl(expected, logits) < kl(expected, baseline)


def test_a_zero_state_gives_the_scorer_exactly():
    (model, _, calibration), ids = fitted(), tokens(1, 150)
    arrays = {name: array * ("key_outer" not in name) for name, array in calibration.arrays.items()}
    silent = Cache(model, LESS, calibration=Calibration(calibration.about, arrays))
    pieces = [60, 30, *[1] * 60]
    expected = feed(model, Cache(model, "h2o(budget=40)"), ids, pieces)
    assert torch.equal(feed(model, silent, ids, pieces), expected)
    assert not torch.allclose(feed(model, cache_of(LESS), ids, pieces), expected, atol=1e-2)


def test_the_state_sums_exactly_the_evicted_tokens_and_is_merged_by_weight():
    (model, _, calibration), ids = fitted(), tokens(1, 201)
    feed(model, cache := cache_of(LESS), ids[:, :200], [60, 30, *[1] * 110])
    (whole := Cache(model)).prefill(ids)
    prefix = "h2o(budget=40)+less(rank=4, hidden=8)/0."
    fit = {
        name.removeprefix(prefix): torch.tensor(array) for name, array in calibration.arrays.items() if prefix in name
    }
    keys, values, seen = attended(whole, 0), attended(whole, 0, "values"), {}
    inner = functional.gelu(functional.gelu(keys @ fit["key_inner"]) @ fit["key_outer"])
    gone = torch.tensor(
        [[position not in kept for position in range(200)] + [False] for kept in kept_positions(cache)[0]]
    )
    features = (inner + inner @ fit["key_mixing"]).abs() * gone[..., None]
    close(cache.state.kv_cache.groups[0].residue.sums[:2], features.mT @ functional.pad(values, (0, 1), value=1), 2e-3)

    with model.model.layers[0].self_attn.o_proj.register_forward_pre_hook(
        lambda _, given: seen.update(output=given[0])
    ):
        feed(model, cache, ids[:, 200:], 1)
    layers = {}
    whole.crop(-1)
    observe(whole.state.model, whole.state.kv_cache, ids[:, 200:], layers.__setitem__)
    scaled = layers[0].queries.view(2, 2, 1, 32)
    asking = functional.gelu(functional.gelu(scaled * math.sqrt(32) @ fit["query_inner"]) @ fit["query_outer"]).abs()
    weights = (scaled @ keys[:, None].mT).exp() * ~gone[:, None, None] + asking @ features[:, None].mT * fit[
        "log_scale"
    ].exp()[..., None]
    close(seen["output"].flatten(), (weights / weights.sum(-1, keepdim=True) @ values[:, None]).flatten())


def test_what_a_state_cannot_do():
    model, mask = fitted()[0], torch.ones(1, 70, dtype=torch.long)
    (cache := cache_of(KINDS[0])).prefill(tokens(1, 65))
    mask[:, 60:65] = 0
    with pytest.raises(InputError, match="cannot hide"):
        model(tokens(1, 5), attention_mask=mask, cache=cache)
    assert feed(model, cache, tokens(1, 5), 5).isfinite().all()
    with pytest.raises(InputError, match="evicts nothing"):
        quickly_calibrated(build_model("gemma2"), "h2o(budget=900)+less")
    factors = {"short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_type": "longrope", "rope_theta": 1e4}
    with pytest.raises(RecipeError, match="changes past 256"):
        quickly_calibrated(build_model("phi3", original_max_position_embeddings=256, rope_parameters=factors), KINDS[0])
