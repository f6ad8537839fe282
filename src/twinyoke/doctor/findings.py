"""One fact about an installation, and asking for it when anything may be damaged."""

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


def asked(name: str, question: Callable[[], Finding | Iterable[Finding]]) -> list[Finding]:
    """The answers, or else the failure as a finding."""
    try:
        answer = question()
        return [answer] if isinstance(answer, Finding) else list(answer)
    except Exception as error:  # A damaged library raises every class.
        return [Finding(name, "broken", "fails", cause_of(error))]
