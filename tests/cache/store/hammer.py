"""Kills writers of one directory many times, then has four processes use it at once. Every hit must be right.

It runs on one thread in a separate process, which makes it safe to fork.
"""

import os
import random
import signal
import sys
import time
import traceback
import warnings
from pathlib import Path

import torch
from support import build_model, feed, tokens

import kvfold
from kvfold.cache.store import upkeep

CAP = 1_500_000
directory, model = Path(sys.argv[1]), build_model("llama")
texts = [torch.cat([tokens(1, 128, seed=seed % 3), tokens(1, 200, seed=seed + 9)], dim=1) for seed in range(12)]
caches = [kvfold.Cache(model) for _ in texts]
expected = [feed(model, cache, ids, 999)[:, -1] for cache, ids in zip(caches, texts, strict=True)]
warnings.simplefilter("error")


def is_hit(store, number):
    cache = store.open(model, "exact", texts[number])
    held = cache.get_seq_length()
    torch.testing.assert_close(
        feed(model, cache, texts[number][:, held:], 999)[:, -1], expected[number], atol=1e-4, rtol=0
    )
    return held > 0


def spawn(seed, rounds, *, reads):
    """Returns once the child has made its first put."""
    started, signalled = os.pipe()
    if child := os.fork():
        os.close(signalled)
        os.read(started, 1)
        os.close(started)
        return child
    try:
        with kvfold.Store(disk=directory, disk_bytes=CAP) as store:
            for turn, number in enumerate(random.Random(seed).choices(range(len(texts)), k=rounds)):
                if reads:
                    is_hit(store, number)
                store.put(caches[number], texts[number])
                if not turn:
                    os.close(signalled)
                store.flush()
            assert not store.stats().failures
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def check_size():
    assert (
        sum(path.stat().st_size for path in directory.rglob("*") if path.is_file() and "journal" not in path.name)
        <= CAP
    )


generator, half_written, hits = random.Random(0), 0, 0
for seed in range(int(sys.argv[2])):
    child = spawn(seed, 1000, reads=False)
    deadline = time.monotonic() + generator.uniform(0, 0.02) + seed % 2
    # Every other kill waits for a file to be half written.
    while time.monotonic() < deadline and not (seed % 2 and any(directory.glob("*/*/*.part"))):
        pass
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
    half_written += any(directory.rglob("*.part"))
    check_size()
    with kvfold.Store(disk=directory) as store:
        hits += is_hit(store, random.Random(seed).choices(range(len(texts)))[0])

for child in [spawn(seed, 40, reads=True) for seed in range(4)]:
    assert os.waitpid(child, 0)[1] == 0
check_size()
assert upkeep.verify(directory, lambda done, total: None) == (len(list(directory.rglob("*.safetensors"))), [])
assert not any(directory.rglob("*.part"))
print(half_written, hits)
