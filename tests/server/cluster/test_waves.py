"""The gateway starts a request's choices in waves. The replicas are left out, so it needs no running Ray."""

import asyncio
from unittest import mock

import pytest
from serving_support import wait_until

from kvfold.engine.request import Request
from kvfold.engine.sampling_params import SamplingParams
from kvfold.engine.settings import EngineSettings
from kvfold.server.cluster.settings import ClusterSettings

gateway = pytest.importorskip("kvfold.server.cluster.gateway")


def test_a_request_never_fills_a_replica(model_folder, monkeypatch):
    started = []

    async def answer(self, call):
        started.append(call)
        call.accepted.done() or call.accepted.set_result(None)
        await asyncio.Event().wait()

    async def watch(self, update):
        pass

    monkeypatch.setattr(gateway.Gateway, "_answer", answer)
    monkeypatch.setattr(gateway.Link, "watch", watch)
    settings = ClusterSettings(engine=EngineSettings(model=str(model_folder), max_running=8), replicas=2)
    backend = gateway.Gateway(settings, [mock.Mock(), mock.Mock()])
    *many, single = (gateway.Call(Request([5]), True, SamplingParams(), "", []) for _ in range(21))
    try:
        asyncio.run(backend.accept(many, is_streamed=False))
        assert started == many[:4]
        asyncio.run(backend.accept([single], is_streamed=False))
        for call in (many[-1], *many[:2]):
            call.request.cancel()
        wait_until(lambda: many[5] in started)
        assert (single in started, many[6] in started, many[-1].request.done) == (True, False, True)
    finally:
        backend.close()
    assert all(call.request.done for call in many)
