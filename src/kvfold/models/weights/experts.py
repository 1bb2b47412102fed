"""Finds the modules in which transformers stacks the matrices of a layer's experts."""

from typing import Any

import torch

_STACKS = "gate_up_proj", "up_proj", "down_proj"


def expert_stacks(module: torch.nn.Module) -> dict[str, Any]:
    """Return a module's own parameters [experts, outputs, inputs], by name. Most modules have none.

    A few families, such as gpt-oss and Llama 4, hold [experts, inputs, outputs], which our kernels cannot multiply by.
    """
    if vars(module).get("is_transposed") is not False:  # which transformers' `use_experts_implementation` sets
        return {}
    return {name: weight for name, weight in module.named_parameters(recurse=False) if name in _STACKS}


def run_experts_one_by_one(model: torch.nn.Module) -> None:
    """Make the modules call `linear` on each chosen expert. By default they pass the whole stack to one operation."""
    for module in model.modules():
        if any(type(weight) is not torch.nn.Parameter for weight in expert_stacks(module).values()):
            vars(module)["config"]._experts_implementation = "eager"
