"""Reads a model's `config.json`. It imports neither torch nor transformers, which take seconds."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvfold.models.weights.gguf_files import GgufFiles, check_not_only_gguf, find_gguf
from kvfold.utils.errors import InputError, summarize
from kvfold.utils.text import read_text

MOST_LAYERS = 4096

_MOST_BYTES = 8 << 20
_LARGEST = 1 << 30
_DECODERS = "text_config", "llm_config", "language_config"
_ALSO_CALLED = {
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers"),
    "num_attention_heads": ("n_head", "n_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_kv_heads", "multi_query_group_num"),
    "hidden_size": ("n_embd", "n_embed", "d_model"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "block_ff_dim"),
    "max_position_embeddings": ("n_positions", "model_max_length"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "n_shared_experts": ("num_shared_experts",),
    "layer_types": ("layers_block_type",),
    "dtype": ("torch_dtype",),
}
_SHAPE = (
    "num_hidden_layers",
    "num_attention_heads",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
)
_SHAPES = {
    "llama": (32, 32, 4096, 11008, 32000, 2048),
    "mistral": (32, 32, 4096, 14336, 32000, 131072),
    "gemma": (28, 16, 3072, 24576, 256000, 8192),
    "gemma2": (26, 8, 2304, 9216, 256000, 8192),
    "gemma3_text": (26, 8, 2304, 9216, 262208, 131072),
    "qwen2": (32, 32, 4096, 22016, 151936, 32768),
    "qwen3": (32, 32, 4096, 22016, 151936, 32768),
}
_UNTIED = {"tie_word_embeddings": False}
OPTIONAL: dict[str, dict[str, Any]] = {
    "llama": _UNTIED,
    "phi3": _UNTIED,
    "qwen2": _UNTIED,
    "qwen3": _UNTIED | {"head_dim": 128},
    "mixtral": _UNTIED | {"num_key_value_heads": 8},
    "mistral": _UNTIED | {"num_key_value_heads": 8, "sliding_window": 4096},
    "gemma": {"head_dim": 256, "num_key_value_heads": 16},
    "gemma2": {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 4096},
    "gemma3_text": {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 4096},
}


class Config:
    """A decoder's settings under their usual names. A setting that is null counts as missing."""

    def __init__(self, source: str, settings: Mapping[str, Any], packed_bytes: int = 0) -> None:
        self.source, self.settings = source, settings
        self.packed_bytes = packed_bytes
        """The memory that the weights take on a CPU if they are stored in a `WeightFormat`, or else 0."""
        self.family = str(settings.get("model_type", ""))

    def get(self, name: str, default: Any = None) -> Any:
        values = (self.settings.get(alias) for alias in (name, *_ALSO_CALLED.get(name, ())))
        return next((value for value in values if value is not None), default)

    def count(self, name: str, default: int | None = None) -> int:
        """Return a whole-number setting, which must be above 0 unless the default is 0. Raises `InputError` if not."""
        value = self.get(name, default)
        if value is None:
            raise InputError(f"The configuration of {self.source} lacks {name}.")
        least, most = int(default != 0), MOST_LAYERS if name == "num_hidden_layers" else _LARGEST
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
            raise self.error(f"{name} must be a whole number from {least} to {most:,}, not {value!r:.40}")
        return int(value)

    def listed(self, name: str, kind: type = int) -> list[Any] | None:
        value = self.get(name)
        if value is not None and not (isinstance(value, list) and all(isinstance(entry, kind) for entry in value)):
            raise self.error(f"{name} must be a list of {'numbers' if kind is int else 'names'}")
        return value

    def within(self, name: str) -> "Config":
        if not isinstance(inner := self.get(name, {}), dict):
            raise self.error(f"{name} must be an object")
        return Config(self.source, inner)

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        return Config(self.source, {**self.settings, **settings}, self.packed_bytes)

    def error(self, cause: str) -> InputError:
        return InputError(f"In the configuration of {self.source}, {cause}.")


def rope_settings(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    rope = settings.get("rope_parameters") or settings.get("rope_scaling")
    return [rope, *(inner for inner in rope.values() if isinstance(inner, dict))] if isinstance(rope, dict) else []


def scaled_length(length: object, settings: Mapping[str, Any]) -> int | None:
    """Return the context length of a model with this `max_position_embeddings`, after its rotary scaling."""
    if not isinstance(length, int) or length <= 0:
        return None
    ropes = rope_settings(settings)
    # Gemma 3 scales only its global layers, and its length already counts that. Other linear factors come on top.
    is_gemma3 = str(settings.get("model_type")).startswith("gemma3") or "rope_local_base_freq" in settings
    kinds = ("dynamic", "yarn") if is_gemma3 or len(ropes) > 1 else ("linear", "dynamic", "yarn")
    scaled = [
        (rope.get("factor") or 1, rope.get("original_max_position_embeddings") or length)
        for rope in ropes
        if rope.get("rope_type", rope.get("type")) in kinds
    ]
    usable = [
        pair for pair in scaled if all(isinstance(number, int | float) and 0 < number < _LARGEST for number in pair)
    ]
    return int(max([length, *(factor * original for factor, original in usable)]))


def read_config(name: str, revision: str | None = None) -> Config:
    """Read the decoder's configuration from a file, a folder, a hub id or a GGUF file's header."""
    if files := find_gguf(name, revision):
        return _read_gguf(files)
    path = Path(os.path.expanduser(name))  # Path.expanduser raises for an unknown user
    if revision is not None and path.exists():
        raise InputError(f"A revision is for a model on the hub, and {name} is on this machine.")
    if path.is_dir():
        if not (path := path / "config.json").is_file():
            raise InputError(f"{name} is not a model folder: it has no config.json in it.")
    elif not path.exists():
        if not name.strip() or name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".json"):
            raise InputError(f"There is no model folder or configuration '{name}'.")
        path = _download(name, revision)
    text = read_text(path, limit=_MOST_BYTES)
    try:
        settings = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: line {error.lineno}: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or has a number that is too long.") from None
    return decoder_config(name, settings)


def _read_gguf(files: GgufFiles) -> Config:
    from kvfold.models.weights import gguf_config, gguf_header, gguf_types

    header = gguf_header.read_header(files)
    return Config(files.name, gguf_config.model_settings(header), gguf_types.packed_bytes(header))


def defaults_of(family: str, *, is_nested: bool) -> dict[str, Any]:
    """Return what transformers assumes for the settings that a family's `config.json` leaves out.

    Older files leave even the shape out of a nested decoder. Elsewhere a missing shape is a mistake, to be reported.
    """
    shape = dict(zip(_SHAPE, _SHAPES[family], strict=True)) if is_nested and family in _SHAPES else {}
    return shape | OPTIONAL.get(family, {})


def decoder_config(source: str, settings: object) -> Config:
    if not isinstance(settings, dict):
        raise InputError(f"{source} is not a model's configuration, which is a JSON object.")
    outer = Config(source, settings)
    if outer.get("is_encoder_decoder"):
        raise InputError(f"{source} is an encoder-decoder model. kvfold runs decoder-only language models.")
    inner = next((outer.within(name) for name in _DECODERS if outer.get(name)), None)
    if inner is None:
        return Config(source, defaults_of(outer.family, is_nested=False) | settings)
    shared = {name: outer.get(name) for name in ("dtype", "quantization_config", "tie_word_embeddings")}
    inner_settings = {name: value for name, value in inner.settings.items() if value is not None or name not in shared}
    shared = {name: value for name, value in shared.items() if value is not None}
    return Config(
        source, defaults_of(inner.family, is_nested=True) | shared | inner_settings | {"has_other_towers": True}
    )


def _download(name: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download

    check_not_only_gguf(name, revision)
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision))
    except Exception as error:  # the hub client's and its HTTP library's share no narrower base
        cause = summarize(error)
        raise InputError(
            f"Cannot load the configuration of the model '{name}': {cause}. Check the name, the network, and your "
            "access to the model, or give the path of its config.json."
        ) from error
