"""Ever cheaper plans for a model. Choices of every sort, such as each head's kind, meet in one knapsack."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from transformers import PreTrainedModel

from twinyoke.headplan.kinds import Full, Head
from twinyoke.headplan.plan import ModelPlan

from ..costs import head_scores, head_seconds
from ..families import head_counts, layers_of
from .frontier import Frontier, frontier


@dataclass(frozen=True)
class Choices:
    """One sort of decision, made at each of many sites. Option 0 is the exact one."""

    costs: NDArray[np.float64]
    """[sites, options], in the same unit for all the choices of a search."""
    sensitivity: NDArray[np.float64]
    """[sites, options]: the estimated distance from the original, if that site alone had that option."""
    assign: Callable[[ModelPlan, Sequence[int]], ModelPlan]
    """Writes an option for each site into a plan."""


@dataclass(frozen=True)
class Candidates:
    base: ModelPlan
    """What the choices are written into."""
    choices: tuple[Choices, ...]

    @functools.cached_property
    def frontier(self) -> Frontier:
        costs = [row for choices in self.choices for row in choices.costs]
        # A gradient that overflowed says nothing, so it counts as a loss that is never accepted.
        finite = (np.nan_to_num(choices.sensitivity, nan=1e30, posinf=1e30) for choices in self.choices)
        return frontier(costs, [row for table in finite for row in table])

    def plan(self, number: int) -> ModelPlan:
        plan, options = self.base, iter(self.frontier.choices(number))
        for choices in self.choices:
            plan = choices.assign(plan, list(itertools.islice(options, len(choices.costs))))
        return plan if number else dataclasses.replace(plan, learned={})


def exact_plan(model: PreTrainedModel, grows_after: int | None = None) -> ModelPlan:
    layer = (Full(),) * head_counts(model.config)[0]
    return ModelPlan((layer,) * len(layers_of(model)), grows_after=grows_after)


def head_choices(
    model: PreTrainedModel,
    options: Sequence[Head],
    sensitivity: Tensor,
    context: int,
    by_scores: bool = False,
) -> Choices:
    """`sensitivity` is [layers, heads, options]. Cost is predicted time, or else attention scores."""
    heads = sensitivity.shape[1]

    def assign(plan: ModelPlan, chosen: Sequence[int]) -> ModelPlan:
        kinds = [options[option] for option in chosen]
        layers = tuple(tuple(kinds[first : first + heads]) for first in range(0, len(kinds), heads))
        return dataclasses.replace(plan, layers=layers)

    costs = (head_scores if by_scores else head_seconds)(model, options, context).repeat(heads, 0)
    return Choices(costs, sensitivity.flatten(0, 1).numpy(), assign)
