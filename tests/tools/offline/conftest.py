import json

import pytest
import torch
from batch_support import PROMPTS, completion
from support import build_model

from kvfold.tools.offline import machine
from kvfold.utils import heap


@pytest.fixture(autouse=True)
def _quick_and_repeatable(monkeypatch):
    """The heap of a process that has run other tests says nothing about a job's."""
    monkeypatch.setattr(heap, "anonymous_bytes", lambda: 0)
    monkeypatch.setattr("kvfold.tools.offline.job.gc.collect", lambda: None)
    monkeypatch.setattr(machine, "_TRIAL_SECONDS", 1e-4)
    monkeypatch.setattr(machine, "_TRIAL_SEQUENCES", 2)


@pytest.fixture(scope="session")
def saved(save):
    """Twelve layers in bfloat16, in several files, and the same model in float32."""
    model = build_model("llama", torch.bfloat16, num_hidden_layers=12, hidden_size=128, intermediate_size=1024)
    folder = save(model, max_shard_size="3MB")
    return folder, type(model).from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def files(tmp_path):
    lines = [json.dumps(completion(number, prompt)) for number, prompt in enumerate(PROMPTS)]
    (tmp_path / "in.jsonl").write_text("\n".join(lines) + "\n")
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"
