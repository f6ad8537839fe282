"""gpt-oss's learned sinks: each head has one more key, with a constant score and a value of zero.

That key only adds to the softmax's denominator, so it scales a result that was computed without it.
"""

import math
from collections.abc import Iterable

from torch import Tensor

from twinyoke.headplan.kinds import Head

from .learned import solved
from .problem import Problem


def check_kinds(kinds: Iterable[Head]) -> None:
    if kind := next((kind for kind in kinds if kind.has_state), None):
        raise ValueError(f"{kind} is not supported in a model whose attention has learned sinks")


def with_sinks(out: Tensor, lse: Tensor, logits: Tensor) -> Tensor:
    """`lse` is as in `Problem`, and `logits` has a score for each head."""
    return out * (lse * math.log(2) - logits[:, None]).sigmoid()[..., None].to(out.dtype)


def attend_with_sinks(problem: Problem, logits: Tensor) -> Tensor:
    check_kinds(route.kind for route in problem.routes)
    return with_sinks(*solved(problem), logits)
