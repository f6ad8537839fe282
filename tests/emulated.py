"""Dot instructions as plain arithmetic, so that every target's kernels run on any CPU."""

import dataclasses

from twinyoke.kernels.cpu.codegen.values import F32, I8, I16, I32
from twinyoke.kernels.cpu.matmul import dots, microkernel
from twinyoke.kernels.cpu.target import TARGETS, host_target

_BY_NAME = {target.name: target for target in TARGETS}
INT8_TARGETS = [
    dataclasses.replace(_BY_NAME[name], features=_BY_NAME[name].features + more, byte_dot=instruction)
    for name, more, instruction in (
        ("avx512", ("avx512vnni",), "vpdpbusd"),
        ("avx512", (), "vpmaddubsw"),
        ("avx2", ("avxvnni",), "vpdpbusd"),
        ("avx2", (), "vpmaddubsw"),
        ("neon", ("dotprod",), "sdot"),
    )
]


def multiply_add(code, a, b, total):
    if a.element != I32:
        return a.fma(b, total)
    total = (a & -0x10000).bits_as(F32).fma((b & -0x10000).bits_as(F32), total)
    return (a << 16).bits_as(F32).fma((b << 16).bits_as(F32), total)


def _neighbours(x):
    return x.shuffle(x, range(0, x.lanes, 2)) + x.shuffle(x, range(1, x.lanes, 2))


def _add_dots(target, total, unsigned, signed):
    first = unsigned.regrouped(I8).convert("sext" if target.byte_dot == "sdot" else "zext", I32)
    pairs = _neighbours(first * signed.regrouped(I8).convert("sext", I32))
    if target.byte_dot == "vpmaddubsw":
        return total + pairs.min(32767).max(-32768).to(I16)
    return total + _neighbours(pairs)


def _short_dots(a, b):
    return _neighbours(a.convert("sext", I32) * b.convert("sext", I32))


def emulate(target, monkeypatch):
    """A target with the vector width, tiles and dot instructions of `target`, that this CPU can run."""
    monkeypatch.setattr(dots, "add_dots", _add_dots)
    monkeypatch.setattr(dots, "short_dots", _short_dots)
    monkeypatch.setattr(dots, "keep_order", lambda vector: vector)
    monkeypatch.setattr(microkernel, "_multiply_add", multiply_add)
    return dataclasses.replace(target, name=f"emulated {target.name}", features=host_target().features)
