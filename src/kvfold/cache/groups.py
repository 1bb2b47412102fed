"""How a recipe stores a model's layers: in which basis, in which pages, and which of them together."""

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from kvfold.cache.tokens import LayerTokens
from kvfold.methods.attention.readers.base import Reader
from kvfold.methods.attention.readers.setup import make_readers
from kvfold.methods.base import Method
from kvfold.methods.calibration.file import Calibration
from kvfold.methods.quant import MiniCache, Mixed
from kvfold.methods.quant.adapters import linear
from kvfold.methods.quant.adapters.base import Adapter
from kvfold.methods.quant.adapters.latent import Absorbed, Converted
from kvfold.methods.quant.coded import CodedFormat
from kvfold.methods.quant.coders.choice import Coders, Fitted, choose_coders
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import LayerShape, ModelSpec
from kvfold.models.rotary import Rotary, find_rotaries
from kvfold.paging.coded import Side
from kvfold.paging.layout import Layouts


@dataclass(frozen=True)
class KVCacheGroup:
    """Layers whose heads are planned and changed together."""

    shape: LayerShape
    """As it is stored."""
    layers: list[int]
    """Of a merged pair, the lower."""
    layouts: Layouts
    sides: tuple[Side, Side] | None = None
    """If its pages are coded."""


@dataclass(frozen=True)
class LayerMapping:
    """The way of one of the model's layers into the cache."""

    adapters: tuple[Adapter, ...]
    shape: LayerShape
    """After the adapters."""
    group: int
    place: int
    """Among the layers that attention reads from the group."""
    stored_with: tuple[int, ...]
    """The layers whose vectors lie side by side in a row."""
    spans_heads: bool
    rotary: Rotary | None
    """The model's, if the cache has to undo it."""

    @property
    def is_direct(self) -> bool:
        """Whether the kernel and the pages take the model's keys and values as they are."""
        head = self.shape.head
        is_changed = self.adapters or self.rotary or self.shape.is_latent or self.spans_heads
        return (
            not is_changed and len(self.stored_with) == 1 and head.padded_widths == (head.key_width, head.value_width)
        )

    def as_stored(self, layers: list[LayerTokens]) -> LayerTokens:
        if len(layers) > 1:
            return LayerTokens.join([LayerTokens(own.keys, own.values) for own in layers], axis=-1)
        if not self.spans_heads:
            return layers[0]
        rows, _, _, tokens, _ = layers[0].keys.shape
        sides = layers[0].keys, layers[0].values
        return LayerTokens(*(own.transpose(2, 3).reshape(rows, 1, 1, tokens, -1) for own in sides))


def check_suits(recipe: Recipe, spec: ModelSpec) -> None:
    shapes = spec.layers.values()
    is_latent, slides = any(own.is_latent for own in shapes), all(own.window for own in shapes)
    recipe.check_suits(is_latent=is_latent, slides=slides, shares_layers=max(spec.readers.values()) > 1)


@dataclass(frozen=True)
class LayerGrouping:
    groups: list[KVCacheGroup]
    layer_mappings: dict[int, LayerMapping]
    readers: list[Reader]

    @classmethod
    def of(
        cls, model: torch.nn.Module, spec: ModelSpec, recipe: Recipe, calibration: Calibration | None, apart: set[int]
    ) -> Self:
        """The layers `apart` get groups of their own."""
        known = calibration.groupings.get(recipe) if calibration else None
        if known and known[0] is spec and isinstance(known[1], cls):
            return known[1]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(next(iter(spec.devices)).type, enabled=False):
            readers = make_readers(model, spec, recipe, calibration)
            grouping = cls(*_Arranger(model, spec, recipe, calibration).arrange(apart, readers), readers)
        if calibration:
            calibration.groupings[recipe] = spec, grouping
        return grouping

    @functools.cached_property
    def adapters(self) -> list[Adapter]:
        return [adapter for route in self.layer_mappings.values() for adapter in route.adapters]

    @functools.cached_property
    def is_direct(self) -> bool:
        return all(route.is_direct for route in self.layer_mappings.values())

    def readers_of(self, group: KVCacheGroup) -> list[Reader]:
        return [reader for reader in self.readers if group.layers[0] in reader.layers]

    def converted_rotaries(self) -> dict[int, Rotary]:
        layer_mappings = self.layer_mappings.items()
        return {
            layer: own.rotary for layer, route in layer_mappings for own in route.adapters if isinstance(own, Converted)
        }


class _Arranger:
    def __init__(
        self, model: torch.nn.Module, spec: ModelSpec, recipe: Recipe, calibration: Calibration | None
    ) -> None:
        self._spec, self._recipe, self._calibration = spec, recipe, calibration
        self._rotaries = find_rotaries(model, or_none=True) if calibration and recipe.undoes_rotary else {}

    def _fitted(self, part: Method) -> Fitted:
        def fitted(layer: int, name: str, *shape: int | None) -> Tensor:
            assert self._calibration is not None
            return self._calibration.tensor(
                part.calibrated_as or "", layer, name, self._spec.layers[layer].device, *shape
            )

        return fitted

    def _adapters(self, layer: int, shape: LayerShape) -> tuple[Adapter, ...]:
        recipe, heads, head, found = self._recipe, shape.kv_heads, shape.head, list[Adapter]()
        if shape.is_latent:
            reference, plain_width = self._spec.latents[layer]
            module = reference()
            assert module is not None
            found.append(Absorbed(shape, module, plain_width))
        elif part := recipe.latent:
            shapes = {"rope": (heads, head.key_width, None), "keys": (heads, head.key_width, part.rank)}
            shapes |= {"values": (heads, head.value_width, part.rank), "balance": (1,), "frequencies": (None,)}  # type: ignore[dict-item]
            tensors = {name: self._fitted(part)(layer, name, *own) for name, own in shapes.items()}
            found.append(Converted(shape, self._rotaries[layer], **tensors))
        if recipe.smooth:
            keys = self._fitted(recipe.smooth)(layer, "keys", 3, heads, head.key_width)
            found.append(linear.smoothing(recipe.smooth, shape, self._rotaries[layer], keys[0], keys[1], keys[2]))
        if recipe.rotate:
            found.append(linear.rotation(found[-1].shape if found else shape))
        if isinstance(recipe.format, Mixed) and not shape.window:
            basis = self._fitted(recipe.format)(layer, "basis", 2, heads, *[head.padded_widths[1]] * 2)
            found.append(linear.value_basis(shape, basis[0], basis[1]))
        return tuple(found)

    def arrange(self, apart: set[int], readers: list[Reader]) -> tuple[list[KVCacheGroup], dict[int, LayerMapping]]:
        recipe, spec, part = self._recipe, self._spec, self._recipe.format
        adapters = {layer: self._adapters(layer, shape) for layer, shape in spec.layers.items()}
        shapes = {layer: own[-1].shape if own else spec.layers[layer] for layer, own in adapters.items()}
        coders: dict[int, Coders] = {}
        if isinstance(part, CodedFormat):
            # Layers that later ones read too are handed over late, so they cannot be merged.
            full = {
                layer: shape
                for layer, shape in shapes.items()
                if not shape.window and (spec.readers[layer] == 1 or not isinstance(part, MiniCache))
            }
            coders = {
                layer: own
                for own in choose_coders(part, full, self._rotaries, self._fitted(part))
                for layer in own.layers
            }
        members: dict[object, list[int]] = defaultdict(list)
        unrotated: dict[int, Rotary | None] = {}
        for layer, shape in shapes.items():
            own = coders.get(layer)
            rotary = own and own.keys.rotary and tuple(own.keys.rotary.frequencies.tolist())
            acting = tuple(reader for reader in readers if layer in reader.layers)
            turning = self._rotaries[layer] if any(reader.undoes_rotary for reader in acting) else None
            unrotated[layer] = turning or (
                self._rotaries.get(layer) if recipe.latent else own.keys.rotary if own else None
            )
            alike = turning and (tuple(turning.frequencies.tolist()), turning.interleaved)
            members[shape, layer in apart, own and (own.keys.format, own.values.format, rotary), acting, alike].append(
                layer
            )
        groups, layer_mappings = [], {}
        for layers in members.values():
            shape = shapes[layers[0]]
            if layers[0] in coders:
                layers = [
                    layer for first in layers if coders[first].layers[0] == first for layer in coders[first].layers
                ]
                groups.append(
                    self._coded_group(shape, [coders[layer] for layer in layers if coders[layer].layers[0] == layer])
                )
            else:
                groups.append(
                    KVCacheGroup(
                        shape,
                        layers,
                        part.other_layouts(shape.head) if isinstance(part, CodedFormat) else recipe.layouts(shape.head),
                    )
                )
            for place, layer in enumerate(layers):
                own = coders.get(layer)
                layer_mappings[layer] = LayerMapping(
                    adapters[layer],
                    shape,
                    len(groups) - 1,
                    place,
                    own.layers if own else (layer,),
                    bool(own and own.spans_heads),
                    unrotated[layer],
                )
        return groups, layer_mappings

    def _coded_group(self, shape: LayerShape, stored: list[Coders]) -> KVCacheGroup:
        part, first = self._recipe.format, stored[0]
        assert isinstance(part, CodedFormat)
        heads = 1 if first.spans_heads else shape.kv_heads
        # Attention reads heads in the order of stored layer, layer within that, and KV head.
        index, within, head = np.indices((len(stored), len(first.layers), shape.kv_heads)).reshape(3, -1)
        sources, parts = (index, head) if first.spans_heads else (index * heads + head, within)
        keys, values = (
            Side(part.around(own[0].format, shape.head), [coder for coder in own for _ in range(heads)], sources, parts)
            for own in ([coders.keys for coders in stored], [coders.values for coders in stored])
        )
        wide = dataclasses.replace(shape.head, key_width=keys.layout.body.width, value_width=values.layout.body.width)
        layers = [coders.layers[0] for coders in stored]
        return KVCacheGroup(
            dataclasses.replace(shape, head=wide, kv_heads=heads), layers, (keys.layout, values.layout), (keys, values)
        )
