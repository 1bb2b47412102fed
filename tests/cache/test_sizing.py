"""The size model against the bytes of real caches. tests/tools/planning covers every method through `plan`."""

import pytest
import torch
from support import build_model, tokens

from kvfold import Cache, Recipe
from kvfold.cache.advice import config_of
from kvfold.cache.sizing import SizeModel
from kvfold.engine.kv_cache_manager import KVCacheManager
from kvfold.models.anatomy import layers_of
from kvfold.models.probe import describe

FORMATS = ["exact", "f16", "q8", "q4", "kivi"]
OTHERS = ["recall", "offload(resident=0)+q4", "offload(resident=200KiB)", "h2o(budget=200)+q4"]


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "deepseek_v3"])
def test_a_configuration_and_a_loaded_model_have_the_same_size_model(family):
    model = build_model(family)
    configured = SizeModel.of_layers(layers_of(config_of(model), "float32"), "float32")
    loaded = SizeModel.of_spec(describe(model))
    assert configured == loaded
    assert [group.layers for group in configured.groups] == [group.layers for group in loaded.groups]


@pytest.mark.parametrize("recipe", [*FORMATS, *OTHERS[:3]])
def test_the_size_after_a_prefill_is_exact(recipe):
    model = build_model("llama")
    size_model = SizeModel.of_spec(describe(model))
    for length in (2, 64, 65, 131, 700):
        cache = Cache(model, recipe)
        cache.prefill(tokens(1, length))
        stats, size = cache.stats(), size_model.size(Recipe.parse(recipe), length)
        assert (size.bytes, size.offloaded_bytes) == (stats.bytes, stats.offloaded_bytes), length
        assert size_model.bytes_16bit(length) == stats.bytes_16bit


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("recipe", ["exact", "q4", *OTHERS])
@torch.no_grad()
def test_a_cache_grows_to_its_length_within_most_bytes(family, recipe):
    model = build_model(family)
    cache = Cache(model, recipe, SizeModel.of_spec(describe(model)).most_bytes(Recipe.parse(recipe), 450))
    for ids in tokens(1, 450).split([300, 1, 1, 90, 57, 1], dim=1):
        model(ids, cache=cache)
    assert cache.get_seq_length() == 450


@pytest.mark.parametrize("recipe", FORMATS)
def test_an_engine_admits_by_the_size_models_bound(recipe):
    kv_manager = KVCacheManager(build_model("llama"), Recipe.parse(recipe), 512, None)
    for length in (2, 64, 65, 700):
        bound = kv_manager.size_model.most_bytes(kv_manager.recipe, length, in_engine=True)
        assert kv_manager.most_bytes(length - 1, 1) == bound
