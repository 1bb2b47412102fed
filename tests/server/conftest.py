import contextlib
import socket
from dataclasses import dataclass

import openai
import pytest

from kvfold import Engine
from kvfold.models.loading import load
from kvfold.server.app import Service
from kvfold.server.server import address_of, answering

KEY = "secret-key"


@dataclass
class Served:
    service: Service
    engine: Engine
    port: int
    client: openai.OpenAI


@pytest.fixture(scope="session")
def loaded(model_folder):
    return load(str(model_folder), "float32")


@pytest.fixture(scope="session")
def serving(loaded):
    """A real server on loopback, in this process."""

    @contextlib.contextmanager
    def serving(recipe="exact", model=None, max_body=100_000, service=None, **options):
        service = Service("org/tiny", KEY, max_body, **service or {})
        with (
            socket.create_server(("127.0.0.1", 0)) as listener,
            answering(service, listener),
            Engine(model or loaded[0], recipe, **{"tokenizer": loaded[1]} | options) as engine,
            openai.OpenAI(base_url=address_of(listener) + "/v1", api_key=KEY, max_retries=0) as client,
        ):
            service.attach(engine)
            yield Served(service, engine, listener.getsockname()[1], client)

    return serving
