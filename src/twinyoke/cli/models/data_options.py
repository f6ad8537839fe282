"""The options that say what `convert` and `evaluate` give a model, and opening what they name."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from twinyoke.io.documents import read_documents
from twinyoke.io.labelled import read_images, read_table
from twinyoke.io.questions import read_questions

if TYPE_CHECKING:
    from twinyoke.models.folders import StoredModel
    from twinyoke.models.pipeline import Data

Texts = Annotated[
    list[Path] | None,
    typer.Option(
        "--text",
        metavar="PATH",
        help="Text like your inputs: a file, JSON Lines of texts or chats, or a folder. Repeatable.",
    ),
]
Questions = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Your own records of a context, a question and an answer. Repeatable."),
]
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
ShowHeads = Annotated[
    bool, typer.Option("--head-map", help="End the report with a map of every head's kind.")
]


class Inputs(NamedTuple):
    text: list[Path] | None
    questions: list[Path] | None
    table: Path | None
    images: Path | None
    context: int | None
    image_size: int | None

    def open(
        self, name: str, device: str | None, dtype: str | None, *, needs_data: bool = True
    ) -> tuple[StoredModel, Data]:
        # Files come first, so that a mistake in one does not wait for torch to be imported.
        sources = [read_documents(path) for path in dict.fromkeys(self.text or [])]
        questions = [question for path in self.questions or [] for question in read_questions(path)]

        from twinyoke.models.evaluate.examples import resized
        from twinyoke.models.folders import StoredModel
        from twinyoke.models.loading import choose_hardware, open_description
        from twinyoke.models.pipeline import Data

        config, processor = open_description(name)
        hardware = choose_hardware(device, dtype, config)
        data = Data(sources, questions, name=f"the text of {', '.join(map(str, self.text or []))}")
        self._check(name, config, needs_data)
        if self.image_size is not None:
            processor = resized(processor, config, self.image_size)
        if path := self.table or self.images:
            examples, labels = (read_table if self.table else read_images)(path, config)
            data = Data(examples=examples, labels=labels)
        return StoredModel(name, config, processor, hardware), data

    def as_json(self, data: Data, is_measured: bool) -> dict[str, str]:
        if data.examples:
            return {"data": str(self.table or self.images)}
        return {"text": ", ".join(map(str, self.text or [])) or "pydoc_data"} if is_measured else {}

    def _check(self, name: str, config: Any, needs_data: bool) -> None:
        from twinyoke.models.evaluate.classifiers import check_classifies
        from twinyoke.models.families import family_of

        family = family_of(config)
        fitting = ["text", "questions", "context"] if family.causal else ["table", "context"]
        fitting = ["images", "image_size"] if family.takes == "images" else fitting
        given = [field for field, value in self._asdict().items() if value is not None]
        if other := [field for field in given if field not in fitting]:
            raise ValueError(
                f"--{other[0].replace('_', '-')} is not for {name}, whose data is given by --{fitting[0]}"
            )
        if not family.causal and fitting[0] in given:
            check_classifies((config.architectures or [config.model_type])[0], config)
        elif not family.causal and needs_data:
            raise ValueError(f"{name} is an encoder: give its data with --{fitting[0]}")
