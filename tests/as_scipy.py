"""A pytest plugin that makes SciPy's own tests call twinyoke.linalg. `linalg/test_scipy_suite.py` loads it.

Only the tests' names are bound anew. `scipy.linalg` stays as it is, because twinyoke calls it too.
"""

import functools
from collections import Counter
from types import SimpleNamespace

import scipy.linalg

from twinyoke import linalg

NAMES = ("cholesky", "cho_factor", "cho_solve", "solve_triangular", "solve", "svd", "svdvals")
calls = Counter()


def counted(name):
    @functools.wraps(getattr(linalg, name))
    def function(*args, **kwargs):
        calls[name] += 1
        return getattr(linalg, name)(*args, **kwargs)

    return function


OURS = {name: counted(name) for name in NAMES}
REPLACEMENTS = {id(getattr(scipy.linalg, name)): function for name, function in OURS.items()}
REPLACEMENTS[id(scipy.linalg)] = SimpleNamespace(**vars(scipy.linalg) | OURS)


def replaced(value):
    if type(value) is tuple:
        return tuple(map(replaced, value))
    return REPLACEMENTS.get(id(value), value)


def pytest_collection_modifyitems(items):
    for module in {item.module for item in items}:
        vars(module).update({name: replaced(value) for name, value in vars(module).items()})
    for item in items:
        if hasattr(item, "callspec"):
            item.callspec.params.update(
                {name: replaced(value) for name, value in item.callspec.params.items()}
            )


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"never called: {[name for name in NAMES if not calls[name]]}")
