"""Pick a plan from the frontier by measuring a few.

A trial gives the share of the budget that a plan spends. That is close to proportional to the plan's
estimate, so each trial rescales the estimate to aim the next. Plan 0 is exact, and needs no trial.
"""

from collections.abc import Callable

from .frontier import Frontier

TRIALS = 4
"""The most plans to measure if one passes."""
_MOST_FAILURES = 9
AIM = 0.8
"""The share of the budget to aim at. Halving the loss costs only a few percent of the time."""
CLOSE_ENOUGH = 0.06
"""A saving, as a share of the cost of the best plan so far, that is not worth another trial."""
_BARELY_SPENT = 0.25
"""After a trial that spends less of the budget, another is made however little it saves."""
_LONGEST_STEP = 32.0
_STEPS_BACK = 3


def search(frontier: Frontier, estimate: float, spent_by: Callable[[int], float]) -> int:
    """The cheapest plan tried that spends no more than the budget. The first has `estimate`."""
    passed, failed, trials, spent = 0, len(frontier.cost), 0, 0.0
    while failed - passed > 1 and trials < (TRIALS if passed else _MOST_FAILURES):
        has_room = spent <= _BARELY_SPENT
        number = min(max(passed + 1 if has_room else 1, frontier.last_within(estimate)), failed - 1)
        saves_little = frontier.cost[number] > (1 - CLOSE_ENOUGH) * frontier.cost[passed]
        if number <= passed or (passed and saves_little and not has_room):
            break
        spent, trials = spent_by(number), trials + 1
        passed, failed = (number, failed) if spent <= 1 else (passed, number)
        # The plan tried may lie far below the aim, so the longest step counts from the larger of the two.
        furthest = _LONGEST_STEP * max(estimate, frontier.estimate[number])
        estimate = min(frontier.estimate[number] * AIM / spent, furthest) if spent else furthest
        if passed and failed < len(frontier.cost):
            low, high = frontier.estimate[passed], frontier.estimate[failed]
            estimate = estimate if low < estimate < high else (low + high) / 2
    return passed


def step_back(frontier: Frontier, number: int, spent: float, steps_taken: int) -> int:
    """A safer plan than one that passed its trial, and then spent too much on other data.

    The first step is short. A kind of probe has so few answers that a narrow miss is mostly chance, and half
    the noise of int8 takes float weights, which halve the speed of decoding.
    """
    if steps_taken >= _STEPS_BACK:
        return 0
    return min(number - 1, frontier.last_within(frontier.estimate[number] * AIM / 2**steps_taken / spent))
