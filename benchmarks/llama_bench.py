"""Stock llama-bench with the device host, against the same binary without it.

    make llama && .venv/bin/python benchmarks/llama_bench.py [smollm2] [tinyllama]

Each run is a process of its own, and the two sides take turns. The second model has TinyLlama's shape and
random weights; making it takes 5 GB of disk, and timing it half an hour.
"""

import json
import os
import statistics
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from options import parse_parts, parser

ROOT = Path(__file__).parents[1]
os.environ.setdefault("TWINYOKE_LLAMA", str(ROOT / "build/llama"))
sys.path += [str(ROOT / "tests"), f"{os.environ['TWINYOKE_LLAMA']}/python"]

import llvmlite.binding as llvm  # noqa: E402
from random_gguf import TINYLLAMA, write_random  # noqa: E402
from with_llama import FOLDER, quantized, stock  # noqa: E402
from with_llama import smollm2 as smollm2_file  # noqa: E402

from twinyoke.kernels.cpu.target import host_byte_target  # noqa: E402
from twinyoke.timing import in_turns  # noqa: E402

THREADS = 2
WORK = [
    ("q8_0", 512, 0, 1.7),
    ("q4_k_m", 512, 0, 1.7),
    ("q4_0", 512, 0, 0.95),
    ("f16", 512, 0, None),
    *[(kind, 0, 64, 0.95) for kind in ("q8_0", "q4_k_m", "q4_0", "f16")],
    ("q8_0", 8000, 0, 1.8),
]


def tinyllama_file(kind):
    whole = FOLDER / "models/tinyllama.gguf"
    if not whole.exists():
        with ProcessPoolExecutor(1) as apart:  # A child inherits this process's peak of memory.
            apart.submit(write_random, whole.with_suffix(".part"), TINYLLAMA).result().rename(whole)
    path = whole if kind == "f16" else whole.with_stem(f"tinyllama-{kind}")
    return path if path.exists() else quantized(whole, kind)


def check(path):
    command = [Path(sys.executable).with_name("twinyoke"), "ggml", "diff", path, "--device", "host:always"]
    environment = os.environ | {"PYTHONPATH": str(FOLDER / "python")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SystemExit(f"wrong result for {path}:\n{done.stdout}{done.stderr}")


def run(device, *arguments):
    """Tokens a second, and the most megabytes that were resident."""
    options = stock("llama-bench", "-t", THREADS, "-o", "json", *arguments, device=device)
    with subprocess.Popen(**options, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        (result,) = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
    assert ("twinyoke" in result["backends"]) == bool(device)
    return statistics.median(result["samples_ts"]), usage.ru_maxrss * 1024 / 1e6


def table(name, path_of, rounds, repeats):
    for kind in dict.fromkeys(kind for kind, *_ in WORK):
        check(path_of(kind))
        run("host", "-m", path_of(kind), "-p", 512, "-n", 0, "-r", 1, "--no-warmup")  # Compiles and measures.
    print(
        f"\n| {name} | Baseline's tokens/s | Ours | Result | Target | Baseline's MB | Ours |\n{'|---' * 7}|"
    )
    for kind, prompt, generated, target in WORK:
        is_long = prompt > 512
        arguments = ["-m", path_of(kind), "-p", prompt, "-n", generated]
        arguments += ["-r", 1, "--no-warmup"] if is_long else ["-r", repeats]
        # Decode should differ by next to nothing, which takes more rounds to see.
        count = (rounds + 1) // 2 if is_long else rounds * (1 if prompt else 2)
        sides = in_turns([partial(run, device, *arguments) for device in (None, "host")], count)
        (theirs, their_memory), (ours, memory) = (
            map(statistics.median, zip(*side, strict=True)) for side in sides
        )
        ratio = statistics.median(b[0] / a[0] for a, b in zip(*sides, strict=True))
        verdict = f"{target}x{'' if ratio >= target else ', missed'}" if target else ""
        work = f"{kind.upper()}, {f'prefill of {prompt}' if prompt else 'decode'}"
        cells = (
            work,
            f"{theirs:.1f}",
            f"{ours:.1f}",
            f"{ratio:.2f}x",
            verdict,
            f"{their_memory:.0f}",
            f"{memory:.0f}",
        )
        print(f"| {' | '.join(cells)} |", flush=True)


def smollm2():
    table("SmolLM2-135M", smollm2_file, 5, 3)


def tinyllama():
    table("TinyLlama's shape", tinyllama_file, 2, 1)


if __name__ == "__main__":
    options = parse_parts(parser(__doc__), smollm2, tinyllama)
    cpu = f"{llvm.get_host_cpu_name()} ({host_byte_target().name})"
    print(f"{cpu}, {THREADS} threads. All figures are measured.")
    for part in options.parts:
        part()
