"""Against results that benchmarks/kvpress_peer/record_fixtures.py recorded from kvpress."""

import json

import pytest
import torch
from oracle_model import NEXT_TOKEN, PROMPT, oracle_model
from support import FIXTURES, kept_positions

import kvfold

RECORDED = json.loads((FIXTURES / "kvpress.json").read_text())


@pytest.fixture(scope="module")
def model():
    return oracle_model()


def prefilled(model, recipe):
    cache = kvfold.Cache(model, recipe)
    cache.prefill(PROMPT)
    return cache


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", RECORDED["kept"])
def test_kept_sets_equal_those_of_kvpress(model, recipe, kernel):
    expected = [
        [[position for position in range(PROMPT.shape[1]) if int(bits, 16) >> position & 1] for bits in layer]
        for layer in RECORDED["kept"][recipe]
    ]
    assert kept_positions(prefilled(model, recipe)) == expected


def test_the_sums_of_h2o_are_observed_attention_before_its_division(model, kernel):
    totals = prefilled(model, "h2o(keep=1)").state.kv_cache.groups[0].totals.totals[-1]
    expected = torch.tensor(RECORDED["observed_attention_of_the_last_head"])
    torch.testing.assert_close((totals / torch.arange(320, 0, -1))[::4], expected, rtol=1e-3, atol=1e-7)


def test_streaming_gives_the_logits_of_rerotated_keys(model):
    logits = model(NEXT_TOKEN, cache=prefilled(model, "streaming(keep=0.25)")).logits[0, 0, :32]
    torch.testing.assert_close(logits, torch.tensor(RECORDED["logits_after_rerotation"]), atol=2e-4, rtol=0)
