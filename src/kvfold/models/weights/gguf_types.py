"""How each of ggml's tensor types is held in memory. It needs no torch, so that `plan` can use it."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from kvfold.models.weights.formats import WeightFormat, fits_tiles
from kvfold.models.weights.gguf_header import GgufHeader, TensorInfo
from kvfold.utils.errors import UnsupportedModelError

FLOATS = {Type.F32: "float32", Type.F16: "float16", Type.BF16: "bfloat16"}
PACKED = Type.Q8_0, Type.Q4_0, Type.Q4_K, Type.Q5_K, Type.Q6_K

# Their blocks are a float16 scale times 32 small integers, so Q8_0 holds their values exactly. llama.cpp writes them
# in place of Q4_K and its like when a row is no multiple of 256.
_HELD_AS_Q8_0 = Type.Q5_0, Type.IQ4_NL
_VALUES_AT_ONCE = 1 << 20


def packed_format(info: TensorInfo) -> WeightFormat | None:
    """Return the format that holds a tensor's values exactly, if there is one."""
    if info.type not in PACKED + _HELD_AS_Q8_0 or len(info.shape) < 2 or not fits_tiles(*info.shape[-2:]):
        return None
    return WeightFormat(info.type.name.lower() if info.type in PACKED else "q8_0")


def is_quantized(header: GgufHeader) -> bool:
    return any(info.type not in FLOATS for info in header.tensors.values())


def packed_bytes(header: GgufHeader) -> int:
    """Return the memory that a quantised file's weights take on a CPU, or 0 if it has only floats."""
    return sum(map(_held_bytes, header.tensors.values())) if is_quantized(header) else 0


def _held_bytes(info: TensorInfo) -> int:
    if format := packed_format(info):
        return math.prod(info.shape[:-2]) * format.nbytes(*info.shape[-2:])
    return info.nbytes if info.type in FLOATS else 4 * math.prod(info.shape)


def check_types(header: GgufHeader) -> None:
    """Raise UnsupportedModelError for a type that can be neither packed nor widened."""
    for kind in {info.type for info in header.tensors.values()} - FLOATS.keys():
        try:
            gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
        except NotImplementedError:
            raise UnsupportedModelError(
                f"{header.files.name} has tensors of the type {kind.name}, which kvfold cannot read. Use another file "
                "of the model, such as Q4_K_M or Q8_0."
            ) from None


def packed_rows(rows: NDArray[np.uint8], kind: Type) -> NDArray[np.uint8]:
    """Return rows [count, bytes] of a type that has a `packed_format`, as blocks of that format."""
    if kind in PACKED:
        return rows
    blocks = rows.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])
    result = np.empty((len(blocks), gguf.GGML_QUANT_SIZES[Type.Q8_0][1]), np.uint8)
    result[:, :2] = blocks[:, :2]
    # A block is its scale, for Q5_0 each code's fifth bit, and 16 bytes that hold codes i and i + 16.
    for start in range(0, len(blocks), step := _VALUES_AT_ONCE // 32):
        some, values = blocks[start : start + step], result.view(np.int8)[start : start + step, 2:]
        codes = np.concatenate([some[:, -16:] & 15, some[:, -16:] >> 4], 1)
        if kind == Type.Q5_0:
            values[:] = (codes + 16 * np.unpackbits(some[:, 2:6], 1, bitorder="little")).view(np.int8) - 16
        else:
            values[:] = np.array(gguf.quants.IQ4_NL.kvalues, np.int8)[codes]
    return result.reshape(len(rows), -1)


def widened_rows(rows: NDArray[np.uint8], kind: Type) -> NDArray[np.float32]:
    """Return the values of rows [count, bytes]. A few go at a time, since `dequantize` holds its result twice."""
    shape = gguf.quant_shape_from_byte_shape(rows.shape, kind)
    result, step = np.empty(shape, np.float32), max(_VALUES_AT_ONCE // shape[1], 1)
    for start in range(0, len(rows), step):
        result[start : start + step] = gguf.dequantize(rows[start : start + step], kind)
    return result
