"""How a recipe stores a model's layers: in which basis, in which pages, and which of them together."""

import dataclasses
import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from kvfold.cache.layer_tokens import LayerTokens
from kvfold.methods.attention.base import Binding
from kvfold.methods.base import ModelTraits
from kvfold.methods.context import KVCacheGroup, ModelContext
from kvfold.methods.quant.absorbed import AbsorbedLatent
from kvfold.methods.quant.coded import Codec, CodedFormat, LayerCodecs
from kvfold.methods.quant.transforms import KVTransform
from kvfold.methods.recipe import Recipe
from kvfold.models.probe import LayerShape, ModelSpec
from kvfold.models.rotary import Rotary
from kvfold.paging.coded import Side


@dataclass(frozen=True)
class LayerMapping:
    """How one of the model's layers maps onto the cache: its transforms, its group and its place there."""

    transforms: tuple[KVTransform, ...]
    shape: LayerShape
    """The layer's shape after the transforms."""
    group: int
    place: int
    """The layer's index among those that attention reads from the group."""
    stored_with: tuple[int, ...]
    """The layers whose vectors lie side by side in a row."""
    spans_heads: bool
    """Whether one stored row holds all KV heads."""
    rotary: Rotary | None
    """The model's rotary embedding, if the cache has to undo it."""

    @property
    def is_direct(self) -> bool:
        """Whether the kernel and the pages take the model's keys and values as they are."""
        head = self.shape.head
        is_changed = self.transforms or self.rotary or self.shape.is_latent or self.spans_heads
        return (
            not is_changed and len(self.stored_with) == 1 and head.padded_widths == (head.key_width, head.value_width)
        )

    def as_stored(self, layers: list[LayerTokens]) -> LayerTokens:
        """Rearrange the tokens of the layers in `stored_with` into the rows that the pages hold."""
        if len(layers) > 1:
            return LayerTokens.join([LayerTokens(layer.keys, layer.values) for layer in layers], axis=-1)
        if not self.spans_heads:
            return layers[0]
        rows, _, _, tokens, _ = layers[0].keys.shape
        sides = layers[0].keys, layers[0].values
        return LayerTokens(*(tensor.transpose(2, 3).reshape(rows, 1, 1, tokens, -1) for tensor in sides))


def check_model_support(recipe: Recipe, spec: ModelSpec) -> None:
    """Raise RecipeError unless every method of the recipe can run on this model."""
    shapes = spec.layers.values()
    has_mla, all_slide = any(shape.is_latent for shape in shapes), all(shape.window for shape in shapes)
    shares_kv = max(spec.readers.values()) > 1
    recipe.check_model(
        ModelTraits(
            has_mla=has_mla, all_layers_slide=all_slide, shares_kv=shares_kv, has_recurrent_layers=bool(spec.states)
        )
    )


@dataclass(frozen=True)
class LayerGrouping:
    """The model's layers, sorted into groups whose layers have the same shape, layouts and methods."""

    groups: list[KVCacheGroup]
    layer_mappings: dict[int, LayerMapping]
    bindings: list[Binding[Any]]
    """The recipe's attention methods, bound to the model."""

    @classmethod
    def of(cls, model: ModelContext, input_layers: set[int]) -> Self:
        """Group the model's layers. The `input_layers`, which store their input, get separate groups."""
        spec, recipe, calibration = model.spec, model.recipe, model.calibration
        cached = calibration.groupings.get(recipe) if calibration else None
        if cached and cached[0] is spec and isinstance(cached[1], cls):
            return cached[1]
        with torch.inference_mode(False), torch.no_grad(), torch.autocast(next(iter(spec.devices)).type, enabled=False):
            bindings = []
            for method in recipe.attention_methods:
                layers, state = method.bind(model)
                bindings.append(Binding(method, frozenset(layers), state))
            grouping = cls(*_group_layers(model, input_layers, bindings), bindings)
        if calibration:
            calibration.groupings[recipe] = spec, grouping
        return grouping

    @functools.cached_property
    def transforms(self) -> list[KVTransform]:
        return [transform for mapping in self.layer_mappings.values() for transform in mapping.transforms]

    @functools.cached_property
    def is_direct(self) -> bool:
        return all(mapping.is_direct for mapping in self.layer_mappings.values())

    def stored_rotaries(self) -> dict[int, Rotary]:
        """Return the rotary embedding of each layer whose stored keys do not have the model's."""
        return {
            layer: transform.rotary
            for layer, mapping in self.layer_mappings.items()
            for transform in mapping.transforms
            if transform.rotary
        }


def _transforms(model: ModelContext, layer: int) -> tuple[KVTransform, ...]:
    """Return a layer's changes of basis, in the order in which they apply."""
    shape, transforms = model.spec.layers[layer], list[KVTransform]()
    if shape.is_latent:
        reference, nope_dim = model.spec.latents[layer]
        module = reference()
        assert module is not None
        transforms.append(AbsorbedLatent(shape, module, nope_dim))
    for method in model.recipe.methods:
        if transform := method.transform(model, layer, shape):
            transforms.append(transform)
            shape = transform.shape
    return tuple(transforms)


def _group_layers(
    model: ModelContext, input_layers: set[int], bindings: list[Binding[Any]]
) -> tuple[list[KVCacheGroup], dict[int, LayerMapping]]:
    recipe, spec = model.recipe, model.spec
    coded_format = recipe.coded_format
    transforms = {layer: _transforms(model, layer) for layer in spec.layers}
    shapes = {layer: chain[-1].shape if chain else spec.layers[layer] for layer, chain in transforms.items()}
    all_codecs = (
        coded_format.codecs(model, {layer: shapes[layer] for layer in model.full_layers}) if coded_format else ()
    )
    codecs_of = {layer: codecs for codecs in all_codecs for layer in codecs.layers}

    layers_by_kind: dict[object, list[int]] = defaultdict(list)
    undone_rotaries: dict[int, Rotary | None] = {}
    layer_bindings = {layer: tuple(binding for binding in bindings if layer in binding.layers) for layer in shapes}
    for layer, shape in shapes.items():
        codecs = codecs_of.get(layer)
        page_formats = codecs and (codecs.keys.format, codecs.values.format, codecs.keys.frequencies)
        rotary = (
            model.rotaries[layer] if any(binding.method.undoes_rotary for binding in layer_bindings[layer]) else None
        )
        embedding = rotary and (tuple(rotary.frequencies.tolist()), rotary.interleaved)
        layers_by_kind[shape, layer in input_layers, page_formats, layer_bindings[layer], embedding].append(layer)
        if rotary or any(transform.needs_positions for transform in transforms[layer]):
            undone_rotaries[layer] = model.rotaries[layer]
        elif codecs:
            undone_rotaries[layer] = codecs.keys.rotary

    groups, layer_mappings = [], {}
    for layers in layers_by_kind.values():
        shape = shapes[layers[0]]
        if coded_format and layers[0] in codecs_of:
            stored = [codecs_of[layer] for layer in layers if codecs_of[layer].layers[0] == layer]
            layers = [layer for codecs in stored for layer in codecs.layers]
            groups.append(_coded_group(coded_format, shape, stored))
        else:
            layouts = recipe.uncoded_layouts(shape.head)
            groups.append(KVCacheGroup(shape, layers, layouts, bindings=layer_bindings[layers[0]]))
        for place, layer in enumerate(layers):
            codecs = codecs_of.get(layer)
            stored_with, spans_heads = (codecs.layers, codecs.spans_heads) if codecs else ((layer,), False)
            layer_mappings[layer] = LayerMapping(
                transforms[layer], shape, len(groups) - 1, place, stored_with, spans_heads, undone_rotaries.get(layer)
            )
    return groups, layer_mappings


def _coded_group(coded_format: CodedFormat, shape: LayerShape, stored: list[LayerCodecs]) -> KVCacheGroup:
    """Return the group of layers whose pages these codecs encode."""
    first = stored[0]
    heads = 1 if first.spans_heads else shape.kv_heads
    # Attention reads heads in the order of stored layer, layer within that, and KV head.
    index, within, head = np.indices((len(stored), len(first.layers), shape.kv_heads)).reshape(3, -1)
    sources, parts = (index, head) if first.spans_heads else (index * heads + head, within)

    def side(by_layer: list[Codec]) -> Side:
        layout = coded_format.layout_of(by_layer[0].format, shape.head)
        return Side(layout, [codec for codec in by_layer for _ in range(heads)], sources, parts)

    keys, values = side([codecs.keys for codecs in stored]), side([codecs.values for codecs in stored])
    stored_head = dataclasses.replace(
        shape.head, key_width=keys.layout.body.width, value_width=values.layout.body.width
    )
    layers = [codecs.layers[0] for codecs in stored]
    return KVCacheGroup(
        dataclasses.replace(shape, head=stored_head, kv_heads=heads),
        layers,
        (keys.layout, values.layout),
        (keys, values),
    )
