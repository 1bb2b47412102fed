"""`minference`'s search: for each head, the pattern whose output is nearest to that of dense attention."""

from collections import defaultdict
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from kvfold.kernels.backend import SparseAttend
from kvfold.kernels.choice import choose_kernel, kernel_for
from kvfold.methods.attention.readers.base import Step
from kvfold.methods.attention.readers.minference import PATTERNS, MInferenceReader
from kvfold.methods.calibration.study import CalibrationContext, Fit, Progress, counted
from kvfold.methods.recipe import Recipe
from kvfold.paging.group_cache import GroupCache
from kvfold.paging.pool import Pool

_PASSAGES = 3
_BUDGET_SHARE = 8  # of a passage, as the default budget is of a long prompt
_LEAST_BUDGET = 32


def fit_minference(study: CalibrationContext, recipe: Recipe, progress: Progress) -> Fit:
    length = study.passages.shape[1]
    sequences, budget = np.array([[0, 0, length]]), max(length // _BUDGET_SHARE, _LEAST_BUDGET)
    errors: dict[int, list[Tensor]] = defaultdict(list)
    for passage in counted(study.some(_PASSAGES), progress, 0, 1):
        for call, inputs in study.trace(passage):
            shape = study.spec.layers[call.layer]
            layouts = Recipe().layouts(shape.head)
            heads = GroupCache(Pool(shape.device), layouts, sequences=1, layers=1, kv_heads=shape.kv_heads)
            kernel = kernel_for(choose_kernel(shape.device), layouts, recipe, is_sparse=True)
            attend = cast(SparseAttend, kernel.prepare(heads.plan(sequences)))
            options: dict[str, Any] = {"scale": call.scale, "softcap": call.softcap, "sink_logits": call.sink_logits}
            dense, found = attend(0, *inputs, **options)[0], []
            for pattern in range(len(PATTERNS)):
                reader = MInferenceReader(budget, {0: [pattern] * dense.shape[2]})
                sparse = reader.wrap(attend, Step(heads, [0], sequences, sequences[:, 2]))(0, *inputs, **options)[0]
                found.append((sparse - dense).square().sum((0, 1, 3)))
            errors[call.layer].append(torch.stack(found))
    return {layer: {"patterns": torch.stack(own).sum(0).argmin(0)} for layer, own in errors.items()}
