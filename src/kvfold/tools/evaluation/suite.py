"""Runs the tasks of `kvfold eval`, always with the full cache beside the recipes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from kvfold.engine.generation_config import check_decoding
from kvfold.methods.calibration.file import Calibrated
from kvfold.methods.recipe import Recipe
from kvfold.models.loading import ModelLoader
from kvfold.models.probe import context_length
from kvfold.models.tokenization.prompts import Prompts
from kvfold.models.weights.formats import weights_name
from kvfold.models.weights.quantized import is_quantized
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.tools.evaluation.answers import check_documents, measure_answers
from kvfold.tools.evaluation.bench import check_memory, compare, contenders_for, passage_ids
from kvfold.tools.evaluation.fidelity import measure_fidelity
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.questions import Question
from kvfold.tools.evaluation.recall import check_recall_fits, measure_recall
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.tools.evaluation.verdict import Row, Verdict, verdict_on, with_weights
from kvfold.tools.evaluation.weights_loss import LosslessBaseline, WeightsLoss
from kvfold.tools.preflight import check_comparison_fits

FULL = "full cache"
_TIMED_STEPS = 32


@dataclass(frozen=True)
class EvaluationConfig:
    context: int
    steps: int
    samples: int
    seed: int = 0
    question_visible: bool = False
    qa_truncate: bool = False


@dataclass(frozen=True)
class Evaluation:
    model: str
    weights: str
    dtype: str
    machine: str
    settings: EvaluationConfig
    weights_loss: WeightsLoss | None
    """Against the lossless model, if the weights are quantised. The results' losses come on top of it."""
    results: list[Row]
    verdict: Verdict


def evaluate(
    loader: ModelLoader,
    recipes: list[Recipe],
    *,
    text: str,
    questions: list[Question],
    tasks: Collection[str],
    settings: EvaluationConfig,
    spill_dirs: SpillDirs = None,
    calibration: Calibrated = None,
    on_progress: Callable[[int, int], None] = lambda done, total: None,
) -> Evaluation:
    recipes, config, tokenizer = list(dict.fromkeys(recipes)), loader.source.config, loader.tokenizer
    context, steps = settings.context, settings.steps
    check_comparison_fits(loader, recipes, context + steps + 1)
    ids = passage_ids(config, tokenizer, text, settings.samples, context + steps + 1).to(loader.device)
    if "qa" in tasks:
        prompts = Prompts(config.get_text_config(decoder=True).vocab_size, tokenizer, None)
        check_documents(prompts, questions, context_length(config), may_cut=settings.qa_truncate)
    baseline = LosslessBaseline(loader, ids, steps) if loader.weights else None
    model = loader.load()
    contenders, full = contenders_for(model, recipes, spill_dirs, calibration), Recipe()
    with_full = list(dict.fromkeys([full, *recipes]))
    shared = SharedPrefill(model, tokenizer, spill_dirs, calibration)
    check_memory(contenders, model, ids[:1])
    if "qa" in tasks:
        check_decoding(model.generation_config)
    if "recall" in tasks:
        check_recall_fits(shared, ids[:, :context])
    weights_loss = baseline.loss_of(model) if baseline else None
    del baseline

    # Roughly how long each task takes.
    costs = {
        "speed": 2.0 * settings.samples,
        "fidelity": settings.samples,
        "recall": 4.0 * settings.samples,
        "qa": len(questions) / 2,
    }
    costs = {task: cost for task, cost in costs.items() if task == "speed" or task in tasks}
    done = dict.fromkeys(costs, 0.0)

    def advancer(task: str) -> Callable[[float], None]:
        def advance(share: float) -> None:
            done[task] += share
            on_progress(
                min(int(1000 * sum(done[name] * costs[name] for name in done) / sum(costs.values())), 999), 1000
            )

        return advance

    runs = []
    for passage in ids[:, : context + min(steps, _TIMED_STEPS)].split(1):
        runs.append(compare(model, contenders, passage, steps=passage.shape[1] - context, repeats=1))
        advancer("speed")(1 / len(ids))
    fidelity, noise = {}, 0.0
    if "fidelity" in tasks:
        # Integer products round their inputs, which magnifies any change to the cache. f16 shows by how much.
        controls = [Recipe.parse("f16")] * is_quantized(model)
        fidelity = measure_fidelity(shared, list(dict.fromkeys(with_full + controls)), ids, steps, advancer("fidelity"))
        noise = sum(fidelity[control].kl.mean for control in controls)
    recall = (
        measure_recall(shared, with_full, ids[:, :context], settings.seed, advancer("recall"))
        if "recall" in tasks
        else {}
    )
    answers = {}
    if "qa" in tasks:
        answers = measure_answers(
            shared, with_full, questions, visible=settings.question_visible, advance=advancer("qa")
        )
    on_progress(1000, 1000)
    rows = [
        Row(
            name,
            timed[0].kernel,
            timed[0].bytes,
            timed[0].offloaded_bytes,
            timed[0].ratio,
            bootstrap([[run.prefill_s] for run in timed]),
            bootstrap([[run.tokens_per_s] for run in timed]),
            fidelity.get(recipe),
            recall.get(recipe, []),
            answers.get(recipe),
        )
        for name, recipe, *timed in zip([FULL, *map(str, recipes)], [full, *recipes], *runs, strict=True)
    ]
    return Evaluation(
        model.name_or_path or "",
        weights_name(loader.weights),
        str(model.dtype).removeprefix("torch."),
        describe_machine(model.device),
        settings,
        weights_loss,
        rows,
        with_weights(verdict_on(rows, noise), rows, weights_name(loader.weights), weights_loss),
    )
