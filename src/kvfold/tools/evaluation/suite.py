"""Runs the tasks of `kvfold eval`, always with the full cache beside the recipes."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from kvfold.methods.calibration.file import Calibrated
from kvfold.methods.recipe import Recipe
from kvfold.paging.spill_dirs import SpillDirs
from kvfold.tools.evaluation.answers import check_questions, measure_answers
from kvfold.tools.evaluation.bench import check_memory, compare, contenders_for, passages
from kvfold.tools.evaluation.fidelity import measure_fidelity
from kvfold.tools.evaluation.intervals import bootstrap
from kvfold.tools.evaluation.machine import describe_machine
from kvfold.tools.evaluation.questions import Question
from kvfold.tools.evaluation.recall import check_recall_fits, measure_recall
from kvfold.tools.evaluation.shared import SharedPrefill
from kvfold.tools.evaluation.verdict import Row, Verdict, verdict_on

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
    dtype: str
    machine: str
    settings: EvaluationConfig
    results: list[Row]
    verdict: Verdict


def evaluate(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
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
    recipes = list(dict.fromkeys(recipes))
    contenders, full = contenders_for(model, recipes, spill_dirs, calibration), Recipe()
    with_full = list(dict.fromkeys([full, *recipes]))
    shared = SharedPrefill(model, tokenizer, spill_dirs, calibration)
    context, steps = settings.context, settings.steps
    ids = passages(model, tokenizer, text, settings.samples, context + steps + 1)
    check_memory(contenders, model, ids[:1])
    if "qa" in tasks:
        check_questions(shared, questions, may_cut=settings.qa_truncate)
    if "recall" in tasks:
        check_recall_fits(shared, ids[:, :context])

    # Roughly how long each task takes.
    weights = {
        "speed": 2.0 * settings.samples,
        "fidelity": settings.samples,
        "recall": 4.0 * settings.samples,
        "qa": len(questions) / 2,
    }
    weights = {task: weight for task, weight in weights.items() if task == "speed" or task in tasks}
    done = dict.fromkeys(weights, 0.0)

    def advancer(task: str) -> Callable[[float], None]:
        def advance(share: float) -> None:
            done[task] += share
            on_progress(
                min(int(1000 * sum(done[name] * weights[name] for name in done) / sum(weights.values())), 999), 1000
            )

        return advance

    runs = []
    for passage in ids[:, : context + min(steps, _TIMED_STEPS)].split(1):
        runs.append(compare(model, contenders, passage, steps=passage.shape[1] - context, repeats=1))
        advancer("speed")(1 / len(ids))
    fidelity = measure_fidelity(shared, with_full, ids, steps, advancer("fidelity")) if "fidelity" in tasks else {}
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
        str(model.dtype).removeprefix("torch."),
        describe_machine(model.device),
        settings,
        rows,
        verdict_on(rows),
    )
