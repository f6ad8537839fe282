"""The host and the device, as the split models them: each runs one task at a time, on all of its units."""

import sys
from collections.abc import Iterator

from twinyoke.planning.machine import LOOP_CLASSES, Accelerator, Engine, Host, Machine, OpClass, Rate
from twinyoke.planning.profiles import as_used, assumed_machine, host_of, with_assumed

_LIBRARY: tuple[OpClass, ...] = ("lapack_factor", "lapack_solve", "lapack_svd", "lapack_svdvals", "lapack_qr")


def host_side(machine: Machine) -> tuple[Host, set[OpClass]]:
    """A loop has one core, and a library call has all. Also returns the classes whose rates are assumed."""
    host, assumed = as_used(host_of(machine)), set[OpClass]()
    for dtype in ("float32", "float64"):
        if any(dtype in engine.rates.get("matmul", ()) for engine in host.engines):
            host, missing = with_assumed(host, _LIBRARY, dtype)
            assumed.update(missing)
    loops = _loop_rates(host)
    assumed.update(op for op in LOOP_CLASSES if op not in loops)
    rates = {op: {"float64": rate} for op, rate in (_loop_rates(host_of(assumed_machine())) | loops).items()}
    engines = []
    for engine in host.engines:
        library_rates = {op: rate for op, rate in engine.rates.items() if op not in rates}
        engines.append(engine.model_copy(update={"units": 1, "rates": library_rates}))
    engines.append(Engine.model_validate({"name": "loops", "kind": "vector", "rates": rates}))
    fields = {"engines": tuple(engines), "shared_cores": True, "startup": 0.0, "dispatch": 0.0}
    return host.model_copy(update=fields), assumed


def _loop_rates(host: Host) -> dict[OpClass, Rate]:
    """The loop rates of one core. Sizes below the smallest measured one get that one's rate."""

    def per_core(rate: Rate, units: int) -> Rate:
        return _scaled({1: rate[min(rate)], **rate} if isinstance(rate, dict) else rate, 1 / units)

    return {
        op: per_core(rate, engine.units)
        for engine in host.engines
        for op in LOOP_CLASSES
        if (rate := engine.rates.get(op, {}).get("float64"))
    }


def _scaled(rate: Rate, factor: float) -> Rate:
    return {size: value * factor for size, value in rate.items()} if isinstance(rate, dict) else rate * factor


def device_choices(machine: Machine, budget: int) -> Iterator[tuple[Accelerator, int]]:
    """Each kind of accelerator, with each count worth trying. A larger budget repeats the machine's last."""
    kinds: dict[str, list[Accelerator]] = {}
    for accelerator in machine.accelerators:
        kinds.setdefault(accelerator.model_dump_json(exclude={"name"}), []).append(accelerator)
    for alike in kinds.values():
        added = max(0, budget - len(machine.accelerators)) if machine.accelerators[-1] in alike else 0
        limit = min(budget, len(alike) + added)
        for number in sorted({limit, *(2**power for power in range(limit.bit_length()))} - {0}):
            yield alike[0], number


def device_side(accelerator: Accelerator, number: int) -> Accelerator:
    """`number` accelerators as one, behind one link. Its memory is unlimited: the selection checks that."""
    engines = []
    for engine in accelerator.engines:
        rates = {
            op: {dtype: _scaled(rate, number) for dtype, rate in by_dtype.items()}
            for op, by_dtype in engine.rates.items()
        }
        engines.append(engine.model_copy(update={"units": 1, "rates": rates}))
    return accelerator.model_copy(
        update={
            "engines": tuple(engines),
            "memory_bytes": sys.float_info.max,
            "memory_bandwidth": number * accelerator.memory_bandwidth,
            "link": accelerator.link.model_copy(update={"streams": 1}),
        }
    )
