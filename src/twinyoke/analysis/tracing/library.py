"""Calls of functions that the module does not define."""

import math
import re
from collections.abc import Sequence

from ..llvm.syntax import POINTER, Instruction, Type
from ..polytopes import affine
from ..polytopes.affine import Integer
from .arithmetic import LATENCIES, product, times, unknown_of
from .blas import record_routine
from .recorder import Recorder
from .tree import Access
from .values import DATA, Pointer, Real, Value, combined, opaque

_MATH = {
    "function": "exp exp2 exp10 expm1 log log2 log10 log1p pow powi sin cos tan asin acos atan atan2 sinh "
    "cosh tanh asinh acosh atanh erf erfc lgamma tgamma cbrt hypot fmod remainder ldexp cabs cexp clog csqrt",
    "sqrt": "sqrt",
    "compare": "fmin fmax minnum maxnum minimum maximum",
    "convert": "floor ceil round roundeven rint nearbyint trunc lround llround lrint llrint",
    "": "fabs copysign",
}
_CLASS = {name: kind for kind, names in _MATH.items() for name in names.split()}
_SILENT = re.compile(
    r"llvm\.(lifetime|dbg|assume|stack|experimental\.noalias|prefetch|invariant|is\.|objectsize|va_|eh\.|use)|"
    r"__cxa_|__mul[sdx]c3|NRT_(incref|decref|MemInfo_call_dtor)|numba_(gil|do_raise|fatal)|omp_|_ZNSa"
)
_WITH_EFFECTS = re.compile(
    r"_*(isoc\d+_)?(v?[fs]?n?printf(_chk)?|f?puts|putchar|f?putc|fflush|perror|fopen|fclose|ato[ifl]l?|"
    r"strto(u?ll?|d|f)|str(n?cmp|len)|getenv|s?rand(om)?|[sdl]rand48|clock|time|exit|errno_location)|"
    r"_ZNSo|_ZSt(ls|4endl|16__ostream)|_ZNSt(3__1)?6chrono.*now|_ZNSt8ios_base"
)
_FILLS = re.compile(r"_*(isoc\d+_)?([fs]?scanf|fread|fgets|clock_gettime|gettimeofday)")
_ALLOCATORS = {
    "malloc": 0,
    "aligned_alloc": 1,
    "memalign": 1,
    "_mm_malloc": 0,
    "posix_memalign": 2,
    "calloc": 0,
}
REPLACED = re.compile(r"NRT_|(_ZN5numba.*int_power_impl.*E[df]x$)")
"""numba's own functions that are not followed, though the module defines them."""
_NUMBA_DATA = 24
"""Where numba's record of an allocation keeps its address."""


def call_library(recorder: Recorder, name: str, call: Instruction, arguments: Sequence[Value]) -> Value:
    returns = call.type
    base = name.split(".")[1] if name.startswith("llvm.") else name
    if _SILENT.match(name):
        return unknown_of(returns)
    fails = name == "exit" and isinstance(arguments[0], int) and arguments[0] != 0
    fails |= name in ("__assert_fail", "__assert_rtn", "abort")
    if fails and not (recorder.guard.branches or recorder.counters):
        raise ValueError(f"with these values, the program stops with an error at line {recorder.line}")
    if base in ("memcpy", "memmove", "memset"):
        recorder.fill(*arguments[:3])
        return arguments[0]
    if name.startswith("llvm.") and (result := _intrinsic(recorder, name, call, arguments)) is not None:
        return result
    kind = _CLASS.get(base, _CLASS.get(base[:-1]) if base.endswith(("f", "l")) else None)
    if kind is not None:
        return _mathematics(recorder, kind, base, call, arguments)
    if (found := REPLACED.match(name)) and found[1]:  # x ** n, by squaring.
        result, _, _, power = arguments
        floats = call.operands[3].type
        if isinstance(power, int):
            recorder.count("multiply", floats.name, max(0, power.bit_length() + power.bit_count() - 2))
        if not isinstance(power, int) or power < 0:
            recorder.count("divide" if isinstance(power, int) else "function", floats.name)
        recorder.store(result, floats, Real())
        return 0
    if re.fullmatch("__div[sd]c3", name):
        for kind, count in (("multiply", 6), ("add", 3), ("divide", 2)):
            recorder.count(kind, call.operands[1].type.name, count)
        return unknown_of(returns)
    if name in _ALLOCATORS or name.startswith(("_Znwm", "_Znam", "NRT_MemInfo_alloc")):
        return _allocate(recorder, name, arguments)
    if name == "free" or name.startswith(("_ZdlPv", "_ZdaPv")):
        if isinstance(freed := arguments[0], Pointer) and not freed.array.is_input:
            freed.array.outlives = False
        return 0
    if name in ("abs", "labs", "llabs"):
        return _magnitude(arguments[0])
    if record_routine(recorder, name, arguments):
        return 0 if returns.kind == "int" else unknown_of(returns)
    if _WITH_EFFECTS.fullmatch(name) or (name.startswith("_Z") and _WITH_EFFECTS.match(name)):
        recorder.pin(f"it calls {'a stream or a clock' if name.startswith('_Z') else name}")
        return unknown_of(returns)
    if _FILLS.fullmatch(name) or name == "fwrite":
        _expose(recorder, name, arguments, writes=name != "fwrite")
        return unknown_of(returns)
    return call_unknown(recorder, name, f"the external function {name}", returns, arguments)


def call_unknown(recorder: Recorder, key: str, what: str, returns: Type, arguments: Sequence[Value]) -> Value:
    node = recorder.new_node("routine", key if not key.isdigit() else "call")
    recorder.node.items.append(node)
    with recorder.inside(node):
        if (operations := recorder.settings.whole(f"call:{key}")) is None:
            node.unknowns.append(recorder.unknown(f"the work of {what}", f"call:{key}=FLOPS", "left out"))
        elif operations:
            recorder.count("external", "float64", operations)
        _expose(recorder, what, arguments, writes=True)
    return unknown_of(returns)


def _expose(recorder: Recorder, what: str, arguments: Sequence[Value], writes: bool) -> None:
    """An unknown function may use any part of its arguments' arrays, and must run on the host."""
    recorder.pin(f"it calls {what}")
    for array in [value.array for value in arguments if isinstance(value, Pointer) and not value.array.text]:
        for is_write in (False, True) if writes else (False,):
            recorder.statement().accesses.append(Access(array, None, 0, is_write))
        if writes:
            recorder.memory.forget([(array, None, 0)], recorder.guard)


def _magnitude(value: Value) -> Value:
    return affine.greatest(value, affine.scale(value, -1)) if isinstance(value, Integer) else opaque(value)


def _intrinsic(recorder: Recorder, name: str, call: Instruction, arguments: Sequence[Value]) -> Value | None:
    base, returns = name.split(".")[1], call.type
    reals = [value for value in arguments if isinstance(value, Real)]
    if base in ("fmuladd", "fma"):
        recorder.count("multiply", returns.name, returns.lanes)
        recorder.count("add", returns.name, returns.lanes)
        return combined([product(reals[0], reals[1]), reals[2]], 1, "add") if len(reals) == 3 else Real()
    if name.startswith("llvm.vector.reduce.") and reals:
        kind = {"fadd": "add", "fmul": "multiply"}.get(name.split(".")[3], "compare")
        recorder.count(kind, returns.name, call.operands[-1].type.lanes)
        return combined(reals, 1, "")
    if base in ("expect", "threadlocal", "launder"):
        return arguments[0]
    if base == "abs":
        return _magnitude(arguments[0])
    if reals or any(isinstance(value, Pointer) for value in arguments):
        return None
    a, b = (*arguments, 0, 0)[:2]
    result: Value = opaque(a, b)
    if name.startswith(("llvm.smul", "llvm.umul")):
        result = times(a, b, recorder.inputs.strides)
    elif isinstance(a, Integer) and isinstance(b, Integer):
        if base[1:] in ("min", "max"):
            result = (affine.least if base[1:] == "min" else affine.greatest)(a, b)
        elif base[1:] in ("add", "sub"):
            result = (affine.add if base[1:] == "add" else affine.subtract)(a, b)
            result = affine.greatest(result, 0) if name.startswith("llvm.usub.sat") else result
        else:
            return unknown_of(returns)
        result = affine.gist(result, recorder.guard.domain)
    return [result, 0] if ".with.overflow" in name else result


def _mathematics(
    recorder: Recorder, kind: str, name: str, call: Instruction, arguments: Sequence[Value]
) -> Value:
    reals, first = [value for value in arguments if isinstance(value, Real)], call.operands[1].type
    exact = {"sqrt": math.sqrt, "floor": math.floor, "ceil": math.ceil, "log2": math.log2}.get(name)
    if kind:
        recorder.count(kind, first.name, first.lanes)
    if exact and reals and (known := reals[0].constant) and 0 < known < math.inf:
        return Real(constant=float(exact(known)))
    if call.type.kind not in ("float", "vector"):
        return unknown_of(call.type)
    return combined(reals, LATENCIES.get(kind, 0), "compare" if kind == "compare" else None)


def _allocate(recorder: Recorder, name: str, arguments: Sequence[Value]) -> Value:
    size = arguments[_ALLOCATORS.get(name, 0)]
    if name == "calloc":
        size = times(size, arguments[1], set())
    inputs = recorder.inputs
    known = size if isinstance(size, int) and size >= 0 else None
    address = Pointer(inputs.new_array(f"memory@{recorder.line}", known, is_input=False), 0)
    if name == "calloc":
        recorder.memory.store((address.array, 0, known or 0), recorder.guard, 0 if known else DATA)
    if name == "posix_memalign":
        recorder.store(arguments[0], POINTER, address)
        return 0
    if name.startswith("NRT"):
        record = Pointer(inputs.new_array("", is_input=False), _NUMBA_DATA)
        recorder.store(record, POINTER, address)
        return record._replace(offset=0)
    return address
