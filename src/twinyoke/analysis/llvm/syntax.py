"""Types, operands and instructions, read from IR as LLVM itself prints it."""

import re
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

NAME = r'(?:[-\w$.]+|"[^"]*")'
_TOKEN = re.compile(rf'[%@!#]{NAME}|c?"[^"]*"|[-+\w$.]+|[^\s]')
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}
_FLOATS = {
    "half": ("float16", 2), "bfloat": ("bfloat16", 2), "float": ("float32", 4), "double": ("float64", 8),
    "x86_fp80": ("float80", 16), "fp128": ("float128", 16), "ppc_fp128": ("float128", 16),
}  # fmt: skip
_WORDS = {"true": 1, "false": 0, "null": 0, "zeroinitializer": 0}
CASTS = frozenset({
    "trunc", "zext", "sext", "fptrunc", "fpext", "fptoui", "fptosi", "uitofp", "sitofp", "ptrtoint",
    "ptrtoaddr", "inttoptr", "bitcast", "addrspacecast",
})  # fmt: skip
BINARY = frozenset({
    "add", "sub", "mul", "udiv", "sdiv", "urem", "srem", "shl", "lshr", "ashr", "and", "or", "xor",
    "fadd", "fsub", "fmul", "fdiv", "frem", "icmp", "fcmp",
})  # fmt: skip


class Group(NamedTuple):
    bracket: str
    tokens: list["Token"]


Token: TypeAlias = str | Group


class Type(NamedTuple):
    """An IR type, with the size and alignment that it has on 64-bit Linux and macOS."""

    kind: Literal["int", "float", "ptr", "vector", "array", "struct", "void"]
    name: str = ""
    """The NumPy name of a number's type, or of a vector's element type."""
    size: int = 0
    align: int = 1
    parts: tuple["Type", ...] = ()
    """A struct's fields, or the one type of an array's elements."""
    offsets: tuple[int, ...] = ()
    lanes: int = 1

    @property
    def members(self) -> list[tuple[int, "Type"]]:
        """The offset and type of each field of a struct, or each element of an array."""
        if self.kind == "struct":
            return list(zip(self.offsets, self.parts, strict=True))
        return [(offset, self.parts[0]) for offset in range(0, self.size, max(1, self.parts[0].size))]


VOID, POINTER = Type("void"), Type("ptr", "pointer", 8, 8)


class Operand(NamedTuple):
    type: Type
    value: "str | int | float | Instruction | tuple[Operand, ...] | None"
    """A name with its % or @, a number, a constant expression, an aggregate, or undefined."""


@dataclass(frozen=True, eq=False)
class Instruction:
    opcode: str
    name: str
    type: Type
    """The result's type; for getelementptr and alloca, the element type."""
    operands: tuple[Operand, ...] = ()
    """For a call, the first operand is the callee."""
    labels: tuple[str, ...] = ()
    words: tuple[str, ...] = ()
    """Flags and predicates, or an aggregate's indices."""
    location: str = ""
    loop: str = ""
    """`location` and `loop` are the names of the !dbg and !llvm.loop metadata nodes."""


def tokenize(text: str) -> list[Token]:
    stack = [Group("", [])]
    for token in _TOKEN.findall(text):
        if token == ";":
            break
        if token in _CLOSING:
            stack[-1].tokens.append(group := Group(token, []))
            stack.append(group)
        elif token == _CLOSING.get(stack[-1].bracket):
            stack.pop()
        else:
            stack[-1].tokens.append(token)
    return stack[0].tokens


def split(tokens: Sequence[Token]) -> list[list[Token]]:
    parts: list[list[Token]] = [[]]
    for token in tokens:
        if token == ",":
            parts.append([])
        else:
            parts[-1].append(token)
    return [part for part in parts if part]


class Reader:
    def __init__(self, structs: Mapping[str, str]) -> None:
        self._structs = structs
        self._named: dict[str, Type] = {}

    def type(self, tokens: Sequence[Token]) -> Type:
        """The first type among the tokens, or void."""
        return next(filter(None, map(self._type, tokens)), VOID)

    def _type(self, token: Token) -> Type | None:
        if isinstance(token, Group):
            inner = token.tokens
            if token.bracket == "{":
                return self._struct(inner, packed=False)
            if token.bracket == "<" and isinstance(inner[0], Group):
                return self._struct(inner[0].tokens, packed=True)
            if token.bracket == "(":
                return None
            if inner[0] == "vscale":
                raise ValueError("the IR has scalable vectors: compile it without vectorising, as with -O1")
            count, element = int(str(inner[0])), self.type(inner[2:])
            size = count * element.size
            if token.bracket == "[":
                return Type("array", "", size, element.align, (element,))
            return Type("vector", element.name, size, max(1, size), (element,), lanes=count)
        if token in _FLOATS:
            name, size = _FLOATS[token]
            return Type("float", name, size, size)
        if token[0] == "i" and token[1:].isdigit():
            size = 1 << max(0, (int(token[1:]) - 1).bit_length() - 3)
            return Type("int", f"int{token[1:]}", size, min(size, 16))
        if token in self._structs:
            if token not in self._named:
                self._named[token] = self.type(tokenize(self._structs[token]))
            return self._named[token]
        return {"ptr": POINTER, "void": VOID, "metadata": VOID}.get(token)

    def _struct(self, tokens: Sequence[Token], packed: bool) -> Type:
        fields = tuple(map(self.type, split(tokens)))
        offsets, end = [], 0
        for field in fields:
            offsets.append(end if packed else end + -end % field.align)
            end = offsets[-1] + field.size
        align = 1 if packed else max((field.align for field in fields), default=1)
        return Type("struct", "", end + -end % align, align, fields, tuple(offsets))

    def operand(self, tokens: Sequence[Token], known: Type | None = None) -> Operand:
        ir_type, last = known or self.type(tokens), tokens[-1]
        if isinstance(last, str):
            return Operand(ir_type, _scalar(last, ir_type))
        if last.bracket != "(":
            packed = ir_type.kind == "struct" and last.bracket == "<" and isinstance(last.tokens[0], Group)
            inner = last.tokens[0].tokens if packed else last.tokens  # type: ignore[union-attr]
            return Operand(ir_type, tuple(map(self.operand, split(inner))))
        if "splat" in tokens:
            return Operand(ir_type, self.operand(last.tokens).value)
        words = (word for word in tokens if isinstance(word, str))
        opcode = next((word for word in words if word == "getelementptr" or word in CASTS), None)
        return Operand(ir_type, self.instruction([opcode, *last.tokens]) if opcode else None)

    def instruction(self, tokens: Sequence[Token]) -> Instruction:
        name, tokens = (str(tokens[0]), tokens[2:]) if tokens[1:2] == ["="] else ("", tokens)
        opcode, *tokens = tokens[1:] if tokens[0] in ("tail", "musttail", "notail") else tokens
        assert isinstance(opcode, str)
        notes = {str(part[0]): str(part[-1]) for part in split(tokens) if str(part[0]).startswith("!")}
        parts = [part for part in split(tokens) if str(part[0]) not in notes and part[0] != "align"]
        words = tuple(word for word in (parts[0] if parts else ()) if isinstance(word, str))
        ir_type, labels = self.type(parts[0] if parts else ()), _labels(tokens)
        operands: list[Operand] = []
        if opcode in BINARY:
            operands = [self.operand(part, ir_type) for part in parts]
        elif opcode in CASTS:
            cut = parts[0].index("to")
            operands, ir_type = [self.operand(parts[0][:cut])], self.type(parts[0][cut:])
        elif opcode in ("call", "invoke"):
            operands, labels = self._call(parts[0]), labels[:1]  # Unwinding is ignored.
        elif opcode == "phi":
            pairs = [split(part[-1].tokens) for part in parts if isinstance(part[-1], Group)]
            operands = [self.operand(value, ir_type) for value, _ in pairs]
            labels = tuple(str(label[0]) for _, label in pairs)
        elif opcode == "switch":
            cases = parts[1][-1].tokens if isinstance(parts[1][-1], Group) else []
            operands = [self.operand(parts[0]), *(self.operand([case], ir_type) for case in cases[1::5])]
            labels += _labels(cases)
        elif opcode in ("load", "alloca", "getelementptr"):
            operands = [self.operand(_unordered(part)) for part in parts[1:]]
        elif opcode in ("extractvalue", "insertvalue"):
            count = 2 if opcode == "insertvalue" else 1
            operands = [self.operand(part) for part in parts[:count]]
            words = tuple(str(part[0]) for part in parts[count:])
        elif opcode not in ("landingpad", "fence"):
            operands = [self.operand(_unordered(part)) for part in parts if part[0] != "label"]
            ir_type = operands[1].type if opcode in ("select", "atomicrmw") else ir_type
        place = notes.get("!dbg", ""), notes.get("!llvm.loop", "")
        return Instruction(opcode, name, ir_type, tuple(operands), labels, words, *place)

    def _call(self, tokens: Sequence[Token]) -> list[Operand]:
        last = max(i for i, token in enumerate(tokens) if isinstance(token, Group) and token.bracket == "(")
        arguments = tokens[last]
        assert isinstance(arguments, Group)
        callee = self.operand(tokens[:last], POINTER)
        return [callee, *map(self.operand, split(arguments.tokens))]


def _unordered(tokens: list[Token]) -> list[Token]:
    """The tokens before an atomic access's memory ordering."""
    orders = ("unordered", "monotonic", "acquire", "release", "acq_rel", "seq_cst", "syncscope")
    return tokens[: next((i for i, token in enumerate(tokens) if token in orders), None)]


def _labels(tokens: Sequence[Token]) -> tuple[str, ...]:
    return tuple(str(tokens[i + 1]) for i, token in enumerate(tokens) if token == "label")


def _scalar(token: str, ir_type: Type) -> str | int | float | None:
    if token[0] in "%@":
        return token
    if token in _WORDS:
        return _WORDS[token]
    if re.fullmatch(r"0x[0-9A-F]{16}", token):
        return float(struct.unpack(">d", bytes.fromhex(token[2:]))[0])
    if re.fullmatch(r"-?\d+(\.\d*e[-+]\d+)?", token):
        return float(token) if ir_type.name.startswith(("float", "bfloat")) else int(token)
    return None
