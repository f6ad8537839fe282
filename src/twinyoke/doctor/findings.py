"""One fact about an installation, and running a check that may itself fail."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

Status = Literal["ok", "slow", "missing", "broken"]
"""An operator is "slow" on its fallback. What is "missing" is optional, and what is "broken" is a fault."""


@dataclass(frozen=True)
class Finding:
    name: str
    status: Status
    value: str
    reason: str = ""
    """Why, or what to do."""


def cause_of(error: Exception) -> str:
    text = " ".join(str(error).split())
    return text if type(error) is ValueError else f"{type(error).__name__}: {text}"


def run_check(name: str, check: Callable[[], Finding | Iterable[Finding]]) -> list[Finding]:
    """The check's findings or, if it raises, one "broken" finding under `name`."""
    try:
        found = check()
        return [found] if isinstance(found, Finding) else list(found)
    except Exception as error:  # A damaged library can raise anything.
        return [Finding(name, "broken", "fails", cause_of(error))]
