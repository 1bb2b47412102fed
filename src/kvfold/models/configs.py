"""Reads a model's `config.json`. It imports neither torch nor transformers, which take seconds."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kvfold.models.families import defaults_of
from kvfold.utils.errors import InputError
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


class Config:
    """A decoder's settings under their usual names. One that is null counts as missing."""

    def __init__(self, source: str, settings: Mapping[str, Any]) -> None:
        self.source, self.settings = source, settings
        self.family = str(settings.get("model_type", ""))

    def get(self, name: str, default: Any = None) -> Any:
        found = (self.settings.get(own) for own in (name, *_ALSO_CALLED.get(name, ())))
        return next((own for own in found if own is not None), default)

    def count(self, name: str, default: int | None = None) -> int:
        """Above 0, unless the default is 0."""
        value = self.get(name, default)
        if value is None:
            raise InputError(f"The configuration of {self.source} lacks {name}.")
        least, most = int(default != 0), MOST_LAYERS if name == "num_hidden_layers" else _LARGEST
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
            raise self.error(f"{name} must be a whole number from {least} to {most:,}, not {value!r:.40}")
        return int(value)

    def listed(self, name: str, kind: type = int) -> list[Any] | None:
        value = self.get(name)
        if value is not None and not (isinstance(value, list) and all(isinstance(own, kind) for own in value)):
            raise self.error(f"{name} must be a list of {'numbers' if kind is int else 'names'}")
        return value

    def within(self, name: str) -> "Config":
        if not isinstance(inner := self.get(name, {}), dict):
            raise self.error(f"{name} must be an object")
        return Config(self.source, inner)

    def updated(self, settings: Mapping[str, Any]) -> "Config":
        return Config(self.source, {**self.settings, **settings})

    def error(self, cause: str) -> InputError:
        return InputError(f"In the configuration of {self.source}, {cause}.")


def rope_settings(settings: Mapping[str, Any]) -> list[dict[str, Any]]:
    own = settings.get("rope_parameters") or settings.get("rope_scaling")
    return [own, *(inner for inner in own.values() if isinstance(inner, dict))] if isinstance(own, dict) else []


def scaled_length(length: object, settings: Mapping[str, Any]) -> int | None:
    """How many positions a model of `max_position_embeddings` is made for, with its rotary scaling."""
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
    usable = [pair for pair in scaled if all(isinstance(own, int | float) and 0 < own < _LARGEST for own in pair)]
    return int(max([length, *(factor * original for factor, original in usable)]))


def read_config(name: str) -> Config:
    """From a file, a folder or a hub id."""
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path := path / "config.json").is_file():
            raise InputError(f"{name} is not a model folder: it has no config.json in it.")
    elif not path.exists():
        if not name.strip() or name.startswith(("/", ".", "~")) or name.count("/") > 1 or name.endswith(".json"):
            raise InputError(f"There is no model folder or configuration '{name}'.")
        path = _download(name)
    text = read_text(path, limit=_MOST_BYTES)
    try:
        settings = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path} is not JSON: line {error.lineno}: {error.msg}.") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path} is nested too deeply, or has a number that is too long.") from None
    return decoder_config(name, settings)


def decoder_config(source: str, settings: object) -> Config:
    if not isinstance(settings, dict):
        raise InputError(f"{source} is not a model's configuration, which is a JSON object.")
    whole = Config(source, settings)
    if whole.get("is_encoder_decoder"):
        raise InputError(f"{source} is an encoder-decoder model. kvfold runs decoder-only language models.")
    inner = next((whole.within(name) for name in _DECODERS if whole.get(name)), None)
    if inner is None:
        return Config(source, defaults_of(whole.family, is_nested=False) | settings)
    shared = {name: whole.get(name) for name in ("dtype", "quantization_config", "tie_word_embeddings")}
    own = {name: value for name, value in inner.settings.items() if value is not None or name not in shared}
    shared = {name: value for name, value in shared.items() if value is not None}
    return Config(source, defaults_of(inner.family, is_nested=True) | shared | own | {"has_other_towers": True})


def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub client's and its HTTP library's share no narrower base
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise InputError(
            f"Cannot load the configuration of the model '{name}': {cause}. Check the name, the network, and your "
            "access to the model, or give the path of its config.json."
        ) from error
