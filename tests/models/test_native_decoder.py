import contextlib
import copy
import gc
import logging
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import (
    FAMILIES,
    KERNELS,
    assert_same_generation,
    build_model,
    feed,
    generate,
    left_padded,
    model_pair,
    tokens,
)
from transformers import AutoModelForCausalLM
from weights_support import EXPERTS

import kvfold
from kvfold.models.native import families
from kvfold.models.native.decoder import NativeDecoder

pytestmark = pytest.mark.skipif(not KERNELS[0].multiply, reason="this CPU's kernel has no native decoder")

LAYERS = 4
STEPS = [40, 1, 1, 1, 3, 3, 1]
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1, "logits_scaling": 2.0}
GRANITE_4 = {"layer_types": ["attention"] * LAYERS, "num_local_experts": 0, "position_embedding_type": "rope"}
GRANITE_4 |= {"shared_intermediate_size": 96, "head_dim": None, "mamba_n_heads": 8}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
VARIANTS = [
    ("llama", {}),
    ("mistral", {"sliding_window": 200}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("phi3", {}),
    ("gemma2", {"final_logit_softcapping": 2.0}),
    ("gemma3_text", {}),
    ("granite", GRANITE),
    ("granitemoehybrid", GRANITE | GRANITE_4),
    ("smollm3", {"no_rope_layers": [1, 0, 1, 0]}),
    *EXPERTS.items(),
    ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN, "tie_word_embeddings": True}),
    ("phi3", {"partial_rotary_factor": 0.75, "sliding_window": 20}),
]


def loaded(folder, family="llama", **settings):
    """Return one checkpoint as kvfold loads it, and as transformers does."""
    if kinds := FAMILIES.get(family, {}).get("layer_types"):
        settings["layer_types"] = [kinds[0], *kinds, kinds[1]]
    model = build_model(family, torch.bfloat16, vocab_size=112, num_hidden_layers=LAYERS, **settings)
    for name, weight in model.named_parameters():
        if "norm" in name or name.endswith("bias"):
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return kvfold.load_model(folder), stock


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    loaded(path := tmp_path_factory.mktemp("llama"))
    return path


@pytest.fixture
def pair(folder):
    return kvfold.load_model(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture
def native_calls(monkeypatch):
    """Grows by the rows and tokens of each segment, for each call of the native decoder."""
    calls, forward = [], NativeDecoder.forward

    def record(decoder, segments, *arguments, **options):
        calls.append([(segment.rows, segment.tokens) for segment in segments])
        return forward(decoder, segments, *arguments, **options)

    monkeypatch.setattr(NativeDecoder, "forward", record)
    return calls


@contextlib.contextmanager
def on_modules(model):
    """A hook that does nothing keeps a model on transformers' modules."""
    with model.base_model.norm.register_forward_hook(lambda *_: None):
        yield model


def engine_logprobs(model, recipe, prompts, **options):
    with kvfold.Engine(model, recipe, kv_memory="32MiB", **options) as engine:
        replies = engine.generate(prompts, max_tokens=6, temperature=0, logprobs=0, prompt_logprobs=True)
        decoder = engine.stats().decoder
    return replies, decoder


def test_the_table_of_families_is_tested_whole():
    assert {family for family, _ in VARIANTS} == set(families.FAMILIES)


@pytest.mark.parametrize(("family", "settings"), VARIANTS, ids=[family for family, _ in VARIANTS])
def test_each_family_gives_the_stock_logits(tmp_path, family, settings):
    (model, stock), ids = loaded(tmp_path, family, **settings), tokens(2, sum(STEPS))
    assert_close(feed(model, cache := kvfold.Cache(model), ids, STEPS), stock(ids).logits)
    assert cache.stats().decoder == "native"

    # An engine also runs the head natively.
    (reply,), decoder = engine_logprobs(model, "exact", [ids[0].tolist()])
    text = torch.tensor([ids[0].tolist() + reply.token_ids])
    expected = stock(text).logits[0, :-1].log_softmax(-1).gather(1, text[0, 1:, None])[:, 0]
    assert_close(torch.tensor([entry.logprob for entry in reply.prompt_logprobs + reply.logprobs]), expected)
    assert decoder == "native"


@pytest.mark.parametrize(("family", "settings"), VARIANTS[:11], ids=[family for family, _ in VARIANTS[:11]])
def test_each_family_does_with_q4_what_the_stock_modules_do(tmp_path, family, settings):
    (model, stock), ids = loaded(tmp_path, family, **settings), tokens(1, 340)
    with on_modules(stock):
        expected = feed(stock, reference := kvfold.Cache(stock, "q4"), ids, [300] + [1] * 40)[:, 300:]
        exact = stock(ids).logits[:, 300:]
    actual = feed(model, cache := kvfold.Cache(model, "q4"), ids, [300] + [1] * 40)[:, 300:]
    assert (cache.stats().decoder, reference.stats().decoder) == ("native", "transformers")
    assert cache.stats().bytes == reference.stats().bytes
    # Rounding may flip a few codes, which changes far less than quantising does.
    assert (actual - expected).norm() < 0.1 * (expected - exact).norm()


def test_a_float32_model_from_transformers_with_an_odd_vocabulary_runs_natively():
    (model, stock), ids = model_pair("llama"), tokens(2, sum(STEPS))
    assert_close(feed(model, cache := kvfold.Cache(model), ids, STEPS), stock(ids).logits)
    assert cache.stats().decoder == "native"
    (reply,), decoder = engine_logprobs(model, "exact", [ids[0].tolist()])
    assert (reply.token_ids, decoder) == (generate(stock, ids[:1], new=6).sequences[0, -6:].tolist(), "native")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"hidden_act": "relu"}, "it has a ReLU"), ({"head_dim": 24}, "heads of a multiple of 16 channels")],
)
def test_a_model_that_does_not_fit_runs_on_its_modules_and_says_why(tmp_path, caplog, settings, reason):
    (model, stock), ids = loaded(tmp_path, **settings), tokens(1, sum(STEPS))
    with caplog.at_level(logging.INFO, "kvfold"):
        assert_close(feed(model, cache := kvfold.Cache(model), ids, STEPS), stock(ids).logits)
    assert reason in caplog.text
    assert cache.stats().decoder == "transformers"


def test_a_family_that_transformers_has_changed_fails_its_trial(pair, monkeypatch, caplog):
    (model, stock), ids = pair, tokens(1, 5)
    monkeypatch.setitem(families.FAMILIES, "llama", families.Family(has_nope_layers=True))
    for layer in model.model.layers:
        layer.self_attn.use_rope = False  # which Llama ignores
    with caplog.at_level(logging.INFO, "kvfold"):
        assert_close(feed(model, kvfold.Cache(model), ids, 1), stock(ids).logits)
    assert "another result in a trial" in caplog.text


def test_one_call_runs_all_decode_rows_beside_a_prefill_chunk(pair, native_calls):
    (model, stock), prompts = pair, [tokens(3, seed=seed).tolist() for seed in range(48)] + [tokens(900).tolist()]
    with kvfold.Engine(model, kv_memory="64MiB", policy="chunked", chunk_tokens=256) as engine:
        native_calls.clear()
        replies = engine.generate(prompts, max_tokens=6, temperature=0)
        assert len(native_calls) == engine.stats().steps
    assert any(call[0] == (48, 1) and call[-1][1] > 100 for call in native_calls)
    for place in (0, 47, 48):
        expected = generate(stock, torch.tensor([prompts[place]]), new=6).sequences[0, -6:]
        assert replies[place].token_ids == expected.tolist()


def test_embeddings_and_ids_outside_the_vocabulary(pair):
    (model, stock), ids = pair, tokens(2, 7)
    cache = kvfold.Cache(model)
    with pytest.raises(IndexError):
        model(ids + 112, cache=cache)
    assert_close(model(inputs_embeds=model.get_input_embeddings()(ids), cache=cache).logits, stock(ids).logits)
    assert cache.stats().decoder == "native"


@pytest.mark.parametrize("options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}])
def test_generate(pair, options):
    (model, stock), (ids, mask) = pair, left_padded([9] if "prompt_lookup_num_tokens" in options else [9, 4, 7])
    actual = generate(model, ids, mask, cache=kvfold.Cache(model), **options)
    assert_same_generation(actual, generate(stock, ids, mask, **options))


@pytest.mark.parametrize(
    "recipe",
    ["h2o(budget=24)", "longformer(window=16)", "offload(resident=0)", "offload(near=true)", "quest(top=32)"],
)
@torch.inference_mode()
def test_recipes_do_the_same_on_the_modules(pair, recipe):
    ids = tokens(2, sum(STEPS))
    with on_modules(pair[1]):
        assert_close(*(feed(model, kvfold.Cache(model, recipe), ids, STEPS) for model in pair))


@pytest.mark.parametrize("recipe", ["exact", "h2o(budget=24)"])
def test_an_engine_gives_the_same_replies(pair, recipe, native_calls):
    def replies(model):
        with kvfold.Engine(model, recipe, kv_memory="4MiB") as engine:
            handles = [
                engine.submit(tokens(size, seed=size).tolist(), max_tokens=20, temperature=0) for size in (5, 9, 30)
            ]
            return [handle.result().token_ids for handle in handles]

    with on_modules(pair[1]):
        assert replies(pair[0]) == replies(pair[1])
    assert native_calls


def _replace_weight(layer):
    layer.mlp.up_proj.weight = torch.nn.Parameter(layer.mlp.up_proj.weight * 2, requires_grad=False)


def _replace_data(layer):
    layer.input_layernorm.weight.data = layer.input_layernorm.weight * 2


CHANGES = {
    "a weight in place": lambda layer: layer.mlp.up_proj.weight.data.mul_(2),
    "a weight": _replace_weight,
    "a weight's data": _replace_data,
    "a weight's entry": lambda layer: layer.mlp.up_proj._parameters.update(weight=layer.mlp.gate_proj.weight),
    "an attribute": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 4.0),
    "a module": lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "a forward": lambda layer: setattr(layer.mlp, "forward", torch.zeros_like),
    "an inner hook": lambda layer: layer.mlp.register_forward_hook(lambda module, inputs, output: -output),
    "a hook": lambda layer: layer.register_forward_hook(lambda module, inputs, output: output + 1),
    "a hook in place": lambda layer: layer.register_forward_pre_hook(lambda module, inputs: inputs[0].add_(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_counts(pair, change):
    actual, ids = [], tokens(1, 46)
    pair[1].model.norm.register_forward_hook(lambda *_: None)
    for model in pair:
        feed(model, cache := kvfold.Cache(model), ids[:, :43], [40, 1, 1, 1])
        unchanged = feed(model, cache.fork(), ids[:, 43:], 1)
        CHANGES[change](model.model.layers[2])
        actual.append(feed(model, cache, ids[:, 43:], 1))
        assert (actual[-1] - unchanged).abs().max() > 0.01
    assert_close(*actual)


@pytest.mark.parametrize("between", [lambda hidden: hidden.add_(0.1), lambda hidden: hidden + 0.1])
@torch.inference_mode()
def test_a_model_may_change_what_goes_from_layer_to_layer(pair, monkeypatch, between):
    actual, ids = [], tokens(1, 46)
    pair[1].model.norm.register_forward_hook(lambda *_: None)
    caches = [kvfold.Cache(model) for model in pair]
    for model, cache in zip(pair, caches, strict=True):
        feed(model, cache, ids[:, :43], [40, 1, 1, 1])
    kind = type(pair[0].model.layers[0])
    call = kind.__call__
    monkeypatch.setattr(kind, "__call__", lambda *arguments, **options: between(call(*arguments, **options)))
    actual = [feed(model, cache, ids[:, 43:], 1) for model, cache in zip(pair, caches, strict=True)]
    assert_close(*actual)


def test_a_change_of_a_layers_attribute_or_of_a_class_counts(tmp_path, monkeypatch):
    (model, stock), ids = loaded(tmp_path, "granite"), tokens(1, 4)
    changes = [
        lambda: [setattr(variant.model.layers[2], "residual_multiplier", 0.3) for variant in (model, stock)],
        lambda: monkeypatch.setattr(type(model.model.layers[0].mlp), "forward", lambda mlp, hidden: hidden * factor),
    ]
    factor = 0.5
    for change in (lambda: None, *changes):
        change()
        assert_close(feed(model, kvfold.Cache(model), ids, 1), stock(ids).logits)
    factor = 2.0
    assert_close(feed(model, kvfold.Cache(model), ids, 1), stock(ids).logits)


def test_asking_for_hidden_states_does_not_end_native_decoding(pair):
    (model, stock), ids = pair, tokens(1, 3)
    actual = model(ids, cache=kvfold.Cache(model), output_hidden_states=True).hidden_states
    assert_close(actual, stock(ids, output_hidden_states=True).hidden_states)
    assert_close(feed(model, cache := kvfold.Cache(model), ids, 1), stock(ids).logits)
    assert cache.stats().decoder == "native"


def test_a_pass_that_fails_halfway_leaves_the_cache_as_it_was(pair, monkeypatch):
    (model, stock), ids = pair, tokens(1, 45)
    feed(model, cache := kvfold.Cache(model), ids[:, :43], [40, 1, 1, 1])
    with monkeypatch.context() as patch:
        forward = NativeDecoder.forward
        patch.setattr(NativeDecoder, "forward", lambda *arguments, **options: (forward(*arguments, **options), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            feed(model, cache, ids[:, :1], 1)
    assert_close(feed(model, cache, ids[:, 43:], 1), stock(ids).logits[:, 43:])


def test_threads_share_a_model(pair):
    (model, stock), texts = pair, [tokens(1, 40, seed=seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as threads:
        actual = threads.map(lambda cache, ids: feed(model, cache, ids, 1), [kvfold.Cache(model) for _ in texts], texts)
    assert_close(torch.cat([*actual]), stock(torch.cat(texts)).logits)


def test_16_threads_give_the_stock_logits(tmp_path):
    model, stock = loaded(tmp_path, "gemma2", hidden_size=128, intermediate_size=512, final_logit_softcapping=2.0)
    ids, before = tokens(2, 403), torch.get_num_threads()
    expected = stock(ids).logits
    torch.set_num_threads(16)
    try:
        actual = feed(model, cache := kvfold.Cache(model), ids, [400, 2, 1])
    finally:
        torch.set_num_threads(before)
    assert_close(actual, expected)
    assert cache.stats().decoder == "native"


def test_a_copy_has_separate_weights_and_nothing_is_kept_alive(folder):
    model, ids = kvfold.load_model(folder), tokens(1, 5)
    expected, other = feed(model, cache := kvfold.Cache(model), ids, 1), copy.deepcopy(model)
    references = weakref.ref(cache), weakref.ref(model.model.layers[1].mlp.up_proj.weight)
    model.model.layers[1].mlp.up_proj.weight.zero_()
    del cache
    assert references[0]() is None
    del model
    gc.collect()
    assert references[1]() is None
    assert_close(feed(other, cache := kvfold.Cache(other), ids, 1), expected)
    assert cache.stats().decoder == "native"
