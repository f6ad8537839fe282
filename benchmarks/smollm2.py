"""Convert SmolLM2-135M at 8192 tokens on wiki.valid.raw, then measure it on wiki.test.raw.

About 25 minutes. Given a folder, the converted model is kept there, and reused if it already is.
"""

import copy
import multiprocessing
import random
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from harness import THREADS, data_file, duration, in_turns, row, speed_row, start
from transformers import AutoModelForCausalLM, AutoTokenizer

from twinyoke.attention import Full
from twinyoke.models import apply, convert, load, save
from twinyoke.models.cache import cache_bytes
from twinyoke.models.costs import work_share
from twinyoke.models.integration import plan_of
from twinyoke.models.quality import Quality, measure
from twinyoke.models.stretches import Stretch, cut, with_pass_keys

NAME, CONTEXT, STRETCHES, STEPS = "HuggingFaceTB/SmolLM2-135M", 8192, 6, 32


def converted(stock, tokenizer, folder):
    if folder.exists():
        return load(folder, dtype="float32")
    begin, text = time.perf_counter(), data_file("wikitext/wiki.valid.raw").read_text("utf-8")
    model = convert(copy.deepcopy(stock), tokenizer, text, context=CONTEXT, max_loss=5)
    row("Converting", "", "", duration(time.perf_counter() - begin), "", "", "")
    save(model, folder, tokenizer=tokenizer)
    return model


@torch.no_grad()
def speed(models, tokens):
    """Seconds to prefill, seconds for one decode step after it, and cache bytes, for each model."""
    caches = {}

    def prefill(model):
        caches[model] = model(tokens, logits_to_keep=1).past_key_values

    def step(model):
        model(tokens[:, -1:], past_key_values=caches[model])

    for model in models:
        model(tokens[:, :64])
    prefills = in_turns([lambda model=model: prefill(model) for model in models], 2, warm_up=False)
    sizes = [cache_bytes(caches[model]) for model in models]
    return prefills, in_turns([lambda model=model: step(model) for model in models], STEPS), sizes


def stock_model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype="float32", attn_implementation="sdpa")


@torch.no_grad()
def resident_bytes(folder, tokens):
    """The most that this process holds, from its start to the end of two prefills. Linux only."""
    torch.set_num_threads(THREADS)
    model = load(folder, dtype="float32") if folder else stock_model()
    for _ in range(2):
        model(torch.tensor([tokens]), logits_to_keep=1)
    # getrusage would count the parent's peak too.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024


def in_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def with_one_key(tokenizer, stretch, depth):
    """The usual pass-key prompt, which conversion never sees: one key, asked for once."""
    key = random.Random(depth).randrange(10_000, 100_000)
    needle, question, answer = map(
        tokenizer.encode,
        (
            f"\nThe pass key is {key}. Remember it. {key} is the pass key.\n",
            "\nWhat is the pass key? The pass key is",
            f" {key}",
        ),
    )
    text = stretch.tokens[: CONTEXT - len(needle + question + answer)].tolist()
    place = int(depth * len(text))
    tokens = torch.tensor(text[:place] + needle + text[place:] + question + answer)
    return Stretch(tokens, stretch.is_text, (slice(CONTEXT - len(answer), CONTEXT),))


def main(folder):
    start()
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    stock = stock_model()
    ours = converted(stock, tokenizer, folder)
    (test,) = cut(tokenizer, data_file("wikitext/wiki.test.raw").read_text("utf-8"), CONTEXT, [STRETCHES])

    peer = "stock transformers, SDPA"
    prefills, steps, sizes = speed([stock, ours], test[0].tokens[None])
    share = f"{work_share(ours, plan_of(ours), CONTEXT):.0%} of the attention scores"
    speed_row("Prefill of 8192 tokens", peer, *prefills, 2.2, share)
    speed_row("Decode step after 8192 tokens", peer, *steps, 1)
    row("Cache", peer, *(f"{size / 1e6:.0f} MB" for size in sizes), f"{sizes[1] / sizes[0] - 1:+.0%}", "", "")
    before, after = (in_new_process(resident_bytes, own, test[0].tokens.tolist()) for own in (None, folder))
    cells = (f"{before / 1e6:.0f} MB", f"{after / 1e6:.0f} MB", f"{after / before - 1:+.0%}")
    row(
        "Peak resident memory",
        peer,
        *cells,
        "at most +15%" + (", missed" if after > 1.15 * before else ""),
        "",
    )
    prefills, steps, _ = speed([stock, ours], test[0].tokens[None, :128])
    speed_row("Decode step after 128 tokens", peer, *steps, None)

    original = apply(stock, Full())  # The same logits, sooner.

    def quality(stretches):
        return [Quality.total(measure(model, stretch) for stretch in stretches) for model in (original, ours)]

    before, after = (result.perplexity for result in quality(test))
    verdict = "within 6%" + (", missed" if after > 1.06 * before else "")
    change = f"{after / before - 1:+.1%}"
    row(
        "Perplexity",
        "the original",
        f"{before:.2f}",
        f"{after:.2f}",
        change,
        verdict,
        f"{STRETCHES} stretches",
    )
    for work, stretches in (
        ("Pass keys, 8 to a stretch", [with_pass_keys(tokenizer, own, i) for i, own in enumerate(test[:3])]),
        ("Pass keys, one to a stretch", [with_one_key(tokenizer, test[i], (i + 0.5) / 4) for i in range(4)]),
    ):
        row(
            work,
            "the original",
            *(f"{q.keys_found} of {q.keys_asked}" for q in quality(stretches)),
            "",
            "",
            "",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]) if sys.argv[1:] else Path(scratch, "converted"))
