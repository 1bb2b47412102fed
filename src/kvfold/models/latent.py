"""What kvfold needs of an attention module that caches a latent, as DeepSeek's does."""

import torch
from torch import Tensor

from kvfold.models.hf_attention import AttentionCall
from kvfold.utils.errors import UnsupportedModelError

_TOLERANCE = 0.03  # which leaves room for bfloat16


@torch.no_grad()
def up_projections(module: torch.nn.Module, rank: int, heads: int, nope_head_dim: int) -> tuple[Tensor, Tensor]:
    """Return the key and value up-projections [heads, head_dim, rank]. For a plain layer they view its weight."""
    layer = module.get_submodule("kv_b_proj")
    if type(layer) is torch.nn.Linear and type(layer.weight.data) is Tensor and not layer.weight.is_meta:
        weight = layer.weight.detach()
    else:  # quantised, or with an adapter
        like = next(parameter for parameter in module.parameters() if parameter.is_floating_point())
        weight = layer(torch.eye(rank, dtype=like.dtype, device=like.device)).T.contiguous()
    keys, values = weight.view(heads, -1, rank).tensor_split([nope_head_dim], dim=1)
    return keys, values


def check_absorbable(call: AttentionCall) -> None:
    """Refuse a module whose keys and values are not a linear map of its latent plus its rotary key."""
    assert call.expanded is not None
    heads, query_dim, latent = call.queries.shape[1], call.queries.shape[-1], call.values.float()
    ups = up_projections(call.module, latent.shape[-1], heads, query_dim - call.keys.shape[-1])
    plain, values = (latent @ up.float().mT for up in ups)
    keys = torch.cat([plain, call.keys.float().expand(-1, heads, -1, -1)], dim=-1)
    for actual, expected in zip((keys, values), call.expanded, strict=True):
        if actual.shape != expected.shape or (actual - expected).norm() > _TOLERANCE * expected.float().norm():
            raise UnsupportedModelError("its latent attention cannot be absorbed into the queries")
