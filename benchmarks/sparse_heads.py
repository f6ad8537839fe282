"""What sparse heads save in a converted model's attention, and what they cost where nothing can be skipped.

`plan` times attention alone on Moby-Dick, under the folder's plan and with every head full in the same number
formats. `flat` does so with a threshold that no key is below.
"""

import dataclasses
import statistics
from functools import partial
from unittest import mock

import numpy as np
import torch
from harness import check, data_file, median_times, speed_row, start
from options import parse_parts, parser
from transformers import AutoTokenizer

from twinyoke.attention import Full, Sparse, attend
from twinyoke.kernels.cpu.step import driver
from twinyoke.models import load
from twinyoke.models.engine.base import CHUNK
from twinyoke.models.engine.capture import capture
from twinyoke.models.engine.graph import Attention
from twinyoke.models.engine.pages import PagedCache
from twinyoke.models.saving import plan_of
from twinyoke.timing import seconds_of

STEPS = 32
JUDGED = 256


def attention_seconds(engine, cache, tokens):
    """Add the tokens to the cache. Returns the time in attention, and their logits."""
    launches, seconds, launch = [], [], driver.launch

    def observe(node, _):
        """An observed stage is a launch of its own."""
        seconds.append(launches[-1] * isinstance(node, Attention))

    positions = cache.tokens + np.arange(len(tokens))
    with mock.patch.object(
        driver, "launch", lambda *given: launches.append(seconds_of(partial(launch, *given)))
    ):
        logits = engine.run(tokens[None], positions[None], None, cache, observe=observe)[0]
    return sum(seconds), logits


def against_full(options, name, kind_of, targets):
    """The two engines take turns at each chunk of the prefill, and at each decode step."""
    model, text = load(options.folder), data_file("books/moby_dick.txt").read_text("utf-8")[100_000:200_000]
    book = np.array(AutoTokenizer.from_pretrained(options.folder).encode(text, verbose=False))
    plan, packed, count = plan_of(model), {}, options.tokens
    layers = (
        tuple(tuple(map(change, layer)) for layer in plan.layers) for change in (lambda _: Full(), kind_of)
    )
    engines = [capture(model, dataclasses.replace(plan, layers=x), packed) for x in layers]
    sides = [partial(attention_seconds, engine, PagedCache(engine.layout, 1)) for engine in engines]
    chunks = np.split(book[:count], range(CHUNK, count, CHUNK))
    prefills = np.zeros(2)
    for chunk in chunks:
        seconds, logits = zip(*(side(chunk) for side in sides), strict=True)
        prefills += seconds
    p, q = (x[-JUDGED:].log_softmax(1) for x in logits)
    note = f"KL {(p.exp() * (p - q)).sum(1).mean():.4f} between the two"
    steps = [[side(token)[0] for side in sides] for token in book[count : count + STEPS, None]]
    speed_row(f"{name}: attention in a prefill of {count}", "full heads", *prefills, targets[0], note)
    medians = map(statistics.median, zip(*steps, strict=True))
    speed_row(f"{name}: attention in a decode step", "full heads", *medians, targets[1])


def plan(options):
    against_full(options, "the plan", lambda kind: kind, (1.6, None))


def flat(options):
    against_full(options, "nothing skipped", lambda _: Sparse(1e-30), (0.91, 0.91))
    q, k, v = torch.randn(3, 1, 8, 4096, 64)
    for name, queries, rounds in (("4096 tokens", q, 9), ("one query", q[:, :, -1:], 201)):
        calls = [partial(attend, queries, k, v, kind) for kind in (Full(), Sparse(1e-6))]
        check(calls[1](), calls[0](), 1e-4)
        speed_row(
            f"nothing skipped: `attend` in float32, {name}", "`Full()`", *median_times(calls, rounds), 0.91
        )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("folder", help="what `twinyoke convert` wrote")
    arguments.add_argument("--tokens", type=int, default=8192, help="the prompt's length (%(default)s)")
    parsed = parse_parts(arguments, plan, flat)
    start()
    for part in parsed.parts:
        part(parsed)
