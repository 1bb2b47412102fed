"""Which models are taken, and that taking one does not change it."""

import warnings

import pytest
import torch
import transformers
from support import FAMILIES, assert_same_generation, build_model, feed, generate, left_padded, model_pair, tokens

import kvfold
from kvfold.models.probe import context_length


@pytest.mark.sampled
@pytest.mark.parametrize("attention", [None, "eager"])
@pytest.mark.parametrize("family", FAMILIES)
def test_ordinary_caches_give_the_same_bits_as_before(family, attention):
    model = build_model(family, attention=attention)
    ids, mask = left_padded([40, 7])

    def outputs():
        static = generate(model, ids, mask, cache_implementation="static").logits
        return generate(model, ids, mask).logits, static, model(ids, use_cache=False).logits

    before = outputs()
    generate(model, ids, mask, cache=kvfold.Cache(model, "q4"))
    torch.testing.assert_close(outputs(), before, atol=0, rtol=0)


@pytest.mark.parametrize("attention", [None, "eager"])
@torch.no_grad()
def test_the_model_still_compiles_whole_without_a_kvfold_cache(attention):
    model, ids = build_model("llama", attention=attention), tokens(1, 9)
    cache = kvfold.Cache(model)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids).logits, model(ids).logits)
    with pytest.raises(kvfold.InputError, match=r"torch\.compile"):
        torch.compile(model, backend="eager")(ids, cache=cache)
    torch.compiler.reset()


def test_building_a_cache_leaves_training_and_random_numbers_alone():
    model = build_model("gpt2", attention="eager").train()
    state = torch.get_rng_state()
    kvfold.Cache(model)
    assert torch.equal(torch.get_rng_state(), state)
    assert all(module.training for module in model.modules())
    output = model(tokens(1, 5), labels=tokens(1, 5), output_attentions=True)
    output.loss.backward()
    assert output.attentions[0].shape == (1, 4, 5, 5)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_neox", {"head_dim": None}),
        ("olmo2", {}),
        ("cohere2", {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}),
        ("granite", {"attention_multiplier": 0.4}),
    ],
)
def test_families_that_kvfold_has_never_heard_of(family, settings):
    model, stock = build_model(family, **settings), build_model(family, attention="eager", **settings)
    ids, mask = left_padded([90, 33])
    assert_same_generation(generate(model, ids, mask, cache=kvfold.Cache(model)), generate(stock, ids, mask))


def test_one_table_serves_the_layers_that_share_keys_and_values():
    settings = {
        "num_hidden_layers": 4,
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "sliding_window": 24,
        "global_head_dim": 64,
        "vocab_size_per_layer_input": 101,
        "hidden_size_per_layer_input": 8,
    }
    model, stock = build_model("gemma4_text", **settings), build_model("gemma4_text", attention="eager", **settings)
    (ids, mask), cache = left_padded([90, 33]), kvfold.Cache(model)
    actual = generate(model, ids, mask, cache=cache, prefill_chunk_size=40)
    assert_same_generation(actual, generate(stock, ids, mask), tolerance=5e-4)
    assert len(cache.state.spec.layers) == 2


@pytest.mark.parametrize(
    ("family", "settings", "reason"),
    [
        ("bloom", {}, "attention interface"),
        ("mamba", {}, "no attention layer"),
        ("llama4_text", {"num_local_experts": 2, "intermediate_size_mlp": 32}, "chunked_attention layers"),
        ("diffllama", {}, "changes the cached values"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "pattern"),
        ("llama", {"sliding_window": 8}, "mask ignores"),
        ("llama", {"dtype": torch.float64}, "float32, float16 or bfloat16"),
    ],
)
def test_what_cannot_be_handled_is_refused_and_left_as_it_was(family, settings, reason):
    model = build_model(family, **settings)
    attention, logits = model.config._attn_implementation, model(tokens(1, 5)).logits
    with pytest.raises(kvfold.UnsupportedModelError, match=f"{type(model).__name__}: .*{reason}"):
        kvfold.Cache(model, "q4")
    assert model.config._attn_implementation == attention
    assert torch.equal(model(tokens(1, 5)).logits, logits)


def test_what_is_not_a_decoder_is_refused():
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=9))
    bert = transformers.BertModel(transformers.BertConfig(hidden_size=12, num_hidden_layers=1, vocab_size=9))
    for model, reason in ((t5, "encoder-decoder"), (bert, "BertModel"), ("gpt2", "not str"), (None, "not NoneType")):
        with pytest.raises(kvfold.UnsupportedModelError, match=reason):
            kvfold.Cache(model)


def test_a_model_that_has_changed_is_looked_at_again():
    model = build_model("llama")
    first = kvfold.Cache(model)
    second = kvfold.Cache(model.to(torch.bfloat16))
    for cache in (first, second):
        feed(model, cache, tokens(1, 640), 640)
    assert second.stats().ratio == pytest.approx(2 * first.stats().ratio, rel=0.01)
    model.set_attn_implementation("sdpa")
    with pytest.raises(kvfold.InputError, match="set_attn_implementation"):
        feed(model, second, tokens(1, 1), 1)


def test_the_text_decoder_of_a_multimodal_model():
    text = model_pair("gemma3_text")[1].config.to_dict()
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=vision)
    )
    ids, mask = left_padded([60, 20])
    expected = generate(model.eval(), ids, mask)
    assert_same_generation(generate(model, ids, mask, cache=kvfold.Cache(model)), expected)


def long_phi3(attention=None):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    return build_model("phi3", attention=attention, original_max_position_embeddings=64, rope_parameters=rope)


def test_phi3_keeps_the_cache_for_a_prompt_past_its_short_context():
    model, ids = long_phi3(), tokens(1, 100)
    cache = kvfold.Cache(model)
    with warnings.catch_warnings(action="error"):
        assert_same_generation(generate(model, ids, cache=cache), generate(long_phi3("eager"), ids))
    assert cache.get_seq_length() == 111


def test_rotary_scaling_lengthens_the_context():
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 1000}
    assert context_length(transformers.Qwen2Config(max_position_embeddings=1000, rope_parameters=rope)) == 4000
    assert context_length(transformers.GPT2Config()) == 1024
