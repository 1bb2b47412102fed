"""A real Ray on loopback, with two replicas and a real Redis. Each start takes half a minute, so each test is long."""

import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import anthropic
import openai
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from serving_support import stock_reply, wait_until
from support import build_model, tokens
from tool_support import ASKED, SPELLINGS, TOOLS, chat_model, saying, tokenizer_for

import kvfold
from kvfold import InputError
from kvfold.engine.settings import EngineSettings
from kvfold.server.cluster.settings import ClusterSettings

pytest.importorskip("ray")

APPLICATION = """
import sys
from kvfold.server.cluster.launch import connected
with connected(None):
    from ray import serve
    from kvfold.cluster.app import build
    serve.start(http_options={"host": "127.0.0.1", "port": int(sys.argv[1])})
    serve.run(build(dict(pair.split("=") for pair in sys.argv[2:])))
    print(f"Serving at http://127.0.0.1:{sys.argv[1]}/v1", file=sys.stderr, flush=True)
    sys.stdin.read()
"""

TWO_NODES = """
import os, subprocess, sys
from kvfold.server.cluster import launch
os.environ.update(launch._PRIVATE | launch._ON_LOOPBACK)
from ray.cluster_utils import Cluster
with launch._without_api_server():
    ray = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
    ray.add_node(num_cpus=1)
subprocess.run([sys.executable, "-m", "kvfold", "serve", *sys.argv[1:], "--ray-address", ray.address])
"""


class Cluster:
    def __init__(self, process, mark):
        self.process, self._mark, self.log = process, mark.encode(), []
        threading.Thread(target=lambda: self.log.extend(iter(process.stderr.readline, "")), daemon=True).start()

    def connect(self):
        wait_until(lambda: self.process.poll() is not None or "/v1" in "".join(self.log), 300, interval=0.1)
        match = re.search(r"(http://127\.0\.0\.1:\d+)/v1", "".join(self.log))
        assert match, "".join(self.log)
        self.address, self.client = match[1], openai.OpenAI(base_url=match[0], api_key="k", max_retries=0, timeout=200)

    def processes(self):
        """Return the command of each process that the cluster has started, found by its working directory."""
        commands = {}
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark in os.fsencode((folder / "cwd").readlink()):
                    commands[int(folder.name)] = (folder / "cmdline").read_text()
        return commands

    def metric(self, name, **labels):
        with urllib.request.urlopen(f"{self.address}/metrics") as response:
            samples = [
                sample
                for family in text_string_to_metric_families(response.read().decode())
                for sample in family.samples
            ]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"kvfold_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for_replicas(self, count):
        """Polls slowly, since a busy loop over /metrics would take a core from the replica that is starting."""
        wait_until(lambda: self.metric("replica_up") == count, 200, interval=0.25)

    def complete(self, prompt, count=6, **options):
        return self.client.completions.create(model="", prompt=prompt, max_tokens=count, temperature=0, **options)

    def ids(self, prompt, count=6):
        return list(map(int, self.complete(prompt, count).choices[0].text.split()))

    def cached(self, prompt):
        return self.complete(prompt).usage.prompt_tokens_details.cached_tokens


@contextlib.contextmanager
def started(tmp_path, *arguments, waits=True):
    (folder := tmp_path / uuid.uuid4().hex).mkdir()
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = os.environ | {"RAY_worker_niceness": "0"}  # or other tests would starve the replicas
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **pipes) as process:
        cluster = Cluster(process, folder.name)
        try:
            if waits:
                cluster.connect()
            yield cluster
        finally:
            print(*cluster.log, sep="")  # which pytest shows after a failure
            for number in cluster.processes():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(number, signal.SIGKILL)


def listening(processes):
    """Yield the addresses on which the processes listen for TCP."""
    links = set()
    for descriptor in (descriptor for number in processes for descriptor in Path(f"/proc/{number}/fd").iterdir()):
        with contextlib.suppress(OSError):
            links.add(str(descriptor.readlink()))
    for table in Path("/proc/net").glob("tcp*"):
        for _, local, _, state, *_, inode in (line.split()[:10] for line in table.read_text().splitlines()[1:]):
            if state == "0A" and f"socket:[{inode}]" in links:
                words = bytes.fromhex(local.partition(":")[0])
                address = ipaddress.ip_address(
                    b"".join(words[start : start + 4][::-1] for start in range(0, len(words), 4))
                )
                yield getattr(address, "ipv4_mapped", None) or address


def converse(cluster, seeds, turns=3):
    """Run conversations, and return for each later turn whether the whole previous turn was cached."""

    def talk(seed):
        text, hits = tokens(40, seed=0).tolist() + tokens(100, seed=seed).tolist(), []
        for _ in range(turns):
            before, reply = len(text) - 20, cluster.complete(text)
            hits.append(reply.usage.prompt_tokens_details.cached_tokens >= before - 1)
            text += [*map(int, reply.choices[0].text.split()), *range(2, 22)]
        return hits[1:]

    with ThreadPoolExecutor(4) as users:
        return [hit for hits in users.map(talk, seeds) for hit in hits]


def test_replicas_answer_as_one_server_does_and_outlive_faults(save, server, tmp_path):
    model = build_model("llama")
    options = "--recipe", "exact", "--dtype", "float32", "--redis", server.url, "--port", 0, "--max-ttft", 1000
    with started(tmp_path, "-m", "kvfold", "serve", save(model), "--replicas", 2, *options) as cluster:
        prompts = [tokens(200, seed=seed).tolist() for seed in range(1, 9)]
        with ThreadPoolExecutor(4) as users:
            assert list(users.map(cluster.ids, prompts)) == [stock_reply(model, prompt, 6) for prompt in prompts]
        streamed = "".join(chunk.choices[0].text for chunk in cluster.complete(prompts[0], stream=True))
        assert list(map(int, streamed.split())) == stock_reply(model, prompts[0], 6)
        with pytest.raises(openai.BadRequestError, match="context"):
            cluster.complete(prompts[0], 5000, stream=True, extra_body={"min_tokens": 5000})
        wait_until(lambda: cluster.metric("generated_tokens_total") == 9 * 6)
        assert all(cluster.metric("steps_total", replica=f"replica-{number}") for number in (0, 1))
        assert all(address.is_loopback for address in listening(cluster.processes()))

        # Both replicas get streams and whole replies, and then one is killed.
        streams = [cluster.complete(prompt, 1500, stream=True) for prompt in prompts]
        for stream in streams:
            next(stream)
        with ThreadPoolExecutor(16) as users:
            whole = [users.submit(cluster.ids, prompt, 150) for prompt in prompts]
            wait_until(lambda: cluster.metric("requests_running") > 8 + 4)
            (victim,) = (number for number, name in cluster.processes().items() if "replica-0" in name)
            os.kill(victim, signal.SIGKILL)
            endings = [users.submit(drained, stream, whole) for stream in streams]
            assert [future.result()[:20] for future in whole] == [stock_reply(model, prompt, 20) for prompt in prompts]
            lost = [future.result() for future in endings if future.result()]
        assert 0 < len(lost) < 8
        assert all("replica was lost" in error for error in lost)
        assert cluster.metric("retries_total") > 0

        cluster.wait_for_replicas(2)
        (survivor,) = (number for number, name in cluster.processes().items() if "replica-1" in name)
        wait_until(lambda: not cluster.metric("requests_running"))
        os.kill(survivor, signal.SIGKILL)
        assert all(cluster.cached([*prompt, 5, 6]) >= 192 for prompt in prompts)
        wait_until(lambda: cluster.metric("prefix_hits_total", tier="redis", replica="replica-0") == 8)

        server.stop()
        cluster.wait_for_replicas(2)
        hits = converse(cluster, range(20, 28))
        assert sum(hits) >= 0.9 * len(hits)

        stream = cluster.complete(prompts[0], 100, stream=True, stream_options={"include_usage": True})
        next(stream)
        cluster.process.send_signal(signal.SIGTERM)
        assert list(stream)[-1].usage.completion_tokens == 100
        assert cluster.process.wait(120) == 0, "".join(cluster.log)
        wait_until(lambda: not cluster.processes(), 20)


def drained(stream, others):
    """Read a stream until the `others` are done, and return its error, if it has one."""
    with stream:
        try:
            for _ in stream:
                if all(future.done() for future in others):
                    break
        except openai.APIError as error:
            return str(error)
    return None


@pytest.mark.parametrize(("replicas", "cpus", "expected"), [(8, 1, 8), (64, 4, 4), (64, 16, 1), (200, 0.1, 160)])
def test_replicas_that_may_share_a_machine_share_its_memory(monkeypatch, replicas, cpus, expected):
    from kvfold.server.cluster.replica import neighbours_among

    nodes = [{"NodeID": "head", "Resources": {}}, {"NodeID": "worker", "Resources": {"CPU": 16.0}}]
    context = SimpleNamespace(get_node_id=lambda: "worker", get_assigned_resources=lambda: {"CPU": cpus})
    monkeypatch.setattr("ray.nodes", lambda: nodes)
    monkeypatch.setattr("ray.get_runtime_context", lambda: context)
    assert neighbours_among(replicas) == expected


def test_the_applications_arguments_are_converted_or_refused_by_name(monkeypatch):
    from kvfold.server.cluster import app

    seen = []
    monkeypatch.setattr(app, "replicas_of", lambda settings: seen.append(settings) or [])
    app.build({"model": 7, "replicas": "2", "max-ttft": "0.5", "share_prefixes": "False", "kv_memory": "1MiB"})
    engine = EngineSettings(model="7", share_prefixes=False, kv_memory=1 << 20)
    assert seen == [ClusterSettings(engine=engine, replicas=2, max_ttft=0.5)]
    with pytest.raises(InputError, match=r"replicas='two'.*integer"):
        app.build({"model": "m", "replicas": "two"})


@pytest.mark.slow
def test_the_application_with_prefill_and_decode_apart(save, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        model, port = build_model("llama"), probe.getsockname()[1]
    options = (
        "recipe=exact",
        "dtype=float32",
        "prefill_replicas=1",
        "decode_replicas=1",
        "replica_cpus=0.5",
        "api_key=k",
    )
    with started(tmp_path, "-c", APPLICATION, port, f"model={save(model)}", *options) as cluster:
        prompts = [tokens(length, seed=length).tolist() for length in (700, 40, 2, 1)]
        with ThreadPoolExecutor(4) as users:
            assert list(users.map(cluster.ids, prompts)) == [stock_reply(model, prompt, 6) for prompt in prompts]
        scores = cluster.complete(prompts[1], echo=True, logprobs=1).choices[0].logprobs.token_logprobs
        assert len(scores) == 40 + 6
        assert cluster.cached([*prompts[0], 5]) == 699
        assert all(address.is_loopback for address in listening(cluster.processes()))
        assert cluster.metric("handovers_total") == 4
        assert cluster.metric("handover_bytes_total") > 2 * 699 * 1024
        wait_until(lambda: cluster.metric("generated_tokens_total", replica="decode-0") == 6 * 6)
        assert cluster.metric("read_tokens_total", replica="decode-0") == 5 + 40
        with pytest.raises(openai.AuthenticationError):
            cluster.client.with_options(api_key="other").models.list()


@pytest.mark.slow
def test_on_two_nodes_a_killed_prefill_replica_loses_no_request(save, tmp_path):
    model = build_model("llama")
    options = "--recipe", "exact", "--dtype", "float32", "--prefill-replicas", 1, "--decode-replicas", 1, "--port", 0
    with started(tmp_path, "-c", TWO_NODES, save(model), *options) as cluster:

        def replica(name):
            return psutil.Process(next(number for number, command in cluster.processes().items() if name in command))

        prefill, prompts = replica("prefill-0"), [tokens(700, seed=seed).tolist() for seed in range(5)]
        assert prefill.ppid() != replica("decode-0").ppid()  # each node's raylet starts its workers
        assert all(address.is_loopback for address in listening(cluster.processes()))
        assert cluster.ids(prompts[0]) == stock_reply(model, prompts[0], 6)

        stream = cluster.complete(prompts[0], 300, stream=True, stream_options={"include_usage": True})
        next(stream)
        prefill.suspend()  # so that it dies with these prompts
        with ThreadPoolExecutor(4) as users:
            replies = [users.submit(cluster.ids, prompt) for prompt in prompts[1:]]
            wait_until(lambda: cluster.metric("generated_tokens_total") > 250, interval=0.1)
            prefill.kill()
            assert list(stream)[-1].usage.completion_tokens == 300
            assert [reply.result() for reply in replies] == [stock_reply(model, prompt, 6) for prompt in prompts[1:]]
        assert cluster.metric("retries_total") >= 4
        assert cluster.metric("handovers_total") == 6


@pytest.mark.slow
@pytest.mark.parametrize("starting", ["gcs_server", "ServeController", "replica-1"])
def test_ctrl_c_while_the_cluster_starts_leaves_no_process(save, tmp_path, starting):
    arguments = "-m", "kvfold", "serve", save(build_model("llama")), "--replicas", 2, "--port", 0
    with started(tmp_path, *arguments, waits=False) as cluster:
        wait_until(lambda: any(starting in command for command in cluster.processes().values()), 200, interval=0.05)
        os.killpg(cluster.process.pid, signal.SIGINT)  # as a terminal sends it
        assert cluster.process.wait(60) == 130, "".join(cluster.log)
        wait_until(lambda: not cluster.processes(), 20)
        assert not re.search("Traceback|Serving", "".join(cluster.log))


def test_a_reply_crosses_the_wire_whole():
    from kvfold.server.cluster import wire

    text = f"<think>Hm.</think>Wait.{SPELLINGS['hermes'].two_calls}"
    with kvfold.Engine(chat_model(), tokenizer=tokenizer_for("hermes")) as engine, saying(engine.tokenizer, text):
        output = (request := engine.submit(ASKED, tools=TOOLS, logprobs=1)).result()
    assert len(output.tool_calls) == 2
    assert wire.output_of(wire.plain_output(output)) == output
    runs = wire.deltas_of(wire.plain_deltas(request.deltas))
    assert [call for run in runs for call in run.tool_calls] == output.tool_calls
    assert [run.reasoning_content + run.text for run in runs if not run.tool_calls][:2] == ["Hm.", "Wait."]


@pytest.mark.slow
def test_each_api_calls_tools_on_replicas(tmp_path):
    chat_model().save_pretrained(folder := tmp_path / "model")
    tokenizer_for("hermes").save_pretrained(folder)
    options = "--prefill-replicas", 1, "--decode-replicas", 1, "--port", 0, "--reasoning-effort", "none"
    with started(tmp_path, "-m", "kvfold", "serve", folder, *options) as cluster:
        client, clock = cluster.client, {"name": "clock", "description": "The time."}
        reply = client.chat.completions.create(
            model="", messages=ASKED, tools=TOOLS[1:], tool_choice="required", parallel_tool_calls=False
        )
        assert reply.choices[0].message.tool_calls[0].function.name == "clock"
        tools = {"tools": [{"type": "function", **clock}], "tool_choice": {"type": "function", "name": "clock"}}
        with client.responses.stream(model="", input=ASKED, **tools) as events:
            (call,) = (response := events.get_final_response()).output
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Noon"}
        later = client.responses.create(model="", input=[result], previous_response_id=response.id, **tools)
        assert later.usage.input_tokens_details.cached_tokens >= response.usage.input_tokens - 5
        messages = anthropic.Anthropic(base_url=cluster.address, api_key="k", timeout=200).messages
        tools = {"tools": [clock | {"input_schema": {}}], "tool_choice": {"type": "tool", "name": "clock"}}
        with messages.stream(model="", messages=ASKED, max_tokens=32_000, **tools) as events:
            assert next(events).message.usage.cache_read_input_tokens > 0
            assert events.get_final_message().content[0].input == {}
        with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
            client.completions.create(model="", prompt="a", stream=True, extra_body={"guided_regex": "("})
