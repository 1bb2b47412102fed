import pytest
import torch
from support import append, decoded, make_group_cache, min_max


@pytest.mark.parametrize(
    ("recipe", "key_bits", "value_bits", "group"),
    [("q8", 8, 8, 64), ("q4", 4, 4, 64), ("q2", 2, 2, 32), ("q4(key_bits=8, value_bits=2)", 8, 2, 64)],
)
def test_keys_go_by_channel_and_values_by_token_between_exact_ends(recipe, key_bits, value_bits, group):
    keys, values = torch.randn(2, 4 + 256 + 40, 128).half().float()
    group_cache = make_group_cache(recipe, (128, 128))
    append(group_cache, [keys], [values])
    for restored, given, bits, turn in (
        (group_cache.keys, keys, key_bits, torch.t),
        (group_cache.values, values, value_bits, torch.clone),
    ):
        restored = decoded(restored)
        assert torch.equal(restored[:4], given[:4])
        assert torch.equal(restored[260:], given[260:])
        restored, given = (turn(side[4:260]).reshape(-1, group) for side in (restored, given))
        assert max(len(codes.unique()) for codes in restored) <= 2**bits
        errors, plain = ((rounded - given).square().sum(1) for rounded in (restored, min_max(given, bits)))
        assert (errors <= 1.01 * plain).all()
        assert errors.sum() <= (0.7 if bits == 2 else 1.0001) * plain.sum()


@pytest.mark.parametrize(("recipe", "bits"), [("q8", 8.5), ("q4", 4.5), ("q2", 3), ("kivi", 3), ("exact", 32)])
def test_a_number_costs_the_stated_bits(recipe, bits):
    group_cache, sizes = make_group_cache(recipe, (64, 64)), []
    for _ in range(2):
        append(group_cache, *torch.randn(2, 1, 1280, 64))
        sizes.append(group_cache.keys.pool.used_bytes)
    assert 8 * (sizes[1] - sizes[0]) / (2 * 1280 * 64) == bits


def test_numbers_beyond_float16_stay_finite():
    group_cache = make_group_cache("q4")
    append(group_cache, *torch.randn(2, 1, 200, 32) * 1e6)
    assert decoded(group_cache.keys).isfinite().all()
    assert decoded(group_cache.values).isfinite().all()
