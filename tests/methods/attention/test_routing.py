"""`dejavu` and `depth`, against stock models that compute everything and then mask it."""

import contextlib
import copy
import math

import pytest
import torch
from attention_support import cache_of, fitted, quickly_calibrated, with_attention
from compression_support import TEXT, kl
from support import build_model, feed, kept_positions, tokens
from torch.utils.flop_counter import FlopCounterMode

from kvfold import Cache
from kvfold.methods.attention.dejavu import contributions
from kvfold.models.module_overrides import Units

DEJAVU, DEPTH = "dejavu(heads=0.5, neurons=0.5, dense_layers=1)", "depth(skip=0.4)"


def close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=3e-4, rtol=0)


def predicted(calibration, layer, kind, hidden):
    inner, outer, bias = (
        torch.tensor(calibration.arrays[f"dejavu/{layer}.{kind}_{name}"]) for name in ("inner", "outer", "bias")
    )
    return hidden @ inner @ outer + bias


def top_half(scores):
    return scores > scores.median(-1, keepdim=True).values


def test_the_sliced_computation_is_the_masked_one():
    (model, stock, calibration), ids = fitted(), tokens(2, 40)

    def mask(layer, kind, maker, taker):
        chosen = []

        def take(_, given):
            chosen[-1][:, :30] = True  # the prompt
            return given[0] * chosen[-1].repeat_interleave(given[0].shape[-1] // chosen[-1].shape[-1], dim=-1)

        yield maker.register_forward_pre_hook(
            lambda _, given: chosen.append(top_half(predicted(calibration, layer, kind, given[0])))
        )
        yield taker.register_forward_pre_hook(take)

    with contextlib.ExitStack() as hooks:
        for layer, block in list(enumerate(stock.model.layers))[1:-1]:
            for handle in (
                *mask(layer, "heads", block.self_attn.q_proj, block.self_attn.o_proj),
                *mask(layer, "neurons", block.mlp.up_proj, block.mlp.down_proj),
            ):
                hooks.enter_context(handle)
        expected = stock(ids).logits
    close(feed(model, cache_of(DEJAVU), ids, [30, *[1] * 10]), expected)


def test_the_predictors_beat_a_static_choice_on_held_out_text():
    (model, stock, _), seen = fitted(), {}
    calibration, mlp = quickly_calibrated(model, "dejavu", steps=60), stock.model.layers[2].mlp
    with (
        mlp.up_proj.register_forward_pre_hook(lambda _, given: seen.update(hidden=given[0][0])),
        mlp.down_proj.register_forward_pre_hook(lambda _, given: seen.update(neurons=given[0][0])),
    ):
        stock(tokens(1, 250, seed=3))
    matters = top_half(seen["neurons"].abs() * mlp.down_proj.weight.norm(dim=0))
    static = top_half(torch.tensor(calibration.arrays["dejavu/2.neurons_rates"]))
    predicted_neurons = top_half(predicted(calibration, 2, "neurons", seen["hidden"]))
    assert (predicted_neurons & matters).sum() > 1.05 * (static & matters).sum()


def test_a_head_contributes_its_output_after_the_projection():
    taker, taken = torch.nn.Linear(12, 7, bias=False), torch.randn(5, 12)
    expected = torch.stack([taker(taken * (torch.arange(12) // 4 == head)).norm(dim=1) for head in range(3)], dim=1)
    close(contributions(Units([], taker, 3), taken), expected)


@pytest.mark.parametrize("pieces", [120, [50, *[1] * 40, 30]], ids=["whole", "pieces"])
def test_a_token_that_passes_a_layer_by_leaves_nothing_there(pieces):
    (model, _, calibration), ids, routed = fitted(), tokens(1, 120), {}

    def attend(layer, queries, keys, values):
        is_routed = routed.get(layer, torch.ones(120, dtype=torch.bool))
        scores = queries @ keys.repeat_interleave(2, 0).mT / math.sqrt(32)
        weights = scores.masked_fill(~(torch.ones(120, 120, dtype=torch.bool).tril() & is_routed), -math.inf).softmax(
            -1
        )
        return weights @ values.repeat_interleave(2, 0) * is_routed[:, None]

    def route(module, _, options):
        router = torch.tensor(calibration.arrays[f"{DEPTH}/{module.layer_idx}.router"])
        routed[module.layer_idx] = (options["hidden_states"][0] @ router[:-1] + router[-1] >= 0) | (
            torch.arange(120) < 4
        )

    oracle = with_attention(attend)
    for layer in oracle.model.layers[3:5]:
        layer.self_attn.register_forward_pre_hook(route, with_kwargs=True)
    close(feed(model, cache := cache_of(DEPTH), ids, pieces), oracle(ids, use_cache=False).logits)
    assert [heads[0] for heads in kept_positions(cache)[3:5]] == [
        is_routed.nonzero()[:, 0].tolist() for is_routed in routed.values()
    ]


def test_the_share_that_passes_by_is_the_one_asked_for():
    (cache := cache_of(DEPTH)).prefill(torch.stack([passage[:256] for passage in TEXT.tensor_split(3)]))
    assert (1 - cache.stats().tokens_stored / 256) * 6 / 2 == pytest.approx(0.4, abs=0.06)


@pytest.mark.parametrize(("recipe", "pieces"), [(DEJAVU, [1] * 4), (DEPTH, 100)])
def test_less_arithmetic_is_done(recipe, pieces):
    model, counts = fitted()[0], []
    for variant in (recipe, "exact"):
        (cache := cache_of(variant)).prefill(tokens(1, 20))
        with FlopCounterMode(display=False) as counter:
            feed(model, cache, tokens(1, 4 if recipe == DEJAVU else 100), pieces)
        counts.append(sum(counter.get_flop_counts()["LlamaForCausalLM.model.layers.3.self_attn.o_proj"].values()))
    assert counts[0] < 0.8 * counts[1]


def test_they_act_only_under_their_cache():
    (model, stock, _), ids = fitted(), tokens(1, 30)
    for recipe in (DEJAVU, DEPTH):
        feed(model, cache_of(recipe), ids, [28, 1, 1])
    with model.model.layers[4].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        feed(model, cache_of(DEPTH), ids, 30)
    expected, other = stock(ids).logits, copy.deepcopy(model)
    close(model(ids).logits, expected)
    close(feed(model, Cache(model), ids, [28, 1, 1]), expected)
    assert model.state_dict().keys() == stock.state_dict().keys()
    other.model.layers[3].mlp.down_proj.weight.zero_()
    assert not torch.allclose(other(ids).logits, expected, atol=1e-2)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gemma2", "gpt2", "phi3", "qwen3_next"])
def test_other_families_route_alike_in_any_passes(family):
    other = {"qwen3_next": "linear", "qwen3": "sliding", "gemma2": "sliding"}.get(family)
    kinds = other and [f"{kind}_attention" for kind in (other, "full", "full", "full")]
    model, ids = build_model(family, num_hidden_layers=4, layer_types=kinds), tokens(1, 60)
    calibration = quickly_calibrated(model, DEPTH)
    whole, steps = (
        feed(model, Cache(model, DEPTH, calibration=calibration), ids, pieces) for pieces in (60, [40, *[1] * 20])
    )
    close(whole, steps)
    assert not torch.allclose(whole, model(ids).logits, atol=1e-2)


def test_a_skipped_head_gives_a_scorer_no_attention():
    (cache := cache_of(f"h2o(budget=1000)+{DEJAVU}")).prefill(tokens(1, 100))
    before = cache.state.kv_cache.groups[0].totals.totals.view(6, -1).sum(1)
    feed(fitted()[0], cache, tokens(1, 1), 1)
    added = cache.state.kv_cache.groups[0].totals.totals.view(6, -1).sum(1) - before
    assert (added / added[0]).tolist() == pytest.approx([1, 0.5, 0.5, 0.5, 0.5, 1], abs=1e-3)


def test_dejavu_leaves_a_pyramid_as_it_is():
    caches = [cache_of(f"snapkv(budget=100)+pyramid(beta=2){suffix}") for suffix in ("", f"+{DEJAVU}")]
    for cache in caches:
        cache.prefill(tokens(1, 300))
    assert kept_positions(caches[0]) == kept_positions(caches[1])


def test_dejavu_on_the_papers_family_and_under_autocast():
    model, ids = build_model("opt", num_hidden_layers=4, ffn_dim=96, head_dim=None, init_std=0.1), tokens(1, 20)
    calibration, pieces = quickly_calibrated(model, "dejavu"), [16, 1, 1, 1, 1]
    expected = feed(model, Cache(model, "dejavu(heads=1, neurons=0.8)", calibration=calibration), ids, pieces)
    assert 0 < kl(model(ids).logits, expected) < 0.05
    with torch.autocast("cpu", torch.bfloat16):
        assert feed(fitted()[0], cache_of(DEJAVU), ids, pieces).isfinite().all()
