"""`kvfold batch` in a third of the weights' size, beside Accelerate's disk offload.    (Linux, as it reads /proc)

python benchmarks/batch.py --text wikitext2_test.txt
"""

import argparse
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

from kvfold.cli.output import note, print_table
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.offline.checkpoint import Checkpoint, files_of
from kvfold.tools.offline.job import run_batch
from kvfold.utils.sizes import format_size
from kvfold.utils.text import read_text, sample_text

PROMPTS, PROMPT_TOKENS, OUTPUT_TOKENS = 64, 128, 32
_POLL_SECONDS = 0.02


def _number(process: int, file: str, name: str) -> int:
    match = re.search(rf"^{name}:\s*(\d+)", Path(f"/proc/{process}/{file}").read_text(), re.M)
    return int(match[1]) if match else 0


def watched(function: str, **options: object) -> dict[str, float]:
    """Run the function in a new process. Return its result, with the peak of anonymous memory above that at import."""
    command = [sys.executable, *["-S"] * sys.flags.no_site, __file__, "--child", json.dumps([function, options])]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
        idle, peak = int(child.stdout.readline()), 0
        while child.poll() is None:
            peak = max(peak, _number(child.pid, "status", "RssAnon"))
            time.sleep(_POLL_SECONDS)
        return json.loads(child.stdout.read()) | {"peak": 1024 * (peak - idle)}


def ours(**options: object) -> dict[str, object]:
    return vars(run_batch(**options))


@torch.no_grad()
def accelerate(model: str, input: str, size: int, dtype: str, drop_pages: bool) -> dict[str, float]:
    """One batch, as every batch takes the same time."""
    files = list(map(Path, files_of(model)))

    def drop(*_: object) -> None:
        for path in (*files, *Path(folder).iterdir()):
            with path.open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    with tempfile.TemporaryDirectory(dir=Path(input).parent) as folder:
        # All on disk, which leaves the most for its batch.
        placed = {"device_map": dict.fromkeys(["model", "lm_head"], "disk")}
        network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype, offload_folder=folder, **placed)
        ids = torch.tensor([json.loads(line)["body"]["prompt"] for line in Path(input).read_text().splitlines()[:size]])
        network(ids[:1, :2])
        if drop_pages:
            network.register_forward_pre_hook(drop)
        began, lengths = time.perf_counter(), {"max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
        network.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
        return {"tokens_per_s": size * OUTPUT_TOKENS / (time.perf_counter() - began)}


def child(function: str, options: dict[str, object]) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    transformers.AutoModelForCausalLM._model_mapping[type(transformers.AutoConfig.from_pretrained(options["model"]))]
    print(_number(os.getpid(), "status", "RssAnon"), flush=True)
    result = {"ours": ours, "accelerate": accelerate}[function](**options)
    print(json.dumps(result | {"from_disk": _number(os.getpid(), "io", "read_bytes")}))


class Job:
    def __init__(self, arguments: argparse.Namespace, folder: Path) -> None:
        self._model, self._folder, self._runs = arguments.model, folder, 0
        self.memory, self._recipe = Checkpoint(self._model).nbytes // 3, arguments.recipe
        self._dtype = arguments.dtype
        self._peer_dtypes, self._peer_sizes = arguments.peer_dtype or ["float32", "bfloat16"], arguments.peer_size
        text = read_text(arguments.text) if arguments.text else sample_text()
        ids = transformers.AutoTokenizer.from_pretrained(self._model)(text[:100_000], verbose=False).input_ids
        with (folder / "in.jsonl").open("w") as file:
            for number in range(PROMPTS):
                prompt = ids[number * PROMPT_TOKENS : (number + 1) * PROMPT_TOKENS]
                body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
                print(json.dumps({"custom_id": str(number), "body": body}), file=file)

    def _run(self, **options: object) -> tuple[dict[str, object], dict[str, str]]:
        self._runs += 1
        files = {"input": str(self._folder / "in.jsonl"), "output": str(output := self._folder / f"{self._runs}.jsonl")}
        report = watched("ours", model=self._model, dtype=self._dtype, recipe=self._recipe, **files, **options)
        rows = map(json.loads, output.read_text().splitlines())
        return report, {row["custom_id"]: row["response"]["body"]["choices"][0]["text"] for row in rows}

    def limited(self) -> None:
        rows, expected = [], None
        limit = {"memory": self.memory}
        for name, options in (("No limit", {}), ("Warm", limit), ("Pages dropped", limit | {"drop_pages": True})):
            report, answers = self._run(**options)
            note(f"{name} {report}")
            expected, predicted = expected or answers, report["predicted_tokens_per_s"]
            same = sum(answers[key] == answer for key, answer in expected.items())
            speeds = f"{report['tokens_per_s']:.1f}", f"{predicted:.1f}" if predicted else ""
            rows.append([name, format_size(report["peak"]), format_size(report["from_disk"]), *speeds, str(same)])
        header = [f"kvfold, {self._dtype}", "Peak", "Read from the disk", "Tokens/s", "Predicted", "Same answers"]
        print_table(header, rows)

    def peer(self) -> None:
        """Larger batches until one is past the limit, and the last that fitted with its pages dropped."""
        rows = []

        def run(dtype: str, size: int, *, drop_pages: bool = False) -> bool:
            options = {"size": size, "dtype": dtype, "drop_pages": drop_pages}
            report = watched("accelerate", model=self._model, input=str(self._folder / "in.jsonl"), **options)
            sizes = format_size(report["peak"]), format_size(report["from_disk"])
            rows.append(
                [f"{dtype}, {size} at once" + ", pages dropped" * drop_pages, *sizes, f"{report['tokens_per_s']:.2f}"]
            )
            note(str(rows[-1]))
            return report["peak"] <= 1.1 * self.memory

        for dtype in self._peer_dtypes:
            fitting = sizes = self._peer_sizes or [4, 8, 12, 16, 24, 32]
            for place, size in enumerate(sizes):
                if not run(dtype, size):
                    fitting = sizes[:place]
                    break
            if fitting:
                run(dtype, fitting[-1], drop_pages=True)
        print_table(["Accelerate", "Peak", "Read from the disk", "Tokens/s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="limited or peer; both by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--recipe", default="exact")
    parser.add_argument("--dtype", default="float32", help="kvfold's")
    parser.add_argument("--text", type=Path, help="by default Python's language reference")
    parser.add_argument("--peer-dtype", action="append")
    parser.add_argument("--peer-size", action="append", type=int)
    parser.add_argument("--child", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        child(*json.loads(arguments.child))
        return
    Path("build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir="build") as folder:
        job = Job(arguments, Path(folder))
        note(f"{describe_machine()}\nThe limit is {format_size(job.memory)}.")
        for name in arguments.cases or ("limited", "peer"):
            getattr(job, name)()


if __name__ == "__main__":
    main()
