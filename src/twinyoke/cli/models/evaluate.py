"""`twinyoke evaluate`"""

from typing import Annotated

import typer

from ..inputs import AsJson, option
from .data_options import ModelAndData, ShowHeads
from .report import print_report


def evaluate(
    inputs: ModelAndData,
    context: Annotated[int | None, option("N", "Tokens in each sample.", "as converted")] = None,
    samples: Annotated[
        int | None,
        typer.Option(
            "--samples",
            "--stretches",
            metavar="N",
            min=1,
            max=100_000,
            help="The most samples to take from all over the text; but one from each --text.",
            show_default="2 for a language model; else by their length",
        ),
    ] = None,
    examples: Annotated[
        int | None, option("N", "The most images or rows to take.", "all for a classifier; else 256", min=1)
    ] = None,
    show_heads: ShowHeads = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's speed and quality; if it is converted, beside the original."""
    stored, data = inputs.open(context)
    if not (data.sources or data.questions or data.examples):
        raise typer.BadParameter(
            "give the text to measure on with --text, or "
            + ("your examples with --table" if stored.task else "your questions with --questions")
        )

    from twinyoke.models.folders import evaluate_folder

    from .progress import shown_progress

    with shown_progress() as progress:
        report = evaluate_folder(stored, data, context, examples if data.examples else samples, progress)
    print_report({"model": inputs.name} | inputs.data_names() | report, as_json, show_heads)
