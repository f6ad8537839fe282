"""The cost model: can an engine do a piece of work, and how long does it take?

    seconds = launch + further calls + max(operations / rate, bytes / memory bandwidth)

A task runs on one of an engine's units, and gets that unit's share of both.
"""

import bisect
from typing import NamedTuple

from .machine import DType, Engine, Host, Link, OpClass, Processor, Rate

ITEM_BYTES: dict[DType, int] = {
    "float16": 2, "bfloat16": 2, "float32": 4, "float64": 8, "complex64": 8, "complex128": 16,
}  # fmt: skip
MANTISSA_BITS: dict[DType, int] = {"float64": 53, "float32": 24, "float16": 11, "bfloat16": 8}
"""Of the real types, most precise first."""

PRODUCTS = frozenset({"matmul", "reflect", "diamond", "merge"})
"""The op classes that any accelerator takes."""

_REAL: dict[DType, DType] = {"complex64": "float32", "complex128": "float64"}
_GENERAL: dict[OpClass, OpClass] = {
    "linear": "matmul", "chunked": "matmul", "fused": "matmul", "eager": "matmul",
    "reflect": "matmul", "merge": "matmul",
    "softmax": "elementwise", "outer": "elementwise", "copy": "elementwise",
}  # fmt: skip
"""The rate that stands in for an op class that a profile does not list."""


class Work(NamedTuple):
    op: OpClass
    dtype: DType
    operations: float
    """Real floating-point operations: a complex multiply-add is 8."""
    size: float
    """The dimension that the rate depends on."""
    bytes: float = 0.0
    calls: int = 0
    """Calls from Python after the first. Each costs a launch, or on the host a dispatch."""
    otherwise: "Work | None" = None
    """The equivalent work on a processor that has no rate for `op`."""


class Price(NamedTuple):
    seconds: float
    lane: str
    precision: DType
    """What the engine computes in: the work's own type, unless a lower one was allowed."""


class CannotRun(ValueError):
    """The work cannot run on the processor or machine. The message says why."""


def real_type(dtype: DType) -> DType:
    return _REAL.get(dtype, dtype)


def rate_at(rate: Rate, size: float) -> float:
    """Time per operation is a + b / size, since overheads grow one power more slowly than arithmetic."""
    if not isinstance(rate, dict):
        return rate
    sizes = sorted(rate)
    if size >= sizes[-1]:
        return rate[sizes[-1]]
    if size <= sizes[0]:
        return rate[sizes[0]] * max(size, 1.0) / sizes[0]
    index = bisect.bisect(sizes, size)
    low, high = sizes[index - 1], sizes[index]
    share = (1 / low - 1 / size) / (1 / low - 1 / high)
    return 1 / ((1 - share) / rate[low] + share / rate[high])


def _rates(engine: Engine, op: OpClass) -> dict[DType, Rate]:
    return engine.rates.get(_GENERAL.get(op, op), {}) | engine.rates.get(op, {})


def _precisions(dtype: DType, lowest: DType | None) -> list[DType]:
    """The types that work may be done in, best first."""
    real = real_type(dtype)
    lower = [
        other
        for other, bits in MANTISSA_BITS.items()
        if lowest and other != real and MANTISSA_BITS[lowest] <= bits < MANTISSA_BITS[real]
    ]
    return [dtype, real, *lower]


def price(processor: Processor, work: Work, lowest: DType | None = None, *, all_units: bool = False) -> Price:
    """Price `work` on the fastest engine that offers its precision, or else the next one down to `lowest`.

    The work takes one of the engine's units, unless it is a LAPACK call or `all_units` is set.
    """
    if work.otherwise and not any(work.op in engine.rates for engine in processor.engines):
        work = work.otherwise
    dispatch = processor.dispatch if isinstance(processor, Host) else 0.0
    for precision in _precisions(work.dtype, lowest):
        offers = []
        for engine in processor.engines:
            if rate := _rates(engine, work.op).get(precision):
                share = 1 if all_units or work.op.startswith("lapack") else engine.units
                streaming = work.bytes / processor.memory_bandwidth
                busy = max(work.operations / rate_at(rate, work.size), streaming)
                used = work.dtype if precision == _REAL.get(work.dtype) else precision
                fixed = engine.launch + work.calls * max(engine.launch, dispatch)
                offers.append(Price(fixed + share * busy, processor.lane(engine), used))
        if offers:
            return min(offers)
    others = sorted({dtype for engine in processor.engines for dtype in _rates(engine, work.op)})
    listed = any(work.op in engine.rates for engine in processor.engines)
    field = f"rates.{work.op if listed else _GENERAL.get(work.op, work.op)}.{work.dtype}"
    only = f", only {' and '.join(others)}" if others else ""
    raise CannotRun(f"no engine of {processor.name} has {field}{only}")


def streaming_seconds(processor: Processor, size: float) -> float:
    """For work that only reads and writes `size` bytes, and so needs no rate."""
    return min(engine.launch for engine in processor.engines) + size / processor.memory_bandwidth


def transfer_seconds(link: Link, size: float, messages: float = 1) -> float:
    return messages * link.latency + size * link.streams / link.bandwidth


def check_lowest(lowest: object) -> None:
    if lowest is not None and lowest not in MANTISSA_BITS:
        raise ValueError(f"lowest_precision must be one of {', '.join(MANTISSA_BITS)}, not {lowest!r}")
