"""Induction variables: the values of a loop's phis, as functions of its counter."""

from ..llvm.control import LoopRegion
from ..llvm.syntax import BINARY, CASTS, Instruction, Operand
from ..polytopes import affine
from ..polytopes.affine import Integer
from .arithmetic import evaluate, offset_by, unknown_of
from .frame import Frame
from .values import (
    DATA,
    Carried,
    Dependence,
    Guard,
    Opaque,
    Pointer,
    PointerChoice,
    Real,
    Value,
    merged,
    opaque,
    pointer_to,
    same,
)

_PURE = BINARY | CASTS | {"getelementptr", "select", "freeze"}


class _NeedsBranches(Exception):
    pass


def inductions(
    frame: Frame, loop: LoopRegion, first: dict[str, Value], guard: Guard, counter: str
) -> dict[str, Value]:
    """Each phi gets a symbol, and is an induction variable if its next value is that plus a constant."""
    probes: dict[str, Value] = {}
    for index, (name, value) in enumerate(first.items()):
        probe: Value = affine.symbol(f"{counter}_{index}")
        is_known = isinstance(value.offset if isinstance(value, Pointer) else value, Integer)
        if isinstance(value, Pointer):
            probe = pointer_to(value.array, probe)
        probes[name] = probe if is_known else value
    phis = frame.phis(loop.header)
    wanted = [phi for phi in phis if isinstance(first[phi.name], Integer | Pointer)]
    try:
        known, following = dict(probes), {}
        for phi in wanted:
            results = [
                _slice(frame, loop, operand, known, guard) for operand in _back_edge_operands(phi, loop)
            ]
            following[phi.name] = merged([(affine.ALWAYS, result) for result in results])
    except _NeedsBranches:
        following = _probed(frame, loop, probes, guard, counter)

    number = affine.symbol(counter)
    values: dict[str, Value] = {}
    for phi in phis:
        name, start, probe, after = phi.name, first[phi.name], probes[phi.name], following.get(phi.name, DATA)
        if isinstance(start, Real):
            sources = start.carried | {Carried(counter, name): Dependence(0, True)}
            values[name] = Real(dict(sources.items()))
        elif isinstance(probe, Pointer) and isinstance(after, Pointer) and after.array is not probe.array:
            other = next((register for register in following if probes[register] is after), name)
            is_swap = following[other] is probe
            values[name] = _swapped(start, first[other], number) if is_swap else _irregular(counter)
        elif isinstance(start, Integer | Pointer):
            step = evaluate(Instruction("sub", "", phi.type), [after, probe], guard.domain, set())
            if isinstance(step, int):
                if isinstance(start, Pointer):
                    frame.recorder.inputs.strides.add(abs(step))
                values[name] = offset_by(start, affine.scale(number, step))
            elif any(
                same(probes[reg], after) and same(following[reg], probe) and same(first[reg], start)
                for reg in following
            ):  # Two buffers are swapped, and with them their equal sizes.
                values[name] = start
            else:
                why = _irregular(counter)
                if isinstance(step, Opaque) and (step.is_data or step.missing):
                    why = step
                is_same_array = isinstance(start, Pointer) and isinstance(after, Pointer)
                values[name] = offset_by(start, why) if is_same_array else opaque(why, start)
        elif isinstance(start, Opaque):
            values[name] = start if start.is_data else opaque(start, _irregular(counter))
        else:
            values[name] = unknown_of(phi.type)
    return values


def _irregular(counter: str) -> Opaque:
    return Opaque(False, counters=frozenset([counter]))


def _swapped(even: Value, odd: Value, number: Integer) -> Value:
    assert isinstance(even, Pointer) and isinstance(odd, Pointer)
    is_even = affine.equal(affine.modulo(number, 2), 0)
    return PointerChoice(((is_even, even), (is_even.complement(), odd)))


def _back_edge_operands(phi: Instruction, loop: LoopRegion) -> list[Operand]:
    return [operand for operand, label in zip(phi.operands, phi.labels, strict=True) if label in loop.blocks]


def _slice(frame: Frame, loop: LoopRegion, operand: Operand, known: dict[str, Value], guard: Guard) -> Value:
    """Evaluate only the operand's backward slice, which is quicker than following a whole pass."""
    name = operand.value
    if not isinstance(name, str) or frame.control.defined.get(name, ("",))[0] not in loop.blocks:
        return frame.value(operand)
    if name not in known:
        instruction = frame.control.defined[name][1]
        if instruction.opcode not in _PURE:
            raise _NeedsBranches
        values = [_slice(frame, loop, inner, known, guard) for inner in instruction.operands]
        known[name] = evaluate(instruction, values, guard.domain, set())
    return known[name]


def _probed(
    frame: Frame, loop: LoopRegion, probes: dict[str, Value], guard: Guard, counter: str
) -> dict[str, Value]:
    """The phis' next values, found by following one trial pass whose effects are then undone."""
    recorder = frame.recorder
    mark, nonaffine = len(recorder.memory.journal), set(recorder.nonaffine)
    frame.registers |= probes
    with recorder.inside(recorder.new_node("loop", "")), recorder.counting(counter):
        edges = [edge for edge in frame.run(loop, guard) if edge.target == loop.header]
        following = frame.phi_values(loop.header, edges) if edges else dict(probes)
    recorder.memory.undo(mark)
    recorder.nonaffine = nonaffine
    domain = affine.union(edge.guard.domain for edge in edges)
    return {
        name: affine.gist(value, domain) if isinstance(value, Integer) else value
        for name, value in following.items()
    }


def is_stateful(frame: Frame, loop: LoopRegion, phi: Instruction) -> bool:
    """Whether an integer phi's recurrence is more than additions, as in a random number generator."""
    seen, waiting = set(), [(operand.value, False) for operand in _back_edge_operands(phi, loop)]
    while waiting:
        name, is_mixed = state = waiting.pop()
        if name == phi.name and is_mixed:
            return True
        if state not in seen and name != phi.name and isinstance(name, str) and name in frame.control.defined:
            seen.add(state)
            label, instruction = frame.control.defined[name]
            if label in loop.blocks and instruction.opcode != "icmp":
                is_mixed |= instruction.opcode in ("mul", "shl", "lshr", "xor", "urem", "srem", "load")
                waiting += [(inner.value, is_mixed) for inner in instruction.operands]
    return False
