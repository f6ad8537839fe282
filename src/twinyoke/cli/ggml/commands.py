"""`twinyoke ggml`: the llama.cpp backend's commands."""

from __future__ import annotations

import codecs
import functools
import json
import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..display import note
from ..exits import FAULT_FOUND
from ..inputs import AsJson
from ..prompts import MaxNewTokens, Prompt, PromptFile, read_prompt
from .display import print_diff, print_json, print_report

if TYPE_CHECKING:
    from twinyoke.ggml.runners import Runner

app = typer.Typer(
    help="Run llama.cpp on our kernels or another device, and check that device.", no_args_is_help=True
)

ModelFile = Annotated[
    Path, typer.Argument(metavar="MODEL.gguf", help="A model for llama.cpp.", show_default=False)
]
DeviceName = Annotated[
    str,
    typer.Option(
        "--device", metavar="NAME", help="host, tile, a torch device such as cuda, or a Python file."
    ),
]
Only = Annotated[
    str | None, typer.Option("--only", metavar="OPS", help="Offload only these, such as MUL_MAT,ADD.")
]
Except = Annotated[str | None, typer.Option("--except", metavar="OPS", help="Offload all but these.")]
Layers = Annotated[
    int | None,
    typer.Option(
        metavar="N", min=0, max=9999, help="Layers to offload, as llama.cpp's -ngl.", show_default="all"
    ),
]
Threads = Annotated[
    int | None,
    typer.Option(metavar="N", min=1, max=512, help="Threads on the CPU.", show_default="one for each core"),
]


def _open(path: Path, device: str, only: str | None, exclude: str | None, layers: int | None) -> Runner:
    from twinyoke.ggml.model import check_gguf
    from twinyoke.ggml.registration import open_runner

    check_gguf(path)
    runner = open_runner(device, only, exclude)
    if layers is not None and not runner.memory:
        raise ValueError("--layers is for devices with memory of their own; host chooses op by op")
    return runner


@app.command()
def library(as_json: AsJson = False) -> None:
    """Build the library for GGML_BACKEND_PATH, and print its path."""
    from twinyoke.ggml.library import build_library

    path = build_library()
    print(json.dumps({"path": str(path)}) if as_json else path)


@app.command()
def run(
    model: ModelFile,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    device: DeviceName = "host",
    only: Only = None,
    exclude: Except = None,
    layers: Layers = None,
    max_new_tokens: MaxNewTokens = 128,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt with the likeliest tokens, printing the text as it comes."""
    from twinyoke.ggml.model import Model

    text = read_prompt(prompt, prompt_file)
    pieces: list[str] = []
    write = pieces.append if as_json else functools.partial(print, end="", flush=True)
    runner = _open(model, device, only, exclude, layers)
    with Model(model, runner, layers=layers, threads=threads) as loaded:
        tokens = loaded.encode(text)
        if not 0 < len(tokens) < loaded.limit:
            raise ValueError(
                f"the prompt has {len(tokens)} tokens, and this model takes 1 to {loaded.limit - 1}"
            )
        if len(tokens) + max_new_tokens > loaded.limit:
            max_new_tokens = loaded.limit - len(tokens)
            note(f"The model's limit of {loaded.limit} tokens leaves room for {max_new_tokens} new ones.")
        decoder, times, ran = codecs.getincrementaldecoder("utf-8")("replace"), [], []
        with loaded.context(len(tokens) + max_new_tokens) as context:
            fed = tokens
            for _ in range(max_new_tokens):
                runner.ran, start = set(), time.perf_counter()
                logits = context.feed(fed)[0]
                times.append(time.perf_counter() - start)
                ran.append(len(runner.ran))
                if not math.isfinite(logits.max()):
                    raise ValueError(
                        "the logits are not finite: `twinyoke ggml diff` finds where that starts"
                    )
                fed = [int(logits.argmax())]
                if loaded.is_end(fed[0]):
                    break
                write(decoder.decode(loaded.piece(fed[0])))
    write(decoder.decode(b"", final=True))
    report = {
        "model": str(model),
        "text": "".join(pieces),
        "prompt_tokens": len(tokens),
        "new_tokens": len(times),
        "seconds": sum(times),
        "prefill_seconds": times[0],
        "device": runner.device.name,
        "emulated": runner.device.emulated,
    }
    print(json.dumps(report) if as_json else "", flush=True)
    note(f"Device {runner.device.name}{', emulated' * runner.device.emulated}.")
    _note_speed("Prompt", len(tokens), times[0], ran[0])
    if steps := times[1:]:
        _note_speed("Decode", len(steps), sum(steps), ran[-1])


def _note_speed(stage: str, tokens: int, seconds: float, ops: int) -> None:
    note(f"{stage}: {tokens} tokens at {tokens / seconds:.1f} tokens/s, with {ops} ops on the device.")


@app.command()
def report(
    model: ModelFile,
    device: DeviceName = "host",
    only: Only = None,
    exclude: Except = None,
    layers: Layers = None,
    tokens: Annotated[
        int, typer.Option(metavar="N", min=1, max=512, help="In the pass; 1 is a decode step.")
    ] = 128,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """For one forward pass: the ops taken and rejected, the splits, the bytes moved, and what to add next."""
    from twinyoke.ggml.model import Model
    from twinyoke.ggml.report import report

    with Model(model, _open(model, device, only, exclude, layers), layers=layers, threads=threads) as loaded:
        result = report(loaded, tokens)
    (print_json if as_json else print_report)(result)


@app.command()
def diff(
    model: ModelFile,
    device: DeviceName = "host",
    only: Only = None,
    exclude: Except = None,
    layers: Layers = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The text to feed.", show_default="three sentences")
    ] = None,
    prompt_file: PromptFile = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Run against ggml's CPU, and name the first tensor that diverges. Exits with 3 if one does."""
    from twinyoke.ggml.diff import PROMPT, diff

    text = PROMPT if prompt is None and prompt_file is None else read_prompt(prompt, prompt_file)
    runner = _open(model, device, only, exclude, layers)
    result = diff(
        model, runner, text, layers=layers, threads=threads, progress=lambda stage: note(f"{stage} ...")
    )
    (print_json if as_json else print_diff)(result)
    if result.diverges:
        sys.exit(FAULT_FOUND)
