"""Find, read and write machine profiles."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from twinyoke.files import cache_folder, read_record, replaced_together, write_atomically

from .cost import Work, price, real_type
from .hardware import other_cpu, this_cpu
from .machine import FORMAT, DType, Host, Machine, OpClass, Rate
from .threads import blas_threads

log = logging.getLogger("twinyoke")

MAX_PROFILE_BYTES = 1 << 20
_SHIPPED = Path(__file__).parent / "machines"


def load_machine(machine: Machine | str | os.PathLike[str] | None = None) -> Machine:
    """A shipped machine by name, or a profile file. With no argument, or "local", this machine."""
    if isinstance(machine, Machine):
        return machine
    if machine is None or str(machine).lower() == "local":
        return local_machine()
    shipped = {path.stem: path for path in sorted(_SHIPPED.glob("*.json"))}
    path = shipped.get(str(machine).lower(), Path(machine))
    if not path.is_file():
        raise ValueError(f"the machine {str(machine)!r} is no file, and none of local, {', '.join(shipped)}")
    return read_profile(path)


def local_profile_path() -> Path:
    return cache_folder() / "machine.json"


class OtherCpu(ValueError):
    """The stored profile is sound, but another machine measured it."""


def _path_for_this_cpu() -> Path:
    return local_profile_path().with_name("machines") / f"{_digest(this_cpu())}.json"


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:32]


def write_local_profile(machine: Machine) -> None:
    """A copy is kept for this kind of CPU, in case another machine that shares the cache calibrates later."""
    with replaced_together(paths := [local_profile_path(), _path_for_this_cpu()]):
        for path in paths:
            write_profile(machine, path)
    local_machine.cache_clear()


def read_local_profile() -> tuple[Path, Machine]:
    """The stored profile that holds for this machine, and its file."""
    machine = read_profile(path := local_profile_path())
    if other := other_cpu(machine):
        if not (own := _path_for_this_cpu()).exists():
            raise OtherCpu(f"the profile {path} is of another CPU ({other}) than this one ({this_cpu()})")
        machine = read_profile(path := own)
    if not machine.host:
        raise ValueError(f"the profile {path} has no host")
    return path, machine


@functools.cache
def local_machine() -> Machine:
    """What `twinyoke calibrate` measured, or else assumed figures. It never measures anything."""
    try:
        return read_local_profile()[1]
    except (FileNotFoundError, NotADirectoryError):
        log.info("twinyoke: planning with assumed rates; `twinyoke calibrate` measures this machine's")
    except (ValueError, OSError) as error:
        log.warning("twinyoke: planning with assumed rates until you run `twinyoke calibrate`: %s", error)
    return assumed_machine()


@functools.cache
def assumed_machine() -> Machine:
    return read_profile(_SHIPPED / "assumed.json")


def cached_profile(conditions: object, measure: Callable[[], Machine]) -> Machine:
    """A profile that holds only on this CPU and under `conditions`, such as a build. First use measures it.

    Each has a file of its own, written whole. So processes need no lock, and `local_machine` is not affected.
    """
    path = cache_folder() / "profiles" / f"{_digest((this_cpu(), conditions))}.json"
    with contextlib.suppress(OSError, ValueError):  # It is missing or damaged.
        return read_profile(path)
    machine = measure()
    try:
        write_profile(machine, path)
    except OSError as error:
        log.info("twinyoke: measured rates cannot be kept, so the next run measures again: %s", error)
    return machine


def host_of(machine: Machine) -> Host:
    """The machine's host. For a profile that describes only a card, this machine's host."""
    host = machine.host or local_machine().host
    assert host
    return host


def as_used(host: Host) -> Host:
    """This machine's host with the threads that are in use. Any other stays as its profile has it."""
    return host.with_units(blas_threads()) if host in (local_machine().host, assumed_machine().host) else host


def with_assumed(host: Host, ops: Sequence[OpClass], dtype: DType) -> tuple[Host, list[OpClass]]:
    """The host with assumed rates, scaled by its matmul rate, for the `ops` that it lacks; and those ops."""
    dtype = real_type(dtype)
    missing = [op for op in ops if not any(dtype in engine.rates.get(op, ()) for engine in host.engines)]
    if not missing:
        return host, missing
    assumed, product = host_of(assumed_machine()).with_units(host.units), Work("matmul", dtype, 1e12, 1024)
    ratio = price(assumed, product).seconds / price(host, product).seconds
    rates: dict[OpClass, dict[DType, Rate]] = {}
    for engine, op in itertools.product(assumed.engines, missing):
        if isinstance(rate := engine.rates.get(op, {}).get(dtype), dict):
            rates[op] = {dtype: {size: value * ratio for size, value in rate.items()}}
        elif rate:
            rates[op] = {dtype: rate * ratio}
    matrix = next(engine for engine in host.engines if "matmul" in engine.rates)
    completed = matrix.model_copy(update={"rates": matrix.rates | rates})
    engines = tuple(completed if engine is matrix else engine for engine in host.engines)
    return host.model_copy(update={"engines": engines}), missing


def read_profile(path: Path) -> Machine:
    return read_record(path, Machine, "profile", FORMAT, MAX_PROFILE_BYTES)


def write_profile(machine: Machine, path: Path) -> None:
    write_atomically(path, (machine.model_dump_json(indent=2) + "\n").encode())
