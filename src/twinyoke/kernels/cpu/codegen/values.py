"""Scalars, vectors and pointers of a kernel that is being generated. Operators on them emit LLVM IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

from llvmlite import ir

Type: TypeAlias = Any
"""An llvmlite type."""
BOOL, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F16, F32, F64 = ir.HalfType(), ir.FloatType(), ir.DoubleType()
ADDRESS = ir.PointerType()
Precision = Literal["float32", "float64"]
ELEMENTS = {"float32": F32, "float64": F64}

Operand: TypeAlias = "Value | float"
Index: TypeAlias = "Value | int"


def byte_size(element: Type) -> int:
    return int(element.width) // 8 if isinstance(element, ir.IntType) else {F16: 2, F32: 4, F64: 8}[element]


def call(builder: ir.IRBuilder, name: str, result: Type, arguments: Sequence[ir.Value]) -> Value:
    """Call an LLVM intrinsic."""
    function = builder.module.globals.get(name)
    if function is None:
        function = ir.Function(builder.module, ir.FunctionType(result, [a.type for a in arguments]), name)
    return Value(builder, builder.call(function, arguments))


def _arithmetic(integer: str, real: str | None = None) -> Callable[[Value, Operand], Value]:
    """An operator that emits the LLVM instruction `integer`; or for floats `real`, if that is given."""
    return lambda x, other: x.apply(real if real and x.is_float else integer, other)


def _comparison(symbol: str) -> Callable[[Value, Operand], Value]:
    def compare(x: Value, other: Operand) -> Value:
        emit = x.builder.fcmp_ordered if x.is_float else x.builder.icmp_signed
        return x._new(emit(symbol, *x._match(other)))

    return compare


class Value:
    """A scalar or a vector. Python numbers and scalars are broadcast to match the other operand."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value) -> None:
        self.builder = builder
        self._raw = raw
        self.type: Type = raw.type

    @property
    def raw(self) -> ir.Value:
        return self._raw

    @property
    def lanes(self) -> int | None:
        return self.type.count if isinstance(self.type, ir.VectorType) else None

    @property
    def element(self) -> Type:
        return self.type.element if self.lanes else self.type

    @property
    def is_float(self) -> bool:
        return not isinstance(self.element, ir.IntType)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value is not known while it is generated: use code.when or select")

    def _new(self, raw: ir.Value) -> Value:
        return Value(self.builder, raw)

    def _shaped(self, element: Type) -> Type:
        return ir.VectorType(element, self.lanes) if self.lanes else element

    def like(self, other: Operand) -> Value:
        """`other`, with as many lanes as this value; a Python number also takes its element type."""
        if not isinstance(other, Value):
            number = float(other) if self.is_float else other
            return self._new(ir.Constant(self.type, [number] * self.lanes if self.lanes else number))
        return other.splat(self.lanes) if self.lanes and not other.lanes else other

    def _match(self, other: Operand) -> tuple[ir.Value, ir.Value]:
        right = self.like(other)
        return right.like(self).raw, right.raw

    def apply(self, instruction: str, other: Operand) -> Value:
        """Any binary LLVM instruction."""
        return self._new(getattr(self.builder, instruction)(*self._match(other)))

    __add__ = __radd__ = _arithmetic("add", "fadd")
    __sub__ = _arithmetic("sub", "fsub")
    __mul__ = __rmul__ = _arithmetic("mul", "fmul")
    __truediv__ = _arithmetic("fdiv")
    __floordiv__ = _arithmetic("udiv")  # For operands that are not negative, as is %.
    __mod__ = _arithmetic("urem")
    __and__ = _arithmetic("and_")
    __or__ = _arithmetic("or_")
    __lshift__ = _arithmetic("shl")
    __rshift__ = _arithmetic("lshr")  # It shifts zeros in.
    __lt__ = _comparison("<")
    __le__ = _comparison("<=")
    __gt__ = _comparison(">")
    __ge__ = _comparison(">=")
    equals = _comparison("==")

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self._new(self.builder.fneg(self.raw)) if self.is_float else 0 - self

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.is_float else self.max(-self)

    def __invert__(self) -> Value:
        return self.apply("xor", -1)

    def within(self, high: Index) -> Value:
        """0 <= self <= high, in one unsigned comparison."""
        return self._new(self.builder.icmp_unsigned("<=", *self._match(high)))

    def bitmask(self) -> Value:
        """A vector of conditions as an integer, with bit i for lane i."""
        bits = self._new(self.builder.bitcast(self.raw, ir.IntType(self.lanes)))
        return bits if self.lanes == 64 else bits.convert("zext", I64)

    def any(self) -> Value:
        """Whether this vector of conditions holds in some lane."""
        return ~self.bitmask().equals(0)

    def count(self) -> Value:
        """In how many lanes this vector of conditions holds."""
        return self.bitmask().intrinsic("ctpop")

    def select(self, yes: Operand, no: Operand) -> Value:
        """`yes` where this condition holds, else `no`. At least one must be a Value."""
        model = yes if isinstance(yes, Value) else no
        assert isinstance(model, Value)
        model = self.like(model)
        return self._new(self.builder.select(self.raw, model.like(yes).raw, model.like(no).raw))

    def max(self, other: Operand) -> Value:
        """A NaN in this value is kept; one in `other` is ignored."""
        return (self < other).select(other, self)

    def min(self, other: Operand) -> Value:
        return (self > other).select(other, self)

    def intrinsic(self, name: str, *others: Operand) -> Value:
        full = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}{self.element.intrinsic_name}"
        return call(self.builder, full, self.type, [self.raw, *(self.like(other).raw for other in others)])

    def fma(self, factor: Operand, addend: Operand) -> Value:
        return self.intrinsic("fmuladd", factor, addend)

    def sqrt(self) -> Value:
        return self.intrinsic("sqrt")

    def to(self, element: Type) -> Value:
        """Convert between widths of float, or of (unsigned) integer."""
        if element == self.element:
            return self
        widen = byte_size(element) > byte_size(self.element)
        name = ("fpext" if widen else "fptrunc") if self.is_float else ("zext" if widen else "trunc")
        return self.convert(name, element)

    def convert(self, instruction: str, element: Type) -> Value:
        return self._new(getattr(self.builder, instruction)(self.raw, self._shaped(element)))

    def bits_as(self, element: Type) -> Value:
        """The same bits, read as another element type of the same width."""
        return self._new(self.builder.bitcast(self.raw, self._shaped(element)))

    def regrouped(self, element: Type) -> Value:
        """The same bits of an integer vector, in lanes of another width."""
        count = (self.lanes or 1) * self.element.width // element.width
        return self._new(self.builder.bitcast(self.raw, ir.VectorType(element, count)))

    def splat(self, lanes: int) -> Value:
        blank = ir.Constant(ir.VectorType(self.type, lanes), ir.Undefined)
        first = self._new(self.builder.insert_element(blank, self.raw, I32(0)))
        return first.shuffle(first, [0] * lanes)

    def shuffle(self, other: Value, order: Sequence[int]) -> Value:
        """Pick lanes from this vector followed by `other`."""
        indices = ir.Constant(ir.VectorType(I32, len(order)), list(order))
        return self._new(self.builder.shuffle_vector(self.raw, other.raw, indices))

    def lane(self, index: int) -> Value:
        return self._new(self.builder.extract_element(self.raw, I32(index)))


class Variable(Value):
    """A value that loops and branches can change. Each use reads it anew; `get` takes a snapshot."""

    def __init__(self, initial: Value) -> None:
        super().__init__(initial.builder, initial.raw)
        with self.builder.goto_entry_block():
            self._slot = self.builder.alloca(self.type)
        self.set(initial)

    @property
    def raw(self) -> ir.Value:
        return self.builder.load(self._slot)

    def get(self) -> Value:
        return self._new(self.raw)

    def set(self, value: Operand) -> None:
        self.builder.store(self.like(value).raw, self._slot)


class Pointer:
    """The address of an array. Offsets count elements and are 64-bit."""

    def __init__(self, builder: ir.IRBuilder, raw: ir.Value, element: Type) -> None:
        self.builder = builder
        self.raw = raw
        self.element = element

    def __add__(self, offset: Index) -> Pointer:
        index = offset.raw if isinstance(offset, Value) else I64(offset)
        raw = self.builder.gep(self.raw, [index], source_etype=self.element)
        return Pointer(self.builder, raw, self.element)

    def view(self, element: Type) -> Pointer:
        return Pointer(self.builder, self.raw, element)

    def opaque(self) -> Pointer:
        """The same, in a register of its own. LLVM would work it out again in each turn of a loop."""
        raw = self.builder.asm(ir.FunctionType(ADDRESS, [ADDRESS]), "", "=r,0", [self.raw], side_effect=False)
        return Pointer(self.builder, raw, self.element)

    def __getitem__(self, offset: Index) -> Value:
        return self.load(offset, None)

    def load(self, offset: Index, lanes: int | None) -> Value:
        kind = ir.VectorType(self.element, lanes) if lanes else self.element
        return Value(self.builder, self.builder.load((self + offset).raw, typ=kind, align=1))

    def __setitem__(self, offset: Index, value: Operand) -> None:
        """Store a scalar, or all the lanes of a vector."""
        raw = value.raw if isinstance(value, Value) else ir.Constant(self.element, value)
        self.builder.store(raw, (self + offset).raw, align=1)

    def take_next(self) -> Value:
        """Atomically add one to the counter here, and return what it held."""
        return Value(self.builder, self.builder.atomic_rmw("add", self.raw, self.element(1), "acq_rel"))

    def acquire(self) -> Value:
        """Load a counter, and see whatever its writer did before `release`."""
        return Value(self.builder, self.builder.load_atomic(self.raw, "acquire", 8, typ=self.element))

    def release(self, value: Value) -> None:
        self.builder.atomic_rmw("xchg", self.raw, value.raw, "release")

    def prefetch(self) -> None:
        """Ask for this cache line in L2. Any address is allowed."""
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [self.raw, I32(0), I32(2), I32(1)])
