"""What `blend` gains and costs on passages in a new order, on a prompt with none, and in a large store.

python benchmarks/blending.py --questions nq-open-oracle.jsonl.gz

Trials are kept by prompt and recipe, so a run that was stopped goes on where it was.
"""

import argparse
import dataclasses
import json
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import kvfold
from kvfold import Recipe
from kvfold.cache.store.index import Entry
from kvfold.cache.store.store_keys import StoreKeys
from kvfold.cli.output import note, print_table
from kvfold.models.loading import load
from kvfold.tools.evaluation import blending
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.questions import Question, read_questions
from kvfold.tools.evaluation.shared import SharedPrefill

LARGE, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
PASSAGES, PASSAGE_TOKENS, QUESTIONS_A_PROMPT, PROMPTS_A_SET = 8, 500, 5, 7
STORED_PASSAGES, ENTRIES_A_PASSAGE = 100_000, 29  # 7 blocks, an end, a text and 20 anchors


def shared_prefill(name: str) -> SharedPrefill:
    return SharedPrefill(*load(name, "float32", weights="q8" if name == LARGE else None))


def joined_passages(shared: SharedPrefill, path: Path, count: int) -> list[list[Question]]:
    """Group the file's short passages into long ones. Each has the questions of its parts."""
    groups: list[list[Question]] = [[]]
    size = 0
    for question in {question.document: question for question in read_questions(path)}.values():
        tokens = len(shared.prompts.encode_plain(question.document, add_special_tokens=False))
        if size + tokens / 2 > PASSAGE_TOKENS:
            if len(groups) == count:
                break
            groups.append([])
            size = 0
        groups[-1].append(question)
        size += tokens
    return groups


def text_of(group: list[Question]) -> str:
    return "\n".join(question.document for question in group)


def prompts(shared: SharedPrefill, path: Path, count: int) -> list[list[Question]]:
    """Return the questions of each prompt. Several prompts have the same passages, each in an order of its own."""
    groups, result = joined_passages(shared, path, PASSAGES * (count // PROMPTS_A_SET + 2)), []
    for first in range(0, len(groups), PASSAGES):
        chosen = groups[first : first + PASSAGES]
        passages, questions = tuple(map(text_of, chosen)), [question for group in chosen for question in group]
        random.Random(first).shuffle(questions)
        for number in range(min(len(questions) // QUESTIONS_A_PROMPT, PROMPTS_A_SET)):
            asked = questions[number * QUESTIONS_A_PROMPT : (number + 1) * QUESTIONS_A_PROMPT]
            listed = [dataclasses.replace(question, document="", passages=passages) for question in asked]
            result += blending.in_new_orders(shared.prompts, listed, 0, seed=len(result))
    return result[:count]


def answers(arguments: argparse.Namespace) -> None:
    shared, trials = shared_prefill(arguments.model), []
    recipes = blending.contenders([Recipe.parse(recipe) for recipe in arguments.recipe or ["blend"]])
    (folder := arguments.keep / f"blending-{Path(arguments.model).name}").mkdir(parents=True, exist_ok=True)
    with kvfold.Store(disk=folder / "store") as store:
        for number, asked in enumerate(prompts(shared, arguments.questions, arguments.prompts)):
            path = folder / f"{number}.json"
            known = json.loads(path.read_text()) if path.exists() else {}
            if missing := [recipe for recipe in recipes if str(recipe) not in known]:
                for recipe, given in blending.run_trial(shared, store, missing, asked).items():
                    known[recipe] = list(map(dataclasses.asdict, given))
                    note(f"{number}, {recipe}: " + ", ".join(f"{a.f1:.2f} in {a.first_token_s:.1f} s" for a in given))
                path.write_text(json.dumps(known))
            trials.append({name: [blending.Answer(**fields) for fields in known[name]] for name in map(str, recipes)})
    table = blending.table(blending.summarize(trials))
    print(f"{table.title}:")
    print_table(table.header, table.rows)


def miss(arguments: argparse.Namespace) -> None:
    """Each prompt is new to the engine's pool and to its store. The recipes take turns, and the median counts."""
    shared = shared_prefill(SMALL)
    texts = list(map(text_of, joined_passages(shared, arguments.questions, 7 * PASSAGES)))
    times: dict[str, list[float]] = {"f16": [], "blend": []}
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        stores = [kvfold.Store(disk=folder) for folder in (first, second)]
        engines = [
            kvfold.Engine(shared.model, recipe, tokenizer=shared.tokenizer, store=store)
            for recipe, store in zip(times, stores, strict=True)
        ]
        for start in range(0, len(texts), PASSAGES):
            for engine, store in zip(engines, stores, strict=True):
                (reply,) = engine.generate(["\n\n".join(texts[start : start + PASSAGES])], max_tokens=1)
                assert reply.first_token_s
                assert not reply.blended_tokens
                times[str(engine.recipe)].append(reply.first_token_s)
                time.sleep(0.1)
                store.flush()
        for closable in (*engines, *stores):
            closable.close()
    change = statistics.median(ours / plain - 1 for plain, ours in zip(*times.values(), strict=True))
    print(f"With no stored passage in the prompt, `blend` changes the time to the first token by {change:+.1%}.")


def matching(arguments: argparse.Namespace) -> None:
    """Sixteen passages are stored. The others are only listed in the disk tier's index, as none of theirs is read."""
    shared = shared_prefill(SMALL)
    texts = map(text_of, joined_passages(shared, arguments.questions, 2 * PASSAGES + 1))
    passages = [shared.prompts.encode_plain(text, add_special_tokens=False) for text in texts]
    with tempfile.TemporaryDirectory() as folder, kvfold.Store(disk=folder) as store:
        for ids in passages:
            (cache := kvfold.Cache(shared.model, "blend")).prefill(ids)
            store.put(cache, ids)
        store.flush()
        keys = np.sort(np.frombuffer(os.urandom(32 * STORED_PASSAGES * ENTRIES_A_PASSAGE), "V32")).tolist()
        with store.tiers.levels[0].tier.index() as index, index.transaction():
            index.insert((Entry(key, 1, 0, f"{SMALL}\tf16") for key in keys), 0)
        store_keys, times, found = StoreKeys(shared.model, cache.state.empty(1), ""), [], []
        for seed in range(21):
            prompt = np.concatenate([[1] * 8, *random.Random(seed).sample(passages, len(passages))])[:8000]
            began = time.perf_counter()
            found = store.backend.find_passages(store_keys.chain(prompt, len(prompt)), 0)
            times.append(time.perf_counter() - began)
    print(
        f"In a store of {STORED_PASSAGES:,} passages, finding {sum(map(len, found)):,} of a prompt's {len(prompt):,} "
        f"tokens takes {1000 * statistics.median(times):.1f} ms."
    )


def main() -> None:
    cases = {case.__name__: case for case in (answers, miss, matching)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(cases)}; all by default")
    parser.add_argument("--questions", type=Path, required=True, help="Lost in the Middle's nq-open-oracle.jsonl.gz")
    parser.add_argument("--model", default=LARGE, help="for the answers")
    parser.add_argument("--recipe", action="append", help="for the answers; repeat it")
    parser.add_argument("--prompts", type=int, default=20, help=f"each has {QUESTIONS_A_PROMPT} questions")
    parser.add_argument("--keep", type=Path, default=Path("build"), help="what is there is not made again")
    arguments = parser.parse_args()
    note(describe_machine())
    for name in arguments.cases or cases:
        with torch.no_grad():
            cases[name](arguments)


if __name__ == "__main__":
    main()
