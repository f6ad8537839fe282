"""Instruction sets as data. Kernels read the vector width and register tile from here."""

import functools
import os
from dataclasses import dataclass, replace
from typing import Literal

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    name: str
    features: tuple[str, ...]
    """What the CPU must have, by LLVM's names. The code uses nothing else."""
    lanes: int
    """32-bit elements in a vector."""
    tile_rows: int
    tile_vectors: int
    """The microkernel keeps tile_rows x tile_vectors sums in registers."""
    long_tile: tuple[int, int]
    """The same for long products, which can afford a tile that suits fewer sizes. Both are even."""
    bf16_dot: str | None = None
    """The intrinsic for sum[i] += a[2i] b[2i] + a[2i + 1] b[2i + 1], if there is one."""
    byte_dot: Literal["vpdpbusd", "vpmaddubsw", "sdot"] | None = None
    """The instruction that multiplies bytes, in the targets for integer products."""

    @property
    def tile_columns(self) -> int:
        return self.tile_vectors * self.lanes


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")

# Best first.
TARGETS = (
    Target("avx512-bf16", (*_AVX512, "avx512bf16"), 16, 8, 2, (6, 4), "llvm.x86.avx512bf16.dpbf16ps.512"),
    Target("avx512", _AVX512, 16, 8, 2, (6, 4)),
    Target("avx2", _AVX2, 8, 6, 2, (6, 2)),
    Target("neon-bf16", ("neon", "bf16"), 4, 4, 4, (4, 4), "llvm.aarch64.neon.bfdot.v4f32.v8bf16"),
    Target("neon", ("neon",), 4, 4, 4, (4, 4)),
)

# Their tiles are smaller, because each sum is held twice: as an integer, and as a float.
BYTE_TARGETS = (
    Target("avx512-vnni", (*_AVX512, "avx512vnni"), 16, 6, 2, (6, 2), byte_dot="vpdpbusd"),
    Target("avx-vnni", (*_AVX2, "avxvnni"), 8, 4, 2, (4, 2), byte_dot="vpdpbusd"),
    Target("avx2", _AVX2, 8, 4, 2, (4, 2), byte_dot="vpmaddubsw"),
    Target("neon-dot", ("neon", "dotprod"), 4, 4, 3, (4, 2), byte_dot="sdot"),
)


def host_targets(targets: tuple[Target, ...] = TARGETS) -> list[Target]:
    """The targets that this CPU can run, best first."""
    try:
        features = {name for name, present in llvm.get_host_cpu_features().items() if present}
    except RuntimeError:  # LLVM cannot list them on every operating system.
        features = set()
    if llvm.get_process_triple().startswith(("aarch64", "arm64")):
        features.add("neon")
    return [target for target in targets if features.issuperset(target.features)]


@functools.cache
def host_target() -> Target | None:
    """The best target for this CPU, or the one that `TWINYOKE_CPU` names. None if it can run none."""
    targets = host_targets()
    wanted = os.environ.get("TWINYOKE_CPU")
    if not wanted:
        return targets[0] if targets else None
    for target in targets:
        if target.name == wanted.lower():
            return target
    names = ", ".join(target.name for target in targets) or "none"
    raise ValueError(f"TWINYOKE_CPU is {wanted!r}, but the targets that this CPU can run are: {names}")


@functools.cache
def host_byte_target() -> Target | None:
    """The best target for integer products. If `TWINYOKE_CPU` names one of them, that one."""
    targets = host_targets(BYTE_TARGETS)
    named = [target for target in targets if target.name == os.environ.get("TWINYOKE_CPU", "").lower()]
    return next(iter(named or targets), None)


@functools.cache
def host_int8_target() -> Target | None:
    """`host_target`, with its vector width and tiles, plus the best instruction that multiplies bytes."""
    floats, integers = host_target(), host_byte_target()
    if floats is None or integers is None:
        return None
    if integers.lanes < floats.lanes:
        return replace(floats, byte_dot="vpmaddubsw")
    features = tuple(dict.fromkeys(floats.features + integers.features))
    return replace(floats, features=features, byte_dot=integers.byte_dot)
