"""Offloading loses nothing: the stock model, or the same recipe in memory, is the oracle."""

import concurrent.futures

import numpy as np
import pytest
import torch
from support import FAMILIES, assert_same_generation, feed, generate, kept_positions, left_padded, model_pair, tokens

import kvfold
from kvfold.kernels.offload import backend

PLACEMENTS = ["offload(resident=0)", "offload(resident=400KiB)", "offload(near=true)"]
PIECES = [300, *[1] * 24, 200, 3, *[1] * 70]
UNGROUPED = {"num_key_value_heads": 4}


def assert_same_logits(model, cache, other, pieces=PIECES, atol=1e-4):
    ids = tokens(1, sum(pieces))
    torch.testing.assert_close(feed(model, cache, ids, pieces), feed(model, other, ids, pieces), atol=atol, rtol=0)
    assert cache.stats().offloaded_bytes > 0


@pytest.mark.sampled
@pytest.mark.parametrize("placement", ["offload(resident=0)", "offload(near=true)"])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_gives_the_stock_logits(family, placement):
    model, stock = model_pair(family)
    ids, mask = left_padded([330, 70, 2])
    cache = kvfold.Cache(model, placement)
    output = generate(model, ids, mask, new=20, cache=cache, prefill_chunk_size=128)
    assert_same_generation(output, generate(stock, ids, mask, new=20))
    assert cache.stats().offloaded_bytes > 0


@pytest.mark.sampled
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_every_kernel_with_two_directories(kernel, placement, tmp_path):
    model, _ = model_pair("gemma2")
    cache = kvfold.Cache(model, placement.replace("400", "200"), spill_dirs=[tmp_path / "a", tmp_path / "b"])
    assert_same_logits(model, cache, kvfold.Cache(model), [300, 1, 1, 200, 3, *[1] * 12])
    assert len(cache.state.kv_cache.groups[1].keys.pool.offload_segments) == 2


@pytest.mark.sampled
@pytest.mark.parametrize("placement", ["offload(resident=0)", "offload(near=true)"])
@pytest.mark.parametrize("stored_as", ["q8", "q4", "q2", "kivi(group=16, residual=48)"])
def test_a_format_gives_what_it_gives_in_memory(stored_as, placement):
    # One layer, so that rounding in attention cannot tip a later layer's codes.
    model, _ = model_pair("llama", num_hidden_layers=1)
    cache = kvfold.Cache(model, f"{placement}+{stored_as}")
    assert_same_logits(model, cache, kvfold.Cache(model, stored_as), atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("placement", ["offload(resident=0)", "offload(near=true)"])
def test_half_precision(placement, dtype):
    model, _ = model_pair("llama", dtype)
    assert_same_logits(model, kvfold.Cache(model, placement), kvfold.Cache(model), [200, 1, 1, 30], atol=0.1)


@pytest.mark.sampled
@pytest.mark.parametrize("stored_as", ["exact", "q4", "kivi(group=16, residual=32)"])
@pytest.mark.parametrize("scorer", ["streaming(budget=200)", "h2o(budget=200)+adakv", "keydiff(keep=0.6)"])
def test_a_scorer_keeps_the_same_tokens(scorer, stored_as):
    model, _ = model_pair("llama", num_hidden_layers=1)
    cache, other = (kvfold.Cache(model, f"{scorer}+{stored_as}{more}") for more in ("+offload(resident=0)", ""))
    assert_same_logits(model, cache, other, atol=1e-3)
    assert kept_positions(cache) == kept_positions(other)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_resident_holds_with_a_cache_ten_times_as_large(family):
    model, stock = model_pair(family, max_position_embeddings=7000)
    cache, ids = kvfold.Cache(model, "offload(resident=300KiB)"), tokens(1, 6400)
    logits = feed(model, cache, ids, [*[1000] * 6, 330, *[1] * 70])
    stats = cache.stats()
    assert 190 << 10 < stats.bytes <= stats.peak_bytes <= 300 << 10
    assert stats.offloaded_bytes > 10 * (300 << 10)
    assert cache.state.kv_cache.groups[0].keys.pool.used_bytes < stats.bytes
    torch.testing.assert_close(logits, feed(stock, None, ids, 6400), atol=1e-4, rtol=0)


def test_with_a_buffer_that_holds_a_block_no_bit_differs():
    model, _ = model_pair("llama", num_hidden_layers=3, num_attention_heads=32, num_key_value_heads=32)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        caches = (kvfold.Cache(model, recipe) for recipe in ("offload(resident=9MiB)", "exact"))
        assert_same_logits(model, *caches, [1200, 100, 1, 1, 1], atol=0)
    finally:
        torch.set_num_threads(threads)


def test_a_cache_that_fits_opens_no_file():
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, "offload")
    feed(model, cache, tokens(1, 500), 500)
    assert cache.stats().offloaded_bytes == 0
    assert not cache.state.kv_cache.groups[0].keys.pool.offload_segments


def test_max_bytes_lowers_resident_also_later():
    model, _ = model_pair("llama")
    cache, other = kvfold.Cache(model, "offload", max_bytes="500KiB"), kvfold.Cache(model)
    assert_same_logits(model, cache, other)
    assert 250 << 10 < cache.stats().peak_bytes <= 500 << 10
    cache.max_bytes = "250KiB"
    assert_same_logits(model, cache, other, [1])
    assert cache.stats().bytes <= 250 << 10


@pytest.mark.sampled
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"prompt_lookup_num_tokens": 4}, {"do_sample": True}])
@pytest.mark.parametrize("placement", [*PLACEMENTS, "offload(near=true, xcache=true)"])
def test_ways_of_decoding(placement, options):
    model, stock = model_pair("llama", **UNGROUPED)
    ids = tokens(1, 125).repeat(1, 2)
    output = generate(model, ids, new=30, cache=kvfold.Cache(model, placement), **options)
    assert_same_generation(output, generate(stock, ids, new=30, **options))


@pytest.mark.parametrize("placement", [*PLACEMENTS, "offload(near=true, xcache=1)"])
def test_a_later_turn_that_hides_spilled_tokens(placement):
    model, stock = model_pair("llama", **UNGROUPED)
    ids, mask = left_padded([400, 300])
    cache = kvfold.Cache(model, placement)
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    with torch.no_grad():
        other = stock(ids[:, :380], attention_mask=mask[:, :380], position_ids=positions[:, :380]).past_key_values
        cache.prefill(ids[:, :380], mask[:, :380])
        mask[0, 100:140] = mask[1, 300:380] = 0
        inputs = {"input_ids": ids[:, 380:], "attention_mask": mask, "position_ids": positions[:, 380:]}
        torch.testing.assert_close(
            model(**inputs, cache=cache).logits, stock(**inputs, cache=other).logits, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_forks_in_threads_share_a_file_and_free_their_part(placement):
    model, stock = model_pair("llama")
    document, ids = kvfold.Cache(model, placement), tokens(1, 500)
    document.prefill(ids)
    pool = document.state.kv_cache.groups[0].keys.pool
    used = [slab.used for slab in pool.offload_segments[0].sides]

    def ask(seed):
        question = tokens(1, 150, seed=seed)
        logits = feed(model, document.fork(), question, [100, *[1] * 50])
        return logits, feed(stock, None, torch.cat([ids, question], 1), 650)[:, 500:]

    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for logits, expected in threads.map(ask, range(1, 7)):
            torch.testing.assert_close(logits, expected, atol=1e-4, rtol=0)
    assert [slab.used for slab in pool.offload_segments[0].sides] == used


def test_beams_write_a_shared_page_once():
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, "offload")
    cache.prefill(tokens(1, 641))
    cache.batch_repeat_interleave(3)
    cache.max_bytes = "300KiB"
    feed(model, cache, tokens(3, 1), 1)
    assert cache.stats().offloaded_bytes == 640 * 4 * 2 * 32 * 4


@pytest.mark.parametrize("recipe", ["offload(resident=0)", "offload(resident=0)+q4", "recall(top=2000)+q8"])
def test_an_accelerators_ram_fills_before_its_files(recipe, monkeypatch):
    monkeypatch.setenv("KVFOLD_KERNEL", "reference")
    model, _ = model_pair("llama")
    other = kvfold.Cache(model, recipe)
    monkeypatch.setattr(backend, "host_bytes_for", lambda device: 40_000)
    cache = kvfold.Cache(model, recipe)
    assert_same_logits(model, cache, other, [400, 100, 1, 1], atol=0)
    assert [
        offload_segment.backing.place for offload_segment in cache.state.kv_cache.groups[0].keys.pool.offload_segments
    ] == ["host", "file"]


def test_a_full_offload_segment_is_followed_by_another(monkeypatch):
    monkeypatch.setattr(backend, "_FIRST_FILE_BLOCKS", 3)
    model, _ = model_pair("llama")
    for placement in ("offload(resident=0)", "offload(near=true)"):
        cache = kvfold.Cache(model, placement)
        assert_same_logits(model, cache, kvfold.Cache(model))
        assert len(cache.state.kv_cache.groups[0].keys.pool.offload_segments) > 2


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("seed", range(30))
def test_random_use_stays_within_max_bytes_and_leaks_nothing(seed):
    random = np.random.default_rng(seed)
    model, _ = model_pair(["llama", "mistral", "gemma2"][seed % 3])
    placement = [
        "offload",
        "recall(top=9)",
        "quest(top=32, dense_layers=1)+offload",
        "recall(top=9, reuse=true)",
        "quest(top=32)",
    ]
    stored_as = random.choice(["exact", "q4", "q2(recent=5)", *["kivi(group=16, residual=64)"] * (seed % 5 != 3)])
    scorer = random.choice(["", "", "+h2o(budget=150)+adakv"])
    cache, rows = kvfold.Cache(model, f"{placement[seed % 5]}+{stored_as}{scorer}"), 1
    cache.prefill(tokens(1, 2))
    pool = cache.state.kv_cache.groups[0].keys.pool
    for _ in range(40):
        action, before = random.random(), cache.stats()
        cache.max_bytes = None
        if action < 0.1:
            cache.batch_select_indices(
                random.integers(rows, size=(rows := int(random.integers(1, 4)))) % cache.batch_size
            )
        elif action < 0.2 and seed % 3 == 0 and not scorer:
            cache.crop(-int(random.integers(min(before.tokens_seen, 150))))
        else:
            cache.max_bytes = int(before.bytes * random.uniform(0.9, 1.6)) + 50_000
            try:
                feed(model, cache, tokens(rows, count := int(random.choice([1, 1, 1, 20, 90]))), count)
                assert cache.stats().bytes <= cache.max_bytes
            except kvfold.CacheFullError:
                assert cache.stats() == before
    cache.reset()
    assert not any(slab.used for slab in pool.slabs if slab)
