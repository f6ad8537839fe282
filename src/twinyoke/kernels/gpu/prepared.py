"""Launches that are prepared once and made many times.

To find the compiled kernel for its arguments, Triton takes longer than a short kernel runs.
"""

import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from .language import constants

Values: TypeAlias = Mapping[str, Any]
"""What changes from call to call, by name: tensors, and lengths that a kernel takes as `int`."""
_ALIGNMENT = 16
"""Triton compiles another kernel for a tensor whose address is not a multiple of this."""


class Launch:
    """As `language.launch`, but a string among the arguments, or in their tuples, names one of the values.

    Every call must be on the same device, and give each name a tensor of the same dtype.
    """

    def __init__(self, kernel: Any, programs: int, tile: Any, *arguments: object, **options: int) -> None:
        self.kernel, self._grid = kernel, (programs, 1, 1)
        self._options = {"num_warps": tile.warps, "num_stages": tile.stages, **options}
        self._names = set(_names(arguments))
        self._fill = _filler((*arguments, constants(tile)))
        self._compiled: Callable[..., None] | None = None

    def __call__(self, values: Values) -> None:
        """On the current stream."""
        addresses = 0
        for name in self._names:
            if type(value := values[name]) is not int:
                addresses |= value.data_ptr()
        is_aligned = addresses % _ALIGNMENT == 0
        if is_aligned and self._compiled:
            self._compiled(*self._fill(values))
            return
        compiled = self.kernel[self._grid](*self._fill(values), **self._options)
        if is_aligned and compiled is not None:  # The interpreter compiles nothing.
            self._compiled = compiled[self._grid]


def _names(argument: object) -> Iterator[str]:
    if isinstance(argument, str):
        yield argument
    elif isinstance(argument, tuple):
        for field in argument:
            yield from _names(field)


def _filler(argument: Any) -> Callable[[Values], Any]:
    """A function that gives the argument with a value in the place of each name."""
    if isinstance(argument, str):
        return operator.itemgetter(argument)
    named = [(place, _filler(field)) for place, field in enumerate(argument) if any(_names(field))]

    def fill(values: Values) -> Any:
        fields = list(argument)
        for place, filler in named:
            fields[place] = filler(values)
        return tuple.__new__(type(argument), fields)

    return fill
