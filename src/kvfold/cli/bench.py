"""`kvfold bench`."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from kvfold.cli.model_options import ModelOptions, takes_model
from kvfold.cli.options import (
    CalibrationOption,
    DraftModelOption,
    DraftOption,
    JsonOption,
    SpillOption,
    parse_context,
    read_calibration,
)
from kvfold.cli.output import ProgressBar, check_writable, note, print_json, print_table
from kvfold.engine.speculation.options import DEFAULT_DRAFT, DraftConfig
from kvfold.methods.recipe import DEFAULT_RECIPE, Recipe
from kvfold.models.weights.formats import describe_weights
from kvfold.utils.errors import InputError
from kvfold.utils.sizes import format_sizes
from kvfold.utils.text import read_text, sample_text

if TYPE_CHECKING:
    from kvfold.tools.evaluation.bench import Result

_DEFAULT_CONTEXT = 4096


@takes_model
def bench(
    model: ModelOptions,
    recipe: Annotated[list[str] | None, typer.Option(help="A recipe to compare; repeat it.  [default: f16]")] = None,
    context: Annotated[
        str | None, typer.Option(metavar="N", help="Tokens to prefill.  [default: 4k, or what the model allows]")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Sequences decoded together.")] = 1,
    steps: Annotated[int, typer.Option(min=1, help="Decode steps in each repeat.")] = 128,
    repeats: Annotated[int, typer.Option(min=1, help="The median of this many decode runs is reported.")] = 3,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The text to read.  [default: Python's language reference]")
    ] = None,
    profile_out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also time a server's steps, for kvfold simulate --profile.")
    ] = None,
    draft: DraftOption = DEFAULT_DRAFT,
    draft_model: DraftModelOption = None,
    calibration: CalibrationOption = None,
    spill_dir: SpillOption = None,
    as_json: JsonOption = False,
) -> None:
    """Compare recipes with the stock cache: size, speed and fidelity."""
    recipes = [Recipe.parse(name) for name in recipe or [DEFAULT_RECIPE]]
    wanted, draft_config = parse_context(context), DraftConfig.parse(draft)
    if batch > 1 and draft_config.is_requested(draft_model):
        raise InputError("bench measures drafts for one sequence. Leave out --batch, or the draft options.")
    corpus = read_text(text) if text else sample_text()
    if profile_out:
        check_writable(profile_out, inputs=[*model.input_files, calibration, text])
    fitted = read_calibration(calibration, recipes, model.name)
    loader = model.open()

    from kvfold.tools.evaluation.bench import (
        check_memory,
        compare,
        contenders_for,
        drafting_for,
        fitting_context,
        passage_ids,
    )
    from kvfold.tools.evaluation.machine import describe_machine
    from kvfold.tools.preflight import check_comparison_fits

    config, tokenizer = loader.source.config, loader.tokenizer
    tokens = wanted or fitting_context(config, _DEFAULT_CONTEXT, steps)
    check_comparison_fits(loader, recipes, tokens + steps, batch)
    if not text:
        corpus *= 1 + 8 * batch * (tokens + steps) // len(corpus)
    ids = passage_ids(config, tokenizer, corpus, batch, tokens + steps).to(loader.device)
    network = loader.load()
    contenders = contenders_for(network, recipes, spill_dir, fitted)
    check_memory(contenders, network, ids)
    drafting = drafting_for(network, tokenizer, contenders, ids, steps, draft_config, draft_model) if batch == 1 else {}
    with ProgressBar("Measuring") as progress:
        results = compare(
            network, contenders, ids, steps=steps, repeats=repeats, drafting=drafting, on_progress=progress
        )

    dtype_name = str(network.dtype).removeprefix("torch.")
    if as_json:
        settings = {
            "model": model.name,
            "weights": model.weights_name,
            "dtype": dtype_name,
            "context": tokens,
            "batch": batch,
            "steps": steps,
        }
        rows = [dataclasses.asdict(result) for result in results]
        print_json({**settings, "repeats": repeats, "machine": describe_machine(network.device), "results": rows})
    else:
        print(
            f"{model.name} in {dtype_name} with {describe_weights(model.weights_name)}, "
            f"{batch} x {tokens:,} tokens, {steps} steps, median of {repeats}"
        )
        print(f"{describe_machine(network.device)}, kernel {results[-1].kernel}\n")
        print_results(results)
        _print_drafts([result for result in results if result.draft_speedup])
    if profile_out:
        from kvfold.tools.evaluation.profiling import fit_profile
        from kvfold.tools.simulation.profile import write_profile

        with ProgressBar("Timing a server's steps") as progress:
            profile = fit_profile(
                network,
                tokenizer,
                recipes,
                ids[0, :tokens].tolist(),
                progress,
                spill_dirs=spill_dir,
                calibration=fitted,
            )
        write_profile(profile_out, profile)
        errors = ", ".join(f"{timing.error:.0%} for {name}" for name, timing in profile.timings.items())
        note(f"Wrote {profile_out}. Its median error on the timed steps is {errors}.")


def print_results(results: Iterable["Result"]) -> None:
    print_table(
        ["Cache", "Size", "Below 16-bit", "Prefill s", "Speed-up", "Step ms", "Speed-up", "KL", "Top-1"],
        (
            [
                result.cache,
                format_sizes(result.bytes, result.offloaded_bytes),
                f"{result.ratio:.2f}x",
                f"{result.prefill_s:.2f}",
                f"{result.prefill_speedup:.2f}x",
                f"{result.step_ms:.1f}",
                f"{result.decode_speedup:.2f}x",
                f"{abs(result.kl):.4f}",
                f"{result.top1_agreement:.1%}",
            ]
            for result in results
        ),
    )


def _print_drafts(results: list["Result"]) -> None:
    if results:
        print()
        print_table(
            ["Continuing the text with drafts", "Accepted", "Tokens a step", "Speed-up"],
            (
                [
                    result.cache,
                    f"{result.acceptance:.0%}",
                    f"{result.tokens_per_step:.2f}",
                    f"{result.draft_speedup:.2f}x",
                ]
                for result in results
            ),
        )
