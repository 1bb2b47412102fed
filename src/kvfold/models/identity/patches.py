"""Digests of what users have changed in a model beside its weights: hooks, code, attributes and frequencies."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from transformers import PreTrainedModel

from kvfold.models.identity.digests import digest_json
from kvfold.models.identity.edits import find_edits
from kvfold.models.identity.user_code import describe_values, is_foreign
from kvfold.models.probe import find_models


def describe_patches(model: torch.nn.Module, *, with_values: bool = True) -> tuple[str, str]:
    """Return a digest of the hooks' and edits' code and places, and one that also covers the values they refer to.

    Both are empty for a stock model, and are the same in every process that patches it in the same way.
    """
    return _digests(model, with_hooks=True, with_values=with_values)


def edits_of(model: torch.nn.Module) -> str:
    """Return a digest of the edits, without hooks or the values that code refers to. It is empty for a stock model."""
    return _digests(model, with_hooks=False, with_values=False)[0]


def _digests(model: torch.nn.Module, *, with_hooks: bool, with_values: bool) -> tuple[str, str]:
    whole = model if isinstance(model, PreTrainedModel) else find_models(model)[0]
    modules = dict(whole.named_modules())
    edits = find_edits(whole, modules)
    for place, hook in _foreign_hooks(modules) if with_hooks else ():
        edits.add_code(place, hook)
    if not edits.facts:
        return "", ""
    code = digest_json(edits.facts)
    return code, digest_json([code, describe_values(edits.roots, modules)]) if with_values else code


def _foreign_hooks(modules: dict[str, torch.nn.Module]) -> Iterator[tuple[str, Callable[..., Any]]]:
    everywhere = torch.nn.modules.module
    tables = [("pre", everywhere._global_forward_pre_hooks), ("post", everywhere._global_forward_hooks)]
    for name, module in modules.items():
        if module._forward_pre_hooks or module._forward_hooks:
            # What the outermost pre-hooks do to the inputs, a cache sees for itself.
            tables += [
                (f"{name}:pre", module._forward_pre_hooks if name else {}),
                (f"{name}:post", module._forward_hooks),
            ]
    for place, hooks in tables:
        yield from ((place, hook) for hook in hooks.values() if is_foreign(hook))
