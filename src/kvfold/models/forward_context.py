"""What the forward pass on this thread carries past transformers' own function signatures."""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

ModuleOverrides = dict[torch.nn.Module, Callable[..., Any]]
"""Replacements for modules' `forward`. Each is called with the stock `forward`, and then with its arguments."""

ModuleInputs = tuple[tuple[Any, ...], dict[str, Any]]


class OverridesSource(Protocol):
    def module_overrides(self) -> ModuleOverrides: ...


class ForwardContext(threading.local):
    """The decoder's hooks set `cache` for the length of a pass, and clear every field after it."""

    cache: OverridesSource | None = None
    overrides: ModuleOverrides | None = None
    """The cache's overrides, once the first overridable module has asked for them."""
    module_inputs: ModuleInputs | None = None
    """The inputs of the attention module that is running, if `inputs.py` listens to it."""
    latent: tuple[Callable[[], Any], int, Tensor, Tensor] | None = None
    """In latent attention: a weak reference to the cache, the layer, its latents and its rotary keys."""

    def clear(self) -> None:
        vars(self).clear()


forward_context = ForwardContext()
