"""Each scorer against its definition, worked out from the stock model's attention weights."""

import runpy
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, build_model, decoded, feed, generate, kept_positions, model_pair, tokens

import kvfold
from kvfold.eviction import Needs
from kvfold.methods.eviction.evictor import choose


@dataclass(frozen=True, kw_only=True)
class Spy(kvfold.Scorer):
    name = "spy"
    needs = Needs(last_queries=20, total_attention=True, query_moments=True)
    seen = {}  # noqa: RUF012

    def score(self, head):
        names = "positions", "total_attention", "recent_attention", "recent_votes", "keys", "values"
        self.seen[head.layer, head.kv_head] = {name: getattr(head, name).clone() for name in names}
        self.seen[head.layer, head.kv_head]["future"] = head.future_queries(10)
        return head.positions


def spied(model, ids, pieces):
    """What a scorer sees at the one cut, which ends the last piece."""
    Spy.seen.clear()
    feed(model, kvfold.Cache(model, f"spy(budget={ids.shape[1] - 1}, slack=0)"), ids, pieces)
    return dict(Spy.seen)


@pytest.mark.sampled
@pytest.mark.parametrize("pieces", [[140], [70, 62, 8], [100, *[1] * 40]], ids=len)
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "gpt_oss", "gpt2"])
@torch.no_grad()
def test_scorers_see_the_models_attention(family, pieces, kernel):
    model, stock = model_pair(family)
    ids = tokens(1, 140)
    output, seen = stock(ids, output_attentions=True), spied(model, ids, pieces)
    assert seen
    for (layer, kv_head), view in seen.items():
        keys, values = output.cache.layers[layer].keys[0], output.cache.layers[layer].values[0]
        weights = output.attentions[layer][0].unflatten(0, (len(keys), -1))[kv_head]
        torch.testing.assert_close((view["keys"], view["values"]), (keys[kv_head], values[kv_head]), atol=1e-4, rtol=0)
        torch.testing.assert_close(view["total_attention"], weights.sum(1).mean(0), atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(view["recent_attention"], weights[:, -20:].mean((0, 1)), atol=1e-6, rtol=5e-3)
        shares = weights[:, -20:] * torch.arange(121, 141)[:, None]
        assert ((shares > 1.01).sum((0, 1)) <= view["recent_votes"]).all()
        assert (view["recent_votes"] <= (shares > 0.99).sum((0, 1))).all()


@pytest.mark.parametrize("pieces", [[200], [160, *[1] * 40], [170, 30]], ids=len)
@torch.no_grad()
def test_totals_follow_their_tokens_through_a_sliding_window(pieces):
    model, stock = model_pair("mistral")
    ids, cache = tokens(1, 200), kvfold.Cache(model, "h2o(budget=500)")
    feed(model, cache, ids, pieces)
    weights = stock(ids, output_attentions=True).attentions[1][0, 2:]
    totals = cache.state.kv_cache.groups[0].totals.totals[-1]
    torch.testing.assert_close(totals[:149], weights.sum(1).mean(0)[-149:], atol=1e-4, rtol=1e-4)
    assert not totals[149:].any()


def test_query_moments_do_not_depend_on_the_chunks():
    model, ids = model_pair("llama")[0], tokens(1, 140)
    whole, chunked = (spied(model, ids, pieces)[1, 1]["future"] for pieces in ([140], [3, 60, 77]))
    torch.testing.assert_close(chunked, whole, atol=1e-4, rtol=2e-3)


@pytest.mark.parametrize("recipe", ["h2o(budget=30, slack=0)", "scissorhands(budget=30, history=8, recent=3)"])
@torch.no_grad()
def test_online_methods_step_by_step(recipe):
    """In one layer, a softmax over the survivors is the full one, renormalised."""
    model, stock = model_pair("llama", num_hidden_layers=1)
    ids, cache = tokens(1, 110), kvfold.Cache(model, recipe)
    attention = stock(ids, output_attentions=True).attentions[0][0, :2].double()
    kept, history, lengths = [], [], set()
    for step in range(110):
        kept.append(step)
        weights = torch.zeros(2, 110, dtype=torch.float64)
        weights[:, kept] = attention[:, step, kept] / attention[:, step, kept].sum(1, keepdim=True)
        if recipe.startswith("h2o"):
            history.append(weights.mean(0))
            scores, recent, target = sum(history), 15, 30
        else:
            history.append((weights > 1 / (step + 1)).sum(0))
            scores, recent, target = sum(history[-8:]), 3, 16
        if len(kept) > 30:
            best = sorted(kept[:-recent], key=lambda position: (scores[position], position))[recent - target :]
            kept = sorted(best) + kept[-recent:]
        feed(model, cache, ids[:, step : step + 1], 1)
        assert kept_positions(cache)[0][0] == kept
        lengths |= {len(kept)} if step > 30 else set()
    assert lengths == set(range(target, 31))


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", ["exact", "q8", "q8(sinks=0)"])
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 70}), ("gpt_neox", {"head_dim": None})]
)
@torch.no_grad()
def test_streaming_equals_a_fresh_pass_over_the_kept_tokens(family, settings, recipe):
    model, stock = model_pair(family, num_hidden_layers=1, max_position_embeddings=256, **settings)
    ids, cache = tokens(1, 1500), kvfold.Cache(model, f"streaming(budget=64)+{recipe}")
    cache.prefill(ids[:, :1400])
    for step in range(1400, 1500):
        kept = kept_positions(cache)[0][0]
        assert kept == [0, 1, 2, 3, *range(step + 4 - len(kept), step)]
        logits = feed(model, cache, ids[:, step : step + 1], 1)[0, 0]
        expected = stock(ids[:, [*kept, step]]).logits[0, -1]
        torch.testing.assert_close(logits, expected, atol=1e-3 if recipe == "exact" else 0.06, rtol=0)


def test_streaming_generates_past_the_context_and_refuses_one_long_pass():
    model, _ = model_pair("llama", max_position_embeddings=256)
    ids, cache = tokens(1, 600), kvfold.Cache(model, "streaming(budget=64)")
    with pytest.raises(kvfold.ContextLengthError, match="prefill_chunk_size"):
        generate(model, ids, cache=cache)
    generate(model, ids, cache=cache, prefill_chunk_size=100)
    assert cache.stats().tokens_seen == 611


def test_snapkv_pools_by_maximum_and_not_into_its_window():
    class Head:
        positions, tokens_seen = torch.arange(8), 8
        recent_attention = torch.tensor([0, 0.3, 0, 0, 0.1, 0, 0.9, 0.9])

    scores = kvfold.eviction.SnapKV(window=2, kernel=3, pooling="max").score(Head)
    assert scores[:6].tolist() == pytest.approx([0.3, 0.3, 0.3, 0.1, 0.1, 0.1])


def test_kvzip_leaves_the_survivors_as_prefill_made_them_and_keeps_the_chat_opening(tokenizer):
    model = build_model("llama", vocab_size=len(tokenizer))
    turn = [{"role": "user", "content": "Some words, and then more words. " * 30}]
    ids = tokenizer.apply_chat_template(turn, return_tensors="pt").input_ids
    zipped, whole = kvfold.Cache(model, "kvzip(keep=0.3, chunk=100)"), kvfold.Cache(model)
    for cache in (zipped, whole):
        cache.prefill(ids, tokenizer=tokenizer)
    assert zipped.stats().tokens_stored == pytest.approx(0.3 * ids.shape[1], abs=0.5)
    for head, positions in enumerate(kept for layer in kept_positions(zipped) for kept in layer):
        assert positions[:20] == list(range(20))
        assert torch.equal(
            decoded(zipped.state.kv_cache.groups[0].keys, head),
            decoded(whole.state.kv_cache.groups[0].keys, head)[positions],
        )


def test_kvzip_says_when_it_has_no_tokenizer():
    model, _ = model_pair("llama")
    with pytest.warns(UserWarning, match="no tokenizer"):
        kvfold.Cache(model, "kvzip(keep=0.5)").prefill(tokens(1, 50))


@given(
    st.lists(st.lists(st.integers(0, 5), max_size=12), min_size=1, max_size=4), st.integers(0, 6), st.integers(0, 20)
)
def test_selection_reserves_then_takes_the_best_and_newest(heads, reserved, extra):
    scores, total = [np.array(row, np.float32) for row in heads], reserved * len(heads) + extra
    kept = choose(scores, [np.arange(len(row)) for row in heads], reserved=reserved, total=total)
    ranked = [
        sorted((score, position, head) for position, score in enumerate(row))[::-1] for head, row in enumerate(heads)
    ]
    expected = [token for row in ranked for token in row[:reserved]]
    expected += sorted((token for row in ranked for token in row[reserved:]), reverse=True)[: total - len(expected)]
    assert [indices.tolist() for indices in kept] == [
        sorted(p for _, p, h in expected if h == head) for head in range(len(heads))
    ]


@torch.no_grad()
def test_the_example_scorer_works_in_recipes():
    runpy.run_path(str(ROOT / "examples/key_norm.py"))
    model, stock = model_pair("llama")
    ids, cache = tokens(1, 200), kvfold.Cache(model, "Q4 + knorm(keep=0.25, order=1) + adakv(floor=0)")
    cache.prefill(ids)
    shortest = stock(ids).cache.layers[1].keys[0].norm(1, dim=-1).flatten().topk(100, largest=False).indices
    assert [200 * head + position for head, kept in enumerate(kept_positions(cache)[1]) for position in kept] == sorted(
        shortest.tolist()
    )
    assert str(cache.recipe) == "knorm(keep=0.25, order=1.0)+adakv(floor=0.0)+q4"


@pytest.mark.parametrize(
    ("score", "message"),
    [
        (lambda self, head: head.keys, r"returned shape \(50, 32\)"),
        (lambda self, head: head.positions * torch.nan, "without NaN"),
        (lambda self, head: head.total_attention, r"Needs\(total_attention=True\)"),
    ],
)
def test_a_faulty_scorer_is_told_what_is_wrong(score, message):
    model, _ = model_pair("llama")
    faulty = type("Faulty", (kvfold.Scorer,), {"name": "faulty", "score": score})
    with pytest.raises(kvfold.RecipeError, match=message):
        kvfold.Cache(model, faulty(budget=10)).prefill(tokens(1, 50))


def test_a_built_in_name_cannot_be_taken():
    with pytest.raises(kvfold.RecipeError, match="already has a recipe part named 'h2o'"):
        type("Impostor", (kvfold.Scorer,), {"name": "h2o"})
