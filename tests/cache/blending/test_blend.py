"""`blend` in the library, against the stock model."""

import shutil

import numpy as np
import pytest
import torch
from blend_support import PASSAGES, SYSTEM, Overridden, prompt_of
from compression_support import TEXT, kl
from samples import PASSAGE_IDS, sample_model
from support import FIXTURES, assert_same_generation, build_model, decoded, feed, generate, model_pair, put, tokens

import kvfold
from kvfold import Cache
from kvfold.cache.blending.matching import Passage
from kvfold.cache.blending.plan import BlendPlan
from kvfold.cache.blending.reader import PassageReader
from kvfold.cache.blending.sources import excerpt
from kvfold.utils.archive import Archive

pytestmark = pytest.mark.usefixtures("no_gradients")
ALONE = [[1, 1, 1, 1, 1, *passage] for passage in PASSAGES]


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def store():
    with kvfold.Store(ram="1GiB") as store:
        yield store


@pytest.fixture
def computed(monkeypatch):
    """The positions that the passes of blends have computed."""
    positions, begin = [], BlendPlan.begin

    def recording(plan, *arguments):
        positions.extend((batch := begin(plan, *arguments)).flat_positions.tolist())
        return batch

    monkeypatch.setattr(BlendPlan, "begin", recording)
    return positions


def add_passages(store, model, recipe, **options):
    for ids in ALONE:
        put(store, model, ids, recipe, **options)


def last_logits(model, cache, prompt):
    return feed(model, cache, torch.tensor([prompt[cache.get_seq_length() :]]), 1000)[0, -8:]


def start_of(number, prompt):
    return next(at for at in range(len(prompt)) if prompt[at : at + 20] == PASSAGES[number][:20])


def stock_blend(stock, prompt, order, computed):
    cache = Overridden()
    for number in order:
        start = start_of(number, prompt)
        is_reused = ~torch.isin(start + torch.arange(len(PASSAGES[number])), torch.tensor(computed, dtype=torch.long))
        cache.take(stock, ALONE[number], 5, start, is_reused)
    return cache


@pytest.mark.sampled
@pytest.mark.parametrize("options", ["recompute=0, first=0", "recompute=0.3", "recompute=0.3, rule=deviation"])
def test_it_gives_the_stock_models_logits_with_the_same_tokens_replaced(options, kernel, store, computed, monkeypatch):
    monkeypatch.setattr("kvfold.cache.blending.prefill._CHUNK_TOKENS", 90)
    (model, stock), recipe, prompt = model_pair("llama"), f"blend({options})+exact", prompt_of(2, 0, 3)
    add_passages(store, model, recipe)
    cache = store.open(model, recipe, prompt)
    assert cache.stats().blended_tokens == cache.get_seq_length() - len(computed)
    assert cache.stats().blended_tokens == pytest.approx(630 * (1 - cache.recipe.blend.recompute), abs=3)
    expected = stock(torch.tensor([prompt]), cache=stock_blend(stock, prompt, (2, 0, 3), computed)).logits[0, -8:]
    torch.testing.assert_close(last_logits(model, cache, prompt), expected, atol=3e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"head_dim": 24}),
        ("phi3", {"partial_rotary_factor": 0.5}),
        ("mistral", {"sliding_window": 4096}),
        ("cohere", {}),
        ("smollm3", {"no_rope_layer_interval": 2}),
    ],
)
def test_recomputing_everything_is_a_full_prefill_and_so_is_any_blend_of_one_layer(family, settings, store):
    prompt = prompt_of(3, 1, 0)
    for layers, recompute in ((2, 1), (1, 0.1)):
        (model, stock), recipe = model_pair(family, num_hidden_layers=layers, **settings), f"blend({recompute=})+exact"
        add_passages(store, model, recipe)
        cache = store.open(model, recipe, prompt)
        assert cache.get_seq_length() == len(prompt) - 25
        expected = stock(torch.tensor([prompt])).logits[0, -8:]
        torch.testing.assert_close(last_logits(model, cache, prompt), expected, atol=3e-4, rtol=0)


def test_the_question_rule_recomputes_what_the_stock_models_question_attends_to_most(store, computed):
    (model, stock), recipe, prompt = model_pair("llama"), "blend(recompute=0.1, first=0)+exact", prompt_of(1, 2)
    add_passages(store, model, recipe)
    store.open(model, recipe, prompt)
    found = np.concatenate([start_of(number, prompt) + np.arange(len(PASSAGES[number])) for number in (1, 2)])
    mask = torch.ones(1, len(prompt), dtype=torch.long)
    mask[0, np.setdiff1d(np.arange(found[0], found[-1]), found)] = 0
    inputs = {"attention_mask": mask, "position_ids": torch.arange(len(prompt))[None], "output_attentions": True}
    weights = stock(torch.tensor([prompt]), cache=stock_blend(stock, prompt, (1, 2), []), **inputs).attentions
    totals = torch.stack(weights)[:, 0, :, found[-1] + 1 :].sum((0, 1, 2))[found]
    assert set(found[totals.topk(30).indices]) | {found[-1]} == set(computed) & set(found)


def test_the_deviation_rule_recomputes_the_keys_that_the_new_context_changes_most(store, computed):
    (model, stock), prompt = model_pair("llama"), prompt_of(0)
    add_passages(store, model, recipe := "blend(recompute=0.1, first=0, rule=deviation)+exact")
    store.open(model, recipe, prompt)
    start, full = start_of(0, prompt), stock(torch.tensor([prompt])).cache.layers[1].keys
    stale = stock(torch.tensor([prompt]), cache=stock_blend(stock, prompt, (0,), [])).cache.layers[1].keys
    chosen = (full - stale).square().sum((0, 1, 3)).topk(20).indices.tolist()
    assert {*range(start), *chosen, start + 199} == set(computed)


@pytest.mark.parametrize(
    ("stored_as", "most_kl"),
    [("f16", 1e-5), ("q8", 1e-3), ("q4", 0.1), ("kivi(bits=4)", 0.1), ("kvtc(ratio=2)", 0.02)],
)
def test_a_passage_comes_back_from_any_format_and_any_place_in_its_text(stored_as, most_kl, store):
    model, stock = model_pair("llama", num_hidden_layers=1)
    recipe = f"blend(recompute=0, first=0)+{stored_as}"
    calibration = kvfold.calibrate(model, recipe, TEXT, context=256) if "kvtc" in recipe else None
    put(store, model, source := tokens(700, seed=5).tolist(), recipe, calibration=calibration)
    for start, stop in ((4, 700), (130, 260), (400, 690), (636, 700)):
        prompt = [1] * 7 + source[start:stop] + [1] * 20
        cache = store.open(model, recipe, prompt, calibration=calibration)
        assert cache.stats().blended_tokens == stop - start - 1
        assert kl(stock(torch.tensor([prompt])).logits[0, -8:], last_logits(model, cache, prompt)) < most_kl


def test_a_blended_cache_is_no_prefix_for_anyone_but_its_new_passages_serve_later_prompts(store, tmp_path):
    model, prompt = model_pair("llama")[0], prompt_of(0, 1, 2)
    put(store, model, ALONE[0], "blend")
    cache = store.open(model, "blend", prompt)
    output = generate(model, torch.tensor([prompt]), cache=cache).sequences
    store.put(cache, output)
    cache.save(tmp_path / "cache")
    store.put(Cache.load(model, tmp_path / "cache"), output)
    cache.shift(30)
    store.put(cache, np.delete(output.numpy(), slice(4, 34), axis=1), dropped="text")
    store.flush()
    for recipe, dropped in (("f16", None), ("blend", None), ("f16", "blended"), ("f16", "text")):
        assert not store.open(model, recipe, output, dropped=dropped, prefix_only=True).get_seq_length()
    assert store.open(model, "blend(recompute=0, first=0)", prompt_of(2, 3)).stats().blended_tokens == 169


def test_passages_stay_apart_by_salt_format_and_model_and_exact_prefixes_are_shared(store):
    model, prompt = model_pair("llama")[0], prompt_of(1, 0)
    (cache := Cache(model, "blend")).prefill(ALONE[0])
    store.put(cache, ALONE[0], salt="ours")
    assert store.open(model, "blend(recompute=0.5)", prompt, salt="ours").stats().blended_tokens == 99
    others = (model, "blend", None), (model, "blend", "theirs"), (model, "blend+q8", "ours"), (model, "f16", "ours")
    for other, recipe, salt in (*others, (build_model("llama", initializer_range=0.1), "blend", "ours")):
        assert not store.open(other, recipe, prompt, salt=salt).get_seq_length()
    assert store.open(model, "f16", [*ALONE[0], 3], salt="ours").get_seq_length() == 205


@pytest.mark.parametrize("kind", ["block", "end", "text", "anchor"])
def test_a_lost_entry_costs_only_its_tokens_and_the_next_prompt_restores_them(kind, tmp_path):
    model, stock = model_pair("llama", num_hidden_layers=1)
    recipe, prompts = "blend(recompute=0, first=0)+exact", [prompt_of(3), prompt_of(1, 3)]
    with kvfold.Store(disk=tmp_path) as store:
        put(store, model, ALONE[3], recipe)
        for path in tmp_path.rglob("*.safetensors"):
            if (entry := Archive.of_path(path)).kind == kind and (kind != "block" or entry.about["tokens"] == 192):
                path.write_bytes(path.read_bytes()[:-1])
        cache = store.open(model, recipe, prompts[0])
        assert cache.stats().blended_tokens == {"block": 122, "end": 250}.get(kind, 0)
        expected = stock(torch.tensor(prompts[:1])).logits[0, -8:]
        torch.testing.assert_close(last_logits(model, cache, prompts[0]), expected, atol=3e-4, rtol=0)
        store.put(cache, prompts[0])
        store.flush()
        assert store.open(model, recipe, prompts[1]).stats().blended_tokens >= 250


@pytest.mark.parametrize("edit", ["cut", "changed"])
def test_generate_reuses_what_follows_an_edit_of_its_own_text(edit):
    model, stock = model_pair("llama", num_hidden_layers=1)
    before = torch.tensor([prompt_of(0, 1, 2, 3)])
    cache, after = Cache(model, "blend+exact"), before.clone()
    generate(model, before, cache=cache)
    after[0, 20] += 1
    after = torch.cat([before[:, : len(SYSTEM)], before[:, 400:]], dim=1) if edit == "cut" else after
    assert torch.equal(generate(model, after, cache=cache).sequences, generate(stock, after).sequences)
    assert cache.stats().blended_tokens > 0.75 * after.shape[1]


def test_a_blend_past_max_bytes_is_refused_and_a_scrap_is_not_blended(store):
    add_passages(store, model := model_pair("llama")[0], "blend")
    with pytest.raises(kvfold.CacheFullError):
        store.open(model, "blend", prompt_of(0, 1, 2), max_bytes="200KB")
    assert not store.open(model, "blend", [1] * 1500 + PASSAGES[1] + [1] * 20).get_seq_length()


@pytest.mark.parametrize(
    ("family", "recipe", "message"),
    [
        ("gpt2", "blend", "cannot move the keys"),
        ("gemma2", "blend", "sliding layers"),
        ("lfm2", "blend", "recurrent"),
        ("deepseek_v3", "blend", "latent attention"),
        ("llama", "blend(recompute=2)", "from 0 to 1"),
        ("llama", "blend(rule=best)", "question or deviation"),
        *(("llama", f"blend+{other}", "does not go with") for other in ("h2o(budget=99)", "rotate+q4", "gear", "auto")),
    ],
)
def test_what_cannot_be_moved_is_refused_when_the_cache_is_built(family, recipe, message):
    with pytest.raises(kvfold.Error, match=message):
        Cache(model_pair(family)[0], recipe)


def test_the_passages_of_the_committed_sample_are_found_and_keep_their_meaning(tmp_path):
    model, prompt = sample_model(), [2] * 9 + PASSAGE_IDS[150:].tolist() + PASSAGE_IDS[10:150].tolist() + [2] * 20
    with kvfold.Store(disk=shutil.copytree(FIXTURES / "v1/passages", tmp_path / "store")) as store:
        cache = store.open(model, "blend(recompute=0, first=0)", prompt)
    assert cache.stats().blended_tokens == 289
    expected = sample_model()(torch.tensor([prompt])).logits[0, -8:]
    torch.testing.assert_close(last_logits(model, cache, prompt), expected, atol=0.01, rtol=0)


def test_a_text_may_be_edited_again_and_again_and_other_positions_are_not_blended():
    (model, stock), body = model_pair("llama", num_hidden_layers=1), tokens(500, seed=5).tolist()
    cache, counts = Cache(model, "blend(recompute=0, first=0)+exact"), []
    for edit in range(5):
        prompt = torch.tensor([[3 + edit] * (10 - edit) + body + [9] * 20])
        options = {"position_ids": 2 * torch.arange(prompt.shape[1])[None]} if edit == 3 else {}
        assert_same_generation(
            generate(model, prompt, cache=cache, **options), generate(stock, prompt, **options), 3e-4
        )
        counts.append(cache.stats().blended_tokens)
    assert counts == [0, 503, 0, 0, 0]


def test_two_blends_of_one_prompt_keep_their_own_pages_and_generate_keeps_the_count(store):
    model, prompt, recipe = model_pair("llama")[0], prompt_of(0, 1, 2), "blend(recompute=0, first=0)+exact"
    for known in (1, 0):
        with kvfold.Store(ram="1GiB") as other:
            put(other, model, ALONE[known], recipe)
            cache = other.open(model, recipe, prompt)
        store.put(cache, generate(model, torch.tensor([prompt]), cache=cache).sequences)
        assert cache.stats().blended_tokens == len(PASSAGES[known]) - 1
    moved, start = store.open(model, recipe, [1] * 5 + PASSAGES[1] + [1] * 20), start_of(1, prompt)
    values = [decoded(kv.state.kv_cache.groups[0].values, 3) for kv in (moved, cache)]
    assert torch.equal(values[0][5:130], values[1][start : start + 125])


@pytest.mark.parametrize("recipe", ["blend", "blend+q4", "blend+q2", "blend+kivi"])
def test_the_native_reader_of_passages_gives_what_the_pytorch_codec_does(recipe):
    (cache := Cache(build_model("llama"), recipe)).prefill(tokens(300))
    for start, stop in (70, 150), (100, 300), (290, 298):
        reader = PassageReader(excerpt(cache.state.snapshot(), Passage(None, start, start + 999, stop + 999)))
        shape = cache.state.spec.layers[1]
        for read in reader.read_keys, reader.read_values:
            size = shape.kv_heads, stop - start, shape.head.key_width
            read(1, native := torch.empty(size))
            read(1, portable := torch.empty(size, dtype=torch.float64))  # which no kernel writes
            torch.testing.assert_close(native, portable.float(), atol=1e-5, rtol=1e-5)
