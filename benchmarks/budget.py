"""A converted model's speed and quality, on a book and on long-range tasks that conversion never saw.

`book` gives speed beside KL on Moby-Dick, and `tasks` the answers to the tasks of unseen_tasks.py.
Each runs at the context that the plan was checked at, and at twice that.
For SmolLM2-135M at 4096 tokens they take about 5 and 8 minutes.
"""

import torch
from harness import data_file, row, speed_row, start, verdict
from options import parse_parts, parser
from transformers import AutoTokenizer
from unseen_tasks import TASKS

from twinyoke.models import load
from twinyoke.models.costs import work_share
from twinyoke.models.evaluate.corpus import cut
from twinyoke.models.evaluate.language import measure
from twinyoke.models.evaluate.report import variants_of
from twinyoke.models.evaluate.sample import Answer, Sample
from twinyoke.models.progress import Progress
from twinyoke.models.saving import plan_of

TOKENS = 8192
"""Of the book and of each task, at each context."""
RIGHT_SHARE = 0.97


def kl_cells(kl, limit):
    return f"KL {kl:.4f}", verdict(f"at most {limit}", kl > limit)


def book(model, tokenizer, text, context, limit):
    plan = plan_of(model)
    (samples,) = cut(tokenizer, [[text]], context, [max(1, TOKENS // context)])
    figures = measure(model, variants_of(plan), samples, Progress())
    stock, work = figures.pop("before"), f"{work_share(model, plan, context):.0%} of the attention scores"
    for title, ours in zip(("exact kernels", "the plan"), figures.values(), strict=False):
        name, baseline, quality = f"{context} tokens, {title}", "stock transformers", ours.quality
        for step in ("prefill", "decode"):
            theirs, seconds = (getattr(side, f"{step}_seconds") for side in (stock, ours))
            speed_row(f"{name}: {step}", baseline, theirs, seconds, None)
        sizes = (f"{side.cache_bytes / 1e6:.0f} MB" for side in (stock, ours))
        row(f"{name}: cache", baseline, *sizes, "", "", "")
        note = f"top-1 agreement {quality.text.agreement:.1%}" + (f"; {work}" if title == "the plan" else "")
        perplexities = (f"{side.quality.text.perplexity:.2f}" for side in (stock, ours))
        row(f"{name}: perplexity", baseline, *perplexities, *kl_cells(quality.text.kl.value, limit), note)


def task_samples(tokenizer, text, context, count):
    for name, task in TASKS.items():
        for seed in range(count):
            tokens, places = task(tokenizer, text, context, seed)
            answers = tuple(Answer(name, place) for place in places)
            yield Sample(torch.tensor(tokens), torch.zeros(len(tokens), dtype=torch.bool), answers)


def tasks(model, tokenizer, text, context, limit):
    """Our exact kernels stand in for the stock model: `book` shows that they give the same predictions."""
    variants = {key: plan for key, plan in variants_of(plan_of(model)).items() if key in ("exact", "after")}
    samples = list(task_samples(tokenizer, text, context, max(1, TOKENS // context)))
    original, ours = (side.quality.probes for side in measure(model, variants, samples, Progress()).values())
    for name, probe in ours.items():
        counts = (f"{side[name].right} of {probe.asked}" for side in (original, ours))
        row(f"{context} tokens, {name}", "the original", *counts, *kl_cells(probe.kl.value, limit), "")
    before, after = (sum(probe.right for probe in side.values()) for side in (original, ours))
    goal = verdict(f"at least {RIGHT_SHARE:.0%}", after < RIGHT_SHARE * before)
    goal = goal if context == plan_of(model).conversion.context else ""
    share = f"{after / before:.1%}" if before else ""
    row(f"{context} tokens, all tasks", "the original", str(before), str(after), share, goal, "")


def main(folder, parts, once):
    start()
    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    text, checked = data_file("books/moby_dick.txt").read_text("utf-8"), plan_of(model).conversion.context
    for context, limit in ((checked, 0.02), (2 * checked, 0.04))[: 1 if once else 2]:
        for part in parts:
            part(model, tokenizer, text, context, limit)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("folder", help="what `twinyoke convert` wrote")
    arguments.add_argument("--once", action="store_true", help="only at the length that was checked")
    options = parse_parts(arguments, book, tasks)
    main(options.folder, options.parts, options.once)
