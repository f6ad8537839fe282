from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import classify
from .display import build_report, note, print_report, progress_bars
from .hardware import DeviceName, DTypeName, Hardware, choose_hardware
from .inputs import DEFAULT_CONTEXT, AsJson, ModelName, bundled_text, open_description, open_model, read_text

if TYPE_CHECKING:
    from twinyoke.models.conversion import Goal
    from twinyoke.models.distillation import Training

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
    max_work: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", help="Instead of --max-loss: the most attention scores to compute."),
    ] = None,
    distill: Annotated[
        float | None,
        typer.Option(metavar="MINUTES", help="Train linear heads and tails this long. Run again to resume."),
    ] = None,
    rank: Annotated[
        int, typer.Option(metavar="N", help="With --distill, train adapters of this rank too.")
    ] = 0,
    images: classify.Images = None,
    image_size: classify.ImageSize = None,
    table: classify.Table = None,
    device: DeviceName = None,
    dtype: DTypeName = None,
    as_json: AsJson = False,
) -> None:
    """Find the cheapest attention plan within a quality budget, and save the model with it."""
    content = None if text is None else read_text(text)

    from twinyoke.models import conversion, distillation, storage
    from twinyoke.models.integration import install, plan_of

    folder = storage.check_destination(out)
    checkpoint = folder.with_name(f"{folder.name}.checkpoint")
    training = distillation.training_for(distill, rank, checkpoint)
    config, processor = open_description(name)
    goal, hardware = conversion.goal_for(config, max_loss, max_work), choose_hardware(device, dtype, config)
    distillation.check_family(config, goal, training)
    data = classify.Data(text, table, images, context, image_size)
    if is_encoder := data.check(name, config):
        assert goal.max_loss is not None
        model, processor, report = classify.convert(name, config, processor, data, goal.max_loss, hardware)
        report["data"] = str(table or images)
    else:
        model, report = _convert_decoder(name, config, processor, content, context, goal, training, hardware)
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
    if training and (plan := plan_of(model)) and plan.learned:
        checkpoint.unlink(missing_ok=True)
    elif training:
        note(f"The plan uses nothing that was learned. {checkpoint} stays, to serve another budget.")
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
    goal: "Goal",
    training: "Training | None",
    hardware: Hardware,
) -> tuple[Any, dict[str, Any]]:
    from twinyoke.models import conversion, distillation
    from twinyoke.models.integration import install
    from twinyoke.models.report import before_and_after
    from twinyoke.models.stretches import check_context, cut, with_pass_keys

    context = min(DEFAULT_CONTEXT, config.max_position_embeddings) if context is None else context
    check_context(config, context)
    if text is None:
        note("No --text given: using the English help text that ships with Python (pydoc_data).")
    # The report gets text of its own, since the search picked its plan by the check text.
    wanted = distillation.stretches_wanted(context, goal, training)
    wanted.append(min(max(1, _REPORT_TOKENS // context), conversion.MOST_STRETCHES))
    *stretches, unseen = cut(tokenizer, text or bundled_text(), context, wanted, shuffle=bool(training))
    with_pass_keys(tokenizer, unseen[0], 0)  # Refuses a context that is too short.

    model = open_model(name, *hardware)
    if training and training.checkpoint:
        verb = "Resuming from" if training.checkpoint.exists() else "Keeping a checkpoint in"
        note(f"{verb} {training.checkpoint}. There are {len(stretches[2])} stretches of text to train on.")
    with progress_bars() as progress:
        install(model, distillation.find_plan(model, tokenizer, stretches, goal, training, progress))
        return model, build_report(model, context, before_and_after(model, tokenizer, unseen, progress))
