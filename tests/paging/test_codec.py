import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import min_max

from kvfold.paging import codec
from kvfold.paging.layout import PageFormat


@given(st.sampled_from([2, 4, 8]), st.sampled_from([16, 32, 64, 80]), st.integers(1, 3), st.integers(-6, 8))
def test_round_trip_is_min_max_coding(bits, group, groups, exponent):
    page = PageFormat.rows(bits, 64, group * groups, group)
    numbers = (torch.randn(64, groups, group) * 2.0**exponent).half()
    encoded = codec.encode(numbers.flatten(1), page)
    decoded = codec.decode(encoded, page).view_as(numbers)
    assert encoded.nbytes == page.nbytes == numbers.numel() * (bits + 32 / group) / 8
    torch.testing.assert_close(decoded, min_max(numbers, bits), atol=0, rtol=1e-6)
    spread = (numbers.amax(-1, keepdim=True) - numbers.amin(-1, keepdim=True)).float()
    assert ((decoded - numbers).abs() <= spread * (0.5 / (2**bits - 1) + 2**-10)).all()


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_constant_and_extreme_groups(bits):
    page = PageFormat.rows(bits, 64, 16, 16)
    numbers = torch.tensor([[0.0] * 16, [-3.25] * 16, [65504.0, -65504.0] * 8, [1e30, -1e30] * 8, [1e-7, 0.0] * 8])
    decoded = codec.decode(codec.encode(numbers, page), page)
    assert torch.equal(decoded[:2], numbers[:2])
    torch.testing.assert_close(decoded[2:], numbers[2:].clamp(-65504, 65504), rtol=2e-3, atol=2e-7)


def test_the_bit_layout_is_the_documented_one():
    encoded = codec.encode(torch.arange(16.0)[None], PageFormat.rows(4, 64, 16, 16))
    assert [word & 0xFFFF for word in encoded[0].tolist()] == [0x3C00, 0, 0xC840, 0xD951, 0xEA62, 0xFB73]
