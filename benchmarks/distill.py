"""SmolLM2-135M at 2048 tokens and 30% of the attention scores: untrained, distilled, and with no tails.

    benchmarks/distill.py [MINUTES [RANK]]

It converts on wiki.valid.raw, and measures on other text. By default it distils for 15 minutes with adapters
of rank 8, and takes about 35 in all.
"""

import collections
import copy
import sys

from harness import data_file, row, speed_row, start
from smollm2 import NAME, speed, stock_model
from transformers import AutoTokenizer

from twinyoke.attention import Full
from twinyoke.models import apply, convert
from twinyoke.models.costs import work_share
from twinyoke.models.integration import install, plan_of
from twinyoke.models.quality import Quality, measure
from twinyoke.models.stretches import cut, with_pass_keys

CONTEXT, WORK = 2048, 30
LOSS_TARGETS = {"Untrained": 5, "Distilled": 2.5}


def qualities(models, stretches):
    """Each model's name, the original's quality, and its own."""
    (_, original), *others = (
        (name, Quality.total(measure(model, own) for own in stretches)) for name, model in models.items()
    )
    return [(name, original, own) for name, own in others]


def perplexity_rows(models, stretches, file, targets):
    for name, original, own in qualities(models, stretches):
        rise, target = 100 * (own.perplexity / original.perplexity - 1), targets.get(name)
        verdict = f"within {target}%" + ", missed" * (rise > target) if target else ""
        cells = f"{original.perplexity:.2f}", f"{own.perplexity:.2f}", f"{rise:+.1f}%"
        row(f"{name}: perplexity on {file}", "the original", *cells, verdict, f"{len(stretches)} stretches")


def key_rows(models, stretches):
    for name, original, own in qualities(models, stretches):
        points = 100 * (own.keys_found - original.keys_found) / own.keys_asked
        verdict = "within 5" + ", missed" * (points < -5) if name in LOSS_TARGETS else ""
        cells = (f"{one.keys_found} of {one.keys_asked}" for one in (original, own))
        row(f"{name}: pass keys", "the original", *cells, f"{points:+.1f} points", verdict, "")


def main(minutes=15, rank=8):
    start()
    tokenizer, stock = AutoTokenizer.from_pretrained(NAME), stock_model()

    def converted(**training):
        text = data_file("wikitext/wiki.valid.raw").read_text("utf-8")
        return convert(copy.deepcopy(stock), tokenizer, text, context=CONTEXT, max_work=WORK, **training)

    def stretches(file, count):
        return cut(tokenizer, data_file(file).read_text("utf-8"), CONTEXT, [count])[0]

    models = {"Original": apply(copy.deepcopy(stock), Full()), "Untrained": converted()}
    models["Distilled"] = distilled = converted(distill=float(minutes), rank=int(rank))
    models["Tails removed"], plan = copy.deepcopy(stock), plan_of(distilled)
    install(models["Tails removed"], plan.without_tails())
    kinds = collections.Counter(
        "tail" if getattr(kind, "tail", 0) else type(kind).__name__ for layer in plan.layers for kind in layer
    )
    print(plan.conversion, dict(kinds), file=sys.stderr)

    test = stretches("wikitext/wiki.test.raw", 16)
    perplexity_rows(models, test, "wiki.test.raw", LOSS_TARGETS)
    key_rows(models, [with_pass_keys(tokenizer, own, i) for i, own in enumerate(test[:12])])
    perplexity_rows(models, stretches("books/moby_dick.txt", 8), "moby_dick.txt", {})

    del models["Tails removed"]
    prefills, steps, sizes = speed([stock, *models.values()], test[0].tokens[None])
    for number, (name, model) in enumerate(models.items(), 1):
        note = f"{work_share(model, plan_of(model), CONTEXT):.1%} of the scores"
        speed_row(f"{name}: prefill", "stock transformers", prefills[0], prefills[number], None, note)
        note = f"a cache of {sizes[number] / 1e6:.0f} MB"
        speed_row(f"{name}: decode step", "stock transformers", steps[0], steps[number], None, note)


if __name__ == "__main__":
    main(*sys.argv[1:])
