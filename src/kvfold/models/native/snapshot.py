"""Notices changes to the modules that the native decoder stands in for."""

import operator
import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from kvfold.models.weights.narrow_weight import NarrowWeight
from kvfold.models.weights.quantized import QuantizedWeight

_METHODS = "forward", "__call__", "_norm", "_apply_gate"
_SETTINGS = "use_rope", "forward", "top_k", "norm_topk_prob", "jitter_noise"
_NOISES = "attention_dropout", "jitter_noise"
_FUNCTIONS = "apply_rotary_pos_emb", "rotate_half"


def hook_tables(module: torch.nn.Module) -> tuple[dict[int, Any], dict[int, Any]]:
    return module._forward_pre_hooks, module._forward_hooks


def code_of(kind: type) -> list[tuple[object, str]]:
    """Return the places, each an object and an attribute's name, of the functions that such a module runs."""
    file = sys.modules.get(kind.__module__) if kind.__module__.startswith("transformers.models.") else None
    places: list[tuple[object, str]] = [(kind, name) for name in _METHODS]
    return [place for place in places + [(file, name) for name in _FUNCTIONS] if hasattr(*place)]


class ModuleSnapshot:
    """The children, weights, factors, hooks and code of some modules, at one moment.

    A write into a weight is no change, since the native decoder reads the weight's own memory.
    """

    def __init__(self, modules: Iterable[torch.nn.Module], namespaces: Iterable[dict[str, Any]] = ()) -> None:
        """`namespaces` are further dictionaries whose present entries must stay."""
        self._modules = modules = list(modules)
        self._kinds = [*map(type, modules)]
        self._attributes = [*map(vars, modules)]
        self._attribute_count = sum(map(len, self._attributes))
        self._hooks = [table for module in modules for table in hook_tables(module)]
        self._hook_count, self._last_hook_id = sum(map(len, self._hooks)), RemovableHandle.next_id

        watched: list[dict[Any, Any]] = [*namespaces, *self._hooks]
        watched += [table for module in modules for table in (module._modules, module._parameters)]
        entries = [(table, name) for table in watched for name in table]
        for module in modules:
            read = (name for name, value in vars(module).items() if type(value) is float or name in _SETTINGS)
            entries += [(vars(module), name) for name in read]
            if any(name in vars(module) for name in _NOISES) or isinstance(module, torch.nn.Dropout):
                entries.append((vars(module), "training"))
        self._tables: list[dict[Any, Any]] = [table for table, _ in entries]
        self._names = [name for _, name in entries]
        self._values = [*map(dict.get, self._tables, self._names)]

        self._methods = [*{place for kind in set(self._kinds) for place in code_of(kind)}]
        self._functions = [getattr(*method) for method in self._methods]
        weights = [weight for module in modules for weight in module.parameters(recurse=False)]
        self._conversions = NarrowWeight.conversions
        self.plain_weights = [weight for weight in weights if not isinstance(weight, NarrowWeight | QuantizedWeight)]
        self._addresses = self._read_addresses()

    def _read_addresses(self) -> list[int]:
        try:
            return [*map(Tensor.data_ptr, self.plain_weights)]
        except RuntimeError:  # a tensor with no storage, which the native decoder does not take
            return []

    def is_current(self) -> bool:
        if self._last_hook_id != RemovableHandle.next_id:  # a hook has been registered, on any module
            if sum(map(len, self._hooks)) != self._hook_count:
                return False
            self._last_hook_id = RemovableHandle.next_id
        return (
            all(map(operator.is_, map(dict.get, self._tables, self._names), self._values))
            and [*map(type, self._modules)] == self._kinds
            and self._conversions == NarrowWeight.conversions
            and sum(map(len, self._attributes)) == self._attribute_count  # such as a new `forward`
            and self._read_addresses() == self._addresses
            and [getattr(*method) for method in self._methods] == self._functions
        )
