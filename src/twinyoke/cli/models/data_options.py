"""The options that `convert` and `evaluate` share, and opening the files that they name."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from twinyoke.io.documents import read_documents
from twinyoke.io.labelled import read_images, read_table
from twinyoke.io.questions import read_questions

from ..inputs import DeviceName, DTypeName, ModelName, option

if TYPE_CHECKING:
    from twinyoke.models.data import Data
    from twinyoke.models.loading import StoredModel

ShowHeads = Annotated[bool, typer.Option("--head-map", help="End the report with a map of the heads' kinds.")]


@dataclass(frozen=True)
class ModelAndData:
    name: ModelName
    text: Annotated[
        list[Path] | None,
        option("PATH", "Text like yours: a file, JSON Lines of texts or chats, or a folder. Repeatable."),
    ] = None
    questions: Annotated[
        list[Path] | None, option("FILE", "Records of a context, a question and an answer. Repeatable.")
    ] = None
    table: Annotated[
        Path | None, option("FILE", "For all but language models: a TSV or CSV of texts or pairs like yours.")
    ] = None
    images: Annotated[Path | None, option("DIR", "For a ViT: a folder of images like yours.")] = None
    image_size: Annotated[
        int | None, option("PIXELS", "The side of a ViT's input.", "the model's", min=1, max=4096)
    ] = None
    device: DeviceName = None
    dtype: DTypeName = None

    def open(self, context: int | None, *, needs_data: bool = True) -> "tuple[StoredModel, Data]":
        # Files come first, so that a mistake in one does not wait for torch to be imported.
        sources = [read_documents(path) for path in dict.fromkeys(self.text or [])]
        questions = [question for path in self.questions or [] for question in read_questions(path)]

        from twinyoke.models.data import Data
        from twinyoke.models.evaluate.examples import resized
        from twinyoke.models.loading import open_stored
        from twinyoke.models.tasks.classes import Classifier

        stored = open_stored(self.name, self.device, self.dtype)
        self._check_options_fit(stored, context, needs_data)
        if self.image_size is not None:
            stored = stored._replace(processor=resized(stored.processor, stored.config, self.image_size))
        if path := self.table or self.images:
            classes = stored.config if stored.task is Classifier else None
            examples, labels = (read_table if self.table else read_images)(path, classes)
            return stored, Data(examples=examples, labels=labels)
        return stored, Data(sources, questions, name=f"the text of {', '.join(map(str, self.text or []))}")

    def data_names(self, is_measured: bool = True) -> dict[str, str]:
        """The report's key that says what it was measured on."""
        if path := self.table or self.images:
            return {"data": str(path)}
        return {"text": ", ".join(map(str, self.text or [])) or "pydoc_data"} if is_measured else {}

    def _check_options_fit(self, stored: "StoredModel", context: int | None, needs_data: bool) -> None:
        from twinyoke.models.families import family_of
        from twinyoke.models.tasks.finding import DESCRIPTIONS

        values = vars(self) | {"context": context}
        if stored.task is None:
            fitting = ["text", "questions", "context"]
        elif family_of(stored.config).takes == "images":
            fitting = ["images", "image_size"]
        else:
            fitting = [*(["text"] if stored.task.takes_running_text else []), "table", "context"]
        for name in ("text", "questions", "table", "images", "context", "image_size"):
            if values[name] is not None and name not in fitting:
                flag = name.replace("_", "-")
                raise ValueError(f"--{flag} is not for {self.name}, whose data is given by --{fitting[0]}")
        if self.text and self.table:
            raise ValueError("give either --text or --table, not both")
        if needs_data and fitting[0] != "text" and values[fitting[0]] is None:
            raise ValueError(f"{self.name} is {DESCRIPTIONS[stored.task]}: give its data with --{fitting[0]}")
