"""`twinyoke ggml`: the llama.cpp backend's commands."""

from __future__ import annotations

import codecs
import math
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .display import note
from .ggml_display import print_diff, print_json, print_report

if TYPE_CHECKING:
    from twinyoke.ggml.runners import Runner

app = typer.Typer(
    help="Run llama.cpp on our kernels or another device, and check that device.", no_args_is_help=True
)

ModelFile = Annotated[Path, typer.Argument(metavar="MODEL.gguf", show_default=False)]
DeviceName = Annotated[
    str,
    typer.Option("--device", metavar="D", help="host, tile, a torch device such as cuda, or a Python file."),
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
Threads = Annotated[int | None, typer.Option(metavar="N", min=1, max=512, show_default="one for each core")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def _open(path: Path, device: str, only: str | None, exclude: str | None, layers: int | None) -> Runner:
    from twinyoke.ggml.model import check_gguf
    from twinyoke.ggml.registration import open_runner

    check_gguf(path)
    runner = open_runner(device, only, exclude)
    if layers is not None and not runner.memory:
        raise ValueError("--layers is for devices with memory of their own; host chooses op by op")
    return runner


@app.command()
def library() -> None:
    """Build the library for GGML_BACKEND_PATH, and print its path."""
    from twinyoke.ggml.library import build_library

    print(build_library())


@app.command()
def run(
    model: ModelFile,
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue.")],
    device: DeviceName = "host",
    only: Only = None,
    exclude: Except = None,
    layers: Layers = None,
    max_new_tokens: Annotated[
        int, typer.Option(metavar="N", min=1, help="The most tokens to generate.")
    ] = 128,
    threads: Threads = None,
) -> None:
    """Continue a prompt with the likeliest tokens, printing the text as it comes."""
    from twinyoke.ggml.model import Model

    if not prompt:
        raise ValueError("the prompt is empty")
    runner = _open(model, device, only, exclude, layers)
    with Model(model, runner, layers=layers, threads=threads) as loaded:
        tokens = loaded.encode(prompt)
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
                print(decoder.decode(loaded.piece(fed[0])), end="", flush=True)
    print(decoder.decode(b"", final=True), flush=True)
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
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", show_default="three sentences")] = None,
    threads: Threads = None,
    as_json: AsJson = False,
) -> None:
    """Run against ggml's CPU, and name the first tensor that diverges. Exits with 3 if one does."""
    from twinyoke.ggml.diff import PROMPT, diff

    runner, text = _open(model, device, only, exclude, layers), PROMPT if prompt is None else prompt
    result = diff(
        model, runner, text, layers=layers, threads=threads, progress=lambda stage: note(f"{stage} ...")
    )
    (print_json if as_json else print_diff)(result)
    if result.diverges:
        sys.exit(3)
