"""What the user supplies with `--set`."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from .values import Opaque

Setting: TypeAlias = Any
"""A number, or its text; a function's name; or for numba, an array or its description."""
_KINDS = ("loop", "branch", "call", "bytes")


class Settings:
    def __init__(self, given: Mapping[str, Setting]) -> None:
        self._given = {name.strip().replace("->", "."): value for name, value in given.items()}
        self._used: set[str] = set()
        self.missing: set[str] = set()
        """Inputs that a count depends on, and that were not given."""
        for name in self._given:
            kind, colon, _ = name.partition(":")
            if colon and kind not in _KINDS:
                raise ValueError(
                    f"--set {name}: what comes before a colon must be one of {', '.join(_KINDS)}"
                )
            if colon and (value := self._number(name)) < 0:
                raise ValueError(f"--set {name} cannot be negative")
            if colon and kind == "branch" and value > 1:
                raise ValueError(f"--set {name} is the share of times that the test holds, from 0 to 1")

    def _number(self, name: str) -> Fraction:
        value = self._given[name]
        try:
            number, text = float(value), str(value)
            if math.isfinite(number) and len(text) < 40 and (number or "e" not in text):
                return Fraction(str(int(value) if isinstance(value, bool) else value))
        except (ValueError, TypeError, OverflowError):
            pass
        raise ValueError(f"--set {name} must be a number, not {value!r}")

    def given(self, name: str) -> Setting | None:
        self._used.add(name)
        return self._given.get(name)

    def text(self, name: str) -> str | None:
        return None if (value := self.given(name)) is None else str(value)

    def number(self, name: str) -> Fraction | None:
        return None if self.text(name) is None else self._number(name)

    def whole(self, name: str, bits: int = 100) -> int | None:
        if (value := self.number(name)) is None:
            return None
        if value.denominator != 1:
            raise ValueError(f"--set {name} must be a whole number, not {self._given[name]}")
        if not -(1 << bits - 1) <= value < 1 << (bits - 1 if bits >= 32 else bits):
            raise ValueError(f"--set {name}={self._given[name]} does not fit the variable's {bits} bits")
        return int(value)

    def integer(self, name: str, bits: int) -> int | Opaque:
        value = self.whole(name, bits)
        return Opaque(False, frozenset([name])) if value is None else value

    @property
    def unused(self) -> list[str]:
        return [name for name in self._given if name not in self._used]

    def check_complete(self) -> None:
        if names := sorted(self.missing):
            options = " ".join(f"--set {name}=N" for name in names)
            hint = f" ({', '.join(self.unused)} was set, and is not used)" if self.unused else ""
            raise ValueError(f"the counts depend on {', '.join(names)}: give {options}{hint}")
