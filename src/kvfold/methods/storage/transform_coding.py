"""KVTC's encoder and decoder. docs/reference/formats.md describes the bytes.

A token's keys and values in one layer form a *vector*, scaled so that an error of the same length costs the same in
every direction, and so that the quantiser's step is 1. Its *coordinates* in the layer's basis are predicted from those
of the layer before, and the integer *codes* are what the prediction lacks.
"""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from kvfold.methods.calibration.fitting import SINK_TOKENS
from kvfold.models.rotary import Rotary
from kvfold.paging.layout import PAGE_TOKENS
from kvfold.utils.archive import Array
from kvfold.utils.devices.copies import download, upload

_ROUNDING = 0.42  # below a half, since a smaller code takes fewer bits
_SINK_STEP = 1 / 16
_MOST_LATER_SINKS = 2  # in one block of one layer
_LARGEST_CODE = 2**23 - 2**16
_PLANES = 3
_HUFFMAN_MEMORY = 6  # zlib then starts a new code table every 4,096 bytes, as the codes get smaller


@dataclass(frozen=True)
class LayerTransform:
    key_metric: Tensor
    value_metric: Tensor
    """[2, KV heads, head_dim, head_dim]: the matrices that scale values, and their inverses. Likewise for keys."""
    mean: Tensor
    basis: Tensor
    """[coordinates, the vector's length], orthonormal."""
    prediction: Tensor
    """[the coordinates of the layer before, coordinates]"""
    limits: Tensor
    """How many of the coordinates get codes, and the norm of the values below which a token is a sink."""
    rotary: Rotary

    @property
    def coded(self) -> int:
        return min(max(int(self.limits[0]), 0), len(self.basis))

    def vectors(self, unrotated_keys: Tensor, values: Tensor) -> Tensor:
        """Return [tokens, length], for tensors [KV heads, tokens, head_dim]."""
        sides = unrotated_keys @ self.key_metric[0], values @ self.value_metric[0]
        return torch.cat([side.transpose(0, 1).flatten(1) for side in sides], dim=1) - self.mean

    def keys_and_values(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Undo `vectors`, whose argument it overwrites."""
        metrics, heads = (self.key_metric[1], self.value_metric[1]), self.key_metric.shape[1]
        sides = vectors.add_(self.mean).split([metric.shape[0] * metric.shape[1] for metric in metrics], dim=1)
        keys, values = (
            side.unflatten(1, (heads, -1)).transpose(0, 1) @ metric for side, metric in zip(sides, metrics, strict=True)
        )
        return keys, values

    def predict(self, before: Tensor | None, tokens: int) -> Tensor:
        return self.mean.new_zeros(tokens, len(self.basis)) if before is None else before @ self.prediction

    def quantise(self, vectors: Tensor, predicted: Tensor) -> Tensor:
        """Return the codes [tokens, coded], and add them to the `predicted` coordinates."""
        codes = rounded(vectors @ self.basis[: self.coded].T - predicted[:, : self.coded])
        predicted[:, : self.coded] += codes
        return codes


def rounded(numbers: Tensor) -> Tensor:
    return numbers.abs().add_(_ROUNDING).floor_().clamp_(max=_LARGEST_CODE).copysign_(numbers)


def deflate(numbers: Array) -> bytes:
    """Pack integers as signed digits to the base 256. A higher digit's plane ends with its last that is not 0."""
    rest, planes = numbers.astype(np.int32), []
    for _ in range(_PLANES):
        planes.append(digits := rest.astype(np.int8))
        rest = (rest - digits) >> 8
    planes[1:] = [plane[: np.flatnonzero(plane).max(initial=-1) + 1] for plane in planes[1:]]
    packer = zlib.compressobj(memLevel=_HUFFMAN_MEMORY, strategy=zlib.Z_HUFFMAN_ONLY)
    header = np.array([len(plane) for plane in planes], "<u4").tobytes()
    return header + packer.compress(np.concatenate(planes).tobytes()) + packer.flush()


def inflate(data: bytes, most: int) -> Array:
    """Return the int32 numbers that `deflate` packed. Raise ValueError unless they are whole, and at most `most`."""
    sizes, unpacker = np.frombuffer(data, "<u4", _PLANES).tolist(), zlib.decompressobj()
    if not max(sizes) == sizes[0] <= most:
        raise ValueError("the sizes are out of range")
    try:
        digits = np.frombuffer(unpacker.decompress(data[4 * _PLANES :], sum(sizes) + 1), np.int8)
    except zlib.error as error:
        raise ValueError(error) from None
    if len(digits) != sum(sizes) or not unpacker.eof:
        raise ValueError("the sizes do not match")
    lowest, *higher = np.split(digits, np.cumsum(sizes)[:-1])
    numbers = lowest.astype(np.int32)
    for place, plane in enumerate(higher, 1):
        numbers[: len(plane)] += plane.astype(np.int32) << 8 * place
    return numbers


@dataclass(frozen=True)
class TransformCoder:
    """Implements `BlockCoder`. A block is its codes by coordinate, which of its tokens are sinks, and their errors."""

    transforms: dict[int, LayerTransform]

    @property
    def layers(self) -> list[int]:
        return list(self.transforms)

    def stream(self, blocks: range) -> "_Stream":
        return _Stream(self.transforms, blocks)

    def unpack(self, layer: int, data: bytes) -> Array:
        transform = self.transforms[layer]
        flags_end, length = (transform.coded + 1) * PAGE_TOKENS, len(transform.mean)
        numbers = inflate(data, flags_end + PAGE_TOKENS * length)
        if len(numbers) != flags_end + np.count_nonzero(numbers[flags_end - PAGE_TOKENS : flags_end]) * length:
            raise ValueError("the numbers do not match the layer")
        return numbers


class _Stream:
    def __init__(self, transforms: dict[int, LayerTransform], blocks: range) -> None:
        self._transforms, self._blocks = transforms, blocks
        self._positions = torch.arange(blocks.start * PAGE_TOKENS, blocks.stop * PAGE_TOKENS)
        self._coordinates: Tensor | None = None

    def _predict(self, transform: LayerTransform) -> Tensor:
        before = None if self._coordinates is None else self._coordinates.to(transform.mean.device)
        self._coordinates = transform.predict(before, len(self._positions))
        return self._coordinates

    def _find_sinks(self, transform: LayerTransform, values: Tensor) -> Tensor:
        """Attention sinks draw much weight and have tiny values, so they need far finer codes than other tokens."""
        norms = values.square().sum((0, 2)).sqrt().view(-1, PAGE_TOKENS)
        is_sink = (norms < transform.limits[1]) & (norms.argsort(1).argsort(1) < _MOST_LATER_SINKS)
        return is_sink.flatten() | (self._positions < SINK_TOKENS).to(values.device)

    def encode(self, layer: int, keys: Tensor, values: Tensor) -> list[bytes]:
        transform = self._transforms[layer]
        vectors = transform.vectors(transform.rotary.unrotate(keys, self._positions), values)
        coordinates, is_sink = self._predict(transform), self._find_sinks(transform, values)
        codes = transform.quantise(vectors, coordinates)
        errors = rounded((vectors[is_sink] - coordinates[is_sink] @ transform.basis) / _SINK_STEP)
        by_block = download(torch.column_stack([codes, is_sink]).view(len(self._blocks), PAGE_TOKENS, -1).mT)
        block_errors = np.split(download(errors), by_block[:, -1].sum(1).astype(int).cumsum()[:-1])
        return [deflate(np.append(*parts)) for parts in zip(by_block, block_errors, strict=True)]

    def decode(self, layer: int, blocks: list[Array]) -> tuple[Tensor, Tensor]:
        transform = self._transforms[layer]
        flags_end, device = (transform.coded + 1) * PAGE_TOKENS, transform.mean.device
        by_block = upload(np.stack([numbers[:flags_end] for numbers in blocks]), device)
        codes = by_block.view(len(blocks), -1, PAGE_TOKENS).mT.flatten(0, 1)
        coordinates = self._predict(transform)
        coordinates[:, : transform.coded] += codes[:, :-1]
        vectors = coordinates @ transform.basis
        errors = np.concatenate([numbers[flags_end:] for numbers in blocks])
        if len(errors):
            vectors[codes[:, -1] != 0] += upload(errors, device).view(-1, vectors.shape[1]) * _SINK_STEP
        keys, values = transform.keys_and_values(vectors)
        return transform.rotary.rotate(keys, self._positions), values
