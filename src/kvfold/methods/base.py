"""The base of everything that a recipe can name, and the registry of those names."""

import dataclasses
import math
import numbers
import re
import typing
from typing import Any, ClassVar

from kvfold.utils.errors import RecipeError

METHODS_BY_NAME: dict[str, type["Method"]] = {}

_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "a word"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Method:
    """A frozen dataclass whose fields are its options. A subclass that sets `name` can be used in recipes."""

    name: ClassVar[str]
    axis: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "name" not in vars(cls):
            return
        if not re.fullmatch(r"[a-z_][a-z0-9_]*", cls.name):
            raise RecipeError(f"{cls.name!r} cannot name a part. Use lower-case letters, digits and underscores.")
        if cls.name in METHODS_BY_NAME and METHODS_BY_NAME[cls.name].__module__.startswith("kvfold."):
            raise RecipeError(f"kvfold already has a part named '{cls.name}'. Choose another name.")
        METHODS_BY_NAME[cls.name] = cls

    def __post_init__(self) -> None:
        hints = typing.get_type_hints(type(self))
        for field in dataclasses.fields(self):
            object.__setattr__(self, field.name, self._typed(field.name, hints[field.name]))
        self.check()

    def check(self) -> None:
        """Raises `RecipeError` for options that cannot work. Their types are already right."""

    @property
    def calibrated_as(self) -> str | None:
        """If it needs calibration: its name there, with the options that the fit depends on."""
        return None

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

    def _require(self, option: str, holds: bool, expected: str) -> None:
        if not holds:
            raise RecipeError(f"{self.name}: {option} must be {expected}, not {getattr(self, option)!r}.")

    def _text(self, option: str) -> str:
        return str(getattr(self, option)).lower()

    def __str__(self) -> str:
        return self._written(with_defaults=False)

    def _written(self, *, with_defaults: bool) -> str:
        options = [
            f"{field.name}={self._text(field.name)}"
            for field in dataclasses.fields(self)
            if getattr(self, field.name) != field.default or (with_defaults and field.default is not None)
        ]
        return f"{self.name}({', '.join(options)})" if options else self.name
