"""What `blend` gains and costs on passages in a new order, on a prompt with none, and in a large store."""

import dataclasses
import os
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import kvfold
from benchmarks.record import LARGE, SMALL, Inputs, Json, Record
from benchmarks.tables import table
from kvfold import Recipe
from kvfold.cache.store.index import Entry
from kvfold.cache.store.store_keys import StoreKeys
from kvfold.models.loading import load
from kvfold.tools.evaluation import blending
from kvfold.tools.evaluation.intervals import Estimate
from kvfold.tools.evaluation.questions import Question, read_questions
from kvfold.tools.evaluation.shared import SharedPrefill

PROMPTS, PASSAGES, PASSAGE_TOKENS, QUESTIONS_A_PROMPT, PROMPTS_A_SET = 20, 8, 500, 5, 7
VARIANTS, VARIANT_PROMPTS = ("blend(rule=deviation)",), 3
MISSED_PROMPTS = 3
STORED_PASSAGES, ENTRIES_A_PASSAGE = 100_000, 29  # 7 blocks, an end, a text and 20 anchors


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


def trial(shared: SharedPrefill, store: kvfold.Store, recipes: list[str], asked: list[Question]) -> Json:
    answered = blending.run_trial(shared, store, blending.contenders(list(map(Recipe.parse, recipes))), asked)
    return {recipe: list(map(dataclasses.asdict, answers)) for recipe, answers in answered.items()}


def miss(shared: SharedPrefill, path: Path) -> Json:
    """Each prompt is new to the engine's pool and to its store. The recipes take turns at going first."""
    texts = list(map(text_of, joined_passages(shared, path, MISSED_PROMPTS * PASSAGES)))
    times: dict[str, list[float]] = {"f16": [], "blend": []}
    with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as second:
        stores = [kvfold.Store(disk=folder) for folder in (first, second)]
        engines = [
            kvfold.Engine(shared.model, recipe, tokenizer=shared.tokenizer, store=store)
            for recipe, store in zip(times, stores, strict=True)
        ]
        contenders = list(zip(engines, stores, strict=True))
        for start in range(0, len(texts), PASSAGES):
            contenders.reverse()
            for engine, store in contenders:
                (reply,) = engine.generate(["\n\n".join(texts[start : start + PASSAGES])], max_tokens=1)
                assert reply.first_token_s
                assert not reply.blended_tokens
                times[str(engine.recipe)].append(reply.first_token_s)
                time.sleep(0.1)
                store.flush()
        for closable in (*engines, *stores):
            closable.close()
    return times


def matching(path: Path) -> Json:
    """Sixteen passages are stored. The others are only listed in the disk tier's index, as none of theirs is read."""
    shared = SharedPrefill(*load(SMALL))
    texts = map(text_of, joined_passages(shared, path, 2 * PASSAGES + 1))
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
    return {"seconds": times, "tokens": len(prompt), "found": sum(map(len, found))}


def measure(record: Record, inputs: Inputs) -> None:
    shared = SharedPrefill(*load(LARGE, weights="q8"))
    with tempfile.TemporaryDirectory() as folder, kvfold.Store(disk=folder) as store:
        for number, asked in enumerate(prompts(shared, inputs.questions, PROMPTS)):
            recipes = ["blend", *VARIANTS * (number < VARIANT_PROMPTS)]
            record.keep(f"prompt {number}", trial, shared, store, recipes, asked)
    record.keep("miss", miss, shared, inputs.questions)
    record.keep("matching", matching, inputs.questions)


def tables(measured: Json) -> dict[str, str]:
    trials = [
        {recipe: [blending.Answer(**fields) for fields in answers] for recipe, answers in result.items()}
        for result in (measured[f"prompt {number}"] for number in range(PROMPTS))
    ]
    rows = [
        [
            "A full prefill" if result.recipe == result.baseline else f"`{result.recipe}`",
            str(result.f1.n),
            f"{100 * result.f1.mean:.1f}",
            "" if result.recipe == result.baseline else _points(result.f1_change),
            f"{result.first_token_s:.1f} s",
            f"{result.speedup:.1f}x",
        ]
        for result in sorted(blending.summarize(trials), key=lambda result: -result.f1.n)
    ]
    header = "Recipe", "Questions", "F1", "Change in F1 (95% interval)", "First token", "Sooner"
    change = statistics.median(ours / plain - 1 for plain, ours in zip(*measured["miss"].values(), strict=True))
    found = measured["matching"]
    notes = (
        f"With no stored passage in the prompt, `blend` changes the time to the first token by {change:+.1%}. In a "
        f"store of {STORED_PASSAGES:,} passages, finding {found['found']:,} of a prompt's {found['tokens']:,} tokens "
        f"takes {1000 * statistics.median(found['seconds']):.1f} ms."
    )
    return {"blending": f"{table(header, rows)}\n\n{notes}"}


def _points(change: Estimate) -> str:
    return f"{100 * change.mean:+.1f} ({100 * change.low:+.1f} to {100 * change.high:+.1f})"
