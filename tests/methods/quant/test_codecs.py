"""Each codec against its paper's definition."""

import itertools
import math

import pytest
import torch
from compression_support import TEXT, attended, calibrated, filled, prepared, round_trip
from hypothesis import given
from hypothesis import strategies as st
from support import build_model, min_max, tokens

from kvfold import Recipe
from kvfold.formats import Gear, KVQuant, MiniCache, ZipCache
from kvfold.methods.quant import kvquant, mixed, palu, zipcache
from kvfold.methods.quant.gear import GearCodec
from kvfold.methods.quant.kvquant import weighted_levels
from kvfold.methods.quant.minicache import MiniCodec, merge
from kvfold.methods.quant.palu import share_ranks
from kvfold.models.rotary import Rotary, find_rotaries
from kvfold.paging.programs import pack_codes

NO_ROTARY = Rotary(torch.empty(0, dtype=torch.float64))
EVEN = torch.linspace(-1, 1, 8)


def numbers(*shape):
    return (torch.randn(*shape) * torch.rand(shape[-2], 1).mul(2).exp()).half().float()


def every_codec():
    ones, basis = torch.ones(2, 32), torch.linalg.qr(torch.randn(1, 64, 64)).Q
    yield kvquant.KeyCodec(KVQuant(), 2, 32, NO_ROTARY, torch.stack([-ones, ones]), EVEN)
    yield kvquant.KeyCodec(KVQuant(), 2, 32, NO_ROTARY, torch.stack([ones, ones]), EVEN)
    yield kvquant.ValueCodec(KVQuant(), 2, 32, EVEN)
    yield mixed.MixedCodec(torch.arange(64).view(2, 32) % 9, ones, ones / 1000, ones, None)
    for bits in (16, 3):
        yield palu.PaluCodec(bits, 32, None, basis, torch.logspace(0, -9, 64)[None], ones)
    for are_keys in (True, False):
        yield zipcache.ZipCodec(ZipCache(), 32, are_keys=are_keys)
        yield from (GearCodec(Gear(bits=bits), 2, 32, are_keys=are_keys) for bits in (2, 4))
        yield from (MiniCodec(MiniCache(bits=bits), 32, are_keys=are_keys) for bits in (16, 4))


@pytest.mark.parametrize("fill", ["zero", "constant", "limit", "opposite", "tiny"])
def test_odd_numbers_decode_to_finite_ones(fill):
    for codec in every_codec():
        block = torch.randn(2, codec.parts, codec.head_dim, codec.tokens)
        opposite = block[:, :1] * torch.tensor([1.0, -1.0])[: codec.parts, None, None]
        block = {
            "zero": 0 * block,
            "constant": 0 * block + 3,
            "limit": 65504 * block.sign(),
            "opposite": opposite,
            "tiny": block * 1e-7,
        }[fill]
        decoded = round_trip(codec, block)
        assert decoded.isfinite().all(), codec
        if fill in ("zero", "constant") and isinstance(
            codec, GearCodec | MiniCodec | zipcache.ZipCodec | kvquant.ValueCodec
        ):
            torch.testing.assert_close(decoded, block, atol=0.01, rtol=0)


@given(st.lists(st.integers(0, 8), min_size=1, max_size=40))
def test_codes_of_any_widths_are_one_string_of_bits(widths):
    bits = torch.tensor(widths)
    codes = (torch.rand(len(widths), 3) * 2 ** bits.unsqueeze(1)).long()
    words = pack_codes(codes, bits)
    assert len(words) == math.ceil(sum(widths) / 32)
    for token in range(3):
        starts = itertools.accumulate(widths, initial=0)
        expected = sum(code << start for code, start in zip(codes[:, token].tolist(), starts, strict=False))
        assert sum((word & 0xFFFFFFFF) << 32 * place for place, word in enumerate(words[:, token].tolist())) == expected


def test_kvquant_codes_a_key_alike_at_any_position():
    model, calibration = prepared()
    # In the first layer, a token's key depends on nothing but the token and its position.
    ids, rotary = tokens(64).repeat(5)[None], find_rotaries(model)[0]
    keys = rotary.unrotate(attended(filled(model, "kvquant", ids, calibration), 0), torch.arange(320))
    exact = rotary.unrotate(attended(filled(model, "exact", ids), 0), torch.arange(320))
    # Rounding to 16 bits comes first, and tips a few numbers that lie on an edge.
    assert ((keys[:, 1:65] - keys[:, 193:257]).abs() > 0.01).float().mean() < 0.02 < (keys - exact).abs().mean()


def test_kvquant_keeps_outliers_exactly_and_codes_the_rest_to_the_nearest_level():
    block, ones = torch.rand(3, 2, 32, 64).half().float() * 2 - 1, torch.ones(2, 32)
    block[:, 1, 5, ::7], block[:, 0, 9, 3] = 40, -900
    restored = round_trip(kvquant.KeyCodec(KVQuant(), 2, 32, NO_ROTARY, torch.stack([-ones, ones]), EVEN), block)
    torch.testing.assert_close(
        restored, torch.where(block.abs() > 1, block, EVEN[(block.unsqueeze(-1) - EVEN).abs().argmin(-1)])
    )
    tokens_ = numbers(3, 2, 32, 64).flatten(1, 2)
    restored = round_trip(kvquant.ValueCodec(KVQuant(), 2, 32, EVEN), tokens_.unflatten(1, (2, 32))).flatten(1, 2)
    ranked = tokens_.sort(1).values
    assert torch.equal(restored.amax(1), ranked[:, -1])
    assert torch.equal(restored.amin(1), ranked[:, 0])
    assert ((restored - tokens_).abs() <= 1.01 * (ranked[:, -2:-1] - ranked[:, 1:2]) / 14).all()


@pytest.mark.parametrize("count", [4, 8, 16])
def test_weighted_levels_are_as_good_as_scikit_learns(count):
    from sklearn.cluster import KMeans

    points = (torch.randn(8000).double() / 3).clamp(-1, 1)
    weights, bins = torch.rand(8000).double() ** 4 * (1.2 + points), ((points + 1) * 255.9).long()

    def error(levels):
        return float(weights @ (points.unsqueeze(1) - levels).square().amin(1))

    ours = error(weighted_levels(bins.bincount(weights, 512), bins.bincount(weights * points, 512), count))
    theirs = KMeans(count, n_init=3, random_state=0).fit(points[:, None].numpy(), sample_weight=weights.numpy())
    assert ours < 1.01 * theirs.inertia_
    assert ours < 0.9 * error(torch.linspace(-1, 1, count))


def test_zipcache_gives_many_bits_to_the_tokens_with_the_most_observed_attention():
    model, stock, ids = build_model("llama"), build_model("llama", attention="eager"), tokens(1, 240)
    with torch.no_grad():
        weights = stock(ids, output_attentions=True).attentions[1][0]
    observed = (weights.sum(1) / torch.arange(240, 0, -1)).unflatten(0, (2, 2)).sum(1)
    exact = attended(filled(model, "exact", ids), 1).half().float()
    restored = attended(filled(model, "zipcache(probes=1)", ids), 1).view(2, 3, 80, -1)
    for head in range(2):
        ranked = observed[head].argsort(descending=True)
        for chosen, places, bits in ((ranked[:144], slice(48), 4), (ranked[144:], slice(48, 80), 2)):
            expected = min_max(exact[head, chosen.sort().values].T, bits).T
            torch.testing.assert_close(restored[head, :, places].flatten(0, 1), expected, atol=1e-4, rtol=0)


def test_zipcache_with_no_low_share_is_uniform_coding_with_channel_separable_values():
    block, method = numbers(2, 1, 32, 80), ZipCache(low=0)
    by_channel = block.permute(1, 2, 0, 3).flatten(2)
    restored = round_trip(zipcache.ZipCodec(method, 32, are_keys=True), block).permute(1, 2, 0, 3).flatten(2)
    torch.testing.assert_close(restored, min_max(by_channel, 4))
    channels = block.abs().amax((0, 3), keepdim=True).sqrt().half().float()
    restored = round_trip(zipcache.ZipCodec(method, 32, are_keys=False), block)
    torch.testing.assert_close(restored, min_max((block / channels).mT, 4).mT * channels)
    probes = zipcache.choose_probes(1000, 0.1)
    assert (probes[50:].tolist(), len(probes), probes[:50].max() < 950) == (list(range(950, 1000)), 100, True)


@pytest.mark.parametrize("are_keys", [True, False])
def test_gear_lies_between_the_plain_quantiser_and_the_best_low_rank_term(are_keys):
    block = numbers(4, 2, 64, 64)

    def error(**options):
        decoded = round_trip(GearCodec(Gear(**{"outliers": 0, **options}), 2, 64, are_keys=are_keys), block)
        return (block - decoded).permute(1, 2, 0, 3).flatten(2)

    plain = min_max(block, 2) if are_keys else min_max(block.mT, 2).mT
    torch.testing.assert_close(error(rank=0), (block - plain).permute(1, 2, 0, 3).flatten(2))
    assert error(rank=64).abs().max() < 0.02
    best = torch.linalg.svdvals(error(rank=0))[:, 4:].norm()
    assert 0.9999 * best <= error(rounds=30).norm() <= 1.001 * best
    assert error(rounds=30).norm() <= error().norm() < error(rank=0).norm()
    with_outliers = error(rank=0, outliers=0.02)
    assert (with_outliers == 0).float().mean() - 0.3 * (error(rank=0) == 0).float().mean() >= 0.02
    assert with_outliers.norm() < 0.95 * error(rank=0).norm()


def test_palu_is_the_whitened_svd_of_the_weights():
    model, inputs = build_model("qwen2"), []
    projection = model.model.layers[1].self_attn.k_proj
    with projection.register_forward_hook(lambda _, given, out: inputs.append(given[0][0].detach().double())):
        calibration = calibrated(model, "palu", context=1024)
    x, weight = torch.cat([rows for rows in inputs if len(rows) == 1024]), projection.weight.detach().double()
    left, singular, _ = torch.linalg.svd(weight @ torch.linalg.cholesky(x.T @ x))
    fitted = [
        torch.tensor(calibration.arrays[f"palu(group=4)/1.key_{name}"][0]).double() for name in ("vectors", "singular")
    ]
    up, down = palu.factors(*fitted, 24)

    def loss(approximation):
        return float((x @ (weight - approximation).T).square().sum())

    assert loss(up @ down @ weight) == pytest.approx(float(singular[24:].square().sum()), rel=1e-3)
    plain = torch.linalg.svd(weight).U[:, :24]
    assert loss(plain @ plain.T @ weight) > 1.02 * loss(left[:, :24] @ left[:, :24].T @ weight)
    assert len(x) == len(TEXT)


def test_palus_hadamard_changes_nothing_until_few_bits_need_it(monkeypatch):
    basis, singular = torch.linalg.qr(torch.randn(1, 64, 64)).Q, torch.logspace(1, -2, 64)[None]
    block = (basis * singular @ torch.randn(2, 64, 64)).view(2, 2, 32, 64)

    def error(bits):
        return float(
            (round_trip(palu.PaluCodec(bits, 32, None, basis, singular, torch.zeros(2, 32)), block) - block).norm()
        )

    exact, turned = error(16), error(3)
    assert error(8) == pytest.approx(exact, rel=0.05)
    monkeypatch.setattr(palu, "hadamard", torch.eye)
    assert error(3) != turned > exact


def test_palus_ranks_follow_importance_up_to_the_full_one():
    assert share_ranks(torch.tensor([1.0, 2, 30]), torch.tensor([100, 100, 100]), 0.5).tolist() == pytest.approx(
        [50 / 3, 100 / 3, 100]
    )


def test_minicache_interpolates_on_the_sphere_and_keeps_lengths():
    pair = numbers(2, 2, 32, 64)
    direction, _, angle = merge(pair, 0.6)
    torch.testing.assert_close(angle[:, 0], torch.cosine_similarity(pair[:, 0], pair[:, 1]).acos())
    torch.testing.assert_close(torch.cosine_similarity(pair[:, 0], direction).acos(), 0.6 * angle[:, 0])
    restored = round_trip(MiniCodec(MiniCache(), 32, are_keys=True), pair)
    torch.testing.assert_close(restored.norm(dim=2), pair.norm(dim=2), atol=0, rtol=2e-3)
    is_exact = (restored == pair).flatten(1, 2).all(1)
    assert torch.equal(is_exact, angle[:, 0] >= angle[:, 0].topk(4).values[:, -1:])
    for layer in (0, 1):
        restored = round_trip(MiniCodec(MiniCache(t=layer, gamma=0), 32, are_keys=True), pair)
        torch.testing.assert_close(restored[:, layer], pair[:, layer], atol=1e-3, rtol=2e-3)


def test_mixed_has_the_errors_that_it_plans_with():
    block, ones = torch.randn(40, 1, 144, 64), torch.ones(1, 144)
    restored = round_trip(mixed.MixedCodec(torch.arange(144)[None] // 16, 0 * ones, ones, ones, None), block)
    errors = (restored - block).square().mean((0, 1, 3)).view(9, 16).mean(1)
    assert errors.tolist() == pytest.approx(mixed.ERRORS, rel=0.35)
    assert errors[:5].tolist() == pytest.approx(mixed.ERRORS[:5], rel=0.12)


@given(st.lists(st.floats(0.001, 100), min_size=4, max_size=4), st.sampled_from([1, 2, 3.5, 5]))
def test_no_other_widths_of_that_size_are_better(importances, mean):
    def cost(widths):
        return sum(importance * mixed.ERRORS[bits] for importance, bits in zip(importances, widths, strict=True))

    shared_bits = torch.cat(mixed.share_bits(list(torch.tensor(importances).double().split(2)), mean, 2)).tolist()
    allowed = (
        bits for bits in itertools.product(range(9), repeat=4) if sum(bits) == 4 * mean and sum(bits[:2]) % 2 == 0
    )
    assert (sum(shared_bits), cost(shared_bits)) == (4 * mean, pytest.approx(min(map(cost, allowed))))


def test_the_defaults_are_the_papers():
    resolved = [Recipe.parse(name).resolved() for name in ("kvquant", "zipcache", "gear", "palu", "minicache")]
    for text, expected in zip(
        resolved,
        (
            "outliers=0.01",
            "high_bits=4, low_bits=2, low=0.4",
            "outliers=0.02, rank=4, rounds=3",
            "rank=0.7, group=4",
            "t=0.6, gamma=0.05",
        ),
        strict=True,
    ):
        assert expected in text
