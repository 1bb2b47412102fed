"""Clients that leave, stall or crowd in, and the command from its start to SIGTERM."""

import collections
import gc
import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from serving_support import assert_no_page_has_leaked, call, gated, send, wait_until
from support import build_model, entry_files

from kvfold.server.app import Service
from kvfold.server.server import answering

LONG = {"prompt": "Hello", "max_tokens": 590, "ignore_eos": True}


def test_health_is_503_until_there_is_an_engine():
    with socket.create_server(("127.0.0.1", 0)) as listener, answering(Service("tiny", None, 1000), listener):
        port = listener.getsockname()[1]
        assert [call(port, "/health")[0], call(port, "/v1/completions", LONG)[0]] == [503, 503]


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_running_and_waiting_requests_and_a_full_queue_gets_a_429(serving, loaded, stream):
    with serving(max_running=1, max_waiting=1) as served, gated(loaded[0]) as gate:
        engine, connections = served.engine, [send(served.port, "/v1/completions", LONG | {"stream": stream})]
        gate.let(2)
        connections.append(send(served.port, "/v1/completions", LONG | {"stream": stream}))
        wait_until(lambda: engine.stats().waiting == 1)
        status, body, headers = call(served.port, "/v1/completions", LONG)
        assert (status, body["error"]["type"], headers["Retry-After"]) == (429, "rate_limit_error", "1")
        for connection in connections:
            connection.close()
        wait_until(lambda: len(engine.loop._cancelled) == 2)
        gate.open()
        assert_no_page_has_leaked(engine)
        assert (engine.stats().finished["cancelled"], engine.stats().steps) == (2, 3)


@pytest.mark.parametrize("many", [{"n": 16}, {"prompt": ["Hello"] * 16}])
def test_requests_with_many_choices_leave_slots_for_others(serving, loaded, many):
    with serving(max_running=8) as served, gated(loaded[0]) as gate:
        engine, connections = served.engine, []
        for running, body in ((4, LONG | many), (6, LONG | many), (7, LONG)):
            connections.append(send(served.port, "/v1/completions", body))
            wait_until(lambda: len(engine.loop._live) == min(16 * len(connections), 33))
            gate.let(8)
            assert engine.stats().running == running
        for connection in connections:
            connection.close()
        wait_until(lambda: len(engine.loop._cancelled) == 33)
        gate.open()
        assert_no_page_has_leaked(engine)
        assert engine.stats().finished["cancelled"] == 33
        answer = call(served.port, "/v1/completions", LONG | many | {"max_tokens": 2})[1]
        assert answer["usage"]["completion_tokens"] == 32


def test_a_reader_that_stalls_holds_up_nobody(serving):
    with serving() as served, socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", served.port))
        body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 100, "ignore_eos": True, "n": 32}
        data = json.dumps(body | {"stream": True, "logprobs": True, "top_logprobs": 20})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n"
        stalled.sendall(f"{head}Authorization: Bearer secret-key\r\n\r\n{data}".encode())
        wait_until(lambda: served.engine.stats().finished["length"] == 32)
        assert served.engine.stats().running_bytes == 0
        assert served.client.completions.create(model="tiny", prompt="a", max_tokens=3).usage.completion_tokens == 3


def test_a_failure_in_the_model_reaches_only_its_client(serving, loaded):
    def trap(module, given):
        if (given[0] == 777).any():
            raise ValueError("secret")

    with serving() as served, loaded[0].register_forward_pre_hook(trap):
        create = served.client.completions.create
        with pytest.raises(openai.InternalServerError, match="failed with ValueError"):
            create(model="tiny", prompt=[5, 777])
        with pytest.raises(openai.APIError, match="failed with ValueError"):
            list(create(model="tiny", prompt=[5, 777], stream=True))
        assert create(model="tiny", prompt=[5, 6], temperature=0).usage.completion_tokens == 16


def test_two_thousand_mixed_requests_leave_nothing_behind(serving):
    def request(seed):
        choose = random.Random(seed)
        prompt = [9] * choose.choice([0, 70]) + [choose.randrange(3, 100) for _ in range(choose.randint(1, 60))]
        body = {"prompt": prompt, "max_tokens": choose.randint(1, 6), "stream": choose.random() < 0.5, "seed": seed}
        kind = choose.choices(["fine", "two", "leaves", "bad", "huge"], [10, 1, 3, 2, 1])[0]
        if kind == "leaves":
            connection = send(served.port, "/v1/completions", body | {"max_tokens": 100, "ignore_eos": True})
            if body["stream"]:
                connection.getresponse().readline()
            connection.close()
            return kind, None
        changes = {"two": {"n": 2, "logprobs": 1, "echo": True}, "bad": {"top_p": 7}, "huge": {"prompt": [9] * 700}}
        status, answer, _ = call(served.port, "/v1/completions", body | changes.get(kind, {}))
        assert status != 200 or (answer.endswith("[DONE]\n\n") if body["stream"] else answer["choices"])
        assert status != 200 or '"error"' not in str(answer)
        return kind, status

    with serving("q4", build_model("llama", max_position_embeddings=600), kv_memory=600_000, max_waiting=9) as served:
        outcomes, objects = collections.Counter(), []
        for seeds in (range(1000), range(1000, 2000)):
            with ThreadPoolExecutor(16) as clients:
                outcomes.update(clients.map(request, seeds))
            assert_no_page_has_leaked(served.engine)
            gc.collect()
            objects.append(len(gc.get_objects()))
        stats = served.engine.stats()
    refused = {("fine", 429), ("two", 429)}
    assert set(outcomes) - refused == {("fine", 200), ("two", 200), ("leaves", None), ("bad", 400), ("huge", 400)}
    assert stats.finished["error"] == 0 < stats.finished["cancelled"]
    assert stats.peak_bytes <= 600_000
    assert objects[1] - objects[0] < 500


def test_the_command_serves_then_drains_on_sigterm_and_flushes_its_store(model_folder, tmp_path):
    command = [sys.executable, "-m", "kvfold", "serve", model_folder, "--port", "0", "--store", tmp_path / "kv"]
    options = ["--api-key", "k", "--served-name", "tiny", "--spill-dir", tmp_path]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as process:
        killer, log = threading.Timer(120, process.kill), ""
        killer.start()
        try:
            while not (address := re.search(r"http://127\.0\.0\.1:\d+/v1", log)):
                log += (line := process.stderr.readline())
                assert line, log
            with openai.OpenAI(base_url=address[0], api_key="k") as client:
                options = {"stream_options": {"include_usage": True}, "extra_body": {"ignore_eos": True}}
                stream = client.completions.create(
                    model="tiny", prompt="xylophone", max_tokens=200, stream=True, **options
                )
                next(stream)
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].usage.completion_tokens == 200
            log += process.stderr.read()
            assert process.wait() == 0
        finally:
            killer.cancel()
            process.kill()
    assert "with f16" in log
    assert "/v1/completions 200" in log
    assert "xylophone" not in log
    assert len(entry_files(tmp_path / "kv")) == 4


def test_the_command_refuses_bad_settings_before_it_loads(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, words in (
            (["--port", taken.getsockname()[1]], "already in use"),
            (["--kv-memory", "much"], "--kv-memory must be"),
            (["--recipe", "q5"], "Unknown recipe part"),
            (["--api-key", " "], "--api-key is empty"),
        ):
            status, _, errors = run("serve", "no/such/model", *arguments)
            assert (status, words in errors, errors.count("\n")) == (2, True, 1)


def test_the_commands_options_reach_the_engine(run, model_folder, tmp_path, monkeypatch):
    def serve(service, listener, starting, drain_seconds):
        with starting as engine:
            seen.append((str(engine.recipe), engine.policy, engine.max_waiting, engine.stats().kv_memory))

    seen = []
    monkeypatch.setattr("kvfold.server.server.serve", serve)
    monkeypatch.setattr(sys.modules["kvfold.cli.serve"], "_log_to_standard_error", lambda: None)
    options = "--recipe", "q8", "--policy", "chunked", "--max-waiting", 7, "--kv-memory", "3MiB", "--port", 0
    status, _, errors = run("serve", model_folder, *options, "--preemption", "SWAP", "--spill-dir", tmp_path / "swap")
    assert (status, seen, (tmp_path / "swap").is_dir()) == (0, [("q8", "chunked", 7, 3 << 20)], True), errors
