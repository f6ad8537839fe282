"""Read a numba function: compile a copy of it without optimising, and describe its arguments to the trace."""

import inspect
import math
import re
import runpy
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.errors import NumbaError, NumbaWarning

from .llvm.module import Function
from .llvm.sources import check_size, module_of
from .tracing.inputs import Inputs
from .tracing.program import Arguments
from .tracing.settings import Settings
from .tracing.values import Pointer, Real, Value

_DESCRIBED = re.compile(r"([a-z]\w*)?\[(.+)\]|(\d+(?:x\d+)+)")
_type_of: Callable[[object], Any] = numba.typeof


class _Argument(NamedTuple):
    name: str
    type: Any
    value: Any = None
    shape: tuple[int, ...] = ()
    strides: tuple[int, ...] = ()


def function_in(path: Path, entry: str | None) -> Dispatcher:
    """The numba function `entry` of a Python file. This runs the file's top level, as an import would."""
    check_size(path, str(path))
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        names = runpy.run_path(str(path), run_name=path.stem)
    except (Exception, SystemExit) as error:
        raise ValueError(f"importing {path} raised {type(error).__name__}: {error}") from None
    finally:
        sys.path.remove(folder)
    found = {name: value for name, value in names.items() if isinstance(value, Dispatcher)}
    sources = [function.py_func for function in found.values()]
    called = {name for source in sources for name in source.__code__.co_names if name != source.__name__}
    uncalled = [name for name in found if name not in called]
    if (entry := entry or (uncalled[0] if len(uncalled) == 1 else None)) in found:
        return found[entry]
    if not found:
        raise ValueError(f"{path} has no function that is decorated with numba.njit")
    if entry:
        raise ValueError(f"{path} has no numba function {entry!r}, only {', '.join(found)}")
    raise ValueError(f"say with --entry which function to analyse: {', '.join(uncalled or found)}")


def read_function(function: object, settings: Settings) -> tuple[Function, Arguments]:
    if not isinstance(function, Dispatcher):
        raise TypeError(f"the program must be a file's path or a numba.njit function, not {function!r}")
    parameters = inspect.signature(function.py_func).parameters.values()
    declared = function.signatures[0] if len(function.signatures) == 1 else [None] * len(parameters)
    arguments = [_argument(*pair, settings) for pair in zip(parameters, declared, strict=True)]
    if missing := [argument.name for argument in arguments if argument.type is None]:
        raise ValueError(
            f"numba needs the type of {', '.join(missing)}: give a number, as in --set {missing[0]}=100, "
            f"or an array, as in --set '{missing[0]}=float64[100,100]'"
        )
    copy, signature = _unoptimised(function, {}), tuple(argument.type for argument in arguments)
    try:
        with warnings.catch_warnings(action="ignore", category=NumbaWarning):  # They concern only the copy.
            copy.compile(signature)
    except NumbaError as error:
        raise ValueError(f"numba cannot compile {function.py_func.__name__}:\n{error}") from None
    module = module_of(copy.inspect_llvm(signature).encode(), function.py_func.__name__)
    symbol = copy.overloads[signature].fndesc.mangled_name
    entry = next(defined for defined in module.functions.values() if defined.symbol[1:].strip('"') == symbol)

    def given(inputs: Inputs) -> list[Value]:
        results = [Pointer(inputs.new_array(name, is_input=False), 0) for name in ("result", "error")]
        return [*results, *(value for argument in arguments for value in _flattened(argument, inputs))]

    return entry, given


def _unoptimised(function: Dispatcher, copies: dict[Dispatcher, Any]) -> Any:
    """An unoptimised copy of `function` that calls such copies in turn. The originals are not changed."""
    if function not in copies:
        source = function.py_func
        names, cells = dict(source.__globals__), tuple(types.CellType() for _ in source.__closure__ or ())
        twin = types.FunctionType(source.__code__, names, source.__name__, source.__defaults__, cells)
        options: Any = {"debug": True, "_dbg_optnone": True, "boundscheck": False, "error_model": "numpy"}
        copies[function] = numba.njit(twin, locals=function.locals, **options)

        def copied(value: object) -> object:
            return _unoptimised(value, copies) if isinstance(value, Dispatcher) else value

        names |= {name: copied(names[name]) for name in source.__code__.co_names if name in names}
        for cell, original in zip(cells, source.__closure__ or (), strict=True):
            cell.cell_contents = copied(original.cell_contents)
    return copies[function]


def _argument(parameter: inspect.Parameter, declared: Any, settings: Settings) -> _Argument:
    name, value = parameter.name, settings.given(parameter.name)
    value = parameter.default if value is None and parameter.default is not parameter.empty else value
    is_array = isinstance(declared, numba.types.Array)
    if isinstance(value, np.ndarray):
        return _Argument(name, _type_of(value), None, value.shape, value.strides)
    if value is None:
        return _Argument(name, declared if isinstance(declared, numba.types.Number) else None)
    text = str(value).lower().replace(" ", "")
    if found := _DESCRIBED.fullmatch(f"[{text}]" if is_array and text.isdigit() else text):
        try:
            dtype = np.dtype(found[1] or (declared.dtype.name if is_array else "float64"))
            shape = tuple(int(length) for length in re.split("[,x]", found[2] or found[3]))
            if dtype.kind not in "biufc" or min(shape) < 0:
                raise TypeError
        except (TypeError, ValueError):
            raise ValueError(f"--set {name}={value} is not an array such as float64[100,100]") from None
        is_fortran = is_array and declared.layout == "F"
        faster_axes = (shape[:axis] if is_fortran else shape[axis + 1 :] for axis in range(len(shape)))
        kind = numba.types.Array(numba.from_dtype(dtype), len(shape), "F" if is_fortran else "C")
        strides = tuple(dtype.itemsize * math.prod(lengths) for lengths in faster_axes)
        return _Argument(name, kind, None, shape, strides)
    if text in ("true", "false"):
        value = text == "true"
    elif isinstance(value, str):
        value = settings.whole(name, 64) if text.lstrip("+-").isdigit() else float(settings.number(name) or 0)
    if not isinstance(value, int | float | np.integer | np.floating):
        raise ValueError(f"{name} must be a real number or an array, not {type(value).__name__}")
    is_number = isinstance(declared, numba.types.Integer | numba.types.Float)
    return _Argument(name, declared if is_number else _type_of(value), value)


def _flattened(argument: _Argument, inputs: Inputs) -> list[Value]:
    """The IR arguments of numba's ABI. An array is meminfo, parent, size, itemsize, data, shape, strides."""
    name, kind, value, shape, strides = argument
    if isinstance(kind, numba.types.Float):
        return [Real(constant=value)]
    if not isinstance(kind, numba.types.Array):
        return [inputs.settings.integer(name, 64) if value is None else int(value)]
    itemsize = np.dtype(kind.dtype.name).itemsize
    reaches = [stride * max(0, length - 1) for stride, length in zip(strides, shape, strict=True)]
    size = sum(map(abs, reaches)) + itemsize if math.prod(shape) else 0
    array = inputs.new_array(name, size, is_input=True)
    array.is_bulk = True
    data = Pointer(array, -sum(min(0, reach) for reach in reaches))
    return [0, 0, math.prod(shape), itemsize, data, *shape, *strides]
