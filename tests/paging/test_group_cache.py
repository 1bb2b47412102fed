import numpy as np
import pytest
import torch
from support import CPU, append, decoded, make_group_cache

from kvfold.paging.pool import Pool

RECIPES = ["exact", "q8", "q8(sinks=0, recent=0)", "q8(sinks=9, recent=70)", "kivi(bits=8, group=16, residual=48)"]


def check(group_cache, expected):
    """`expected` has the (position, token) pairs of each head."""
    for head, entries in enumerate(expected):
        indices = np.arange(group_cache.keys.start[head], group_cache.keys.length[head])
        assert group_cache.positions(np.full_like(indices, head), indices).tolist() == [place for place, _ in entries]
        if entries:
            wanted = torch.stack([token for _, token in entries])
            torch.testing.assert_close(decoded(group_cache.keys, head), wanted, atol=0.15, rtol=0)
            torch.testing.assert_close(decoded(group_cache.values, head), -wanted, atol=0.15, rtol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("window", [0, 1, 20, 200])
@pytest.mark.parametrize("movable", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
def test_random_operations_match_plain_lists(recipe, movable, window, seed):
    random = np.random.default_rng(seed)
    group_cache = make_group_cache(recipe, movable=movable, sequences=2, kv_heads=2, window=window)
    pool, everyone = group_cache.keys.pool, np.arange(4)
    expected, forks = [[] for _ in everyone], []
    for _ in range(30):
        action, seen = random.choice(["append"] * 4 + ["select", "keep", "rewind"]), group_cache.seen
        if action == "append":
            counts = random.integers(random.choice([2, 40, 200]), size=4)
            new = [torch.randn(count, 32) for count in counts]
            predicted = group_cache.bytes_after(everyone, counts, counts)
            append(group_cache, new, [-rows for rows in new])
            assert group_cache.nbytes == predicted
            for head, rows in enumerate(new):
                entries = expected[head] + list(enumerate(rows, seen[head]))
                expected[head] = [
                    entry for entry in entries if not window or entry[0] > group_cache.seen[head] - window
                ]
        elif action == "select":
            rows = random.integers(2, size=2)
            forks = [*forks[-1:], (group_cache, expected)]
            group_cache, expected = (
                group_cache.select(rows),
                [list(expected[2 * row + i]) for row in rows for i in range(2)],
            )
        elif action == "keep" and seed:
            head = int(random.integers(4))
            kept = np.flatnonzero(random.random(len(expected[head])) < random.choice([0, 0.5, 0.9]))
            group_cache.keep(np.array([head]), np.array([len(kept)]), kept + group_cache.keys.start[head])
            expected[head] = [expected[head][index] for index in kept]
            assert (group_cache.seen == seen).all()
        elif action == "rewind":
            counts = np.minimum(random.integers(random.choice([5, 150]), size=4), seen)
            if group_cache.can_rewind(counts):
                group_cache.rewind(counts)
                expected = [entries[: len(entries) - count] for entries, count in zip(expected, counts, strict=True)]
        check(group_cache, expected)
    while forks:
        check(*forks.pop())
    del group_cache
    assert not any(pool.slabs)


@pytest.mark.parametrize("recipe", ["exact", "q4", "q2", "kivi"])
def test_what_is_stored_does_not_depend_on_how_it_arrived(recipe):
    keys, values = torch.randn(2, 400, 32)
    whole, pieces = make_group_cache(recipe), make_group_cache(recipe)
    append(whole, [keys], [values])
    sizes = [1, 2, 90, *[1] * 150, 157]
    for some_keys, some_values in zip(keys.split(sizes), values.split(sizes), strict=True):
        append(pieces, [some_keys], [some_values])
    assert torch.equal(decoded(whole.keys), decoded(pieces.keys))
    assert torch.equal(decoded(whole.values), decoded(pieces.values))
    assert whole.nbytes == pieces.nbytes


@pytest.mark.parametrize("recipe", ["q8", "q4", "q2"])
def test_movable_rows_survive_compaction_unchanged(recipe):
    group_cache, random = make_group_cache(recipe, movable=True), np.random.default_rng(0)
    append(group_cache, torch.randn(1, 600, 32), torch.randn(1, 600, 32))
    first = [decoded(page_table)[:400] for page_table in (group_cache.keys, group_cache.values)]
    for _ in range(40):
        kept = np.flatnonzero(random.random(group_cache.stored[0]) < 0.95)
        group_cache.keep(np.array([0]), np.array([len(kept)]), kept)
        append(group_cache, torch.randn(1, 30, 32), torch.randn(1, 30, 32))
    positions = group_cache.positions(np.zeros(group_cache.stored[0], int), np.arange(group_cache.stored[0]))
    survivors = positions[positions < 400]
    assert len(survivors) > 20
    for page_table, original in zip((group_cache.keys, group_cache.values), first, strict=True):
        assert torch.equal(decoded(page_table)[: len(survivors)], original[survivors])


def test_the_frame_absorbs_outlier_channels():
    ordinary = torch.randn(1, 600, 32)
    planted = ordinary.clone()
    planted[..., 3] += 300
    planted[..., 7] *= 20
    group_cache = make_group_cache("q4", movable=True)
    append(group_cache, planted, ordinary)
    assert (decoded(group_cache.keys) - planted[0]).std(0).median() < 0.1


def test_evicting_one_head_frees_its_pages():
    group_cache = make_group_cache("exact", kv_heads=2)
    append(group_cache, *torch.randn(2, 2, 6400, 32))
    before = group_cache.nbytes
    group_cache.keep(np.array([1]), np.array([64]), np.arange(0, 6400, 100))
    assert group_cache.stored.tolist() == [6400, 64]
    assert group_cache.keys.pool.used_bytes < group_cache.nbytes < 0.52 * before


def test_sinks_share_the_residual_page():
    with_sinks, without = make_group_cache("q4(sinks=4)"), make_group_cache("q4(sinks=0)")
    for group_cache in (with_sinks, without):
        append(group_cache, *torch.randn(2, 1, 300, 32))
    assert with_sinks.nbytes - without.nbytes == 2 * 4 * 32 * 2


@pytest.mark.parametrize("recipe", ["exact", "f16", "q4", "q2(sinks=0, recent=0)", "q8(sinks=9, recent=70)"])
def test_the_cursor_stores_what_a_general_append_stores(recipe, kernel):
    random = np.random.default_rng(0)
    fast = make_group_cache(recipe, kv_heads=3, pool=Pool(CPU, None, kernel.write_plain))
    general, forks, fast_steps = make_group_cache(recipe, kv_heads=3), [], 0
    first = [torch.randn(length, 32) for length in (2, 40, 75)]
    append(fast, first, first)
    append(general, first, first)
    for _ in range(150):
        keys, values = torch.randn(2, 3, 32) * torch.from_numpy(10.0 ** random.integers(-8, 4, (2, 3, 1))).float()
        if random.random() < 0.05:
            forks.append((fast.select(np.arange(1)), decoded(fast.keys)))
        if cursors := fast.cursors():
            fast_steps += 1
            fast.keys.append_at(cursors[0], keys)
            fast.values.append_at(cursors[1], values)
            assert (cursors[0].page_spans.lengths == fast.keys.length).all()
            assert torch.equal(
                cursors[0].page_spans.read(np.arange(3), fast.keys.length - 1),
                fast.keys.read(np.arange(3), fast.keys.length - 1),
            )
        else:
            append(fast, keys[:, None], values[:, None])
        append(general, keys[:, None], values[:, None])
    assert fast_steps > 90
    for head in range(3):
        assert torch.equal(decoded(fast.keys, head), decoded(general.keys, head))
        assert torch.equal(decoded(fast.values, head), decoded(general.values, head))
    assert all(torch.equal(decoded(fork.keys), before) for fork, before in forks)
