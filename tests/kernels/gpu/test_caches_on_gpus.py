"""Whole caches on a GPU, real or simulated, against the same on the CPU."""

import contextlib
import json
import sys
import warnings

import pytest
import torch
from batch_support import PROMPTS, completion, place, replies, stock_replies
from support import STORED_RECIPES, build_model, feed, generate, left_padded, tokens

import kvfold
from kvfold.cache.adapter import CacheAdapter
from kvfold.kernels import choice
from kvfold.tools.offline.placement import CacheSpeed

pytestmark = pytest.mark.usefixtures("gpu")
GPU = "cuda:0"
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}


def pair(family="llama", **settings):
    return build_model(family, **SMALL | settings), build_model(family, **SMALL | settings).to(GPU)


def assert_close(actual, expected):
    """A code may fall the other way, and so may the choice of a token."""
    assert (actual.cpu() - expected).norm() <= 0.02 * expected.norm()


@pytest.mark.sampled(every=3)
@pytest.mark.filterwarnings("error::kvfold.SlowKernelWarning")
@pytest.mark.parametrize("recipe", [*STORED_RECIPES, "rotate+q4", "offload(resident=0)+q4"])
def test_a_cache_goes_from_one_kind_of_device_to_the_other(recipe, tmp_path, tokenizer):
    settings = {"vocab_size": len(tokenizer)} if "kvzip" in recipe else {}
    on_cpu, on_gpu = pair(**settings | ({"num_key_value_heads": 2, "hidden_size": 32} if "xcache" in recipe else {}))
    ids, caches = tokens(1, 204), [kvfold.Cache(model, recipe) for model in (on_cpu, on_gpu)]
    for cache, name in zip(caches, ("cpu", "gpu"), strict=True):
        cache.prefill(ids[:, :200], tokenizer=tokenizer)
        cache.save(tmp_path / name)
    assert caches[1].stats().kernel == ("reference+triton" if "xcache" in recipe else "triton")
    expected = feed(on_cpu, caches[0], ids[:, 200:], [1, 3])
    assert_close(feed(on_gpu, kvfold.Cache.load(on_gpu, tmp_path / "cpu"), ids[:, 200:].to(GPU), [1, 3]), expected)
    assert_close(feed(on_cpu, kvfold.Cache.load(on_cpu, tmp_path / "gpu"), ids[:, 200:], [1, 3]), expected)


@pytest.mark.parametrize("recipe", ["mixed", "kvquant", "palu", "gear", "zipcache", "minicache(start=0)"])
def test_formats_without_a_kernel_say_so(recipe):
    (on_cpu, on_gpu), ids = pair(), tokens(1, 202)
    needs_fit = kvfold.Recipe.parse(recipe).calibrated_as
    fitted = kvfold.calibrate(on_cpu, recipe, tokens(2048), context=256) if needs_fit else None
    choice._warn_once.cache_clear()
    with pytest.warns(kvfold.SlowKernelWarning, match="slow reference"):
        cache = kvfold.Cache(on_gpu, recipe, calibration=fitted)
    expected = feed(on_cpu, kvfold.Cache(on_cpu, recipe, calibration=fitted), ids, [200, 1, 1])
    assert_close(feed(on_gpu, cache, ids.to(GPU), [200, 1, 1]), expected)
    assert cache.stats().kernel == "reference"


@pytest.mark.parametrize(
    ("family", "recipe"), [("llama", "smooth+rotate+q4"), ("llama", "mla(rank=32)"), ("deepseek_v3", "q8")]
)
def test_adapters(family, recipe):
    (on_cpu, on_gpu), ids = pair(family, num_key_value_heads=2), tokens(1, 111)
    fitted = kvfold.calibrate(on_gpu, recipe, tokens(2048), context=256) if family == "llama" else None
    actual, expected = (
        feed(model, kvfold.Cache(model, recipe, calibration=fitted), ids.to(model.device), [110, 1])
        for model in (on_gpu, on_cpu)
    )
    assert_close(actual, expected)


def test_beams_in_a_padded_batch_are_the_stock_caches():
    (on_cpu, on_gpu), (ids, mask) = pair("gemma2"), left_padded([70, 9])
    actual = generate(on_gpu, ids.to(GPU), mask.to(GPU), new=3, num_beams=2, cache=kvfold.Cache(on_gpu))
    on_cpu.set_attn_implementation("eager")
    assert actual.sequences.tolist() == generate(on_cpu, ids, mask, new=3, num_beams=2).sequences.tolist()


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("recipe", ["exact", "q4", "h2o(budget=400)+q4", "recall(top=8)", "offload(resident=0)+q4"])
def test_once_a_step_is_planned_the_host_never_waits(recipe, never_waiting, monkeypatch):
    """The first step packs a page, and spills it. The one wait for the range check has its own test."""
    monkeypatch.setattr("kvfold.cache.range_check.RangeCheck.verify", lambda self: None)
    model, ids, begin = pair()[1], tokens(1, 165).to(GPU), CacheAdapter._begin
    cache = kvfold.Cache(model, recipe)
    cache.prefill(ids[:, :163])
    for token in ids[:, 163:].split(1, dim=1):
        with contextlib.ExitStack() as step, torch.no_grad():
            monkeypatch.setattr(
                CacheAdapter, "_begin", lambda *arguments: (begin(*arguments), step.enter_context(never_waiting()))[0]
            )
            model(token, cache=cache)
    assert cache.stats().tokens_seen == 165


@pytest.mark.parametrize("count", [1, 150])
def test_the_range_check_waits_once_a_pass_and_leaves_the_cache_unchanged(count, simulation):
    model, ids = pair(num_hidden_layers=3)[1], tokens(1, count).to(GPU)
    feed(model, cache := kvfold.Cache(model, "f16"), ids, count)
    model.model.layers[1].self_attn.v_proj.register_forward_hook(lambda _, given, output: output * 1e5)
    simulation.waits.clear()
    with pytest.raises(kvfold.RecipeError, match="values of layer 1 reach"):
        feed(model, cache, ids, count)
    assert sum(wait.endswith((" in add", " in verify")) for wait in simulation.waits) == 1
    assert cache.get_seq_length() == count


def test_a_step_sends_no_table_and_starts_two_kernels_a_layer(simulation):
    model, sent = pair()[1], []
    for length in (110, 430):
        cache, ids = kvfold.Cache(model, "q4"), tokens(1, length + 2).to(GPU)
        feed(model, cache, ids[:, :-1], [length, 1])
        simulation.sent_bytes, simulation.launches = 0, []
        feed(model, cache, ids[:, -1:], [1])
        sent.append(simulation.sent_bytes)
    assert sent[0] == sent[1]
    assert simulation.launches == ["attend_to_pages", "attend_to_rest"] * 2 + ["copy_rows"] * 2


@pytest.mark.parametrize("recipe", ["offload(resident=0)", "recall(top=16)+q4"])
def test_pinned_memory_fills_before_files(recipe, monkeypatch):
    monkeypatch.setenv("KVFOLD_HOST_BYTES", "40KiB" if "offload" in recipe else "8KiB")
    (on_cpu, on_gpu), ids = pair(), tokens(1, 303)
    cache, pieces = kvfold.Cache(on_gpu, recipe), [300, 1, 2]
    assert_close(feed(on_gpu, cache, ids.to(GPU), pieces), feed(on_cpu, kvfold.Cache(on_cpu, recipe), ids, pieces))
    assert {
        offload_segment.backing.place for offload_segment in cache.state.kv_cache.groups[0].keys.pool.offload_segments
    } == {"host", "file"}


def test_a_model_over_two_gpus_has_a_pool_on_each():
    if torch.cuda.device_count() < 2:
        pytest.skip("there is one GPU")
    from accelerate import dispatch_model

    (on_cpu, spread), ids = (build_model("llama", **SMALL) for _ in range(2)), tokens(1, 202)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.layers.0"), "cuda:0")
    places |= dict.fromkeys(("model.layers.1", "model.norm", "lm_head"), "cuda:1")
    dispatch_model(spread, places, skip_keys=spread._skip_keys_device_placement)
    cache, pieces = kvfold.Cache(spread, recipe := "snapkv(budget=150)+q4"), [200, 1, 1]
    assert_close(feed(spread, cache, ids.to(GPU), pieces), feed(on_cpu, kvfold.Cache(on_cpu, recipe), ids, pieces))
    assert [str(group_cache.keys.pool.device) for group_cache in cache.state.kv_cache.groups] == ["cuda:0", "cuda:1"]


@pytest.mark.parametrize(("recipe", "count"), [("q4", 1), ("exact", 200), ("h2o(budget=100)", 200), ("auto", 200)])
def test_running_out_of_memory_leaves_the_cache_usable(recipe, count, simulation, monkeypatch):
    monkeypatch.setenv("KVFOLD_KERNEL", "reference")  # which allocates in more places, and is quicker here
    model, ids, failures = pair()[1], tokens(1, 99 + count).to(GPU), []
    cache = kvfold.Cache(model, recipe, "150KiB" if recipe == "auto" else None)
    cache.prefill(ids[:, :99])
    expected = feed(model, cache.fork(), ids[:, 99:], [count])
    for room in (2**power for power in range(10, 30)):
        simulation.limit = simulation.used + room
        try:
            actual = feed(model, cache, ids[:, 99:], [count])
            break
        except torch.OutOfMemoryError as error:
            failures.append(str(error) if isinstance(error, kvfold.CacheFullError) else "")
        finally:
            simulation.limit = None
        assert cache.stats().tokens_seen == 99
    assert_close(actual, expected.cpu())
    assert any("max_bytes" in message for message in failures)


def test_an_engine_swaps_through_pinned_memory(gpu, monkeypatch):
    monkeypatch.setenv("KVFOLD_KERNEL", "reference" if gpu else "triton")
    prompts, replies = tokens(2, 60).tolist(), []
    for model, memory in zip(pair(), ("8MiB", "110KiB"), strict=True):
        with kvfold.Engine(model, kv_memory=memory, preemption="swap", policy="chunked") as engine:
            replies.append(
                engine.generate(prompts, max_tokens=8, temperature=0.01, top_p=0.5, seed=0, logit_bias={3: -1})
            )
        if gpu and model.device.type == "cpu":
            gpu.bytes_on_copy_stream = 0
    assert [output.token_ids for output in replies[0]] == [output.token_ids for output in replies[1]]
    assert sum(output.preemptions for output in replies[1])
    assert not gpu or gpu.bytes_on_copy_stream > 60_000


def test_a_store_serves_both_kinds_of_device(tmp_path):
    (on_cpu, on_gpu), ids = pair(), tokens(1, 140)
    with kvfold.Store(disk=tmp_path) as store:
        cache = store.open(on_gpu, "q4", ids.to(GPU))
        cache.prefill(ids[:, :-1])
        store.put(cache, ids[:, :-1].to(GPU))
        actual, expected = (store.open(model, "q4", ids) for model in (on_gpu, on_cpu))
        assert actual.stats().tokens_seen == expected.stats().tokens_seen == 139
        assert_close(feed(on_gpu, actual, ids[:, -1:].to(GPU), [1]), feed(on_cpu, expected, ids[:, -1:], [1]))


@pytest.mark.parametrize(
    "arguments",
    [
        ["generate", "--prompt", "Hello", "--max-new-tokens", 2, "--temperature", 0],
        ["bench", "--context", 40, "--steps", 1, "--repeats", 1, "--recipe", "q4"],
        ["eval", "--context", 40, "--steps", 2, "--samples", 1, "--task", "fidelity"],
        ["plan", "--context", 500],
    ],
    ids=lambda arguments: arguments[0],
)
def test_the_commands_take_a_device(arguments, run, model_folder):
    status, output, errors = run(arguments[0], model_folder, *arguments[1:], "--device", "cuda", "--json")
    assert status == 0, errors
    assert ("--device cuda" if arguments[0] == "plan" else '"triton"') in json.dumps(json.loads(output))


def test_what_is_missing_is_named(run, model_folder, monkeypatch):
    def refusal(device):
        status, _, errors = run("generate", model_folder, "--prompt", "Hello", "--device", device)
        assert status == 2
        return errors

    model = pair()[1]
    assert "the last GPU here is" in refusal("cuda:99")
    assert "cpu, cuda, cuda:N or auto" in refusal("gpu")
    monkeypatch.setattr("triton.__version__", "3.2.0")
    assert "Triton 3.2.0 is too old" in refusal("cuda")
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "kvfold[gpu]" in refusal("CUDA")
    choice._warn_once.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert kvfold.Cache(model).stats().kernel == "reference"
    assert "kvfold[gpu]" in str(caught[0].message)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert ("finds no GPU" if torch.backends.cuda.is_built() else "built without CUDA") in refusal("cuda")


def test_a_batch_job_is_split_over_the_device_ram_and_disk(save, tmp_path, monkeypatch):
    model, prompts, speed = build_model("llama", **SMALL), PROMPTS[1:4], CacheSpeed(1e-3, 1e-3, 1e-3)
    monkeypatch.setattr("kvfold.tools.offline.machine._cache_speed", lambda *_: speed)  # the interpreter is slow
    monkeypatch.setattr("kvfold.tools.offline.machine._TRIAL_SECONDS", 1e-4)
    place(monkeypatch, weights=(1, 1, 1), cache=(1, 1, 1), activations=(1, 1, 1))
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps(completion(*numbered)) for numbered in enumerate(prompts)))
    options = {"micro_batch_size": 1, "micro_batches": 3, "device_memory": "1GiB", "dtype": "float32"}
    kvfold.run_batch(save(model), tmp_path / "in.jsonl", tmp_path / "out.jsonl", device=GPU, **options)
    assert replies(tmp_path / "out.jsonl") == stock_replies(model, prompts)
