"""A store's directory that cannot be written still gives hits, and `kvfold store` still reads it."""

import contextlib
import json
import multiprocessing
import os
import resource
import sqlite3
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
import torch
from support import model_pair, put, tokens

import kvfold

NOBODY = 65534


@pytest.fixture
def directory():
    """A store of one text, in a place that another user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        with kvfold.Store(disk=folder) as store:
            put(store, model_pair("llama")[0], tokens(1, 192))
            store.open(model_pair("llama")[0], "exact", tokens(1, 192))
        yield Path(folder)


def set_modes(directory, mode):
    for path in [directory, *directory.rglob("*")]:
        path.chmod(mode)


def lose_root():
    if os.geteuid() == 0:
        os.setuid(NOBODY)


def without_permission(directory):
    set_modes(directory, 0o555)
    lose_root()


def without_room(directory):
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))


def in_child(function):
    """Forks, which spares the imports. It is safe because the child computes on one thread."""

    def work():
        torch.set_num_threads(1)
        try:
            sender.send(function())
        except BaseException:
            sender.send(AssertionError(traceback.format_exc()))

    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    (child := context.Process(target=work, daemon=True)).start()
    sender.close()
    assert receiver.poll(120)
    result = receiver.recv()
    child.join()
    if isinstance(result, BaseException):
        raise result
    return result


def leave_hot_journal(index):
    """As a writer does that is killed in the middle of a transaction."""
    with contextlib.closing(sqlite3.connect(index, isolation_level=None)) as database:
        database.executescript(
            "PRAGMA cache_size = 1; BEGIN; DELETE FROM entries; CREATE TABLE t AS SELECT zeroblob(99999)"
        )
        files = {path: path.read_bytes() for path in index.parent.glob("index.sqlite*")}
    assert len(files) == 2
    for path, data in files.items():
        path.write_bytes(data)


def switch_to_wal(index):
    with contextlib.closing(sqlite3.connect(index)) as database:
        database.execute("PRAGMA journal_mode = WAL")


HARMS = {
    "whole": lambda index: None,
    "no index": lambda index: [index.unlink(), index.with_name("lock").unlink()],
    "empty index": lambda index: index.write_bytes(b""),
    "damaged index": lambda index: index.write_bytes(index.read_bytes()[:4096] + b"x" * 30000),
    "hot journal": leave_hot_journal,
    "wal": switch_to_wal,
}


@pytest.mark.parametrize("restrict", [without_permission, without_room])
@pytest.mark.parametrize("harm", HARMS)
def test_hits_and_commands(directory, restrict, harm, run):
    model, ids = model_pair("llama")[0], tokens(1, 192)
    commands = [("store", command, directory, "--json") for command in ("ls", "stats", "verify")]
    assert [run(*command)[0] for command in commands] == [0, 0, 0]  # which also imports all that the child needs
    HARMS[harm](directory / "kvfold-v1/index.sqlite")

    def use():
        restrict(directory)
        with warnings.catch_warnings(record=True) as caught, kvfold.Store(disk=directory, disk_bytes="1GiB") as store:
            warnings.simplefilter("always")
            hits = [store.open(model, "exact", text).get_seq_length() for text in (ids, tokens(1, 192, seed=5))]
            store.flush()
            assert (caught, store.stats().bytes_by_tier["disk"] > 190_000) == ([], True)
            put(store, model, tokens(1, 192, seed=5))
            hits.append(store.open(model, "exact", ids).get_seq_length())
        return hits, [str(warning.message) for warning in caught], [run(*command) for command in commands]

    hits, said, reports = in_child(use)
    assert hits == [191, 0, 191]
    assert [message.partition(" at ")[0] for message in said] == ["Cannot write the store"]
    assert [status for status, _, _ in reports] == [0, 0, 0], reports
    listed, totals, verified = (json.loads(output) for _, output, _ in reports)
    assert (listed[0]["entries"], totals["entries"], verified) == (4, 4, {"entries": 4, "damaged": []})


def test_a_store_that_cannot_be_read_or_made_is_refused(directory, run):
    def use():
        set_modes(directory, 0o555)
        (directory / "kvfold-v1").chmod(0)
        lose_root()
        for folder in (directory, directory / "new"):
            with pytest.raises(kvfold.InputError, match="Permission denied"):
                kvfold.Store(disk=folder)
        return run("store", "ls", directory)

    run("store", "ls", directory)
    status, _, notes = in_child(use)
    assert (status, "Permission denied" in notes) == (2, True)


def test_prune_says_that_a_read_only_store_cannot_be_changed(directory, run):
    run("store", "prune", directory)
    status, _, notes = in_child(lambda: without_permission(directory) or run("store", "prune", directory, "--all"))
    assert (status, "Permission denied" in notes, len(list(directory.rglob("*.safetensors")))) == (2, True, 4)
