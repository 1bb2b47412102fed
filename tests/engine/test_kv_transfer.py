"""A prompt's cache from one engine to another."""

import pytest
import torch
from serving_support import assert_no_page_has_leaked
from support import build_model, tokens

from kvfold import Engine
from kvfold.engine.kv_transfer import COMMON, KVSender
from kvfold.engine.sampling_params import SamplingParams


def prefilled(engine, ids, on_part=lambda part: None):
    parts, sequence = {}, engine.input_processor.sequence(ids, True, SamplingParams(max_tokens=1))
    sequence.kv_sender = KVSender(lambda part, data: (parts.update({part: data}), on_part(part)))
    engine.submit_sequences([sequence])
    assert sequence.request.result().token_ids == []
    return parts


def decoded(engine, ids, parts):
    sequence = engine.input_processor.sequence(ids, True, SamplingParams(max_tokens=8))
    sequence.incoming, sequence.hit = parts, 0
    engine.submit_sequences([sequence])
    return sequence.request.result().token_ids


@pytest.mark.parametrize(
    ("family", "recipe"),
    [("llama", "exact"), ("llama", "h2o(budget=90)+q4"), ("gemma2", "q4"), ("qwen3_next", "q8"), ("llama", "recall")],
)
def test_the_reply_is_that_of_one_engine(family, recipe):
    model, prompts = build_model(family), [tokens(length).tolist() for length in (300, 2, 300)]
    with Engine(model, recipe, chunk_tokens=200) as alone:
        expected = [alone.submit(prompt, max_tokens=8).result().token_ids for prompt in prompts]
    with Engine(model, recipe, chunk_tokens=200) as prefiller, Engine(model, recipe) as decoder:
        assert [decoded(decoder, prompt, prefilled(prefiller, prompt)) for prompt in prompts] == expected
        assert (decoder.stats().read_tokens, prefiller.stats().generated_tokens) == (3, 0)
        assert_no_page_has_leaked(prefiller)


def test_a_layer_leaves_before_the_next_is_computed():
    model, events = build_model("llama", num_hidden_layers=3), []
    for number, layer in enumerate(model.model.layers):
        layer.register_forward_pre_hook(lambda *_, number=number: events.append(f"layer {number}"))
    with Engine(model) as prefiller:
        events.clear()
        prefilled(prefiller, tokens(300).tolist(), events.append)
    assert events == ["layer 0", 0, "layer 1", 1, "layer 2", 2, COMMON]


def test_q4_moves_under_a_third_of_the_bytes_of_16_bits():
    model, sizes = build_model("llama", torch.bfloat16, head_dim=64), []
    for recipe in ("exact", "q4"):
        with Engine(model, recipe) as prefiller:
            sizes.append(sum(map(len, prefilled(prefiller, tokens(2000).tolist()).values())))
    assert sizes[0] >= 3 * sizes[1]


def test_a_damaged_hand_over_is_read_again():
    model, ids = build_model("llama"), tokens(100).tolist()
    with Engine(model) as prefiller, Engine(model) as decoder:
        parts, expected = prefilled(prefiller, ids), prefiller.submit(ids, max_tokens=8).result().token_ids
        with pytest.warns(RuntimeWarning, match="prefilled again"):
            assert decoded(decoder, ids, parts | {1: parts[1][:-1] + b"?"}) == expected
