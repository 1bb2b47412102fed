import collections
import mmap
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from support import CPU

from kvfold.paging import pool as pool_module
from kvfold.paging.layout import PageFormat
from kvfold.paging.pool import Pool

FORMATS = [PageFormat.plain("float32", 4, 16), PageFormat.plain("float32", 70, 16)]


def stamp(pool, pages):
    pool.write_rows(pages, np.zeros_like(pages), torch.tensor(pages % 100_003).float()[:, None].expand(-1, 16))


def churn(pool, seed, held):
    """Random allocations, shares and releases, checked against a plain count of references."""
    random, formats = np.random.default_rng(seed), {}
    for _ in range(300):
        action, pages = random.integers(4), np.array(list(held.elements()), np.int64)
        if action == 0:
            page = FORMATS[random.integers(2)]
            new = pool.allocate(page, int(random.integers(30)))
            assert len(set(new.tolist()) - set(+held)) == len(new)
            stamp(pool, new)
            held.update(new.tolist())
            formats.update(dict.fromkeys(new.tolist(), page))
        elif action == 1 and len(pages):
            shared = random.choice(pages, 10)
            pool.share(shared)
            held.update(shared.tolist())
        elif len(pages):
            released = random.permutation(pages)[: random.integers(1 + len(pages) // 2, endpoint=True)]
            pool.release(released)
            held.subtract(released.tolist())
        if len(live := np.array(list(+held), np.int64)):
            assert pool.read_tokens(live, np.zeros_like(live))[:, 0].tolist() == (live % 100_003).tolist()
        yield live, sum(formats[page].nbytes for page in live.tolist())


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(pool_module, "_FIRST_CPU_SLAB_BYTES", 2048)
    monkeypatch.setattr(pool_module, "_LEAST_RETURNED_BYTES", 0)
    return Pool(CPU)


@pytest.mark.parametrize("seed", range(5))
def test_pages_are_counted_and_keep_their_contents(pool, seed):
    held = collections.Counter()
    for live, size in churn(pool, seed, held):
        assert pool.references(live).tolist() == [held[page] for page in live.tolist()]
        assert pool.used_bytes == pool.measure(np.tile(live, 2)) == size
    pool.release(np.array(list(held.elements()), np.int64))
    assert not any(pool.slabs)


def test_threads_can_share_a_pool(pool):
    def work(seed):
        held = collections.Counter()
        list(churn(pool, seed, held))
        pool.release(np.array(list(held.elements()), np.int64))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))
    assert not any(pool.slabs)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_process_gets_memory_back_from_a_slab_that_is_still_in_use():
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    pool, size = Pool(CPU), 128 << 20
    before = resident()
    pages = pool.allocate(PageFormat.plain("float32", 64, 1024), 512)
    assert resident() - before < size / 10
    pool.slabs[0].data.fill_(1)
    assert resident() - before > size * 0.9
    pool.release(pages[pages % 16 > 0])
    assert resident() - before < size / 5
    assert pool.slabs[0].data[::16].min() == 1
