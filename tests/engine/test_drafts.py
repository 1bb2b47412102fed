"""Drafts in the engine and the commands, against the stock model and against the same run without them."""

import collections
import gc
import json
import random
import weakref
from dataclasses import dataclass

import pytest
import torch
from draft_support import every_draft_pays, needs_cpu_kernels, oracle
from serving_support import assert_no_page_has_leaked, prompts_of, stock_reply
from support import ROOT, build_model, entry_files, model_pair, scripted_model
from tool_support import chat_model, plain_tokenizer

import kvfold
from kvfold.cache.verification import VerificationBatch
from kvfold.drafts import Drafter
from kvfold.engine.speculation.costs import StepCosts, StepPlan
from kvfold.tools.planning.planner import plan

PROMPTS = prompts_of(90, 7, 150)


@pytest.fixture(autouse=True)
def _untimed(request):
    if "timed" in request.node.name:
        yield
        return
    with every_draft_pays():
        yield


def run_engine(model, recipe, prompts, engine_options, **options):
    with kvfold.Engine(model, recipe, **{"kv_memory": "64MiB", **engine_options}) as engine:
        outputs = engine.generate(prompts, **{"max_tokens": 40, **options})
        assert_no_page_has_leaked(engine)
        return outputs, engine.stats()


def with_and_without(model, recipe, prompts=PROMPTS, engine_options=(), **options):
    """Return the outputs without drafts, those with drafts that are partly wrong, and the stats of the latter."""
    expected, _ = run_engine(model, recipe, prompts, dict(engine_options, draft=None), **options)
    drafter = oracle(*(prompt + output.token_ids for prompt, output in zip(prompts, expected, strict=True)))
    actual, stats = run_engine(model, recipe, prompts, dict(engine_options, draft=drafter), **options)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    return expected, actual, stats


def ids_of(outputs):
    return [output.token_ids for output in outputs]


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "deepseek_v3"])
def test_drafts_beside_decodes_and_prefills_give_the_stock_reply(family):
    model, stock = model_pair(family)
    _, actual, stats = with_and_without(model, "exact", engine_options={"chunk_tokens": 32})
    assert ids_of(actual) == [stock_reply(stock, prompt, 40) for prompt in PROMPTS]
    assert 117 <= stats.decode_steps + stats.accepted_tokens <= stats.generated_tokens == 120  # a prefill may give one
    assert stats.tokens_per_step > 2


@pytest.mark.parametrize(
    "recipe", ["f16", "q4", "h2o(budget=60)", "snapkv(budget=60)+adakv+q8", "streaming(budget=60)", "rotate+q8", "auto"]
)
def test_each_kind_of_recipe_gives_its_own_reply(recipe):
    expected, actual, _ = with_and_without(model_pair("llama")[0], recipe)
    assert ids_of(actual) == ids_of(expected)


@needs_cpu_kernels
@pytest.mark.parametrize("recipe", ["f16", "q4"])
def test_sampling_keeps_its_seed_its_penalties_and_its_logprobs(recipe):
    options = {"temperature": 1.3, "seed": 3, "logprobs": 2, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    expected, actual, _ = with_and_without(model_pair("llama")[0], recipe, PROMPTS[:1], max_tokens=90, **options)
    assert actual[0].logprobs == expected[0].logprobs


def test_sampling_keeps_its_distribution():
    """Always drafting the likeliest token would favour it under a rule that accepts too readily."""
    (model, stock), prompt, count = model_pair("llama"), [5, 6, 7], 600

    def top_three(ids):
        best = stock(torch.tensor([ids])).logits[0, -1].double().topk(3)
        return dict(zip(best.indices.tolist(), best.values.softmax(0).tolist(), strict=True))

    first = next(iter(top_three(prompt)))
    seconds = top_three([*prompt, first])
    thirds = {second: top_three([*prompt, first, second]) for second in seconds}
    chances = {(a, b): p * q for a, p in seconds.items() for b, q in thirds[a].items()}

    @dataclass(frozen=True, kw_only=True)
    class Likeliest(Drafter):
        def guess(self, request, draft):
            return next(iter(thirds[draft[0]] if draft else seconds)), 1.0

    with kvfold.Engine(model, draft=Likeliest(), max_running=12) as engine:
        engine.generate([[*prompt, first]], max_tokens=1)
        options = {"max_tokens": 2, "temperature": 1.0, "top_k": 3}
        requests = [engine.submit([*prompt, first], seed=seed, **options) for seed in range(count)]
        counts = collections.Counter(tuple(request.result().token_ids) for request in requests)
        assert engine.stats().drafted_tokens > 0.9 * count
    assert counts.keys() <= chances.keys()
    assert sum((counts[pair] - count * p) ** 2 / (count * p) for pair, p in chances.items()) < 26  # chi-squared, 0.1%


@needs_cpu_kernels
@pytest.mark.parametrize("recipe", ["f16", "q4"])
def test_rejected_drafts_leave_no_trace_in_the_store(recipe, tmp_path):
    model, drafter, entries = model_pair("llama")[0], None, []
    for folder in (tmp_path / "plain", tmp_path / "drafted"):
        with kvfold.Store(disk=folder) as store:
            outputs, _ = run_engine(model, recipe, PROMPTS[:1], {"draft": drafter, "store": store}, max_tokens=100)
            cache = store.open(model, recipe, (text := PROMPTS[0] + outputs[0].token_ids))
            entries.append((cache.get_seq_length(), model(torch.tensor([[5]]), cache=cache).logits.tolist()))
        entries[-1] += (sorted(path.name for path in entry_files(folder)),)
        drafter = oracle(text)
    assert entries[0] == entries[1]
    assert entries[0][0] == 189


def test_a_reply_ends_inside_a_draft():
    tokenizer = plain_tokenizer()
    model, prompt = chat_model(), tokenizer.encode("Once upon a time")
    whole = run_engine(model, "exact", [prompt], {"draft": None, "tokenizer": tokenizer})[0][0]
    drafter = oracle(prompt + whole.token_ids, wrong_every=1000)
    for options in ({"stop": tokenizer.decode(whole.token_ids[11:13])}, {"stop_token_ids": whole.token_ids[12:13]}):
        plain, drafted = (
            run_engine(model, "exact", [prompt], {"draft": draft, "tokenizer": tokenizer}, **options)[0][0]
            for draft in (None, drafter)
        )
        assert (drafted.text, drafted.token_ids, drafted.finish_reason) == (plain.text, plain.token_ids, "stop")


def test_a_grammar_drafts_what_it_forces_and_is_not_moved_by_wrong_drafts():
    tokenizer = plain_tokenizer()
    model, prompt, engine = chat_model(), tokenizer.encode("Hi"), {"tokenizer": tokenizer}
    options = {"regex": "[a-z]{9} is the name that was asked for, [0-9]{9}", "temperature": 1.0, "seed": 0}
    expected, actual, _ = with_and_without(model, "exact", [prompt], engine, max_tokens=80, **options)
    by_default, stats = run_engine(model, "exact", [prompt], engine, max_tokens=80, **options)
    assert ids_of(actual) == ids_of(by_default) == ids_of(expected)
    assert stats.accepted_tokens >= len(tokenizer.encode(" is the name that was asked for,")) - 2


@pytest.mark.parametrize("preemption", ["swap", "recompute"])
def test_drafts_stay_within_a_tight_pool(preemption):
    tight = {"kv_memory": "340KiB", "preemption": preemption, "policy": "chunked"}
    expected, actual, stats = with_and_without(
        model_pair("llama")[0], "exact", prompts_of(60, 50, 40), tight, max_tokens=110
    )
    assert ids_of(actual) == ids_of(expected)
    assert stats.peak_bytes <= 340 << 10
    assert stats.preemptions[preemption]


@pytest.mark.parametrize("step", ["finish_pass", "store_accepted"])
def test_a_failed_verification_loses_no_request(step, monkeypatch):
    working, calls = getattr(VerificationBatch, step), iter(range(10**6))

    def fail_once(batch, *arguments):
        if next(calls) == 2:
            raise MemoryError
        return working(batch, *arguments)

    monkeypatch.setattr(VerificationBatch, step, fail_once)
    expected, actual, _ = with_and_without(model_pair("llama")[0], "exact")
    assert ids_of(actual) == ids_of(expected)


@pytest.mark.parametrize("guess", [(101, 1.0), (-1, 1.0), (3, 2.0), 3])
def test_a_broken_drafter_is_reported_and_changes_nothing(guess):
    @dataclass(frozen=True, kw_only=True)
    class Broken(Drafter):
        name = "broken"

        def guess(self, request, draft):
            return guess

    model, stock = model_pair("llama")
    with pytest.warns(RuntimeWarning, match="The drafter broken has failed"):
        outputs, _ = run_engine(model, "exact", PROMPTS[:1], {"draft": "broken"})
    assert ids_of(outputs) == [stock_reply(stock, PROMPTS[0], 40)]


def test_an_earlier_reply_drafts_only_for_its_own_salt():
    model = scripted_model(101, list(range(3, 60)))

    def accepted(engine, **options):
        before = engine.stats().accepted_tokens
        assert engine.generate([[3]], max_tokens=50, **options)[0].token_ids == list(range(4, 54))
        return engine.stats().accepted_tokens - before

    with kvfold.Engine(model) as engine:
        assert accepted(engine, cache_salt="a") == accepted(engine, cache_salt="b") == accepted(engine) == 0
        assert accepted(engine, cache_salt="a") > 25
    with kvfold.Engine(model, share_prefixes=False) as engine:
        assert accepted(engine) == accepted(engine) == 0


@needs_cpu_kernels
@pytest.mark.parametrize(
    ("family", "recipe", "options", "drafts"),
    [
        ("llama", "q4", {}, True),
        ("gpt2", "exact", {}, True),
        ("gpt2", "f16", {}, False),
        ("gpt2", "f16", {"draft": "text"}, True),
        ("gemma2", "f16", {}, False),
        ("llama", "h2o(budget=60)", {}, False),
        ("llama", "recall", {}, False),
        ("llama", "auto", {}, False),
        ("llama", "f16", {"policy": "wait(max_wait=0)"}, False),
        ("llama", "f16", {"draft": " None"}, False),
        ("lfm2", "exact", {}, False),
    ],
)
def test_drafts_are_on_by_default_only_where_they_change_no_result(family, recipe, options, drafts):
    _, stats = run_engine(model_pair(family)[0], recipe, [[7, 8] * 20], options, logit_bias={7: 100}, max_tokens=12)
    assert bool(stats.drafted_tokens) == drafts


@pytest.mark.parametrize(
    ("family", "recipe", "options", "cause"),
    [
        ("llama", "recall", {"draft": "text"}, "recall attends otherwise"),
        ("llama", "kivi", {"draft": "text"}, "quantises a token in every step"),
        ("lfm2", "exact", {"draft": "text"}, "recurrent layers"),
        ("lfm2", "lossless", {}, "recurrent layers"),
        ("llama", "lossless+q4", {}, "output of f16"),
        ("llama", "f16", {"draft": "text", "policy": "wait(max_wait=0)"}, "takes no drafts"),
        ("llama", "f16", {"draft": "txet"}, "Unknown drafter 'txet'.*text"),
        ("llama", "f16", {"draft": True}, "draft must be"),
        ("llama", "f16", {"draft_model": 3}, "draft_model must be"),
    ],
)
def test_drafts_that_cannot_work_are_refused(family, recipe, options, cause):
    with pytest.raises(kvfold.Error, match=cause):
        kvfold.Engine(model_pair(family)[0], recipe, **options)


@needs_cpu_kernels
def test_by_default_a_queue_of_requests_gets_the_same_bits():
    model, prompts = model_pair("llama")[0], [prompt * 3 for prompt in prompts_of(*range(8, 18))]
    (expected, _), (actual, stats) = (
        run_engine(model, "q4", prompts, {"max_running": 4, "draft": draft}, logprobs=1, logit_bias={7: 5})
        for draft in (None, "auto")
    )
    assert [output.logprobs for output in actual] == [output.logprobs for output in expected]
    assert stats.accepted_tokens


def test_short_and_long_requests_of_a_longrope_model_both_draft():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [2.0] * 8, "rope_theta": 1e4}
    model = build_model("phi3", original_max_position_embeddings=100, rope_parameters=rope)
    expected, actual, stats = with_and_without(model, "exact")
    assert ids_of(actual) == ids_of(expected)
    assert stats.tokens_per_step > 2


@needs_cpu_kernels
def test_a_closed_engine_holds_no_pool():
    with kvfold.Engine(model_pair("llama")[0], "lossless(top=32)") as engine:
        engine.generate(PROMPTS[2:], max_tokens=8)
        pool = weakref.ref(engine.kv_manager.pools[0])
    gc.collect()
    assert pool() is None


@pytest.mark.parametrize("size", [101, 128])
def test_a_draft_model_may_pad_its_embedding_otherwise(size, save):
    folder, options = save(build_model("llama", vocab_size=112)), {"logit_bias": {110: 3}}
    expected, _ = run_engine(folder, "exact", PROMPTS[1:2], {"draft": None}, **options)
    other = {"draft_model": save(build_model("llama", vocab_size=size))}
    actual, stats = run_engine(folder, "exact", PROMPTS[1:2], other, **options)
    assert ids_of(actual) == ids_of(expected)
    assert (110 in actual[0].token_ids, stats.drafted_tokens > 10) == (True, True)


def test_timed_drafts_fall_to_nothing_under_load():
    """A made-up machine on which a step takes 100 ms, and 20 ms for each token."""
    costs, choose = StepCosts(), random.Random(0)
    for _ in range(128):
        drafted = [choose.choice([0, 0, 3]) for _ in range(choose.choice([1, 2, 16]))]
        costs.add(
            [500] * len(drafted), drafted, (0.1 + 0.02 * (len(drafted) + sum(drafted))) * choose.uniform(0.9, 1.1)
        )

    def least_chance(sequences):
        step = StepPlan(costs, [500] * sequences, 24)
        return next((chance / 100 for chance in range(100) if step.pays(chance / 100, step.draft_seconds(500))), None)

    assert least_chance(1) == pytest.approx(20 / 120 * 1.15, abs=0.03)
    assert least_chance(16) == pytest.approx(16 * 20 / 420 * 1.15, abs=0.05)
    assert least_chance(64) is None


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "seed": 1}])
def test_a_draft_model(options):
    """A copy of the model agrees with it, when sampling too, since both draw by the same random numbers."""
    model, copy = build_model("llama"), build_model("llama")
    expected, _ = run_engine(model, "exact", PROMPTS, {"draft": None}, **options)
    actual, stats = run_engine(model, "exact", PROMPTS, {"draft": None, "draft_model": copy}, **options)
    assert ids_of(actual) == ids_of(expected)
    assert stats.acceptance > 0.9
    assert stats.tokens_per_step > 2


def test_a_draft_model_with_a_shorter_context_and_sliding_layers():
    (model, stock), other = model_pair("llama"), build_model("gemma2", max_position_embeddings=100)
    outputs, stats = run_engine(model, "exact", PROMPTS[2:], {"draft_model": other}, max_tokens=70)
    assert ids_of(outputs) == [stock_reply(stock, PROMPTS[2], 70)]
    assert stats.drafted_tokens > 70


def test_another_vocabulary_is_refused(run, model_folder, save):
    with pytest.raises(kvfold.InputError, match="it has 112 tokens, and the model 101"):
        kvfold.Engine(model_pair("llama")[0], draft_model=build_model("llama", vocab_size=112))
    other = save(build_model("llama", vocab_size=49152))
    status, _, message = run("generate", model_folder, "--prompt", "Hi", "--draft-model", other)
    assert (status, "tokens of their tokenizers differ" in message) == (2, True)


@needs_cpu_kernels
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt2", "deepseek_v3"])
def test_lossless_gives_the_reply_of_f16(family):
    model, prompts = model_pair(family)[0], prompts_of(300, 20, 200)
    expected, _ = run_engine(model, "f16", prompts, {"draft": None}, max_tokens=24)
    actual, stats = run_engine(model, "lossless(top=150)", prompts, {}, max_tokens=24)
    assert ids_of(actual) == ids_of(expected)
    assert stats.accepted_tokens > 3


@needs_cpu_kernels
def test_lossless_shares_a_store_with_f16():
    model, prompts = model_pair("llama")[0], prompts_of(300)
    with kvfold.Store() as store:
        expected, _ = run_engine(model, "f16", prompts, {"store": store}, max_tokens=12)
        actual, _ = run_engine(model, "lossless(top=64)", prompts, {"store": store}, max_tokens=12)
    assert (ids_of(actual), actual[0].cached_tokens) == (ids_of(expected), 256)


@needs_cpu_kernels
def test_lossless_keeps_to_a_pool_with_room_for_one_draft_cache():
    model, prompts = model_pair("llama")[0], prompts_of(1500, 1400)
    size = plan(model, 1512, recipes=["lossless(top=64)"]).recipes[-1].bytes * 7 // 5
    expected, _ = run_engine(model, "f16", prompts, {"draft": None}, max_tokens=12)
    actual, stats = run_engine(model, "lossless(top=64)", prompts, {"kv_memory": size}, max_tokens=12)
    assert ids_of(actual) == ids_of(expected)
    assert 0 < stats.peak_bytes <= size < 1500 * 512 / 3
    assert stats.drafted_tokens


@needs_cpu_kernels
def test_the_commands_draft(run, model_folder, monkeypatch):
    monkeypatch.setenv("KVFOLD_PLUGINS", str(ROOT / "examples/counting.py"))

    def generate(*options):
        prompt = "Count: 1 2 3 4 5 6 7 8 9. " * 8
        status, printed, _ = run(
            "generate", model_folder, "--prompt", prompt, "--max-new-tokens", 16, "--json", *options
        )
        assert status == 0
        return json.loads(printed)["text"], json.loads(printed)["stats"]

    expected, stats = generate("--draft", "none")
    assert (stats["drafted_tokens"], stats["tokens_per_step"]) == (0, 1)
    assert generate("--draft", "counting(step=2)")[0] == expected
    for options in (("--draft-model", model_folder), ("--recipe", "lossless(top=160)", "--max-bytes", "1MiB")):
        text, stats = generate(*options)
        assert (text, stats["acceptance"] > 0, stats["tokens_per_step"] > 1) == (expected, True, True)
    printed = run("bench", model_folder, "--context", 64, "--steps", 16, "--repeats", 1, "--draft-model", model_folder)[
        1
    ]
    assert "Tokens a step" in printed


def test_the_example_drafter(monkeypatch):
    monkeypatch.setenv("KVFOLD_PLUGINS", str(ROOT / "examples/counting.py"))
    outputs, stats = run_engine(
        scripted_model(101, list(range(3, 99, 2))), "exact", [[3]], {"draft": "counting(step=2)"}
    )
    assert (ids_of(outputs), stats.acceptance) == ([list(range(5, 85, 2))], 1)
