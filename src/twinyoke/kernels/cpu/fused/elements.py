"""How each type is stored and held in registers, and each elementwise op.

Every float is held in the kernel's one real type, at a value that its own type can take. Integers of up to
32 bits are held in 32.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir

from twinyoke.kernels.operator import FLOATS, Op

from ..codegen import elementary
from ..codegen.values import BOOL, F16, F32, F64, I8, I16, I32, I64, Type, Value
from ..codegen.vector import from_bf16, to_bf16

STORED = {
    "float16": F16, "bfloat16": I16, "float32": F32, "float64": F64,
    "bool": I8, "uint8": I8, "int8": I8, "int16": I16, "int32": I32, "int64": I64,
}  # fmt: skip

_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "abs": abs,
    "lt": operator.lt,
    "le": operator.le,
    "eq": Value.equals,
    "ne": lambda a, b: ~a.equals(b),
    "where": Value.select,
    "maximum": lambda a, b: b.equals(b).select(a.max(b), b),
    "minimum": lambda a, b: b.equals(b).select(a.min(b), b),
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": lambda a, b: a.apply("xor", b),
    "bitwise_not": operator.invert,
    "bitwise_left_shift": operator.lshift,
    "bitwise_right_shift": lambda a, b: a.apply("ashr", b),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "round": lambda x: x.intrinsic("roundeven"),
    "sqrt": Value.sqrt,
    "exp": elementary.exp,
    "expm1": elementary.expm1,
    "log": elementary.log,
    "log1p": elementary.log1p,
    "tanh": elementary.tanh,
    "sigmoid": elementary.sigmoid,
    "erf": elementary.erf,
}


@dataclass(frozen=True)
class Elements:
    builder: ir.IRBuilder
    real: Type

    def held(self, dtype: str) -> Type:
        """A bool is 0 or 1, like any integer."""
        return self.real if dtype in FLOATS else I64 if dtype == "int64" else I32

    def constant(self, number: float, dtype: str) -> Value:
        return Value(self.builder, self.held(dtype)(float(number) if dtype in FLOATS else int(number)))

    def widen(self, stored: Value, dtype: str) -> Value:
        if dtype in ("int8", "int16"):
            return stored.convert("sext", I32)
        return (from_bf16(stored) if dtype == "bfloat16" else stored).to(self.held(dtype))

    def narrow(self, held: Value, dtype: str) -> Value:
        if dtype == "bfloat16":
            return (held.to(F32).bits_as(I32) >> 16).to(I16)
        return (held.to(F32) if dtype == "float16" else held).to(STORED[dtype])

    def cast(self, x: Value, dtype: str) -> Value:
        if dtype == "bool":
            return (~x.equals(0)).convert("zext", I32)
        if dtype in FLOATS:
            x = x if x.is_float else x.convert("sitofp", self.real)
            return self.widen(to_bf16(x.to(F32)) if dtype == "bfloat16" else self.narrow(x, dtype), dtype)
        if x.is_float:
            # Out of range, torch's result is unspecified; LLVM's would be poison.
            wide = I64 if dtype in ("int64", "int32") else I32
            limit = 2.0 ** (wide.width - 1) * (1 - 2.0**-24)
            x = (abs(x) <= limit).select(x, 0.0).convert("fptosi", wide)
        if dtype == "int64":
            return x.convert("sext", I64)
        return self.widen(x.to(STORED[dtype]), dtype)

    def rounded(self, x: Value, dtype: str) -> Value:
        """A kernel that has any float64 computes its float32 ops in that too, and must round them."""
        return x.to(F32).to(self.real) if dtype == "float32" else x

    def apply(self, op: Op, args: list[Value]) -> Value:
        if op.name == "cast":
            return self.cast(args[0], op.dtype)
        if op.name == "where":
            args = [~args[0].equals(0), *args[1:]]
        result = _FUNCTIONS[op.name](*args)
        if result.element == BOOL:
            return result.convert("zext", I32)
        if op.dtype == "bool":
            return result & 1
        return self.rounded(result, op.dtype) if op.dtype in FLOATS else self.cast(result, op.dtype)
