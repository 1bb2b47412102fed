"""The sparse kernel, and `star`, `longformer` and `minference` against dense attention under masks built here."""

import numpy as np
import pytest
import torch
from attention_support import cache_of, fitted, masked_logits
from compression_support import attended
from support import KERNELS, append, attention64, decoded, feed, generate, make_group_cache, put, tokens

import kvfold
from kvfold.kernels.backend import Columns, Sparsity
from kvfold.methods.attention import minference
from kvfold.methods.attention.base import AttentionStep


def close(actual, expected, tolerance=2e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("seed", range(8))
def test_the_kernel_reads_what_the_pattern_lists(kernel, seed):
    random, group = np.random.default_rng(seed), 3
    lengths, count = random.integers(0, 200, 2), int(random.choice([1, 70, 150]))
    group_cache = make_group_cache(["exact", "q4", "q8"][seed % 3], kv_heads=2)
    append(group_cache, *([torch.randn(length, 32) for length in lengths] for _ in "kv"))
    queries, keys, values = (torch.randn(1, head_count, count, 32) for head_count in (2 * group, 2, 2))
    all_kv = [
        [torch.cat([decoded(side, head), new[0, head]]) for head in (0, 1)]
        for side, new in ((group_cache.keys, keys), (group_cache.values, values))
    ]
    first = (lengths[:, None] + np.arange(count) - random.integers(0, 90, (2, count))).clip(0)
    opening, dilation, asking = random.integers(0, 20, 2), int(random.integers(1, 4)), random.random(6) < 0.8
    blocks = random.random((6, 4, 24)) < 0.2 * (seed % 2)
    columns = min(lengths.min() + count, 20) * (seed % 4 > 1)
    indices = np.sort([random.choice(lengths[head // group] + count, columns, replace=False) for head in range(6)])
    picked = (torch.stack([side[head // group][indices[head]] for head in range(6)])[None] for side in all_kv)
    lists = blocks[None] if seed % 2 else None, Columns(indices[None], *picked) if indices.size else None
    sparsity = Sparsity(first[None], opening[None], dilation, asking[None], *lists)
    attend = kernel.prepare(group_cache.plan(np.array([[0, 0, count]])))
    output, _ = attend(0, queries, keys, values, scale=0.2, sparsity=sparsity)
    for head in range(6):
        kv_head, held = head // group, lengths[head // group]
        visible = torch.zeros(count, held + count, dtype=torch.bool)
        for token, position in enumerate(range(held, held + count)):
            tile, before = position // 64 - held // 64, np.arange(first[kv_head, token])
            listed = (before < opening[kv_head]) | blocks[head, tile, before // 16] | np.isin(before, indices[head])
            visible[token, before[listed]] = True
            visible[token, list(range(position, len(before) - 1, -dilation))] = True
        expected = attention64(queries[0, [head]], all_kv[0][kv_head], all_kv[1][kv_head], visible, 0.2)[0][0]
        close(output[0, :, head], expected.float() * asking[head], 5e-4)


@pytest.mark.parametrize(
    "kernel", [fused for fused in KERNELS if fused.name != "reference"], ids=lambda fused: fused.name
)
def test_skipped_keys_are_never_read(kernel):
    queries, keys, values = (torch.randn(1, 1, 1100, 32) for _ in "qkv")
    first = np.where(np.arange(1100) < 1088, 0, 1088)[None, None]
    attend = kernel.prepare(make_group_cache("exact").plan(np.array([[0, 0, 1100]])))
    expected = attend(0, queries[:, :, -12:], keys, values, scale=1, sparsity=Sparsity(first, np.array([[4]])))[0]
    keys[:, :, 512:1024] = values[:, :, 512:1024] = torch.nan
    output = attend(0, queries[:, :, -12:], keys, values, scale=1, sparsity=Sparsity(first, np.array([[4]])))[0]
    assert torch.equal(output, expected)


def star_mask(length, prompt, block, anchor, query):
    t, s = torch.arange(length)[:, None], torch.arange(length)
    return (s <= t) & ((t >= prompt - query) | (s < anchor) | (s // block == t // block))


@pytest.mark.parametrize(("block", "anchor"), [(64, 64), (50, 7), (64, 0)])
def test_star_is_dense_attention_under_its_mask(block, anchor):
    (model, stock, _), ids = fitted(), tokens(1, 310)
    expected = masked_logits(stock, ids, star_mask(310, 300, block, anchor, 16))
    whole, chunked = (cache_of(f"star(block={block}, anchor={anchor}, query=16)") for _ in range(2))
    close(feed(model, whole, ids, [300, *[1] * 10]), expected)
    chunked.prefill(ids[:, :300], chunk_size=70)
    close(feed(model, chunked, ids[:, 300:], 1), expected[:, 300:])
    assert whole.stats().tokens_stored == 310


def test_a_star_block_is_what_the_paper_encodes_after_the_anchor():
    (_, stock, _), ids = fitted(), tokens(1, 260)
    (cache := cache_of("star(block=64, query=4)")).prefill(ids)
    places = torch.cat([torch.arange(64), torch.arange(192, 256)])[None]
    alone = stock(ids[:, places[0]], position_ids=places, attention_mask=torch.ones_like(places), use_cache=True).cache
    close(attended(cache, 5)[:, 192:256], alone.layers[5].keys[0, :, 64:])


def edited(ids, place):
    other = ids.clone()
    other[0, place] = 2 + (ids[0, place] - 1) % 90
    return other


@pytest.mark.parametrize("stored_as", ["exact", "q8"])
def test_the_store_has_the_blocks_after_one_that_was_edited(stored_as):
    (model, _, _), ids, recipe = fitted(), tokens(1, 1500), f"star(block=256, anchor=64, query=20)+{stored_as}"
    other, read = edited(edited(ids, 300), 1490), []
    with kvfold.Store(ram="50MiB") as store:
        put(store, model, ids, recipe)
        with model.register_forward_pre_hook(lambda _, given: read.append(given[0].shape[1])):
            cache = store.open(model, recipe, other)
        assert sum(read) <= 256 + 64 + 200
        assert 1300 < cache.get_seq_length() <= 1480
        assert store.stats().hit_tokens == cache.get_seq_length() - sum(read)
        assert store.open(model, recipe, edited(ids, 10)).get_seq_length() == 0
        assert 600 < store.open(model, recipe, ids[:, :780]).get_seq_length() <= 760
    expected = feed(model, cache_of(recipe), other, 1500)[:, -1]
    logits = feed(model, cache, other[:, cache.get_seq_length() :], 1500)[:, -1]
    close(logits, expected, 2e-4 if stored_as == "exact" else 0.2)


def test_a_question_that_saw_everything_is_not_stored_as_context():
    (model, _, _), ids, recipe = fitted(), tokens(1, 700), "star(block=64, query=200)"
    with kvfold.Store(ram="50MiB") as store:
        put(store, model, ids[:, :400], recipe)
        cache = store.open(model, recipe, ids)
    assert cache.get_seq_length() == 192
    close(feed(model, cache, ids[:, 192:], 700), feed(model, cache_of(recipe), ids, 700)[:, 192:])


def test_drafts_do_not_push_the_question_into_the_context():
    model, ids, recipe = fitted()[0], (tokens(1, 9) % 5 + 2).repeat(1, 20), "star(block=32, query=4)"
    cache = cache_of(recipe)
    generate(model, ids, new=12, cache=cache, prompt_lookup_num_tokens=10)
    assert cache.state.kv_cache.provenance.cacheable_prefix_len[0] <= 180 - 4


@pytest.mark.parametrize("shared", [0, 10, 200])
def test_an_engine_prefills_a_question_again_that_was_context_before(shared):
    (model, _, _), ids, recipe = fitted(), tokens(400).tolist(), "star(block=64, query=40)"
    with kvfold.Engine(model, recipe, kv_memory="20MiB") as engine:
        engine.submit(ids[:shared] + tokens(200 - shared, seed=1).tolist(), max_tokens=1).result()
        engine.submit(ids, max_tokens=2).result()
        assert engine.submit(ids[:301], max_tokens=2).result().cached_tokens == 260
        assert engine.submit(ids, max_tokens=2).result().cached_tokens == 399


@pytest.mark.parametrize(("window", "dilation", "first"), [(20, 1, 4), (9, 3, 1), (30, 2, 0)])
@pytest.mark.parametrize("pieces", [260, [90, 1, 1, 100, *[1] * 68]], ids=["whole", "pieces"])
def test_longformer_is_dense_attention_under_its_mask(window, dilation, first, pieces):
    (model, stock, _), ids = fitted(), tokens(1, 260)
    t, s = torch.arange(260)[:, None], torch.arange(260)
    visible = (s <= t) & ((s < first) | (((t - s) % dilation == 0) & (t - s < dilation * window)))
    cache = cache_of(f"longformer(window={window}, dilation={dilation}, globals={first})")
    close(feed(model, cache, ids, pieces), masked_logits(stock, ids, visible))
    assert cache.stats().tokens_stored <= first + dilation * (window - 1) + 64


@pytest.mark.parametrize(("column", "offset"), [(300, 700), (555, 420)])
def test_minference_finds_a_planted_column_and_diagonal(column, offset):
    keys = torch.nn.functional.normalize(torch.randn(1280, 64), dim=1)
    queries = 30 * (keys.roll(offset, 0) + keys[column])
    blocks, columns = minference.find_pattern("vertical-slash", 1 / 8, 192, queries, keys)
    assert column in columns
    assert blocks.sum(1).max() * 16 + len(columns) <= 192 + 64
    assert all(blocks[query // 64, (query - offset) // 16] for query in range(offset, 1280))


def test_minference_finds_a_planted_block():
    queries, keys = torch.randn(2, 640, 32)
    queries[512:576] += 3
    keys[192:256] += 3
    assert minference.find_pattern("block-sparse", 0, 128, queries, keys)[0][8].tolist()[:32] == [
        block // 4 in (0, 3) for block in range(32)
    ]


@pytest.mark.parametrize("pattern", range(len(minference.PATTERNS)))
@pytest.mark.parametrize("held", [0, 150])
def test_minference_is_dense_attention_under_the_mask_that_it_finds(pattern, held):
    queries, keys, values = (torch.randn(1, head_count, 500, 32) for head_count in (2, 1, 1))
    group_cache, sequences = make_group_cache("exact"), np.array([[0, 0, 500 - held]])
    append(group_cache, keys[0, :, :held], values[0, :, :held])
    dense = kvfold.kernels.choice.choose_backend(keys.device).prepare(group_cache.plan(sequences))
    step = AttentionStep({0: [pattern] * 2}, group_cache, [0], sequences, np.array([500]))
    attend = minference.MInference(budget=128).wrap(dense, step)
    output, _ = attend(0, *(tensor[:, :, held:] for tensor in (queries, keys, values)), scale=0.3)
    t, s = np.arange(held, 500)[:, None], np.arange(500)
    for head in range(2):
        asking = queries[0, head, held:]
        blocks, columns = minference.find_pattern(*minference.PATTERNS[pattern], 128, asking * 0.3, keys[0, 0])
        visible = (s <= t) & ((s // 64 == t // 64) | np.isin(s, columns) | blocks[t // 64 - held // 64, s // 16])
        assert visible.sum(1).max() <= 128 + 64
        close(
            output[0, :, head],
            attention64(asking[None], keys[0, 0], values[0, 0], torch.tensor(visible), 0.3)[0][0].float(),
        )


def test_what_minference_prefilled_is_stored_only_under_all_of_its_tokens():
    (model, _, calibration), ids, recipe = fitted(), tokens(1, 500), "minference(budget=128)"
    with kvfold.Store(ram="50MiB") as store:
        cache = put(store, model, ids[:, :400], recipe, calibration=calibration)
        cache.crop(-100)
        store.put(cache, ids)
        store.flush()
        caches = [store.open(model, recipe, text, calibration=calibration) for text in (ids, edited(ids, 399))]
    assert [opened.get_seq_length() for opened in caches] == [400, 0]
