from pathlib import Path
from typing import Annotated, Any

import typer

from . import classify
from .display import build_report, note, print_report, progress_bars
from .hardware import DeviceName, DTypeName, Hardware, choose_hardware
from .inputs import DEFAULT_CONTEXT, AsJson, ModelName, bundled_text, open_description, open_model, read_text

_REPORT_TOKENS = 4096


def convert(
    name: ModelName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the converted model.")],
    text: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="UTF-8 text like your inputs.", show_default="Python's help text"),
    ] = None,
    context: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Tokens in your inputs.",
            show_default=f"{DEFAULT_CONTEXT}, or the model's limit",
        ),
    ] = None,
    max_loss: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="How far perplexity may rise, or how many predictions may change.",
            show_default="5, or 1",
        ),
    ] = None,
    images: classify.Images = None,
    image_size: classify.ImageSize = None,
    table: classify.Table = None,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Find the cheapest attention plan within a quality budget, and save the model with it."""
    content = None if text is None else read_text(text)

    from twinyoke.models import conversion, storage
    from twinyoke.models.integration import install, plan_of

    storage.check_destination(out)
    config, processor = open_description(name)
    budget, hardware = conversion.budget_for(config, max_loss), choose_hardware(device, dtype, config)
    data = classify.Data(text, table, images, context, image_size)
    if is_encoder := data.check(name, config):
        model, processor, report = classify.convert(name, config, processor, data, budget, hardware)
        report["data"] = str(table or images)
    else:
        model, report = _convert_decoder(name, config, processor, content, context, budget, hardware)
        report["text"] = str(text or "pydoc_data")
    # Weights are saved unchanged, so those that loading has rounded are read again.
    if (
        hardware.dtype.itemsize < 4
        and not storage.is_stored_in(name, hardware.dtype)
        and (plan := plan_of(model))
    ):
        del model
        model = open_model(name, "cpu", "float32")
        install(model, plan)
    storage.narrow_exactly(model, config.dtype or model.dtype)
    storage.save(model, out, tokenizer=processor)
    (classify.print_report if is_encoder else print_report)(
        {"model": name, "out": str(out)} | report, as_json
    )
    note(f"Saved to {out}")


def _convert_decoder(
    name: str,
    config: Any,
    tokenizer: Any,
    text: str | None,
    context: int | None,
    max_loss: float,
    hardware: Hardware,
) -> tuple[Any, dict[str, Any]]:
    from twinyoke.models import conversion
    from twinyoke.models.integration import install
    from twinyoke.models.report import before_and_after
    from twinyoke.models.stretches import check_context, cut, with_pass_keys

    context = min(DEFAULT_CONTEXT, config.max_position_embeddings) if context is None else context
    check_context(config, context)
    if text is None:
        note("No --text given: using the English help text that ships with Python (pydoc_data).")
    # The report gets text of its own, since the search picked its plan by the check text.
    wanted = [
        *conversion.stretches_wanted(context),
        min(max(1, _REPORT_TOKENS // context), conversion.MOST_STRETCHES),
    ]
    calibration, check, unseen = cut(tokenizer, text or bundled_text(), context, wanted)
    with_pass_keys(tokenizer, unseen[0], 0)  # Refuses a context that is too short.

    model = open_model(name, *hardware)
    with progress_bars() as progress:
        install(model, conversion.find_plan(model, tokenizer, calibration, check, max_loss, progress))
        return model, build_report(model, context, *before_and_after(model, tokenizer, unseen, progress))
