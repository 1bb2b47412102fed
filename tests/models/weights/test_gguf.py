"""Against files that llama.cpp's tools wrote, and what benchmarks/llama_peer/record_fixtures.py recorded of them."""

import json
import shutil
import struct
import warnings

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from support import FIXTURES, KERNELS, build_model
from torch.utils._python_dispatch import TorchDispatchMode

import kvfold
from kvfold.models.loading import find_source
from kvfold.models.weights import gguf_types
from kvfold.models.weights.formats import WeightFormat
from kvfold.models.weights.gguf_config import model_settings
from kvfold.models.weights.gguf_files import find_gguf
from kvfold.models.weights.gguf_header import read_header
from kvfold.models.weights.narrow import distinct_weights
from kvfold.models.weights.narrow_weight import stored
from kvfold.models.weights.quantized import QuantizedWeight

FOLDER = FIXTURES / "gguf"
PLAIN, PACKED = FOLDER / "llama3-F16.gguf", FOLDER / "llama-Q4_K_M.gguf"
SPLIT = sorted(FOLDER.glob("mistral-BF16-*.gguf"))
NAMES = sorted(path.stem for path in FOLDER.glob("*.npz"))
NATIVE_KERNELS = [kernel.name for kernel in KERNELS if kernel.name.startswith("cpu-")]

pytestmark = pytest.mark.skipif(not NATIVE_KERNELS, reason="it needs the native kernel")


@pytest.fixture(autouse=True)
def _own_cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def distance(actual, expected):
    return float(np.linalg.norm(np.float64(actual) - expected) / np.linalg.norm(np.float64(expected)))


def logits_of(model):
    return model(torch.arange(10, 30)[None]).logits


def rewritten(source, target, keys=(), tensors=()):
    """Copy a file with other values for some keys and tensors. None leaves one out."""
    reader = gguf.GGUFReader(source)
    values = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("GGUF.")}
    values |= dict(keys)
    writer = gguf.GGUFWriter(target, values.pop("general.architecture"))
    for name, value in values.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    arrays = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors} | dict(tensors)
    for name, entry in arrays.items():
        if entry is not None:
            writer.add_tensor(name, entry[0], raw_dtype=entry[1])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


@pytest.mark.parametrize("name", NAMES)
def test_logits_and_tokens_are_llama_cpps_and_the_stock_models(name):
    path, recorded = min(FOLDER.glob(f"{name}*.gguf")), np.load(FOLDER / f"{name}.npz")
    about = json.loads(str(recorded["about"]))
    with warnings.catch_warnings(record=True, action="always") as caught:
        model, tokenizer = kvfold.load_model(path), kvfold.load_tokenizer(path)
    assert ["Q4_1" in str(warning.message) for warning in caught] == [True] * ("Q4_1" in name)
    ids, cache = torch.tensor([about["ids"]]), kvfold.Cache(model, "exact")
    logits = torch.cat([model(part, past_key_values=cache).logits[0] for part in ids.split(22, 1)])[-3:]
    assert cache.stats().decoder == "native"
    # Each rounds the inputs of a product in its own way: llama.cpp to the weights' 16 bits, and both to 8.
    assert distance(logits, recorded["llama_cpp"]) < (0.002 if "-F16" in name else 0.05)
    if "stock" in recorded:
        assert distance(logits, recorded["stock"]) < 1e-4
    assert {text: tokenizer.encode(text) for text in about["tokens"]} == about["tokens"]
    assert sorted(model.generation_config.eos_token_id) == about["endings"]
    text = "Größe  of\n日本語 <think>"
    assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text


@pytest.mark.parametrize("kernel_name", NATIVE_KERNELS)
@pytest.mark.parametrize("kind", [*gguf_types.PACKED, Type.Q5_0, Type.IQ4_NL], ids=lambda kind: kind.name)
def test_any_blocks_are_held_exactly_and_multiplied_by(kind, kernel_name, monkeypatch):
    monkeypatch.setenv("KVFOLD_KERNEL", kernel_name)
    (block_size, block_bytes), rng = gguf.GGML_QUANT_SIZES[kind], np.random.default_rng(0)
    blocks = rng.integers(256, size=(37, 512 // block_size, block_bytes), dtype=np.uint8)
    scales = slice(-2, None) if kind == Type.Q6_K else slice(4 if block_size == 256 else 2)
    blocks[..., scales] = rng.normal(size=blocks[..., scales].view("<f2").shape).astype("<f2").view(np.uint8)
    rows, format = blocks.reshape(37, -1), WeightFormat(kind.name.lower() if kind in gguf_types.PACKED else "q8_0")
    weight = QuantizedWeight.from_gguf(torch.from_numpy(gguf_types.packed_rows(rows, kind)), format, 512)
    expected = gguf.dequantize(rows, kind)
    assert distance(weight.widened(), expected) < 1e-7
    for count in (1, 3, 40):
        inputs = rng.integers(-63, 64, size=(count, 512)).astype(np.float32)
        inputs[:, ::32], inputs[:, 1::32] = 127, -127  # so that rounding them to 8 bits changes nothing
        assert distance(weight.linear(torch.from_numpy(inputs)), inputs @ np.float64(expected).T) < 1e-5


def test_weights_stay_as_they_are_stored_and_plan_counts_them():
    model = kvfold.load_model(PACKED, dtype="auto")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert {weight.format.name for weight in model.parameters() if weight.ndim == 2} == {"q4_k", "q5_k", "q6_k"}
    held = sum(weight.nbytes for weight in distinct_weights(model))
    assert kvfold.plan(PACKED, 200, memory="4GiB").weights_bytes == held < 1.03 * PACKED.stat().st_size
    for path, dtype in ((PLAIN, torch.float16), (SPLIT[0], torch.bfloat16)):
        matrices = [stored(weight) for weight in kvfold.load_model(path).parameters() if weight.ndim == 2]
        assert {matrix.dtype for matrix in matrices} == {dtype}


class Allocations(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func in (torch.ops.aten.empty.memory_format, torch.ops.aten.clone.default):
            self.nbytes += result.nbytes
        return result


@pytest.mark.parametrize("path", [PLAIN, PACKED], ids=["plain", "packed"])
def test_torch_allocates_only_what_the_model_keeps(path):
    """glibc does not reuse torch's freed buffers, so a temporary one would stay in the process's memory."""
    with find_source(str(path)).open_tensors() as tensors, Allocations() as allocations:
        weights = [tensor.read() for tensor in tensors.values()]
    assert allocations.nbytes == sum(stored(weight).nbytes for weight in weights)


def test_another_dtype_widens_the_weights_and_says_so():
    with pytest.warns(kvfold.SlowKernelWarning, match="packed only on a CPU, in float32"):
        widened = kvfold.load_model(PACKED, dtype="bfloat16")
    assert distance(logits_of(widened).float(), logits_of(kvfold.load_model(PACKED)).numpy()) < 0.05


def test_widened_weights_count_against_free_memory(monkeypatch):
    path = FOLDER / "llama-Q4_1.gguf"
    monkeypatch.setattr("kvfold.models.weights.reader.free_memory", lambda device: path.stat().st_size)
    with pytest.raises(kvfold.InputError, match=r"is free\. Free some, or choose a smaller model\.$"):
        kvfold.load_model(path)


def test_only_a_file_of_floats_can_be_quantised(tmp_path):
    first, again = (logits_of(kvfold.load_model(PLAIN, weights="q8")) for _ in range(2))
    assert torch.equal(first, again)
    assert 0 < distance(first, logits_of(kvfold.load_model(PLAIN)).numpy()) < 0.05
    norm = {"output_norm.weight": (np.zeros(32, np.float32), Type.F32)}
    assert not logits_of(kvfold.load_model(rewritten(PLAIN, tmp_path / "a.gguf", tensors=norm), weights="q8")).any()
    with pytest.raises(kvfold.InputError, match="already quantised"):
        kvfold.load_model(PACKED, weights="q4")


def test_settings_that_short_prompts_do_not_show(tmp_path):
    model = kvfold.load_model(FOLDER / "phi3-F16.gguf")
    assert (model.config.sliding_window, model.config.max_position_embeddings) == (99, 256)
    assert model.config.rope_parameters["short_factor"] == pytest.approx([1.0, 1.1, 1.2, 1.3, 1.4, 1.5])
    sampling = model.generation_config
    assert (sampling.do_sample, sampling.temperature, sampling.top_k, sampling.top_p) == (True, 0.6, 20, 0.95)
    with pytest.warns(UserWarning, match="does not apply .*: attention.novelty"):
        kvfold.load_model(rewritten(PLAIN, tmp_path / "a.gguf", {"llama.attention.novelty": 2}))


@pytest.mark.parametrize(
    ("name", "keys", "expected"),
    [
        ("mistral-BF16", {"block_count": 32}, {"model_type": "mistral", "sliding_window": 4096}),
        ("mistral-BF16", {"block_count": 32, "rope.freq_base": 1e6}, {"model_type": "llama"}),
        ("gemma2-F16", {"block_count": 46}, {"query_pre_attn_scalar": 16}),
        ("gemma3-F16", {"block_count": 62}, {"query_pre_attn_scalar": 16}),
    ],
)
def test_settings_that_no_file_states_follow_from_a_models_size(name, keys, expected):
    header = read_header(find_gguf(str(min(FOLDER.glob(f"{name}*.gguf")))))
    keys = {"feed_forward_length": 14336, "context_length": 32768} | keys
    header.metadata.update({f"{header.metadata['general.architecture']}.{key}": keys[key] for key in keys})
    header.tensors.update({str(layer): header.tensors["output_norm.weight"] for layer in range(62)})
    assert expected.items() <= model_settings(header).items()


def test_commands_take_a_file_and_control_tokens_in_a_message_stay_text(run, tmp_path):
    path, text = FOLDER / "qwen2-F16.gguf", "the<|end|>"
    model, tokenizer = kvfold.load_model(path), kvfold.load_tokenizer(path)
    user, assistant, end = 3, 4, 5
    prompt = [user, *tokenizer.encode(text, split_special_tokens=True), end, assistant]
    ids = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=4)[0, len(prompt) :]
    expected = tokenizer.decode(ids, skip_special_tokens=True)
    assert run("generate", path, "--prompt", text, "--max-new-tokens", 4, "--recipe", "exact")[:2] == (
        0,
        f"{expected}\n",
    )
    (requests := tmp_path / "in.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": text}]}))
    answers, options = tmp_path / "out.jsonl", ("--max-tokens", 4, "--temperature", 0, "--recipe", "exact")
    assert run("batch", path, requests, "--output", answers, *options)[0] == 0
    body = json.loads(answers.read_text())["response"]["body"]
    assert (body["choices"][0]["message"]["content"], body["usage"]["prompt_tokens"]) == (expected, len(prompt))
    status, _, error = run("batch", PACKED, requests, "--output", tmp_path / "other.jsonl", "--memory", "100KiB")
    assert (status, "cannot be read a layer at a time" in error) == (2, True)


def test_the_ways_to_name_a_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "my models").mkdir()
    shutil.copy(PLAIN, path := folder / "Größe-F16.GGUF")
    shutil.copy(PLAIN, blob := tmp_path / "sha256-00")
    (folder / "mmproj-F16.gguf").touch()
    for name in (path, folder, "~/my models/Größe-F16.GGUF", "~/my models:f16"):
        assert find_gguf(str(name)).parts == (str(path),)
    assert find_gguf(str(blob)).parts == (str(blob),)
    shutil.copy(SPLIT[1], folder)
    with pytest.raises(
        kvfold.InputError, match=r"has 2 GGUF files.*Größe-F16.GGUF, mistral-BF16-00001-of-00002.gguf\.$"
    ):
        kvfold.load_model(folder)
    with pytest.raises(kvfold.InputError, match=r"00001-of-00002.gguf'. It is one of the 2 parts"):
        kvfold.load_model(folder / SPLIT[1].name)
    with pytest.raises(kvfold.InputError, match="a model in 2 files"):
        kvfold.load_model(shutil.copy(SPLIT[0], tmp_path / "renamed.gguf"))
    with pytest.raises(kvfold.InputError, match="There is no file"):
        kvfold.load_model("absent.gguf")
    assert find_gguf(str(SPLIT[1])).parts == tuple(map(str, SPLIT))


def test_a_file_on_the_hub_is_downloaded_only_to_be_loaded(tmp_path, monkeypatch):
    files = {"m-Q4_K_M.gguf": PACKED, "m.F16.gguf": PLAIN, "mmproj-m-F16.gguf": PLAIN, "config.json": PLAIN}
    files |= {f"BF16/{path.name}": path for path in SPLIT}
    cached, downloads = tmp_path / "models--some--repo", set()
    (cached / "refs").mkdir(parents=True)
    (cached / "refs/main").write_text("abc")

    def download(repo, file, revision):
        downloads.add(file)
        (path := cached / "snapshots/abc" / file).parent.mkdir(parents=True, exist_ok=True)
        return str(path if path.exists() else shutil.copy(files[file], path))

    def peek(self, path, mode, revision):
        return files[path.removeprefix("some/repo/")].open(mode)

    def offline(repo, revision):
        raise ConnectionError("no network")

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda repo, revision: [*files])
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.HfFileSystem, "open", peek)
    for action in (kvfold.load_model, lambda name: kvfold.plan(name, 100)):
        with pytest.raises(kvfold.InputError, match=r"as in some/repo:m-Q4_K_M.gguf.*00001-of-00002.gguf, m-Q4"):
            action("some/repo")
    with pytest.raises(kvfold.InputError, match="no GGUF file for 'Q4_K'"):
        kvfold.load_model("some/repo:Q4_K")
    assert kvfold.plan("hf.co/some/repo:f16", 100, memory="4GiB").model == "some/repo:m.F16.gguf"
    assert not downloads
    expected = logits_of(kvfold.load_model(SPLIT[0]))
    assert torch.equal(logits_of(kvfold.load_model("some/repo:bf16")), expected)
    assert downloads == {f"BF16/{path.name}" for path in SPLIT}
    monkeypatch.setattr(huggingface_hub, "list_repo_files", offline)
    assert torch.equal(logits_of(kvfold.load_model("some/repo:BF16")), expected)
    with pytest.raises(kvfold.InputError, match="no network"):
        kvfold.load_model("other/repo:BF16")


def patched(data, after, skip, letter, value):
    start = data.index(after) + len(after) + skip
    return data[:start] + (new := struct.pack(f"<{letter}", value)) + data[start + len(new) :]


DAMAGE = {
    "it is empty": lambda data: b"",
    "not a GGUF file": lambda data: b"<!DOCTYPE html>",
    "Git LFS": lambda data: b"version https://git-lfs.github.com/spec/v1\n",
    "format before GGUF": lambda data: b"tjgg" + data[4:],
    "big-endian": lambda data: patched(data, b"GGUF", 0, "I", 3 << 24),
    "version 1 ": lambda data: patched(data, b"GGUF", 0, "I", 1),
    "its header goes on": lambda data: data[:3000],
    "its tensors end at": lambda data: data[:-100],
    "claims 1,099,511,627,776 tensors": lambda data: patched(data, b"GGUF", 4, "Q", 1 << 40),
    "longer than 128 MiB": lambda data: patched(data, b"GGUF", 20, "Q", 1 << 62),
    "tokens claims": lambda data: patched(data, b"tokenizer.ggml.tokens", 8, "Q", 1 << 40),
    "block_count is 4,000,000,000": lambda data: patched(data, b"block_count", 4, "I", 4 * 10**9),
    "head_count is 0": lambda data: patched(data, b"head_count", 4, "I", 0),
    "overlaps": lambda data: patched(data, b"output_norm.weight", 16, "Q", 0),
    "type 200": lambda data: patched(data, b"output_norm.weight", 12, "I", 200),
    "the type I8": lambda data: patched(data, b"output_norm.weight", 12, "I", Type.I8),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_is_refused(message, tmp_path):
    (path := tmp_path / "a.gguf").write_bytes(DAMAGE[message](PLAIN.read_bytes()))
    with pytest.raises(kvfold.Error, match=message):
        kvfold.load_model(path)


ONES = np.ones(16, np.float32), Type.F32
FOREIGN = {
    "LoRA adapter": ({"general.type": "adapter"}, {}),
    "image or audio encoder": ({"general.architecture": "clip"}, {}),
    "architecture 'mamba'": ({"general.architecture": "mamba"}, {}),
    "for embeddings": ({"llama.attention.causal": False}, {}),
    "layers differ in": ({"llama.feed_forward_length": [32, 64]}, {}),
    "only a part of each head": ({"llama.rope.dimension_count": 16}, {}),
    "rotary scaling is 'ntk'": ({"llama.rope.scaling.type": "ntk"}, {}),
    "not Llama 3's": ({}, {"rope_freqs.weight": (np.arange(16, 0, -1, dtype=np.float32), Type.F32)}),
    "such as blk.0.attn_sinks": ({}, {"blk.0.attn_sinks.weight": ONES}),
    "ffn_up.weight is missing": ({}, {"blk.0.ffn_up.weight": None}),
    "output_norm.weight has the shape": ({}, {"output_norm.weight": ONES}),
    "tokenizer is 'rwkv'": ({"tokenizer.ggml.model": "rwkv"}, {}),
    "pre-tokenizer is 'default'": ({"tokenizer.ggml.model": "gpt2"}, {}),
}


@pytest.mark.parametrize("message", FOREIGN)
def test_a_model_that_would_run_wrongly_is_refused(message, tmp_path):
    with pytest.raises(kvfold.Error, match=message):
        kvfold.Engine(rewritten(PLAIN, tmp_path / "a.gguf", *FOREIGN[message]))


@pytest.mark.parametrize("method", ["awq", "gptq", "bitsandbytes", "exl2"])
def test_another_librarys_checkpoint_is_refused_before_its_weights_are_read(method, tmp_path):
    config = build_model("llama").config
    config.quantization_config = {"quant_method": method, "bits": 4, "load_in_4bit": method == "bitsandbytes"}
    config.save_pretrained(tmp_path)
    with pytest.raises(kvfold.UnsupportedModelError, match=f"quantised with {method}, which cannot run here"):
        kvfold.load_model(tmp_path)
