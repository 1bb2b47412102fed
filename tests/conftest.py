import gc
import io
import itertools
import os
import sys

import pytest
import torch
import transformers
from hypothesis import settings
from redis_server import Server
from sampling import left_out
from support import KERNELS, REAL_MODEL, build_model
from tokenizers import Tokenizer, models, pre_tokenizers

from kvfold.cli import main
from kvfold.utils.garbage import freeze_objects

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # which is read when a kernel is defined

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

_TEST_NUMBERS = itertools.count()


def pytest_addoption(parser):
    parser.addoption("--every-case", action="store_true", help="also run what `sampled` and `slow` leave out")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--every-case"):
        skipped = left_out(items)
        config.hook.pytest_deselected(items=[*skipped])
        items[:] = [item for item in items if item not in skipped]


def pytest_collection_finish():
    freeze_objects()  # or each gc.collect() of a test walks through all of torch and transformers
    gc.set_threshold(50_000)  # by default it collects after every 700 new objects


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch, tmp_path_factory):
    spill = tmp_path_factory.getbasetemp() / "spill"
    monkeypatch.setattr("kvfold.paging.spill_dirs.default_directory", lambda: spill)
    monkeypatch.delenv("KVFOLD_KERNEL", raising=False)
    # So that the tiny models' prompts are stored layer by layer, as those of real models are.
    monkeypatch.setattr("kvfold.cache.forward_batch._SHORT_PASS_BYTES", 64 << 10)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def cache_home(monkeypatch, tmp_path_factory):
    """Where this test's quantised weights are kept, in place of the user's cache directory. It does not exist yet."""
    path = tmp_path_factory.getbasetemp() / f"cache-{next(_TEST_NUMBERS)}" / "kvfold"
    monkeypatch.setattr("kvfold.models.weights.weights_file.cache_directory", lambda: path)
    return path


@pytest.fixture(params=KERNELS, ids=lambda kernel: kernel.name)
def kernel(request, monkeypatch):
    """Each kernel that this machine can run, also for the caches that the test builds."""
    monkeypatch.setenv("KVFOLD_KERNEL", request.param.name)
    return request.param


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(REAL_MODEL)


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory, tokenizer):
    """A tiny random model with a real tokenizer and chat template."""
    folder = tmp_path_factory.mktemp("model")
    build_model("llama", vocab_size=len(tokenizer), max_position_embeddings=600).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    """Saves a model with a tokenizer whose words are its ids."""
    words = Tokenizer(models.WordLevel({str(token): token for token in range(101)}, unk_token="2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()

    def save(model, **options):
        model.save_pretrained(folder := tmp_path_factory.mktemp("model"), **options)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return folder

    return save


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command in this process, and returns its exit status, standard output and standard error."""

    def run(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["kvfold", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin.encode())))
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main()
        return ending.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def server(tmp_path):
    server = Server(tmp_path)
    server.start()
    yield server
    server.client.close()
    server.stop()
