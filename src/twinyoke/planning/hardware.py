"""Whether a profile was measured on this machine's kind of processor. Machines may share a cache folder."""

import contextlib
import functools
import platform
import re
from pathlib import Path

from .machine import Machine


@functools.cache
def this_cpu() -> str:
    """The microarchitecture, and the model where the system tells it: "znver3, AMD EPYC 7B13"."""
    model = platform.processor() if platform.system() == "Windows" else ""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open(errors="replace") as lines:
        model = next((line.partition(":")[2] for line in lines if line.startswith("model name")), "")
    return ", ".join(filter(None, [_microarchitecture(), " ".join(model.split())]))


def other_cpu(machine: Machine) -> str | None:
    """The CPU that the profile was measured on, if it names one that is not this machine's."""
    if machine.host and machine.host.hardware:
        return None if machine.host.hardware == this_cpu() else machine.host.hardware
    # Before format 5, `calibrate` named only the microarchitecture, and only in this sentence.
    found = re.fullmatch(r"Measured on (\S+) with \d+ threads, [\d-]+\.", machine.source)
    return found[1] if found and machine.format < 5 and found[1] != _microarchitecture() else None


def _microarchitecture() -> str:
    import llvmlite.binding as llvm  # It is slow to load, and a machine with no profile never asks.

    return str(llvm.get_host_cpu_name())
