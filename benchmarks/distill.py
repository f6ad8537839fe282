"""SmolLM2-135M at 2048 tokens and 30% of the attention scores: untrained, distilled, and with no tails.

It converts on wiki.valid.raw, and measures on Moby-Dick and the tasks of unseen_tasks.py. By default it
distils for 5 minutes with adapters of rank 8, and takes about 20 in all.
"""

import collections
import sys

from budget import task_samples
from harness import data_file, row, speed_row, start
from options import parser
from transformers import AutoModelForCausalLM, AutoTokenizer

from twinyoke.models import convert
from twinyoke.models.costs import work_share
from twinyoke.models.evaluate.corpus import cut
from twinyoke.models.evaluate.language import measure
from twinyoke.models.evaluate.report import variants_of
from twinyoke.models.progress import Progress
from twinyoke.models.saving import plan_of

NAME, CONTEXT, WORK = "HuggingFaceTB/SmolLM2-135M", 2048, 30


def main(minutes, rank):
    start()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    model = AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")

    def converted(**training):
        text = data_file("wikitext/wiki.valid.raw").read_text("utf-8")
        return plan_of(convert(model, tokenizer, text, context=CONTEXT, max_work=WORK, **training))

    untrained, distilled = converted(), converted(distill=minutes, rank=rank)
    kinds = collections.Counter(
        "tail" if getattr(kind, "tail", 0) else type(kind).__name__
        for layer in distilled.layers
        for kind in layer
    )
    print(distilled.conversion, dict(kinds), file=sys.stderr)

    plans = {
        "Stock": None,
        "Exact kernels": variants_of(untrained)["exact"],
        "Untrained": untrained,
        "Distilled": distilled,
        "Tails removed": distilled.without_tails(),
    }
    book = data_file("books/moby_dick.txt").read_text("utf-8")
    samples = [*cut(tokenizer, [[book]], CONTEXT, [3])[0], *task_samples(tokenizer, book, CONTEXT, 1)]
    figures = measure(model, plans, samples, Progress())
    stock, baseline = figures.pop("Stock"), "stock transformers"
    for name, ours in figures.items():
        text, probes = ours.quality.text, ours.quality.probes.values()
        perplexities = (f"{side.quality.text.perplexity:.2f}" for side in (stock, ours))
        change = f"{ours.quality.loss_percent:+.1f}%"
        row(f"{name}: perplexity", baseline, *perplexities, change, "", f"KL {text.kl.value:.4f}")
        right = (str(sum(probe.right for probe in side.quality.probes.values())) for side in (stock, ours))
        largest = f"KL up to {max(probe.kl.value for probe in probes):.4f}"
        row(
            f"{name}: right of {sum(probe.asked for probe in probes)} answers",
            baseline,
            *right,
            "",
            "",
            largest,
        )
        note = f"{work_share(model, plans[name], CONTEXT):.1%} of the scores"
        speed_row(f"{name}: prefill", baseline, stock.prefill_seconds, ours.prefill_seconds, None, note)
        note = f"a cache of {ours.cache_bytes / 1e6:.0f} MB"
        speed_row(f"{name}: decode step", baseline, stock.decode_seconds, ours.decode_seconds, None, note)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("minutes", nargs="?", type=float, default=5.0, help="of distilling")
    arguments.add_argument("rank", nargs="?", type=int, default=8, help="of the adapters")
    main(**vars(arguments.parse_args()))
