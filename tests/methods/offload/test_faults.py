"""A failing tier raises an error: never a signal, a hang or wrong logits."""

import contextlib
import os
import resource
import signal
import socket
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from support import ROOT, feed, model_pair, tokens

import kvfold
from kvfold.kernels.offload import worker_pool
from kvfold.kernels.offload.wire import Link
from kvfold.paging.spill_dirs import default_directory

RECIPES = ["recall(top=16)", "recall(top=16)+q4", "offload(resident=0)", "quest(top=32)+offload(resident=0)"]
NEAR = "offload(near=true)"


def filled(recipe, directory, length=320):
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, recipe, spill_dirs=directory)
    cache.prefill(tokens(1, length))
    return model, cache


def worker_of(cache):
    return cache.state.kv_cache._offload_backends[0].worker_pool.workers[0].process.pid


def open_files(directory, process="self"):
    links = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(OSError):
            links += [link] * os.readlink(link).startswith(f"{directory}/")
    return links


def is_running(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(") ")[2][0] != "Z"
    return False


@contextlib.contextmanager
def files_cannot_grow(process=0):
    limits = resource.prlimit(process, resource.RLIMIT_FSIZE)
    resource.prlimit(process, resource.RLIMIT_FSIZE, (1, limits[1]))
    try:
        yield
    finally:
        resource.prlimit(process, resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("recipe", [*RECIPES, NEAR])
@pytest.mark.parametrize("count", [1, 200])
def test_a_full_disk_leaves_the_cache_as_it_was(recipe, count, tmp_path):
    model, cache = filled(recipe, tmp_path, 355 if "recall" in recipe else 383)
    other, before, ids = filled(recipe, tmp_path, cache.get_seq_length())[1], cache.stats(), tokens(1, count, seed=1)
    with (
        files_cannot_grow(worker_of(cache) if recipe == NEAR else 0),
        pytest.raises(kvfold.SpillError, match="--spill-dir"),
    ):
        feed(model, cache, ids, count)
    assert cache.stats() == before
    for _ in range(2):
        assert torch.equal(feed(model, cache, ids, count), feed(model, other, ids, count))
    assert cache.stats() == other.stats()


def test_a_crop_that_meets_a_full_disk_crops_nothing(tmp_path):
    model, cache = filled("recall", tmp_path)
    cache.activate_past_recording()
    feed(model, cache, tokens(1, 100), 100)
    with files_cannot_grow(), pytest.raises(kvfold.SpillError):
        cache.crop(-10)
    cache.crop(-10)
    assert cache.get_seq_length() == 410


@pytest.mark.parametrize("recipe", [*RECIPES, NEAR])
def test_a_truncated_file_is_an_error_even_once_it_is_long_again(recipe, tmp_path):
    model, cache = filled(recipe, tmp_path)
    (file,) = open_files(tmp_path, worker_of(cache) if recipe == NEAR else "self")
    size = file.stat().st_size
    for length in (size - 1, size):
        os.truncate(file, length)
        with pytest.raises(kvfold.SpillError, match="cut short"):
            feed(model, cache, tokens(1, 1), 1)
    cache.reset()
    assert torch.equal(
        *(feed(model, subject, tokens(1, 301), [300, 1]) for subject in (cache, kvfold.Cache(model, recipe)))
    )


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", [*RECIPES, NEAR, "offload(resident=0)+q4"])
@pytest.mark.parametrize("damage", ["zeroed", "one bit", "swapped"])
def test_a_file_that_something_else_has_changed_is_an_error(recipe, damage, kernel, tmp_path):
    model, cache = filled(recipe, tmp_path)
    (file,) = open_files(tmp_path, worker_of(cache) if recipe == NEAR else "self")
    data = np.frombuffer(file.read_bytes(), np.uint8).copy()
    if damage == "zeroed":
        data[: len(data) // 2] = 0
    elif damage == "one bit":
        data[-100] ^= 1
    else:
        data = np.roll(data, len(data) // 2)
    with file.open("r+b") as opened:
        opened.write(data)
    with pytest.raises(kvfold.SpillError, match="checksums"):
        feed(model, cache, tokens(1, 2), 2)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_file_that_is_truncated_in_the_middle_of_a_pass(recipe, kernel, tmp_path):
    model, cache = filled(recipe, tmp_path)
    cut = model.model.layers[1].register_forward_pre_hook(lambda *_: os.truncate(*open_files(tmp_path), 100))
    with cut, pytest.raises(kvfold.SpillError, match="cut short"):
        feed(model, cache, tokens(1, 1), 1)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_file_that_the_system_has_not_cached(recipe, tmp_path):
    model, cache = filled(recipe, tmp_path, 1500)
    ids = tokens(1, 31)
    expected, logits = feed(model, cache.fork(), ids, [1, 30]), []
    for piece in ids.split([1, 30], dim=1):
        for offload_segment in cache.state.kv_cache.groups[0].keys.pool.offload_segments:
            os.fsync(offload_segment.backing.fileno())
            os.posix_fadvise(offload_segment.backing.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        logits.append(feed(model, cache, piece, 30))
    assert torch.equal(torch.cat(logits, 1), expected)


@pytest.mark.parametrize(("blow", "message"), [(signal.SIGKILL, "has died"), (signal.SIGSTOP, "stopped answering")])
def test_a_dead_or_frozen_worker(blow, message, tmp_path):
    model, cache = filled(NEAR, tmp_path)
    cache.state.kv_cache._offload_backends[0].worker_pool.workers[0].link._connection.settimeout(1.0)
    os.kill(process := worker_of(cache), blow)
    for _ in range(2):
        with pytest.raises(kvfold.SpillError, match=message):
            feed(model, cache, tokens(1, 1), 1)
    assert not is_running(process)
    cache.reset()
    feed(model, cache, tokens(1, 101), [100, 1])
    assert cache.stats().offloaded_bytes


def test_an_interrupted_wait_for_a_worker_costs_nothing(tmp_path, monkeypatch):
    model, cache = filled(NEAR, tmp_path)
    expected = feed(model, cache.fork(), tokens(1, 1), 1)

    def interrupt(worker):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(worker_pool.Worker, "answer", interrupt)
        with pytest.raises(KeyboardInterrupt):
            feed(model, cache, tokens(1, 1, seed=5), 1)
    assert torch.equal(feed(model, cache, tokens(1, 1), 1), expected)


def test_a_link_carries_arrays_and_shows_its_end():
    ours, theirs = socket.socketpair()
    arrays = {"none": np.empty((0, 3), np.int32), "odd": np.arange(3, dtype=np.uint8), "turned": np.eye(2, 3).T}
    with ours, theirs:
        receiver = Link(theirs)
        for number in range(3):
            Link(ours).send({"number": number}, arrays)
        ours.close()
        for number in range(3):
            np.testing.assert_equal(receiver.receive(), ({"number": number}, arrays))
        with pytest.raises(EOFError):
            receiver.receive()


@pytest.mark.parametrize("recipe", ["recall", NEAR])
def test_files_are_private_have_no_name_and_go_with_the_cache(recipe, tmp_path):
    _, cache = filled(recipe, directory := tmp_path / "new" / "spill")
    process = worker_of(cache) if recipe == NEAR else "self"
    (file,) = open_files(directory, process)
    assert (stat.S_IMODE(file.stat().st_mode), stat.S_IMODE(directory.stat().st_mode)) == (0o600, 0o700)
    assert 1 < file.stat().st_size / cache.stats().offloaded_bytes < 1.04  # with the checksums
    assert not list(directory.iterdir())
    del cache
    assert not open_files(directory)
    assert recipe != NEAR or not is_running(process)


def test_nothing_outlives_kill_9(tmp_path):
    program = f"""
import os, sys
sys.path.insert(0, {str(ROOT / "tests")!r})
import kvfold, support
model = support.build_model("llama")
caches = [kvfold.Cache(model, recipe, spill_dirs={str(tmp_path)!r}) for recipe in ("recall", {NEAR!r})]
for cache in caches:
    cache.prefill(support.tokens(1, 300))
if not os.fork():
    for cache in caches:
        try:
            cache.state.kv_cache.groups[0].keys.pool.offload_segments[0].backing.check()
        except kvfold.SpillError as error:
            print(error, flush=True)
    os._exit(0)
os.wait()
print(cache.state.kv_cache._offload_backends[0].worker_pool.workers[0].process.pid, flush=True)
os.kill(os.getpid(), 9)
"""
    # The worker inherits standard error, so this returns only once the worker has closed that too.
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=200, check=False)
    *refusals, worker = result.stdout.splitlines()
    assert result.returncode == -9
    assert ["in another process" in line for line in refusals] == [True, True]
    deadline = time.monotonic() + 20
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker)
    assert not list(tmp_path.iterdir())


def test_a_directory_that_cannot_be_written_is_refused_at_once(tmp_path):
    model, _ = model_pair("llama")
    (tmp_path / "file").write_text("mine")
    for directory in (tmp_path / "file", tmp_path / "file" / "below", "/proc"):
        with pytest.raises(kvfold.SpillError, match=f"Cannot spill to {directory}"):
            kvfold.Cache(model, "recall", spill_dirs=[tmp_path, directory])
    for wrong in (3, "", [None], b"bytes", "a\0b", "\ud800", ["a"] * 65):
        with pytest.raises(kvfold.InputError, match="spill"):
            kvfold.Cache(model, "recall", spill_dirs=wrong)
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no directory in RAM to try")
def test_a_directory_in_ram_gets_a_warning():
    with pytest.warns(UserWarning, match="/dev/shm is itself in RAM") as caught:
        kvfold.Cache(model_pair("llama")[0], "offload", spill_dirs="/dev/shm")
    assert caught[0].filename == __file__


def test_the_default_directory_is_in_the_users_cache(monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", "/somewhere")
    assert default_directory() == Path("/somewhere/kvfold/spill")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert default_directory() == Path.home() / ".cache/kvfold/spill"
