"""Round some floats to bytes with one scale, within the limits that keep `dots.py` exact.

A run's 16 bytes fall into two groups of 8, one for each 16-bit sum. By Cauchy-Schwarz that sum fits if the
two sides' groups have norms of at most 200.5 and 162.5. `vpmaddubsw` also saturates unless each pair of
signed bytes sums to at most 128. Rows that are nearly Gaussian lose under half a bit to these limits. They
apply on every CPU, so that a plan's quality does not depend on the CPU.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codegen.code import Code, round_up
from ..codegen.values import F32, I8, I16, I32, Pointer, Value, Variable
from ..codegen.vector import reduce
from ..target import Target
from .dots import RUN, start_words, zero_point

RUN_BYTES = 4 * RUN
ROUNDER = 1.5 * 2**23
"""Adding it rounds a float to an integer, which it leaves in the lowest bits."""
ROUNDER_BITS = 0x4B400000
TINY = 1e-30
"""A row whose largest element is smaller counts as zeros."""


class Side(NamedTuple):
    """Limits before rounding, which adds at most 1 to a pair and 1.5 to a norm."""

    limits_pairs: bool
    norm: float | None


WEIGHTS = Side(False, 199.0)
"""The unsigned side: weights, and attention's keys."""
ACTIVATIONS = Side(True, 161.0)
"""The signed side: activations, and attention's queries."""
VALUES = Side(False, None)
"""Attention's values. The attention weights that they meet have all the limits."""


def row_words(target: Target, width: int) -> int:
    """The size of a row of activations: its bytes, its starts, and its scale in the last word."""
    return int(round_up(width // 4 + start_words(target, width // 4) + 1, 4))


def reference_scale(x: NDArray[np.floating], side: Side) -> NDArray[np.floating]:
    """For [..., width] rows, as [..., 1]."""
    pairs = x.reshape(*x.shape[:-1], -1, RUN, 2, 2)
    bounds = [abs(x).max(-1) / 127]
    if side.limits_pairs:
        bounds.append(abs(pairs.sum(-1)).max((-3, -2, -1)) / 127)
    if side.norm:
        bounds.append(np.sqrt(np.square(pairs).sum((-3, -1)).max((-2, -1))) / side.norm)
    scale: NDArray[np.floating] = np.max(bounds, 0)[..., None]
    return scale


def group_sums(run: Value) -> Value:
    """From a run's 16 elements to 4 lanes: the first group's sum twice, then the second's."""
    for half in (8, 4):
        run = run.shuffle(run, range(half)) + run.shuffle(run, range(half, 2 * half))
    return run + run.shuffle(run, [1, 0, 3, 2])


def _scale(code: Code, x: Pointer, width: int, side: Side) -> Value:
    """NaN if the row is not finite."""
    peaks = Variable(code.real(0.0).splat(RUN_BYTES).bits_as(I32))
    for first in code.range(0, width, RUN_BYTES):
        run = x.load(first, RUN_BYTES)
        sizes = abs(run).bits_as(I32)  # Compared as integers, a NaN is the largest.
        if side.limits_pairs:
            sizes = sizes.max(abs(run + run.shuffle(run, [i ^ 1 for i in range(RUN_BYTES)])).bits_as(I32))
        peaks.set(peaks.max(sizes))
    largest = reduce(peaks.get(), Value.max).bits_as(F32)
    scale = (largest * (1 / 127)).max(TINY) + (largest - largest)
    if side.norm:
        inverse, squares = 1.0 / scale, Variable(code.real(0.0).splat(4).bits_as(I32))
        for first in code.range(0, width, RUN_BYTES):
            run = x.load(first, RUN_BYTES) * inverse
            squares.set(squares.max(group_sums(run * run).bits_as(I32)))
        scale = scale * (reduce(squares.get(), Value.max).bits_as(F32).sqrt() * (1 / side.norm)).max(1.0)
    return scale


def quantize(code: Code, x: Pointer, width: int, into: Pointer, side: Side, in_bf16: bool = False) -> Value:
    """Write the bytes of weights, keys or values, and return their scale. `width` is whole runs.

    With `in_bf16`, the scale is rounded up to a bfloat16.
    """
    scale = _scale(code, x, width, side)
    if in_bf16:
        scale = scale.equals(scale).select(((scale.bits_as(I32) + 0xFFFF) & -0x10000).bits_as(F32), math.nan)
    inverse = 1.0 / scale
    rounder = ROUNDER + (zero_point(code.target) if side == WEIGHTS else 0)
    for first in code.range(0, width, RUN_BYTES):
        into.view(I8)[first] = x.load(first, RUN_BYTES).fma(inverse, rounder).bits_as(I32).to(I8)
    return scale


def quantize_activations(code: Code, x: Pointer, width: int, into: Pointer, keep_rest: bool = False) -> None:
    """Write a row of `row_words`. With `keep_rest`, `x` is left holding what rounding has lost."""
    scale = _scale(code, x, width, ACTIVATIONS)
    inverse = 1.0 / scale
    kind, starts = code.target.byte_dot, into.view(I32) + width // 4
    total = Variable(code.real(0.0).splat(RUN_BYTES).bits_as(I32))
    for number in code.range(0, width // RUN_BYTES):
        run = x.load(number * RUN_BYTES, RUN_BYTES)
        rounded = run.fma(inverse, ROUNDER)
        bits = rounded.bits_as(I32)
        into.view(I8)[number * RUN_BYTES] = bits.to(I8)
        if keep_rest:
            x[number * RUN_BYTES] = (rounded - ROUNDER).fma(-scale, run)
        if kind == "vpmaddubsw":  # The low 16 bits of ROUNDER_BITS are zero.
            sums = group_sums(bits) * -128
            starts.view(I16)[number * 2] = sums.shuffle(sums, [0, 2]).to(I16)
        elif kind == "vpdpbusd":
            total.set(total + (bits - ROUNDER_BITS))
    if kind == "vpdpbusd":
        starts[0] = reduce(total.get(), Value.__add__) * -128
    into.view(F32)[row_words(code.target, width) - 1] = scale
