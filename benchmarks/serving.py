"""The server under load, beside transformers' continuous batching and the library.

python benchmarks/serving.py --text wikitext2_test.txt --dialogues mt_bench_101.jsonl
"""

import argparse
import contextlib
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from load import Call, drive, transformers_server

import kvfold
from kvfold.cli.output import note, print_table
from kvfold.models.hf_attention import Segment
from kvfold.models.loading import load
from kvfold.models.native.decoder import NativeDecoder
from kvfold.server.loopback import served
from kvfold.tools.evaluation.bench import passages
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.utils.text import read_text, sample_text


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.model, self.tokenizer = load(arguments.model, "float32")
        self.text = read_text(arguments.text) if arguments.text else sample_text()
        cache = kvfold.Cache(self.model)
        cache.prefill([1])
        self.token_bytes, self.is_native = cache.stats().bytes_16bit, cache.stats().decoder == "native"

    def prompts(self, count: int, length: int) -> list[list[int]]:
        return passages(self.model, self.tokenizer, self.text, count, length).tolist()

    def engine(self, recipe: str = "q4", **options: object) -> kvfold.Engine:
        return kvfold.Engine(self.model, recipe, tokenizer=self.tokenizer, draft=None, **options)

    def crowd(self) -> None:
        users, context, reply = self.arguments.users, self.arguments.context, self.arguments.reply
        calls, tokens = [Call(0, prompt, reply) for prompt in self.prompts(users, context)], 4 * (context + reply)
        note(f"{users} users, {context:,} + {reply} tokens, a pool of {tokens * self.token_bytes:,} bytes\n")
        peer = load(self.arguments.model, "float32")[0]
        contenders = {
            "kvfold q4": (self.model, lambda: served(self.engine(kv_memory=tokens * self.token_bytes))),
            # The peer's cache has the model's dtype, so the same bytes hold half the tokens.
            "transformers": (peer, lambda: transformers_server(peer, tokens // 2, 512)),
            "transformers, twice the bytes": (peer, lambda: transformers_server(peer, tokens, 512)),
        }
        rows = []
        for name, (model, start) in contenders.items():
            with start() as stream, _passes(model, self.is_native and model is self.model) as passes:
                measured = drive(stream, calls)
            began, sizes = np.array(passes).T
            # A pass lasts until the next begins, so that all work between them counts.
            decodes = sizes[:-1] <= users
            decoding = sizes[:-1][decodes].sum() / np.diff(began)[decodes].sum()
            waits = [np.percentile(times, (50, 99)) for times in (measured.first_token, measured.between_tokens)]
            figures = [f"{measured.throughput:.1f}", f"{decoding:.1f}", *(f"{wait:.2f}" for wait in np.ravel(waits))]
            rows.append([name, f"{sizes[:-1][decodes].max():.0f}", *figures])
            note(str(rows[-1]))
        header = ["Server", "At once", "Tokens/s", "Without prefill", "First token s", "p99", "Between s", "p99"]
        print_table(header, rows)

    def batching(self) -> None:
        prompts, output_tokens, speeds = self.prompts(8, 128), 129, {"library": [], "1 stream": [], "8 streams": []}
        with served(self.engine(share_prefixes=False)) as stream:
            for _ in range(3):
                with _passes(self.model, self.is_native) as passes:
                    ids, cache = torch.tensor(prompts[:1]), kvfold.Cache(self.model, "q4")
                    self.model.generate(
                        ids, cache=cache, max_new_tokens=output_tokens, min_new_tokens=output_tokens, do_sample=False
                    )
                speeds["library"].append((output_tokens - 1) / (time.perf_counter() - passes[1][0]))
                for name, users in (("1 stream", 1), ("8 streams", 8)):
                    measured = drive(stream, [Call(0, prompt, output_tokens) for prompt in prompts[:users]])
                    speeds[name].append(users * (output_tokens - 1) / (measured.seconds - measured.first_token.min()))
        print_table(
            ["Decoding", "Tokens/s"], ([name, f"{statistics.median(runs):.1f}"] for name, runs in speeds.items())
        )

    def turns(self) -> None:
        if not self.arguments.dialogues:
            print("It needs --dialogues.")
            return
        lines = read_text(self.arguments.dialogues).splitlines()
        dialogues = [[turn["user"] for turn in json.loads(line)["history"]] for line in lines[:: len(lines) // 16][:16]]
        system = {"role": "system", "content": self.tokenizer.decode(self.prompts(1, 1000)[0])}
        usages = []

        def talk(questions: list[int], output_tokens: int) -> list[float]:
            messages = [system]
            for turn, question in enumerate(dialogues[questions[0]]):
                messages.append({"role": "user", "content": question})
                *events, last = client.events("/v1/chat/completions", messages=messages, max_tokens=output_tokens)
                answer = "".join(event["choices"][0]["delta"].get("content", "") for event in events)
                messages.append({"role": "assistant", "content": answer})
                usage = last["usage"]
                usages.append((turn, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]))
            return [time.perf_counter()]

        with served(self.engine(kv_memory="200MiB")) as client:
            drive(talk, [Call(0, [index], 48) for index in range(len(dialogues))])
        turn, asked, cached = np.array(usages).T
        for name, chosen in (("First", turn == 0), ("Later", turn > 0)):
            share, least = cached[chosen].sum() / asked[chosen].sum(), min((cached / asked)[chosen])
            print(f"{name} turns ({chosen.sum()}) reuse {share:.1%} of their tokens, at least {least:.1%}.")

    def sameness(self) -> None:
        prompts, output_tokens = self.prompts(6, 120), 80
        with self.engine("exact", share_prefixes=False) as engine:
            alone = [engine.generate([ids], max_tokens=output_tokens, ignore_eos=True)[0].token_ids for ids in prompts]
        tight = {"kv_memory": 2 * self.token_bytes * 800, "policy": "chunked"}
        rows = []
        for options in ({}, {"preemption": "recompute", **tight}, {"preemption": "swap", **tight}, tight):
            with self.engine("exact", **options) as engine:
                outputs = engine.generate(prompts, max_tokens=output_tokens, ignore_eos=True)
                same = sum(output.token_ids == expected for output, expected in zip(outputs, alone, strict=True))
                name = f"Short of memory, `{options.get('preemption', 'auto')}`" if options else "Batched"
                rows.append([name, str(sum(engine.stats().preemptions.values())), f"{same} of {len(alone)}"])
        print_table(["Served", "Preemptions", "The same as alone"], rows)


@contextlib.contextmanager
def _passes(model: torch.nn.Module, is_native: bool) -> Iterator[list[tuple[float, int]]]:
    """Yield a list that grows by the start time and the number of tokens of each forward pass."""
    passes: list[tuple[float, int]] = []
    forward = NativeDecoder.forward

    def note_native(decoder: NativeDecoder, segments: list[Segment], *positional: Any, **named: Any) -> Any:
        passes.append((time.perf_counter(), sum(segment.rows * segment.tokens for segment in segments)))
        return forward(decoder, segments, *positional, **named)

    def note_embedding(module: torch.nn.Module, inputs: tuple[torch.Tensor]) -> None:
        passes.append((time.perf_counter(), inputs[0].numel()))

    if is_native:  # a hook would turn the native decoder off
        watching = mock.patch.object(NativeDecoder, "forward", note_native)
    else:
        watching = model.get_input_embeddings().register_forward_pre_hook(note_embedding)
    with watching:
        yield passes


def main() -> None:
    cases = ["crowd", "batching", "turns", "sameness"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, Python's language reference")
    parser.add_argument("--dialogues", type=Path, help="MT-Bench-101's JSON lines")
    parser.add_argument("--users", type=int, default=16)
    parser.add_argument("--context", type=int, default=2000)
    parser.add_argument("--reply", type=int, default=256)
    bench = Bench(parser.parse_args())
    note(describe_machine())
    for name in bench.arguments.cases or cases:
        note(f"\n{name}\n")
        getattr(bench, name)()


if __name__ == "__main__":
    main()
