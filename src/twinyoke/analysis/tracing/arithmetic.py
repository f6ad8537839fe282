"""Instructions that neither touch memory nor jump."""

import math
import operator
from collections.abc import Callable, Sequence

import islpy as isl

from ..llvm.syntax import CASTS, Instruction, Type
from ..polytopes import affine
from ..polytopes.affine import Integer
from .tree import Access, Array
from .values import (
    DATA,
    Condition,
    Dependence,
    Opaque,
    Pointer,
    PointerChoice,
    Real,
    Value,
    as_condition,
    combined,
    known_condition,
    merged,
    negated,
    opaque,
    pointer_to,
)

CLASSES = {
    "fadd": "add", "fsub": "add", "fmul": "multiply", "fdiv": "divide", "frem": "function", "fcmp": "compare",
    **dict.fromkeys(("fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp"), "convert"),
}  # fmt: skip
LATENCIES = {"add": 1, "multiply": 1, "divide": 4, "sqrt": 6, "function": 12, "compare": 1, "convert": 1}
"""Latencies, in additions, as on recent x86 and Arm cores."""
_EXACT: dict[str, Callable[[int, int], int]] = {
    "and": operator.and_, "or": operator.or_, "xor": operator.xor, "mul": operator.mul,
}  # fmt: skip
_FLOAT: dict[str, Callable[[float, float], float | bool]] = {
    "fadd": operator.add, "fsub": operator.sub, "fmul": operator.mul, "eq": operator.eq, "ne": operator.ne,
    "lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge,
    "fdiv": lambda a, b: a / b if b else math.nan,
}  # fmt: skip
_ARRAY_SPACING = 1 << 100
"""Arrays are this far apart when their addresses are compared."""


def unknown_of(ir_type: Type, why: Opaque = DATA) -> Value:
    if ir_type.kind == "struct" or (ir_type.kind == "array" and ir_type.size <= 256):
        return [unknown_of(member, why) for _, member in ir_type.members]
    return Real() if "float" in ir_type.name else why


def evaluate(instruction: Instruction, values: Sequence[Value], domain: isl.Set, strides: set[int]) -> Value:
    """Apply `instruction` to `values`. `strides` collects counters' multipliers, as candidate row lengths."""
    opcode, ir_type = instruction.opcode, instruction.type
    if opcode in CLASSES or opcode == "fneg":
        return _floating(instruction, values)
    if opcode == "select":
        condition = as_condition(values[0])
        cases = [(domain.intersect(condition.yes), values[1]), (domain.intersect(condition.no), values[2])]
        reached = [case for case in cases if not case[0].is_empty()]
        return merged(reached or cases, condition.decider or DATA)
    if opcode in ("extractvalue", "insertvalue"):
        return _aggregate(instruction, values)
    if opcode == "getelementptr":
        return _address(ir_type, values, strides)
    if opcode == "freeze":
        return values[0]
    if opcode in CASTS:
        return _cast(instruction, values[0])
    if ir_type.kind == "vector" or len(values) != 2:
        reals = [value for value in values if isinstance(value, Real) and value.sources]
        return reals[0] if len(reals) == 1 else combined(reals, 0, "") if reals else unknown_of(ir_type)
    a, b = values
    if opcode == "icmp":
        predicate = instruction.words[1 if instruction.words[0] == "samesign" else 0]
        return _compare(predicate, a, b, domain)
    if ir_type.name == "int1" and opcode in ("and", "or", "xor"):
        return _logic(opcode, as_condition(a), as_condition(b))
    if isinstance(a, Pointer) or isinstance(b, Pointer):
        return _on_addresses(opcode, a, b)
    if not (isinstance(a, Integer) and isinstance(b, Integer)):
        has_zero = any(isinstance(value, int) and not value for value in values)
        return 0 if opcode in ("mul", "and") and has_zero else opaque(a, b)
    result = _integer(instruction, a, b, domain, strides)
    return opaque(a, b) if result is None else result


def offset_by(base: Value, by: Value) -> Value:
    """An address or an integer, plus an integer."""
    if isinstance(base, Pointer):
        return pointer_to(base.array, offset_by(base.offset, by))
    if isinstance(base, PointerChoice):
        cases = ((domain, pointer_to(array, offset_by(offset, by))) for domain, (array, offset) in base.cases)
        return PointerChoice(tuple(cases))
    return affine.add(base, by) if isinstance(base, Integer) and isinstance(by, Integer) else opaque(base, by)


def times(a: Value, b: Value, strides: set[int]) -> Integer | Opaque:
    a, b = (b, a) if isinstance(a, int) else (a, b)
    if not (isinstance(a, Integer) and isinstance(b, int)):
        return opaque(a, b)
    if not isinstance(a, int):
        strides.add(abs(b))
    return affine.scale(a, b)


def product(a: Real, b: Real, latency: int = 1) -> Real:
    return Real(combined([a, b], latency, None).sources, a.as_factors + b.as_factors)


def _floating(instruction: Instruction, values: Sequence[Value]) -> Value:
    opcode = instruction.opcode
    reals = [value if isinstance(value, Real) else Real() for value in values]
    known = [real.constant for real in reals if real.constant is not None]
    if opcode == "fcmp":
        tests = [word[1:] for word in instruction.words if word[0] in "ou" and word[1:] in _FLOAT]
        return int(_FLOAT[tests[0]](*known)) if len(known) == 2 and tests else as_condition(DATA)
    if opcode in ("fptosi", "fptoui"):
        return int(known[0]) if known and math.isfinite(known[0]) else DATA
    if opcode in ("sitofp", "uitofp"):
        if isinstance(values[0], isl.PwAff):  # Treat it as a load from a table with that subscript.
            return Real({Access(Array("", -1), values[0], 0, False): Dependence(0, True)})
        return Real(constant=float(values[0]) if isinstance(values[0], int) else None)
    if len(reals) == 1:
        return Real(constant=-known[0]) if known and opcode == "fneg" else reals[0]
    if len(known) == 2 and opcode in _FLOAT:
        return Real(constant=_FLOAT[opcode](*known))
    if opcode in ("fmul", "fdiv"):
        return product(reals[0], reals[1], LATENCIES[CLASSES[opcode]])
    return combined(reals, LATENCIES[CLASSES[opcode]], "add" if CLASSES[opcode] == "add" else None)


def _aggregate(instruction: Instruction, values: Sequence[Value]) -> Value:
    def visit(whole: Value, ir_type: Type, path: Sequence[int]) -> Value:
        if not path:
            return values[1] if len(values) > 1 else whole
        parts = whole if isinstance(whole, list) else unknown_of(ir_type)
        kind = ir_type.parts[path[0] % len(ir_type.parts)]
        if not isinstance(parts, list):
            return DATA
        inner = visit(parts[path[0]], kind, path[1:])
        return [*parts[: path[0]], inner, *parts[path[0] + 1 :]] if len(values) > 1 else inner

    return visit(values[0], instruction.type, [int(word) for word in instruction.words])


def _address(ir_type: Type, values: Sequence[Value], strides: set[int]) -> Value:
    address, *indices = values
    for depth, index in enumerate(indices):
        if depth and ir_type.kind == "struct":
            assert isinstance(index, int)
            address, ir_type = offset_by(address, ir_type.offsets[index]), ir_type.parts[index]
        else:
            ir_type = ir_type.parts[0] if depth else ir_type
            address = offset_by(address, times(index, ir_type.size, strides))
    return address


def _cast(instruction: Instruction, value: Value) -> Value:
    source, target = instruction.operands[0].type, instruction.type
    if ("float" in source.name) != ("float" in target.name):
        return unknown_of(target)
    if isinstance(value, Condition):
        true = -1 if instruction.opcode == "sext" else 1
        return merged([(value.yes, true), (value.no, 0)], value.decider or DATA)
    if isinstance(value, Integer) and target.name == "int1":
        return affine.modulo(value, 2)
    is_narrow = 1 in (source.size, target.size) and "int1" not in (source.name, target.name)
    if isinstance(value, isl.PwAff) and is_narrow and instruction.opcode in ("zext", "trunc"):
        half = 128 if instruction.opcode == "trunc" else 0
        return affine.subtract(affine.modulo(affine.add(value, half), 256), half)
    if isinstance(value, int) and target.kind == "int" and source.kind == "int":
        if source.name == "int1":
            return -value if instruction.opcode == "sext" else value
        if instruction.opcode == "zext":
            return value % (1 << 8 * source.size)
        half = 1 << 8 * target.size - 1
        return (value + half) % (2 * half) - half
    return value


def _as_number(value: Value) -> Value:
    if isinstance(value, Pointer):
        return offset_by(value.offset, (value.array.number + 1) * _ARRAY_SPACING)
    return value


def _may_overlap(a: Value, b: Value) -> bool:
    """Two addresses that were read from one struct may be the two ends of one array."""
    if not (isinstance(a, Pointer) and isinstance(b, Pointer)) or a.array is b.array:
        return False
    return a.array.found_in is not None and a.array.found_in is b.array.found_in


def _compare(test: str, a: Value, b: Value, domain: isl.Set) -> Value:
    if isinstance(a, Condition) or isinstance(b, Condition):
        differ = _logic("xor", as_condition(a), as_condition(b))
        return negated(differ) if test == "eq" else differ if test == "ne" else as_condition(DATA)
    if _may_overlap(a, b):
        return as_condition(DATA)
    other = a if isinstance(b, Pointer) else b
    if isinstance(a, Pointer) != isinstance(b, Pointer) and isinstance(other, int):  # A test for null.
        a, b = int(isinstance(a, Pointer)), int(isinstance(b, Pointer))
    elif isinstance(a, Pointer) and isinstance(b, Pointer):
        a, b = (a.offset, b.offset) if a.array is b.array else (a.array.number, b.array.number)
    if not (isinstance(a, Integer) and isinstance(b, Integer)):
        return as_condition(opaque(a, b))
    if test in ("eq", "ne"):
        result = known_condition(affine.equal(a, b))
        return result if test == "eq" else negated(result)
    if test[1:] in ("gt", "le"):
        a, b = b, a
    below = affine.less(a, b)
    if test[0] == "u":  # Unsigned: a negative number stands for a huge one.
        signs = affine.less(a, 0), affine.less(b, 0)
        if not all(domain.is_disjoint(sign) for sign in signs):
            below = below.subtract(signs[0].subtract(signs[1])).union(signs[1].subtract(signs[0])).coalesce()
    return known_condition(below) if test[1:] in ("lt", "gt") else negated(known_condition(below))


def _logic(opcode: str, a: Condition, b: Condition) -> Condition:
    if opcode == "or":
        return negated(_logic("and", negated(a), negated(b)))
    if opcode == "xor":
        return _logic("or", _logic("and", a, negated(b)), _logic("and", negated(a), b))
    deciders = [condition.decider for condition in (a, b) if condition.decider]
    decider = opaque(*deciders) if deciders else None
    return Condition(a.yes.intersect(b.yes), affine.union([a.no, b.no]), decider)


def _on_addresses(opcode: str, a: Value, b: Value) -> Value:
    if opcode == "sub" and isinstance(b, Pointer):
        if _may_overlap(a, b):
            return DATA
        return offset_by(_as_number(a), times(_as_number(b), -1, set()))
    if opcode in ("add", "sub"):
        a, b = (a, b) if isinstance(a, Pointer) else (b, a)
        return offset_by(a, times(b, -1 if opcode == "sub" else 1, set()))
    return DATA


def _integer(
    instruction: Instruction, a: Integer, b: Integer, domain: isl.Set, strides: set[int]
) -> Value | None:
    opcode, bits = instruction.opcode, 8 * instruction.type.size
    if opcode == "add" or "disjoint" in instruction.words:
        return affine.add(a, b)
    if opcode == "sub":
        return affine.subtract(a, b)
    if opcode in _EXACT and isinstance(a, int):
        if isinstance(b, int):
            result = _EXACT[opcode](a, b)
            return result if result.bit_length() <= 2 * bits else DATA  # A hash, which overflows on purpose.
        a, b = b, a
    if not isinstance(b, int):
        return None
    if opcode in ("shl", "lshr", "ashr"):
        if not 0 <= b < bits:
            return DATA
        opcode, b = {"shl": "mul", "lshr": "udiv", "ashr": "floor"}[opcode], 1 << b
    if opcode == "mul":
        return times(a, b, strides)
    if opcode == "xor":
        return affine.subtract(-1, a) if b == -1 else None
    if opcode == "and":
        return _masked(a, b)
    if opcode == "or":
        return None if (common := _masked(a, b)) is None else affine.subtract(affine.add(a, b), common)
    if not b:
        return DATA
    if opcode[0] == "u":
        a, b = a % (1 << bits) if isinstance(a, int) else a, b % (1 << bits)
    quotient = affine.floor_divide(a, abs(b))
    if opcode[0] == "s" and not domain.is_disjoint(negative := affine.less(a, 0)):  # C rounds toward zero.
        upward = affine.floor_divide(affine.add(a, abs(b) - 1), abs(b))
        quotient = affine.folded(affine.piecewise([(negative, upward), (negative.complement(), quotient)]))
    quotient = affine.scale(quotient, 1 if b > 0 else -1)
    return affine.subtract(a, affine.scale(quotient, b)) if opcode.endswith("rem") else quotient


def _masked(a: Integer, mask: int) -> Integer | None:
    """`a & mask`, if the mask is one run of ones. A run that reaches bit 30 keeps all higher bits too."""
    low = mask & -mask
    if not mask or (high := mask + low) & (high - 1):
        return None if mask else 0
    kept = affine.modulo(a, high) if 0 < high < 1 << 31 else a
    return affine.subtract(kept, affine.modulo(a, low))
