"""A converted model against the fastest other ways to run that model on a CPU, in turns.

    make llama && .venv/bin/python benchmarks/peers.py FOLDER --gguf Q8_0.gguf --tokens 512 --tokens 8192 \\
        --openvino ENVIRONMENT/bin/python EXPORTED \\
        --llama-bench "ik_llama.cpp" "PATH/llama-bench -fa 1 -rtr 1"

OpenVINO needs an environment of its own, with openvino-genai and without openvino-telemetry. EXPORTED is from
`optimum-cli export openvino --weight-format int8`. Ours is timed through `load(FOLDER).generate`. A peer that
is far behind the fastest after one round runs no more.

`speed` compares with the peers, `batch` decodes 8 sequences, `lossless` compares exact numbers with stock
transformers, and `memory` loads the model in a new process. `backend` times llama.cpp with our backend and
the folder's plan, against each `--llama-bench`. `plot` draws prefill speed against KL at the first
length, for FOLDER, each `--also` and the peers whose logits can be had.
"""

import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from harness import data_file, duration, in_new_process, row, speed_row, start, verdict
from options import parse_parts, parser
from peak import byte_limits
from peer_engines import DECODED, LlamaBench, OpenVino, llama_logits
from peer_plot import draw
from transformers import AutoTokenizer

from twinyoke.attention import Full
from twinyoke.ggml.library import build_library
from twinyoke.kernels.cpu.target import host_int8_target
from twinyoke.models import apply, load
from twinyoke.models.cache import cache_bytes
from twinyoke.models.costs import work_share
from twinyoke.models.saving import plan_of
from twinyoke.runtime import record
from twinyoke.timing import in_turns

LLAMA = Path(__file__).parents[1] / "build/llama"
HAS_VNNI = host_int8_target().byte_dot != "vpmaddubsw"
TARGETS = {512: ((1.3, 1), (2, 1.15)), 2048: ((1.3, 1), (2, 1.15)), 8192: ((2.2, 2), (3.5, 2.5))}
"""By length: for prefill and decode, on AVX2 alone and with VNNI."""
JUDGED = 256
"""KL is over this many last tokens."""
FAR_BEHIND = 1.4


class Clock:
    """A streamer. It gets the prompt, and then each token."""

    def __init__(self):
        self.times = []

    def put(self, _):
        self.times.append(time.perf_counter())

    def end(self):
        pass


def generation(model, tokens):
    """Seconds to the first token, and the mean seconds for each later one."""
    model.generation_config.eos_token_id, clock = None, Clock()
    tokens, before = torch.atleast_2d(tokens), time.perf_counter()
    model.generate(tokens, attention_mask=torch.ones_like(tokens), max_new_tokens=DECODED + 1, streamer=clock)
    return clock.times[1] - before, statistics.mean(b - a for a, b in pairwise(clock.times[1:]))


def medians(runs):
    return [statistics.median(seconds) for seconds in zip(*runs, strict=True)]


@torch.no_grad()
def last_logits(model, tokens):
    return model(tokens[None], logits_to_keep=JUDGED).logits[0]


def divergence(original, logits):
    p, q = original.log_softmax(1), torch.as_tensor(logits[-JUDGED:]).log_softmax(1)
    return float((p.exp() * (p - q)).sum(1).mean())


def kl(original, logits):
    return f"KL {divergence(original, logits):z.4f}"


def limits(model, count):
    """The seconds of a prefill at the dot instruction's rate, and of a decode step at memory's."""
    config, (products, reading) = model.config, byte_limits()
    output_layer = config.vocab_size * config.hidden_size
    blocks = model.num_parameters() - output_layer * (1 if config.tie_word_embeddings else 2)
    layers, size = config.num_hidden_layers, config.head_dim
    attention = layers * config.num_attention_heads * size * count * work_share(model, plan_of(model), count)
    step = blocks + output_layer + 2 * layers * config.num_key_value_heads * size * count
    return count * (blocks + attention) / products, step / reading


def peers_of(options):
    pinned = LlamaBench(
        "llama.cpp, Q8_0", str(LLAMA / "native/bin/llama-bench"), options.gguf, LLAMA / "python"
    )
    peers = [] if options.given_only else [pinned]
    peers += [LlamaBench(name, command, options.gguf) for name, command in options.llama_bench]
    return peers + ([OpenVino(*options.openvino)] if options.openvino else [])


def speed(options, model, book):
    peers = peers_of(options)
    for count in options.tokens:
        tokens = book[:count]
        # Our exact kernels stand in for the original: budget.py shows that they predict the same.
        original = last_logits(apply(load(options.folder), Full()), tokens)
        quality = kl(original, last_logits(model, tokens))
        ours, *first = in_turns(
            [partial(generation, model, tokens), *(partial(x.run, tokens) for x in peers)], 1
        )
        runs = dict(zip(peers, first, strict=True))
        fastest = [min(seconds) for seconds in zip(*(run for (run,) in first), strict=True)]
        near = [x for x in peers if any(a < FAR_BEHIND * b for a, b in zip(runs[x][0], fastest, strict=True))]
        calls = [partial(generation, model, tokens), *(partial(peer.run, tokens) for peer in near)]
        rounds = options.rounds if count <= 512 else (options.rounds + 1) // 2
        for kept, later in zip([ours, *map(runs.get, near)], in_turns(calls, rounds - 1), strict=True):
            kept += later
        for peer in peers:
            logits = peer.logits(tokens) if count <= 2048 else None
            times = " and ".join(map(duration, medians(runs[peer])))
            note = "KL not measured" if logits is None else kl(original, logits)
            row(f"{count} tokens: prefill and decode", peer.name, times, "", "", "", note)
        goals = TARGETS.get(count, [(None, None)] * 2)[HAS_VNNI]
        for step, limit in enumerate(limits(model, count)):
            best, seconds = min(peers, key=lambda peer: medians(runs[peer])[step]), medians(ours)[step]
            note = f"{quality}; {limit / seconds:.0%} of the limit"
            work = f"{('prefill of', 'decode after')[step]} {count}"
            speed_row(work, best.name, medians(runs[best])[step], seconds, goals[step], note)


def backend(options, _, book):
    command = f"{LLAMA / 'native/bin/llama-bench'} -fa 1 -ctk q8_0 -ctv q8_0"
    variables = {"GGML_BACKEND_PATH": str(build_library()), "TWINYOKE_GGML_PLAN": options.folder}
    ours = LlamaBench("ours", command, options.gguf, **variables)
    peers = [LlamaBench(name, command, options.gguf) for name, command in options.llama_bench]
    tokens = book[: max(options.tokens)]
    ours.run(tokens[:1024])  # Compiles the kernels, and measures their rates.
    rounds = in_turns([partial(side.run, tokens) for side in (ours, *peers)], (options.rounds + 1) // 2)
    seconds, *theirs = map(medians, rounds)
    for step, goal in enumerate(((1.8, 1.3), (2.5, 1.5))[HAS_VNNI] if peers else ()):
        best, name = min((times[step], peer.name) for times, peer in zip(theirs, peers, strict=True))
        work = f"llama.cpp with the plan: {('prefill of', 'decode after')[step]} {len(tokens)}"
        speed_row(work, name, best, seconds[step], goal)
    tokens = tokens[:4096]  # The bindings keep every token's logits.
    original = last_logits(apply(load(options.folder), Full()), tokens)
    for name, plan in (("llama.cpp with the plan", options.folder), ("stock llama.cpp", "")):
        logits = llama_logits(options.gguf, LLAMA / "python", tokens, "q8_0", plan)
        row(f"{name} and a Q8_0 cache, at {len(tokens)}", "", "", "", "", "", kl(original, logits))


def plot(options, model, book):
    tokens, peers = book[: options.tokens[0]], peers_of(options)
    ours = {"lossless": apply(load(options.folder), Full())}
    for converted in sorted([model, *map(load, options.also)], key=lambda x: plan_of(x).conversion.max_kl):
        ours[f"--max-kl {plan_of(converted).conversion.max_kl:g}"] = converted
    logits = {name: last_logits(converted, tokens) for name, converted in ours.items()}
    logits |= {peer.name: peer.logits(tokens) for peer in peers}
    calls = [
        *(partial(generation, x, tokens) for x in ours.values()),
        *(partial(x.run, tokens) for x in peers),
    ]
    points = {}
    for (name, found), runs in zip(logits.items(), in_turns(calls, options.rounds), strict=True):
        points[name] = (
            None if found is None else divergence(logits["lossless"], found),
            len(tokens) / medians(runs)[0],
        )
        quality = "KL not measured" if found is None else kl(logits["lossless"], found)
        row(f"prefill of {len(tokens)}", name, "", f"{points[name][1]:.0f} tokens/s", "", "", quality)
    draw(points, list(ours), len(tokens), options.plot)


def batch(options, model, book):
    sides = [partial(generation, model, book[: count * 128].view(count, 128)) for count in (1, 8)]
    one, eight = (medians(runs)[1] for runs in in_turns(sides, options.rounds))
    speed_row(
        "decode of 8 sequences after 128, a token", "one sequence", one, eight / 8, 4 if HAS_VNNI else 3
    )


def lossless(options, _, book):
    models = (
        load(options.folder, original=True, dtype="float32"),
        apply(load(options.folder), Full()),
    )
    quality = kl(*(last_logits(model, book[:512]) for model in models))
    stock, ours = map(
        medians, in_turns([partial(generation, model, book[:128]) for model in models], options.rounds)
    )
    speed_row("lossless: decode after 128", "stock transformers", stock[1], ours[1], 2, quality)


_LOAD = """
import torch
from twinyoke.models import load
elapsed, tokens = stopwatch(), torch.ones(1, int(sys.argv[2]), dtype=torch.long)
model = load(sys.argv[1])
model.generate(tokens[:, :1], max_new_tokens=1)
print(elapsed())
model.generate(tokens, max_new_tokens=4)
print(memory("VmHWM"))
"""


def memory(options, model, book):
    count = min(options.tokens)
    seconds, peak = in_new_process(_LOAD, options.folder, count)
    with torch.no_grad():
        cache = cache_bytes(model(book[None, :count], logits_to_keep=1)[1])
    allowed = 1.25 * model.num_parameters() + cache + 500e6
    row(
        "load and a first token",
        "",
        "",
        duration(seconds),
        "",
        verdict("10 s", seconds > 10),
        "after the imports",
    )
    goal = verdict(f"{allowed / 1e6:.0f} MB", peak > allowed)
    row(
        f"peak memory at {count} tokens",
        "",
        "",
        f"{peak / 1e6:.0f} MB",
        "",
        goal,
        f"the cache is {cache / 1e6:.0f} MB",
    )


def main(options):
    start()
    text = data_file("books/moby_dick.txt").read_text("utf-8")[100_000:200_000]
    book = torch.tensor(AutoTokenizer.from_pretrained(options.folder).encode(text, verbose=False))
    model = load(options.folder)
    with record() as recording:
        generation(model, book[:64])
    row("; ".join(recording.notes[-1:]), "", "", "", "", "", host_int8_target().byte_dot)
    for part in options.parts:
        part(options, model, book)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("folder", help="what `twinyoke convert` wrote")
    arguments.add_argument(
        "--gguf", default=LLAMA / "models/smollm2-q8_0.gguf", help="the same model in Q8_0"
    )
    arguments.add_argument("--tokens", type=int, action="append", help="a prompt's length; repeatable")
    arguments.add_argument("--llama-bench", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"))
    arguments.add_argument("--openvino", nargs=2, metavar=("PYTHON", "EXPORTED"))
    arguments.add_argument(
        "--given-only", action="store_true", help="leave out the pinned llama.cpp, which is slow"
    )
    arguments.add_argument("--rounds", type=int, default=5, help="long prompts get half as many")
    arguments.add_argument(
        "--also", action="append", default=[], help="the model under another budget; repeatable"
    )
    arguments.add_argument("--plot", default="build/speed-and-kl.svg", help="the plot's file (%(default)s)")
    parsed = parse_parts(arguments, speed, batch, lossless, memory, backend, plot)
    parsed.tokens = parsed.tokens or [512, 8192]
    main(parsed)
