"""What the cache alone gains over transformers' `DynamicCache`: both sides have the same float32 weights."""

import torch
import transformers

from benchmarks.record import SMALL, Inputs, Json, Record
from benchmarks.study import STEPS, Study, step_ms, take_turns
from benchmarks.tables import table
from kvfold import Cache, Recipe
from kvfold.tools.evaluation.bench import STOCK, timed_pass
from kvfold.tools.evaluation.shared import SharedPrefill

RECIPES = "exact", "q4", "recall", "snapkv(keep=0.25)+adakv", "mixed", "kvquant", "zipcache", "gear", "turboquant"
CONTEXT, LATENT_CONTEXT = 7680, 2048


def steps(study: Study, context: int, recipes: tuple[str, ...]) -> Json:
    modules, native = (transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32") for _ in range(2))
    modules.model.norm.register_forward_hook(lambda *_: None)  # a hook turns the native decoder off
    prompt, first, following = torch.tensor([study.ids[: context + 1 + STEPS]]).split([context, 1, STEPS], dim=1)
    recording, stock = SharedPrefill(study.model, study.tokenizer).record(prompt), transformers.DynamicCache()
    for layer, tokens in recording.layers.items():
        stock.update(tokens.keys[:, 0], tokens.values[:, 0], layer)
    contenders = {STOCK: (transformers.AutoModelForCausalLM.from_pretrained(SMALL, dtype="float32"), stock)}
    for decoder, model in ("transformers", modules), ("native", native):
        shared = SharedPrefill(model, study.tokenizer, None, study.calibration(recipes))
        contenders |= {f"{name}, {decoder}": (model, shared.fill(Recipe.parse(name), recording)) for name in recipes}
    for name, (model, cache) in contenders.items():
        timed_pass(model, first, cache)  # builds what a prompt's pass would have
        assert name == STOCK or name.endswith(cache.stats().decoder)
    return {name: result["turn_s"] for name, result in take_turns(contenders, following).items()}


def latent_steps() -> Json:
    """Two layers of DeepSeek-V2-Lite's attention, with random weights and small feed-forward layers."""
    attention = {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "q_lora_rank": None}
    attention |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "max_position_embeddings": 16384}
    others = {"hidden_size": 2048, "intermediate_size": 2048, "num_hidden_layers": 2, "first_k_dense_replace": 2}
    torch.manual_seed(0)
    config = transformers.DeepseekV2Config(vocab_size=1000, **attention, **others)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    prompt, following = torch.randint(1000, (1, LATENT_CONTEXT + STEPS)).split([LATENT_CONTEXT, STEPS], dim=1)
    contenders = {STOCK: (model, transformers.DynamicCache()), "exact": (model, Cache(model))}
    for _, cache in contenders.values():
        timed_pass(model, prompt, cache)
    return {name: result["turn_s"] for name, result in take_turns(contenders, following).items()}


def measure(record: Record, inputs: Inputs) -> None:
    study = Study(SMALL, inputs)
    record.keep(str(CONTEXT), steps, study, CONTEXT, RECIPES)
    record.keep("128", steps, study, 128, ("q4",))
    record.keep("latent", latent_steps)


def tables(measured: Json) -> dict[str, str]:
    rows = []
    for context, recipes in (CONTEXT, RECIPES), (128, ("q4",)):
        times = {name: step_ms(turns) for name, turns in measured[str(context)].items()}
        for name in recipes:
            speeds = (f"{times[STOCK] / times[f'{name}, {decoder}']:.2f}x" for decoder in ("transformers", "native"))
            rows.append([f"`{name}`", f"{context:,}", f"{times[STOCK]:.1f}", *speeds])
    header = "Recipe", "Tokens", "Stock step, ms", "Speed on transformers' modules", "With the native decoder"
    stock, ours = (step_ms(measured["latent"][name]) for name in (STOCK, "exact"))
    latent = (
        f"After {LATENT_CONTEXT:,} tokens, a step takes {ours:.1f} ms with `exact`, and {stock:.1f} ms with `{STOCK}`."
    )
    return {"stock": table(header, rows), "latent": latent}
