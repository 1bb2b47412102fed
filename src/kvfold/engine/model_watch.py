"""Notices when the caller changes the model of a live engine."""

import enum
import operator

import torch
from torch.utils.hooks import RemovableHandle

from kvfold.models.identity.fingerprint import identify
from kvfold.models.native.snapshot import hook_tables
from kvfold.models.weights.narrow_weight import NarrowWeight, stored

_version_of = operator.attrgetter("_version")
_adapter_of = operator.attrgetter("active_adapters", "disable_adapters")


def _process_counters() -> tuple[int, int]:
    return RemovableHandle.next_id, NarrowWeight.conversions


class Change(enum.Enum):
    NONE = enum.auto()
    UNDONE = enum.auto()
    """The model is as it was, but a pass may have run while it was not."""
    HOOK_STATE = enum.auto()
    """Only values that a hook refers to have changed. Some hooks change them in every pass."""
    MODEL = enum.auto()


class ModelWatch:
    """Hashing the weights takes as long as a decode step, so most steps only compare a few counters."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._collect()
        self.identity = identify(model)

    def _collect(self) -> None:
        modules = list(self._model.modules())
        self._weights = [weight for weight in map(stored, self._model.parameters()) if not weight.is_inference()]
        self._narrow = [weight for weight in self._model.parameters() if isinstance(weight, NarrowWeight)]
        self._hooks = [table for module in modules for table in hook_tables(module)]
        self._used_hooks = [*filter(None, self._hooks)]
        self._adapters = [module for module in modules if hasattr(type(module), "adapter_layer_names")]
        self._process_counters = _process_counters()
        self._counters = self._read_counters()

    def _read_counters(self) -> object:
        if (current := _process_counters()) != self._process_counters:  # which may have been for another model
            self._process_counters, self._used_hooks = current, [*filter(None, self._hooks)]
            self._narrow = [weight for weight in self._narrow if isinstance(weight, NarrowWeight)]
        versions, hooks = sum(map(_version_of, self._weights)), sum(map(len, self._used_hooks))
        return versions, hooks, len(self._narrow), [*map(_adapter_of, self._adapters)]

    def check(self, *, is_thorough: bool) -> Change:
        """Return what has changed since the last call. Unless `is_thorough`, it misses what bypasses the counters."""
        was_touched = self._read_counters() != self._counters
        if not (was_touched or is_thorough):
            return Change.NONE
        if was_touched:
            self._collect()
        before, self.identity = self.identity, identify(self._model)
        if (before.content, before.patch_code) != (self.identity.content, self.identity.patch_code):
            self._collect()
            return Change.MODEL
        if before != self.identity:
            return Change.HOOK_STATE
        return Change.UNDONE if was_touched else Change.NONE
