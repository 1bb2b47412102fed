import itertools

import pytest
import torch
from compression_support import kl
from serving_support import assert_no_page_has_leaked, prompts_of, stock_reply
from support import build_model, feed, generate, kept_positions, left_padded, tokens

import kvfold
from kvfold import Cache, Engine
from kvfold.formats import Auto

EVICTING = Auto(disk=False).levels[-1]


def levels_through(model, cache, ids, step):
    levels, logits = [], []
    for piece in ids.split(step, dim=1):
        logits.append(feed(model, cache, piece, step))
        levels.append(cache.stats().recipe)
        assert cache.stats().peak_bytes <= cache.max_bytes
    return levels, torch.cat(logits, dim=1)


@pytest.mark.parametrize(("disk", "family"), [(True, "llama"), (False, "llama"), (True, "gemma3_text")])
def test_auto_downgrades_in_order_and_stays_within_the_cap(disk, family):
    model, ids = build_model(family, max_position_embeddings=8192, head_dim=64), tokens(1, 4000)
    cache = Cache(model, Auto(disk=disk), "350KiB" if family == "llama" else "250KiB")
    levels, logits = levels_through(model, cache, ids, 50)
    seen = [name for name, _ in itertools.groupby(levels)]
    assert seen == list(Auto(disk=disk).levels[: len(seen)])
    assert len(seen) >= 4
    assert (cache.stats().offloaded_bytes > 0, str(cache.recipe)) == (disk, str(Auto(disk=disk)))

    expected, exact = feed(model, Cache(model), ids, 4000), 50 * levels.count("exact")
    torch.testing.assert_close(logits[:, :exact], expected[:, :exact], atol=1e-4, rtol=0)
    kept = 4000 - 50 * levels.count(EVICTING)
    plain = feed(model, Cache(model, "q4"), ids[:, :kept], 50)
    assert kl(expected[:, :kept], logits[:, :kept]) < 1.3 * kl(expected[:, :kept], plain)


def test_auto_leaves_a_level_only_when_that_is_full():
    model, ids = build_model("llama"), tokens(1, 400)
    held = levels_through(model, Cache(model, "auto", "200KiB"), ids, 1)[0].count("exact")
    feed(model, exact := Cache(model, "exact", "200KiB"), ids[:, :held], held)
    with pytest.raises(kvfold.CacheFullError):
        feed(model, exact, ids[:, :1], 1)


def test_a_long_prompt_is_packed_once_at_the_level_that_it_needs():
    model, ids = build_model("llama"), tokens(1, 1000)
    caches = Cache(model, "auto", "220KiB"), Cache(model, "q4")
    for cache in caches:
        cache.prefill(ids[:, :-1], chunk_size=100)
    assert torch.equal(*(feed(model, cache, ids[:, -1:], 1) for cache in caches))
    caches[0].reset()
    assert caches[0].stats().recipe == "exact"


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
def test_padding_hidden_tokens_and_forks_survive_a_downgrade(family):
    model, (ids, mask) = build_model(family), left_padded([300, 170])
    cache = Cache(model, "auto", "1GiB")
    with torch.no_grad():
        model(ids[:, :290], attention_mask=mask[:, :290], cache=cache)
        mask[0, 200:220] = 0
        model(ids[:, 290:295], attention_mask=mask[:, :295], cache=cache)
        before = cache.fork()
        cache.max_bytes = cache.stats().bytes - 1
        logits, expected = (model(ids[:, 295:], attention_mask=mask, cache=kv).logits for kv in (cache, before))
    assert (cache.stats().recipe, before.stats().recipe) == ("f16", "exact")
    assert kept_positions(cache) == kept_positions(before)
    assert kl(expected, logits) < 1e-3


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_generate_crosses_a_level(options):
    model = build_model("llama")
    cache = Cache(model, "auto", "230KiB")
    assert generate(model, tokens(1, 100), new=110, cache=cache, **options).sequences.shape == (1, 210)
    assert cache.stats().recipe == "f16"
    assert cache.stats().peak_bytes <= cache.max_bytes


def test_a_saved_cache_goes_on_from_its_level(tmp_path):
    model, ids = build_model("llama"), tokens(1, 1500)
    feed(model, cache := Cache(model, "auto(disk=false)", "200KiB"), ids[:, :400], 100)
    cache.save(tmp_path / "cache")
    loaded = Cache.load(model, tmp_path / "cache")
    assert (loaded.recipe, loaded.stats().recipe) == (cache.recipe, "q8")
    assert torch.equal(*(feed(model, kv, ids[:, 400:], 100) for kv in (cache, loaded)))
    assert loaded.stats().recipe == EVICTING


@pytest.mark.parametrize("disk", [True, False])
def test_a_saved_cache_downgrades_into_a_smaller_cap(tmp_path, disk):
    model, ids = build_model("llama"), tokens(1, 1010)
    (cache := Cache(model, Auto(disk=disk), "8MiB")).prefill(ids[:, :1000])
    cache.save(tmp_path / "cache")
    loaded = Cache.load(model, tmp_path / "cache", max_bytes="260KiB")
    assert (loaded.stats().recipe, loaded.get_seq_length()) == ("q4", 1000)
    assert kl(*(feed(model, kv, ids[:, 1000:], 1) for kv in (cache, loaded))) < 0.01
    assert loaded.stats().peak_bytes <= loaded.max_bytes


@pytest.mark.parametrize("disk", [True, False])
def test_the_size_that_a_refusal_names_works(disk):
    model, ids = build_model("llama"), tokens(1, 2000)
    with pytest.raises(kvfold.CacheFullError, match="At its smallest") as refusal:
        Cache(model, Auto(disk=disk), 1000).prefill(ids)
    named = int(str(refusal.value).partition(" bytes)")[0].rpartition("(")[2].replace(",", ""))
    Cache(model, Auto(disk=disk), named).prefill(ids)
    with pytest.raises(kvfold.CacheFullError):
        Cache(model, Auto(disk=disk), named - 1).prefill(ids)


def test_the_store_takes_only_what_was_packed_once():
    model, ids = build_model("llama"), tokens(1, 900)
    with kvfold.Store(ram="10MiB") as store:
        feed(model, downgraded := Cache(model, "auto", "220KiB"), ids, 100)
        store.put(downgraded, ids)
        cache = store.open(model, "auto", ids, max_bytes="220KiB")
        assert cache.get_seq_length() == 0
        cache.prefill(ids)
        store.put(cache, ids)
        opened = store.open(model, "auto", ids, max_bytes="220KiB")
        assert (opened.get_seq_length(), opened.stats().recipe) == (899, "q4")


def test_what_auto_refuses(run, model_folder):
    model = build_model("llama")
    with pytest.raises(kvfold.RecipeError, match="needs a size"):
        Cache(model, "auto")
    with pytest.raises(kvfold.RecipeError, match="does not go with recall"):
        Cache(model, "auto+recall", "1MiB")
    with pytest.raises(kvfold.CacheFullError, match="past max_bytes"):
        Cache(model, "auto", 1000).prefill(tokens(1, 10))
    with pytest.raises(kvfold.InputError, match="could not read back"):
        Engine(model, "auto", preemption="swap")
    assert "--max-bytes" in run("generate", model_folder, "--prompt", "Hi", "--recipe", "auto")[2]


@pytest.mark.parametrize("disk", [True, False])
def test_an_engine_follows_its_load(disk):
    model, levels = build_model("llama", max_position_embeddings=8192), []
    with Engine(model, Auto(disk=disk), kv_memory="600KiB") as engine:
        core = engine.loop.core
        core.on_batch = lambda batch: levels.append(str(core.memory.kv_manager.recipe))

        def levels_for(lengths, new):
            levels.clear()
            outputs = engine.generate(prompts_of(*lengths, seed=len(lengths)), max_tokens=new, temperature=0)
            assert [len(output.token_ids) for output in outputs] == [new] * len(lengths)
            return outputs, [name for name, _ in itertools.groupby(levels)]

        assert levels_for([50] * 4, 90)[1] == ["exact", "f16"]
        assert (engine.stats().peak_running, sum(engine.stats().preemptions.values())) == (4, 0)
        assert levels_for([200] * 12, 5)[1][0] == "q4"
        assert levels_for([4500], 5)[1][0].startswith("recall" if disk else "keydiff")
        outputs, seen = levels_for([50, 60], 10)
        assert (seen, outputs[0].token_ids) == (["exact"], stock_reply(model, prompts_of(50, seed=2)[0], 10))
        assert (engine.stats().recipe, engine.recipe.format) == ("exact", Auto(disk=disk))
        assert engine.stats().peak_bytes <= engine.stats().kv_memory
        assert_no_page_has_leaked(engine)
