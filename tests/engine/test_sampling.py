"""The sampler against transformers' processors, and the detokenizer against decoding everything at once."""

from collections import Counter

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers

from kvfold.engine.detokenizer import Detokenizer
from kvfold.engine.sampler import Sampler
from kvfold.engine.sampling_params import SamplingParams
from kvfold.server.token_bytes import TokenBytes


@pytest.mark.parametrize(
    "options", [{}, {"top_k": 5}, {"top_p": 0.7}, {"top_p": 0.97}, {"top_k": 9, "top_p": 0.6}, {"min_p": 0.1}]
)
def test_draws_follow_transformers_distribution(options):
    logits, warpers = 1.5 * torch.randn(400), [transformers.TemperatureLogitsWarper(0.8)]
    kinds = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    warpers += [getattr(transformers, kinds[name])(value) for name, value in options.items()]
    expected = transformers.LogitsProcessorList(warpers)(None, logits[None])[0].softmax(0)
    sampler = Sampler(SamplingParams(temperature=0.8, seed=0, **options), [], [])
    counts = Counter(sampler.choose(logits, -1) for _ in range(3000))
    frequencies = torch.tensor([counts[token] / 3000 for token in range(400)])
    assert not frequencies[expected == 0].any()
    assert ((frequencies - expected).abs() <= 4.5 * (expected / 3000).sqrt() + 1e-3).all()


def test_penalties_follow_their_definitions():
    logits, prompt, reply = torch.randn(12), [1, 2, 2], []
    options = SamplingParams(presence_penalty=0.3, frequency_penalty=0.2, repetition_penalty=1.3, logit_bias={4: 0.7})
    sampler = Sampler(options, prompt, [])
    for _ in range(30):
        scores = transformers.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([prompt + reply]), logits[None])[0]
        scores = [scores[i] - 0.2 * reply.count(i) - 0.3 * (i in reply) + 0.7 * (i == 4) for i in range(12)]
        reply.append(sampler.choose(logits, int(logits.argmax())))
        assert reply[-1] == scores.index(max(scores))
    assert len(set(reply)) > 3


@pytest.fixture(scope="module", params=["bytes", "pieces"])
def any_tokenizer(request, tokenizer):
    """The second is like Llama 2's: it drops a text's first space, and falls back to bytes."""
    if request.param == "bytes":
        return tokenizer
    vocabulary = ["▁", "a", "b", "▁a", "ab", *(f"<0x{byte:02X}>" for byte in range(256))]
    backend = Tokenizer(
        models.BPE({t: i for i, t in enumerate(vocabulary)}, [("▁", "a"), ("a", "b")], byte_fallback=True)
    )
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend)


letters = "ab \n.é語🦜"


@given(
    st.text(letters, min_size=1, max_size=6),
    st.text(letters, max_size=25),
    st.lists(st.text(letters, min_size=1, max_size=3), max_size=3),
)
def test_a_stream_has_whole_characters_and_nothing_of_a_stop(any_tokenizer, prompt, reply, stops):
    before, ids = (any_tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply))
    whole = any_tokenizer.decode(before + ids)[len(prompt) :]
    assert b"".join(map(TokenBytes(any_tokenizer).bytes_of, ids)).decode() == whole
    text, emitted = Detokenizer(any_tokenizer, before, stops), ""
    for count, token in enumerate(ids, 1):
        emitted += text.add(token)
        if text.has_stopped:
            whole = b"".join(map(TokenBytes(any_tokenizer).bytes_of, ids[:count])).decode(errors="ignore")
            break
    emitted += text.end()
    assert emitted == whole[: min((whole.index(stop) for stop in stops if stop in whole), default=None)]
    assert text.has_stopped == any(stop in whole for stop in stops)


def test_a_reply_that_ends_inside_a_character_says_so_once(tokenizer):
    text, ids = Detokenizer(tokenizer, [], []), tokenizer.encode("a🦜")
    assert "".join(text.add(token) for token in ids[:-1]) == "a"
    assert text.end() == "\N{REPLACEMENT CHARACTER}"
