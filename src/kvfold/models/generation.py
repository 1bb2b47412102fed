"""The EOS tokens of a model, by one rule for every way to run it."""

from typing import Any

import numpy as np
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.models.tokenization.reasoning import ReasoningFormat
from kvfold.models.tokenization.templates import ChatTemplate
from kvfold.models.tokenization.vocabulary import special_tokens


def eos_token_ids(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> list[int]:
    """Return the EOS ids of the generation config, the model's config and the tokenizer, and the end of a chat turn.

    Checkpoints often list only some of these, and a reply that runs past one goes on with invented turns.
    """
    ids = _listed(getattr(model, "generation_config", None))
    configured = _listed(model.config) + _listed(model.config.get_text_config(decoder=True))
    special = {} if tokenizer is None else special_tokens(tokenizer)
    if tokenizer is not None and len(tokenizer) <= len(special):  # transformers made it up, for want of its files
        tokenizer, special = None, {}
    # A config may hold only its class's default, which is an ordinary token in another vocabulary.
    ids += [token for token in configured if token in special or (not ids and not special)]
    if tokenizer is not None:
        ids += _listed(tokenizer) + _end_of_turn(tokenizer, special)
    size = len(model.get_input_embeddings().weight)  # type: ignore[arg-type]
    return [token for token in dict.fromkeys(ids or configured) if 0 <= token < size]


def adopt_eos_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase | None) -> None:
    """Makes `model.generate` stop at all of `eos_token_ids`."""
    config: Any = model.generation_config
    if (ids := eos_token_ids(model, tokenizer)) and ids != _listed(config):
        config.eos_token_id = ids[0] if len(ids) == 1 else ids


def _listed(source: object) -> list[int]:
    ids = getattr(source, "eos_token_id", None)
    return [] if ids is None else [int(token) for token in np.ravel(ids)]


def _end_of_turn(tokenizer: PreTrainedTokenizerBase, special: dict[int, str]) -> list[int]:
    after = ChatTemplate(tokenizer).after_reply().lstrip()
    # gpt-oss closes its reasoning with the token that some of its templates put after an answer.
    markers = ReasoningFormat(tokenizer).markers
    closing = [token for token, text in special.items() if text and after.startswith(text) and token not in markers]
    return sorted(closing, key=lambda token: len(special[token]))[-1:]
