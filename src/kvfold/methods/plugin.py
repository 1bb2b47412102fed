"""`Plugin`: a class that users choose by its name, as `name` or `name(key=value, ...)`."""

import dataclasses
import functools
import importlib
import math
import numbers
import os
import re
import runpy
import typing
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from kvfold.utils.errors import InputError, RecipeError, suggest
from kvfold.utils.options import parse_options, split_call

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a word"}


@dataclass(frozen=True, kw_only=True)
class Plugin:
    """A frozen dataclass whose fields are its options. A subclass that sets `name` registers itself."""

    name: ClassVar[str]
    registry: ClassVar[dict[str, Any]]
    noun: ClassVar[str]
    """What messages call a member of the registry."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in vars(cls):
            return
        if not re.fullmatch(r"[a-z_][a-z0-9_]*", cls.name):
            raise RecipeError(f"{cls.name!r} cannot name a {cls.noun}. Use lower-case letters, digits and underscores.")
        if cls.name in cls.registry and cls.registry[cls.name].is_built_in():
            raise RecipeError(f"kvfold already has a {cls.noun} named '{cls.name}'. Choose another name.")
        cls.registry[cls.name] = cls

    @classmethod
    def is_built_in(cls) -> bool:
        return cls.__module__.startswith("kvfold.")

    @classmethod
    def parse(cls, text: str) -> Self:
        """Return the member of this class's registry that `text` names. An unknown name loads `KVFOLD_PLUGINS`."""
        if not (call := split_call(text)):
            raise RecipeError(f"Cannot read {text!r}. Write a {cls.noun} as name or name(key=value, ...).")
        name, arguments = call
        if name not in cls.registry:
            for plugin in filter(None, map(str.strip, os.environ.get("KVFOLD_PLUGINS", "").split(","))):
                _load_plugin(plugin)
        if name not in cls.registry:
            raise RecipeError(f"Unknown {cls.noun} '{name}'. {suggest(name, cls.registry)}")
        chosen: type[Self] = cls.registry[name]
        options = [field.name for field in dataclasses.fields(chosen)]
        return chosen(**parse_options(name, arguments, options, RecipeError))

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, self._typed(field.name, hints[field.name]))
        self.check()

    def _typed(self, option: str, hint: Any) -> object:
        value = getattr(self, option)
        allowed = typing.get_args(hint) or (hint,)
        if not isinstance(value, bool):
            if int in allowed and isinstance(value, numbers.Integral):
                return int(value)
            if float in allowed and isinstance(value, numbers.Real) and math.isfinite(value):
                return float(value)
        if type(value) in allowed and not isinstance(value, float):
            return value
        raise RecipeError(f"{self.name}: {option} must be {_TYPE_NAMES[allowed[0]]}, not {value!r}.")

    def check(self) -> None:
        """Raise RecipeError for options that cannot work. Their types are already right."""

    def require(self, option: str, holds: bool, expected: str) -> None:
        """Raise a RecipeError which says that `option` must be `expected`, unless `holds`."""
        if not holds:
            raise RecipeError(f"{self.name}: {option} must be {expected}, not {getattr(self, option)!r}.")

    def to_string(self, *, with_defaults: bool = False) -> str:
        options = [
            f"{field.name}={self._option_string(field.name)}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default or (with_defaults and field.default is not None)
        ]
        return f"{self.name}({', '.join(options)})" if options else self.name

    def _option_string(self, option: str) -> str:
        return str(getattr(self, option)).lower()

    def __str__(self) -> str:
        return self.to_string()


@functools.cache
def _load_plugin(name: str) -> object:
    """Run a module or a `.py` file, whose classes register themselves."""
    try:
        return runpy.run_path(name) if name.endswith(".py") else importlib.import_module(name)
    except (ImportError, OSError, SyntaxError) as error:
        raise InputError(f"Cannot load '{name}', which KVFOLD_PLUGINS names: {error}") from error
