from pathlib import Path
from typing import Annotated

import typer

from . import classify
from .display import build_report, print_report, progress_bars
from .hardware import DeviceName, DTypeName, choose_hardware
from .inputs import DEFAULT_CONTEXT, AsJson, ModelName, open_description, open_model, read_text


def evaluate(
    name: ModelName,
    text: Annotated[Path | None, typer.Option(metavar="FILE", help="UTF-8 text to measure on.")] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in each stretch.", show_default="as converted")
    ] = None,
    stretches: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=100_000, help="The most stretches to take, from all over the text."
        ),
    ] = 2,
    images: classify.Images = None,
    image_size: classify.ImageSize = None,
    table: classify.Table = None,
    examples: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="The most images or rows to take.", show_default="all"),
    ] = None,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Measure a model's speed and quality; if it is converted, beside the original."""
    content = text and read_text(text)

    from twinyoke.models.integration import plan_of
    from twinyoke.models.report import before_and_after
    from twinyoke.models.stretches import check_context, cut

    config, tokenizer = open_description(name)
    hardware = choose_hardware(device, dtype, config)
    data = classify.Data(text, table, images, context, image_size)
    if data.check(name, config):
        report = classify.evaluate(name, config, tokenizer, data, examples, hardware)
        classify.print_report({"model": name, "data": str(table or images)} | report, as_json)
        return
    if text is None:
        raise typer.BadParameter("give the text to measure on with --text")
    if context is not None:
        check_context(config, context)
    model = open_model(name, *hardware)
    if context is None:
        plan = plan_of(model)
        context = min(
            plan.conversion.context if plan and plan.conversion else DEFAULT_CONTEXT,
            config.max_position_embeddings,
        )
    (chosen,) = cut(tokenizer, content, context, [stretches])
    with progress_bars() as progress:
        figures = before_and_after(model, tokenizer, chosen, progress)
    print_report({"model": name, "text": str(text)} | build_report(model, context, figures), as_json)
