"""KVzap's fitted scores, against the stock model's keys and attention weights."""

import pytest
import torch
from compression_support import TEXT
from support import feed, kept_positions, model_pair, tokens

import kvfold
from kvfold import Cache
from kvfold.methods.eviction import kvzap
from kvfold.models.probe import watch

pytestmark = pytest.mark.filterwarnings("ignore:kvzap found no tokenizer")


@pytest.fixture(scope="module")
def calibration():
    return kvfold.calibrate(model_pair("llama")[0], "kvzap", TEXT, context=256)


@torch.no_grad()
def test_the_targets_are_attention_weights_times_the_size_of_the_projected_value():
    (model, stock), text = model_pair("llama"), tokens(1, 40)
    ids, attention = text.repeat(1, 2), stock.model.layers[0].self_attn
    weights = stock(ids, output_attentions=True).attentions[0][0, :, 40:, :40].amax(1)
    values = attention.v_proj(stock.model.layers[0].input_layernorm(stock.model.embed_tokens(text)))[0].view(40, 2, 32)
    outputs = attention.o_proj.weight.T.reshape(4, 32, -1)
    expected = weights * torch.stack([(values[:, head // 2] @ outputs[head]).norm(dim=1) for head in range(4)])
    Cache(model)  # which routes its attention to kvfold
    actual = kvzap._replay_scores(watch(model, 1, input_ids=ids)[0], 40, outputs @ outputs.mT)
    torch.testing.assert_close(actual, expected.view(2, 2, 40).amax(1), atol=1e-4, rtol=1e-3)


@torch.no_grad()
@pytest.mark.parametrize("pieces", [[300], [100, 150, *[1] * 50]])
def test_a_head_keeps_the_tokens_whose_predicted_scores_are_highest(calibration, pieces):
    (model, stock), ids = model_pair("llama"), tokens(1, 300)
    cache = Cache(model, "kvzap(budget=80, recent=10, slack=0)", calibration=calibration)
    feed(model, cache, ids, pieces)
    layer = stock.model.layers[0]
    hidden = layer.input_layernorm(stock.model.embed_tokens(ids))[0]
    fitted = calibration.tensor("kvzap", 0, "map", hidden.device, 129, 2)
    scores = torch.cat([layer.self_attn.k_proj(hidden), layer.self_attn.v_proj(hidden)], 1) @ fitted[:-1]
    for head, kept in enumerate(kept_positions(cache)[0]):
        assert kept[:4] + kept[-10:] == [*range(4), *range(290, 300)]
        # Equal ids tie, so the scores are compared and not the positions.
        best = scores[4:290, head].topk(66).values
        torch.testing.assert_close(scores[kept[4:-10], head].sort(descending=True).values, best, atol=1e-4, rtol=0)


def test_it_evicts_while_decoding_and_goes_on_from_a_file(calibration, tmp_path):
    model = model_pair("llama")[0]
    cache = Cache(model, "kvzap(keep=0.5, recent=16)+adakv+q4", calibration=calibration)
    feed(model, cache, tokens(1, 500), [300, *[1] * 200])
    assert cache.stats().tokens_stored < 150 + 25
    cache.save(tmp_path / "cache")
    loaded = Cache.load(model, tmp_path / "cache", calibration=calibration)
    assert torch.equal(*(feed(model, kv, tokens(1, 30), 1) for kv in (cache, loaded)))


def test_it_says_how_to_calibrate():
    with pytest.raises(kvfold.RecipeError, match="kvfold calibrate"):
        Cache(model_pair("llama")[0], "kvzap(keep=0.5)")
