"""The Redis tier against real servers that are small, slow, clustered, read-only or locked down."""

import contextlib
import logging
import random
import string
import threading
import time
import traceback
import urllib.parse
import warnings

import pytest
import redis
from redis_server import Server, free_port, throttled
from support import FIXTURES, model_pair, put, tokens

import kvfold
from kvfold.cache.store.index import Entry
from kvfold.cache.store.remote import RedisTier

MIB = 1 << 20
SECRET = "s3cr3t"

pytestmark = pytest.mark.filterwarnings("error::kvfold.StoreWarning")


@pytest.fixture
def start(tmp_path_factory):
    with contextlib.ExitStack() as stack:

        def start(*options):
            server = Server(tmp_path_factory.mktemp("redis"), *options)
            server.start()
            stack.callback(server.stop)
            return server

        yield start


def entry(number, size):
    return Entry(number.to_bytes(32), size, 0, data=random.Random(number).randbytes(1024) * (size >> 10))


def fill(store, number):
    put(store, model_pair("llama")[0], tokens(1, 192, seed=number))


def cached_tokens(store, number):
    return store.open(model_pair("llama")[0], "exact", tokens(1, 192, seed=number)).get_seq_length()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru", "volatile-lru"])
@pytest.mark.parametrize(("size", "count"), [(100 << 10, 70), (2 * MIB + 1024, 3), (9 * MIB, 1)])
def test_a_small_server_is_never_filled(start, policy, size, count):
    server = start("--maxmemory", "20mb", "--maxmemory-policy", policy)
    server.client.set("theirs", b"x" * MIB, ex=1000)
    tier, done, failures = RedisTier(server.url, None), threading.Event(), []

    def other_client():
        while not done.wait(0.001):
            try:
                server.client.set("counter", "x" * 1000)
            except redis.RedisError as error:
                failures.append(error)

    (thread := threading.Thread(target=other_client)).start()
    try:
        for text in range(5):
            entries = [entry(count * text + place, size) for place in range(count)]
            assert tier.add(entries, keys := [item.key for item in entries], {})
            assert tier.get(keys) == [item.data for item in entries]
    finally:
        done.set()
        thread.join()
    info = server.client.info()
    assert (failures, info["evicted_keys"], server.client.strlen("theirs")) == ([], 0, MIB)
    assert info["used_memory_peak"] < 20 * MIB
    assert tier.used_bytes() == sum(map(server.client.strlen, server.entries()))


def test_a_store_keeps_the_newest_texts_under_maxmemory_and_names_that_limit(start):
    server = start("--maxmemory", "3mb")
    with kvfold.Store(redis=server.url) as store:
        for number in range(12):
            fill(store, number)
        assert (cached_tokens(store, 0), cached_tokens(store, 11), store.stats().failures) == (0, 191, 0)
        with pytest.warns(kvfold.StoreWarning, match="does not fit under the maxmemory"):
            put(store, model_pair("llama")[0], tokens(1, 2000))
    assert server.client.set("theirs", "x")


def test_a_server_that_is_over_its_limit_already_can_be_emptied_and_written(server):
    tier, entries = RedisTier(server.url, None), [entry(number, MIB) for number in range(30)]
    assert tier.add(entries, [], {})
    server.client.config_set("maxmemory", "20mb")
    with pytest.raises(redis.exceptions.OutOfMemoryError):
        server.client.set("theirs", "x")
    tier.remove([entries[0].key])
    assert len(server.entries()) == 29
    assert tier.add([entry(99, MIB)], [], {})
    assert server.client.set("theirs", "x")


def test_a_server_that_others_keep_full_and_that_evicts_by_itself_still_takes_texts(start):
    server = start("--maxmemory", "8mb", "--maxmemory-policy", "allkeys-lru")
    for number in range(100):
        server.client.set(number, b"x" * 100_000)
    time.sleep(1.1)  # the server's clock of last use ticks in seconds
    with kvfold.Store(redis=server.url) as store:
        fill(store, 1)
        assert cached_tokens(store, 1) > 0


def test_the_limit_is_learnt_where_an_acl_hides_it(start):
    server = start("--maxmemory", "20mb")
    server.client.execute_command("ACL SETUSER kv on >word ~{kvfold-v1}:* +@read +@write +@scripting")
    tier = RedisTier(server.url.replace("//", "//kv:word@"), None)
    for number in range(40):
        assert tier.add([item := entry(number, MIB)], [], {})
        assert tier.get([item.key]) == [item.data]
    assert server.client.set("theirs", b"x" * MIB)


def test_48_mib_at_12_mib_a_second(server):
    large = entry(1, 48 * MIB)
    with throttled(server, 12 * MIB) as url, contextlib.closing(RedisTier(url, None)) as tier:
        assert tier.add([large], [], {})
        assert tier.get([large.key]) == [large.data]


def test_any_node_of_a_cluster_will_do(start):
    buses = free_port(), free_port()
    empty, owner = (start("--cluster-enabled", "yes", "--cluster-port", bus) for bus in buses)
    with kvfold.Store(redis=empty.url) as store, pytest.warns(kvfold.StoreWarning, match="its cluster is down"):
        assert cached_tokens(store, 1) == 0
    owner.client.execute_command("CLUSTER", "ADDSLOTSRANGE", 0, 16383)
    empty.client.execute_command("CLUSTER", "MEET", "127.0.0.1", owner.port, buses[1])
    wait_until(lambda: all(b"state:ok" in node.client.execute_command("CLUSTER", "INFO") for node in (empty, owner)))
    with kvfold.Store(redis=empty.url) as store:
        fill(store, 1)
    for node in (empty, owner):
        with kvfold.Store(redis=node.url) as store:
            assert cached_tokens(store, 1) == 191


@pytest.mark.parametrize("cause", ["read-only replica", "ACL forbids"])
def test_a_server_that_refuses_writes_gives_hits_and_says_why_a_put_is_lost(server, start, cause):
    with kvfold.Store(redis=server.url) as store:
        fill(store, 1)
    if cause == "ACL forbids":
        server.client.execute_command("ACL SETUSER reader on >word ~* +@read")
        url = server.url.replace("//", "//reader:word@")
    else:
        server.client.config_set("repl-diskless-sync-delay", 0)
        replica = start("--replicaof", "127.0.0.1", server.port)
        wait_until(lambda: replica.client.info()["master_link_status"] == "up")
        url = replica.url
    with kvfold.Store(redis=url) as store:
        assert cached_tokens(store, 1) == 191
        store.flush()
        assert store.stats().failures == 0
        with pytest.warns(kvfold.StoreWarning, match=f"Cannot write.*{cause}"):
            fill(store, 2)
        assert cached_tokens(store, 1) == 191


@pytest.mark.parametrize("command", ["evalsha", "setrange", "expire", "strlen", "zadd", "hincrby", "rename"])
def test_an_acl_that_forbids_one_command_leaves_nothing_uncounted(server, command):
    server.client.execute_command(f"ACL SETUSER kv on >word ~* +@all -{command}")
    with kvfold.Store(redis=server.url.replace("//", "//kv:word@")) as store:
        with pytest.warns(kvfold.StoreWarning, match="ACL|can't run"):
            fill(store, 1)
        assert store.stats().bytes_by_tier["redis"] == sum(map(server.client.strlen, server.entries()))


def test_an_entry_that_is_too_long_for_the_server_is_left_out(start):
    server = start("--proto-max-bulk-len", "2mb", "--client-query-buffer-limit", "1mb")
    tier, short = RedisTier(server.url, None), [entry(number, 2 * MIB) for number in range(3)]
    assert not tier.add([*short, entry(9, 3 * MIB)], [], {})
    assert tier.limit == "the proto-max-bulk-len"
    assert tier.get([item.key for item in short]) == [item.data for item in short]
    assert [server.client.ttl(key) for key in server.entries()] == [-1] * 3


def everything_said(url, caplog):
    """Uses a store at the URL, and returns every warning, error, chained error, log line and repr that comes of it."""
    said = []
    with warnings.catch_warnings(record=True) as caught, caplog.at_level(logging.DEBUG):
        warnings.simplefilter("always")
        try:
            with kvfold.Store(redis=url) as store:
                said += [repr(store), repr(store.stats())]
        except kvfold.InputError as error:
            said += [*traceback.format_exception(error), repr(error), repr(error.__context__)]
    return " ".join([*said, *(str(warning.message) for warning in caught), caplog.text])


@pytest.mark.parametrize(
    "url",
    [
        "redis://:/{0}@{1}",
        "redis://{1}/{0}@{1}",
        "redis://user:{0}/{0}@{1}/0",
        "redis://:{0}@{0}@{1}",
        "redis://:{0}@{0}/{0}@{1}",
        "redis://:{0}@{0}#{0}@{1}",
        "redis://:{0}@{0}?{0}@{1}",
        "redis://:{0}@{0}?{0}={0}@{1}",
        "redis://:{0}[{0}]@{1}",
        "redis://:{0}\u2100@{1}",
        "redis://user:{0}",
        "redis://{0}@{1}",
        "redis://{1}?password={0}",
        "redis://{1}?password={0}@{0}",
        "redis://{1}?password={0}&{0}",
        "redis://{1}?password={0}#{0}",
        "redis://{1}?pasword={0}",
        "redis://{1}?protocol={0}",
        "redis://{1}/0&password={0}",
        "redis://{1},password={0}",
        "redis://:{0}@{1}?protocol=3",
        "rediss://:{0}@{1}?ssl_cert_reqs={0}",
        "redis:/:{0}@{1}",
        ":{0}@{1}",
        "unix://:/{0}@{2}/absent.sock",
        "unix://{2}/absent.sock?password={0}",
        "unix://{2}/absent.sock&password={0}",
    ],
)
def test_a_password_is_never_shown(url, server, tmp_path, caplog):
    server.client.config_set("requirepass", "another")
    said = everything_said(url.format(SECRET, f"127.0.0.1:{server.port}", tmp_path), caplog)
    assert "Cannot read the store" in said or "redis must be a URL" in said
    assert SECRET not in said


def test_a_server_that_quotes_the_password_back(start, caplog):
    server = start("--rename-command", "AUTH", "")
    said = everything_said(server.url.replace("//", f"//:{SECRET * 40}@"), caplog)
    assert "unknown command" in said
    assert SECRET not in said


def test_any_password_works_once_it_is_escaped(server):
    generator = random.Random(0)
    for _ in range(20):
        password = "".join(generator.choices(string.punctuation + "aZ9 é", k=12))
        server.client.acl_setuser(
            "kv", enabled=True, reset=True, passwords=[f"+{password}"], commands=["+@all"], keys=["*"]
        )
        escaped = urllib.parse.quote(password, safe="")
        for url in (server.url.replace("//", f"//kv:{escaped}@"), f"{server.url}/1?username=kv&password={escaped}"):
            with kvfold.Store(redis=url) as store:
                assert store.stats().bytes_by_tier == {"redis": 0}


def test_a_url_in_place_of_a_directory_is_refused(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(kvfold.InputError, match="not a URL"):
        kvfold.Store(disk=(url := f"redis://:{SECRET}@127.0.0.1"))
    status, _, notes = run("store", "ls", url)
    assert (status, SECRET in notes, list(tmp_path.iterdir())) == (2, False, [])


def test_books_that_the_first_release_kept_are_used(server):
    """The entries of the committed sample, under the names and with the books of docs/reference/formats.md."""
    files = sorted((FIXTURES / "v1/store").rglob("*.safetensors"))
    for moment, path in enumerate(files, 1):
        server.client.set(f"{{kvfold-v1}}:{path.stem}", path.read_bytes())
        server.client.hset("{kvfold-v1}:sizes", path.stem, path.stat().st_size)
        server.client.zadd("{kvfold-v1}:order", {path.stem: moment})
    total = sum(path.stat().st_size for path in files)
    numbers = {"bytes": total, "entries": len(files), "clock": len(files), "cap": total + 1023}
    server.client.hset("{kvfold-v1}:numbers", mapping=numbers)
    tier, keys = RedisTier(server.url, None), [bytes.fromhex(path.stem) for path in files]
    assert tier.get(keys) == [path.read_bytes() for path in files]
    assert tier.add([entry(1, 1024)], [], {})
    assert tier.present(keys) == set(keys[1:])
