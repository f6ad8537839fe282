"""Invented facts to put at the end of a document, each with a question that only it answers.

A plan whose windows hid the end of a long document could still keep most of its embedding or its score.
"""

import random
from collections.abc import Iterator
from typing import NamedTuple

from ..evaluate.examples import Feeder
from ..evaluate.probe_kinds import Values

_TOPICS = (
    ("{} bakes sourdough bread with rye flour in Lisbon.", "Where does {} bake sourdough bread?"),
    ("The volcano {} erupted and covered Sicily in ash.", "What did the eruption of the volcano {} cover?"),
    ("{} won the marathon in Boston despite a knee injury.", "Which marathon did {} win?"),
    ("The vaccine of Doctor {} protects children in Kenya from malaria.", "What does {}'s vaccine prevent?"),
    ("{} composed a violin concerto for the orchestra of Vienna.", "Who played {}'s violin concerto?"),
    ("The cargo ship {} sank in a storm off Norway.", "Where did the cargo ship {} sink?"),
    ("The bank {} raised its mortgage interest rates in Canada.", "Where did {} raise mortgage rates?"),
    ("The comet {} was discovered with a telescope in Chile.", "Where was the comet {} discovered?"),
    ("Judge {} sentenced the jewel thief to prison in Dublin.", "Whom did Judge {} send to prison?"),
    ("{} keeps honey bees among the apple orchards of Normandy.", "Where does {} keep honey bees?"),
    ("King {} lost his cavalry at the siege of Antioch.", "At which siege did King {} lose his cavalry?"),
    ("{} paints portraits in oil for a gallery in Madrid.", "Which gallery shows {}'s oil portraits?"),
    ("The railway tunnel of {} runs under the Alps to Italy.", "Where does the railway tunnel of {} lead?"),
    ("Senator {} won the election in Ohio by a few votes.", "Where was Senator {} elected?"),
    ("{} dug up a dinosaur's skeleton in Mongolia.", "Where did {} find dinosaur fossils?"),
    ("The glacier {} in Greenland melts faster each summer.", "Where is the melting glacier {}?"),
    ("{} directed a horror film about vampires in Romania.", "What is {}'s horror film about?"),
    ("{} grows coffee beans on a plantation in Colombia.", "Where is {}'s coffee plantation?"),
    ("The goalkeeper {} saved a penalty for Liverpool.", "For which football club does {} keep goal?"),
    ("{} sews silk wedding dresses for brides in Paris.", "Where does {} make wedding dresses?"),
)


class Fact(NamedTuple):
    text: str
    question: str
    decoy: str
    """The same fact about another name."""


def facts(chance: random.Random) -> Iterator[Fact]:
    """No topic comes again until all have come, and no name ever does."""
    values = Values("", 1, chance)
    while True:
        for text, question in chance.sample(_TOPICS, len(_TOPICS)):
            name = values.name()
            yield Fact(text.format(name), question.format(name), text.format(values.name()))


def with_ending(feeder: Feeder, tokens: list[int], ending: str, query: str | None = None) -> str:
    """As much of `tokens` as leaves room for `ending` within the feeder's limit, and then `ending`.

    The room allows for special tokens, the model's prompt, and the `query` of a pair.
    """
    (taken,) = feeder.lengths([ending if query is None else (query, ending)])
    keep = feeder.most_tokens - taken
    while True:
        text = f"{feeder.text_of(tokens[: max(0, keep)])}\n\n{ending}".strip()
        # Text may split into other tokens the second time. Only a length below the limit shows a whole text.
        if keep <= 0 or feeder.lengths([text if query is None else (query, text)])[0] < feeder.most_tokens:
            return text
        keep -= max(2, keep // 200)
