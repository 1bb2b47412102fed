"""The plug-ins under examples/ through the server, against the stock model with the same rounding or mask."""

import pytest
import torch
from plugin_support import CASES, PLUGINS
from support import build_model, tokens


@pytest.mark.parametrize(("recipe", "oracle", "tolerance"), CASES)
def test_a_completion_has_the_oracles_logprobs(serving, tokenizer, monkeypatch, recipe, oracle, tolerance):
    monkeypatch.setenv("KVFOLD_PLUGINS", ",".join(map(str, PLUGINS)))
    settings = {"vocab_size": len(tokenizer), "num_hidden_layers": 3}
    model, stock = build_model("llama", **settings), build_model("llama", attention="eager", **settings)
    ids, request = tokens(1, 201), {"model": "tiny", "max_tokens": 4, "temperature": 0, "logprobs": 0}
    with serving(recipe, model, chunk_tokens=256) as served:
        first, again = (served.client.completions.create(prompt=ids[0].tolist(), **request) for _ in range(2))
    # An engine prefills all of a lossy recipe's prompt but the last token, which it decodes.
    expected, unchanged = [], []
    for _ in range(4):
        logprob, token = oracle(stock, ids, 200)[-1].log_softmax(-1).max(0)
        expected.append(float(logprob))
        unchanged.append(stock(ids, logits_to_keep=1).logits[0, -1].log_softmax(-1)[token].item())
        ids = torch.cat([ids, token.view(1, 1)], dim=1)
    for completion in (first, again):
        assert completion.choices[0].text == tokenizer.decode(ids[0, 201:])
        assert completion.choices[0].logprobs.token_logprobs == pytest.approx(expected, abs=tolerance)
    assert expected != pytest.approx(unchanged, abs=3 * tolerance)
    assert again.usage.prompt_tokens_details.cached_tokens == 200
