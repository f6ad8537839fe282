"""The public functions: SciPy's signatures over batches, arrays and tensors.

In all of them, `devices` lists torch devices that may take work, and `plan` is a `Plan` or the name of a
computation model. Only the triangle named is read. NaN and inf raise ValueError whatever
`check_finite` says, because looking for them costs next to nothing. Dask arrays give lazy Dask arrays.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import scipy.linalg

from twinyoke.arrays import Array, check_size, common_type, is_lazy
from twinyoke.planning.linalg.plan import Plan

from . import operands
from .factoring import factor
from .operands import all_finite, as_array, converted, like, require_finite, require_finite_triangle
from .running import announce, setup_for
from .substitution import substitute, substitute_twice
from .systems import solve_positive

_TRANSPOSITIONS: dict[int | str, int] = {0: 0, 1: 1, 2: 2, "N": 0, "T": 1, "C": 2}
_POSITIVE = "pos", "positive definite"
_REAL_ONLY = "transposed=True is for real matrices only, as in SciPy"


def cholesky(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> Any:
    """U with a = U^H U, or if `lower`, L with a = L L^H. The other triangle is zero.

    Raises LinAlgError, naming the leading minor, if `a` is not positive definite.
    """
    if is_lazy(a):
        from .cluster import systems

        return systems.cholesky(a, bool(lower), devices, plan)
    setup, matrix = setup_for(devices, plan, a), operands.square(as_array(a, "a"), "a")
    dtype = common_type(matrix)
    order: Literal["C", "F"] = "C" if lower else "F"
    in_place = overwrite_a and matrix.ndim == 2 and matrix.flags[order] and matrix.flags.behaved
    copies = (0 if matrix.dtype == dtype else 1) + (0 if in_place else 1)
    check_size(matrix.shape, copies * matrix.size * dtype.itemsize)

    def factor_matrix(given: Array) -> Array:
        return factor(converted(given, dtype), bool(lower), overwrite_a, setup)

    return like(operands.over_batch(factor_matrix, matrix.shape, dtype, matrix), a)


def cho_factor(
    a: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> tuple[Any, Any]:
    """The factor and `lower`, for `cho_solve`. For a batch, `lower` is an array of flags, as in SciPy."""
    c = cholesky(a, lower, overwrite_a, check_finite, devices=devices, plan=plan)
    return c, np.full(tuple(c.shape[:-2]), lower) if c.ndim > 2 else lower


def cho_solve(
    c_and_lower: tuple[Any, Any],
    b: Any,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> Any:
    """x with a x = b, given `cho_factor(a)`."""
    c, lower = c_and_lower
    if not isinstance(lower, int):  # cho_factor gives one flag for each matrix of a batch.
        if np.any(lower) != np.all(lower) and np.size(lower):
            raise ValueError("the factors of a batch must be all lower or all upper")
        lower = np.any(lower)
    if is_lazy(c, b):
        from .cluster import systems

        return systems.solve(c, b, bool(lower), devices, plan, is_factor=True)
    setup = setup_for(devices, plan, c)

    def solve_in_place(t: Array, x: Array) -> None:
        _check_diagonal(t, "c")
        substitute_twice(t, x, bool(lower), setup)
        if not _proves_finite(x):
            require_finite_triangle(t, bool(lower), "c")

    return _solve_batch(solve_in_place, c, "c", b, overwrite_b)


def solve_triangular(
    a: Any,
    b: Any,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> Any:
    """x with a x = b. `trans` is 0 or "N"; 1 or "T" for a^T x = b; 2 or "C" for a^H x = b."""
    if trans not in _TRANSPOSITIONS:
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    if is_lazy(a, b):
        from .cluster import systems

        how = _TRANSPOSITIONS[trans]
        return systems.solve_triangular(a, b, how, bool(lower), bool(unit_diagonal), devices, plan)
    setup, unit = setup_for(devices, plan, a), bool(unit_diagonal)

    def solve_in_place(t: Array, x: Array) -> None:
        if not unit:
            _check_diagonal(t, "a")
        substitute(t, x, bool(lower), _TRANSPOSITIONS[trans], setup, unit=unit)
        if not _proves_finite(x):
            require_finite_triangle(t, bool(lower), "a", unit=unit)

    return _solve_batch(solve_in_place, a, "a", b, overwrite_b)


def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
    *,
    devices: Any = None,
    plan: Plan | str | None = None,
) -> Any:
    """x with a x = b, for a positive definite `a` (`assume_a="pos"`). SciPy solves any other kind."""
    if is_lazy(a, b):
        from .cluster import systems

        if assume_a not in _POSITIVE:
            raise ValueError(f"Dask arrays need assume_a='pos', not {assume_a!r}")
        if transposed and (np.iscomplexobj(a) or np.iscomplexobj(b)):
            raise NotImplementedError(_REAL_ONLY)
        return systems.solve(a, b, bool(lower), devices, plan, is_factor=False)
    if assume_a not in _POSITIVE:
        if devices or plan:
            raise ValueError(f"devices and plan need assume_a='pos', not {assume_a!r}")
        arrays = as_array(a, "a"), as_array(b, "b")
        check_size(arrays[0].shape, arrays[0].size * common_type(*arrays).itemsize)
        announce("SciPy solves this system, because only assume_a='pos' is planned")
        x = scipy.linalg.solve(*arrays, lower, overwrite_a, overwrite_b, True, assume_a, transposed)
        return like(operands.require_finite_solution(x), a, b)
    setup = setup_for(devices, plan, a)

    def solve_in_place(matrix: Array, x: Array) -> None:
        if transposed and x.dtype.kind == "c":
            raise NotImplementedError(_REAL_ONLY)
        solve_positive(matrix, x, bool(lower), overwrite_a, setup)

    return _solve_batch(solve_in_place, a, "a", b, overwrite_b, factors=1)


def _check_diagonal(t: Array, name: str) -> None:
    require_finite(t.diagonal(), name)  # Dividing by inf would leave no trace in the solution.
    operands.require_nonzero_diagonal(t)


def _proves_finite(x: Array) -> bool:
    """Whether x proves the triangle free of NaN and inf, which saves a scan as costly as the solve.

    Any would reach the solution, unless BLAS skipped a product because an entry of x was zero.
    """
    first = x[:, 0]
    return np.count_nonzero(first) == len(x) and all_finite(first)


def _solve_batch(
    solve_in_place: Callable[[Array, Array], None],
    a: Any,
    name: str,
    b: Any,
    overwrite_b: bool,
    *,
    factors: int = 0,
) -> Any:
    """Broadcast `a` and `b`, and solve each system. `solve_in_place` allocates `factors` matrices."""
    matrix, sides = operands.square(as_array(a, name), name), as_array(b, "b")
    is_vector = sides.ndim < 2
    columns = sides.reshape(-1, 1) if is_vector else sides
    size, has_batch = matrix.shape[-1], matrix.ndim + columns.ndim > 4
    dtype = operands.solve_type(matrix, sides) if factors else common_type(matrix, sides)
    try:
        batch = np.broadcast_shapes(matrix.shape[:-2], columns.shape[:-2]) if has_batch else ()
    except ValueError:
        batch = None
    if batch is None or columns.shape[-2] != size:
        raise ValueError(f"the shapes of {name} {matrix.shape} and b {sides.shape} are incompatible")
    shape = (*batch, *columns.shape[-2:])
    in_place = overwrite_b and not batch and columns.dtype == dtype and columns.flags.f_contiguous
    in_place = in_place and columns.flags.behaved
    copies = factors if matrix.dtype == dtype else factors + 1
    needed = copies * size * size + (0 if in_place else math.prod(shape))
    check_size(max(shape, matrix.shape, key=lambda sizes: sizes[-1]), needed * dtype.itemsize)

    def solved(member: Array, given: Array) -> Array:
        reuse = overwrite_b and given.flags.writeable and given.flags.aligned
        x = require_finite(given.astype(dtype, "F", copy=not reuse), "b")
        solve_in_place(converted(member, dtype), x)
        return operands.require_finite_solution(x)

    if batch and matrix.ndim == 2:
        # One matrix for all: the batch becomes more columns, so that it is factored once.
        wide = np.moveaxis(columns, -2, 0)
        flat = wide.reshape(size, math.prod(wide.shape[1:]))
        solutions = operands.over_batch(solved, flat.shape, dtype, matrix, flat)
        x = np.moveaxis(solutions.reshape(wide.shape), 0, -2)
    else:
        x = operands.over_batch(solved, shape, dtype, matrix, columns)
    return like(x[..., 0] if is_vector else x, a, b)
