import pytest
import torch
from support import append, build_model, decoded, feed, make_group_cache, min_max, model_pair, tokens

import kvfold


def stored(recipe, keys, values):
    group_cache = make_group_cache(recipe, (keys.shape[-1], values.shape[-1]))
    append(group_cache, [keys], [values])
    return decoded(group_cache.keys), decoded(group_cache.values)


def as_in_the_paper(keys, values, bits, group, residual):
    """For [..., tokens, width]."""
    keys, values, count = keys.half().float(), values.half().float(), keys.shape[-2]
    packed_keys, packed_values = count - count % residual, count - min(count, residual)
    if packed_keys:
        by_channel = keys[..., :packed_keys, :].mT.unflatten(-1, (-1, group))
        keys[..., :packed_keys, :] = min_max(by_channel, bits).flatten(-2).mT
    by_token = values[..., :packed_values, :].unflatten(-1, (-1, group))
    values[..., :packed_values, :] = min_max(by_token, bits).flatten(-2)
    return keys, values


@pytest.mark.parametrize("count", [5, 127, 128, 129, 256, 300])
@pytest.mark.parametrize(("bits", "group", "residual"), [(2, 32, 128), (4, 32, 32), (4, 64, 128), (2, 16, 48)])
def test_tokens_are_coded_or_exact_as_in_the_paper(count, bits, group, residual):
    keys, values = torch.randn(2, count, 64).half().float()
    restored = stored(f"kivi(bits={bits}, group={group}, residual={residual})", keys, values)
    torch.testing.assert_close(restored, as_in_the_paper(keys, values, bits, group, residual), atol=1e-6, rtol=0)
    assert (restored[0] == keys).all(1).sum() == count % residual
    assert (restored[1] == values).all(1).sum() == min(count, residual)


def test_an_outlier_key_channel_or_value_token_touches_nothing_else():
    keys, values = torch.randn(2, 256, 64).half().float()
    channel, token = torch.ones(64), torch.ones(256, 1)
    channel[5] = token[9] = 1024
    plain, scaled = stored("kivi", keys, values), stored("kivi", keys * channel, values * token)
    assert torch.equal(scaled[0], plain[0] * channel)
    assert torch.equal(scaled[1], plain[1] * token)


@torch.no_grad()
def test_logits_match_a_stock_cache_that_simulates_kivi():
    # One layer, so that both see the same keys to the last bit, and round them the same way.
    model, stock = model_pair("llama", num_hidden_layers=1)
    ids, sizes = tokens(2, 140), [70, *[1] * 40, 30]
    logits = feed(model, kvfold.Cache(model, "kivi(group=16, residual=32)"), ids, sizes)
    exact, expected = None, []
    for piece in ids.split(sizes, dim=1):
        simulated = None
        if exact is not None:
            simulated = type(exact)()
            simulated.update(*as_in_the_paper(exact.layers[0].keys, exact.layers[0].values, 2, 16, 32), 0)
        expected.append(stock(piece, cache=simulated).logits)
        exact = stock(piece, cache=exact).cache
    torch.testing.assert_close(logits, torch.cat(expected, dim=1), atol=1e-3, rtol=0)
    assert (logits - stock(ids).logits).abs().max() > 0.1


def test_a_group_that_does_not_divide_the_head_is_refused():
    with pytest.raises(kvfold.RecipeError, match=r"head size \(80\). Use kivi\(group=16\)"):
        kvfold.Cache(build_model("llama", head_dim=80), "kivi")
