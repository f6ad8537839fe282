"""Progress goes to standard error, and reports to standard output."""

import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import rich.progress
from rich import box
from rich.console import Console
from rich.table import Table


def open_console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


def note(message: str) -> None:
    open_console(stderr=True).print(message)


def show(*parts: str | Table, min_width: int = 0) -> None:
    """Print lines of text as they are, and fit tables to the terminal's width, or to `min_width`."""
    console = open_console()
    console.width = max(console.width, min_width)
    for part in parts:
        console.print(part, soft_wrap=isinstance(part, str))


def show_notes(notes: Iterable[str]) -> None:
    show(*(f"Note: {message}." for message in notes))


def print_json(report: object) -> None:
    """Dataclasses become objects. JSON has no NaN or infinity, so those become null."""
    text = json.dumps(report, default=dataclasses.asdict)
    print(json.dumps(json.loads(text, parse_constant=lambda _: None)))


def duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 1 else ("ms", 1e-3) if seconds >= 1e-3 else ("us", 1e-6)
    return f"{seconds / size:.3g} {unit}" if seconds / size < 999 else f"{seconds / size:,.0f} {unit}"


def table(columns: Iterable[str], rows: Iterable[Iterable[str]]) -> Table:
    result = Table(*columns, box=box.SIMPLE_HEAD)
    for row in rows:
        result.add_row(*row)
    return result


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Yields `update(stage, steps done, steps in all)`. A call with 0 steps done starts a new stage.

    On a terminal, each stage gets a bar. Elsewhere it gets a line.
    """
    console = open_console(stderr=True)
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = (label, rich.progress.BarColumn(), rich.progress.TimeElapsedColumn())
    with rich.progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:

        def update(stage: str, done: int, steps: int) -> None:
            if done == 0:
                bars.add_task(stage, total=steps)
                if not console.is_terminal:
                    console.print(f"{stage} ...")
            bars.update(bars.task_ids[-1], description=stage, completed=done)

        yield update
