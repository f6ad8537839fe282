"""A module's functions and globals. A function's body is read when it is first needed."""

import functools
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from .debug import Debug
from .syntax import NAME, Group, Instruction, Operand, Reader, Type, split, tokenize

_FUNCTION = re.compile(rf"^define ([^@\n]*)(@{NAME})(\(.*) \{{\n((?s:.*?))^\}}$", re.MULTILINE)
_GLOBAL = re.compile(rf"^(@{NAME}) = ([^\"@\n]*?)\b(global|constant) (.*)$", re.MULTILINE)
_ALIAS = re.compile(rf"^(@{NAME}) = .*\balias .*(@{NAME})$", re.MULTILINE)
_STRUCT = re.compile(rf"^(%{NAME}) = type (.*)$", re.MULTILINE)
_VARIABLE = re.compile(rf"#dbg_(?:value|declare)\([^,!]*(%{NAME}), (!\d+), !DIExpression\(\)")
_CONTINUED = re.compile(r"\n(?= {4}|  \])")
_LONGEST_CONSTANT = 1 << 14


class Parameter(NamedTuple):
    register: str
    type: Type
    name: str
    source_type: str


class Global(NamedTuple):
    name: str
    type: Type
    value: Operand | bytes | None
    """None if it is defined elsewhere, or is a large table."""
    source_type: str


@dataclass(eq=False)
class Function:
    symbol: str
    module: "Module" = field(repr=False)
    header: str = field(repr=False)
    body: str = field(repr=False)
    result: Type = field(repr=False)
    is_library: bool
    """Whether it is a template or an inline function, which may come from a header and not from the user."""

    @functools.cached_property
    def _debug_node(self) -> str:
        return found[1] if (found := re.search(r"!dbg (!\d+)", self.header)) else ""

    @functools.cached_property
    def name(self) -> str:
        return self.module.debug.field(self._debug_node, "name") or self.symbol[1:].strip('"')

    @functools.cached_property
    def line(self) -> int:
        label, instructions = next(iter(self.blocks.items()))
        return self.module.debug.line(self._debug_node) or self.line_of(label, instructions[0])

    def line_of(self, label: str, instruction: Instruction) -> int:
        """Without debug information, a block is named after its line in the IR file."""
        if self._debug_node:
            return self.module.debug.line(instruction.location)
        return int(found[1]) if (found := re.match(r"%line(\d+)", label)) else 0

    @functools.cached_property
    def variables(self) -> dict[str, str]:
        """For each register, the debug node of the first source variable that it holds."""
        return dict(reversed(_VARIABLE.findall(self.body)))

    def variable_name(self, register: str) -> str:
        return self.module.debug.field(self.variables.get(register, ""), "name")

    @functools.cached_property
    def parameters(self) -> list[Parameter]:
        group, debug, result = tokenize(self.header)[0], self.module.debug, []
        assert isinstance(group, Group)
        for tokens in split(group.tokens):
            if (register := str(tokens[-1])) != "...":
                variable = self.variables.get(register, "")
                name = debug.field(variable, "name") or re.sub(r"^(?=\d)", "arg", register[1:].strip('"'))
                ir_type = self.module.reader.type(tokens)
                result.append(Parameter(register, ir_type, name, debug.field(variable, "type")))
        return result

    @functools.cached_property
    def blocks(self) -> dict[str, list[Instruction]]:
        blocks: dict[str, list[Instruction]] = {}
        for line in _CONTINUED.sub(" ", re.sub(r"(?m)^ +#dbg_.*\n", "", self.body)).splitlines():
            if label := re.match(rf"({NAME}):", line):
                current = blocks["%" + label[1]] = []
            elif line.strip():
                current.append(self.module.reader.instruction(tokenize(line)))
        return blocks

    @functools.cached_property
    def mentions(self) -> set[str]:
        return {self.module.resolve(name) for name in re.findall(rf"@{NAME}", self.body)}

    @functools.cached_property
    def reaches(self) -> set[str]:
        """The symbols of the module's functions that it may call, directly or not."""
        reached: set[str] = set()
        waiting = [self]
        while waiting:
            new = (waiting.pop().mentions & self.module.functions.keys()) - reached
            reached |= new
            waiting += [self.module.functions[symbol] for symbol in new]
        return reached

    @property
    def is_recursive(self) -> bool:
        return self.symbol in self.reaches


class Module:
    """`text` comes from `prepare`, which labels every block."""

    def __init__(self, text: str) -> None:
        self.debug, self.reader = Debug(text), Reader(dict(_STRUCT.findall(text)))
        self.functions = {
            symbol: Function(
                symbol, self, header, body, self.reader.type(tokenize(before)), "linkonce" in before
            )
            for before, symbol, header, body in _FUNCTION.findall(text)
        }
        self._globals = {symbol: (flags, rest) for symbol, flags, _, rest in _GLOBAL.findall(text)}
        self._aliases: dict[str, str] = dict(_ALIAS.findall(text))

    def resolve(self, symbol: str) -> str:
        return self._aliases.get(symbol, symbol)

    def variable(self, symbol: str) -> Global | None:
        if symbol not in self._globals:
            return None
        flags, rest = self._globals[symbol]
        tokens = split(tokenize(rest[:_LONGEST_CONSTANT]))[0]
        value: Operand | bytes | None = None
        if str(tokens[-1]).startswith('c"'):
            escaped = str(tokens[-1])[2:-1].encode()
            value = re.sub(rb"\\(\w\w)", lambda escape: bytes([int(escape[1], 16)]), escaped)
        elif "extern" not in flags and len(rest) < _LONGEST_CONSTANT:
            value = self.reader.operand(tokens)
        debug_node = re.search(r"!dbg (!\d+)", rest[-100:])
        variable = self.debug.field(debug_node[1], "var") if debug_node else ""
        name = self.debug.field(variable, "name") or symbol[1:].strip('"')
        return Global(name, self.reader.type(tokens), value, self.debug.field(variable, "type"))

    def entry(self, name: str | None) -> Function:
        """The function `name`. Without a name: `main`, or else the only function that no other calls."""
        functions, generated = self.functions.values(), ("__cxx", "__clang", "_GLOBAL_")
        written = [f for f in functions if not (f.is_library or f.name.startswith(generated))]
        if name is not None:
            found = [f for f in functions if name in (f.name, f.symbol[1:].strip('"'))]
            found = found or [f for f in functions if f.name.startswith(name + "<")]
            if len(found) > 1:
                symbols = ", ".join(function.symbol[1:] for function in found)
                raise ValueError(f"several functions are called {name}: give --entry one of {symbols}")
        else:
            called = {symbol for f in functions for symbol in f.mentions - {f.symbol}}
            found = [f for f in written if f.name == "main"] or [f for f in written if f.symbol not in called]
        if len(found) == 1:
            return found[0]
        if not written:
            raise NoSuchFunction("the file defines no function")
        names = ", ".join(function.name for function in (found or written)[:20])
        if name is None:
            raise ValueError(f"say with --entry which function to analyse: {names}")
        raise NoSuchFunction(f"the file defines no function {name!r}, only {names}")


class NoSuchFunction(ValueError):
    pass
