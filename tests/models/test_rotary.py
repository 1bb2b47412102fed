import pytest
import torch
from support import build_model, tokens
from transformers import DynamicCache

import kvfold
from kvfold.models.rotary import find_rotaries

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"rope_parameters": YARN}),
        ("gemma3_text", {}),
        ("gpt_oss", {}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("cohere", {}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
    ],
)
@torch.no_grad()
def test_moved_keys_are_those_that_the_model_makes_at_the_new_positions(family, settings):
    model, positions = build_model(family, **settings), torch.arange(20)[None]
    near, far = (model(tokens(1, 20), position_ids=positions + shift, cache=DynamicCache()).cache for shift in (0, 700))
    rotaries = find_rotaries(model)
    assert list(rotaries) == [0, 1]
    for layer, rotary in rotaries.items():
        unrotated = rotary.unrotate(near.layers[layer].keys, positions)
        torch.testing.assert_close(rotary.rotate(unrotated, positions + 700), far.layers[layer].keys, atol=2e-3, rtol=0)


def test_a_long_move_loses_nothing():
    rotary, keys = find_rotaries(build_model("llama", torch.bfloat16))[0], torch.randn(5, 32)
    there = rotary.rotate(keys, torch.tensor(10**8 + 1))
    torch.testing.assert_close(rotary.unrotate(there, torch.tensor(10**8)), rotary.rotate(keys, torch.tensor(1)))


def test_learned_positions_are_refused():
    with pytest.raises(kvfold.UnsupportedModelError, match="rotary embedding"):
        find_rotaries(build_model("gpt2"))
