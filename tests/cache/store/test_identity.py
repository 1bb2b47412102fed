"""The store finds a cache only under the ids and the model that made it."""

import functools
import shutil

import pytest
import torch
from samples import SAMPLE_IDS, sample_model
from support import FIXTURES, assert_same_generation, build_model, generate, left_padded, model_pair, put, tokens
from transformers.models.llama.modeling_llama import LlamaMLP

import kvfold

A, B = tokens(1, 150, seed=1), tokens(1, 150, seed=2)


@pytest.fixture
def store():
    with kvfold.Store(ram="16MiB") as store:
        yield store


def hit(store, model, ids=A):
    return store.open(model, "exact", ids).get_seq_length()


@pytest.mark.parametrize("way", ["prefill", "generate", "forward", "inner", "loaded", "opened", "padded"])
def test_put_refuses_other_ids(store, way, tmp_path):
    model, _ = model_pair("llama")
    cache, ids = kvfold.Cache(model), A
    if way == "padded":
        ids, mask = left_padded([150, 120])
        cache.prefill(ids, mask)
    elif way == "generate":
        ids = generate(model, A, cache=cache).sequences
    elif way in ("forward", "inner"):
        (model.forward if way == "forward" else model.model)(A, cache=cache)
    else:
        cache.prefill(A)
    if way == "loaded":
        cache.save(tmp_path / "cache")
        cache = kvfold.Cache.load(model, tmp_path / "cache")
    if way == "opened":
        store.put(cache, A, salt="other")
        cache = store.open(model, "exact", A, salt="other")
    other = ids.clone()
    other[-1, 140] += 1
    with pytest.raises(kvfold.InputError, match="token 140"):
        store.put(cache, other)
    assert hit(store, model, ids[:1]) == 0
    store.put(cache, ids)
    assert store.open(model, "exact", ids[:1], salt="other" if way == "opened" else None).get_seq_length() >= 149


def test_embeddings_and_token_types_are_not_stored_under_the_ids(store):
    model, _ = model_pair("gpt2")
    edited = model.get_input_embeddings()(A).detach() * 2
    for inputs in ({"inputs_embeds": edited}, {"token_type_ids": torch.ones_like(A)}):
        cache = kvfold.Cache(model)
        store.put(cache, generate(model, A, cache=cache, **inputs).sequences)
        assert hit(store, model) == 0


def _scale(factor, module, arguments, output):
    return output * factor


def _edit_row(model, monkeypatch):
    model.model.layers[0].self_attn.v_proj.weight.data[3] += 1


CHANGES = {
    "data": _edit_row,
    "hook": lambda model, _: model.model.layers[0].mlp.register_forward_hook(functools.partial(_scale, 2)),
    "pre-hook": lambda model, _: model.model.layers[1].register_forward_pre_hook(lambda _, args: (args[0] * 2,)),
    "forward": lambda model, _: setattr(model.model.layers[0].mlp, "forward", lambda hidden: hidden),
    "class": lambda _, monkeypatch: monkeypatch.setattr(LlamaMLP, "forward", lambda self, hidden: hidden),
    "activation": lambda model, _: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "scaling": lambda model, _: setattr(model.model.layers[0].self_attn, "scaling", 1.0),
    "frequencies": lambda model, _: model.model.rotary_emb.inv_freq.div_(4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_misses_and_then_has_separate_entries(store, change, monkeypatch):
    model = build_model("llama")
    put(store, model, A)
    before = generate(model, A)
    CHANGES[change](model, monkeypatch)
    expected = generate(model, A)
    assert not torch.allclose(expected.logits[0], before.logits[0], atol=1e-3)
    assert hit(store, model) == 0
    put(store, model, A)
    cache = store.open(model, "exact", A)
    assert cache.get_seq_length() == 149
    assert_same_generation(generate(model, A, cache=cache), expected)


def test_a_hooks_values_count_and_its_log_does_not(store):
    model, steering, log = build_model("llama"), {"vector": torch.ones(64), "strength": 1}, []

    def steer(module, arguments, output):
        log.append(output.shape)
        return output + steering["strength"] * steering["vector"]

    with model.model.layers[0].register_forward_hook(steer):
        cache = put(store, model, A)
        assert hit(store, model) == 149
        steering["vector"][3] = 2
        assert hit(store, model) == 0
        steering["vector"][3], steering["strength"] = 1, 2
        assert hit(store, model) == 0
    with pytest.warns(kvfold.StoreWarning, match="hooks"):
        store.put(cache, A)
    assert hit(store, model) == 0


def test_tokens_read_under_a_passing_hook_are_not_stored(store):
    model = build_model("llama")
    cache = kvfold.Cache(model)
    cache.prefill(A[:, :130])
    with model.model.layers[0].mlp.register_forward_hook(functools.partial(_scale, 2)):
        for token in A[:, 130:].split(1, dim=1):
            model(token, cache=cache)
    store.put(cache, A)
    assert hit(store, model) == 128


def test_a_small_edit_after_the_prefill_stops_put_and_save(store, tmp_path):
    model = build_model("llama")
    cache = kvfold.Cache(model)
    cache.prefill(A)
    _edit_row(model, None)
    for action in (lambda: store.put(cache, A), lambda: cache.save(tmp_path / "cache")):
        with pytest.raises(kvfold.InputError, match="have changed since"):
            action()


def test_a_saved_cache_needs_the_same_hooks(tmp_path):
    model = build_model("llama")
    with model.model.layers[0].mlp.register_forward_hook(functools.partial(_scale, 2)):
        (cache := kvfold.Cache(model)).prefill(A)
        cache.save(tmp_path / "cache")
        assert kvfold.Cache.load(model, tmp_path / "cache").get_seq_length() == 150
    with pytest.raises(kvfold.InputError, match="other hooks"):
        kvfold.Cache.load(model, tmp_path / "cache")


@pytest.mark.parametrize("version", [1, 2])
def test_the_saved_samples_go_on_in_generate(store, version, tmp_path):
    model = sample_model()
    path = shutil.copy(FIXTURES / f"v{version}" / "exact.safetensors", tmp_path)
    cache = kvfold.Cache.load(model, path)
    assert cache.get_seq_length() == 105
    store.put(cache, SAMPLE_IDS)
    assert hit(store, model, SAMPLE_IDS) == (105 if version == 2 else 0)
    assert_same_generation(generate(model, SAMPLE_IDS, cache=cache), generate(model, SAMPLE_IDS))


def test_the_sample_of_version_2_knows_its_text():
    model, other = sample_model(), SAMPLE_IDS.flip(1)
    cache = kvfold.Cache.load(model, FIXTURES / "v2" / "exact.safetensors")
    assert_same_generation(generate(model, other, cache=cache), generate(model, other))
