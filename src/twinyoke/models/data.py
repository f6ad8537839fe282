"""What a model is converted or evaluated on."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from twinyoke.io.questions import Question
from twinyoke.io.text import bundled_text

from .evaluate.corpus import Source
from .evaluate.examples import Example


@dataclass(frozen=True)
class Data:
    """Sources of running text, and for a language model questions; or examples, and perhaps their labels."""

    sources: Sequence[Source] = ()
    questions: Sequence[Question] = ()
    examples: Sequence[Example] = ()
    labels: Sequence[int] | None = None
    name: str = "the text"
    """What an error calls the sources."""

    def pick(self, numbers: Sequence[int]) -> "Data":
        labels = self.labels and [self.labels[number] for number in numbers]
        return Data(examples=[self.examples[number] for number in numbers], labels=labels)

    def with_bundled_text(self) -> "Data":
        return dataclasses.replace(self, sources=[[bundled_text()]], name="Python's help text")
