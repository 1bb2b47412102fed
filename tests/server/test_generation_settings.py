"""The library, the commands, the server and batch jobs read a checkpoint's settings by one rule."""

import json
from collections import Counter

import pytest
import torch
import transformers
from serving_support import call, stock_reply
from support import build_model, scripted_model

import kvfold

CHAT = [{"role": "user", "content": "Hello"}]


def every_way(folder, serving, run, tmp_path, length):
    """The greedy reply to CHAT, by each way to run a model."""
    tokenizer, model = transformers.AutoTokenizer.from_pretrained(folder), kvfold.load_model(folder)
    inputs = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_tensors="pt")
    output = model.generate(**inputs, cache=kvfold.Cache(model), max_new_tokens=length)
    texts = {"library": tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)}
    options = "--prompt", "Hello", "--recipe", "exact", "--max-new-tokens", length, "--json"
    texts["command"] = json.loads(run("generate", folder, *options)[1])["text"]
    with serving(model=transformers.AutoModelForCausalLM.from_pretrained(folder)) as served:
        body = call(served.port, "/v1/chat/completions", {"messages": CHAT, "temperature": 0, "max_tokens": length})[1]
        texts["server"] = body["choices"][0]["message"]["content"]
    (requests := tmp_path / "requests.txt").write_text("Hello")
    for name, options in (("batch", {}), ("block schedule", {"micro_batches": 1})):
        kvfold.run_batch(folder, requests, answers := tmp_path / f"{name}.jsonl", max_tokens=length, **options)
        texts[name] = json.loads(answers.read_text())["response"]["body"]["choices"][0]["message"]["content"]
    return texts


def test_the_tokenizers_end_token_ends_a_reply(tokenizer, serving, run, tmp_path):
    model = scripted_model(len(tokenizer), tokenizer.encode("\nParis<|im_end|> invented turns"))
    model.generation_config.eos_token_id = 0
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    assert set(every_way(tmp_path / "model", serving, run, tmp_path, 4).values()) == {"Paris"}


def test_penalties_and_processors_apply_at_temperature_0(tokenizer, serving, run, tmp_path):
    model = build_model("llama", vocab_size=len(tokenizer), tie_word_embeddings=True, initializer_range=0.02)
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, return_dict=False)
    plain = stock_reply(model, prompt, 8)
    model.generation_config.repetition_penalty = 2.0
    model.generation_config.suppress_tokens = (penalised := stock_reply(model, prompt, 8))[2:3]
    assert plain != penalised != (expected := stock_reply(model, prompt, 8))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "model")
    assert set(every_way(tmp_path / "model", serving, run, tmp_path, 8).values()) == {tokenizer.decode(expected)}


@pytest.mark.parametrize(
    ("settings", "sampling", "fields", "candidates"),
    [
        ({}, None, {}, 40),
        ({}, None, {"top_p": 1}, 40),
        ({}, None, {"temperature": 1}, 40),
        ({"do_sample": True, "temperature": 0.9}, None, {}, 40),
        ({"do_sample": False}, None, {"top_p": 1}, 1),
        ({"do_sample": True, "top_k": 3}, None, {}, 3),
        ({"do_sample": True, "top_k": 3}, {"top_k": 5}, {}, 5),
        ({"do_sample": True, "top_k": 3}, {"top_k": 5}, {"top_k": 2}, 2),
        ({"do_sample": False}, None, {}, 1),
    ],
)
def test_the_request_comes_first_then_the_operator_then_the_model(serving, settings, sampling, fields, candidates):
    model = build_model("llama", initializer_range=0.02)
    model.generation_config = transformers.GenerationConfig(**settings)
    with torch.no_grad():
        argmax = model(torch.tensor([[5, 6]])).logits[0, -1].topk(candidates).indices.tolist()
    with serving(model=model, sampling=sampling) as served:
        body = {"prompt": [5, 6], "max_tokens": 1, "n": 128, "seed": 0, "logprobs": 0} | fields
        choices = call(served.port, "/v1/completions", body)[1]["choices"]
        drawn = Counter(round(choice["logprobs"]["token_logprobs"][0], 4) for choice in choices)
    with torch.no_grad():
        least = model(torch.tensor([[5, 6]])).logits[0, -1].log_softmax(0)[argmax[-1]]
    assert min(drawn) >= least - 1e-3
    assert len(drawn) >= 0.75 * candidates


@pytest.mark.parametrize(("family", "expected"), [("gemma3_text", 512), ("llama", 4096)])
def test_gemma_3s_length_already_counts_its_scaling(serving, family, expected):
    rope = {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e4}
    if family == "gemma3_text":
        rope = {"full_attention": rope, "sliding_attention": {"rope_type": "default", "rope_theta": 1e4}}
    model = build_model(family, max_position_embeddings=512, rope_parameters=rope)
    with serving(model=model) as served:
        assert call(served.port, "/v1/models")[1]["data"][0]["max_model_len"] == expected
    assert kvfold.plan(model, 100, memory="8GiB").recipes[0].longest_context == expected


def test_a_request_that_cannot_fit_is_told_a_recipe_that_would():
    model, prompt = build_model("llama"), list(range(2, 100)) * 15
    with (
        kvfold.Engine(model, "f16", kv_memory="600KiB") as engine,
        pytest.raises(kvfold.CacheFullError, match="e q8 w"),
    ):
        engine.submit(prompt, max_tokens=4)
    with kvfold.Engine(model, "q8", kv_memory="600KiB") as engine:
        assert len(engine.submit(prompt, max_tokens=4).result().token_ids) == 4
    with pytest.raises(kvfold.CacheFullError, match="recipe q4 would fit"):
        kvfold.Cache(model, "f16", "300KiB").prefill(prompt, chunk_size=700)
    kvfold.Cache(model, "q4", "300KiB").prefill(prompt, chunk_size=700)


@pytest.mark.parametrize("setting", [{"num_beams": 3}, {"guidance_scale": 3.0}])
def test_a_way_to_decode_that_only_generate_has_is_refused_by_name(save, run, tmp_path, setting):
    (name,), model = setting, build_model("llama")
    model.generation_config.update(**setting)
    with pytest.raises(kvfold.UnsupportedModelError, match=name):
        kvfold.Engine(model)
    folder, prompts = save(model), tmp_path / "prompts.txt"
    prompts.write_text("5 6")
    for command in (["generate", folder, "--prompt", "5"], ["batch", folder, prompts, "--output", tmp_path / "out"]):
        status, output, errors = run(*command)
        assert (status, output, name in errors) == (2, "", True)


def test_an_open_engine_follows_edits_of_the_generation_config():
    model = build_model("llama")
    with kvfold.Engine(model, kv_memory="4MiB") as engine:
        (before,) = engine.generate([[5, 6, 7]], max_tokens=8, temperature=0)
        model.generation_config.eos_token_id = before.token_ids[0]
        (after,) = engine.generate([[5, 6, 7]], max_tokens=8, temperature=0)
    assert (len(before.token_ids), after.token_ids) == (8, before.token_ids[:1])
