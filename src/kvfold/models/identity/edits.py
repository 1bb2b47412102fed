"""Finds how a model's modules differ from those that its configuration builds, apart from weights and hooks."""

import types
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from kvfold.models.identity import pristine
from kvfold.models.identity.digests import digest_json, digest_tensor
from kvfold.models.identity.patched_code import ClassCode, code_of_class
from kvfold.models.identity.pristine import PristineModule
from kvfold.models.identity.user_code import code_digest, is_foreign, is_library, is_stand_in, package_of

_WRAPPED = "base_layer", "original_module"  # where PEFT keeps the module that it stands for


@dataclass
class Edits:
    facts: list[object] = field(default_factory=list)
    """Places, with the numbers, classes and code that are there."""
    roots: list[object] = field(default_factory=list)
    """Users' functions and objects, which may refer to further values."""

    def add_code(self, place: str, function: Any) -> None:
        self.facts.append([place, code_digest(function)])
        self.roots.append(function)


def find_edits(model: PreTrainedModel, modules: dict[str, torch.nn.Module]) -> Edits:
    """`modules` are the model's `named_modules`."""
    edits, classes = Edits(), {kind: code_of_class(kind) for kind in dict.fromkeys(map(type, modules.values()))}
    foreign = {place: function for code in classes.values() for place, function in code.foreign.items()}
    for place, function in foreign.items():
        edits.add_code(place, function)
    expected = pristine.pristine_modules(model, digest_json(edits.facts))
    _Comparison(edits, classes, pristine.configs_in(model.config)).visit("", model, expected)
    return edits


@dataclass
class _Comparison:
    edits: Edits
    classes: dict[type, ClassCode]
    configs: list[PreTrainedConfig]
    visited: dict[int, str] = field(default_factory=dict)

    def visit(
        self, place: str, module: torch.nn.Module, expected: PristineModule | None, in_adapter: bool = False
    ) -> None:
        kind, attributes, facts = type(module), vars(module), self.edits.facts
        is_stock = expected is not None and expected.kind == pristine.kind_of(kind)
        if (first := self.visited.setdefault(id(module), place)) != place and not is_stock:
            facts += [] if in_adapter else [[place, first]]
            return  # it may hold its own parent
        code = self.classes[kind]
        if not code.methods.isdisjoint(attributes):
            self._compare_methods(place, module, code)
        if is_stock and expected:
            self._compare(place, module, expected, code)
            in_adapter = False
        elif is_stand_in(kind) or (in_adapter and is_library(kind)):
            in_adapter = True
        else:
            self._describe(place, module, code)
            if expected:  # a subclass's frequencies, or the children that it has dropped
                self._compare(place, module, expected, code)
        for name, child in module._modules.items():
            if child is None:
                continue
            if not in_adapter:
                self.visit(f"{place}.{name}", child, expected and expected.children.get(name))
            elif name in _WRAPPED or place.endswith(".modules_to_save"):
                self.visit(f"{place}.{name}", child, expected, True)
            else:
                self.visit(f"{place}.{name}", child, expected if name == "modules_to_save" else None, True)

    def _compare_methods(self, place: str, module: torch.nn.Module, code: ClassCode) -> None:
        for name in sorted(code.methods & vars(module).keys()):
            method = vars(module)[name]
            owner = method.__self__ if isinstance(method, types.MethodType) else method
            is_borrowed = isinstance(owner, torch.nn.Module) and owner is not module
            is_bare_torch = package_of(method) == "torch" and owner is not module and not hasattr(method, "__wrapped__")
            if is_foreign(method) or is_borrowed or is_bare_torch:
                self.edits.add_code(f"{place}:{name}", method)

    def _compare(self, place: str, module: torch.nn.Module, expected: PristineModule, code: ClassCode) -> None:
        attributes, facts = vars(module), self.edits.facts
        for name, stock in expected.attributes.items():
            value = attributes[name] if name in attributes else getattr(module, name, None)
            if value is stock or (summary := pristine.summary(value)) == stock or name in code.assigned_attributes:
                continue
            if summary is not NotImplemented:
                facts.append([place, name, summary])
            elif stock is not None:  # or else it is what a pass has left there
                facts.append([place, name, digest_tensor(value) if isinstance(value, Tensor) else code_digest(value)])
            else:
                continue
            self.edits.roots.append(value)
        for name, stock in expected.buffers.items():
            buffer = getattr(module, name, None)
            if not isinstance(buffer, Tensor):
                facts.append([place, name, pristine.summary(buffer)])
            elif not buffer.is_meta and not _is_rounded_from(buffer.detach().cpu(), stock):
                facts.append([place, name, digest_tensor(buffer)])
        for name in expected.children:
            if module._modules.get(name) is None:
                self.edits.add_code(f"{place}.{name}", attributes.get(name))
        config = attributes.get("config")
        if expected.shares_config and isinstance(config, PreTrainedConfig) and config is not self.configs[0]:
            settings = None if any(config is part for part in self.configs) else pristine.settings_of(config)
            if settings and settings not in map(pristine.settings_of, self.configs):
                facts.append([place, repr(settings)])

    def _describe(self, place: str, module: torch.nn.Module, code: ClassCode) -> None:
        """Record in full a module that the configuration does not build at this place."""
        attributes = pristine.attributes_of(module)
        settings = {name: value for name, value in attributes.items() if name not in code.assigned_attributes}
        self.edits.facts.append([place, pristine.kind_of(type(module)), settings])
        self.edits.roots += [type(module), *pristine.unsaved_buffers(module).values()]


def _is_rounded_from(buffer: Tensor, stock: Tensor) -> bool:
    if buffer.shape != stock.shape or not buffer.is_floating_point():
        return False
    tolerance = 4 * torch.finfo(buffer.dtype).eps
    return torch.allclose(buffer.float(), stock.to(buffer.dtype).float(), rtol=tolerance, atol=0)
