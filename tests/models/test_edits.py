"""Whatever is done to `load_model`'s model has the result that it has on transformers' float32 model."""

import copy
import io

import peft
import pytest
import safetensors.torch
import torch
from support import KERNELS, build_model, feed, tokens
from torch.nn.utils import prune
from transformers import AutoModelForCausalLM

import kvfold

pytestmark = pytest.mark.skipif(not KERNELS[0].multiply, reason="this CPU's kernel narrows no weights")

IDS = tokens(1, 8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    model = build_model("llama", torch.bfloat16, vocab_size=112, tie_word_embeddings=True)
    model.save_pretrained(path := tmp_path_factory.mktemp("tied"))
    return path


@pytest.fixture(scope="module")
def originals(folder):
    return kvfold.load_model(folder), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture
def pair(originals):
    return [copy.deepcopy(model) for model in originals]


def noise(weight):
    """Too small for bfloat16."""
    return 1e-4 * torch.randn_like(weight)


def logits(model):
    return feed(model, kvfold.Cache(model), IDS, [7, 1])


def assert_same(model, stock):
    expected = stock.state_dict()
    for name, weight in model.state_dict().items():
        torch.testing.assert_close(weight.float(), expected[name], atol=1e-6, rtol=0)
    torch.testing.assert_close(logits(model), stock(IDS).logits, atol=5e-5, rtol=0)


def held_bytes(model):
    return sum(weight.nbytes for weight in model.parameters())


def _add_through_old_views(weight):
    first, second = weight.data[:32], weight.detach().T[4:]
    first += noise(first)
    second.add_(noise(second))


def _add_to_data(weight):
    weight.data += noise(weight)


def _add_in_inference_mode(weight):
    with torch.inference_mode():
        weight.add_(noise(weight))


def _add_in_numpy(weight):
    weight.detach().numpy()[3] += 1e-4


WRITES = {
    "add_": lambda weight: weight.add_(noise(weight)),
    "data.mul_": lambda weight: weight.data.mul_(1.001),
    "data +=": _add_to_data,
    "data =": lambda weight: setattr(weight, "data", (weight.data + noise(weight)).to(weight.dtype)),
    "index": lambda weight: weight.__setitem__((torch.tensor([1, 5]), slice(3, 9)), 0.12345),
    "copy_": lambda weight: weight.copy_(weight.clone().add_(noise(weight))),
    "copy_ of 16 bits": lambda weight: weight.copy_(torch.randn(weight.shape).bfloat16() / 8),
    "rows": lambda weight: [row.add_(1e-4) for row in weight],
    "old views": _add_through_old_views,
    "an unusual view": lambda weight: weight.diagonal().add_(1e-4),
    "out": lambda weight: torch.add(weight, noise(weight), out=weight),
    "inplace": lambda weight: torch.nn.functional.leaky_relu(weight, 0.999, inplace=True),
    "foreach": lambda weight: torch._foreach_add_([weight], [noise(weight)]),
    "init": lambda weight: torch.nn.init.normal_(weight, std=0.1),
    "inference mode": _add_in_inference_mode,
    "numpy": _add_in_numpy,
}


@pytest.mark.parametrize("write", WRITES)
@torch.no_grad()
def test_a_write_holds(pair, write):
    logits(pair[0])
    for model in pair:
        torch.manual_seed(0)
        WRITES[write](model.model.layers[1].mlp.down_proj.weight)
        WRITES[write](model.lm_head.weight)
    assert_same(*pair)
    assert pair[0].lm_head.weight is pair[0].model.embed_tokens.weight


def _train(model):
    optimiser = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    model.requires_grad_(True)(IDS, labels=IDS, use_cache=False).loss.backward()
    optimiser.step()


def _step_by_hand(model):
    model.lm_head.weight.grad = torch.randn_like(model.lm_head.weight)
    torch.optim.AdamW(model.parameters(), lr=1e-4).step()


def _merge(model, safe_merge=False, **options):
    wrapped = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "down_proj"], **options))
    for name, weight in wrapped.named_parameters():
        if "lora_B" in name:
            weight.data = 10 * noise(weight)
    wrapped.merge_and_unload(safe_merge=safe_merge)


def _edit_state_dict(model):
    for weight in model.state_dict().values():
        weight += noise(weight)


CHANGES = {
    "training": _train,
    "a gradient by hand": _step_by_hand,
    "lora": _merge,
    "lora, safely": lambda model: _merge(model, safe_merge=True),
    "dora": lambda model: _merge(model, use_dora=True),
    "more tokens": lambda model: model.resize_token_embeddings(120, mean_resizing=False),
    "load_state_dict": lambda model: model.load_state_dict({k: v * 1.001 for k, v in model.state_dict().items()}),
    "assign": lambda model: model.load_state_dict({k: v * 1.001 for k, v in model.state_dict().items()}, assign=True),
    "state_dict": _edit_state_dict,
    "pruning": lambda model: prune.l1_unstructured(model.model.layers[0].mlp.up_proj, "weight", 0.3),
    "float": lambda model: model.float().tie_weights(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_the_model_holds(pair, change):
    logits(pair[0])
    for model in pair:
        torch.manual_seed(0)
        CHANGES[change](model)
    assert_same(*pair)


def test_reading_keeps_the_16_bits(pair, tmp_path):
    (model, stock), before = pair, held_bytes(pair[0])
    assert before < 0.51 * held_bytes(stock)
    model.to("cpu").requires_grad_(False).load_state_dict(stock.state_dict())
    model.generate(IDS, cache=kvfold.Cache(model, "q4"), max_new_tokens=2)
    model.save_pretrained(tmp_path)
    assert model.lm_head.weight.norm() == stock.lm_head.weight.norm()
    torch.save(model.state_dict(), file := io.BytesIO())
    stock.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert held_bytes(model) == held_bytes(kvfold.load_model(tmp_path)) == before
    assert_same(model, stock)


def test_an_edit_is_saved_and_stays_in_its_copy(pair, originals, tmp_path):
    for model in pair:
        model.model.layers[0].mlp.up_proj.weight.data.add_(1e-4)
    pair[0].save_pretrained(tmp_path)
    assert_same(kvfold.load_model(tmp_path), pair[1])
    assert_same(*originals)
    saved = safetensors.torch.load(safetensors.torch.save({"head": pair[0].lm_head.weight}))
    assert torch.equal(saved["head"], pair[1].lm_head.weight)


@pytest.mark.slow
def test_it_compiles_whole(pair):
    actual = torch.compile(pair[0], backend="eager", fullgraph=True)(IDS).logits
    torch.compiler.reset()
    torch.testing.assert_close(actual, pair[1](IDS).logits, atol=5e-5, rtol=0)
