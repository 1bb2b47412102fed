"""`load_model(weights=...)`, against the stock model that holds the same rounded weights."""

import copy
import shutil

import peft
import pytest
import safetensors.torch
import torch
from compression_support import calibrated
from support import KERNELS, feed, put, tokens
from weights_support import engine_error, formats_of, save_checkpoint, stock_model, typical_error

import kvfold
from kvfold.models.identity.fingerprint import fingerprint
from kvfold.models.native.families import FAMILIES
from kvfold.models.weights.formats import SCHEMES
from kvfold.models.weights.narrow_weight import stored

pytestmark = pytest.mark.skipif(not KERNELS[0].multiply, reason="quantised weights need the native kernel")

IDS = tokens(2, 36)
STEPS = [30, 1, 1, 3, 1]
TOLERANCE = 0.04  # for rounding the activations to 8 bits. Other weights give 0.2 and more.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("llama"), tie_word_embeddings=True)


@pytest.fixture
def model(folder):
    return kvfold.load_model(folder, weights="q4")


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("weights", SCHEMES)
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_logits_of_its_rounded_weights(tmp_path, family, weights):
    model = kvfold.load_model(save_checkpoint(tmp_path, family, vocab_size=101), weights=weights)
    stock, original = stock_model(tmp_path, like=model), stock_model(tmp_path)
    matrices = {name for name, weight in stock.named_parameters() if weight.ndim > 1 and ".mlp.gate." not in name}
    assert formats_of(model).keys() == matrices
    for name in matrices:
        rounded, source = stock.get_parameter(name), original.get_parameter(name)
        assert (rounded - source).norm() < {"q8": 0.006, "q4": 0.08}[weights] * source.norm(), name

    expected = stock(IDS).logits
    assert typical_error(feed(model, cache := kvfold.Cache(model), IDS, STEPS), expected) < TOLERANCE
    assert cache.stats().decoder == "native"
    assert typical_error(model(IDS).logits, expected) < TOLERANCE  # on transformers' modules
    error, decoder = engine_error(model, stock, IDS.tolist())
    assert (error < TOLERANCE, decoder) == (True, "native")


def test_each_kernel_runs_a_model_with_biases(tmp_path, kernel):
    model = kvfold.load_model(save_checkpoint(tmp_path, attention_bias=True, mlp_bias=True), weights="q4")
    expected = stock_model(tmp_path, like=model)(IDS).logits
    assert typical_error(feed(model, kvfold.Cache(model), IDS, STEPS), expected) < TOLERANCE


def test_a_matrix_that_tiles_cannot_hold_keeps_its_16_bits(tmp_path):
    model = kvfold.load_model(save_checkpoint(tmp_path, intermediate_size=48), weights="q4")
    assert stored(model.model.layers[0].mlp.down_proj.weight).dtype == torch.bfloat16
    expected = stock_model(tmp_path, like=model)(IDS).logits
    assert typical_error(feed(model, cache := kvfold.Cache(model), IDS, STEPS), expected) < TOLERANCE
    assert cache.stats().decoder == "native"


def test_a_model_that_would_stay_mostly_unquantised_is_refused(tmp_path):
    with pytest.raises(kvfold.UnsupportedModelError, match="most of its weights are not in linear layers"):
        kvfold.load_model(save_checkpoint(tmp_path, "gpt2"), weights="q8")


def test_tied_weights_are_held_once(folder):
    for model in (kvfold.load_model(folder, weights="q4") for _ in range(2)):  # the second is from the file
        assert model.lm_head.weight is model.model.embed_tokens.weight
        assert model.lm_head.weight.format == SCHEMES["q4"].vocabulary
        assert sum(stored(weight).nbytes for weight in model.parameters()) < 0.7 * model.num_parameters()


WRITES = {
    "in place": lambda layer: layer.weight.mul_(2),
    "an operator": lambda layer: layer.weight.__iadd__(1),
    "an element": lambda layer: layer.weight.__setitem__(0, 1.0),
    "through data": lambda layer: layer.weight.data.zero_(),
    "through a view": lambda layer: layer.weight[:3].zero_(),
    "through a row of data": lambda layer: layer.weight.data[0].fill_(1),
    "through a view of a view": lambda layer: layer.weight.T.chunk(2)[1].__setitem__(0, 1.0),
    "new data": lambda layer: setattr(layer.weight, "data", torch.zeros(layer.weight.shape)),
    "an output": lambda layer: torch.neg(torch.ones(layer.weight.shape), out=layer.weight),
    "an initialiser": lambda layer: torch.nn.init.normal_(layer.weight),
    "numpy": lambda layer: layer.weight.numpy(),
}


@torch.no_grad()
def test_writes_are_refused_and_change_nothing(model, tmp_path):
    before = model(IDS).logits
    for name, write in WRITES.items():
        with pytest.raises(kvfold.InputError, match="cannot be changed"):
            pytest.fail(f"{name} gave {write(model.model.layers[0].mlp.up_proj)}")
    with pytest.raises(RuntimeError, match="cannot be changed"):
        model.load_state_dict({"lm_head.weight": torch.zeros(112, 64)}, strict=False)
    with pytest.raises(kvfold.InputError, match="saved as a checkpoint"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))
    assert torch.equal(model(IDS).logits, before)


def test_copies_and_idle_casts_stay_quantised(model):
    expected = feed(model, kvfold.Cache(model), IDS, STEPS)
    for other in (copy.deepcopy(model), model.to("cpu"), model.to(torch.float32), model.float()):
        assert formats_of(other) == formats_of(model) != {}
        assert other.lm_head.weight is other.model.embed_tokens.weight
        assert torch.equal(feed(other, cache := kvfold.Cache(other), IDS, STEPS), expected)
        assert cache.stats().decoder == "native"


def test_a_cast_gives_an_ordinary_model_of_the_rounded_weights(model, folder):
    stock = stock_model(folder, like=model).double()
    feed(model, kvfold.Cache(model), IDS, STEPS)
    assert not formats_of(model.double())
    torch.testing.assert_close(model(IDS).logits, stock(IDS).logits, atol=1e-4, rtol=0)


def test_a_lora_on_top_runs_and_trains(model, folder):
    def adapted(base):
        torch.manual_seed(0)
        return peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, target_modules="all-linear"))

    stock, before = adapted(stock_model(folder, like=model)), model(IDS).logits
    expected = stock(IDS).logits
    assert typical_error(before, expected) > 5 * TOLERANCE
    model = adapted(model)
    assert typical_error(feed(model, kvfold.Cache(model), IDS, STEPS), expected) < TOLERANCE
    slopes = []
    for variant in (model, stock):
        variant(IDS, labels=IDS).loss.backward()
        slopes.append(torch.cat([weight.grad.flatten() for weight in variant.parameters() if weight.requires_grad]))
    assert typical_error(*slopes) < 3 * TOLERANCE
    with pytest.raises(kvfold.InputError, match="cannot be changed"):
        model.merge_and_unload()


def test_a_method_that_would_widen_the_weights_in_each_step_is_refused(tmp_path):
    model = kvfold.load_model(save_checkpoint(tmp_path, num_hidden_layers=3), weights="q8")
    with pytest.raises(kvfold.RecipeError, match="Use lossless weights"):
        calibrated(model, "dejavu")


def test_a_checkpoint_with_a_nan_is_refused_by_name(tmp_path, cache_home):
    tensors = safetensors.torch.load((path := save_checkpoint(tmp_path) / "model.safetensors").read_bytes())
    tensors["model.layers.1.mlp.up_proj.weight"][5, 5] = torch.nan
    path.write_bytes(safetensors.torch.save(tensors, {"format": "pt"}))
    with pytest.raises(kvfold.InputError, match=r"model\.layers\.1\.mlp\.up_proj\.weight: a weight is not finite"):
        kvfold.load_model(tmp_path, weights="q8")
    assert not list(cache_home.rglob("*.safetensors"))


def test_stored_caches_belong_to_one_kind_of_weights(folder, tmp_path):
    models = [kvfold.load_model(folder, weights=weights) for weights in ("lossless", "q8", "q4")]
    assert len({fingerprint(model)["weights"] for model in models}) == 3
    again, ids = kvfold.load_model(folder, weights="q4"), tokens(1, 200)
    assert fingerprint(again) == fingerprint(models[2])
    with kvfold.Store(disk=tmp_path / "store") as store:
        put(store, models[2], ids).save(tmp_path / "cache")
        found = [store.open(model, "exact", ids).get_seq_length() for model in (*models[:2], again)]
    assert [length > 0 for length in found] == [False, False, True]
    assert kvfold.Cache.load(again, tmp_path / "cache").get_seq_length() == 200
    for model in models[:2]:
        with pytest.raises(kvfold.Error, match="weights"):
            kvfold.Cache.load(model, tmp_path / "cache")


@pytest.mark.parametrize(
    ("dtype", "expected"), [("auto", torch.bfloat16), ("float16", torch.float16), (torch.bfloat16, torch.bfloat16)]
)
def test_a_dtype_means_what_it_does_in_transformers(folder, dtype, expected):
    model = kvfold.load_model(folder, dtype=dtype, device=torch.device("cpu"))
    stock = type(model).from_pretrained(folder, dtype=dtype)
    assert {weight.dtype for weight in model.parameters()} == {expected}
    assert torch.equal(model(IDS).logits, stock(IDS).logits)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"weights": "q5"}, "must be lossless, q8, q4"),
        ({"weights": 4}, "must be lossless, q8, q4"),
        ({"weights": "q4", "dtype": "bfloat16"}, "on a CPU, in float32"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "tpu"}, "device must be"),
        ({"device": "cuda:99"}, "Cannot use --device cuda:99"),
        ({"revision": "main"}, "is a folder"),
    ],
)
def test_bad_options_are_refused(folder, options, cause):
    with pytest.raises(kvfold.InputError, match=cause):
        kvfold.load_model(folder, **options)


def test_a_revision_chooses_among_a_repositorys_commits(tmp_path, folder, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    (references := tmp_path / "models--someone--tiny/refs").mkdir(parents=True)
    snapshots = {
        "main": references.parent / "snapshots" / ("a" * 40),
        "v2": references.parent / "snapshots" / ("b" * 40),
    }
    shutil.copytree(folder, snapshots["main"])
    save_checkpoint(snapshots["v2"], intermediate_size=64)
    for revision, snapshot in snapshots.items():
        (references / revision).write_text(snapshot.name)
    for revision, weights in ((None, "q8"), ("v2", "q8"), ("v2", None)):
        actual = kvfold.load_model("someone/tiny", weights=weights, revision=revision)(IDS).logits
        assert typical_error(actual, stock_model(snapshots[revision or "main"])(IDS).logits) < TOLERANCE
    with pytest.raises(kvfold.InputError, match="Cannot load the configuration"):
        kvfold.load_model("someone/tiny", revision="v3")


@pytest.mark.parametrize(("share", "remedy"), [(0.9, "q8"), (0.45, "q4"), (0.2, None)])
def test_a_lack_of_memory_is_refused_with_what_would_work(folder, tmp_path, monkeypatch, share, remedy):
    room = int(share * (folder / "model.safetensors").stat().st_size)
    monkeypatch.setattr("kvfold.models.weights.reader.free_memory", lambda device: room)
    shutil.copy(folder / "config.json", tmp_path)  # so the refusal comes before any weight is read
    with pytest.raises(kvfold.InputError, match=r"of memory is free.*smaller model") as refusal:
        kvfold.load_model(tmp_path)
    assert [name for name in SCHEMES if f"--weights {name}" in str(refusal.value)] == [remedy] * bool(remedy)
    if remedy:
        assert sum(stored(weight).nbytes for weight in kvfold.load_model(folder, weights=remedy).parameters()) <= room
