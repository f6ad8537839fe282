"""Choose the best set of candidates exactly, by branch and bound.

With a binary x for each candidate, and y[p] the sum of x over the candidates that contain piece p:

    minimise   the sum of x * change, plus the sum over transfers of (high - low) * seconds
    such that  y <= 1;  low <= y <= high for each piece of a transfer;
               y <= held for each piece of a key of `shared_bytes`;  the sum of held * bytes <= memory

HiGHS does the search. It branches on x and y, and bounds each branch by its linear relaxation.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, LinearConstraint, milp
from scipy.sparse import coo_array


class Candidate(NamedTuple):
    pieces: frozenset[int]
    change: float
    """Its time on the device, less its time on the host."""


class Transfer(NamedTuple):
    """Paid once, unless writer and readers are on one side. A piece in no candidate stays on the host."""

    writer: int
    readers: frozenset[int]
    seconds: float


class Problem(NamedTuple):
    candidates: Sequence[Candidate]
    transfers: Sequence[Transfer]
    shared_bytes: Mapping[frozenset[int], int]
    """For each set of pieces, the bytes that the device must hold if any of them is offloaded."""
    memory: float

    def pieces(self, chosen: Collection[int]) -> set[int]:
        return {piece for number in chosen for piece in self.candidates[number].pieces}

    def transfer_time(self, pieces: set[int]) -> float:
        cut = (t for t in self.transfers if len({piece in pieces for piece in (t.writer, *t.readers)}) > 1)
        return sum(transfer.seconds for transfer in cut)

    def held(self, pieces: set[int]) -> int:
        return sum(size for users, size in self.shared_bytes.items() if users & pieces)

    def change(self, chosen: Collection[int]) -> float:
        return sum(self.candidates[i].change for i in chosen) + self.transfer_time(self.pieces(chosen))


class Selection(NamedTuple):
    chosen: list[int]
    change: float
    bound: float
    """No set has a smaller change. It equals `change` unless the search was stopped."""


def select(problem: Problem, seconds: float) -> Selection:
    """The search stops after `seconds`, with the best set so far."""
    # `floor` is a lower bound on the change. A cost above -floor is never paid, so costs are capped at
    # twice that, which keeps the problem well scaled.
    floor = sum(min(0.0, candidate.change) for candidate in problem.candidates)
    if not floor:
        return Selection([], 0.0, 0.0)
    count, scale = len(problem.candidates), 1e7 / -floor
    costs = [min(candidate.change, -2 * floor) for candidate in problem.candidates]
    rows: list[tuple[list[tuple[int, float]], float]] = []

    def variable(cost: float) -> int:
        costs.append(cost)
        return len(costs) - 1

    y = {piece: variable(0.0) for piece in sorted(problem.pieces(range(count)))}
    for piece, column in y.items():
        holders = [number for number, candidate in enumerate(problem.candidates) if piece in candidate.pieces]
        rows += [([(column, sign), *((number, -sign) for number in holders)], 0) for sign in (1, -1)]
    integers = len(costs)
    for transfer in problem.transfers:
        ends, cost = {transfer.writer, *transfer.readers}, min(transfer.seconds, -2 * floor)
        high = variable(cost)
        rows += [([(y[piece], 1), (high, -1)], 0) for piece in ends & y.keys()]
        if ends <= y.keys():
            low = variable(-cost)
            rows += [([(low, 1), (y[piece], -1)], 0) for piece in ends]
    if problem.held(set(y)) > problem.memory:
        total = []
        for users, size in problem.shared_bytes.items():
            total.append((held := variable(0.0), min(2.0, size / problem.memory) * 1e4))
            rows += [([(y[piece], 1), (held, -1)], 0) for piece in users & y.keys()]
        rows.append((total, 1e4))

    while True:
        entries = [(i, column, value) for i, (row, _) in enumerate(rows) for column, value in row]
        row_indices, columns, values = zip(*entries, strict=True)
        matrix = coo_array((values, (row_indices, columns)), shape=(len(rows), len(costs))).tocsr()
        result = milp(
            np.array(costs) * scale,
            constraints=LinearConstraint(matrix, ub=[limit for _, limit in rows]),
            integrality=np.arange(len(costs)) < integers,
            bounds=Bounds(0, 1),
            options={"time_limit": seconds, "mip_rel_gap": 0, "presolve": False},
        )
        chosen = [] if result.x is None else [i for i in range(count) if result.x[i] > 0.5]
        if problem.held(problem.pieces(chosen)) <= problem.memory:
            break
        # The solver's tolerance let this set exceed the memory by a few bytes. Exclude it and solve again.
        rows.append(([(number, 1) for number in chosen], len(chosen) - 1))
    chosen = chosen if problem.change(chosen) < 0 else []
    change = problem.change(chosen)
    if result.status == 0:
        return Selection(chosen, change, change)
    bound = floor if result.mip_dual_bound is None else max(floor, result.mip_dual_bound / scale)
    return Selection(chosen, change, min(change, bound))
