"""`twinyoke ggml`: the llama.cpp backend's commands."""

import functools
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..display import note, print_json
from ..exits import FAULT_FOUND
from ..inputs import AsJson, MaxNewTokens, Prompt, PromptFile, option, read_prompt
from .display import device_title, print_diff, print_report

if TYPE_CHECKING:
    from twinyoke.ggml.runners import Runner


@dataclass(frozen=True)
class Offload:
    """A model, and what part of it goes to which device."""

    model: Annotated[Path, typer.Argument(metavar="MODEL.gguf", help="A model for llama.cpp.")]
    device: Annotated[
        str, option("NAME", "host, tile, tenstorrent, a torch device such as cuda, or a Python file.")
    ] = "host"
    only: Annotated[str | None, option("OPS", "Offload only these, as in MUL_MAT,ADD.")] = None
    exclude: Annotated[str | None, typer.Option("--except", metavar="OPS", help="All but these.")] = None
    layers: Annotated[
        int | None, option("N", "Layers to offload, as llama.cpp's -ngl.", "all", min=0, max=9999)
    ] = None
    threads: Annotated[
        int | None, option("N", "Threads on the CPU.", "one for each core", min=1, max=512)
    ] = None
    plan: Annotated[
        Path | None, option("FOLDER", "The same model, converted: host skips keys as it does.")
    ] = None

    def open_runner(self) -> "Runner":
        from twinyoke.ggml.model import check_gguf
        from twinyoke.ggml.registration import open_runner

        check_gguf(self.model)
        runner = open_runner(self.device, self.only, self.exclude, plan=self.plan)
        if runner.plan:
            note(f"Using {runner.plan.description}.")
        if self.layers is not None and not runner.memory:
            raise ValueError("--layers is for devices with memory of their own; host chooses op by op")
        return runner


def library(as_json: AsJson = False) -> None:
    """Build the library for GGML_BACKEND_PATH, and print its path."""
    from twinyoke.ggml.library import build_library

    path = str(build_library())
    if as_json:
        print_json({"path": path})
    else:
        print(path)


def run(
    offload: Offload,
    prompt: Prompt = None,
    prompt_file: PromptFile = None,
    max_new_tokens: MaxNewTokens = 128,
    as_json: AsJson = False,
) -> None:
    """Continue a prompt with the likeliest tokens, printing the text as it comes."""
    from twinyoke.ggml.generation import generate
    from twinyoke.ggml.model import Model

    text = read_prompt(prompt, prompt_file)
    pieces: list[str] = []
    write = pieces.append if as_json else functools.partial(print, end="", flush=True)
    runner = offload.open_runner()
    with Model(offload.model, runner, layers=offload.layers, threads=offload.threads) as model:
        prefill, *steps = passes = generate(model, text, max_new_tokens, write, note)
    if as_json:
        report = {
            "model": str(offload.model),
            "text": "".join(pieces),
            "prompt_tokens": prefill.tokens,
            "new_tokens": len(passes),
            "seconds": sum(forward.seconds for forward in passes),
            "prefill_seconds": prefill.seconds,
            "device": runner.device.name,
            "emulated": runner.device.emulated,
            "simulated": runner.device.simulated,
        }
        print_json(report)
    else:
        print(flush=True)
    note(f"{device_title(runner.device.name, runner.device.emulated, runner.device.simulated)}.")
    _note_speed("Prompt", *prefill)
    if steps:
        _note_speed("Decode", len(steps), sum(step.seconds for step in steps), steps[-1].device_ops)


def _note_speed(stage: str, tokens: int, seconds: float, ops: int) -> None:
    note(f"{stage}: {tokens} tokens at {tokens / seconds:.1f} tokens/s, with {ops} ops on the device.")


def report(
    offload: Offload,
    tokens: Annotated[int, option("N", "In the pass; 1 is a decode step.", min=1, max=512)] = 128,
    as_json: AsJson = False,
) -> None:
    """For one forward pass: the ops taken and rejected, the splits, the bytes moved, and what to add next."""
    from twinyoke.ggml.model import Model
    from twinyoke.ggml.report import report

    with Model(offload.model, offload.open_runner(), layers=offload.layers, threads=offload.threads) as model:
        result = report(model, tokens)
    (print_json if as_json else print_report)(result)


def diff(
    offload: Offload,
    prompt: Annotated[str | None, option("TEXT", "The text to feed.", "three sentences")] = None,
    prompt_file: PromptFile = None,
    as_json: AsJson = False,
) -> None:
    """Run against ggml's CPU, and name the first tensor that diverges. Exits with 3 if one does."""
    from twinyoke.ggml.diff import PROMPT, diff

    text = PROMPT if prompt is None and prompt_file is None else read_prompt(prompt, prompt_file)
    result = diff(
        offload.model, offload.open_runner(), text, layers=offload.layers, threads=offload.threads,
        progress=lambda stage: note(f"{stage} ..."),
    )  # fmt: skip
    (print_json if as_json else print_diff)(result)
    if result.diverges:
        sys.exit(FAULT_FOUND)
