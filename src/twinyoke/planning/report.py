"""What a search tells its user."""

import operator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from .machine import Machine
from .simulator import Schedule

Option = TypeVar("Option")


@dataclass(frozen=True)
class Report(Generic[Option]):
    """Every time in it is a prediction."""

    work: str
    machine: Machine = field(repr=False)
    candidates: list[Option] = field(repr=False)
    chosen: Option
    notes: list[str]
    schedule: Schedule = field(repr=False)


def check_count(name: str, value: int, low: int, high: int) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not low <= operator.index(value) <= high:
        raise ValueError(f"{name} must be from {low} to {high:,}, not {value}")
