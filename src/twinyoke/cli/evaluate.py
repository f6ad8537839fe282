from pathlib import Path
from typing import Annotated

import typer

from .display import build_report, print_report, progress_bars
from .hardware import DeviceName, DTypeName, choose_hardware
from .inputs import DEFAULT_CONTEXT, AsJson, ModelName, open_description, open_model, read_text


def evaluate(
    name: ModelName,
    text: Annotated[Path, typer.Option(metavar="FILE", help="UTF-8 text to measure on.")],
    context: Annotated[
        int | None, typer.Option(metavar="N", help="Tokens in each stretch.", show_default="as converted")
    ] = None,
    stretches: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, max=100_000, help="The most stretches to take, from all over the text."
        ),
    ] = 2,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Measure prefill time, cache size, perplexity and pass keys; if converted, beside the original."""
    content = read_text(text)

    from twinyoke.models.integration import plan_of
    from twinyoke.models.report import before_and_after
    from twinyoke.models.stretches import check_context, cut

    config, tokenizer = open_description(name)
    hardware = choose_hardware(device, dtype, config)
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
        before, after = before_and_after(model, tokenizer, chosen, progress)
    print_report({"model": name, "text": str(text)} | build_report(model, context, before, after), as_json)
