"""The kinds of probe. Each makes facts to scatter through a context, and questions that need them.

The first five follow the tasks of RULER (Hsieh et al., 2024). Questions are completions, which a base model
can do too. A model need not answer them well: it is held to the original's predictions, right or wrong.
"""

import random
import re
import string
from collections.abc import Callable, Iterator
from typing import NamedTuple


class Item(NamedTuple):
    facts: list[str]
    """They keep their order, but stand far apart."""
    questions: list[tuple[str, str]]
    """(prompt, answer)"""


class Values:
    """Seeded values for one sample: numbers, names, and the words and passages of the user's text."""

    def __init__(self, text: str, tokens: int, chance: random.Random) -> None:
        """`tokens` is the length of `text`."""
        self.chance = chance
        words = list(dict.fromkeys(re.findall(r"\b[a-z]{4,9}\b", text)))
        self._words = chance.sample(words, len(words))
        self._text, self._tokens, self._read = text, tokens, 0
        self._names: set[str] = set()

    def word(self) -> str:
        """A new word from the text, or an invented one once those run out."""
        return self._words.pop() if self._words else self.name().lower()

    def name(self) -> str:
        """Invented, and never the same twice."""
        name = ""
        while not name or name in self._names:
            name += "".join(map(self.chance.choice, ("bdfgklmnprstv", "aeiou", "lmnrst", "bdgkmtv", "aeio")))
        self._names.add(name)
        return name.capitalize()

    def number(self, digits: int) -> int:
        return self.chance.randrange(10 ** (digits - 1), 10**digits)

    def letters(self, count: int, alphabet: str = string.ascii_uppercase) -> str:
        return "".join(self.chance.choices(alphabet, k=count))

    def passage(self, tokens: int) -> str:
        """From the end of the text backwards, since the start of the text fills the rest of the sample."""
        characters = max(2, tokens * len(self._text) // self._tokens)
        self._read += characters
        start = -self._read % max(1, len(self._text) - characters)
        return self._text[start : start + characters]


def pass_keys(values: Values) -> Iterator[Item]:
    """Needles among look-alikes: each key's name shares both of its words with other keys."""
    while True:
        firsts, seconds = ([values.word(), values.word()] for _ in range(2))
        for first in firsts:
            for second in seconds:
                prompt, key = f"The pass key for {first}-{second} is", f" {values.number(5)}"
                yield Item([f"{prompt}{key}."], [(prompt, key)])


def several_keys(values: Values) -> Iterator[Item]:
    """One answer needs the facts of two keys, which stand apart."""
    while True:
        codes = {values.word(): values.number(3) for _ in range(2)}
        first, second = values.chance.sample(list(codes), 2)
        question = (
            f"{first}-code, {second}-code = {first}-code",
            f" {codes[first]}, {second}-code {codes[second]}",
        )
        yield Item([f"Use {word}-code {code}." for word, code in codes.items()], [question])


def several_values(values: Values) -> Iterator[Item]:
    """A key has two values. The question gives one, and asks for the other."""
    while True:
        name, words = values.name(), [values.word() for _ in range(2)]
        given, other = values.chance.sample(words, 2)
        question = f'Besides "{given}", {name} chose "', other
        yield Item([f'{name} chose "{word}".' for word in words], [question])


def variable_tracking(values: Values) -> Iterator[Item]:
    while True:
        a, b, c = (values.letters(3) for _ in range(3))
        number = values.number(4)
        facts = [f"VAR {a} = {number}", f"VAR {b} = VAR {a}", f"VAR {c} = VAR {b}"]
        yield Item(facts, [(f"VAR {c} = VAR", f" {b}\nVAR {b} = VAR {a}\nVAR {a} = {number}")])


def word_counts(values: Values) -> Iterator[Item]:
    while True:
        name, common = values.name(), values.word()
        lists = [values.chance.sample([common, common, values.word()], 3) for _ in range(2)]
        question = f"Most often, {name} lists:", f" {common}"
        yield Item([f"{name} lists: {', '.join(words)}" for words in lists], [question])


def copying(values: Values) -> Iterator[Item]:
    while True:
        passage = " ".join(values.passage(24).split())
        # The answer starts at a space if there is one, so that it starts with a whole word.
        middle = passage.find(" ", len(passage) // 3, -10)
        middle = middle if middle > 0 else len(passage) // 2
        yield Item([passage], [(passage[:middle], passage[middle:])])


def tables(values: Values) -> Iterator[Item]:
    while True:
        key, rest = f"| {values.letters(2)}{values.number(2)} |", f" {values.word()} | {values.number(3)}"
        yield Item([f"{key}{rest} |"], [(key, rest)])


_REWORDINGS = (
    ("{} was born in {}.", "The birthplace of {} is", "Paris Rome Tokyo Cairo Berlin Madrid Dublin Boston"),
    ("{} works as a {}.", "By profession, {} is a", "baker nurse pilot farmer lawyer dentist teacher chef"),
    ("{} drives a {} car.", "The colour of {}'s car is", "red blue green yellow black white purple silver"),
    ("{} keeps a {} at home.", "The pet of {} is a", "dog cat rabbit horse snake goat turtle parrot"),
)


def reworded_questions(values: Values) -> Iterator[Item]:
    while True:
        fact, prompt, answers = values.chance.choice(_REWORDINGS)
        name, answer = values.name(), values.chance.choice(answers.split())
        yield Item([fact.format(name, answer)], [(prompt.format(name), f" {answer}")])


def records(values: Values) -> Iterator[Item]:
    while True:
        start, digest = f'{{"{values.word()}": {{"id": "', values.letters(6, "0123456789abcdef")
        yield Item([f'{start}{digest}"}}}}'], [(start, digest)])


def reverse_lookups(values: Values) -> Iterator[Item]:
    """The answer stands before its key in the fact, so continuing a repeated phrase does not find it."""
    while True:
        word, room = values.word(), values.number(3)
        yield Item([f'The word "{word}" is in room {room}.'], [(f'Room {room} has the word "', word)])


Kind = Callable[[Values], Iterator[Item]]

PASS_KEYS = "pass keys"
SCORING_KINDS: dict[str, Kind] = {
    PASS_KEYS: pass_keys,
    "several keys": several_keys,
    "several values": several_values,
    "variable tracking": variable_tracking,
    "word counts": word_counts,
    "copying": copying,
    "tables": tables,
    "reworded questions": reworded_questions,
}
"""Heads are scored, and tails trained, on these alone."""
ALL_KINDS: dict[str, Kind] = SCORING_KINDS | {"records": records, "reverse lookups": reverse_lookups}
"""The check adds kinds that scoring never saw, so that a plan which only fits the others fails."""
