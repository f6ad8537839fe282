"""The instructions that multiply bytes, and the microkernel of `int8.py` and of int8 attention.

A word holds four bytes that are consecutive along the depth. x86 multiplies unsigned bytes by signed ones, so
a signed operand on the unsigned side is stored plus 128. A sum then starts from -128 times the sum of the
other side's bytes, which is called its start. Arm's `sdot` takes two signed operands, and needs no start.

Without VNNI, `vpmaddubsw` gives 16-bit sums of two products, and widening them costs as much again. So they
are added in 16 bits over a run of RUN words, and widened once. `quantize.py` scales both sides so that this
can neither saturate nor overflow.
"""

from collections.abc import Callable

from llvmlite import ir

from ..codegen.code import Code, Matrix
from ..codegen.values import I8, I16, I32, Index, Pointer, Value, Variable, call
from ..target import Target

RUN = 4

Start = Callable[[int, int, Index], Value]
"""Gives a vector of starts, from a tile's row, its vector and the run's number."""


def zero_point(target: Target) -> int:
    """What is added to a signed byte to store it on the unsigned side."""
    return 0 if target.byte_dot == "sdot" else 128


def start_words(target: Target, words: int) -> int:
    """How many starts a row of `words` needs. With `vpmaddubsw` each run has a word of two 16-bit ones."""
    return {"vpmaddubsw": words // RUN, "vpdpbusd": 1}.get(str(target.byte_dot), 0)


def short_dots(a: Value, b: Value) -> Value:
    """x86 only: the 32-bit sums of the products of neighbouring 16-bit lanes."""
    assert a.lanes
    name = "llvm.x86.avx512.pmaddw.d.512" if a.lanes == 32 else "llvm.x86.avx2.pmadd.wd"
    return call(a.builder, name, ir.VectorType(I32, a.lanes // 2), [a.raw, b.raw])


def add_dots(target: Target, total: Value, unsigned: Value, signed: Value) -> Value:
    """Add the products of the bytes of two vectors of words. With `vpmaddubsw`, `total` has 16-bit lanes."""
    builder, bits = total.builder, 32 * target.lanes
    if target.byte_dot == "vpdpbusd":
        # LLVM has changed this one's operands from words to bytes, and upgrades the old form.
        return call(
            builder, f"llvm.x86.avx512.vpdpbusd.{bits}", total.type, [total.raw, unsigned.raw, signed.raw]
        )
    pair = [operand.regrouped(I8).raw for operand in (unsigned, signed)]
    if target.byte_dot == "sdot":
        return call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", total.type, [total.raw, *pair])
    name = "llvm.x86.avx512.pmaddubs.w.512" if bits == 512 else "llvm.x86.avx2.pmadd.ub.sw"
    return total + call(builder, name, total.type, pair)


def keep_order(vector: Value) -> Value:
    """An empty asm stops LLVM from reordering: with AVX2's 16 registers, its order spills most operands."""
    if (vector.lanes, vector.element) != (16, I16) and vector.lanes != 8:
        return vector
    kind = ir.FunctionType(vector.type, [vector.type])
    return Value(vector.builder, vector.builder.asm(kind, "", "=x,0", [vector.raw], side_effect=True))


def byte_microkernel(
    code: Code, a: Matrix, b: Matrix, rows: int, vectors: int, words: int,
    *, a_is_signed: bool, start: Start | None = None, meanwhile: Callable[[Value], None] | None = None,
) -> list[list[Value]]:  # fmt: skip
    """a[:rows, :words] @ b[:words, :vectors * lanes], as 32-bit sums. `words` is whole runs.

    Words of `a` are broadcast, so it may have any strides. `meanwhile` gets the first word of each run.
    """
    target, lanes = code.target, code.lanes
    is_short, zeros = target.byte_dot == "vpmaddubsw", code.vector(0.0).bits_as(I32)
    places = [(row, vector) for row in range(rows) for vector in range(vectors)]

    def starts(run: Index) -> dict[tuple[int, int], Value]:
        return {place: start(*place, run) if start and zero_point(target) else zeros for place in places}

    def add_run(first: Value, sums: dict[tuple[int, int], Value]) -> dict[tuple[int, int], Value]:
        left, right = a.offset(0, first), b.offset(first)
        for step in range(RUN):
            line = [right[step, vector * lanes] for vector in range(vectors)]
            for row in range(rows):
                word = left.scalar(row, step).splat(lanes)
                for vector, part in enumerate(line):
                    unsigned, signed = (part, word) if a_is_signed else (word, part)
                    sums[row, vector] = keep_order(add_dots(target, sums[row, vector], unsigned, signed))
        return sums

    initial = dict.fromkeys(places, zeros) if is_short else starts(0)
    totals = {place: Variable(value) for place, value in initial.items()}
    for run in code.range(0, words // RUN):
        if meanwhile:
            meanwhile(run * RUN)
        if is_short:
            shorts = add_run(run * RUN, {place: value.regrouped(I16) for place, value in starts(run).items()})
            for place, short in shorts.items():
                totals[place].set(keep_order(totals[place] + short_dots(short, short.like(1))))
        else:
            for place, total in add_run(run * RUN, {place: x.get() for place, x in totals.items()}).items():
                totals[place].set(total)
    return [[totals[row, vector].get() for vector in range(vectors)] for row in range(rows)]


def word_microkernel(
    code: Code, a: Matrix, b: Matrix, rows: int, vectors: int, words: Value,
    *, a_is_signed: bool, picked: Pointer | None = None,
) -> list[list[Value]]:  # fmt: skip
    """As `byte_microkernel`, for any number of words and with no starts. With `picked`, for those it lists.

    It widens after each word. So runs have no limit, but each pair of unsigned bytes must sum to at most 258.
    """
    target, lanes, zeros = code.target, code.lanes, code.vector(0.0).bits_as(I32)
    totals = [[Variable(zeros) for _ in range(vectors)] for _ in range(rows)]
    for number in code.range(0, words):
        index = picked[number] if picked else number
        line = [b[index, vector * lanes] for vector in range(vectors)]
        for row in range(rows):
            word = a.scalar(row, index).splat(lanes)
            for total, part in zip(totals[row], line, strict=True):
                operands = (part, word) if a_is_signed else (word, part)
                if target.byte_dot == "vpmaddubsw":
                    short = add_dots(target, zeros.regrouped(I16), *operands)
                    total.set(keep_order(total + short_dots(short, short.like(1))))
                else:
                    total.set(add_dots(target, total.get(), *operands))
    return [[total.get() for total in row] for row in totals]
