"""Mixtures of experts, in the native decoder and on transformers' modules, against the stock model."""

import logging

import pytest
import torch
from support import KERNELS, feed, tokens
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS
from weights_support import engine_error, save_checkpoint, stock_model, typical_error

import kvfold
from kvfold.models.identity.fingerprint import fingerprint
from kvfold.models.weights.narrow_weight import NarrowWeight, stored
from kvfold.models.weights.quantized import QuantizedWeight

pytestmark = pytest.mark.skipif(not KERNELS[0].multiply, reason="this CPU's kernel has no native decoder")

IDS = tokens(2, 46)
STEPS = [40, 1, 1, 3, 1]
MIXED = {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3], "norm_topk_prob": True}


def stacks_of(model):
    return [weight for name, weight in model.named_parameters() if ".experts." in name]


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe")


@pytest.fixture
def widened(monkeypatch):
    """Grows by the shape of each quantised weight that is converted to float32."""
    shapes, widen = [], QuantizedWeight.widened
    monkeypatch.setattr(QuantizedWeight, "widened", lambda weight: shapes.append(weight.shape) or widen(weight))
    return shapes


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen3_moe", MIXED), ("qwen3_moe", {"num_experts_per_tok": 1}), ("mixtral", {"num_experts_per_tok": 4})],
)
def test_routing_is_the_stock_models(tmp_path, family, settings):
    model, stock = kvfold.load_model(save_checkpoint(tmp_path, family, **settings)), stock_model(tmp_path)
    assert_close(feed(model, cache := kvfold.Cache(model), IDS, STEPS), stock(IDS).logits)
    error, decoder = engine_error(model, stock, [IDS[0].tolist(), IDS[1, :7].tolist()])
    assert (error < 1e-4, cache.stats().decoder, decoder) == (True, "native", "native")
    assert fingerprint(model) == fingerprint(stock)


def test_a_float32_model_runs_natively_on_a_prompt_of_several_chunks(folder):
    model, ids = stock_model(folder), tokens(1, 800)
    assert_close(feed(model, cache := kvfold.Cache(model), ids, [799, 1]), stock_model(folder)(ids).logits)
    assert cache.stats().decoder == "native"


@pytest.mark.parametrize(("family", "weights"), [("mixtral", "q8"), ("qwen3_moe", "q4")])
def test_quantised_experts_with_a_q4_cache(tmp_path, family, weights):
    model, ids = kvfold.load_model(save_checkpoint(tmp_path, family), weights=weights), tokens(1, 320)
    (stock := stock_model(tmp_path, like=model)).model.norm.register_forward_hook(lambda *_: None)
    caches = [kvfold.Cache(variant, "q4") for variant in (model, stock)]
    actual, expected = (feed(*pair, ids, [300, 10, 9, 1])[:, 300:] for pair in zip((model, stock), caches, strict=True))
    assert [cache.stats().decoder for cache in caches] == ["native", "transformers"]
    # Rounded activations change some of the cache's codes.
    assert typical_error(actual, expected) < typical_error(expected, stock(ids).logits[:, 300:]) + 0.02


@pytest.mark.parametrize("weights", ["lossless", "q4"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mixtral", {}),
        ("qwen3_moe", {}),
        ("qwen2_moe", {"num_experts": 4, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}),
        ("granitemoe", {"num_local_experts": 4}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.sampled
@pytest.mark.filterwarnings("error::kvfold.SlowKernelWarning")
def test_modules_run_experts_that_are_never_widened(tmp_path, widened, family, settings, weights):
    model = kvfold.load_model(save_checkpoint(tmp_path, family, **settings), weights=weights)
    actual, stacks = model(IDS).logits, stacks_of(model)
    assert (len(stacks), widened) == (4, [])
    if weights == "q4":
        assert all(isinstance(stack, QuantizedWeight) for stack in stacks)
    else:
        assert all(isinstance(stack, NarrowWeight) and not stack.was_converted for stack in stacks)
    assert typical_error(actual, stock_model(tmp_path, like=model)(IDS).logits) < (0.04 if weights == "q4" else 1e-5)


@pytest.mark.parametrize("weights", ["lossless", "q4"])
def test_experts_that_no_token_chooses_are_not_read(folder, weights):
    model, ids = kvfold.load_model(folder, weights=weights), IDS[:1, :3]
    expected = feed(model, kvfold.Cache(model), ids, [2, 1]), model(ids).logits
    cache = kvfold.Cache(model)
    routed = model(ids, output_router_logits=True).router_logits
    for layer, logits in zip(model.model.layers, routed, strict=True):
        unchosen = sorted({*range(18)} - {*logits.topk(4).indices.flatten().tolist()})  # with a margin of one
        assert len(unchosen) >= 6
        for stack in layer.mlp.experts.parameters():
            stored(stack).view(torch.uint8)[unchosen] = 0xFF  # NaN, as a weight and as a scale
    assert torch.equal(feed(model, cache, ids, [2, 1]), expected[0])
    assert cache.stats().decoder == "native"
    assert torch.equal(model(ids).logits, expected[1])
    assert model(IDS).logits.isnan().any()  # other tokens do reach the poison


@pytest.mark.parametrize(("name", "value"), [("top_k", 1), ("norm_topk_prob", True)])
def test_a_change_of_a_router_counts(folder, name, value):
    model, stock = kvfold.load_model(folder), stock_model(folder)
    before = feed(model, kvfold.Cache(model), IDS, STEPS)
    for variant in (model, stock):
        setattr(variant.model.layers[1].mlp.gate, name, value)
    assert_close(actual := feed(model, kvfold.Cache(model), IDS, STEPS), stock(IDS).logits)
    assert (actual - before).abs().max() > 0.01


@torch.no_grad()
def test_a_write_to_one_expert_is_not_rounded_and_can_be_saved(folder, tmp_path):
    model, stock = kvfold.load_model(folder), stock_model(folder)
    feed(model, kvfold.Cache(model), IDS, STEPS)
    for variant in (model, stock):
        variant.model.layers[0].mlp.experts.down_proj[3] += 0.123
    assert_close(feed(model, kvfold.Cache(model), IDS, STEPS), stock(IDS).logits)
    model.save_pretrained(tmp_path)
    assert_close(stock_model(tmp_path)(IDS).logits, stock(IDS).logits)


def test_router_logits_come_from_the_modules(folder):
    model, expected = kvfold.load_model(folder), stock_model(folder)(IDS, output_router_logits=True).router_logits
    assert_close(model(IDS, cache=kvfold.Cache(model), output_router_logits=True).router_logits, expected)
    model.config.output_router_logits = True
    assert_close(model.model(input_ids=IDS, cache=kvfold.Cache(model)).router_logits, expected)


def test_router_noise_and_a_users_implementation_run_on_the_modules(tmp_path, monkeypatch, caplog):
    model = kvfold.load_model(save_checkpoint(tmp_path, "mixtral", router_jitter_noise=0.1))
    monkeypatch.setitem(ALL_EXPERTS_FUNCTIONS, "idle", lambda experts, hidden, *routes: hidden)
    before = feed(model, kvfold.Cache(model), IDS, 46)
    changes = {"router noise": model.train, "is idle": lambda: model.eval().set_experts_implementation("idle")}
    for reason, change in changes.items():
        change()
        with caplog.at_level(logging.INFO, "kvfold"):
            assert typical_error(feed(model, kvfold.Cache(model), IDS, 46), before) > 0.01
        assert reason in caplog.text


@pytest.mark.parametrize(("family", "settings"), [("qwen3_moe", MIXED), ("mixtral", {})])
def test_plan_counts_what_is_loaded(tmp_path, family, settings):
    model = kvfold.load_model(save_checkpoint(tmp_path, family, **settings))
    held, plan = sum(stored(weight).nbytes for weight in model.parameters()), kvfold.plan(tmp_path, 100)
    assert (plan.parameters, plan.weights_bytes) == pytest.approx((model.num_parameters(), held), rel=0.03)
