"""The arrays of a program, and what its arguments, globals and structs hold when it begins."""

import math

from ..llvm.module import Function, Parameter
from ..llvm.syntax import Instruction, Operand, Type
from ..polytopes import affine
from ..polytopes.affine import ALWAYS, Integer
from .arithmetic import evaluate, offset_by, times, unknown_of
from .settings import Settings
from .tree import Array
from .values import DATA, Opaque, Pointer, Real, Value, pointer_to

_ROW_SPACING = 1 << 48
"""The rows of a table of pointers are modelled as one array, this far apart for each byte of the table."""


class Inputs:
    def __init__(self, entry: Function, settings: Settings) -> None:
        self.module, self.settings, self._entry = entry.module, settings, entry
        self.parameters = {parameter.name for parameter in entry.parameters}
        self.arrays: list[Array] = []
        self.strides: set[int] = set()
        self.consulted: set[Array] = set()
        """The arrays that a size or an address was read from."""
        self._globals: dict[str, Value] = {}
        self._initial: dict[Array, Operand] = {}
        self._locals: set[Array] = set()
        """Functions' static variables."""
        self._found: dict[tuple[Array, int], Array] = {}

    def new_array(
        self, name: str, size: int | None = None, source_type: str = "", *, is_input: bool
    ) -> Array:
        self.arrays.append(Array(name, len(self.arrays), size, is_input, source_type=source_type))
        return self.arrays[-1]

    def argument(self, parameter: Parameter) -> Value:
        _, ir_type, name, source_type = parameter
        if self._entry.name == "main" and ir_type.kind == "int" and self.settings.text(name) is None:
            return Opaque(variable=name)
        if ir_type.kind != "ptr":
            return self._number(name, ir_type)
        if (callee := self.settings.text(name)) is not None:
            return self.module.entry(callee)
        pointee = self.module.debug.pointee(source_type) or source_type  # A struct may be passed by value.
        return Pointer(self.new_array(name, source_type=pointee, is_input=True), 0)

    def _number(self, name: str, ir_type: Type) -> Value:
        if ir_type.kind == "int":
            return self.settings.integer(name, max(8, int(ir_type.name[3:])))
        value = self.settings.number(name) if ir_type.kind == "float" else None
        return unknown_of(ir_type) if value is None else Real(constant=float(value))

    def constant(self, operand: Operand) -> Value:
        ir_type, value = operand
        if isinstance(value, str):
            return self._global(self.module.resolve(value))
        if isinstance(value, Instruction):
            return evaluate(value, [self.constant(inner) for inner in value.operands], ALWAYS, set())
        if ir_type.kind == "struct" and value is not None:
            fields = value if isinstance(value, tuple) else [Operand(part, 0) for part in ir_type.parts]
            return [self.constant(field) for field in fields]
        if value is None or isinstance(value, tuple) or ir_type.kind in ("vector", "array"):
            return unknown_of(ir_type)
        return Real(constant=float(value)) if ir_type.kind == "float" else int(value)

    def _global(self, symbol: str) -> Value:
        if symbol not in self._globals:
            if (variable := self.module.variable(symbol)) is None:
                return self.module.functions.get(symbol, symbol[1:].strip('"').removeprefix("\\01"))
            size = variable.type.size or None
            array = self.new_array(variable.name, size, variable.source_type, is_input=True)
            if isinstance(variable.value, bytes):
                array.text = variable.value
            elif variable.value:
                self._initial[array] = variable.value
                if "." in symbol or symbol.startswith("@_ZZ"):
                    self._locals.add(array)
            self._globals[symbol] = Pointer(array, 0)
        return self._globals[symbol]

    def initial(self, array: Array, offset: int, ir_type: Type) -> Value:
        if array.text:
            return array.text[offset] if ir_type.size == 1 and 0 <= offset < len(array.text) else DATA
        if not array.is_input or array.is_bulk:
            return DATA
        self.consulted.add(array)
        debug = self.module.debug
        member = debug.member(array.source_type, offset)
        index = f"[{offset // ir_type.size}]" if offset else ""
        name = array.name + (member.path if member else index)
        whole = self._initial.get(array)
        if whole and (ir_type.kind == "ptr" or self.settings.text(name) is None):
            part = _part(whole, offset)
            # A global that starts as zero is taken to be set by `main`, before the entry function runs.
            trusts_zero = self._entry.name == "main" or array in self._locals
            if part and part.type == ir_type and (part.value or trusts_zero):
                return self.constant(part)
        return self.pointer_in(array, offset) if ir_type.kind == "ptr" else self._number(name, ir_type)

    def pointer_in(self, table: Array, offset: Integer | Opaque) -> Pointer:
        """The pointer at `offset` in a struct or a table of rows, when the trace has seen no store to it."""
        debug = self.module.debug
        self.consulted.add(table)
        is_row_major = debug.field(table.source_type, "tag") == "DW_TAG_array_type"
        kind = debug.field(table.source_type, "baseType") if is_row_major else table.source_type
        slopes = affine.slopes(offset).values() if isinstance(offset, Integer) else ()
        default = 0 if table.is_input and isinstance(offset, int) else 8
        entry_size = debug.size(kind) or math.gcd(*slopes) or default
        within = 0
        if isinstance(offset, Integer):
            residue = affine.modulo(offset, entry_size) if entry_size else offset
            within = residue if isinstance(residue, int) else 0
            offset = affine.subtract(offset, within)
        member = debug.member(kind, within)
        path = member.path if member else f"+{within}" if within else ""
        name = table.name + (path or ("[]" if table.size != 8 and not member else ""))
        into, size = member.vector if member and member.vector else (0, 0)
        if (key := (table, within - into)) not in self._found:
            held = member.type if member else kind
            found = self.new_array(name, None, held if size else debug.pointee(held), is_input=table.is_input)
            found.name += "[]" if name == table.name and table.found_in is not None else ""
            found.found_in, self._found[key] = table, found
        self.strides.add(entry_size * _ROW_SPACING)
        start = times(offset, _ROW_SPACING, set())
        if not into:
            return Pointer(self._found[key], start)
        length = times(self.settings.integer(f"{self._found[key].name}.size", 64), size, set())
        return pointer_to(self._found[key], offset_by(start, length))


def _part(whole: Operand, offset: int) -> Operand | None:
    """The number that lies `offset` bytes into a constant."""
    ir_type, value = whole
    if ir_type.kind not in ("struct", "array"):
        return None if offset else whole
    if not 0 <= offset < ir_type.size:
        return None
    if ir_type.kind == "array":
        index, offset = divmod(offset, ir_type.parts[0].size)
    else:
        index = max(i for i, start in enumerate(ir_type.offsets) if start <= offset)
        offset -= ir_type.offsets[index]
    part_type = ir_type.parts[index % len(ir_type.parts)]
    return _part(value[index] if isinstance(value, tuple) else Operand(part_type, value), offset)
