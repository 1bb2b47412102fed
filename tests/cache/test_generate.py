"""`generate()` and `forward()` against the stock model."""

import pytest
import torch
from support import FAMILIES, assert_same_generation, build_model, feed, generate, left_padded, model_pair, tokens
from transformers import DynamicCache

import kvfold

MODES = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 20, "num_return_sequences": 2},
    "beams": {"num_beams": 3},
    "chunks": {"prefill_chunk_size": 33},
}
LOSSY = ["q8", "q4", "q2", "kivi(group=16, residual=32)"]


@pytest.mark.sampled
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("family", FAMILIES)
def test_exact_gives_the_stock_generation_for_a_padded_batch(family, mode):
    model, stock = model_pair(family)
    ids, mask = left_padded([166, 3, 60])
    output = generate(model, ids, mask, cache=kvfold.Cache(model), **MODES[mode])
    assert_same_generation(output, generate(stock, ids, mask, **MODES[mode]))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
def test_every_kernel_gives_the_stock_logits(family, kernel):
    model, stock = model_pair(family)
    ids, cache = tokens(2, 200), kvfold.Cache(model)
    torch.testing.assert_close(feed(model, cache, ids, [100, 1, 1, 5, 93]), stock(ids).logits, atol=1e-4, rtol=0)
    assert cache.stats().kernel == kernel.name


@pytest.mark.sampled
@pytest.mark.parametrize("recipe", ["exact", "q8"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("family", FAMILIES)
def test_in_16_bits_we_are_as_close_to_float32_as_the_stock_model_is(family, dtype, recipe):
    model, stock = model_pair(family, dtype)
    ids, pieces = tokens(1, 200), [150, 1, 1, 48]
    truth = build_model(family, dtype, "eager").float()(ids).logits
    logits = feed(model, kvfold.Cache(model, recipe), ids, pieces)
    assert logits.dtype == dtype
    allowed = 1.2 * (feed(stock, DynamicCache(), ids, pieces) - truth).std() + (recipe == "q8") * 0.01
    assert (logits - truth).std() < allowed


@pytest.mark.parametrize("head_dim", [8, 32, 40, 64, 80, 96, 128, 256])
def test_head_sizes(head_dim):
    model, stock = model_pair("llama", head_dim=head_dim)
    ids = tokens(1, 220)
    for recipe, tolerance in (("exact", 1e-5), ("q8", 0.01), ("q4", 0.15)):
        logits = feed(model, kvfold.Cache(model, recipe), ids, [200, 1, 19])
        assert (logits - stock(ids).logits)[:, 200:].std() < tolerance * max(1, head_dim / 64)


@pytest.mark.parametrize("family", FAMILIES)
def test_more_bits_come_closer_to_the_stock_logits(family):
    model, stock = model_pair(family)
    ids = tokens(1, 300)
    errors = [
        (feed(model, kvfold.Cache(model, recipe), ids, [280, *[1] * 20]) - stock(ids).logits)[:, 280:].std()
        for recipe in ("exact", "q8", "q4", "q2")
    ]
    assert errors[0] < 1e-5 < errors[1] < 0.01
    assert 5 * errors[1] < errors[2] < errors[3] / 2


@pytest.mark.parametrize("recipe", LOSSY)
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_row_gives_the_same_logits_alone_and_in_a_batch(family, recipe):
    # One layer: in a second, rounding could tip a number into the next code.
    model, _ = model_pair(family, num_hidden_layers=1)
    lengths = [230, 101, 2]
    ids, mask = left_padded(lengths)
    batched = torch.stack(generate(model, ids, mask, cache=kvfold.Cache(model, recipe)).logits)
    for row, length in enumerate(lengths):
        alone = generate(model, ids[row : row + 1, -length:], cache=kvfold.Cache(model, recipe))
        torch.testing.assert_close(batched[:, row], torch.cat(alone.logits), atol=2e-3, rtol=0)


@pytest.mark.parametrize("recipe", LOSSY)
def test_a_beam_has_the_score_of_its_tokens(recipe):
    model, _ = model_pair("llama", num_hidden_layers=1)
    ids, options = tokens(1, 150), {"num_beams": 3, "num_return_sequences": 3, "length_penalty": 0.0}
    beams = generate(model, ids, new=40, cache=kvfold.Cache(model, recipe), output_scores=True, **options)
    for sequence, score in zip(beams.sequences, beams.sequences_scores, strict=True):
        logits = feed(model, kvfold.Cache(model, recipe), sequence[None, :-1], [150, *[1] * 39])[0, 149:]
        assert abs(logits.log_softmax(-1).gather(1, sequence[150:, None]).sum() - score) < 0.01


@pytest.mark.sampled
@pytest.mark.parametrize("drafts", ["lookup", "assistant"])
@pytest.mark.parametrize("family", FAMILIES)
def test_assisted_decoding(family, drafts):
    model, stock = model_pair(family)
    ids = tokens(1, 40).repeat(1, 4)
    options = {"prompt_lookup_num_tokens": 6} if drafts == "lookup" else {"assistant_model": model_pair("llama")[1]}
    cache = kvfold.Cache(model)
    assert_same_generation(generate(model, ids, new=30, cache=cache, **options), generate(stock, ids, new=30))
    assert cache.get_seq_length() == 189


@pytest.mark.parametrize("recipe", LOSSY)
def test_rejected_drafts_leave_no_trace(recipe):
    model, _ = model_pair("mistral", num_hidden_layers=1)
    ids, plain, drafted = tokens(1, 301), kvfold.Cache(model, recipe), kvfold.Cache(model, recipe)
    drafted.activate_past_recording()
    for accepted in ids[:, :300].split(20, dim=1):
        feed(model, plain, accepted, 20)
        feed(model, drafted, torch.cat([accepted, tokens(1, 50, seed=5)], dim=1), 70)
        drafted.crop(-50)
    assert drafted.stats().bytes == plain.stats().bytes
    torch.testing.assert_close(*(feed(model, cache, ids[:, 300:], 1) for cache in (drafted, plain)), atol=2e-3, rtol=0)


@pytest.mark.sampled
@pytest.mark.parametrize("mode", [*MODES, "lookup"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.filterwarnings("ignore:This pass feeds the cached tokens again")
def test_a_later_turn(family, mode):
    model, stock = model_pair(family)
    cache, options = kvfold.Cache(model), MODES.get(mode, {"prompt_lookup_num_tokens": 4})
    history = torch.cat([generate(model, tokens(1, 150), cache=cache).sequences, tokens(1, 40, seed=1)], dim=1)
    assert_same_generation(generate(model, history, cache=cache, **options), generate(stock, history, **options))


@pytest.mark.parametrize("filler", [0, 5])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma3_text"])
def test_a_later_turn_of_a_batch_has_padding_in_the_middle(family, filler):
    # A row whose output ended early has had filler fed to it, which the next turn's mask hides.
    model, stock = model_pair(family, sliding_window=100) if family == "gemma3_text" else model_pair(family)
    (ids, mask), (question, question_mask) = left_padded([30, 9]), left_padded([4, 25], seed=1)
    cache = kvfold.Cache(model)
    output_mask = torch.ones(2, 12, dtype=torch.long)
    output_mask[1, 12 - filler :] = 0
    ids = torch.cat([generate(model, ids, mask, cache=cache).sequences, question], dim=1)
    mask = torch.cat([mask, output_mask, question_mask], dim=1)
    assert_same_generation(generate(model, ids, mask, cache=cache), generate(stock, ids, mask))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@torch.no_grad()
def test_a_later_mask_can_hide_stored_tokens(family):
    model, stock = model_pair(family)
    ids, mask = tokens(2, 100), torch.ones(2, 100, dtype=torch.long)
    mask[0, 2:9] = mask[1, 70:75] = 0
    logits = []
    for network, cache in ((model, kvfold.Cache(model)), (stock, DynamicCache(config=stock.config))):
        network(ids[:, :80], cache=cache)
        steps = [(80, 90), (90, 91), (91, 100)]
        logits.append([network(ids[:, a:b], attention_mask=mask[:, :b], cache=cache).logits for a, b in steps])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=0)


def test_plain_generation_follows_assisted_decoding():
    model, stock = model_pair("gemma2")
    cache = kvfold.Cache(model)
    first = generate(model, tokens(1, 20).repeat(1, 3), cache=cache, prompt_lookup_num_tokens=4).sequences
    history = torch.cat([first, tokens(1, 600)], dim=1)
    assert_same_generation(generate(model, history, cache=cache), generate(stock, history))
    assert not cache.is_recording_past()
