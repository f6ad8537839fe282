"""A limit on isl's work, which can be exponential in the size of a set's description."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import islpy as isl

from .counting import TooIntricate

_LOCK = threading.RLock()
"""All sets belong to isl's default context, which is not thread-safe."""


@contextmanager
def limited(operations: int) -> Iterator[None]:
    context = isl.DEFAULT_CONTEXT
    with _LOCK:
        before = context.get_max_operations()
        context.reset_operations()
        context.set_max_operations(operations)
        try:
            yield
        except isl.Error as error:  # Once past the limit, any call may fail, with any message.
            raise TooIntricate("its bounds or subscripts are too intricate") from error
        finally:
            context.set_max_operations(before)
