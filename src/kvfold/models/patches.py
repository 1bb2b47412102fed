"""Finds what users have changed in a model beside its weights: hooks, patched code and edited attributes."""

import functools
import marshal
import types
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvfold.models.digests import digest_json, digest_tensor
from kvfold.models.narrow import stored

# Their hooks and wrappers change no key or value that the weights and the configuration do not explain.
_TRUSTED_PACKAGES = {"torch", "transformers", "kernels", "accelerate", "kvfold"}
_MAX_DEPTH = 6
_MAX_OBJECTS = 20_000
_PROCESS = uuid.uuid4().hex

_first_seen: weakref.WeakKeyDictionary[torch.nn.Module, dict[str, object]] = weakref.WeakKeyDictionary()
_stock_frequencies: weakref.WeakKeyDictionary[torch.nn.Module, tuple[str, Tensor | None]] = weakref.WeakKeyDictionary()


def describe_patches(model: torch.nn.Module, *, with_values: bool = True) -> tuple[str, str]:
    """A digest of the patches' code and places, and one that also covers the values that the code refers to.

    Both are empty for a stock model, and are the same in every process that patches it in the same way.
    """
    modules = dict(model.named_modules())
    callables = list(_foreign_callables(modules))
    edits = [*_edited_attributes(model, modules), *_edited_frequencies(modules)]
    if not callables and not edits:
        return "", ""
    code = digest_json([edits, [[place, _code_of(function)] for place, function in callables]])
    if not with_values:
        return code, code
    walk = _ValueWalk(modules)
    return code, digest_json([code, [walk.describe(function) for _, function in callables]])


def _foreign_callables(modules: dict[str, torch.nn.Module]) -> Iterator[tuple[str, Callable[..., Any]]]:
    everywhere = torch.nn.modules.module
    tables = [("pre", everywhere._global_forward_pre_hooks), ("post", everywhere._global_forward_hooks)]
    for name, module in modules.items():
        if module._forward_pre_hooks or module._forward_hooks:
            # What the outermost pre-hooks do to the inputs, a cache sees for itself.
            tables += [
                (f"{name}:pre", module._forward_pre_hooks if name else {}),
                (f"{name}:post", module._forward_hooks),
            ]
        if (forward := vars(module).get("forward")) is not None and _is_foreign(forward):
            yield f"{name}:forward", forward
    for place, hooks in tables:
        yield from ((place, hook) for hook in hooks.values() if _is_foreign(hook))
    for kind in dict.fromkeys(type(module) for module in modules.values()):
        defining = next(base for base in kind.__mro__ if "forward" in vars(base))
        if _is_foreign(kind.forward) and _package_of(kind.forward) != _package_of(defining):
            yield f"{kind.__name__}.forward", kind.forward


def _is_foreign(function: Any) -> bool:
    if isinstance(function, functools.partial):  # a trusted wrapper may hold a foreign function
        methods = (part for part in function.args if isinstance(part, types.FunctionType | types.MethodType))
        return _is_foreign(function.func) or any(map(_is_foreign, methods))
    is_stock_method = getattr(function, "__func__", function) is getattr(
        type(getattr(function, "__self__", None)), "forward", None
    )
    return not is_stock_method and _package_of(function) not in _TRUSTED_PACKAGES


def _package_of(function: Any) -> str:
    """By where its code is, since `functools.wraps` copies `__module__`."""
    name = getattr(function, "__globals__", {}).get("__name__") or getattr(function, "__module__", "")
    return str(name).partition(".")[0]


def _code_of(function: Any) -> str:
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    return digest_json(_bytecode(code)) if code else type(function).__qualname__


def _bytecode(code: types.CodeType) -> list[object]:
    constants = [
        _bytecode(value) if isinstance(value, types.CodeType) else marshal.dumps(value, 0) for value in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]


def _names_in(code: types.CodeType) -> list[str]:
    inner = (_names_in(value) for value in code.co_consts if isinstance(value, types.CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


class _ValueWalk:
    """Describes what a hook refers to, such as a steering vector and its strength."""

    def __init__(self, modules: dict[str, torch.nn.Module]) -> None:
        self._seen: dict[int, object] = {id(module): module for module in modules.values()}

    def describe(self, value: Any, depth: int = 0, *, skips_lists: bool = False) -> object:
        if value is None or isinstance(value, bool | int | float | str | bytes):
            return value
        if id(value) in self._seen or isinstance(value, type | types.ModuleType):
            return None
        if isinstance(value, list) and skips_lists:
            return None
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return digest_json(value.tobytes())
        if isinstance(value, Tensor):
            return digest_tensor(stored(value)) or id(value)
        if depth > _MAX_DEPTH or len(self._seen) > _MAX_OBJECTS:
            return [_PROCESS, id(value)]
        if isinstance(value, types.FunctionType | types.MethodType):
            # A hook that appends to lists is keeping a log, which grows with every pass and changes none.
            skips_lists = skips_lists or "append" in _names_in(value.__code__)
        return [self.describe(part, depth + 1, skips_lists=skips_lists) for part in _parts_of(value)]


def _parts_of(value: Any) -> list[Any]:
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, types.FunctionType):
        if _package_of(value) in _TRUSTED_PACKAGES:
            return []
        cells = [cell.cell_contents for cell in value.__closure__ or () if cell != types.CellType()]
        used = [value.__globals__.get(name) for name in _names_in(value.__code__)]
        return [*cells, *used, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    if isinstance(value, torch.nn.Module):
        return [*value.state_dict().values(), *(v for name, v in vars(value).items() if not name.startswith("_"))]
    if _package_of(type(value)) in _TRUSTED_PACKAGES:
        return []
    return [type(value).__call__] * callable(value) + list(getattr(value, "__dict__", {}).values())


def _edited_attributes(model: torch.nn.Module, modules: dict[str, torch.nn.Module]) -> list[object]:
    """Factors such as an attention's `scaling`, and activation functions, that differ from when we first saw them."""
    found: dict[str, object] = {}
    for name, module in modules.items():
        if "inv_freq" not in module._buffers:  # a rotary embedding may change its own
            found |= {f"{name}.{key}": value for key, value in vars(module).items() if type(value) is float}
        if not module._parameters and not module._modules:
            found[name] = type(module).__name__
    first = _first_seen.setdefault(model, found)
    return [[name, value] for name, value in found.items() if first.get(name, value) != value]


def _edited_frequencies(modules: dict[str, torch.nn.Module]) -> Iterator[object]:
    """Rotary frequencies are in no state dict, so they are compared with what the configuration gives."""
    for name, module in modules.items():
        frequencies = module._buffers.get("inv_freq")
        if frequencies is None or frequencies.is_meta or getattr(module, "rope_type", "") in ("dynamic", "longrope"):
            continue
        stock = _frequencies_from_config(module)
        if stock is not None and not _are_rounded_from(frequencies.detach().cpu(), stock):
            yield [name, digest_tensor(frequencies)]


def _frequencies_from_config(rotary: Any) -> Tensor | None:
    settings = repr(getattr(getattr(rotary, "config", None), "rope_parameters", None))
    if _stock_frequencies.get(rotary, ("", None))[0] != settings:
        try:
            stock = type(rotary)(rotary.config).inv_freq.cpu()
        except (TypeError, AttributeError):  # not a text decoder's, which takes just the configuration
            stock = None
        _stock_frequencies[rotary] = settings, stock
    return _stock_frequencies[rotary][1]


def _are_rounded_from(frequencies: Tensor, stock: Tensor) -> bool:
    tolerance = 4 * torch.finfo(frequencies.dtype).eps
    return frequencies.shape == stock.shape and torch.allclose(
        frequencies.float(), stock.to(frequencies.dtype).float(), rtol=tolerance, atol=0
    )
