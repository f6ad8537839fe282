"""A converted embedder and reranker against sentence-transformers on torch, ONNX Runtime and OpenVINO.

PYTHON has sentence-transformers[onnx,openvino], and no openvino-telemetry. The peers' models are
exported to FOLDER once. Every peer is listed, and the result is against the fastest that is as accurate: for
embeddings a mean cosine of 0.995, and for a reranker no more than twice our share of swapped pairs.
"""

import itertools
import json
import random
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
from harness import THREADS, data_file, duration, row, speed_row, start
from options import parse_parts, parser
from transformers import AutoTokenizer

EMBEDDER, RERANKER = "ibm-granite/granite-embedding-small-english-r2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WORKER = Path(__file__).with_name("encoder_worker.py")
PEERS = ("torch", "onnx", "onnx O3", "onnx int8", "openvino", "openvino int8 weights", "openvino int8")


class Worker:
    """One runtime with one model, in a process that sleeps between its turns."""

    def __init__(self, python, *arguments):
        command = [python, WORKER, *arguments, THREADS]
        self._process = subprocess.Popen(
            list(map(str, command)), stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def run(self, inputs, batch_size):
        """The seconds and the results."""
        print(json.dumps([inputs, batch_size]), file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith("RESULT "):
                seconds, results = json.loads(line.removeprefix("RESULT "))
                return seconds, np.array(results)
        raise RuntimeError("it ended without a result")

    def close(self):
        self._process.communicate()


def compare(work, kind, model, converted, samples, batch_sizes, loss_of, allowed, target, options):
    """Each peer is screened on one sample. The two best and ours then take turns at all of them."""
    ours, found, expected = Worker(sys.executable, kind, converted, "twinyoke", options.folder), {}, None
    for peer in options.peers:
        worker = Worker(options.python, kind, model, peer, options.folder)
        try:
            worker.run(samples[0][:4] if len(samples[0]) > 1 else [samples[0][0][:200]], 1)
            seconds, results, size = min((*worker.run(samples[0], size), size) for size in batch_sizes)
        except RuntimeError as error:
            row("", peer, f"failed: {error}", "", "", "", "")
            continue
        expected = results if peer == "torch" else expected
        found[peer] = seconds, loss_of(results, expected), size, worker
        row("", peer, duration(seconds), "", "", "", f"once, in batches of {size}; loss {found[peer][1]:.4f}")
    bound = allowed(loss_of(ours.run(samples[0], 32)[1], expected))
    best = sorted((peer for peer in found if found[peer][1] <= bound), key=lambda peer: found[peer][0])[:2]
    turns = {"ours": (32, ours)} | {peer: found[peer][2:] for peer in best}
    runs = [{name: worker.run(sample, size) for name, (size, worker) in turns.items()} for sample in samples]
    # Only torch is sure to be in float32: OpenVINO computes in bfloat16 where the CPU has it.
    exact = [expected, *(found["torch"][3].run(sample, 8)[1] for sample in samples[1:])]
    times = {name: statistics.median(run[name][0] for run in runs) for name in turns}
    losses = {
        name: np.mean([loss_of(run[name][1], x) for run, x in zip(runs, exact, strict=True)])
        for name in turns
    }
    peer = min(best, key=times.get)
    speed_row(
        work, peer, times[peer], times["ours"], target, f"loss {losses['ours']:.4f}, its {losses[peer]:.4f}"
    )
    for worker in (ours, *(entry[3] for entry in found.values())):
        worker.close()


def _text(part):
    return data_file(f"wikitext/wiki.{part}.raw").read_text()


def embedder(options):
    """The loss is 1 - cosine."""
    text = _text("test")
    documents = [[text[first : first + 60_000]] for first in range(0, 200_000 * options.rounds, 200_000)]

    def loss_of(found, expected):
        return float(
            1
            - np.mean(
                (found * expected).sum(1) / np.linalg.norm(found, axis=1) / np.linalg.norm(expected, axis=1)
            )
        )

    work = "granite-embedding-small-english-r2, 8192 tokens"
    compare(work, "embed", EMBEDDER, options.embedder, documents, [1], loss_of, lambda _: 0.005, 2.5, options)


def reranker(options):
    """The loss is the share of pairs of passages whose order is swapped."""
    tokenizer, text, chance, samples = (
        AutoTokenizer.from_pretrained(RERANKER),
        _text("valid"),
        random.Random(0),
        [],
    )
    for first in range(0, 200_000 * options.rounds, 200_000):
        part = text[first : first + 200_000]
        starts = [
            x[0] for x in tokenizer(part, return_offsets_mapping=True, verbose=False)["offset_mapping"][1:]
        ]
        cuts = np.cumsum([0, *(chance.randint(50, 400) for _ in range(100))])
        passages = [part[starts[a] : starts[b]] for a, b in itertools.pairwise(cuts)]
        query = " ".join(chance.choice(passages).split()[10:20])
        samples.append([[query, passage] for passage in passages])

    def loss_of(found, expected):
        return float(((found[:, None] - found) * (expected[:, None] - expected) < 0).sum() / (100 * 99))

    work = "ms-marco-MiniLM-L6-v2, 100 passages"
    compare(
        work,
        "rerank",
        RERANKER,
        options.reranker,
        samples,
        [4, 32],
        loss_of,
        lambda ours: 2 * ours,
        1.5,
        options,
    )


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--python", required=True)
    arguments.add_argument("--folder", type=Path, required=True)
    arguments.add_argument("--embedder", help=f"{EMBEDDER}, converted")
    arguments.add_argument("--reranker", help=f"{RERANKER}, converted")
    arguments.add_argument(
        "--peers", nargs="+", choices=PEERS, default=PEERS, help="torch, and then any others"
    )
    arguments.add_argument("--rounds", type=int, default=5)
    options = parse_parts(arguments, embedder, reranker)
    start()
    for part in options.parts:
        part(options)
