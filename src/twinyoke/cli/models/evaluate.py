from typing import Annotated

import typer

from ..inputs import AsJson, DeviceName, DTypeName, ModelName
from .data_options import Images, ImageSize, Inputs, Questions, ShowHeads, Table, Texts
from .report import print_report


def evaluate(
    name: ModelName,
    text: Texts = None,
    questions: Questions = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in each sample.", show_default="as converted")
    ] = None,
    samples: Annotated[
        int,
        typer.Option(
            "--samples",
            "--stretches",
            metavar="N",
            min=1,
            max=100_000,
            help="The most samples to take from all over the text; but one from each --text.",
        ),
    ] = 2,
    images: Images = None,
    image_size: ImageSize = None,
    table: Table = None,
    examples: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most images or rows to take.", show_default="all"),
    ] = None,
    device: DeviceName = None,
    dtype: DTypeName = None,
    show_heads: ShowHeads = False,
    as_json: AsJson = False,
) -> None:
    """Measure a model's speed and quality; if it is converted, beside the original."""
    inputs = Inputs(text, questions, table, images, context, image_size)
    stored, data = inputs.open(name, device, dtype)
    if not (data.sources or data.questions or data.examples):
        raise typer.BadParameter(
            "give the text to measure on with --text, or your questions with --questions"
        )

    from twinyoke.models.folders import evaluate_folder

    from .progress import shown_progress

    with shown_progress() as progress:
        report = evaluate_folder(stored, data, context, examples if data.examples else samples, progress)
    print_report({"model": name} | inputs.as_json(data, True) | report, as_json, show_heads)
