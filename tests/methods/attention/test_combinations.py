"""Every attention method with the rest of the engine."""

import pytest
import torch
from attention_support import FITTED, KINDS, LESS, METHODS, cache_of, fitted, quickly_calibrated
from compression_support import TEXT, kl
from serving_support import assert_no_page_has_leaked
from support import build_model, feed, generate, left_padded, put, tokens

import kvfold
from kvfold import Cache, Recipe

LIMITS = [
    "star(block=100, query=1)",
    "longformer(window=200)",
    "minference(budget=200)",
    "linear(window=16, features=8, layers=0)",
    "linear(window=16, features=8, layers=all, prefix=200)",
    "dejavu(heads=1, neurons=1)",
    "depth(skip=0.0)",
]


def close(actual, expected, tolerance=5e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("recipe", LIMITS)
def test_it_is_exact_at_its_limit(recipe):
    (model, stock, _), ids = fitted(), tokens(1, 200)
    close(feed(model, cache_of(recipe), ids, [196, 1, 1, 1, 1]), stock(ids).logits)


@pytest.mark.parametrize("recipe", METHODS)
def test_the_rows_of_a_padded_batch_are_as_they_would_be_alone(recipe):
    model, (ids, mask) = fitted()[0], left_padded([260, 30, 201])
    together = generate(model, ids, mask, 4, cache=cache_of(recipe))
    for row, length in enumerate(mask.sum(1).tolist()):
        alone = generate(model, ids[[row], -length:], new=4, cache=cache_of(recipe))
        close(torch.stack(together.logits)[:, row], torch.stack(alone.logits)[:, 0])


@pytest.mark.parametrize("recipe", [method for method in METHODS if method != LESS])
def test_beams_score_as_a_plain_pass_does(recipe):
    model, ids = fitted()[0], tokens(1, 230)
    beams = generate(model, ids, new=5, cache=cache_of(recipe), num_beams=3, output_scores=True, length_penalty=0)
    logits = feed(model, cache_of(recipe), beams.sequences[:, :-1], [230, 1, 1, 1, 1])[0, 229:]
    close(logits.log_softmax(-1).gather(1, beams.sequences[0, 230:, None]).sum(), beams.sequences_scores[0], 2e-3)


@pytest.mark.parametrize("recipe", [METHODS[1], *KINDS, METHODS[-1]])
def test_drafts_are_taken_back(recipe):
    model, ids = fitted()[0], (tokens(1, 9) % 5 + 2).repeat(1, 12)
    expected = generate(model, ids, cache=cache_of(recipe)).sequences
    assert torch.equal(generate(model, ids, cache=cache_of(recipe), prompt_lookup_num_tokens=4).sequences, expected)


@pytest.mark.sampled
@pytest.mark.parametrize("others", ["exact", "q4+offload(resident=0)"])
@pytest.mark.parametrize("recipe", METHODS)
def test_forks_files_and_the_store_go_on_alike(recipe, others, tmp_path):
    (model, _, calibration), ids, recipe = fitted(), tokens(1, 306), f"{recipe}+{others}"
    with kvfold.Store(ram="20MiB") as store:
        cache = put(store, model, ids[:, :300], recipe, calibration=calibration)
        stored = store.open(model, recipe, ids, calibration=calibration)
    cache.save(tmp_path / "cache")
    copies = [cache.fork(), Cache.load(model, tmp_path / "cache", calibration=calibration)]
    copies += [stored] * (not recipe.startswith("star"))
    expected = feed(model, cache, ids[:, 300:], 1)
    assert all(torch.equal(feed(model, copy, ids[:, 300:], 1), expected) for copy in copies)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("recipe", METHODS)
def test_eight_bits_change_little_and_the_cap_holds(recipe):
    model, ids, pieces = fitted()[0], tokens(1, 400), [200, 150, *[1] * 50]
    expected, logits = (feed(model, cache := cache_of(variant), ids, pieces) for variant in (recipe, f"{recipe}+q8"))
    assert kl(expected, logits) < 0.1
    cap = cache.stats().peak_bytes - 1
    with pytest.raises(kvfold.CacheFullError):
        feed(model, cache_of(f"{recipe}+q8", max_bytes=cap), ids, pieces)


@pytest.mark.parametrize("recipe", METHODS)
def test_an_engine_replies_as_the_library_does(recipe):
    (model, _, calibration), prompts = fitted(), [tokens(1, length, seed=length) for length in (250, 40, 210)]
    expected = []
    for ids in prompts:
        (cache := cache_of(recipe)).prefill(ids[:, :-1])
        expected.append(generate(model, ids, new=8, cache=cache).sequences[0, -8:].tolist())
    with kvfold.Engine(model, recipe, kv_memory="20MiB", calibration=calibration, chunk_tokens=256) as engine:
        requests = [engine.submit(ids[0].tolist(), max_tokens=8) for ids in prompts]
        assert [request.result().token_ids for request in requests] == expected
        assert_no_page_has_leaked(engine)


@pytest.mark.parametrize(
    ("family", "dtype"), [("gpt_oss", torch.float32), ("gemma2", torch.bfloat16), ("gpt2", torch.float32)]
)
def test_models_with_sinks_caps_sliding_layers_or_no_rotary(family, dtype):
    model, ids = build_model(family, dtype), tokens(1, 256, seed=4)
    calibration, expected = quickly_calibrated(model, FITTED[:3], steps=30), model(ids).logits

    def loss(recipe):
        return kl(expected, feed(model, Cache(model, recipe, calibration=calibration), ids, [200, 16, *[1] * 40]))

    assert loss(FITTED[0]) < loss("longformer(window=16)")
    assert loss(KINDS[0]) < loss("longformer(window=16)")
    assert loss(LESS) < 1.1 * loss("h2o(budget=40)")


@pytest.mark.parametrize(
    ("recipe", "reason"),
    [
        ("less", "what a scorer evicts"),
        ("star+minference", "one pattern"),
        ("longformer+snapkv(keep=0.5)", "which tokens stay"),
        ("linear+recall", "decode step"),
        ("star+h2o(budget=64)", "never computed"),
        ("depth+streaming(budget=64)", "never stored"),
        ("minference+kvquant", "only whole"),
        ("linear+rotate+q4", "own keys"),
        ("linear(kind=delta)", "plain, retention or log"),
        ("star(block=64, anchor=65)", "block's 64"),
    ],
)
def test_pairs_that_cannot_work(recipe, reason):
    with pytest.raises(kvfold.RecipeError, match=reason):
        Recipe.parse(recipe)


@pytest.mark.parametrize("recipe", FITTED)
def test_a_missing_or_foreign_calibration(recipe):
    model, _, calibration = fitted()
    with pytest.raises(kvfold.RecipeError, match="kvfold calibrate"):
        Cache(model, recipe)
    with pytest.raises(kvfold.InputError, match="another model"):
        Cache(build_model("qwen2"), recipe, calibration=calibration)


def test_what_cannot_be_fitted():
    model = fitted()[0]
    with pytest.raises(kvfold.RecipeError, match="not for snapkv"):
        cache_of("snapkv(budget=40)+less(rank=4, hidden=8)")
    for recipe, reason in (
        ("h2o+less", "budget or keep"),
        ("h2o(budget=900)+less", "evicts nothing"),
        ("linear(window=200)", "at least 408"),
    ):
        with pytest.raises(kvfold.Error, match=reason):
            kvfold.calibrate(model, recipe, TEXT, context=256, samples=1)
    with pytest.raises(kvfold.RecipeError, match="matrices of their own"):
        kvfold.calibrate(build_model("phi3", num_hidden_layers=3), "dejavu", TEXT)
    with pytest.raises(kvfold.RecipeError, match="slide"):
        Cache(build_model("mistral"), "star")
