"""What a release stored with these methods keeps its meaning."""

import json
import shutil

import pytest
from samples import ATTENTION_RECIPES, SAMPLE_IDS, STORED_STAR, attention_model, sample_model
from support import FIXTURES

import kvfold

SAMPLES = FIXTURES / "v1/attention"


@pytest.mark.parametrize("name", ATTENTION_RECIPES)
def test_a_saved_cache_gives_the_logits_that_it_did(name):
    model, calibration = attention_model(name), None if name == "hybrid" else SAMPLES / "calibration.safetensors"
    cache = kvfold.Cache.load(model, SAMPLES / f"{name}.safetensors", calibration=calibration)
    expected = json.loads((SAMPLES / "logits.json").read_text())[name]
    assert model(SAMPLE_IDS[:, -1:], cache=cache).logits[0, -1].tolist() == pytest.approx(expected, abs=2e-4)


def test_the_blocks_of_star_are_found(tmp_path):
    with kvfold.Store(disk=shutil.copytree(SAMPLES / "store", tmp_path / "store")) as store:
        assert store.open(sample_model(), STORED_STAR, SAMPLE_IDS.repeat(1, 2)).get_seq_length() == 192
