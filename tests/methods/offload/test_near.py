"""What INF2 promises: traffic that does not grow, delayed writes, and the X-cache."""

import pytest
import torch
from support import assert_same_generation, feed, generate, left_padded, model_pair, tokens

import kvfold
from kvfold.kernels.offload.worker_pool import WorkerFile


def workers(cache):
    return list(cache.state.kv_cache._offload_backends[-1].worker_pool.workers.values())


def test_the_bytes_that_cross_in_a_step_do_not_grow_with_the_context(tmp_path):
    model, _ = model_pair("llama", max_position_embeddings=4096)
    moved = []
    for length in (128, 3968):
        cache = kvfold.Cache(model, "offload(near=true)", spill_dirs=[tmp_path / "a", tmp_path / "b"])
        feed(model, cache, tokens(1, length + 2), [length, 1, 1])
        before = sum(worker.link.bytes_moved for worker in workers(cache))
        feed(model, cache, tokens(1, 32), 1)
        moved.append(sum(worker.link.bytes_moved for worker in workers(cache)) - before)
        assert len(workers(cache)) == 2
    assert moved[1] < 1.01 * moved[0]  # the numbers in the messages have more digits


@pytest.mark.parametrize("delay", [16, 64])
def test_tokens_wait_and_are_written_together(delay, monkeypatch):
    model, stock = model_pair("llama")
    writes, write = [], WorkerFile.write
    monkeypatch.setattr(WorkerFile, "write", lambda *arguments: writes.append(write(*arguments)))
    ids = tokens(1, 150)
    logits = feed(model, kvfold.Cache(model, f"offload(near=true, delay={delay})"), ids, 1)
    assert len(writes) == 150 // delay
    torch.testing.assert_close(logits, feed(stock, None, ids, 150), atol=1e-4, rtol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("share", [0.5, 1])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3", "gemma3_text", "gpt_oss", "mistral"])
def test_the_xcache_rebuilds_keys_with_their_biases_norms_and_positions(family, share):
    model, stock = model_pair(family, **({} if family == "gpt2" else {"num_key_value_heads": 4}))
    ids, mask = left_padded([1100, 70])
    cache = kvfold.Cache(model, f"offload(near=true, xcache={share})")
    assert_same_generation(generate(model, ids, mask, cache=cache, prefill_chunk_size=700), generate(stock, ids, mask))
    assert "reference" in cache.stats().kernel
    assert_same_generation(generate(model, ids[:1, :9]), generate(stock, ids[:1, :9]))


def test_the_xcache_halves_what_gpt2_stores():
    model, _ = model_pair("gpt2")
    sizes = []
    for share in (0, 0.5, 1):
        cache = kvfold.Cache(model, f"offload(near=true, xcache={share})")
        cache.prefill(tokens(1, 640))
        sizes.append(cache.stats().offloaded_bytes)
    assert sizes == [640 * 2 * 64 * 4 * numbers for numbers in (2, 1.5, 1)]


def test_the_xcache_is_refused_where_inputs_are_larger():
    model, _ = model_pair("llama")
    with pytest.raises(kvfold.RecipeError, match=r"has 128 numbers and its keys and values 128"):
        kvfold.Cache(model, "offload(near=true, xcache=true)")
    assert not any(module._forward_pre_hooks for module in model.model.layers.modules())
