"""Writes tests/fixtures/gguf: tiny random models as llama.cpp's converter and quantiser write them.

With each file it records llama.cpp's token ids and logits and, unless it is quantised, the stock model's logits.
A file that is already there is kept. The argument is the folder of llama.cpp's environment, by default build/llama.
"""

import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers
import torch
import transformers

ROOT = Path(__file__).parents[2]
PEER = Path(sys.argv[1]) if sys.argv[1:] else ROOT / "build/llama"
FIXTURES = ROOT / "tests/fixtures/gguf"
sys.path[:0] = [str(PEER / "source"), str(PEER / "source/gguf-py")]
import conversion  # noqa: E402
import gguf  # noqa: E402
import sentencepiece  # noqa: E402

VOCABULARY = 320
IDS = np.random.default_rng(0).integers(VOCABULARY, size=24).tolist()
KEPT_POSITIONS = 3
USER, ASSISTANT = "<\uff5cUser\uff5c>", "<|assistant|>"  # DeepSeek's bars are not in the byte-level alphabet
TEXTS = ["The License is 12345 words.", "the   Work\n\nGröße 日本語 🙂", f"you're the<think>{USER}{ASSISTANT}"]
TEXTS += [f"{USER}\n the<|end|>of"]
TEMPLATE = f"{{% for m in messages %}}{USER}{{{{ m.content }}}}<|end|>{{% endfor %}}{ASSISTANT}"
CORPUS = [*(ROOT / "LICENSE").read_text().splitlines(), *["12345 123 345"] * 200]
COMMON = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "initializer_range": 0.2}
COMMON |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
COMMON |= {"vocab_size": VOCABULARY, "tie_word_embeddings": True, "pad_token_id": None}
COMMON |= {"bos_token_id": 1, "eos_token_id": 2}
WIDE = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
WIDE |= {"initializer_range": 0.07}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "partial_rotary_factor": 0.75}
LONGROPE |= {"short_factor": [1.0, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 8}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1000.0, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
}
SOFT_CAPS = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GRANITE4 = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 32, "mamba_n_heads": 2}
GRANITE4 |= {"layer_types": ["attention"], "position_embedding_type": "rope"}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3_EXPERTS = EXPERTS | {"intermediate_size": 96, "moe_intermediate_size": 32, "norm_topk_prob": True}
MODELS = {
    "llama-Q4_K_M": ("llama", WIDE),
    "llama-Q8_0": ("llama", {"attention_bias": True, "tie_word_embeddings": False}),
    "llama-Q4_0": ("llama", {"hidden_size": 64}),
    "narrow-Q4_K_M": ("llama", {}),  # whose rows are too short for K-types, so it has Q5_0
    "llama-Q4_1": ("llama", {}),
    "llama3-F16": ("llama", {"rope_parameters": LLAMA3, "head_dim": 32}),
    "mistral-BF16": ("mistral", {"sliding_window": None}),
    "qwen2-F16": ("qwen2", {"rope_parameters": YARN}),
    "qwen3-F16": ("qwen3", {"head_dim": 32}),
    "phi3-F16": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 16, "sliding_window": 99}),
    "gemma2-F16": ("gemma2", GEMMA | SOFT_CAPS | {"num_hidden_layers": 2}),
    "gemma3-F16": ("gemma3_text", GEMMA | {"num_hidden_layers": 6, "rope_parameters": GEMMA3_ROPE}),
    "granite-F16": ("granite", GRANITE),
    "granite4-F16": ("granitemoehybrid", GRANITE | GRANITE4),
    "smollm3-F16": ("smollm3", {"num_hidden_layers": 4}),
    "mixtral-Q8_0": ("mixtral", EXPERTS),
    "qwen3moe-F16": ("qwen3_moe", QWEN3_EXPERTS),
    "fused-F16": ("llama", {"attention_bias": True}),
}
OPTIONS = {"fused-F16": {"fuse_qkv": True}, "mistral-BF16": {"split_max_tensors": 6}}
BYTE_LEVEL = {"qwen2": "qwen2", "qwen3_moe": "qwen2", "smollm3": "smaug-bpe"}
BYTE_LEVEL |= {"granite": "refact", "granitemoehybrid": "dbrx"}
"""The pre-tokenizer's name, which the converter finds only for a real vocabulary."""


def save_sentencepiece(folder: Path) -> None:
    options = {"vocab_size": VOCABULARY, "model_type": "bpe", "byte_fallback": True, "character_coverage": 0.98}
    options |= {"control_symbols": [USER, ASSISTANT, "<|end|>", "<|endoftext|>"], "user_defined_symbols": ["<think>"]}
    options |= {"minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=(data := io.BytesIO()), **options
    )
    (folder / "tokenizer.model").write_bytes(data.getvalue())
    settings = {"tokenizer_class": "LlamaTokenizer", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def save_byte_level(folder: Path) -> None:
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<pad>", "<s>", "<|endoftext|>", USER, ASSISTANT, "<|end|>"]
    trained.train_from_iterator(CORPUS, VOCABULARY - 1, special_tokens=special, show_progress=False)
    trained.add_tokens(["<think>"])
    backend = tokenizers.Tokenizer.from_str(trained.to_str())
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def convert(name: str, folder: Path, target: Path) -> np.ndarray:
    """Write a model with 16-bit values to `target`, and return its logits."""
    (family, settings), is_bfloat16 = MODELS[name], name.endswith("BF16")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(COMMON | settings)))
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for weight in model.requires_grad_(False).parameters():
        noise = 0.2 * torch.randn_like(weight) if weight.ndim == 1 else 0
        weight.copy_((weight + noise).to(torch.bfloat16 if is_bfloat16 else torch.float16))
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20, top_p=0.95)
    model.save_pretrained(folder)
    if family == "granitemoehybrid":  # the converter knows only the name that IBM's own files have
        (path := folder / "config.json").write_text(path.read_text().replace("full_attention", "attention"))
    (save_byte_level if family in BYTE_LEVEL else save_sentencepiece)(folder)
    kind = gguf.LlamaFileType.MOSTLY_BF16 if is_bfloat16 else gguf.LlamaFileType.MOSTLY_F16
    converter_class = conversion.get_model_class(type(model).__name__)
    converter = converter_class(folder, kind, target, model_name=name, **OPTIONS.get(name, {}))
    converter.get_vocab_base_pre = lambda tokenizer: BYTE_LEVEL[family]
    converter.write()
    return model(torch.tensor([IDS])).logits[0, -KEPT_POSITIONS:].numpy()


def record(name: str, folder: Path) -> None:
    kind, target = name.partition("-")[2], FIXTURES / f"{name}.gguf"
    unquantized = target if kind.endswith("F16") else folder / "16.gguf"
    stock = convert(name, folder, unquantized)
    first = min(FIXTURES.glob(f"{name}*.gguf"), default=target)
    job = {"path": str(first), "source": str(unquantized), "kind": kind, "ids": IDS, "texts": TEXTS}
    job |= {"embedding": "Q5_K"} if name == "llama-Q4_K_M" else {}  # so that one file has all three K-types
    command = PEER / "bin/python", Path(__file__).with_name("run_fixture.py"), json.dumps(job)
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    logits = {"llama_cpp": np.float16(result["logits"][-KEPT_POSITIONS:])}
    logits |= {"stock": stock} if unquantized == target else {}
    about = {"ids": IDS, "tokens": dict(zip(TEXTS, result["tokens"], strict=True)), "endings": result["endings"]}
    np.savez_compressed(FIXTURES / f"{name}.npz", about=json.dumps(about), **logits)


FIXTURES.mkdir(exist_ok=True)
transformers.logging.disable_progress_bar()
for name in MODELS:
    if not (FIXTURES / f"{name}.npz").exists():
        with tempfile.TemporaryDirectory() as scratch:
            record(name, Path(scratch))
