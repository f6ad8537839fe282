"""One call of a function: its registers, and its blocks, each visited once for all paths that reach it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple, TypeAlias

import islpy as isl

from ..llvm.control import ControlFlow, LoopRegion
from ..llvm.module import Function
from ..llvm.syntax import BINARY, Instruction, Operand
from ..polytopes import affine
from ..polytopes.affine import Integer
from .arithmetic import CLASSES, evaluate, unknown_of
from .calls import Calls
from .library import REPLACED, call_library, call_unknown
from .recorder import Recorder
from .tree import Unknown
from .values import DATA, Guard, Opaque, Pointer, Value, as_condition, joined, merged, opaque


class Edge(NamedTuple):
    source: str
    target: str
    guard: Guard
    decider: Opaque | None = None
    """For a loop exit whose test is not known: the unknown value that decides it."""


RunLoop: TypeAlias = Callable[["Frame", LoopRegion, list[Edge], Guard], list[Edge]]
RETURN = ""
"""The target of an edge that leaves the function."""


class Frame:
    def __init__(
        self,
        recorder: Recorder,
        calls: Calls,
        control: ControlFlow,
        run_loop: RunLoop,
        tick: Callable[[], None],
    ) -> None:
        self.recorder, self.control, self.function = recorder, control, control.function
        self._calls, self._run_loop, self._tick = calls, run_loop, tick
        self.registers: dict[str, Value] = {}
        self._guards: dict[str, Guard] = {}
        self._deciding: dict[str, Opaque] = {}
        """The blocks whose branch condition is not known, each with the unknown value that decides it."""

    def value(self, operand: Operand) -> Value:
        if isinstance(name := operand.value, str) and name[0] == "%":
            return self.registers[name] if name in self.registers else unknown_of(operand.type)
        return self.recorder.inputs.constant(operand)

    def phis(self, label: str) -> list[Instruction]:
        return [instruction for instruction in self.function.blocks[label] if instruction.opcode == "phi"]

    def phi_values(self, label: str, edges: Sequence[Edge]) -> dict[str, Value]:
        """The values of the block's phis when it is entered by these edges."""
        decider = self._deciding.get(self.control.dominator[label], DATA)

        def taken(phi: Instruction) -> Value:
            operands = [(edge.guard.domain, phi.operands[phi.labels.index(edge.source)]) for edge in edges]
            defined = [case for case in operands if case[1].value is not None] or operands
            values = [(domain, self.value(operand)) for domain, operand in defined]
            return self._named(phi, merged(values, decider))

        return {phi.name: taken(phi) for phi in self.phis(label)}

    def run(self, region: LoopRegion, guard: Guard) -> list[Edge]:
        """Follow one pass, with the header's phis already set. Returns the exit edges and the back edges."""
        waiting: defaultdict[str, list[Edge]] = defaultdict(list)
        out: list[Edge] = []
        for member in region.members:
            label = member if isinstance(member, str) else member.header
            if label != region.header:
                if not (edges := waiting.pop(label, [])):
                    continue
                guard = joined([edge.guard for edge in edges], self._guards[self.control.dominator[label]])
                if isinstance(member, str):
                    self.registers |= self.phi_values(label, edges)
            if isinstance(member, str):
                found = self._block(label, guard, region)
            else:
                found = self._run_loop(self, member, edges, guard)
                # Code after the loop is under the guard of the loop's entry, not that of one pass.
                self._guards |= dict.fromkeys(member.blocks, guard)
            for edge in found:
                stays = edge.target in region.blocks and edge.target != region.header
                (waiting[edge.target] if stays else out).append(edge)
        return out

    def _block(self, label: str, guard: Guard, region: LoopRegion) -> list[Edge]:
        self._tick()
        recorder, (*body, last) = self.recorder, self.function.blocks[label]
        recorder.guard = self._guards[label] = guard
        for instruction in (*body, last):
            recorder.line = self.function.line_of(label, instruction) or recorder.line
            if instruction.opcode != "phi" and (instruction is not last or instruction.opcode == "invoke"):
                self.registers[instruction.name] = self._named(instruction, self._execute(instruction))
        if last.opcode == "ret":
            return [Edge(label, RETURN, guard)]
        if last.opcode in ("indirectbr", "callbr"):
            raise ValueError(
                f"{self.function.name} has a computed goto at line {recorder.line}, which is not read"
            )
        if len(set(last.labels)) < 2:
            return [Edge(label, target, guard) for target in last.labels[:1]]
        return self._branch(label, last, guard, region)

    def _named(self, instruction: Instruction, value: Value) -> Value:
        """Name an allocation after its variable. Outside loops, take an unknown integer from `--set`."""
        if isinstance(value, Pointer) and value.array.name.startswith("memory@"):
            value.array.name = self.function.variable_name(instruction.name) or value.array.name
        recorder, is_int = self.recorder, instruction.type.kind == "int"
        if isinstance(value, Opaque) and value.is_data and is_int and not recorder.counters:
            loaded = value.variable if instruction.opcode == "load" else ""
            name = self.function.variable_name(instruction.name) or loaded
            if name not in recorder.inputs.parameters:
                given = recorder.settings.whole(name, 8 * instruction.type.size) if name else None
                return Opaque(variable=name or value.variable) if given is None else given
        return value

    def _execute(self, instruction: Instruction) -> Value:
        recorder, opcode = self.recorder, instruction.opcode
        values = [self.value(operand) for operand in instruction.operands]
        if opcode == "load":
            return recorder.load(values[0], instruction.type)
        if opcode == "store":
            recorder.store(values[1], instruction.type, values[0])
            return DATA
        if opcode == "alloca":
            return self._allocate(instruction, values[0] if values else 1)
        if opcode in ("call", "invoke"):
            callee, *arguments = values
            if isinstance(callee, Function) and not REPLACED.match(callee.symbol[1:]):
                return self._calls.call(callee, instruction.type, arguments)
            if isinstance(callee, str | Function):
                symbol = callee if isinstance(callee, str) else callee.symbol[1:]
                return call_library(recorder, symbol, instruction, arguments)
            what = "a call through a pointer" if instruction.operands[0].value else "inline assembly"
            return call_unknown(recorder, str(recorder.line), what, instruction.type, arguments)
        if opcode in ("atomicrmw", "cmpxchg", "va_arg", "landingpad", "fence"):
            recorder.pin(f"it uses {opcode}")
            if values and opcode != "va_arg":
                address, ir_type = values[0], instruction.operands[1].type
                recorder.store(address, ir_type, recorder.load(address, ir_type))
                if isinstance(address, Pointer):
                    recorder.memory.forget([(address.array, None, 0)], recorder.guard)
            if kind := next((CLASSES[word] for word in instruction.words if word in CLASSES), ""):
                recorder.count(kind, instruction.type.name)
            return unknown_of(instruction.type) if opcode != "cmpxchg" else DATA
        if opcode == "and" and instruction.operands[0].value is None:
            return 0  # Optimised code packs a struct's fields into a register by masking `undef`.
        result = evaluate(instruction, values, recorder.guard.domain, recorder.inputs.strides)
        if opcode in CLASSES:
            floats = instruction.type if "float" in instruction.type.name else instruction.operands[0].type
            recorder.count(CLASSES[opcode], floats.name, floats.lanes)
        elif opcode in BINARY and isinstance(result, Opaque) and result.is_data:
            recorder.count("integer", instruction.type.name, instruction.type.lanes)
        return result

    def _allocate(self, instruction: Instruction, count: Value) -> Value:
        size = instruction.type.size * count if isinstance(count, int) else None
        name = self.function.variable_name(instruction.name) or instruction.name[1:].strip('"')
        array = self.recorder.inputs.new_array(name, size, is_input=False)
        array.outlives = False
        return Pointer(array, 0)

    def _successors(self, last: Instruction) -> tuple[dict[str, isl.Set], Opaque | None]:
        tested = self.value(last.operands[0])
        if last.opcode == "br":
            condition = as_condition(tested)
            return dict(zip(last.labels, condition[:2], strict=True)), condition.decider
        if not isinstance(tested, Integer):
            return dict.fromkeys(last.labels, affine.ALWAYS), opaque(tested)
        cases = [affine.equal(tested, int(str(case.value))) for case in last.operands[1:]]
        domains = affine.union(cases).complement(), *cases
        by_label: defaultdict[str, list[isl.Set]] = defaultdict(list)
        for label, domain in zip(last.labels, domains, strict=True):
            by_label[label].append(domain)
        return {label: affine.union(sets) for label, sets in by_label.items()}, None

    def _branch(self, label: str, last: Instruction, guard: Guard, region: LoopRegion) -> list[Edge]:
        recorder, (sets, decider) = self.recorder, self._successors(last)
        guards = {target: guard.only(domain) for target, domain in sets.items()}
        cases = {target: taken for target, taken in guards.items() if not taken.domain.is_empty()}
        if decider and len(cases) > 1:
            recorder.require(decider)
            self._deciding[label] = decider
            returning = {target: taken for target, taken in cases.items() if target in self.control.returning}
            cases = returning or cases  # A check of the data is assumed to pass.
        if len(cases) < 2:
            return [Edge(label, target, guard) for target in cases]
        cases = {target: taken._replace(share=guard.share / len(cases)) for target, taken in cases.items()}
        if not decider:
            return [Edge(label, target, taken) for target, taken in cases.items()]
        staying = [target for target in cases if target in region.blocks]
        if len(staying) == 1:
            stay = cases.pop(staying[0])
            edges = [Edge(label, target, taken.only(stay.domain), decider) for target, taken in cases.items()]
            for target, taken in cases.items():
                edges.append(Edge(label, target, taken._replace(domain=taken.domain.subtract(stay.domain))))
            edges = [edge for edge in edges if not edge.guard.domain.is_empty()]
            return [Edge(label, staying[0], stay), *edges]
        cause = "on data" if decider.is_data else "on a test that is not affine"
        what = f"how often a branch {cause} is taken"
        unknown = recorder.unknown(what, f"branch:{recorder.line}=SHARE", "at its most")
        shares = dict.fromkeys(cases, Fraction(1))
        if (share := recorder.settings.number(f"branch:{recorder.line}")) is not None:
            unknown = Unknown(unknown.function, unknown.line, "", "", "at its most")
            shares = dict.fromkeys(cases, share)
            if last.opcode == "br":
                shares[last.labels[1]] = 1 - share
        edges = []
        for target, taken in cases.items():
            weight, branches = taken.weight * shares[target], taken.branches | {(unknown, label + target)}
            edges.append(Edge(label, target, taken._replace(weight=weight, branches=branches)))
        return edges

    def result(self, edges: Sequence[Edge]) -> Value:
        returns = [(edge.guard.domain, self.function.blocks[edge.source][-1].operands[0]) for edge in edges]
        return merged([(domain, self.value(operand)) for domain, operand in returns]) if returns else DATA
