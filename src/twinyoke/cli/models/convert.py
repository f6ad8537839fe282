"""`twinyoke convert`"""

from pathlib import Path
from typing import Annotated

import typer

from ..display import note
from ..inputs import AsJson, option
from .data_options import ModelAndData, ShowHeads
from .report import print_report


def convert(
    inputs: ModelAndData,
    out: Annotated[Path, option("DIR", "A new or empty folder for the converted model.")],
    context: Annotated[
        int | None,
        option("N", "Tokens in your inputs.", "4096, or 8192 for an embedder; or the model's limit"),
    ] = None,
    max_kl: Annotated[
        float | None,
        option("NATS", "How far predictions may be from the original's, on text and on each probe.", "0.01"),
    ] = None,
    lossless: Annotated[
        bool,
        typer.Option("--lossless", help="Keep heads and numbers exact. It needs no text, and takes seconds."),
    ] = False,
    max_loss: Annotated[
        float | None,
        option(
            "PERCENT",
            "Hold the text to this rise in perplexity instead; or how many may change of a classifier's "
            "predictions (by default 1), a tagger's tags (2), a reranker's ordered pairs (1) or an "
            "embedder's nearest neighbours (10).",
        ),
    ] = None,
    min_cosine: Annotated[
        float | None,
        option(
            "COSINE",
            "The least mean cosine to the original's embeddings (by default 0.995); or under any other "
            "head, to its hidden states (0.999).",
        ),
    ] = None,
    max_work: Annotated[
        float | None, option("PERCENT", "Instead of a quality budget: the most attention scores to compute.")
    ] = None,
    distill: Annotated[
        float | None, option("MINUTES", "Train linear heads and tails this long. Run again to resume.")
    ] = None,
    rank: Annotated[int, option("N", "With --distill, train adapters of this rank too.")] = 0,
    show_heads: ShowHeads = False,
    as_json: AsJson = False,
) -> None:
    """Find the fastest plan within a quality budget, and save the model with it."""
    stored, data = inputs.open(context, needs_data=not lossless)

    from twinyoke.models.folders import convert_folder
    from twinyoke.models.pipeline import Options

    from .progress import shown_progress

    options = Options(
        context, max_kl, max_loss, max_work, distill, rank, lossless=lossless, min_cosine=min_cosine
    )
    with shown_progress() as progress:
        report = convert_folder(stored, out, data, options, progress)
    names = {"model": inputs.name, "out": str(out)} | inputs.data_names("before" in report)
    print_report(names | report, as_json, show_heads)
    note(f"Saved to {out}")
