"""Ever cheaper plans for a model, and the search for the last of them that keeps its quality."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.attention.heads import Head

from .costs import head_scores, head_seconds
from .frontier import Frontier, frontier

Kinds: TypeAlias = tuple[tuple[Head, ...], ...]

TRIALS = 3
"""Plans to measure, once one has passed."""
CLOSE_ENOUGH = 0.02
"""A saving, as a share of the original attention's cost, that is not worth another trial."""


class Chain:
    """`harms` is [layers, heads, options]. Cost is time, or else scores."""

    def __init__(
        self,
        model: PreTrainedModel,
        options: Sequence[Head],
        harms: Tensor,
        context: int,
        by_scores: bool = False,
    ) -> None:
        self.harms, self._options, self._heads = harms, options, harms.shape[1]
        costs = (head_scores if by_scores else head_seconds)(model, options, context).repeat(self._heads, 0)
        # A gradient that overflowed says nothing, so it counts as a harm that is never accepted.
        self.frontier = frontier(costs, harms.flatten(0, 1).nan_to_num(1e30, 1e30).numpy())

    def kinds(self, number: int) -> Kinds:
        chosen, heads = [self._options[option] for option in self.frontier.choices(number)], self._heads
        return tuple(tuple(chosen[first : first + heads]) for first in range(0, len(chosen), heads))

    def first_within(self, percent: float) -> int:
        return min(int((self.frontier.cost > percent / 100).sum()), len(self.frontier.moves))

    def stage(self, number: int) -> str:
        return f"Checking a plan with {self.frontier.cost[number]:.0%} of the cost"


@dataclass(frozen=True)
class Trial:
    rise: float
    """Of the mean loss, in nats."""
    error: float
    """The standard error of that."""
    keeps_keys: bool


def search(
    chain: Frontier, budget: float, try_plan: Callable[[int], Trial], aim: float | None = None
) -> tuple[int, Trial]:
    """The cheapest plan tried that passed: it keeps the keys, and its rise plus one error is in budget.

    Measured loss is close to proportional to estimated harm, so each trial rescales the estimate to aim
    the next. The first aims at `aim`, or at the budget. Plan 0 is the original, which needs no trial.
    """
    passed, best, failed = 0, Trial(0.0, 0.0, True), len(chain.cost)
    aim, trials = budget if aim is None else aim, 0
    while failed - passed > 1 and (trials < TRIALS or (passed == 0 and trials < 3 * TRIALS)):
        number = min(chain.last_within(aim), failed - 1)
        if number <= passed or (passed and chain.cost[passed] - chain.cost[number] < CLOSE_ENOUGH):
            break
        trial = try_plan(number)
        trials += 1
        bound = trial.rise + trial.error
        if trial.keeps_keys and bound <= budget:
            passed, best = number, trial
        else:
            failed = number
        factor = min(0.93 * budget / bound, 8.0) if bound > 0 else 8.0
        aim = chain.harm[number] * (factor if trial.keeps_keys else min(factor, 0.4))
        if failed < len(chain.cost) and not chain.harm[passed] < aim < chain.harm[failed]:
            aim = (chain.harm[passed] + chain.harm[failed]) / 2
    return passed, best
