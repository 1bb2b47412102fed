"""Identifies the model, tokenizer and settings that decide a job's results, without loading the model."""

import functools
import hashlib
from pathlib import Path

import torch
import xxhash
from transformers import PreTrainedTokenizerBase

from kvfold.engine.generation_config import APPLIED_SETTINGS
from kvfold.models.identity.digests import digest_json, digest_tensor
from kvfold.models.identity.fingerprint import configuration_of, weights_fingerprint
from kvfold.models.loading import find_source
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.vocabulary import special_tokens
from kvfold.models.weights.formats import WeightScheme
from kvfold.tools.offline.checkpoint import Checkpoint, Weight
from kvfold.tools.offline.row_ids import WEIGHTS_FILE, JobIdentity, digest
from kvfold.tools.offline.skeleton import build_skeleton, locate
from kvfold.utils.errors import UnsupportedModelError
from kvfold.utils.notes import remembered, stamp_of

# Encoding and decoding this text shows what the tokenizer adds to a prompt, and how it renders an output.
_PROBE = " It's 12,345.6  Größe , 日本語\tnaïve 🙂 .\n\n7 8"

_Source = Weight | str
"""Where a tensor's bytes lie, or their digest."""
_Entries = dict[str, tuple[torch.dtype, tuple[int, ...], _Source]]


def identify_job(
    checkpoint: Checkpoint,
    tokenizer: PreTrainedTokenizerBase,
    dtype: torch.dtype,
    recipe: str,
    calibration: str,
    weights: WeightScheme | Path | None,
) -> JobIdentity:
    model = checkpoint_fingerprint(checkpoint, dtype)
    text = _tokenizer_digest(tokenizer), ChatTemplate(tokenizer).source, _generation_digest(checkpoint)
    return JobIdentity(
        dtype=model["dtype"],
        recipe=recipe,
        calibration=calibration,
        model=digest(16, model["weights"], model["configuration"]),
        text=digest(8, *text),
        sampled_weights=checkpoint.sampled_digest(),
        weights=_weights_tag(weights),
    )


def _weights_tag(weights: WeightScheme | Path | None) -> str:
    if not isinstance(weights, Path):
        return weights.name if weights else ""
    with weights.open("rb") as file:
        return WEIGHTS_FILE + hashlib.file_digest(file, "sha256").hexdigest()[:12]


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash what the tokenizer does, and not its files, which differ each time that it is saved."""
    state = xxhash.xxh3_128()
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        for part in (backend.normalizer, backend.pre_tokenizer, backend.model):
            state.update(b"" if part is None else part.__getstate__())
        added = {token: text.content for token, text in backend.get_added_tokens_decoder().items()}
    else:
        added = {token: text for text, token in tokenizer.get_vocab().items()}
    ids = tokenizer.encode(_PROBE)
    named = [getattr(tokenizer, f"{name}_token_id", None) for name in ("bos", "eos")]
    return digest_json([state.hexdigest(), added, special_tokens(tokenizer), named, ids, tokenizer.decode(ids)])


def _generation_digest(checkpoint: Checkpoint) -> str:
    source = find_source(checkpoint.name, checkpoint.revision)
    generation, config = source.generation_config(), source.config
    settings = {key: getattr(generation, key, None) for key in (*APPLIED_SETTINGS, "do_sample", "eos_token_id")}
    # The fingerprint leaves out the config's end tokens, since they shape no keys.
    endings = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config(decoder=True))]
    return digest_json([{key: value for key, value in settings.items() if value is not None}, endings])


def checkpoint_fingerprint(checkpoint: Checkpoint, dtype: torch.dtype) -> dict[str, str]:
    """Hash the config and every byte of the weights, a megabyte at a time.

    The result equals the fingerprint of the model loaded in `dtype`. Where loading would compute the weights, as it
    does from quantised ones, the tensors are hashed as they are stored.
    """
    entries: _Entries = {}
    try:
        model = build_skeleton(checkpoint, dtype)
        located, configuration = locate(model, checkpoint), configuration_of(model)
        for name, tensor in model.state_dict().items():
            entries[name] = tensor.dtype, tuple(tensor.shape), located.get(name) or digest_tensor(tensor) or ""
    except UnsupportedModelError:
        settings = find_source(checkpoint.name, checkpoint.revision).config.to_diff_dict()
        configuration = digest_json({**settings, "transformers_version": None})
        entries = {
            f"{name}:{stored.dtype}": (torch.uint8, stored.shape, Weight((stored.as_bytes(),), (stored.nbytes,)))
            for name, stored in checkpoint.tensors.items()
        }
    name = str(dtype).removeprefix("torch.")
    return {"weights": _remembered_weights(checkpoint, entries), "configuration": configuration, "dtype": name}


def _remembered_weights(checkpoint: Checkpoint, entries: _Entries) -> str:
    stamps = {file: stamp_of(status) for file, status in checkpoint.stamps.items()}

    def place(source: _Source) -> object:
        return source if isinstance(source, str) else [[stamps[part.file], part.offset] for part in source.parts]

    def compute() -> str:
        result = _hashed_weights(checkpoint, entries)
        checkpoint.check_unchanged()
        return result

    key = digest_json({name: [dtype, shape, place(source)] for name, (dtype, shape, source) in entries.items()})
    return remembered("checkpoint-fingerprints-v1", key, compute, checkpoint.stamps.values())


def _hashed_weights(checkpoint: Checkpoint, entries: _Entries) -> str:
    @functools.cache  # tied names are read once
    def digest(source: _Source, dtype: torch.dtype) -> str:
        if isinstance(source, str):
            return source
        state = xxhash.xxh3_128()
        for chunk in checkpoint.chunks(source):
            state.update(chunk.to(dtype).view(torch.uint8).numpy().data)
        return state.hexdigest()

    return weights_fingerprint(
        {name: (dtype, shape, digest(source, dtype)) for name, (dtype, shape, source) in entries.items()}
    )
