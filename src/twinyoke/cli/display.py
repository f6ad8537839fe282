"""Progress goes to standard error, and reports to standard output."""

import time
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
    """A bar for each stage on a terminal, and a line for each elsewhere, with a remark every half minute.

    The function takes a stage's name, its steps done, and its steps in all. A remark may follow a colon.
    """
    console = open_console(stderr=True)
    label = rich.progress.TextColumn("{task.description}", markup=False)
    columns = (label, rich.progress.BarColumn(), rich.progress.TimeElapsedColumn())
    with rich.progress.Progress(*columns, console=console, disable=not console.is_terminal) as bars:
        last_remark = time.monotonic()

        def update(stage: str, done: int, steps: int) -> None:
            nonlocal last_remark
            if done == 0:
                bars.add_task(stage, total=steps)
                if not console.is_terminal:
                    console.print(f"{stage} ...")
            elif ":" in stage and not console.is_terminal and time.monotonic() > last_remark + 30:
                console.print(f"{stage} ({done / steps:.0%} done)")
                last_remark = time.monotonic()
            bars.update(bars.task_ids[-1], description=stage, completed=done)

        yield update
