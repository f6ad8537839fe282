"""The knapsack: for each amount of work saved, the plan that is estimated to lose least."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = Sequence[NDArray[np.float64]] | NDArray[np.float64]
"""For each site, such as a head, a number for each of its options."""


@dataclass(frozen=True)
class Frontier:
    """A chain of plans. Plan 0 gives every site option 0, and each next one makes one site cheaper."""

    moves: list[tuple[int, int]]
    """(site, its new option)"""
    sites: int
    cost: NDArray[np.float64]
    """Each plan's cost, as a share of plan 0's; falling."""
    estimate: NDArray[np.float64]
    """The summed sensitivity of each plan; never falling."""

    def choices(self, plan: int) -> list[int]:
        options = [0] * self.sites
        for site, option in self.moves[:plan]:
            options[site] = option
        return options

    def last_within(self, estimate: float) -> int:
        return max(0, int(np.searchsorted(self.estimate, estimate, side="right")) - 1)

    def first_costing(self, share: float) -> int:
        """The first plan that costs at most `share`, or the cheapest if none does."""
        return min(int((self.cost > share).sum()), len(self.moves))


def frontier(costs: Rows, sensitivity: Rows) -> Frontier:
    """Option 0 is the most expensive, and loses nothing.

    Always taking the move that loses least for what it saves walks the lower convex hull, so no
    other plan is both cheaper and better than one in the chain.
    """

    def best_move(site: int, current: int) -> list[tuple[float, int, int, int]]:
        saved = costs[site][current] - costs[site]
        cheaper = np.flatnonzero(saved > 0)
        if not len(cheaper):
            return []
        prices = (sensitivity[site][cheaper] - sensitivity[site][current]) / saved[cheaper]
        return [(float(prices.min()), site, current, int(cheaper[prices.argmin()]))]

    queue = [move for site in range(len(costs)) for move in best_move(site, 0)]
    heapq.heapify(queue)
    moves, cost, estimate = [], [sum(row[0] for row in costs)], [0.0]
    while queue:
        _, site, old, new = heapq.heappop(queue)
        moves.append((site, new))
        cost.append(cost[-1] + costs[site][new] - costs[site][old])
        estimate.append(estimate[-1] + max(0.0, sensitivity[site][new] - sensitivity[site][old]))
        for move in best_move(site, new):
            heapq.heappush(queue, move)
    return Frontier(moves, len(costs), np.array(cost) / cost[0], np.array(estimate))
