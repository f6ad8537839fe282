from pathlib import Path
from typing import Annotated

import typer

from ..display import note
from ..inputs import AsJson, DeviceName, DTypeName, ModelName
from .data_options import Images, ImageSize, Inputs, Questions, ShowHeads, Table, Texts
from .report import print_report


def convert(
    name: ModelName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the converted model.")],
    text: Texts = None,
    questions: Questions = None,
    context: Annotated[
        int | None,
        typer.Option(metavar="N", help="Tokens in your inputs.", show_default="4096, or the model's limit"),
    ] = None,
    max_kl: Annotated[
        float | None,
        typer.Option(
            metavar="NATS",
            help="How far predictions may be from the original's, on text and on each probe.",
            show_default="0.01",
        ),
    ] = None,
    lossless: Annotated[
        bool, typer.Option("--lossless", help="Keep every head exact. It needs no text, and takes seconds.")
    ] = False,
    max_loss: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT",
            help="Hold the text to this rise in perplexity instead; or, for a classifier, how many "
            "predictions may change (by default 1).",
        ),
    ] = None,
    max_work: Annotated[
        float | None,
        typer.Option(
            metavar="PERCENT", help="Instead of a quality budget: the most attention scores to compute."
        ),
    ] = None,
    distill: Annotated[
        float | None,
        typer.Option(metavar="MINUTES", help="Train linear heads and tails this long. Run again to resume."),
    ] = None,
    rank: Annotated[
        int, typer.Option(metavar="N", help="With --distill, train adapters of this rank too.")
    ] = 0,
    images: Images = None,
    image_size: ImageSize = None,
    table: Table = None,
    device: DeviceName = None,
    dtype: DTypeName = None,
    show_heads: ShowHeads = False,
    as_json: AsJson = False,
) -> None:
    """Find the cheapest attention plan within a quality budget, and save the model with it."""
    inputs = Inputs(text, questions, table, images, context, image_size)
    stored, data = inputs.open(name, device, dtype, needs_data=not lossless)

    from twinyoke.models.folders import convert_folder
    from twinyoke.models.pipeline import Options

    from .progress import shown_progress

    options = Options(context, max_kl, max_loss, max_work, distill, rank, lossless=lossless)
    with shown_progress() as progress:
        report = convert_folder(stored, out, data, options, progress)
    names = {"model": name, "out": str(out)} | inputs.as_json(data, "before" in report)
    print_report(names | report, as_json, show_heads)
    note(f"Saved to {out}")
