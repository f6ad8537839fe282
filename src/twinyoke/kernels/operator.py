"""A fused operator as the generators take it: a list of ops on one row, and the sweeps that compute them.

Rows never mix, so a task takes a block of them through every sweep. A sweep walks along the row in tiles:
the matrix engine yields a tile of each product, and the vector engine takes it from there. A new sweep
begins only where a whole row is needed first, by a reduction or as the left side of a product.

An operator holds no sizes. They come with each launch, in a `LaunchLayout`.
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
DTYPES = (*FLOATS, *INTEGERS, "bool")

TENSORS = ("input", "shared", "weight")
"""An input is [rows, width]. A shared one is the same for every row. A weight is part of a product's right
side, seen transposed: [the product's width, depth]."""
PRODUCTS = ("product", "attend")
"""Of (left, right): left right^T, and softmax(left) right^T with a running maximum. Sums are in float32, or
in float64 if the op is. `right` is elementwise in weights and numbers; both sides are rounded to its type."""
REDUCTIONS = ("sum", "amax")
"""Along the row. As in torch, NaN wins."""
ELEMENTWISE = (
    "cast", "where", "add", "sub", "mul", "div", "neg", "abs", "maximum", "minimum",
    "lt", "le", "eq", "ne", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not",
    "bitwise_left_shift", "bitwise_right_shift", "floor", "ceil", "round",
    "sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf",
)  # fmt: skip
"""Each but `cast` is torch's function of that name, on operands of one type. Only `cast` and `where` meet
16-bit floats, and only they and the bitwise ops meet bools. Shifts are by less than the type's width."""


class Op(NamedTuple):
    name: str
    """One of the above, "number" or "constant"."""
    dtype: str
    args: tuple[int, ...] = ()
    """Earlier ops."""
    wide: bool = False
    """Whether it has a value for each column. If not, it has one for each row, and broadcasts."""
    value: float = 0
    """Which of a launch's tensors or numbers it is, or the constant itself."""


class LaunchLayout(NamedTuple):
    batch: tuple[int, ...]
    rows: int
    widths: tuple[int, ...]
    """Of each op; 1 if it is not wide. So a product's depth is the width of its left side."""
    strides: tuple[tuple[int, ...], ...]
    """For each tensor, inputs and then outputs: elements to the next of (*batch, row, column), 0 where it
    broadcasts. A weight's row is a column of its product, and its column runs along the depth."""


class Sweep(NamedTuple):
    along: int
    """An op that has the sweep's width."""
    ops: tuple[int, ...]
    """All that it needs, in order. The args of products, of reductions and of `loads` are not needed."""
    loads: tuple[int, ...]
    """Wide ops that an earlier sweep left in the task's scratch: its keeps and attends."""
    keeps: tuple[int, ...]
    """Floats that later sweeps load, because computing them again would repeat a product."""
    lefts: tuple[int, ...]
    """Left sides of later sweeps' products."""
    folds: tuple[int, ...]
    """Reductions and attends that take in this sweep's columns, and are whole when it ends."""
    stores: tuple[int, ...]
    """Places in the operator's outputs."""

    @property
    def divides(self) -> bool:
        """Whether tasks can share its columns among them."""
        return not (self.keeps or self.lefts or self.folds)


@dataclass(frozen=True)
class Operator:
    ops: tuple[Op, ...]
    outputs: tuple[int, ...]

    def __str__(self) -> str:
        return ", ".join(dict.fromkeys(op.name for op in self.ops if op.args and op.name != "cast")) or "copy"

    def named(self, names: Collection[str], among: Iterable[int] | None = None) -> list[int]:
        return [i for i in (range(len(self.ops)) if among is None else among) if self.ops[i].name in names]

    def needed(self, roots: Iterable[int], known: Collection[int] = ()) -> tuple[int, ...]:
        """`roots` and their elementwise ancestors, in order, stopping at what is `known`."""
        found = set(roots)
        for i in range(max(found), -1, -1):
            if i in found and i not in known and self.ops[i].name in ELEMENTWISE:
                found.update(self.ops[i].args)
        return tuple(sorted(found))

    @functools.cached_property
    def is_double(self) -> bool:
        """Whether any op needs float64. A float64 tensor that is only cast to a narrower float does not."""
        needed = {*self.outputs, *(i for i, op in enumerate(self.ops) if op.args)}
        for op in self.ops:
            needed.update(() if op.name == "cast" and op.dtype in FLOATS else op.args)
        return any(self.ops[i].dtype == "float64" for i in needed)

    @functools.cached_property
    def divides(self) -> bool:
        """Whether tasks can share a row's columns and repeat no product. Each runs the other sweeps whole."""
        return not self.named(["attend"]) and all(
            sweep.divides or not self.named(["product"], sweep.ops) for sweep in self.sweeps
        )

    @functools.cached_property
    def _levels(self) -> list[int]:
        """How many whole rows, one after another, each op must wait for."""
        levels: list[int] = []
        for op in self.ops:
            waits = op.name in PRODUCTS + REDUCTIONS
            levels.append(max((levels[arg] for arg in op.args), default=0) + waits)
        return levels

    @functools.cached_property
    def _kept(self) -> set[int]:
        ops, levels = self.ops, self._levels
        costly: set[int] = set()
        for i, op in enumerate(ops):
            if op.name == "product" or (op.name in ELEMENTWISE and costly.intersection(op.args)):
                costly.add(i)
        kept, last_use = set(), list(levels)
        for i in sorted(costly, reverse=True):
            if last_use[i] > levels[i] and ops[i].dtype in FLOATS:
                kept.add(i)
            for arg in ops[i].args if ops[i].name in ELEMENTWISE else ():
                last_use[arg] = max(last_use[arg], levels[i] if i in kept else last_use[i])
        return kept

    @functools.cached_property
    def sweeps(self) -> tuple[Sweep, ...]:
        ops, levels = self.ops, self._levels
        lefts = sorted({ops[i].args[0] for i in self.named(["product"])})
        uses = [
            *(("keeps", i, i) for i in sorted(self._kept)),
            *(("lefts", i, i) for i in lefts),
            *(("folds", i, ops[i].args[0]) for i in self.named(["attend", *REDUCTIONS])),
            *(("stores", place, i) for place, i in enumerate(self.outputs)),
        ]
        sweeps = []
        for level in sorted({levels[root] for _, _, root in uses}):
            stored = {i for i in self._kept if levels[i] < level}.union(self.named(["attend"]))
            # Uses that share a wide op have one width, and share a sweep.
            groups: list[tuple[set[int], list[tuple[str, int, int]]]] = []
            for use in (use for use in uses if levels[use[2]] == level):
                wide = {i for i in self.needed([use[2]], stored) if ops[i].wide}
                joined = [group for group in groups if group[0] & wide]
                groups = [group for group in groups if not group[0] & wide]
                together = [other for _, others in joined for other in others]
                groups.append((wide.union(*(shared for shared, _ in joined)), [*together, use]))
            for _, members in groups:
                needed = self.needed((root for _, _, root in members), stored)
                fields = {
                    field: tuple(item for kind, item, _ in members if kind == field)
                    for field in ("keeps", "lefts", "folds", "stores")
                }
                sweeps.append(Sweep(members[0][2], needed, tuple(i for i in needed if i in stored), **fields))
        return tuple(sweeps)
