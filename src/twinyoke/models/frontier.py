"""The knapsack: for each amount of work saved, the plan that is estimated to do least harm."""

import heapq
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Frontier:
    """A chain of plans. Plan 0 gives every head option 0, and each next one makes one head cheaper."""

    moves: list[tuple[int, int]]
    """(head, its new option)"""
    heads: int
    cost: NDArray[np.float64]
    """Of each plan, as a share of plan 0's; falling."""
    harm: NDArray[np.float64]
    """Of each plan; never falling."""

    def choices(self, plan: int) -> list[int]:
        options = [0] * self.heads
        for head, option in self.moves[:plan]:
            options[head] = option
        return options

    def last_within(self, harm: float) -> int:
        return max(0, int(np.searchsorted(self.harm, harm, side="right")) - 1)


def frontier(costs: NDArray[np.float64], harms: NDArray[np.float64]) -> Frontier:
    """Both are [heads, options]; option 0 is the dearest and does no harm.

    Always taking the move with the least harm for what it saves walks the lower convex hull, so no
    other plan is both cheaper and less harmful than one in the chain.
    """

    def best_move(head: int, current: int) -> list[tuple[float, int, int, int]]:
        saved = costs[head, current] - costs[head]
        cheaper = np.flatnonzero(saved > 0)
        if not len(cheaper):
            return []
        prices = (harms[head, cheaper] - harms[head, current]) / saved[cheaper]
        return [(float(prices.min()), head, current, int(cheaper[prices.argmin()]))]

    queue = [move for head in range(len(costs)) for move in best_move(head, 0)]
    heapq.heapify(queue)
    moves, cost, harm = [], [costs[:, 0].sum()], [0.0]
    while queue:
        _, head, old, new = heapq.heappop(queue)
        moves.append((head, new))
        cost.append(cost[-1] + costs[head, new] - costs[head, old])
        harm.append(harm[-1] + max(0.0, harms[head, new] - harms[head, old]))
        for move in best_move(head, new):
            heapq.heappush(queue, move)
    return Frontier(moves, len(costs), np.array(cost) / cost[0], np.array(harm))
