import pytest
import torch
from compression_support import attended, calibrated, filled, kl
from serving_support import prompts_of, stock_reply
from support import assert_same_generation, build_model, feed, generate, kept_positions, left_padded, model_pair, tokens
from transformers import DynamicCache

from kvfold import Cache, Engine, RecipeError

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
PIECES = [130, 67, 1, 1, 1]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"rope_parameters": YARN}),
        ("deepseek_v2", {"kv_lora_rank": 24, "qk_rope_head_dim": 8, "q_lora_rank": 16}),
    ],
)
def test_the_absorbed_form_gives_the_stock_logits(family, settings, kernel):
    model, ids = build_model(family, **settings), tokens(2, 200)
    expected = feed(model, DynamicCache(config=model.config), ids, PIECES)
    torch.testing.assert_close(feed(model, Cache(model, "mla"), ids, PIECES), expected, atol=1e-4, rtol=0)


def test_only_the_latent_is_cached():
    stats = filled(model_pair("deepseek_v3")[0], "exact", tokens(1, 640)).stats()
    assert stats.bytes_16bit == 2 * 2 * 640 * (64 + 16)
    assert stats.bytes == pytest.approx(2 * stats.bytes_16bit, rel=0.01)


def test_batches_beams_and_engines():
    (model, stock), (ids, mask), prompts = model_pair("deepseek_v3"), left_padded([90, 40]), prompts_of(70, 20)
    assert_same_generation(
        generate(model, ids, mask, num_beams=2, cache=Cache(model)), generate(stock, ids, mask, num_beams=2)
    )
    with Engine(model, chunk_tokens=32) as engine:
        outputs = engine.generate(prompts, max_tokens=9)
        assert [output.token_ids for output in outputs] == [stock_reply(stock, prompt, 9) for prompt in prompts]


@pytest.mark.parametrize(
    "recipe", ["q8", "rotate+q8", "offload(resident=0)", "h2o(budget=500)+q8", "streaming(budget=500)"]
)
def test_other_methods_work_on_the_latent(recipe, kernel):
    (model, stock), ids = model_pair("deepseek_v3"), tokens(1, 200)
    assert kl(feed(stock, DynamicCache(), ids, PIECES), feed(model, Cache(model, recipe), ids, PIECES)) < 1e-3


@pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")
def test_eviction_goes_by_the_attention_of_all_heads(kernel):
    (model, stock), ids = model_pair("deepseek_v3"), tokens(1, 200)
    with torch.no_grad():
        totals = stock(ids, output_attentions=True).attentions[1][0].sum((0, 1))
    kept = kept_positions(filled(model, "h2o(budget=60)", ids))[1][0]
    assert kept[:30] == totals[:170].topk(30).indices.sort().values.tolist()
    for recipe in ("snapkv(keep=0.5)+q4", "keydiff(keep=0.5)", "kvzip(keep=0.5)"):
        assert filled(model, recipe, ids).stats().tokens_stored == pytest.approx(100, abs=1)


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("qwen2", "mla(rank=64, rope=64)"), ("qwen3", "mla(rank=64, rope=64)"), ("gpt2", "mla(rank=128)")],
)
def test_a_conversion_that_drops_nothing_changes_nothing(family, recipe):
    model, (ids, mask) = build_model(family), left_padded([90, 40])
    cache = Cache(model, recipe, calibration=calibrated(model, recipe))
    assert_same_generation(generate(model, ids, mask, cache=cache), generate(model, ids, mask), 3e-4)


def test_a_lower_rank_is_smaller_and_loses_more():
    model, ids = build_model("llama"), tokens(1, 200)
    recipes = "mla(rank=64, rope=64)", "mla(rank=32, rope=64)", "mla(rank=16, rope=16)"
    expected, calibration = feed(model, Cache(model), ids, PIECES), calibrated(model, *recipes)
    caches = [Cache(model, recipe, calibration=calibration) for recipe in recipes]
    losses = [kl(expected, feed(model, cache, ids, PIECES)) for cache in caches]
    assert losses == sorted(losses)
    assert [attended(caches[2], 0, side).shape for side in ("keys", "values")] == [(1, 200, 16)] * 2
    assert caches[2].stats().bytes == pytest.approx(caches[0].stats().bytes / 4, rel=0.02)


def test_refusals():
    latent, ordinary = model_pair("deepseek_v3")[0], model_pair("llama")[0]
    for recipe, reason in (("mla(rank=8)", "already"), ("gear", "ordinary heads"), ("recall", "keys alone")):
        with pytest.raises(RecipeError, match=reason):
            Cache(latent, recipe)
    for recipe, reason in (("mla(rank=500)", "exceeds the 96"), ("mla(rank=8, rope=16, fold=3)", "fold must divide")):
        with pytest.raises(RecipeError, match=reason):
            calibrated(ordinary, recipe)


def test_adapters_on_the_up_projection_are_followed():
    import peft

    config = peft.LoraConfig(target_modules=["kv_b_proj"], init_lora_weights=False)
    model, ids = peft.get_peft_model(build_model("deepseek_v3"), config).eval(), tokens(1, 20)
    first, second = Cache(model), Cache(model)
    torch.testing.assert_close(feed(model, first, ids, 10), feed(model, DynamicCache(), ids, 10), atol=1e-4, rtol=0)
    with model.disable_adapter():
        torch.testing.assert_close(
            feed(model, second, ids, 10), feed(model, DynamicCache(), ids, 10), atol=1e-4, rtol=0
        )
