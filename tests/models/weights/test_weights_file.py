"""The file that keeps quantised weights from one start to the next."""

import contextlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from support import KERNELS, tokens
from weights_support import formats_of, save_checkpoint

import kvfold
from kvfold.models.weights import weights_file
from kvfold.models.weights.reader import ModelReader
from kvfold.utils.paths import replacing

pytestmark = [
    pytest.mark.skipif(not KERNELS[0].multiply, reason="quantised weights need the native kernel"),
    pytest.mark.filterwarnings("error::kvfold.StoreWarning"),
]

IDS = tokens(1, 9)


@pytest.fixture
def folder(tmp_path):
    return save_checkpoint(tmp_path / "model", num_hidden_layers=1)


@pytest.fixture
def quantised(monkeypatch):
    """Grows by the scheme's name, each time that a checkpoint is quantised."""
    names, read = [], ModelReader.read
    monkeypatch.setattr(ModelReader, "read", lambda reader, scheme: names.append(scheme.name) or read(reader, scheme))
    return names


def logits(folder, weights="q4"):
    return kvfold.load_model(folder, weights=weights)(IDS).logits


def files(cache_home):
    return sorted(cache_home.glob("weights-v1/*"))


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_the_second_start_maps_the_file_and_gives_the_same_logits(tmp_path, cache_home, quantised, family):
    first, second = (kvfold.load_model(path, weights="q4") for path in [save_checkpoint(tmp_path, family)] * 2)
    assert (quantised, formats_of(second)) == (["q4"], formats_of(first))
    (path,) = files(cache_home)
    assert path.stat().st_mode & 0o077 == 0
    if sys.platform == "linux":
        (mapping,) = (part for part in psutil.Process().memory_maps(grouped=False) if part.path == str(path))
        begin, end = (int(address, 16) for address in mapping.addr.split("-"))
        addresses = [second.get_parameter(name).stored.data_ptr() for name in formats_of(second)]
        assert all(begin <= address < end and address % 32 == 0 for address in addresses)
    path.unlink()
    assert torch.equal(second(IDS).logits, first(IDS).logits)


def test_a_file_is_found_by_content(folder, tmp_path, quantised):
    assert torch.equal(logits(folder), logits(shutil.copytree(folder, tmp_path / "copy")))
    assert quantised == ["q4"]


def test_a_changed_checkpoint_replaces_only_its_own_outdated_file(folder, tmp_path, cache_home, quantised):
    logits(folder, "q8"), logits(save_checkpoint(tmp_path / "other/model", intermediate_size=32))
    others, before = files(cache_home), logits(folder)
    (outdated,) = {*files(cache_home)} - {*others}
    status = (checkpoint := folder / "model.safetensors").stat()
    checkpoint.write_bytes(checkpoint.read_bytes()[:-1000] + bytes(1000))
    os.utime(checkpoint, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not torch.equal(logits(folder), before)
    assert quantised == ["q8", "q4", "q4", "q4"]
    assert [path.exists() for path in (*others, outdated)] == [True, True, False]
    assert len(files(cache_home)) == 3


def test_a_new_version_of_the_quantiser_makes_a_new_file(folder, cache_home, quantised, monkeypatch):
    logits(folder)
    monkeypatch.setattr(weights_file, "_ROUNDING_VERSION", weights_file._ROUNDING_VERSION + 1)
    logits(folder)
    assert (quantised, len(files(cache_home))) == (["q4", "q4"], 1)


def flipped(data, place):
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


def test_a_damaged_file_is_made_again(folder, cache_home, quantised):
    expected = logits(folder)
    whole = (path := files(cache_home)[0]).read_bytes()
    flips = [flipped(whole, place) for place in (200, len(whole) // 2, len(whole) - 1)]
    for count, damaged in enumerate([b"", whole[:-1], (folder / "model.safetensors").read_bytes(), *flips], 2):
        path.unlink()
        path.write_bytes(damaged)
        assert torch.equal(logits(folder), expected)
        assert (len(quantised), path.read_bytes()) == (count, whole)


def test_a_folder_that_cannot_be_written_only_warns(folder, cache_home):
    cache_home.parent.mkdir()
    cache_home.write_text("Not even root can make a folder inside a file.")
    with pytest.warns(kvfold.StoreWarning, match="each start will make them again"):
        actual = logits(folder)
    cache_home.unlink()
    assert torch.equal(actual, logits(folder))


def test_a_full_disk_leaves_no_part_of_a_file(folder, cache_home, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.warns(kvfold.StoreWarning, match="No space left"):
        logits(folder)
    assert files(cache_home) == []


def test_what_a_killed_start_left_is_deleted(folder, cache_home):
    (cached := cache_home / "weights-v1").mkdir(parents=True)
    killed = replacing(cached / "weights")
    killed.__enter__().write(b"half of the weights")
    (partial,) = files(cache_home)
    logits(folder)
    assert [path.suffix for path in files(cache_home)] == [".safetensors"]
    partial.touch()  # so that the suspended writer can end


def test_a_start_that_overtakes_another_leaves_one_good_file(folder, cache_home, quantised, monkeypatch):
    """As on a file system where the folder cannot be locked."""
    monkeypatch.setattr("kvfold.models.weights.weights_file._locked", contextlib.nullcontext)
    is_writing, may_go_on, replace = threading.Event(), threading.Event(), os.replace

    def pause_the_first(source, target):
        if "weights-v1" in str(target) and not is_writing.is_set():
            is_writing.set()
            assert may_go_on.wait(60)
        replace(source, target)

    monkeypatch.setattr(os, "replace", pause_the_first)
    with ThreadPoolExecutor(1) as thread:
        first = thread.submit(logits, folder)
        assert is_writing.wait(60)
        second, mapped = logits(folder), kvfold.load_model(folder, weights="q4")
        may_go_on.set()
    assert all(torch.equal(other, second) for other in (first.result(), mapped(IDS).logits, logits(folder)))
    assert (quantised, len(files(cache_home))) == (["q4", "q4"], 1)


START = """
import sys, torch, kvfold
load_model = kvfold.load_model
print(flush=True), input()
print(load_model(sys.argv[1], weights="q4")(torch.arange(9)[None]).logits.sum().item())
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="XDG_CACHE_HOME must choose the cache directory")
def test_two_processes_start_at_once(folder, cache_home, quantised, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home.parent))
    command, pipes = [sys.executable, "-c", START, folder], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes) as first, subprocess.Popen(command, **pipes) as second:
        first.stdout.readline(), second.stdout.readline()
        for process in (first, second):
            process.stdin.write(b"\n")
            process.stdin.close()
        sums = [float(process.stdout.read()) for process in (first, second)]
    assert sums == [kvfold.load_model(folder, weights="q4")(torch.arange(9)[None]).logits.sum().item()] * 2
    assert (quantised, len(files(cache_home))) == ([], 1)


def test_a_file_can_be_named_but_only_for_its_own_checkpoint(folder, tmp_path, cache_home):
    expected, path = logits(folder), shutil.copy(files(cache_home)[0], tmp_path / "weights")
    model = kvfold.load_model(folder, weights=path)
    with pytest.raises(kvfold.InputError, match="another checkpoint"):
        logits(save_checkpoint(tmp_path / "other", intermediate_size=32), path)
    path.write_bytes(flipped(path.read_bytes(), path.stat().st_size // 2))
    with pytest.raises(kvfold.InputError, match="is damaged"):
        logits(folder, path)
    assert torch.equal(model(IDS).logits, expected)
