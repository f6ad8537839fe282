"""Cut a program into pieces, each of which runs in one place, and list the tasks that they make up."""

from dataclasses import dataclass, field, replace

from ..data.flows import Time
from ..data.footprints import Footprints
from ..polytopes import affine
from ..polytopes.affine import Integer
from ..tracing.tree import Access, Array, Call, Item, Node, Statement, Update, walk
from .counts import Counts
from .kinds import Kinds

USUAL_PIECES = 100
"""Unless the user chooses the refinement, recursion is unfolded while it gives at most this many pieces."""
MAX_PIECES = 300


@dataclass(eq=False)
class Part:
    """A task: a function, a loop nest or a library call. Or the statements between two tasks."""

    item: Node | Call
    time: Time
    label: Node
    """The node that gives it its name and lines."""
    is_task: bool = True
    is_folded: bool = False
    """Whether it is a recursion that a further level would unfold."""
    inner: list["Part"] = field(default_factory=list)

    @property
    def name(self) -> str:
        label = self.label
        if not self.is_task:
            return f"statements of {label.function}"
        return f"loop at line {label.lines[0]}" if label.kind == "loop" else label.name

    def walk(self) -> list["Part"]:
        return [self, *(part for child in self.inner for part in child.walk())]

    @property
    def pieces(self) -> list["Part"]:
        return [part for part in self.walk() if not part.inner]


class Partitioner:
    def __init__(self, counts: Counts, footprints: Footprints, kinds: Kinds) -> None:
        self._counts, self._footprints, self._kinds = counts, footprints, kinds
        self._unfolded: dict[Call, Node] = {}
        self._pieces, self._is_folded = 0, False

    def cut(self, root: Node, levels: int | None) -> tuple[Part, int]:
        """The tree of parts, and how many levels of recursion were unfolded."""
        best = self._whole(root, 0)
        if best is None:
            raise ValueError(
                f"{root.name} has more than {MAX_PIECES} loop nests and calls: choose a part with --entry"
            )
        level = 0
        while self._is_folded and level != levels:
            if (finer := self._whole(root, level + 1)) is None and levels is not None:
                raise ValueError(
                    f"that refinement gives more than {MAX_PIECES} tasks: the most is {2**level}"
                )
            if finer is None or (levels is None and level and len(finer.pieces) > USUAL_PIECES):
                break
            best, level = finer, level + 1
        return best, level

    def _whole(self, root: Node, levels: int) -> Part | None:
        self._pieces, self._is_folded = 0, False
        try:
            return self._part(root, (), levels)
        except OverflowError:
            return None

    def _part(self, item: Node | Call, time: Time, levels: int) -> Part:
        node = item.body if isinstance(item, Call) else item
        if self._is_atomic(node) or (node.recurs and not levels):
            self._is_folded |= (is_folded := not self._is_atomic(node))
            return self._piece(Part(item, time, node, is_folded=is_folded))
        if isinstance(item, Call):
            if item not in self._unfolded:
                self._unfolded[item] = unfolded(item)
                self._kinds.scan(self._unfolded[item])
            node = self._unfolded[item]
        whole, inside = Part(node, time, node), (*time, node.counter) if node.counter else time
        groups: list[Node | Call | list[Statement]] = []
        for child in filter(self._has_effect, node.items):
            if not isinstance(child, Statement):
                groups.append(child)
            elif groups and isinstance(groups[-1], list):
                groups[-1].append(child)
            else:
                groups.append([child])
        for position, group in enumerate(groups):
            if isinstance(group, list):
                domain = affine.union(statement.outer_domain for statement in group)
                between = Node(
                    "function", "statements", node.function, node.lines, domain, node.weight, [*group]
                )
                between.pinned = node.pinned
                whole.inner.append(self._piece(Part(between, (*inside, position), between, is_task=False)))
            else:
                whole.inner.append(
                    self._part(group, (*inside, position), levels - 1 if node.recurs else levels)
                )
        if node.kind == "function" and len(whole.inner) == 1 and not node.pinned:
            (only,) = whole.inner
            if only.label.kind == "loop" or not only.is_task:
                return replace(whole, inner=only.inner)
        return whole

    def _piece(self, part: Part) -> Part:
        self._pieces += 1
        if self._pieces > MAX_PIECES:
            raise OverflowError
        return part

    def _has_effect(self, item: Item) -> bool:
        counts = self._counts
        does = counts.operations(item) or self._footprints.arrays(item) or counts.unknowns(item)
        return bool(counts.runs(item) and (does or counts.pinned(item)))

    def _is_atomic(self, node: Node) -> bool:
        kinds, parts = self._kinds, [child for child in node.items if not isinstance(child, Statement)]
        if node.kind == "routine" or node in kinds.roots or not parts:
            return True
        if self._counts.pinned(node):
            return False
        if node.recurs:  # A recursive product is kept whole, as one product.
            return kinds.flops(node).keys() == {"matmul"} and not kinds.has_sequential(node)
        if node.kind == "function" or self._footprints.is_sequential(node):
            return False
        inner = [child for child in list(walk(node))[1:] if not isinstance(child, Statement)]
        if not kinds.flops(node):
            return all(isinstance(child, Node) and child.kind != "routine" for child in inner)
        return kinds.flops(node).keys() == {"matmul"} and all(
            isinstance(child, Node)
            and child.kind == "loop"
            and kinds.of(child) == "matmul"
            and self._is_atomic(child)
            for child in parts
        )


def unfolded(call: Call) -> Node:
    """Inline a recursive call: copy the shared body, with this call's arrays and iteration domain."""
    copies: dict[Access, Access] = {}

    def place(array: Array, offset: Integer) -> tuple[Array, Integer]:
        actual, start = call.actuals.get(array, (array, 0))
        return actual, affine.add(start, offset)

    def access(original: Access) -> Access:
        if original not in copies:
            array, offset = place(original.array, 0 if original.offset is None else original.offset)
            known_offset = None if original.offset is None else offset
            copies[original] = replace(original, array=array, offset=known_offset)
        return copies[original]

    def update(original: Update) -> Update:
        target = original.target if isinstance(original.target, str) else access(original.target)
        terms = tuple(tuple(tuple(map(access, factor)) for factor in term) for term in original.terms)
        return Update(original.latency, terms, target)

    def copy(item: Item) -> Item:
        item = replace(item, domain=item.domain.intersect(call.domain), weight=item.weight * call.weight)
        if isinstance(item, Statement):
            item.accesses, item.updates = list(map(access, item.accesses)), list(map(update, item.updates))
        elif isinstance(item, Call):
            item.actuals = {formal: place(*actual) for formal, actual in item.actuals.items()}
        else:
            item.items = list(map(copy, item.items))
            item.passes = item.passes.intersect(call.domain)
        return item

    result = copy(call.body)
    assert isinstance(result, Node)
    return result
