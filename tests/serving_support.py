"""What the engine's and the server's tests share."""

import contextlib
import gc
import http.client
import json
import threading
import time
from unittest import mock

import torch
from support import build_model, tokens

from kvfold.cache.model_runner import ModelRunner


def prompts_of(*lengths, seed=0):
    return [tokens(length, seed=seed + index).tolist() for index, length in enumerate(lengths)]


def steady_model(kv_heads=2):
    """Return a model whose matrix products do not depend on the batch, where rounding could flip a quantised code."""
    model = build_model("llama", num_key_value_heads=kv_heads)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.register_forward_hook(lambda linear, given, _: (given[0].double() @ linear.weight.double().T).float())
    return model


def stock_reply(model, prompt, new):
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, do_sample=False)
    return output[0, len(prompt) :].tolist()


def wait_until(condition, seconds=60, interval=0.002):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(interval)


def assert_no_page_has_leaked(engine):
    """Check for leaks with the collector off, so that a page which only a reference cycle holds counts as one."""
    memory = engine.loop.core.memory
    wait_until(lambda: not engine.loop._live)
    if memory.connector:
        memory.connector.flush()
    assert engine.stats().running_bytes == 0
    gc.disable()
    try:
        while memory.prefix_cache.evict():
            pass
        assert memory.used_bytes == 0
        assert all(slab.used == 0 for pool in memory.kv_manager.pools for slab in pool.slabs if slab)
    finally:
        gc.enable()


class Gate:
    """Holds each forward pass until the test lets it through."""

    def __init__(self):
        self._tickets, self.arrived, self.is_open = threading.Semaphore(0), 0, False

    def __call__(self):
        self.arrived += 1
        assert self.is_open or self._tickets.acquire(timeout=60)

    def let(self, passes):
        """Let `passes` forward passes through, and return once the next is held."""
        wait_until(lambda: self.arrived)
        expected = self.arrived + passes
        if passes:
            self._tickets.release(passes)
        wait_until(lambda: self.arrived >= expected)

    def open(self):
        self.is_open = True
        self._tickets.release()


@contextlib.contextmanager
def gated(model):
    """Hold the model's forward passes at a `Gate`. It uses no hook, which an engine would take for a model change."""
    gate, forward = Gate(), ModelRunner.forward

    def forward_when_let(runner, *arguments, **options):
        if runner.model is model:
            gate()
        return forward(runner, *arguments, **options)

    with mock.patch.object(ModelRunner, "forward", forward_when_let):
        try:
            yield gate
        finally:
            gate.open()


def send(port, path, body=None, key="secret-key", **headers):
    """Send a request, and return the connection without reading its response."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=60)
    data = json.dumps(body) if isinstance(body, dict | list) else body
    connection.request("GET" if body is None else "POST", path, data, {"Authorization": f"Bearer {key}", **headers})
    return connection


def call(port, path, body=None, **options):
    with contextlib.closing(send(port, path, body, **options)) as connection:
        response = connection.getresponse()
        text = response.read().decode()
    return response.status, json.loads(text) if text.startswith("{") else text, response.headers
