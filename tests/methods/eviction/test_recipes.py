"""One table of recipes, through everything that a cache can be asked to do."""

import itertools

import numpy as np
import pytest
import torch
from support import assert_same_generation, decoded, feed, generate, kept_positions, left_padded, model_pair, tokens

import kvfold
from kvfold.paging.pool import Pool

pytestmark = pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")

METHODS = [
    "streaming({})",
    "streaming({}, shift=false)+pyramid(beta=2)",
    "h2o({})",
    "h2o({})+adakv+pyramid(beta=2)",
    "scissorhands({}, history=30)",
    "snapkv({}, window=8)",
    "snapkv({}, window=8)+adakv",
    "keydiff({})+pyramid(beta=2)",
    "expected({})+adakv",
    "kvzip({}, chunk=90)",
]
FORMATS = ["exact", "q8", "q4", "q2", "kivi(group=16, residual=32)"]
EVERY_PAIR = [f"{method}+{stored_as}" for method in METHODS for stored_as in FORMATS]
ONLINE = [method for method in METHODS if "kvzip" not in method]


def prefilled(model, recipe, ids, mask=None, **options):
    cache = kvfold.Cache(model, recipe)
    cache.prefill(ids, mask, **options)
    return cache


@torch.no_grad()
def masked_logits(stock, ids, passes):
    """The stock model over the whole text, each pass seeing in each head only what was kept before it."""
    count = ids.shape[1]

    def hide(module, arguments, options):
        hidden = torch.zeros(4, count, count, dtype=torch.bool)
        for start, kept in passes:
            for head in range(4):
                by_kv_head = kept[module.layer_idx]
                hidden[head, start:, :start] = True
                hidden[head, start:, by_kv_head[head * len(by_kv_head) // 4]] = False
        options["attention_mask"] = options["attention_mask"].masked_fill(hidden, torch.finfo().min)
        return arguments, options

    attentions = [module for module in stock.modules() if type(module).__name__.endswith("Attention")]
    hooks = [module.register_forward_pre_hook(hide, with_kwargs=True) for module in attentions]
    try:
        return stock(ids).logits
    finally:
        for hook in hooks:
            hook.remove()


@pytest.mark.sampled
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "gpt_oss", "gpt2"])
@pytest.mark.parametrize("method", METHODS[1:])
def test_logits_are_those_of_a_full_cache_with_the_evicted_tokens_masked(method, family):
    model, stock = model_pair(family)
    ids = tokens(1, 330)
    cache, passes, logits = prefilled(model, method.format("budget=40"), ids[:, :180]), [], []
    for piece in ids[:, 180:].split([*[1] * 20, 120, *[1] * 10], dim=1):
        passes.append((cache.get_seq_length(), kept_positions(cache)))
        logits.append(feed(model, cache, piece, piece.shape[1]))
    assert cache.stats().tokens_stored < 200
    torch.testing.assert_close(torch.cat(logits, dim=1), masked_logits(stock, ids, passes)[:, 180:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("size", ["budget=500", "keep=1"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.filterwarnings("ignore:kvzip evicts only")
def test_with_room_for_everything_nothing_changes(method, size):
    model, stock = model_pair("gemma2")
    ids, mask = left_padded([90, 3])
    assert_same_generation(
        generate(model, ids, mask, cache=kvfold.Cache(model, method.format(size))), generate(stock, ids, mask)
    )


@pytest.mark.parametrize("recipe", EVERY_PAIR)
def test_a_row_is_treated_the_same_alone_in_a_padded_batch_and_in_a_fork(recipe):
    model, _ = model_pair("mistral", num_hidden_layers=1)
    recipe, lengths = recipe.format("keep=0.3"), [260, 131, 3]
    (ids, mask), output = left_padded(lengths), tokens(3, 12, seed=1)
    batch = prefilled(model, recipe, ids, mask)
    before, fork = [kept_positions(batch, row) for row in range(3)], batch.fork()
    positions = torch.tensor(lengths)[:, None] + torch.arange(12)
    with torch.no_grad():
        logits = [model(output[:, [i]], position_ids=positions[:, [i]], cache=fork).logits for i in range(12)]
    for row, length in enumerate(lengths):
        alone = prefilled(model, recipe, ids[row, -length:])
        assert kept_positions(alone) == before[row] == kept_positions(batch, row)
        torch.testing.assert_close(
            feed(model, alone, output[[row]], 1)[0], torch.cat(logits, 1)[row], atol=5e-3, rtol=0
        )
        assert kept_positions(alone) == kept_positions(fork, row)


@pytest.mark.parametrize("recipe", EVERY_PAIR)
def test_a_beam_in_a_later_turn_has_the_score_of_its_tokens(recipe):
    model, _ = model_pair("llama", num_hidden_layers=1)
    ids, options = tokens(1, 170), {"num_beams": 2, "num_return_sequences": 2, "length_penalty": 0.0}
    document = prefilled(model, recipe.format("budget=48"), ids[:, :150], chunk_size=64)
    beams = generate(model, ids, new=14, cache=document.fork(), output_scores=True, **options)
    for sequence, score in zip(beams.sequences, beams.sequences_scores, strict=True):
        logits = feed(model, document.fork(), sequence[None, 150:-1], [20, *[1] * 13])[0, 19:]
        assert abs(logits.log_softmax(-1).gather(1, sequence[170:, None]).sum() - score) < 0.02


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("method", ONLINE)
def test_a_budget_holds_through_chunks_and_a_long_decode(method, monkeypatch):
    model, _ = model_pair("llama")
    allocate, most_used = Pool.allocate, [0]

    def measured(pool, *arguments):
        pages = allocate(pool, *arguments)
        most_used[0] = max(most_used[0], pool.used_bytes)
        return pages

    monkeypatch.setattr(Pool, "allocate", measured)
    monkeypatch.setattr("kvfold.cache.forward_batch._MOST_FORKED_BYTES", 0)  # as for a real model's cache
    cache, sizes = prefilled(model, method.format("budget=512"), tokens(1, 1700), chunk_size=128), []
    assert 256 <= cache.stats().tokens_stored <= 512
    for token in tokens(1, 300).split(1, dim=1):
        feed(model, cache, token, 1)
        sizes.append(cache.stats().tokens_stored)
    assert max(sizes) <= 512 + 64
    assert any(later < earlier for earlier, later in itertools.pairwise(sizes))
    assert most_used[0] <= 4 * (512 + 128 + 64) * (2 * 32 * 4 + 4)


@pytest.mark.parametrize("method", ONLINE)
def test_keep_cuts_to_its_share_after_each_pass(method):
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, method.format("keep=0.25"))
    for count in (100, 60, 240):
        feed(model, cache, tokens(1, count), count)
        assert cache.stats().tokens_stored == pytest.approx(cache.get_seq_length() / 4, abs=0.5)
    feed(model, cache, tokens(1, 40), 1)
    assert (cache.stats().tokens_stored <= 112.5) == cache.recipe.scorer.continuous


def test_keep_never_goes_below_the_protected_tokens():
    model, _ = model_pair("llama")
    assert kept_positions(prefilled(model, "snapkv(keep=0.01, sinks=2)", tokens(1, 100)))[0][0] == [
        0,
        1,
        *range(68, 100),
    ]
    assert prefilled(model, "snapkv(keep=0.5)", tokens(1, 5)).stats().tokens_stored == 5


@pytest.mark.sampled
@pytest.mark.parametrize("stored_as", ["exact", "q4"])
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_max_bytes_alone_sets_the_budget_and_is_never_passed(family, method, stored_as):
    model, _ = model_pair(family)
    cap = {"exact": 1_100_000, "q4": 230_000}[stored_as]
    cache = kvfold.Cache(model, f"{method.format('slack=16')}+{stored_as}", max_bytes=cap)
    ids, mask = left_padded([1900, 1800])
    cache.prefill(ids[:, :-1], mask[:, :-1], chunk_size=400)
    assert cache.stats().bytes <= cap
    generate(model, ids, mask, new=40, cache=cache)
    stats = cache.stats()
    assert stats.tokens_stored < 1400
    assert cap / 4 < stats.bytes <= cap
    assert stats.peak_bytes <= cap or "kvzip" in method


@pytest.mark.parametrize(("recipe", "cap"), [("snapkv", 300_000), ("h2o+q4", 150_000)])
def test_a_full_cache_makes_room_for_drafts_rows_and_a_lower_cap(recipe, cap):
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, recipe, max_bytes=cap)
    cache.prefill(tokens(1, 1500))
    drafted = cache.fork()
    drafted.activate_past_recording()
    feed(model, drafted, tokens(1, 16), 16)
    assert drafted.stats().peak_bytes <= cap
    cache.batch_repeat_interleave(2)
    assert cache.stats().peak_bytes <= cap
    cache.max_bytes = 0.8 * cap
    cache.prefill(tokens(2, 5), torch.tensor([[1] * 5, [0] * 5]))
    assert cache.stats().bytes <= 0.8 * cap


@pytest.mark.parametrize("size", ["keep=0.3", "budget=90"])
def test_kvzip_gives_later_text_a_separate_share(size):
    cache = prefilled(model_pair("llama")[0], f"kvzip({size})", tokens(1, 300))
    before = kept_positions(cache)
    cache.prefill(tokens(1, 100))
    after = kept_positions(cache)
    assert [[[position for position in head if position < 300] for head in layer] for layer in after] == before
    assert 110 < cache.stats().tokens_stored <= 120


def test_replays_and_streams_stay_within_the_context():
    gpt2, llama = (model_pair(family, max_position_embeddings=256)[0] for family in ("gpt2", "llama"))
    assert prefilled(gpt2, "kvzip(keep=0.5)", tokens(1, 200)).stats().tokens_stored == 100
    with pytest.raises(kvfold.ContextLengthError, match="Shorten it by at least 10"):
        prefilled(gpt2, "kvzip(keep=0.5)", tokens(1, 250))
    assert prefilled(llama, "streaming(budget=200)", tokens(1, 600)).stats().tokens_stored == 200
    roomy = kvfold.Cache(llama, "streaming", max_bytes="1GiB")
    roomy.prefill(tokens(1, 600))
    assert roomy.stats().tokens_stored == 192


def test_a_short_prompt_leaves_room_to_decode():
    model, _ = model_pair("llama")
    cache = prefilled(model, "streaming(keep=0.25)", tokens(1, 12))
    feed(model, cache, tokens(1, 100), 1)
    assert 68 <= cache.stats().tokens_stored <= 76


def test_max_bytes_is_still_a_hard_cap_beside_a_budget():
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, "h2o(budget=1000)", max_bytes=200_000)
    cache.prefill(tokens(1, 50))
    before = cache.stats()
    with pytest.raises(kvfold.CacheFullError):
        cache.prefill(tokens(1, 400))
    assert cache.stats() == before


@pytest.mark.parametrize("method", ONLINE)
def test_rejected_drafts_neither_score_nor_evict(method):
    model, _ = model_pair("llama")
    ids, recipe = tokens(1, 260), method.format("budget=48")
    plain, drafted = prefilled(model, recipe, ids[:, :200]), prefilled(model, recipe, ids[:, :200])
    drafted.activate_past_recording()
    for token in ids[:, 200:].split(1, dim=1):
        feed(model, plain, token, 1)
        feed(model, drafted, torch.cat([token, tokens(1, 9, seed=5)], dim=1), 10)
        drafted.crop(-9)
    assert kept_positions(drafted) == kept_positions(plain)


@pytest.mark.parametrize(("recipe", "cap"), [("snapkv(keep=0.25)", None), ("h2o+q4", 120_000)])
def test_assisted_decoding_ends_within_the_budget(recipe, cap):
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model, recipe, max_bytes=cap)
    generate(model, tokens(1, 200).repeat(1, 4), new=20, cache=cache, prompt_lookup_num_tokens=5)
    stats = cache.stats()
    assert stats.tokens_seen == 819
    assert stats.peak_bytes <= cap if cap else 200 <= stats.tokens_stored <= 220


@pytest.mark.sampled
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_and_inference_mode(method, dtype):
    model, _ = model_pair("qwen3", dtype, head_dim=40)
    ids = tokens(1, 200)
    with torch.inference_mode():
        cache = prefilled(model, method.format("budget=40") + "+q4", ids[:, :180])
    assert torch.stack(generate(model, ids, new=20, cache=cache).logits).isfinite().all()
    assert cache.stats().tokens_stored <= 80


@pytest.mark.parametrize("stored_as", ["q8", "q4", "q2"])
def test_survivors_are_never_encoded_again(stored_as):
    model, _ = model_pair("llama", num_hidden_layers=1, max_position_embeddings=8192)
    cache = prefilled(model, f"h2o(budget=200)+{stored_as}", tokens(1, 300))
    group_cache = cache.state.kv_cache.groups[0]
    packed = kept_positions(cache)[0][0][: group_cache.keys.packed[0]]
    first = [dict(zip(packed, decoded(side), strict=False)) for side in (group_cache.keys, group_cache.values)]
    feed(model, cache, tokens(1, 5000), [1] * 1000 + [25] * 160 if stored_as == "q4" else 25)
    group_cache, positions = cache.state.kv_cache.groups[0], np.array(kept_positions(cache)[0][0])
    survivors = np.flatnonzero(np.isin(positions, packed))
    assert 10 < len(survivors) < len(packed)
    for side, original in zip((group_cache.keys, group_cache.values), first, strict=True):
        assert torch.equal(
            decoded(side)[survivors], torch.stack([original[position] for position in positions[survivors]])
        )


def test_crop_goes_back_as_far_as_the_last_cut():
    model, _ = model_pair("llama")
    cache = prefilled(model, "snapkv(budget=100)", tokens(1, 200))
    expected = feed(model, cache.fork(), tokens(1, 1), 1)
    feed(model, cache, tokens(1, 5, seed=2), 1)
    with pytest.raises(kvfold.InputError, match="eviction"):
        cache.crop(-6)
    cache.crop(-5)
    assert torch.equal(feed(model, cache, tokens(1, 1), 1), expected)


@pytest.mark.parametrize(
    ("recipe", "cap", "message"),
    [
        ("snapkv(budget=32)", None, r"budget \(32\) must exceed the 32 protected"),
        ("streaming(budget=4)", None, r"budget \(4\).*4 sinks"),
        ("h2o(budget=10, recent=10)", None, "the last 10"),
        ("h2o(keep=0)", None, "above 0 and at most 1, not 0"),
        ("h2o(keep=1.5)", None, "not 1.5"),
        ("h2o(keep=0.5, budget=9)", None, r"budget \(9\) or keep \(0.5\)"),
        ("h2o(keep=0.5)+snapkv(keep=0.4)", None, r"both h2o\(keep=0.5\) and snapkv\(keep=0.4\)"),
        ("adakv+q4", None, "Add one"),
        ("streaming(budget=99)+adakv", None, "compares scores"),
        ("snapkv", None, "needs a size"),
        ("snapkv", 1000, r"max_bytes \(1,000\).*32 protected.*at least"),
        ("streaming(budget=99)", None, "shift=false"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_construction(recipe, cap, message):
    with pytest.raises(kvfold.RecipeError, match=message):
        kvfold.Cache(model_pair("gpt2")[0], recipe, max_bytes=cap)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_ids": "text"}, "Tokenise"),
        ({"input_ids": []}, "integer ids"),
        ({"input_ids": tokens(1, 5), "attention_mask": torch.ones(1, 4)}, "attention_mask"),
        ({"input_ids": tokens(1, 5), "chunk_size": 0}, "chunk_size"),
        ({"input_ids": tokens(1, 3000), "chunk_size": 10}, "context is 2,048"),
    ],
)
def test_prefill_refuses_bad_input_before_it_runs_any(arguments, message):
    cache = kvfold.Cache(model_pair("llama")[0], "q4")
    with pytest.raises(kvfold.InputError, match=message):
        cache.prefill(**arguments)
    assert cache.get_seq_length() == 0
