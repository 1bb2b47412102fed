"""Finds the code that users have put in the place of a module class's methods, or of the functions that they call."""

import functools
import inspect
import re
import sys
import types
from dataclasses import dataclass, field
from typing import Any

import torch

from kvfold.models.identity.user_code import closure_of, is_library, members_of, names_in, package_of

_MISSING = object()


@dataclass
class ClassCode:
    """What building and calling a class's modules runs."""

    foreign: dict[str, Any] = field(default_factory=dict)
    """Users' code in it, by place."""
    methods: set[str] = field(default_factory=set)
    assigned_attributes: set[str] = field(default_factory=set)
    """The attributes that `forward` itself assigns."""
    bindings: list[tuple[Any, str, object]] = field(default_factory=list)
    """Each namespace and name that was looked up, with its value. The other fields are valid while these hold."""

    def look_up(self, namespace: Any, name: str) -> Any:
        self.bindings.append((namespace, name, value := namespace.get(name, _MISSING)))
        return value


@functools.lru_cache(maxsize=1024)
def _latest(kind: type) -> list[ClassCode]:
    return [_inspect(kind)]


def code_of_class(kind: type) -> ClassCode:
    latest = _latest(kind)
    is_current = all(namespace.get(name, _MISSING) is value for namespace, name, value in latest[0].bindings)
    if not (is_current and is_library(kind)):
        latest[0] = _inspect(kind)
    return latest[0]


def _inspect(kind: type) -> ClassCode:
    code = ClassCode({name: member for name, member in members_of(kind).items() if callable(member)})
    # A stock model's constructor counts too, since a skeleton would be built by the same patched one.
    methods, functions = ["forward", "__init__"], list[types.FunctionType]()
    for method in methods:
        code.methods.add(method)
        for base in kind.__mro__[:-1]:  # `super()` reaches every one
            if not callable(value := getattr(entry := code.look_up(vars(base), method), "__func__", entry)):
                continue
            if is_library(base) and not _is_stock(value, base.__module__, method, is_method=True):
                code.foreign[f"{base.__qualname__}.{method}"] = value
            for function in _layers_of(value):
                if function.__globals__.get("__name__") == base.__module__ or not is_library(function):
                    names = names_in(function.__code__)
                    code.assigned_attributes |= names.assigned_attributes if method == "forward" else set()
                    methods += [name for name in names.attributes if name not in methods and _has_method(kind, name)]
                    functions.append(function)
    for function in functions:
        if not _is_modelling_code(function):
            continue
        namespace = function.__globals__
        for name in names_in(function.__code__).globals:
            if not callable(value := code.look_up(namespace, name)):
                continue
            if not _is_stock(value, namespace["__name__"], name):
                code.foreign[f"{namespace['__name__']}.{name}"] = value
            # A replacement often calls the original, and that calls others.
            inner = (layer for layer in _layers_of(value) if layer.__globals__ is namespace)
            functions += [layer for layer in inner if layer not in functions]
    return code


def _has_method(kind: type, name: str) -> bool:
    """Whether model code defines this method. Those of torch's and transformers' base classes compute no keys."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith(_MODELLING) or not is_library(base))
    return any(isinstance(vars(base).get(name), types.FunctionType | staticmethod | classmethod) for base in bases)


_MODELLING = "transformers.models.", "transformers_modules.", "transformers.activations"


def _is_modelling_code(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(_MODELLING)


def _layers_of(value: Any) -> list[types.FunctionType]:
    """Return the function and those that it wraps. `kernels` turns a function into a module that holds it."""
    layers = [type(value).forward if isinstance(value, torch.nn.Module) else value]
    for layer in layers:
        held = [*closure_of(layer).values()] if isinstance(layer, types.FunctionType) else []
        for inner in (getattr(layer, "__wrapped__", None), *held):
            if isinstance(inner, torch.nn.Module) and package_of(type(inner).forward) == "kernels":
                inner = type(inner).forward
            if isinstance(inner, types.FunctionType) and inner not in layers:
                layers.append(inner)
    return [layer for layer in layers if isinstance(layer, types.FunctionType)]


def _is_stock(value: Any, module: str, name: str, *, is_method: bool = False) -> bool:
    """Whether `value` is what `module` ships as `name`. Another library function in its place counts as a patch."""
    layers = _layers_of(value)
    if not (is_library(value) and all(map(is_library, layers))) or isinstance(value, functools.partial):
        return False
    if not module.startswith(_MODELLING) or name not in _defined_names(module, is_method):
        return True
    if isinstance(value, type):
        return (value.__module__, value.__name__) == (module, name)
    return any(layer.__globals__.get("__name__") == module and layer.__code__.co_name == name for layer in layers)


@functools.cache
def _defined_names(module: str, are_methods: bool) -> frozenset[str]:
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return frozenset()
    return frozenset(re.findall(r"^    def (\w+)" if are_methods else r"^(?:def|class) (\w+)", source, re.MULTILINE))
