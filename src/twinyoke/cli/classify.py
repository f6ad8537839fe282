"""`convert` and `evaluate` for encoders that classify."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from .display import describe_plan, describe_run, duration, open_console, plan_summary, progress_bars, table
from .hardware import Hardware
from .inputs import open_model
from .labelled import Labelled, read_images, read_table

if TYPE_CHECKING:
    from twinyoke.models.conversion import Progress
    from twinyoke.models.examples import Feeder

Images = Annotated[Path | None, typer.Option(metavar="DIR", help="For a ViT: a folder of images like yours.")]
Table = Annotated[
    Path | None, typer.Option(metavar="FILE", help="For a BERT: a TSV or CSV of texts like yours.")
]
ImageSize = Annotated[
    int | None,
    typer.Option(
        metavar="PIXELS", min=1, max=4096, help="The side of a ViT's input.", show_default="the model's"
    ),
]


class Data(NamedTuple):
    """The options that say what a model is given."""

    text: Path | None
    table: Path | None
    images: Path | None
    context: int | None
    image_size: int | None

    def check(self, name: str, config: Any) -> bool:
        """Whether the model is an encoder."""
        from twinyoke.models.families import family_of

        family = family_of(config)
        own = ("text", "context") if family.causal else ("table", "context")
        own = ("images", "image_size") if family.takes == "images" else own
        if other := [
            field for field, value in self._asdict().items() if value is not None and field not in own
        ]:
            raise ValueError(
                f"--{other[0].replace('_', '-')} is not for {name}, whose data is given by --{own[0]}"
            )
        if not family.causal and getattr(self, own[0]) is None:
            raise ValueError(f"{name} is an encoder: give its data with --{own[0]}")
        return not family.causal


def _open(data: Data, config: Any, processor: Any) -> tuple[Feeder, Labelled]:
    from twinyoke.models.classifiers import check_classifies
    from twinyoke.models.examples import Feeder
    from twinyoke.models.stretches import check_context

    check_classifies((config.architectures or [config.model_type])[0], config)
    if data.table:
        limit = None if data.context is None else check_context(config, data.context)
        return Feeder(processor, config, limit), read_table(data.table, config)
    assert data.images
    if (side := data.image_size) is not None:
        if side % config.patch_size:
            raise ValueError(f"--image-size must be a multiple of the model's patches of {config.patch_size}")
        processor = _resized(processor, side)
    return Feeder(processor, config), read_images(data.images, config)


def _resized(processor: Any, side: int) -> Any:
    """One that crops keeps the same share of the image."""
    settings, square = processor.to_dict() | {"do_resize": True}, {"height": side, "width": side}
    if not settings.get("do_center_crop"):
        return type(processor).from_dict(settings | {"size": square})
    scale = side / settings["crop_size"]["height"]
    size = {name: round(scale * pixels) for name, pixels in settings["size"].items() if pixels}
    return type(processor).from_dict(settings | {"size": size, "crop_size": square})


def _measured(model: Any, feeder: Feeder, data: Labelled, progress: Progress) -> dict[str, Any]:
    from twinyoke.models.classifier_report import before_and_after

    before, after = before_and_after(model, feeder, *data, progress)
    context = feeder.tokens(data.examples)
    report = describe_run(model, context) | {"before": dataclasses.asdict(before)}
    if after:
        report |= describe_plan(model, context) | {
            "after": dataclasses.asdict(after),
            "speedup": before.seconds / after.seconds,
            "loss_percent": 100 * (1 - after.agreeing / after.examples),
        }
    return report


def convert(
    name: str, config: Any, processor: Any, data: Data, max_loss: float, hardware: Hardware
) -> tuple[Any, Any, dict[str, Any]]:
    """The model with its plan, its processor, and the report."""
    from twinyoke.models import classifiers
    from twinyoke.models.examples import deal
    from twinyoke.models.integration import install

    feeder, labelled = _open(data, config, processor)
    wanted = classifiers.CALIBRATION, classifiers.CHECK, classifiers.REPORT
    calibration, check, unseen = map(labelled.pick, deal(len(labelled.examples), wanted, classifiers.FEWEST))
    feeder.tokens(unseen.examples)
    model = open_model(name, *hardware)
    with progress_bars() as progress:
        install(
            model,
            classifiers.find_plan(model, feeder, calibration.examples, check.examples, max_loss, progress),
        )
        return model, feeder.processor, _measured(model, feeder, unseen, progress)


def evaluate(
    name: str, config: Any, processor: Any, data: Data, most: int | None, hardware: Hardware
) -> dict[str, Any]:
    from twinyoke.models.examples import deal

    feeder, labelled = _open(data, config, processor)
    (chosen,) = deal(len(labelled.examples), [most or len(labelled.examples)], 1)
    model = open_model(name, *hardware)
    with progress_bars() as progress:
        return _measured(model, feeder, labelled.pick(sorted(chosen)), progress)


def print_report(report: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(report))
        return
    console, before, after = open_console(), report["before"], report.get("after")
    console.print(
        plan_summary(report, f"on {before['examples']} examples of up to {report['context']} tokens")
    )

    def column(own: dict[str, Any]) -> list[str]:
        right = "no labels" if own["right"] is None else f"{own['right'] / own['examples']:.1%}"
        return [duration(own["seconds"]), right, f"{own['agreeing']} of {own['examples']}"]

    columns = {"": ["time for one", "accuracy", "as the original predicts"]}
    columns["before" if after else "stock"] = column(before)
    if after:
        gain = (
            None if after["right"] is None else 100 * (after["right"] - before["right"]) / after["examples"]
        )
        changes = [f"{report['speedup']:.2f}x the speed", "" if gain is None else f"{gain:+.1f} points"]
        columns |= {"after": column(after), "change": [*changes, f"{0 - report['loss_percent']:.1f}%"]}
    console.print(table(columns, zip(*columns.values(), strict=True)), soft_wrap=False)
    if conversion := report.get("conversion"):
        console.print(
            f"Of the examples that checked the plan, {conversion['checked_loss']:.1f}% "
            f"changed their prediction; the budget was {conversion['max_loss']:g}%."
        )
        if report["loss_percent"] > conversion["max_loss"]:
            console.print("More changed above. For more margin, convert with a lower --max-loss.")
