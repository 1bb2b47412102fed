"""What the tests of `kvfold batch` share."""

import dataclasses
import json

from serving_support import stock_reply
from support import tokens

from kvfold.tools.offline import job
from kvfold.tools.offline.placement import MemoryTier

PROMPTS = [tokens(length, seed=length).tolist() for length in (70, 5, 33, 1, 150, 21)]


def reply_length(number):
    return 3 + number % 4


def completion(number, prompt, **body):
    body = {"model": "any", "prompt": prompt, "max_tokens": reply_length(number), "temperature": 0} | body
    return {"custom_id": f"r{number}", "method": "POST", "url": "/v1/completions", "body": body}


def place(monkeypatch, **counts):
    """Override the linear program's placement. Each tuple has the counts for the device, RAM and the disk."""
    best = job.best_placement
    changes = {
        name: dict(zip(MemoryTier, value, strict=True)) if isinstance(value, tuple) else value
        for name, value in counts.items()
    }
    monkeypatch.setattr(job, "best_placement", lambda *given: dataclasses.replace(best(*given), **changes))


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replies(path):
    """Return the output ids of each result by its custom_id, which must be unique."""
    rows = [row for row in rows_of(path) if not row["error"]]
    ids = {row["custom_id"]: list(map(int, row["response"]["body"]["choices"][0]["text"].split())) for row in rows}
    assert len(ids) == len(rows)
    return ids


def stock_replies(model, prompts=PROMPTS):
    return {f"r{number}": stock_reply(model, prompt, reply_length(number)) for number, prompt in enumerate(prompts)}
