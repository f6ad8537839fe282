"""`twinyoke analyze`"""

import contextlib
import re
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..display import print_json
from ..inputs import AsJson, LowestPrecision, MachineName, Plot, check_outputs, lowered
from .display import print_analysis

_BUDGET = re.compile(r"(?:accelerators?=)?(\d{1,6})|(?:memory=)?(\d+\.?\d*(?:e\d+)?)([kmgt]?)(i?)(b?)")


def analyze(
    file: Annotated[Path, typer.Argument(help="C, C++, LLVM IR (.ll), or Python with numba functions.")],
    entry: Annotated[str | None, typer.Option(help="The function to analyse, if that is not clear.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help="A size or a count; repeatable.")
    ] = None,
    include: Annotated[list[str] | None, typer.Option("-I", metavar="FOLDER", help="As for clang.")] = None,
    define: Annotated[list[str] | None, typer.Option("-D", metavar="MACRO", help="As for clang.")] = None,
    machine: MachineName = "local",
    budget: Annotated[
        list[str] | None, typer.Option(help="As in accelerators=2,memory=16GB. The memory is that of each.")
    ] = None,
    lowest_precision: LowestPrecision = None,
    refinement: Annotated[
        int | None, typer.Option(help="Parts to unfold recursion over halves into.")
    ] = None,
    time_limit: Annotated[float, typer.Option(help="Seconds after which the search stops.")] = 10.0,
    plot: Plot = None,
    as_json: AsJson = False,
) -> None:
    """Predict what an accelerator would buy a program, and for which of its parts."""
    from twinyoke import analysis

    check_outputs([], [file, Path(machine)], plot)
    with contextlib.redirect_stdout(sys.stderr):  # A Python file may print as it is imported.
        result = analysis.analyze(
            file,
            entry=entry,
            values=_values(settings or []),
            include=include or [],
            define=define or [],
            machine=machine,
            lowest_precision=lowered(lowest_precision),
            refinement=refinement,
            time_limit=time_limit,
            **_budget(budget or []),
        )
    if plot:
        from .plot import plot_analysis

        plot_analysis(plot, result)
    if as_json:
        content = {name: value for name, value in vars(result).items() if name != "graph"}
        print_json({"figures": "predicted", **content})
    else:
        print_analysis(result)


def _values(settings: list[str]) -> dict[str, str]:
    values: dict[str, str] = {}
    for setting in (item for text in settings for item in re.split(r",(?=[^,\]]*=)", text)):
        name, _, value = (side.strip() for side in setting.partition("="))
        if not (name and value):
            raise ValueError(f"--set takes NAME=VALUE, as in --set n=4096, not {setting!r}")
        if values.setdefault(name, value) != value:
            raise ValueError(f"--set gives {name} twice, as {values[name]} and as {value}")
    return values


def _budget(texts: list[str]) -> dict[str, Any]:
    budget: dict[str, Any] = {}
    for part in (item for text in texts for item in text.split(",")):
        found = _BUDGET.fullmatch(part.lower().replace(" ", ""))
        if not found or not (found[1] or found[3] or found[5]):
            raise ValueError(f"--budget takes accelerators=2, memory=16GB or both, not {part!r}")
        if found[1]:
            budget["accelerators"] = int(found[1])
        else:
            power = " kmgt".index(found[3] or " ")
            budget["device_memory"] = float(found[2]) * (1024 if found[4] else 1000) ** power
    return budget
