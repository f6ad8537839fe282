"""Trace a whole program from its entry function."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from ..llvm.control import ControlFlow
from ..llvm.module import Function
from .calls import Calls
from .frame import Frame
from .inputs import Inputs
from .library import call_unknown
from .loops import run_loop
from .recorder import Recorder
from .settings import Settings
from .tree import Node
from .values import Value

MAX_BLOCKS = 100_000
"""The most visits to basic blocks, which bounds the time of a trace."""


Arguments: TypeAlias = Callable[[Inputs], list[Value]]


class Trace(NamedTuple):
    root: Node
    strides: set[int]
    """The constants that counters were multiplied by, which are the candidates for row lengths."""


def trace(entry: Function, settings: Settings, given: Arguments | None = None) -> Trace:
    """`given`, if present, builds the entry's arguments. Otherwise they come from `settings`."""
    recorder, control_of, visits = Recorder(entry, settings), functools.cache(ControlFlow), itertools.count()

    def tick() -> None:
        if next(visits) > MAX_BLOCKS:
            raise ValueError(
                f"the program passes through more than {MAX_BLOCKS:,} blocks outside its loops, last at line "
                f"{recorder.line} of {recorder.function.name}: choose a smaller size, or another --entry"
            )

    def follow(function: Function, arguments: Sequence[Value]) -> tuple[Node, Value]:
        control, node = control_of(function), recorder.new_node("function", function.name)
        node.function, node.lines, node.recurs = function.name, control.body.lines, function.is_recursive
        with recorder.inside(node):
            recorder.function, recorder.line = function, function.line
            if control.is_irreducible:
                what = f"{function.name}, which jumps into the middle of a loop"
                return node, call_unknown(recorder, function.name, what, function.result, arguments)
            frame = Frame(recorder, calls, control, run_loop, tick)
            for parameter, value in zip(function.parameters, arguments, strict=True):
                frame.registers[parameter.register] = value
            result = frame.result(frame.run(control.body, recorder.guard))
        return node, result

    calls = Calls(recorder, follow)
    inputs = recorder.inputs
    root, _ = calls.enter(entry, given(inputs) if given else list(map(inputs.argument, entry.parameters)))
    settings.check_complete()
    return Trace(root, inputs.strides)
