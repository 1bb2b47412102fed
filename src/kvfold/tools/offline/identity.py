"""Works out what decides a job's answers, without loading its model."""

import torch
import xxhash
from transformers import AutoConfig, PreTrainedTokenizerBase

from kvfold.engine.defaults import APPLIED_SETTINGS
from kvfold.models.identity.digests import digest_json
from kvfold.models.loading import fetch
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.vocabulary import special_tokens
from kvfold.tools.offline.checkpoint import Checkpoint
from kvfold.tools.offline.fingerprint import checkpoint_fingerprint
from kvfold.tools.offline.row_ids import JobIdentity, digest
from kvfold.tools.offline.skeleton import read_generation_config

# Its ids show what the tokenizer adds to a text, and its decoding what it does to a reply.
_PROBE = " It's 12,345.6  Größe , 日本語\tnaïve 🙂 .\n\n7 8"


def identify_job(
    checkpoint: Checkpoint, tokenizer: PreTrainedTokenizerBase, dtype: torch.dtype, recipe: str, calibration: str
) -> JobIdentity:
    model = checkpoint_fingerprint(checkpoint, dtype)
    text = _tokenizer_digest(tokenizer), ChatTemplate(tokenizer).source, _generation_digest(checkpoint.name)
    return JobIdentity(
        dtype=model["dtype"],
        recipe=recipe,
        calibration=calibration,
        model=digest(16, model["weights"], model["configuration"]),
        text=digest(8, *text),
        sampled_weights=checkpoint.sampled_digest(),
    )


def _tokenizer_digest(tokenizer: PreTrainedTokenizerBase) -> str:
    """Covers what the tokenizer does and not its files, which differ each time that it is saved."""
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


def _generation_digest(name: str) -> str:
    generation, config = read_generation_config(name), fetch(AutoConfig, name, "configuration")
    settings = {key: getattr(generation, key, None) for key in (*APPLIED_SETTINGS, "do_sample", "eos_token_id")}
    # The fingerprint leaves out the config's end tokens, since they shape no keys.
    endings = [getattr(part, "eos_token_id", None) for part in (config, config.get_text_config(decoder=True))]
    return digest_json([{key: value for key, value in settings.items() if value is not None}, endings])
