"""Caps, the order of eviction, movement between tiers, and tiers that fail."""

import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from support import ROOT, assert_same_generation, entry_files, generate, model_pair, put, tokens

import kvfold
from kvfold.cache.store import background, redis_client, remote
from kvfold.cache.store.index import Entry, Index
from kvfold.utils.archive import Archive

TEXT_BYTES = 205_000  # three blocks and an end


def text(number):
    return tokens(1, 192, seed=number)


def hits(store, numbers):
    model = model_pair("llama")[0]
    return [store.open(model, "exact", text(number)).get_seq_length() for number in numbers]


def fill(store, numbers):
    for number in numbers:
        put(store, model_pair("llama")[0], text(number))


def bytes_in(directory):
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(redis_client, "WAIT_SECONDS", 0.5)
    monkeypatch.setattr(background, "FIRST_PAUSE_SECONDS", 1000)


def let_pauses_pass(store):
    for level in store.tiers.levels:
        level._paused_until = dict.fromkeys(level._paused_until, 0.0)


@pytest.mark.parametrize("seed", range(20))
def test_the_index_against_a_plain_model(seed):
    generator, index, held, cap = random.Random(seed), Index(), {}, 60
    for moment in range(150):
        path = [generator.randrange(3) for _ in range(generator.randint(1, 6))]
        entries = [
            Entry(bytes(path[:depth]), 1 + sum(path[:depth]) * 7 % 20, depth) for depth in range(1, len(path) + 1)
        ]
        hints = {key: generator.randrange(5) for key in held if seed % 2 and generator.random() < 0.5}
        with index.transaction():
            index.admit(cap, entries, [], hints)
        held |= {entry.key: (moment, entry) for entry in entries if entry.key in held}
        for entry in (entry for entry in entries if entry.key not in held):
            if entry.size + sum(kept.size for used, kept in held.values() if used == moment) > cap:
                break
            while entry.size + sum(kept.size for _, kept in held.values()) > cap:
                older = [key for key in held if held[key][0] < moment]
                hinted = [(hints[key], len(key), key) for key in older if key in hints]
                others = [(held[key][0], -len(key), key) for key in older if key not in hints]
                del held[(min(others) if others else max(hinted))[2]]
            held[entry.key] = moment, entry
        assert {key for (key,) in index.query("SELECT key FROM entries")} == set(held)
        assert index.number("bytes") == sum(kept.size for _, kept in held.values()) <= cap


def test_the_text_used_longest_ago_goes_first_from_its_end(one_tier):
    with kvfold.Store(**one_tier(int(3.6 * TEXT_BYTES))) as store:
        fill(store, [1, 2, 3])
        hits(store, [1])
        fill(store, [4])
        assert 0 < max(store.stats().bytes_by_tier.values()) <= 3.6 * TEXT_BYTES
        assert hits(store, [1, 2, 3, 4]) in ([191, 64, 191, 191], [191, 128, 191, 191])


def test_the_queue_keeps_what_it_needs_soonest(one_tier):
    with kvfold.Store(**one_tier(int(3.3 * TEXT_BYTES))) as store:
        fill(store, [1, 2, 3])
        store.prefetch(model_pair("llama")[0], "exact", [text(1), text(2)])
        store.flush()
        fill(store, [4, 5, 6])
        assert hits(store, [1, 2, 6, 3]) == [191, 191, 191, 0]


def test_a_text_larger_than_the_cap_keeps_its_beginning(one_tier):
    model, ids = model_pair("llama")[0], tokens(1, 1000)
    with kvfold.Store(**one_tier(int(1.3 * TEXT_BYTES))) as store:
        with pytest.warns(kvfold.StoreWarning, match="does not fit"):
            put(store, model, ids)
        assert store.open(model, "exact", ids).get_seq_length() in (192, 256)


def test_a_cap_holds_across_restarts_and_can_be_lowered(tmp_path, server):
    tiers = {"disk": tmp_path / "kv", "redis": server.url}
    for number, cap in enumerate([900_000, None, None, 500_000, None]):
        with kvfold.Store(**tiers, disk_bytes=cap, redis_bytes=cap) as store:
            fill(store, range(3 * number, 3 * number + 3))
        for size in (bytes_in(tmp_path / "kv"), sum(map(server.client.strlen, server.entries()))):
            assert 400_000 < size <= (900_000 if number < 3 else 500_000)


@pytest.mark.parametrize("book", ["sizes", "order", "numbers"])
def test_redis_keeps_the_newest_cap_and_recovers_from_a_lost_book(book, server):
    with (
        kvfold.Store(redis=server.url, redis_bytes="50MB") as older,
        kvfold.Store(redis=server.url, redis_bytes=500_000) as newer,
    ):
        for number, store in enumerate([older, newer, older, older]):
            fill(store, [number])
        assert sum(map(server.client.strlen, server.entries())) <= 500_000
        server.client.delete(remote.PREFIX + book)
        fill(newer, [5, 6])
        assert hits(newer, [5, 6]) == [191, 191]
        assert newer.stats().bytes_by_tier["redis"] == sum(map(server.client.strlen, server.entries())) <= 500_000


def test_promotion_prefetch_and_demotion(tmp_path, server):
    with kvfold.Store(redis=server.url) as store:
        fill(store, [1, 2, 3])
    with kvfold.Store(ram=int(2.1 * TEXT_BYTES), disk=tmp_path / "kv", redis=server.url) as store:
        hits(store, [1, 1])
        store.prefetch(model_pair("llama")[0], "exact", [text(2), text(3), text(1)])
        store.flush()
        assert hits(store, [2, 3, 1]) == [191] * 3
        assert store.stats().hits_by_tier == {"ram": 3, "disk": 1, "redis": 1}
        store.prefetch(model_pair("llama")[0], "exact", [])
        fill(store, [4, 5])
    with kvfold.Store(disk=tmp_path / "kv") as store:
        assert hits(store, [1, 2, 3, 4, 5]) == [191] * 5


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize(
    "damage",
    [
        flip_last_byte,
        Path.unlink,
        lambda path: os.truncate(path, 5000),
        lambda path: path.write_bytes(b""),
        lambda path: shutil.copy(entry_files(path.parents[2])[0], path),
        lambda path: path.write_bytes(path.read_bytes().replace(b'"version":"1"', b'"version":"9"')),
    ],
)
@pytest.mark.parametrize("place", [3, -1])
def test_a_damaged_entry_is_a_counted_miss_and_is_written_again(damage, place, tmp_path):
    model, stock = model_pair("llama")
    ids = tokens(1, 400)
    with kvfold.Store(disk=tmp_path) as store:
        put(store, model, ids[:, :390])
        damage(entry_files(tmp_path)[place])
        cache = store.open(model, "exact", ids)
        assert (cache.get_seq_length(), store.stats().damaged) == (192 if place == 3 else 384, 1)
        assert_same_generation(generate(model, ids, cache=cache), generate(stock, ids))
        put(store, model, ids[:, :390])
        assert (store.open(model, "exact", ids).get_seq_length(), store.stats().damaged) == (390, 1)


def test_a_damaged_later_layer_stops_a_pass_that_loads_by_layer(tmp_path):
    model, stock = model_pair("llama")
    ids = tokens(1, 400)
    with kvfold.Store(disk=tmp_path) as store:
        put(store, model, ids)
        flip_last_byte(entry_files(tmp_path)[3])
        cache = store.open(model, "exact", ids, by_layer=True)
        assert cache.get_seq_length() == 384
        for use in (lambda: generate(model, ids, cache=cache), lambda: store.put(cache, ids)):
            with pytest.raises(kvfold.DamagedError, match="Open the text again"):
                use()
        cache = store.open(model, "exact", ids, by_layer=True)
        assert (cache.get_seq_length(), store.stats().damaged) == (192, 1)
        assert_same_generation(generate(model, ids, cache=cache), generate(stock, ids))


def test_a_lower_tier_makes_up_for_a_damaged_one_and_redis_is_checked_too(tmp_path, server):
    with kvfold.Store(disk=tmp_path / "kv", redis=server.url) as store:
        fill(store, [1])
        flip_last_byte(broken := entry_files(tmp_path / "kv")[1])
        assert hits(store, [1]) == [191]
    Archive.of_path(broken).verify()
    with kvfold.Store(redis=server.url) as store:
        for harm in (lambda key: server.client.setrange(key, 9000, "x"), server.client.delete):
            harm(remote.PREFIX + broken.stem)
            assert hits(store, [1]) == [64]
            fill(store, [1])
        assert (hits(store, [1]), store.stats().damaged) == ([191], 2)


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(b"x" * 9000), lambda path: os.truncate(path, 0)]
)
def test_a_lost_index_is_rebuilt_from_the_files(harm, tmp_path):
    with kvfold.Store(disk=tmp_path) as store:
        fill(store, [1, 2])
        before = store.stats().bytes_by_tier
    harm(next(tmp_path.rglob("index.sqlite")))
    with kvfold.Store(disk=tmp_path) as store:
        assert store.stats().bytes_by_tier == before
        assert hits(store, [1, 2]) == [191, 191]


def test_a_directory_that_is_deleted_under_a_store(tmp_path):
    with kvfold.Store(disk=tmp_path / "kv") as store:
        fill(store, [1])
        shutil.rmtree(tmp_path / "kv")
        fill(store, [2])
        assert hits(store, [1, 2]) == [0, 191]


def test_a_full_disk_warns_once_is_still_read_and_is_tried_again(tmp_path, short_waits):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with kvfold.Store(disk=tmp_path) as store:
        fill(store, [1])
        with pytest.warns(kvfold.StoreWarning, match="Cannot write the store") as caught:  # noqa: PT031
            resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
            try:
                for number in (2, 3):
                    fill(store, [number])
                    let_pauses_pass(store)
                assert hits(store, [1, 2]) == [191, 0]
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (len(caught), store.stats().failures) == (1, 2)
        assert not list(tmp_path.rglob("*.part"))
        fill(store, [2])
        assert hits(store, [2]) == [191]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_an_absent_or_frozen_redis_warns_once_and_is_tried_again(blow, tmp_path, server, short_waits):
    url = server.url.replace("//", "//default:secret@")
    server.process.send_signal(blow)
    with kvfold.Store(disk=tmp_path / "kv", redis=url) as store:
        with pytest.warns(kvfold.StoreWarning, match=server.url) as caught:  # noqa: PT031
            for number in (1, 2):
                assert hits(store, [number]) == [0]
                fill(store, [number])
                assert hits(store, [number]) == [191]
                store.flush()
                let_pauses_pass(store)
        assert len(caught) == 1
        assert "secret" not in str(caught[0].message)
        server.stop()
        server.start()
        fill(store, [3])
    assert len(server.entries()) == 4


def test_put_returns_before_the_write_and_keeps_what_the_cache_was(tmp_path):
    model, stock = model_pair("llama")
    cache, ids = kvfold.Cache(model), tokens(1, 300)
    cache.prefill(ids)
    with kvfold.Store(disk=tmp_path) as store:
        disk = store.tiers.levels[0].tier
        with disk.index() as index, disk.writing(index):
            store.put(cache, ids)
            cache.crop(-200)
            cache.prefill(tokens(1, 200, seed=1))
            time.sleep(0.05)
            assert not entry_files(tmp_path)
        cache = store.open(model, "exact", ids)
    assert cache.get_seq_length() == 299
    assert_same_generation(generate(model, ids, cache=cache), generate(stock, ids))


@pytest.mark.parametrize("kills", ["50", pytest.param("200", marks=pytest.mark.slow)])
def test_kills_during_writes_then_four_processes_at_once(tmp_path, kills):
    script = Path(__file__).with_name("hammer.py")
    environment = {**os.environ, "PYTHONPATH": str(script.parents[2]), "OMP_NUM_THREADS": "1"}
    output = subprocess.check_output([sys.executable, script, tmp_path, kills], env=environment, text=True, timeout=600)
    half_written, hits = map(int, output.split())
    assert half_written > 0
    assert hits > 0


def test_a_store_that_is_never_closed_still_writes(tmp_path):
    program = """
import kvfold, support
cache = kvfold.Cache(support.build_model("llama"))
cache.prefill(ids := support.tokens(1, 192, seed=1))
kvfold.Store().put(cache, ids)
"""
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "tests"), "XDG_CACHE_HOME": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=environment, check=True)
    with kvfold.Store(disk=tmp_path / "kvfold/store") as store:
        assert hits(store, [1]) == [191]
