"""Long-range tasks of kinds that conversion never sees, for judging a converted model by teacher forcing.

`TASKS[name](tokenizer, book, context, seed)` gives token ids that fill 97% to 100% of the context, and the
slices of the answers' tokens. The facts come first, then the questions in a random order. No fact is asked
about twice, so an answer cannot be copied from an earlier one. The tokenizer must be a fast one.
"""

import functools
import itertools
import random
import re

import numpy as np

TOKENS_PER_QUESTION = 96
LEAST_FILL = 0.97
OPEN, CLOSE = "\ue000", "\ue001"
"""Private-use characters that mark an answer until the text is tokenized."""


def words(text):
    return text.split()


NAMES = words("""Alice Anna Arthur Ben Carl Clara Daniel David Edward Emma Eric Frank George Grace Hannah
    Harry Helen Henry Isaac Jack James Jane Julia Kate Laura Leo Lucy Maria Martin Mary Michael Nancy Oliver
    Oscar Paul Peter Rachel Robert Rose Ruth Sam Sarah Simon Susan Thomas Tom Victor Walter""")
SURNAMES = words("""Abbott Barlow Calloway Dunmore Ellery Fenwick Garland Hartley Ingram Jessop Kendrick
    Lockwood Marlowe Norwood Oakley Prescott Radley Sutcliffe Thornton Underhill Vickers Whitlock
    Yardley""")
MATERIALS = words("""brass bronze canvas cedar clay copper cotton glass golden leather marble paper pine
    rubber silk silver steel stone tin wooden""")
OBJECTS = words("""barrel basket bell blanket boat boot bottle bowl box bridge brush bucket candle cart
    chain chair coat comb cup drum fence flag fork hammer hat hook jar kettle key knife ladder lamp mirror
    needle net pipe plate ring rope saddle shovel spoon table tent wheel whistle""")
ANIMALS = words("cat crow dog donkey duck goat goose hen horse monkey mouse parrot pig rabbit sheep turtle")
GOODS = words("apples beans bread butter cheese coal corn eggs fish flour grapes honey rice salt tea wool")
ACTIONS = words("close extend inspect insure move paint rebuild rent repair replace sell survey widen")
QUALIFIERS = words("""central coastal eastern empty flooded little lower main new northern old public ruined
    southern temporary upper western""")
PLACES = words("""bakery bridge canal cemetery chapel clinic dock footpath fountain garage garden gate hall
    harbour library market mill museum orchard playground pond school stable station theatre tower tunnel
    warehouse""")
REMARKS = [
    "There was some laughter.",
    "Nobody objected.",
    "The clerk made a note of it.",
    "A short discussion followed.",
    "The treasurer asked what it would cost.",
    "The chair called for order.",
    "The matter was put to a vote.",
]
SERVICES = words("""account archive audit backup billing cache catalog cluster export gateway import invoice
    login mailer metrics monitor orders payment printer profile proxy queue report router scanner search
    session shipping storage upload""")
SETTINGS = {
    "number": words("port timeout limit quota offset"),
    "word": words("label alias tag theme prefix"),
    "path": words("path folder route endpoint location"),
}


def answer(text):
    return f"{OPEN}{text}{CLOSE}"


def distinct(rng, count, *choices):
    """`count` different tuples, each with one item from each list of choices."""
    return rng.sample(list(itertools.product(*choices)), count)


def spread(rng, length, count):
    """`count` different places in a random order: most in the first 40% of `length`, some up to its end."""
    shares = np.interp(np.linspace(0, 1, count), [0, 0.7, 1], [0, 0.4, 1])
    places = [i + round((length - count) * share) for i, share in enumerate(shares.tolist())]
    return rng.sample(places, count)


def asked(rng, facts, count):
    return [facts[place] for place in spread(rng, len(facts), count)]


def glossary(rng, size, questions, tokenizer, book):
    """Invented words are defined, and later notes recall what they mean."""
    starts = words("bl br d dr f gl gr k m n pl pr sk sn t tr v z")
    endings = distinct(rng, size, "bdfgkptvz", "aeiou", words("b ck g l m n p sh t x"))
    entries = []
    for ending in endings:
        word = "".join([rng.choice(starts), rng.choice("aeiou"), rng.choice("lmnr"), *ending])
        meaning = rng.choice(OBJECTS + ANIMALS)
        if rng.random() < 0.5:
            meaning = f"{rng.choice(MATERIALS)} {rng.choice(OBJECTS)} for {rng.choice(GOODS)}"
        entries.append((word, meaning))
    entries.sort()
    # A word has a space before it in both places, so that it has the same tokens in both.
    definitions = [
        f"- {word}: a {meaning}. Heard in the {rng.choice(QUALIFIERS)} villages in {rng.randint(1700, 1899)}."
        for word, meaning in entries
    ]
    notes = [
        f"Page {page}, {word}: a{answer(' ' + meaning)}."
        for page, (word, meaning) in enumerate(asked(rng, entries, questions), 1)
    ]
    title, heading = "A Glossary of the Island Dialect\n", "\nFootnotes to the tales, from the glossary\n"
    return "\n".join([title, *definitions, heading, *notes])


def meeting(rng, size, questions, tokenizer, book):
    """People speak at a meeting, and the minutes recall who said a line, or what someone asked for."""
    openings = ["I think we should", "We ought to", "I propose that we", "It is time to", "Let us"]
    transcript, minutes = [], []
    people, sites = distinct(rng, size, NAMES, SURNAMES), distinct(rng, size, QUALIFIERS, PLACES)
    for (name, surname), (qualifier, place) in zip(people, sites, strict=True):
        proposal = f"{rng.choice(ACTIONS)} the {qualifier} {place}"
        if rng.random() < 0.5:
            cue, value = f'"{rng.choice(openings)} {proposal}," said', name
        else:
            cue, value = f"{name} {surname} asked the council to", proposal
        transcript.append(f"Item {len(transcript) + 1}. {cue} {value}. {' '.join(rng.sample(REMARKS, 2))}")
        minutes.append(f"- {cue}{answer(' ' + value)}.")
    title, heading = "Record of the town meeting\n", "\nMinutes: the main points, quoted from the record\n"
    return "\n".join([title, *transcript, heading, *asked(rng, minutes, questions)])


def functions(rng, size, questions, tokenizer, book):
    """A Python module defines functions, and a test at its end asserts what they return."""
    kinds = {setting: kind for kind, settings in SETTINGS.items() for setting in settings}
    definitions, assertions = [], []
    for service, setting in distinct(rng, size, SERVICES, kinds):
        quote, value = {
            "number": ("", str(rng.randrange(100, 10_000))),
            "word": ('"', rng.choice(OBJECTS + ANIMALS)),
            "path": ('"', f"{rng.choice(PLACES)}/{rng.choice(GOODS)}/{rng.choice(OBJECTS)}"),
        }[kinds[setting]]
        call = f"{service}_{setting}()"
        docstring = f'    """The {setting} of the {service} service."""\n' if rng.random() < 0.4 else ""
        definitions.append(f"def {call}:\n{docstring}    return {quote}{value}{quote}\n\n")
        assertions.append(f"    assert {call} == {quote}{answer(value)}{quote}")
    header = '"""The default settings of each service."""\n\n'
    return "\n".join([header, *definitions, "def test_defaults():", *asked(rng, assertions, questions), ""])


def planted_fact(rng, name, kind):
    """A sentence for the story, a question about it, and the reply."""
    if kind == "hid":
        thing = rng.choice(OBJECTS)
        question, cue = f"Where did {name} hide the {thing}?", f"{name} hid the {thing} under a"
        value = f"{rng.choice(MATERIALS)} {rng.choice(OBJECTS)}"
    elif kind == "kept":
        question, cue, value = f"What pet did {name} keep?", f"{name} kept a pet", rng.choice(ANIMALS)
    elif kind == "owed":
        question, cue = f"Who lent {name} money?", f"{name} borrowed money from"
        value = rng.choice(SURNAMES)
    else:
        question, cue, value = f"What did {name} sell?", f"{name} sold a cargo of", rng.choice(GOODS)
    return f"{cue} {value}.", question, f"{cue}{answer(' ' + value)}."


def story_chat(rng, size, questions, tokenizer, book):
    """Facts are planted between the sentences of a novel, and asked for in the turns of a chat."""
    # A book's first and last tenths hold its contents and its licence.
    start = rng.randrange(len(book) // 10, len(book) * 8 // 10)
    passage = book[start:].split(". ", 1)[1].split(maxsplit=8 * size)[:-1]
    sentences = re.split(r"(?<=[.!?])(?<!Mr\.)(?<!Mrs\.) (?=[A-Z“])", " ".join(passage) + "...")
    starts = list(itertools.accumulate(map(len, sentences), initial=0))
    facts = [
        planted_fact(rng, *subject)
        for subject in distinct(rng, questions, NAMES, words("hid kept owed sold"))
    ]
    for (sentence, _, _), place in zip(facts, spread(rng, starts[-1], questions), strict=True):
        nearest = min(range(len(sentences)), key=lambda i: abs(starts[i] - place))
        sentences[nearest] = f"{sentence} {sentences[nearest]}"
    messages = []
    for _, question, reply in facts:
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]
    story = f"Read this story, then answer my questions about it.\n\n{' '.join(sentences)}\n\n"
    if not tokenizer.chat_template:
        return story + "".join(f"{turn['role'].title()}: {turn['content']}\n" for turn in messages)
    messages[0]["content"] = story + messages[0]["content"]
    return tokenizer.apply_chat_template(messages, tokenize=False)


def tokenize(tokenizer, marked):
    """Tokenizes the text in one piece, and finds the tokens that overlap each answer."""
    parts = re.split(f"[{OPEN}{CLOSE}]", marked)
    ends = list(itertools.accumulate(map(len, parts)))
    encoding = tokenizer("".join(parts), add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    answers = []
    for start, stop in zip(ends[:-1:2], ends[1::2], strict=True):
        inside = [
            i for i, (left, right) in enumerate(encoding["offset_mapping"]) if left < stop and right > start
        ]
        answers.append(slice(inside[0], inside[-1] + 1))
    return encoding["input_ids"], answers


def fill(write, tokenizer, book, context, seed):
    """Writes the task again with its size corrected, until it fills the context."""
    questions = context // TOKENS_PER_QUESTION
    size = context // 32
    for attempt in range(100):
        rng = random.Random(f"{write.__name__} {seed} {attempt}")
        ids, answers = tokenize(tokenizer, write(rng, size, questions, tokenizer, book))
        if LEAST_FILL * context <= len(ids) <= context:
            return ids, answers
        size = max(questions, round(size * (1 + LEAST_FILL) / 2 * context / len(ids)))
    raise ValueError(f"the task {write.__name__} cannot be made to fill {context} tokens")


TASKS = {
    write.__name__: functools.partial(fill, write) for write in (glossary, meeting, functions, story_chat)
}
