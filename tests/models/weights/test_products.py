"""The quantiser and the integer kernels, against float64 and the gguf package."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard
from support import KERNELS
from torch.nn import functional

from kvfold.models.weights.formats import WeightFormat
from kvfold.models.weights.quantized import QuantizedWeight

_native = pytest.importorskip("kvfold.kernels._native")

NATIVE_KERNELS = [kernel.name for kernel in KERNELS if kernel.multiply]
BITS = {"q8_0": 8, "q4_0": 4, "q4_k": 4, "q5_k": 5, "q6_k": 6}
FORMATS = [WeightFormat(name, is_rotated) for name in BITS for is_rotated in (False, True)]
HADAMARD = torch.from_numpy(hadamard(32) / 32**0.5)

each_format = pytest.mark.parametrize("format", FORMATS, ids=lambda own: own.name + "-rotated" * own.is_rotated)


def in_groups(matrix, format):
    """Return float64 [rows, groups, 32], in the basis that the format rounds in."""
    groups = matrix.double().unflatten(-1, (-1, 32))
    return groups @ HADAMARD if format.is_rotated else groups


def multiply(kernel, input, weight, bias=None, threads=2):
    result = torch.full((len(input), len(weight)), torch.nan)
    _native.linear(
        kernel, input.numpy(), weight.native(None if bias is None else bias.numpy()), result.numpy(), threads
    )
    return result


def relative_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@each_format
@settings(max_examples=8)
@given(
    rows=st.sampled_from([300, 1, 128, 129]) | st.integers(1, 20),
    outputs=st.sampled_from([17, 1, 16]) | st.integers(1, 70),
    groups=st.sampled_from([9, 1, 33]) | st.integers(1, 35),
    threads=st.integers(1, 3),
)
def test_products_are_exact_for_inputs_that_8_bits_hold(format, rows, outputs, groups, threads):
    torch.manual_seed(rows + outputs + groups)
    weight = QuantizedWeight.quantize(torch.randn(outputs, 32 * groups) + 0.3, format)
    codes, bias = torch.randint(-127, 128, (rows, groups, 32)), torch.randn(outputs)
    codes.scatter_(2, torch.randint(16, (rows, groups, 1)) * 2, 127)
    codes[..., 1::2] = (codes[..., ::2] + codes[..., 1::2]).clamp(-127, 127) - codes[..., ::2]  # each pair's sum too
    input = in_groups((codes * torch.randn(rows, groups, 1)).flatten(1), format).flatten(1).float()
    widened = weight.widened().double()
    expected, magnitude = input.double() @ widened.T + bias, input.double().abs() @ widened.abs().T + bias.abs()
    for kernel in NATIVE_KERNELS:
        assert ((multiply(kernel, input, weight, bias, threads) - expected).abs() <= 1e-5 * magnitude).all(), kernel


@each_format
def test_other_inputs_are_rounded_to_the_nearest_of_255_levels(format):
    weight, input = QuantizedWeight.quantize(torch.randn(40, 288), format), torch.randn(50, 288)
    input[:, 7] *= 50
    groups = in_groups(input, format)
    steps = torch.cat([groups, groups[..., ::2] + groups[..., 1::2]], -1).abs().amax(-1, keepdim=True) / 127
    expected = ((groups / steps).round() * steps).flatten(1) @ in_groups(weight.widened(), format).flatten(1).T
    for kernel in NATIVE_KERNELS:
        actual = multiply(kernel, input, weight)
        assert relative_error(actual, expected) < 2e-4, kernel  # a tie may fall either way
        assert relative_error(actual, input @ weight.widened().T) < (0.008 if format.is_rotated else 0.015), kernel


@each_format
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_in_its_own_row(format, value):
    weight, input = QuantizedWeight.quantize(torch.randn(20, 64), format), torch.randn(3, 64)
    input[1, 40], input[2] = value, 0
    for kernel in NATIVE_KERNELS:
        result = multiply(kernel, input, weight)
        assert result.isfinite().sum(1).tolist() == [20, 0, 20]
        assert not result[2].any()


@each_format
@pytest.mark.parametrize("scale", [0.002, 1.0, 1000.0])
def test_the_rounding_error_halves_with_each_bit(format, scale):
    source = torch.randn(40, 352) * scale
    assert relative_error(QuantizedWeight.quantize(source, format).widened(), source) < 1.5 / 2 ** BITS[format.name]


@pytest.mark.parametrize(
    ("ours", "theirs", "ratio"), [("q8_0", "Q8_0", 1), ("q4_0", "Q4_0", 1), ("q4_k", "Q4_0", 0.87)]
)
@pytest.mark.parametrize("tails", [3.0, 100.0], ids=["heavy tails", "normal"])
def test_it_rounds_no_worse_than_gguf_at_the_same_size(ours, theirs, ratio, tails):
    source, kind = 0.02 * torch.distributions.StudentT(tails).sample((64, 512)), gguf.GGMLQuantizationType[theirs]
    blocks = gguf.quantize(source.numpy(), kind)
    bound = ratio * relative_error(torch.from_numpy(gguf.dequantize(blocks, kind)), source)
    for is_rotated in (False, True):
        weight = QuantizedWeight.quantize(source, WeightFormat(ours, is_rotated))
        assert weight.stored.nbytes <= 1.03 * blocks.nbytes
        assert relative_error(weight.widened(), source) < bound * (1.03 if is_rotated else 1)


@each_format
def test_zeros_stay_zeros_and_constants_stay_close(format):
    source = torch.tensor([0.0, 0.25, -3.0])[:, None].repeat(1, 96)
    widened = QuantizedWeight.quantize(source, format).widened()
    assert not widened[0].any()
    torch.testing.assert_close(widened, source, atol=0, rtol=0.1)


@each_format
@pytest.mark.parametrize("value", [torch.nan, -torch.inf, 4e4])
def test_a_weight_out_of_range_is_refused(format, value):
    source = torch.randn(20, 64)
    source[19, 63] = value
    with pytest.raises(ValueError, match="not finite, or is above 32,768"):
        QuantizedWeight.quantize(source, format)


@pytest.mark.parametrize("name", BITS)
def test_python_and_cpp_agree_on_the_size_of_tiles(name):
    format, kind = WeightFormat(name), gguf.GGMLQuantizationType[name.upper()]
    for outputs, inputs in [(outputs, inputs) for outputs in (1, 16, 17) for inputs in (32, 224, 256, 288, 1056)]:
        tiles, size = format.tiles_shape(outputs, inputs)
        shape = {"format": _native.WeightFormat[name], "is_rotated": False, "outputs": outputs, "inputs": inputs}
        _native.Weights.tiled(torch.empty(tiles, size, dtype=torch.uint8).numpy(), **shape)
        for wrong in ((tiles, size + 16), (tiles, size - 16), (tiles + 1, size)):
            with pytest.raises(ValueError, match="do not match the shape"):
                _native.Weights.tiled(torch.empty(wrong, dtype=torch.uint8).numpy(), **shape)
    block_inputs, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    assert 1 <= format.nbytes(16, 256) / (16 * 256 // block_inputs * block_bytes) < 1.03


def test_pytorch_operations_see_the_widened_weights():
    weight = QuantizedWeight.quantize(torch.randn(3, 32, 64), WeightFormat("q4_k", True))
    wide, ids, input = weight.widened(), torch.tensor([[31, 0], [15, 16]]), torch.randn(2, 5, 64)
    assert torch.equal(functional.embedding(ids, weight[1]), wide[1][ids])
    assert torch.equal(weight[0].T[:5] * 2, wide[0].T[:5] * 2)
    assert torch.equal(weight.sum(0), wide.sum(0))
    assert relative_error(functional.linear(input, weight[torch.tensor(2)]), input @ wide[2].T) < 0.01
    assert isinstance(joined := torch.cat([weight, weight], 1), QuantizedWeight)
    assert torch.equal(joined.widened(), torch.cat([wide, wide], 1))
    with pytest.raises(IndexError):
        functional.embedding(ids + 1, weight[0])
    (slope,) = torch.autograd.grad(functional.linear(input.requires_grad_(), weight[0]).sum(), input)
    torch.testing.assert_close(slope, wide[0].sum(0).expand_as(input))
