"""`kvfold batch` in a third of the weights' size, beside Accelerate's disk offload. It reads Linux's /proc."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

from benchmarks.record import Inputs, Json, Record
from benchmarks.tables import table
from kvfold.tools.offline.checkpoint import Checkpoint
from kvfold.tools.offline.job import run_batch
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text

MODEL, DTYPE = "HuggingFaceTB/SmolLM2-360M-Instruct", "bfloat16"
PROMPTS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 128, 32
PEER_BATCHES = 12, 16
_POLL_SECONDS = 0.02


def _number(process: int, file: str, name: str) -> int:
    match = re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{process}/{file}").read_text(), re.M)
    return int(match[1]) if match else 0


def watched(function: str, options: Json) -> Json:
    """Run the function in a new process. Return its result, with the peak of anonymous memory above that at import."""
    command = [sys.executable, "-m", __name__, json.dumps([function, options])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        idle, peak = int(child.stdout.readline()), 0
        while child.poll() is None:
            peak = max(peak, _number(child.pid, "status", "RssAnon"))
            time.sleep(_POLL_SECONDS)
        return json.loads(child.stdout.read()) | {"peak": 1024 * (peak - idle)}


def ours(**options: object) -> Json:
    return {"tokens_per_s": run_batch(recipe="exact", **options).tokens_per_s}


@torch.no_grad()
def accelerate(model: str, input: str, size: int, dtype: str) -> Json:
    """One batch, as every batch takes the same time."""
    with tempfile.TemporaryDirectory(dir=Path(input).parent) as folder:
        # All on disk, which leaves the most for its batch.
        placed = {"device_map": dict.fromkeys(["model", "lm_head"], "disk")}
        network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, offload_folder=folder, **placed)
        ids = torch.tensor([json.loads(line)["body"]["prompt"] for line in Path(input).read_text().splitlines()[:size]])
        network(ids[:1, :2])
        began, lengths = time.perf_counter(), {"max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return {"tokens_per_s": size * OUTPUT_TOKENS / (time.perf_counter() - began)}


def child(function: str, options: dict[str, object]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM._model_mapping[type(transformers.AutoConfig.from_pretrained(options["model"]))]
    print(_number(os.getpid(), "status", "RssAnon"), flush=True)
    print(json.dumps({"ours": ours, "accelerate": accelerate}[function](**options)))


def measure(record: Record, inputs: Inputs) -> None:
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(read_text(inputs.text)[:100_000], verbose=False).input_ids
    record.keep("limit", lambda: Checkpoint(MODEL).nbytes // 3)
    with tempfile.TemporaryDirectory() as folder:
        with (requests := Path(folder, "in.jsonl")).open("w") as file:
            for number in range(PROMPTS):
                prompt = ids[number * PROMPT_TOKENS : (number + 1) * PROMPT_TOKENS]
                body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
                print(json.dumps({"custom_id": str(number), "body": body}), file=file)
        job = {"model": MODEL, "dtype": DTYPE, "input": str(requests)}
        limited = {"output": str(Path(folder, "out.jsonl")), "memory": Checkpoint(MODEL).nbytes // 3}
        record.keep("`kvfold batch`", watched, "ours", job | limited)
        for size in PEER_BATCHES:
            record.keep(f"Accelerate, {size} at once", watched, "accelerate", job | {"size": size})


def tables(measured: Json) -> dict[str, str]:
    jobs = {name: result for name, result in measured.items() if name != "limit"}
    rows = [[name, format_size(job["peak"]), f"{job['tokens_per_s']:.1f}"] for name, job in jobs.items()]
    return {"batch": table([f"For a target of {format_size(measured['limit'])}", "Peak", "Tokens/s"], rows)}


if __name__ == "__main__":
    child(*json.loads(sys.argv[1]))
