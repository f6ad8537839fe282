import random

import pytest
from selection_problems import brute_force, random_problem

from twinyoke.analysis.offload.selection import Candidate, Problem, Transfer, select


def check(problem, selection):
    held = [piece for number in selection.chosen for piece in problem.candidates[number].pieces]
    assert len(held) == len(set(held)) and problem.held(set(held)) <= problem.memory
    assert selection.bound <= selection.change == problem.change(selection.chosen) <= 0


@pytest.mark.parametrize("seed", range(60))
def test_it_equals_brute_force(seed):
    problem = random_problem(random.Random(seed), 1 + seed % 16)
    selection = select(problem, 60)
    check(problem, selection)
    assert selection.change == selection.bound == pytest.approx(brute_force(problem), rel=1e-9, abs=1e-12)


def test_a_stopped_search_gives_a_valid_set_and_a_true_bound():
    problem = random_problem(random.Random(1), 60)
    best, stopped = select(problem, 60), select(problem, 0)
    check(problem, best)
    check(problem, stopped)
    assert stopped.bound < best.bound == best.change <= stopped.change


def test_two_tasks_that_pay_only_together_are_found():
    candidates = [Candidate(frozenset([0]), -3), Candidate(frozenset([1]), -3)]
    transfers = [
        Transfer(-1, frozenset([0]), 2),
        Transfer(0, frozenset([1]), 9),
        Transfer(1, frozenset([-1]), 2),
    ]
    assert select(Problem(candidates, transfers, {}, 1), 60) == ([0, 1], -2, -2)


def test_the_budget_holds_to_the_byte():
    candidates = [Candidate(frozenset([0]), -3), Candidate(frozenset([1]), -2)]
    shares = {frozenset([0]): 10**12, frozenset([1]): 10**12}
    assert select(Problem(candidates, [], shares, 2 * 10**12), 60).chosen == [0, 1]
    assert select(Problem(candidates, [], shares, 2 * 10**12 - 1), 60).chosen == [0]
