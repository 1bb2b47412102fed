"""A cache answers only for the text and the model that made it, however the tokens come in."""

import contextlib
import copy
import gc
import random
import weakref

import pytest
import torch
import transformers
from support import assert_same_generation, build_model, feed, generate, left_padded, model_pair, tokens

import kvfold

A, B = tokens(1, 200, seed=1), tokens(1, 200, seed=2)


@contextlib.contextmanager
def pass_lengths(model):
    lengths = []

    def note(module, positional, named):
        lengths.append((positional[0] if positional else named["input_ids"]).shape[1])

    with model.register_forward_pre_hook(note, with_kwargs=True):
        yield lengths


@pytest.mark.parametrize("options", [{}, {"prefill_chunk_size": 16}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "lfm2"])
def test_another_text_gets_the_stock_tokens(family, options):
    (model, stock), options = model_pair(family), {"new": 4, **options}
    cache = kvfold.Cache(model)
    generate(model, A[:, :50], cache=cache, **options)
    assert_same_generation(generate(model, B[:, :70], cache=cache, **options), generate(stock, B[:, :70], **options))


@pytest.mark.parametrize(("kept", "added"), [(100, 30), (100, 1), (150, 0), (100, 0)])
def test_only_what_follows_the_common_prefix_is_prefilled(kept, added):
    model, stock = model_pair("llama")
    cache, prompt = kvfold.Cache(model), torch.cat([A[:, :kept], B[:, :added]], dim=1)
    cache.prefill(A[:, :150])
    with pass_lengths(model) as lengths:
        assert_same_generation(generate(model, prompt, cache=cache), generate(stock, prompt))
    assert lengths[0] == max(added, 1)


@pytest.mark.parametrize("recipe", ["h2o(budget=60)", "snapkv(budget=140)+q8", "streaming(budget=60)"])
def test_a_dropped_text_leaves_no_trace_in_a_scorer(recipe):
    model, _ = model_pair("llama")
    cache, prompt = kvfold.Cache(model, recipe), torch.cat([A[:, :100], B[:, :80]], dim=1)
    generate(model, A[:, :120], cache=cache)
    fresh = generate(model, prompt, cache=kvfold.Cache(model, recipe))
    assert_same_generation(generate(model, prompt, cache=cache), fresh)


def test_a_question_without_its_document_is_refused():
    model, _ = model_pair("llama")
    cache = kvfold.Cache(model)
    cache.prefill(A)
    with pytest.raises(kvfold.InputError, match="Pass the whole text"):
        generate(model, B[:, :20], cache=cache)
    assert cache.get_seq_length() == 200


def test_new_tokens_alone_continue_under_a_whole_mask():
    model, stock = model_pair("llama")
    cache = kvfold.Cache(model)
    cache.prefill(A[:, :100])
    output = generate(model, A[:, 100:120], torch.ones(1, 120, dtype=torch.long), cache=cache)
    assert torch.equal(output.sequences[:, 20:], generate(stock, A[:, :120]).sequences[:, 120:])


def test_any_sequence_of_batches_gets_the_stock_tokens(tmp_path):
    (model, stock), choose = model_pair("llama"), random.Random(0)
    cache, answered = kvfold.Cache(model), 0
    for _ in range(16):
        ids, mask = left_padded([60, choose.choice([60, 45]), 60][: choose.randint(1, 3)], seed=choose.randrange(2))
        order, length = choose.sample(range(len(ids)), len(ids)), choose.randint(40, 60)
        ids, mask = ids[order, :length], mask[order, :length]
        ids[choose.randrange(len(ids)), choose.randrange(30, length)] = 5
        cache.save(tmp_path / "cache")
        cache = choose.choice([cache, cache.fork(), kvfold.Cache.load(model, tmp_path / "cache")])
        try:
            output = generate(model, ids, mask, new=3, cache=cache)
        except kvfold.InputError:
            cache.reset()
            continue
        assert_same_generation(output, generate(stock, ids, mask, new=3))
        answered += 1
    assert answered >= 8


def test_embeddings_are_told_apart():
    model, stock = model_pair("llama")
    first, second = (stock.get_input_embeddings()(ids).detach() for ids in (A[:, :50], B[:, :70]))
    cache, options = kvfold.Cache(model), {"max_new_tokens": 5}
    model.generate(inputs_embeds=first, cache=cache, **options)
    output = model.generate(inputs_embeds=second, cache=cache, **options)
    assert torch.equal(output, stock.generate(inputs_embeds=second, **options))
    with pytest.raises(kvfold.InputError, match="came from inputs_embeds"):
        generate(model, B, cache=cache)


def test_token_types_are_told_apart():
    model, stock = model_pair("gpt2")
    cache, types = kvfold.Cache(model), torch.ones(1, 70, dtype=torch.long)
    generate(model, A[:, :50], cache=cache, token_type_ids=2 * types[:, :50])
    output = generate(model, A[:, :70], cache=cache, token_type_ids=types)
    assert_same_generation(output, generate(stock, A[:, :70], token_type_ids=types))


def test_a_cache_follows_a_change_of_weights_or_refuses():
    model, other = build_model("llama"), build_model("llama", initializer_range=0.1)
    cache = kvfold.Cache(model)
    cache.prefill(A[:, :100])
    model.load_state_dict(other.state_dict())
    with pytest.raises(kvfold.InputError, match="have changed since"):
        model(A[:, 100:101], cache=cache.fork())
    assert_same_generation(generate(model, A, cache=cache), generate(other, A))
    for changed in (model, other):
        changed.model.layers[0].self_attn.v_proj.weight.data[3] += 1
    longer = torch.cat([A, B], dim=1)
    assert_same_generation(generate(model, longer, cache=cache), generate(other, longer))


def test_a_pipeline_takes_a_fresh_cache_for_each_prompt(model_folder):
    pipeline = transformers.pipeline("text-generation", model_folder, max_new_tokens=4, do_sample=False)
    prompts = ["The river runs down to the sea, and the sea is never full.", "Two and two", "Once upon a time " * 9]
    expected, cache = pipeline(prompts), kvfold.Cache(pipeline.model, per_prompt=True)
    assert pipeline(prompts, cache=cache) == expected
    assert cache.get_seq_length() == 0
    assert pipeline(prompts[::2], cache=kvfold.Cache(pipeline.model)) == expected[::2]


def test_a_checkpoint_that_turns_caching_off_still_uses_the_cache():
    model = build_model("llama", use_cache=False)
    model.generation_config.use_cache = False
    expected = generate(model_pair("llama")[1], A[:, :150], new=3)
    run = model.generate  # as in `model.generate(cache=kvfold.Cache(model))`, which looks it up first
    cache = kvfold.Cache(model)
    with pass_lengths(model) as lengths:
        assert torch.equal(run(A[:, :150], max_new_tokens=3, cache=cache), expected.sequences)
    assert lengths == [150, 1, 1]


def test_a_copy_of_a_model_has_separate_hooks_and_a_model_is_freed():
    model = build_model("llama")
    kvfold.Cache(model)
    copied, reference = copy.deepcopy(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    cache = kvfold.Cache(copied)
    generate(copied, A[:, :50], cache=cache)
    assert_same_generation(generate(copied, B, cache=cache), generate(model_pair("llama")[1], B))


def longrope_model(family):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}
    rope |= {"original_max_position_embeddings": 64, "factor": 4.0}
    extra = {"original_max_position_embeddings": 64} if family == "phi3" else {}
    return build_model(family, head_dim=16, rope_parameters=rope, max_position_embeddings=256, **extra)


@torch.no_grad()
def without_a_cache(model, ids, new):
    for _ in range(new):
        ids = torch.cat([ids, model(ids, use_cache=False).logits[:, -1:].argmax(-1)], dim=1)
    return ids


@pytest.mark.parametrize("family", ["phi3", "llama"])
@pytest.mark.parametrize("prefills", [(60, 30), (60,), (), (100,)], ids=str)
@pytest.mark.parametrize("prompt", [60, 91])
def test_longrope_gives_the_tokens_of_a_pass_without_a_cache(family, prefills, prompt):
    model = longrope_model(family)
    cache = kvfold.Cache(model)
    for part in A[:, : sum(prefills)].split(prefills, dim=1) if prefills else ():
        cache.prefill(part)
    output = generate(model, A[:, :prompt], cache=cache, new=8)
    assert torch.equal(output.sequences, without_a_cache(model, A[:, :prompt], 8))
    assert output.cache is cache
    assert cache.get_seq_length() == prompt + 7


def test_longrope_keeps_the_recipe_and_the_logits_of_every_new_token():
    model = longrope_model("phi3")
    cache = kvfold.Cache(model)
    torch.testing.assert_close(feed(model, cache, A[:, :90], [60, 30])[:, 60:], model(A[:, :90]).logits[:, 60:])
    evicting = kvfold.Cache(model, "h2o(budget=24, slack=0)+q8")
    generate(model, A[:, :60], cache=evicting)
    assert (evicting.stats().tokens_seen, evicting.stats().tokens_stored) == (71, 24)


@pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")
@pytest.mark.parametrize("way", ["generate", "chunks", "forward", "batch"])
def test_kvzip_compresses_however_the_prompt_comes_in(way):
    model, _ = model_pair("llama")
    ids, mask = left_padded([400, 400] if way == "batch" else [400])
    cache, prefilled = (kvfold.Cache(model, "kvzip(keep=0.25)") for _ in range(2))
    prefilled.prefill(ids)
    if way == "forward":
        assert model(ids, cache=cache).cache is cache
    else:
        generate(model, ids, mask, new=1, cache=cache, prefill_chunk_size=64 if way == "chunks" else None)
    assert cache.stats().tokens_stored == prefilled.stats().tokens_stored == 100
    assert cache.stats().bytes < 1.2 * prefilled.stats().bytes


@pytest.mark.filterwarnings("ignore:kvzip found no tokenizer")
def test_kvzip_keeps_to_a_cap_and_refuses_what_it_cannot_replay():
    model, _ = model_pair("llama")
    ids, cache = tokens(1, 1000), kvfold.Cache(model, "kvzip", max_bytes=800_000)
    generate(model, ids, cache=cache)
    assert cache.stats().bytes <= 800_000 < cache.stats().peak_bytes
    cache.reset()
    with pytest.raises(kvfold.RecipeError, match="inputs_embeds"):
        model(inputs_embeds=torch.zeros(1, 9, 64), cache=cache)
    with pytest.raises(kvfold.RecipeError, match="assisted"):
        generate(model, A, cache=cache, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("cached", [40, 149])
def test_dynamic_rotary_scaling_gives_the_tokens_of_one_pass(cached):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model, stock = (build_model("llama", max_position_embeddings=64, rope_parameters=rope) for _ in range(2))
    cache, ids = kvfold.Cache(model), tokens(1, 150)
    cache.prefill(ids[:, :cached], chunk_size=32)
    text = torch.cat([ids[:, :cached], tokens(1, 150 - cached, seed=1)], dim=1)
    if cached == 40:  # a pass of several tokens that crosses the original length
        logits = feed(model, cache.fork(), text[:, cached:], 150)
        torch.testing.assert_close(logits, stock(text).logits[:, cached:], atol=1e-4, rtol=0)
    assert_same_generation(generate(model, ids, cache=cache), generate(stock, ids))


EDITS = {
    "a factor": lambda model: setattr(model.model.layers[0].self_attn, "scaling", 0.02),
    "an activation": lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "the frequencies": lambda model: model.model.rotary_emb.inv_freq.mul_(0.5),
    "one row": lambda model: model.model.layers[0].self_attn.v_proj.weight.data[0].mul_(9),
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_live_cache_does_not_outlast_an_edit_of_its_model(edit):
    model, ids = build_model("llama"), tokens(1, 150)
    (cache := kvfold.Cache(model)).prefill(ids[:, :145])
    EDITS[edit](model)
    with pytest.raises(kvfold.InputError, match="have changed"):
        feed(model, cache, ids[:, 145:], 5)
    assert_same_generation(generate(model, ids, cache=cache), generate(model, ids))


def test_a_prompt_that_is_run_again_forgets_a_hook_that_has_gone():
    model, ids = build_model("llama"), tokens(1, 50)
    with model.model.layers[0].register_forward_hook(lambda module, inputs, output: -output):
        generate(model, ids, cache=(cache := kvfold.Cache(model)))
    assert_same_generation(generate(model, ids, cache=cache), generate(model, ids))
