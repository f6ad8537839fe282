"""A function's loops, and an order in which to visit its blocks."""

from dataclasses import dataclass, field

from .module import Function
from .syntax import Instruction


@dataclass(eq=False)
class LoopRegion:
    """A natural loop, or the whole function."""

    header: str
    blocks: set[str]
    members: list["str | LoopRegion"] = field(default_factory=list)
    """Its blocks and the loops directly inside it, in topological order."""
    lines: tuple[int, int] = (0, 0)
    results: set[str] = field(default_factory=set)
    """The registers that are set inside and read outside."""


class ControlFlow:
    def __init__(self, function: Function) -> None:
        self.function, blocks = function, function.blocks
        self.successors = {label: block[-1].labels for label, block in blocks.items()}
        order = self._order()
        rank = {label: number for number, label in enumerate(order)}
        self._predecessors: dict[str, list[str]] = {label: [] for label in order}
        for label in order:
            for successor in self.successors[label]:
                self._predecessors[successor].append(label)
        self.defined: dict[str, tuple[str, Instruction]] = {}
        self.dominator = {order[0]: order[0]}
        for label in order[1:]:
            earlier = [source for source in self._predecessors[label] if rank[source] < rank[label]]
            common = earlier[0]
            for other in earlier:
                while common != other:
                    later, other = sorted((common, other), key=rank.__getitem__, reverse=True)
                    common = self.dominator[later]
            self.dominator[label] = common
        exits = [label for label in order if any(map(_exits_normally, blocks[label]))]
        self.returning = self._leading_to(exits, "")
        """The blocks that can reach a normal exit. From the others, the program can only fail."""
        self._readers: dict[object, set[str]] = {}
        for label in order:
            for instruction in blocks[label]:
                if instruction.name:
                    self.defined[instruction.name] = label, instruction
                for operand in instruction.operands:
                    if isinstance(operand.value, str):
                        self._readers.setdefault(operand.value, set()).add(label)
        self.is_irreducible = False
        """Whether a jump enters a loop other than through its header."""
        self.body = LoopRegion(order[0], set(order))
        regions = [self.body]
        owner: dict[str, LoopRegion] = {}
        for label in order:
            around = owner.get(label, self.body)
            if latches := [source for source in self._predecessors[label] if rank[source] >= rank[label]]:
                loop = LoopRegion(label, self._leading_to(latches, label) | {label}, [label])
                self.is_irreducible |= order[0] in loop.blocks
                around.members.append(loop)
                regions.append(loop)
                owner |= dict.fromkeys(loop.blocks, loop)
            else:
                around.members.append(label)
        for region in regions:
            self._describe(region)

    def _order(self) -> list[str]:
        """Reverse postorder, which is the source's order where it can be."""
        entry = next(iter(self.successors))
        done, seen, stack = [], {entry}, [(entry, list(self.successors[entry]))]
        while stack:
            _, waiting = stack[-1]
            if not waiting:
                done.append(stack.pop()[0])
            elif (successor := waiting.pop()) not in seen:
                seen.add(successor)
                stack.append((successor, list(self.successors[successor])))
        return done[::-1]

    def _leading_to(self, ends: list[str], stop: str) -> set[str]:
        found = {stop}
        while ends:
            if (label := ends.pop()) not in found:
                found.add(label)
                ends += self._predecessors[label]
        return found - {stop}

    def _describe(self, region: LoopRegion) -> None:
        function = self.function
        inside = [(label, instruction) for label in region.blocks for instruction in function.blocks[label]]
        lines = [line for label, instruction in inside if (line := function.line_of(label, instruction))]
        if region is self.body:
            region.lines = function.line, max(lines, default=function.line)
            return
        latches = (label for label in self._predecessors[region.header] if label in region.blocks)
        marks = (function.module.debug.loop_line(function.blocks[label][-1].loop) for label in latches)
        first = next(filter(None, marks), 0) or function.line_of(
            region.header, function.blocks[region.header][-1]
        )
        region.lines = first or min(lines, default=0), max(lines, default=0)
        names = (instruction.name for _, instruction in inside)
        region.results = {name for name in names if not region.blocks.issuperset(self._readers.get(name, ()))}


def _exits_normally(instruction: Instruction) -> bool:
    called = [operand.value for operand in instruction.operands] if instruction.opcode == "call" else []
    return instruction.opcode == "ret" or called in (["@exit", 0], ["@_exit", 0], ["@_Exit", 0])
