import json
import shutil

import pytest
import scipy.linalg
import torch
from compression_support import calibrated
from support import FIXTURES, build_model, feed, tokens
from transformers import AutoModelForCausalLM

import kvfold
from kvfold.models.weights import gptq
from kvfold.models.weights.formats import SCHEMES, WeightFormat
from kvfold.models.weights.quantized import QuantizedWeight
from kvfold.utils.archive import Archive

SAMPLE = FIXTURES / "v1/weights"


@pytest.fixture(scope="module")
def folder(save):
    """Its activations lie mostly in a few directions, as a trained model's do. Otherwise GPTQ has nothing to gain."""
    model = build_model("llama", num_hidden_layers=3, num_key_value_heads=4, initializer_range=0.06)
    for name, weight in model.named_parameters():
        if name.endswith(("embed_tokens.weight", "o_proj.weight", "down_proj.weight")):
            basis = torch.linalg.qr(torch.randn(64, 64, generator=torch.Generator().manual_seed(0))).Q
            mixing = basis * 3 * 0.85 ** torch.arange(64) @ basis.T
            weight.data = weight.data @ mixing if "embed" in name else mixing @ weight.data
    return save(model.bfloat16())


def kl_from_stock(folder, weights):
    ids, stock = tokens(4, 128, seed=5), AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected, actual = (
            model(ids).logits.log_softmax(-1) for model in (stock, kvfold.load_model(folder, weights=weights))
        )
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def test_calibrated_weights_lose_clearly_less(run, folder, tmp_path):
    (tmp_path / "text").write_text(" ".join(map(str, tokens(2100).tolist())))
    output = run(
        "calibrate", folder, "--weights", "q4", "--output", tmp_path / "q4", "--text", tmp_path / "text", "--json"
    )[1]
    about = Archive.of_path(tmp_path / "q4").about
    assert (json.loads(output)["tokens"], about["tokens"], about["scheme"]) == (2048, 2048, "q4")
    assert kl_from_stock(folder, tmp_path / "q4") < 0.6 * kl_from_stock(folder, "q4")


def textbook_gptq(weight, hessian, grid_of):
    """The paper's equation 2 and 3 in float64, with no Cholesky factor. `grid_of` gives a group's scale and offset."""
    weight, inverse = weight.clone(), torch.linalg.inv(hessian)
    for column in range(weight.shape[1]):
        if column % 32 == 0:
            scale, offset = grid_of(weight[:, column : column + 32])
        rounded = ((weight[:, column] - offset) / scale).round().clamp(0, 15) * scale + offset
        weight -= torch.outer((weight[:, column] - rounded) / inverse[column, column], inverse[column])
        inverse = inverse - torch.outer(inverse[:, column], inverse[column]) / inverse[column, column]
    return weight


@pytest.mark.parametrize("is_rotated", [False, True])
def test_it_rounds_as_well_as_textbook_gptq(folder, is_rotated):
    model, passages = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), tokens(4, 128)
    layer, inputs, format = model.model.layers[1].self_attn.k_proj, [], WeightFormat("q4_k", is_rotated)
    layer.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0][0].double()))
    formats = {f"model.layers.1.self_attn.{name}_proj.weight": format for name in "qk"}
    feedback = gptq.measure_feedback(model, formats, passages)["model.layers.1.self_attn.k_proj.weight"]
    rows, weight = torch.cat(inputs), layer.weight.detach()
    group = torch.tensor(scipy.linalg.hadamard(32)).double() / 32**0.5 if is_rotated else torch.eye(32).double()
    basis = torch.block_diag(group, group)
    typical = rows.square().sum(0).median()
    hessian = basis @ rows.T @ rows @ basis / typical + 0.01 * torch.eye(64)
    torch.testing.assert_close((feedback.T @ feedback).double() @ hessian, torch.eye(64).double(), atol=0.01, rtol=0)

    def min_max(columns):
        return (columns.amax(1) - columns.amin(1)) / 15, columns.amin(1)

    def error(rounded):
        return float((rows @ (rounded.double() - weight).T).square().mean())

    textbook = error(textbook_gptq(weight.double() @ basis, hessian, min_max) @ basis)
    ours, plain = (error(QuantizedWeight.quantize(weight, format, given).widened()) for given in (feedback, None))
    assert 0.6 * textbook < ours < 1.05 * textbook < 0.5 * plain


def test_the_memory_of_the_hessians_is_known_and_checked_first(folder, tmp_path, monkeypatch):
    model = kvfold.load_model(folder, weights="q4")
    formats = {name: SCHEMES["q4"].linear for name, _ in model.named_parameters()}
    factors = {
        factor.data_ptr(): factor.nbytes for factor in gptq.measure_feedback(model, formats, tokens(1, 8)).values()
    }
    assert gptq.feedback_bytes(model, formats) == sum(factors.values())
    monkeypatch.setattr("kvfold.tools.preflight.free_memory", lambda device: sum(factors.values()))
    with pytest.raises(kvfold.CacheFullError, match="Hessians"):
        kvfold.calibrate_weights(folder, tmp_path / "q4", tokens(2048))


def test_bad_input_is_named(run, folder, tmp_path):
    assert "Give a --recipe" in run("calibrate", folder, "--output", tmp_path / "q4")[2]
    with pytest.raises(kvfold.InputError, match="would be overwritten"):
        kvfold.calibrate_weights(folder, folder / "model.safetensors")
    with pytest.raises(kvfold.InputError, match="must be q8 or q4"):
        kvfold.calibrate_weights(folder, tmp_path / "q4", weights="lossless")


def test_the_released_sample_opens_with_its_checkpoint_alone(tmp_path):
    expected = json.loads((SAMPLE / "logits.json").read_text())
    model = kvfold.load_model(SAMPLE, weights=SAMPLE / "q4.safetensors")
    ids, recorded = torch.tensor([expected["ids"]]), torch.tensor([expected["logits"]])
    assert (model(ids).logits - recorded).norm() < 0.03 * recorded.norm()  # with its activations in 8 bits
    torch.testing.assert_close(model.double()(ids).logits.float(), recorded, atol=1e-4, rtol=0)
    other = shutil.copytree(SAMPLE, tmp_path / "other")
    data = (other / "model.safetensors").read_bytes()
    (other / "model.safetensors").write_bytes(data[:-2] + bytes([data[-2] ^ 1]) + data[-1:])
    with pytest.raises(kvfold.InputError, match="another checkpoint"):
        kvfold.load_model(other, weights=SAMPLE / "q4.safetensors")


RECIPES = "mla(rank=48)", "palu(rank=0.5)", "mixed", "smooth+q8"


@pytest.fixture(scope="module")
def lossless_calibration(folder):
    return calibrated(kvfold.load_model(folder), *RECIPES, context=1024)


@pytest.mark.parametrize("recipe", [*RECIPES, "offload(near=true, xcache=0.5)", "kvzip(keep=0.8)"])
def test_recipes_lose_little_more_on_quantised_weights(folder, lossless_calibration, recipe):
    def error(weights):
        model, ids, logits = kvfold.load_model(folder, weights=weights), tokens(1, 304), []
        for name in ("exact", recipe):
            cache = kvfold.Cache(model, name, calibration=lossless_calibration)
            cache.prefill(ids[:, :300])
            logits.append(feed(model, cache, ids[:, 300:], 1))
        return (logits[1] - logits[0]).norm() / logits[0].norm()

    assert error("q4") < 1.5 * error(None) + 0.06


def test_a_calibration_on_quantised_weights_is_like_the_lossless_one(folder, lossless_calibration):
    fitted = calibrated(kvfold.load_model(folder, weights="q8"), "mixed", "palu(rank=0.5)", context=1024)
    for name in ("mixed/1.keys", "palu(group=4)/1.key_singular"):
        ours, theirs = fitted.arrays[name], lossless_calibration.arrays[name]
        assert abs(ours - theirs).sum() < 0.05 * abs(theirs).sum()


def test_what_cannot_run_on_quantised_weights_is_refused(folder, save, lossless_calibration, tmp_path):
    model = kvfold.load_model(
        folder, weights=kvfold.calibrate_weights(folder, tmp_path / "q4", tokens(2048), samples=1)
    )
    kvfold.Cache(model, "mixed", calibration=lossless_calibration)
    with pytest.raises(kvfold.RecipeError, match="Use lossless weights"):
        calibrated(model, "dejavu")
    other = kvfold.load_model(
        save(build_model("llama", num_hidden_layers=3, num_key_value_heads=4, initializer_range=0.06)), weights="q4"
    )
    with pytest.raises(kvfold.InputError, match="with the same --weights"):
        kvfold.Cache(other, "mixed", calibration=lossless_calibration)
