"""Tells users' code from libraries', and describes it and the values that it refers to, alike in every process."""

import contextlib
import dis
import functools
import marshal
import sys
import types
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvfold.models.identity.digests import digest_json, digest_tensor
from kvfold.models.weights.narrow import stored

# Their hooks and wrappers change no key or value that the weights and the configuration do not explain.
_TRUSTED_PACKAGES = {"torch", "transformers", "kernels", "accelerate", "kvfold"}
# Their modules take the place of stock ones, and the weights and the adapters' settings say what those compute.
_STAND_IN_PACKAGES = {"kvfold", "peft", "bitsandbytes", "torchao", "optimum", "hqq", "awq", "gptqmodel", "auto_gptq"}
_STAND_IN_PACKAGES |= {"aqlm", "compressed_tensors", "eetq", "quark", "vptq"}
# What stock models and checkpoints' own code are built from.
_LIBRARIES = {"transformers_modules", "huggingface_hub", "timm", "fla", "mamba_ssm", "causal_conv1d", "flash_attn"}
_LIBRARIES |= {"einops", "numpy", "scipy", "triton", "typing_extensions", *_TRUSTED_PACKAGES, *_STAND_IN_PACKAGES}
_LIBRARIES |= sys.stdlib_module_names - {"unittest", "types"}  # mocks and namespaces hold users' values

_MAX_DEPTH = 8
_MAX_OBJECTS = 20_000
_PROCESS = uuid.uuid4().hex
_LOADS_OF_ATTRIBUTES = "LOAD_ATTR", "LOAD_METHOD"

SCALARS = bool, int, float, str, bytes, type(None)


def package_of(code: Any) -> str:
    """Return the top package of a function, class or instance. A function's globals decide: `wraps` copies names."""
    name = getattr(code, "__globals__", {}).get("__name__") or getattr(code, "__module__", "")
    return str(name).partition(".")[0]


def is_library(code: Any) -> bool:
    return package_of(code) in _LIBRARIES


def is_stand_in(kind: type) -> bool:
    """Whether it is an adapter's or a quantiser's class."""
    return package_of(kind) in _STAND_IN_PACKAGES or kind.__module__.startswith("transformers.integrations.")


def is_foreign(function: Any) -> bool:
    """Whether a hook, or a `forward` on one module, may change what the model computes."""
    if isinstance(function, functools.partial):  # a trusted wrapper may hold a foreign function
        methods = (part for part in function.args if isinstance(part, types.FunctionType | types.MethodType))
        return is_foreign(function.func) or any(map(is_foreign, methods))
    is_stock_method = getattr(function, "__func__", function) is getattr(
        type(getattr(function, "__self__", None)), "forward", None
    )
    return not is_stock_method and package_of(function) not in _TRUSTED_PACKAGES


def closure_of(function: types.FunctionType) -> dict[str, Any]:
    values = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            values[name] = cell.cell_contents
    return values


def members_of(kind: type) -> dict[str, Any]:
    """Return the methods and class attributes that a class gets from users' classes."""
    return {
        f"{base.__qualname__}.{name}": value.fget if isinstance(value, property) else getattr(value, "__func__", value)
        for base in kind.__mro__
        if not is_library(base)
        for name, value in vars(base).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }


def code_digest(function: Any) -> str:
    """Return a digest of a user's function, or the name of a library's, which stays the same in its next release."""
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if code and not is_library(function):
        return digest_json(_bytecode(code))
    return f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', type(function).__qualname__)}"


def _bytecode(code: types.CodeType) -> list[object]:
    constants = [
        _bytecode(value) if isinstance(value, types.CodeType) else marshal.dumps(value, 0) for value in code.co_consts
    ]
    return [code.co_code, code.co_names, constants]


class Names(NamedTuple):
    """What a function's code mentions, with the functions inside it."""

    globals: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    assigned_attributes: frozenset[str] = frozenset()
    logs: frozenset[str] = frozenset()
    """The variables and attributes that it appends to, and never reads."""


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> Names:
    instructions = list(_instructions(code))
    appended, read = set[str](), set[str]()
    for place, instruction in enumerate(instructions):
        if instruction.opname.startswith("LOAD_") and instruction.opname not in ("LOAD_CONST", "LOAD_CLOSURE"):
            # Python 3.13 loads two variables with one instruction.
            *first, last = instruction.argval if isinstance(instruction.argval, tuple) else [instruction.argval]
            (appended if _is_append(instructions[place + 1 : place + 4]) else read).add(last)
            read.update(first)

    def named_by(*operations: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(op.argval for op in instructions if op.opname in operations))

    assigned = frozenset(named_by("STORE_ATTR"))
    return Names(named_by("LOAD_GLOBAL"), named_by(*_LOADS_OF_ATTRIBUTES), assigned, frozenset(appended - read))


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from (instruction for instruction in dis.get_instructions(code) if instruction.opname != "EXTENDED_ARG")
    for value in code.co_consts:
        if isinstance(value, types.CodeType):
            yield from _instructions(value)


def _is_append(following: list[dis.Instruction]) -> bool:
    """Whether these instructions are `.append` or `[key].append`."""
    has_key = len(following) == 3 and (following[1].opname == "BINARY_SUBSCR" or following[1].argrepr == "[]")
    if has_key and following[0].opname not in _LOADS_OF_ATTRIBUTES:
        following = following[2:]
    return any(op.opname in _LOADS_OF_ATTRIBUTES and op.argval in ("append", "extend") for op in following[:1])


def describe_values(roots: Iterable[Any], modules: Mapping[str, torch.nn.Module]) -> list[object]:
    """Describe the values that users' code refers to, such as a steering vector. Model weights are left out."""
    walk = _ValueWalk(modules.values())
    described = [walk.describe(root) for root in roots]
    # A hook may read what its user has put on a module.
    names = sorted(name for name in walk.attributes_read - walk.logs - {"training"} if name not in _MODULE_TABLES)
    for place, module in modules.items():
        described += [[place, name, walk.describe(vars(module)[name])] for name in names if name in vars(module)]
    return described


_MODULE_TABLES = frozenset(vars(torch.nn.Module())) | {"forward"}


class _ValueWalk:
    def __init__(self, modules: Iterable[torch.nn.Module]) -> None:
        self._seen: dict[int, object] = {id(module): module for module in modules}
        self.attributes_read: set[str] = set()
        self.logs: set[str] = set()

    def describe(self, value: Any, depth: int = 0, logs: frozenset[str] = frozenset()) -> object:
        """Describe a value and its parts. Those named in `logs` are left out: a log grows but changes no result."""
        if isinstance(value, SCALARS):
            return value
        if id(value) in self._seen or isinstance(value, types.ModuleType):
            return None
        self._seen[id(value)] = value
        if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            return digest_json(value.tobytes())
        if isinstance(value, Tensor):
            return digest_tensor(stored(value)) or id(value)
        if depth > _MAX_DEPTH or len(self._seen) > _MAX_OBJECTS:
            return [_PROCESS, id(value)]
        if (function := _function_of(value)) and not is_library(function):
            names = names_in(function.__code__)
            logs = names.logs
            self.attributes_read.update(names.attributes)
            self.logs |= logs
        parts = [
            part for name, part in _parts_of(value) if not (name in logs and isinstance(part, list | deque | dict))
        ]
        return [code_digest(value) if callable(value) else None, *(self.describe(p, depth + 1, logs) for p in parts)]


def _function_of(value: Any) -> types.FunctionType | None:
    """Return the Python function that runs when `value` is called, if there is one."""
    if isinstance(value, functools.partial):
        return _function_of(value.func)
    if isinstance(value, types.MethodType):
        value = value.__func__
    elif not isinstance(value, types.FunctionType):
        value = type(value).forward if isinstance(value, torch.nn.Module) else type(value).__call__
    return value if isinstance(value, types.FunctionType) else None


def _parts_of(value: Any) -> list[tuple[str | None, Any]]:
    """Return the values that `value` holds, each with the name by which code refers to it, if it has one."""
    if isinstance(value, functools.partial):
        function, is_bound = _function_of(value), not isinstance(value.func, types.FunctionType)
        names = dict(enumerate(function.__code__.co_varnames[is_bound:] if function else ()))
        given = [(names.get(place), argument) for place, argument in enumerate(value.args)]
        return [(None, value.func), *given, (None, [*value.keywords]), *value.keywords.items()]
    if isinstance(value, types.MethodType):
        return [(None, value.__func__), (None, value.__self__)]
    if isinstance(value, types.FunctionType):
        return [(None, vars(value).get("__wrapped__"))] if is_library(value) else _variables_of(value)
    if isinstance(value, dict):
        return [(None, part) for item in value.items() for part in item]
    if isinstance(value, list | tuple | deque):
        return [(None, part) for part in value]
    if isinstance(value, set | frozenset):
        return [(None, part) for part in sorted(map(repr, value))]
    if isinstance(value, type):
        return [(name.rpartition(".")[2], member) for name, member in members_of(value).items()]
    attributes = getattr(value, "__dict__", {})
    if isinstance(value, torch.nn.Module):
        tables = value._parameters, value._buffers, value._modules
        hidden = _MODULE_TABLES | {name for name in attributes if name.startswith("_") and is_library(type(value))}
        held = [*(item for item in attributes.items() if item[0] not in hidden)]
        return [(None, type(value)), *held, *(item for table in tables for item in table.items())]
    if package_of(type(value)) in _TRUSTED_PACKAGES:
        return []
    return [(None, type(value)), *attributes.items()]


def _variables_of(function: types.FunctionType) -> list[tuple[str | None, Any]]:
    code, names = function.__code__, names_in(function.__code__)
    parameters = reversed(code.co_varnames[: code.co_argcount])
    variables: list[tuple[str | None, Any]] = [
        *closure_of(function).items(),
        *((name, function.__globals__.get(name)) for name in names.globals),
        *zip(parameters, reversed(function.__defaults__ or ()), strict=False),
        *(function.__kwdefaults__ or {}).items(),
    ]
    imported = [value for _, value in variables if isinstance(value, types.ModuleType)]
    settings = [vars(module) for module in imported if module.__name__.partition(".")[0] not in _LIBRARIES]
    return variables + [
        (name, namespace[name]) for namespace in settings for name in names.attributes if name in namespace
    ]
