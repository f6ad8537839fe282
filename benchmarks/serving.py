"""`twinyoke serve` against llama-server with its prompt cache, through the official client.

FOLDER is a converted chat model, and GGUF the same in Q8_0. Each server is started anew for each part.
"""

import os
import random
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import psutil
import torch
from harness import THREADS, data_file, duration, row, speed_row, start, verdict
from options import parse_parts, parser
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from twinyoke.models import load
from twinyoke.timing import stopwatch

LLAMA_SERVER = Path(__file__).resolve().parents[1] / "build/llama/native/bin/llama-server"
QUESTIONS = [
    f"What does the text say about {topic}?"
    for topic in ("places", "dates", "people", "money", "war", "art", "sport", "law")
]


@contextmanager
def server(name, options, *more):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    if name == "ours":
        command = [
            sys.executable,
            "-c",
            "from twinyoke.cli import main; main()",
            "serve",
            options.folder,
            "--served-name",
            "m",
        ]
    else:
        command = [LLAMA_SERVER, "-m", options.gguf, "-t", THREADS, "--offline", "--no-webui"]
    command, environment = [*command, "--port", port, *more], os.environ | {"OMP_NUM_THREADS": str(THREADS)}
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with subprocess.Popen(
        list(map(str, command)), env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while True:
                try:
                    ask(client, "Hello. " * 20, 4)
                    break
                except openai.APIError:
                    if process.poll() is not None:
                        raise SystemExit(f"{name} did not start") from None
                    time.sleep(0.5)
            yield client, psutil.Process(process.pid)
        finally:
            process.terminate()


def stream(client, text, tokens, **options):
    messages = [{"role": "user", "content": text}]
    settings = {
        "max_tokens": tokens,
        "temperature": 0,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    return client.chat.completions.create(
        model="m", messages=messages, extra_body={"ignore_eos": True}, **settings, **options
    )


def ask(client, text, tokens):
    """The seconds to the first token, and to the last."""
    elapsed, first = stopwatch(), None
    for chunk in stream(client, text, tokens):
        first = first or (chunk.choices and chunk.choices[0].delta.content and elapsed())
    assert chunk.usage.completion_tokens == tokens
    return first, elapsed()


def document(options, first, tokens):
    tokenizer, text = (
        AutoTokenizer.from_pretrained(options.folder),
        data_file("wikitext/wiki.test.raw").read_text(),
    )
    return tokenizer.decode(tokenizer.encode(text[first : first + 8 * tokens], verbose=False)[:tokens])


def questions(options):
    text, other, found = document(options, 0, 7000), document(options, 500_000, 1000), {}
    for name, more in (("ours", ()), ("llama-server", ("-c", 8192, "-np", 1))):
        with server(name, options, *more) as (client, _):
            times = [ask(client, f"{text}\n\n{question}", 100) for question in QUESTIONS[:5]]
            ask(client, f"{other}\n\n{QUESTIONS[0]}", 10)
            found[name] = (
                sum(x[1] for x in times),
                times[0][0],
                ask(client, f"{text}\n\n{QUESTIONS[5]}", 10)[0],
            )
    speed_row("five questions on 7000 tokens", "llama-server", found["llama-server"][0], found["ours"][0], 3)
    for name, (_, first, again) in found.items():
        goal = verdict("5%", again > 0.05 * first) if name == "ours" else ""
        row(
            f"{name}: first token, after another document",
            "the first's",
            duration(first),
            duration(again),
            f"{again / first:.1%}",
            goal,
            "",
        )


def clients(options):
    rates = {}
    with (
        server("ours", options) as (ours, _),
        server("llama-server", options, "-c", 8192, "-np", 8) as (theirs, _),
    ):
        for turn in range(3):
            for name, client, count in [
                (*x, n) for n in (1, 8) for x in (("ours", ours), ("llama-server", theirs))
            ]:
                elapsed = stopwatch()
                with ThreadPoolExecutor(count) as pool:
                    list(
                        pool.map(
                            ask, [client] * count, [f"{turn}{count}. {x}" for x in QUESTIONS], [100] * count
                        )
                    )
                rates.setdefault((name, count), []).append(100 * count / elapsed())
    rates = {key: sorted(values)[1] for key, values in rates.items()}
    for baseline, target in ((("ours", 1), 3), (("llama-server", 8), 1), (("llama-server", 1), None)):
        ours_rate = rates["ours", 8 if target else 1]
        ratio, work = ours_rate / rates[baseline], f"{8 if target else 1} at once, tokens/s"
        goal = verdict(f"{target}x", ratio < target) if target else ""
        row(
            work,
            "{}, {} at once".format(*baseline),
            f"{rates[baseline]:.0f}",
            f"{ours_rate:.0f}",
            f"{ratio:.2f}x",
            goal,
            "",
        )


def soak(options):
    """An answer is right if a fresh run gives each of its tokens nearly the log probability that it
    reports."""
    chance, cap, memory, finished = random.Random(0), 64 << 20, [], []
    texts = [document(options, 10_000 * number, 400) for number in range(12)]
    weights = [2.0**-number for number in range(12)]
    starts = [chance.choices(texts, weights)[0][: chance.choice([200, 800, 2000])] for _ in range(1000)]
    requests = [
        (f"{x}\n\n{chance.choice(QUESTIONS)}", chance.randint(1, 12), chance.random() < 0.2) for x in starts
    ]
    with server("ours", options, "--cache-memory", cap) as (client, process):

        def send(request):
            text, tokens, leaves = request
            with stream(client, text, 200 if leaves else tokens, logprobs=True) as chunks:
                entries = (
                    [next(chunks)]
                    if leaves
                    else [x for chunk in chunks for choice in chunk.choices for x in choice.logprobs.content]
                )
            if not leaves:
                assert len(entries) == tokens
                finished.append((text, entries))
            metrics = client.get(str(client.base_url.join("/metrics")), cast_to=str)
            used = next(line for line in metrics.splitlines() if line.startswith("twinyoke_cache_bytes"))
            memory.append((float(used.split()[1]), process.memory_info().rss))

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(send, requests))
    error = largest_error(options, finished)
    row(
        f"{len(finished)} finished answers of 1000: log probability",
        "a fresh run",
        "",
        f"within {error:.2f}",
        "",
        verdict("0.5", error > 0.5),
        "",
    )
    most, resident = max(x[0] for x in memory), [f"{memory[n][1] / 2**20:.0f}" for n in (249, 499, 749, 999)]
    row(
        "the cache's memory",
        "its cap",
        f"{cap >> 20} MiB",
        f"{most / 2**20:.0f} MiB",
        "",
        verdict("within", most > cap),
        f"resident by quarters: {', '.join(resident)} MiB",
    )


@torch.no_grad()
def largest_error(options, finished):
    """Equal answers to one prompt, and those that begin another, need one fresh run between them."""
    model, tokenizer, error = load(options.folder), AutoTokenizer.from_pretrained(options.folder), 0.0
    spelling = bytes_to_unicode()
    runs = {}
    for text, entries in sorted(finished, key=lambda x: -len(x[1])):
        answer = tuple(
            tokenizer.convert_tokens_to_ids(["".join(spelling[x] for x in entry.bytes) for entry in entries])
        )
        if (text, answer) not in runs:
            prompt = tokenizer.apply_chat_template(
                [{"role": "user", "content": text}], add_generation_prompt=True
            )["input_ids"]
            logs = (
                model(torch.tensor([[*prompt, *answer[:-1]]]), logits_to_keep=len(answer))
                .logits[0]
                .log_softmax(1)
            )
            runs |= {(text, answer[:n]): logs[range(n), answer[:n]] for n in range(1, len(answer) + 1)}
        error = max(
            error, float((runs[text, answer] - torch.tensor([x.logprob for x in entries])).abs().max())
        )
    return error


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--folder", required=True)
    arguments.add_argument("--gguf")
    options = parse_parts(arguments, questions, clients, soak)
    start()
    for part in options.parts:
        part(options)
