from pathlib import Path
from typing import Annotated

import typer

from .display import build_report, note, print_report, progress_bars
from .hardware import DeviceName, DTypeName, choose_hardware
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
    max_loss: Annotated[float, typer.Option(metavar="PERCENT", help="How far perplexity may rise.")] = 5.0,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Find the cheapest attention plan within a quality budget, and save the model with it."""
    content = bundled_text() if text is None else read_text(text)

    from twinyoke.models import conversion, storage
    from twinyoke.models.integration import install
    from twinyoke.models.report import before_and_after
    from twinyoke.models.stretches import check_context, cut, with_pass_keys

    conversion.check_budget(max_loss)
    storage.check_destination(out)
    config, tokenizer = open_description(name)
    hardware = choose_hardware(device, dtype, config)
    context = min(DEFAULT_CONTEXT, config.max_position_embeddings) if context is None else context
    check_context(config, context)
    if text is None:
        note("No --text given: using the English help text that ships with Python (pydoc_data).")
    # The report gets text of its own, since the search picked its plan by the check text.
    wanted = [
        *conversion.stretches_wanted(context),
        min(max(1, _REPORT_TOKENS // context), conversion.MOST_STRETCHES),
    ]
    calibration, check, unseen = cut(tokenizer, content, context, wanted)
    with_pass_keys(tokenizer, unseen[0], 0)  # Refuses a context that is too short.

    model = open_model(name, *hardware)
    with progress_bars() as progress:
        plan = conversion.find_plan(model, tokenizer, calibration, check, max_loss, progress)
        install(model, plan)
        before, after = before_and_after(model, tokenizer, unseen, progress)
    report = {"model": name, "text": str(text or "pydoc_data"), "out": str(out)}
    report |= build_report(model, context, before, after)
    # Weights are saved unchanged, so those that loading has rounded are read again.
    if hardware.dtype.itemsize < 4 and not storage.is_stored_in(name, hardware.dtype):
        del model
        model = open_model(name, "cpu", "float32")
        install(model, plan)
    storage.narrow_exactly(model, config.dtype or model.dtype)
    storage.save(model, out, tokenizer=tokenizer)
    print_report(report, as_json)
    note(f"Saved to {out}")
