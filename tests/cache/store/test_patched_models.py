"""A patched model never gets another's caches, and a stock one keeps its fingerprint."""

import copy
import functools
import sys
import types

import peft
import pytest
import torch
from support import FAMILIES, HYBRIDS, build_model, generate, put, tokens
from transformers.models.cohere import modeling_cohere
from transformers.models.llama import modeling_llama
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding

import kvfold
from kvfold.models.identity.patches import describe_patches, edits_of

A = tokens(1, 150, seed=1)
DYNAMIC = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
LONG = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


@pytest.fixture
def store():
    with kvfold.Store(ram="16MiB") as store:
        yield store


def hit(store, model):
    return store.open(model, "exact", A).get_seq_length()


def first(model):
    return model.model.layers[0]


class Louder(LlamaMLP):
    factor = 3

    def forward(self, hidden):
        self.last_shape = hidden.shape
        return self.factor * super().forward(hidden)


def use_subclass(model, patch):
    (mlp := Louder(model.config)).load_state_dict(first(model).mlp.state_dict())
    first(model).mlp = mlp


def use_other_theta(model, patch):
    (config := copy.deepcopy(model.config)).rope_parameters["rope_theta"] = 100.0
    model.model.rotary_emb = LlamaRotaryEmbedding(config)


def use_function(model, patch):
    del first(model).mlp.act_fn
    first(model).mlp.act_fn = torch.tanh


def wrap_rotation(model, patch):
    stock = modeling_llama.apply_rotary_pos_emb
    patch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, cos, sin: stock(q, k, cos, -sin))


def patch_constructor(model, patch):
    stock = LlamaRotaryEmbedding.compute_default_rope_parameters
    slower = staticmethod(lambda config, **_: (stock(config)[0] / 4, 1.0))
    patch.setattr(LlamaRotaryEmbedding, "compute_default_rope_parameters", slower)
    model.model.rotary_emb = LlamaRotaryEmbedding(model.config)


EDITS = {
    "subclass": use_subclass,
    "scaling": lambda model, _: setattr(first(model).self_attn, "scaling", 0.02),
    "scaling by a tensor": lambda model, _: setattr(first(model).input_layernorm, "variance_epsilon", torch.ones(())),
    "activation": lambda model, _: setattr(first(model).mlp, "act_fn", torch.nn.Tanh()),
    "activation function": use_function,
    "forward from torch": lambda model, _: setattr(first(model).mlp.act_fn, "forward", torch.tanh),
    "forward of another": lambda model, _: setattr(first(model).mlp, "forward", model.model.layers[1].mlp.forward),
    "theta": use_other_theta,
    "attention_scaling": lambda model, _: setattr(model.model.rotary_emb, "attention_scaling", 2.0),
    "global": wrap_rotation,
    "inner global": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", lambda half: half),
    "another family's": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", modeling_cohere.rotate_half),
    "method": lambda _, patch: patch.setattr(LlamaRMSNorm, "forward", lambda self, hidden: hidden),
    "constructor": patch_constructor,
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_misses_also_if_it_came_before_the_first_use(store, edit, monkeypatch):
    seen, unseen = build_model("llama"), build_model("llama")
    put(store, seen, A)
    before = seen(A).logits
    EDITS[edit](unseen, monkeypatch)
    assert not torch.allclose(unseen(A).logits, before, atol=1e-3)
    assert hit(store, unseen) == 0
    assert edits_of(unseen)
    put(store, unseen, A)
    assert hit(store, unseen) == 149
    monkeypatch.undo()
    assert hit(store, seen) == 149
    EDITS[edit](seen, monkeypatch)
    assert edits_of(seen) == edits_of(unseen)


def test_an_engine_notices_a_subclass_and_its_settings():
    model, prompt = build_model("llama"), A[0].tolist()
    with kvfold.Engine(model) as engine:
        engine.generate([prompt], max_tokens=4)
        for edit in (lambda: use_subclass(model, None), lambda: setattr(first(model).mlp, "factor", -2)):
            edit()
            (reply,) = engine.generate([prompt], max_tokens=4)
            assert (reply.cached_tokens, reply.token_ids) == (0, generate(model, A, new=4).sequences[0, 150:].tolist())


def test_other_edits_that_the_weights_do_not_show(monkeypatch):
    gemma, dynamic = build_model("gemma3_text"), build_model("llama", rope_parameters=DYNAMIC)
    gemma.model.embed_tokens.embed_scale.fill_(2)
    dynamic.model.rotary_emb.config = copy.deepcopy(dynamic.config)
    assert not edits_of(dynamic)
    dynamic.model.rotary_emb.config.rope_parameters["factor"] = 8.0
    windowed, normed = build_model("qwen3"), build_model("gemma2")
    first(windowed).self_attn.sliding_window = 5
    monkeypatch.setattr(type(normed.model.norm), "_norm", lambda self, hidden: hidden)
    assert all(map(edits_of, (gemma, dynamic, windowed, normed)))


class Steering:
    def __init__(self):
        self.log, self.strength = [], [1.0]

    def __call__(self, module, arguments, output):
        self.log.append(1)
        return output * self.strength[0]


def _steer(logs, strength, module, arguments, output):
    logs["mlp"].append(1)
    return output * strength[0]


@pytest.mark.parametrize("kind", ["closure", "object", "partial", "on the module", "in a module"])
def test_only_the_list_that_a_hook_appends_to_is_left_out(store, kind):
    model, log, strength, settings = build_model("llama"), [], [1.0], types.ModuleType("settings")
    first(model).mlp.strength = settings.strength = strength
    hook = {
        "closure": lambda module, arguments, output: log.append(1) or output * strength[0],
        "object": Steering(),
        "partial": functools.partial(_steer, {"mlp": log}, strength),
        "on the module": lambda module, arguments, output: log.append(1) or output * module.strength[0],
        "in a module": lambda module, arguments, output: log.append(1) or output * settings.strength[0],
    }[kind]
    first(model).mlp.register_forward_hook(hook)
    put(store, model, A)
    assert (hit(store, model), edits_of(model)) == (149, "")
    getattr(hook, "strength", strength)[0] = 3.0
    assert hit(store, model) == 0


def test_a_list_that_a_hook_also_reads_counts(store):
    model, strengths = build_model("llama"), [1.0]
    first(model).mlp.register_forward_hook(lambda *given: strengths.extend([]) or given[2] * strengths[0])
    put(store, model, A)
    strengths[0] = 3.0
    assert hit(store, model) == 0


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, "deepseek_v3"])
def test_a_stock_model_has_no_patches(family, tmp_path):
    model = build_model(family)
    model.generate(A[:, :9], cache=kvfold.Cache(model), max_new_tokens=2)
    model.config.pad_token_id, model.config.use_cache = 3, False
    model.resize_token_embeddings(112, mean_resizing=False)
    model.save_pretrained(tmp_path)
    state = torch.get_rng_state()
    assert describe_patches(model.bfloat16()) == ("", "")
    assert torch.equal(state, torch.get_rng_state())
    assert describe_patches(kvfold.load_model(tmp_path)) == ("", "")


def test_frequencies_that_follow_the_length_are_no_edit():
    dynamic = build_model("llama", rope_parameters=DYNAMIC, max_position_embeddings=64)
    long = build_model("phi3", rope_parameters=LONG, original_max_position_embeddings=64, max_position_embeddings=256)
    for model in (dynamic, long):
        model(A)
        assert not edits_of(model)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj", "embed_tokens"], lora_dropout=0.1, modules_to_save=["mlp"]),
        peft.LoraConfig(target_modules=["q_proj"], use_dora=True, task_type="CAUSAL_LM"),
        peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
    ],
)
def test_adapters_are_no_edit_and_hide_none(config):
    model = peft.get_peft_model(inner := build_model("llama"), config)
    assert describe_patches(model) == ("", "")
    mlp = first(inner).mlp
    getattr(mlp, "modules_to_save", {"default": mlp})["default"].act_fn = torch.nn.Tanh()
    assert edits_of(model)


def test_a_quantisers_classes_and_a_checkpoints_classes_are_no_edit(monkeypatch):
    monkeypatch.setitem(sys.modules, name := "transformers_modules.org.modeling", remote := types.ModuleType(name))
    source = "from transformers import LlamaForCausalLM as Base\nclass Remote(Base):\n def forward(self): ..."
    exec(source, vars(remote))
    model = remote.Remote(build_model("llama").config)
    first(model).mlp.up_proj.__class__ = type("Linear4bit", (torch.nn.Linear,), {"__module__": "bitsandbytes.nn"})
    assert not edits_of(model)
    first(model).self_attn.scaling = 0.02
    assert edits_of(model)
