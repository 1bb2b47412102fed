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
    """Overrides the linear program. Each of the counts is for the device, RAM and the disk."""
    best = job.best_placement
    changes = {
        name: dict(zip(MemoryTier, own, strict=True)) if isinstance(own, tuple) else own for name, own in counts.items()
    }
    monkeypatch.setattr(job, "best_placement", lambda *given: dataclasses.replace(best(*given), **changes))


def rows_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def replies(path):
    """The ids of each answer, by its custom_id. Each must be there once."""
    rows = [row for row in rows_of(path) if not row["error"]]
    found = {row["custom_id"]: list(map(int, row["response"]["body"]["choices"][0]["text"].split())) for row in rows}
    assert len(found) == len(rows)
    return found


def stock_replies(model, prompts=PROMPTS):
    return {f"r{number}": stock_reply(model, own, reply_length(number)) for number, own in enumerate(prompts)}
