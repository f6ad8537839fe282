"""The exact number of points in a set, in a time that does not depend on its size.

One variable after another is summed away by Faulhaber's formulas, for each choice of the lower and the upper
bound that hold. That needs a variable whose coefficients are all 0 or ±1. Without one, some variable is split
into its residues or its values, whichever are fewer.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TypeAlias

import islpy as isl

from .affine import DIM, PARAM, project, symbols

Row: TypeAlias = tuple[int, ...]
"""Coefficients, then a constant: an affine form, or the constraint that it is not negative."""
Polynomial: TypeAlias = dict[tuple[int, ...], Fraction]
_DIV, _MAX_STEPS = isl.dim_type.div, 30_000
_RESIDUES_PER_VALUE = 8
"""Split a variable by value unless that gives this many times more cases than splitting by residue."""


class TooIntricate(ValueError):
    pass


def count(points: isl.Set, over: Sequence[str] = ()) -> int:
    """Count over the set's dimensions and the counters `over`. Other counters are projected out."""
    for name in set(points.get_var_names_not_none(PARAM)) - set(over):
        points = project(points, name)
    if points.is_empty():
        return 0
    if set(over) - symbols(points):
        raise TooIntricate("a loop has no bound")
    if points.is_params():
        points = isl.Set.from_params(points)
    points = points.flatten().move_dims(DIM, 0, PARAM, 0, points.dim(PARAM))
    total, steps = Fraction(0), itertools.count()
    for part in points.coalesce().compute_divs().make_disjoint().get_basic_sets():
        total += _sum(_rows(part), {(0,) * (part.dim(DIM) + part.dim(_DIV)): Fraction(1)}, steps)
    return int(total)


def _rows(part: isl.BasicSet) -> list[Row]:
    """The set's constraints. Each floor division becomes a variable, which two more constraints determine."""

    def of(matrix: isl.Mat) -> list[Row]:
        rows, columns = range(matrix.rows()), range(matrix.cols())
        return [tuple(matrix.get_element_val(i, j).to_python() for j in columns) for i in rows]

    order = DIM, _DIV, PARAM, isl.dim_type.cst
    equalities = of(part.equalities_matrix(*order))
    rows = [*of(part.inequalities_matrix(*order)), *equalities, *(_times(row, -1) for row in equalities)]
    dims, divs = part.dim(DIM), part.dim(_DIV)
    for number in range(divs):
        floor = part.get_div(number)
        divisor = floor.get_denominator_val()
        values = [floor.get_coefficient_val(isl.dim_type.in_, i) for i in range(dims)]
        values += [floor.get_coefficient_val(_DIV, i) for i in range(divs)]
        row = [value.mul(divisor).to_python() for value in (*values, floor.get_constant_val())]
        row[dims + number] -= divisor.to_python()
        rows += [tuple(row), _shifted(_times(row, -1), divisor.to_python() - 1)]
    return rows


def _times(row: Sequence[int], factor: int) -> Row:
    return tuple(factor * entry for entry in row)


def _shifted(row: Row, by: int) -> Row:
    return (*row[:-1], row[-1] + by)


def _minus(a: Row, b: Row) -> Row:
    return tuple(x - y for x, y in zip(a, b, strict=True))


def _solved(row: Row, var: int) -> Row:
    """Solve row = 0 for variable `var`, whose coefficient must be ±1."""
    return tuple(0 if i == var else -row[var] * entry for i, entry in enumerate(row))


def _unit(width: int, var: int, factor: int = 1, constant: int = 0) -> Row:
    return (*(factor if i == var else 0 for i in range(width)), constant)


def _sum(rows: list[Row], weight: Polynomial, steps: Iterator[int]) -> Fraction:
    if next(steps) > _MAX_STEPS:
        raise TooIntricate("its bounds or subscripts are too intricate")
    tight: dict[Row, int] = {}
    for *coefficients, constant in rows:
        if divisor := math.gcd(*coefficients):
            key = tuple(entry // divisor for entry in coefficients)
            tight[key] = min(constant // divisor, tight.get(key, constant // divisor))
        elif constant < 0:
            return Fraction(0)
    if not tight or not weight:
        return sum(weight.values(), Fraction(0))
    rows, width = [(*key, constant) for key, constant in tight.items()], len(next(iter(tight)))

    def with_variable(var: int, form: Row) -> Fraction:
        changed = [_minus(_minus(row, _times(form, -row[var])), _unit(width, var, row[var])) for row in rows]
        return _sum(changed, _substituted(weight, var, form), steps)

    for key, constant in tight.items():
        if (slack := constant + tight.get(_times(key, -1), math.inf)) < 0:
            return Fraction(0)
        if slack == 0:
            var = min((i for i in range(width) if key[i]), key=lambda i: abs(key[i]))
            if abs(key[var]) == 1:
                return with_variable(var, _solved((*key, constant), var))
            # A step of Euclid's algorithm, which maps the lattice onto itself.
            return with_variable(var, (*(1 if i == var else -(key[i] // key[var]) for i in range(width)), 0))

    if (box := _box(rows, width)) is None:
        return Fraction(0)
    rows = _needed(rows, box)
    live = [var for var in range(width) if any(row[var] for row in rows)]
    if unit_vars := [var for var in live if all(abs(row[var]) <= 1 for row in rows)]:
        var = min(unit_vars, key=lambda i: sum(row[i] > 0 for row in rows) * sum(row[i] < 0 for row in rows))
        return _sum_over(var, rows, weight, steps)

    if any(math.isinf(side) for var in live for side in box[var]):
        return _sum(rows + bounds, weight, steps) if (bounds := _true_box(rows, live)) else Fraction(0)

    def moduli(goal: int) -> dict[int, int]:
        """The moduli by which to split the other variables so that all of `goal`'s coefficients become ±1."""
        met = [row for row in rows if row[goal]]
        found = {i: math.lcm(*(abs(row[goal]) // math.gcd(row[goal], row[i]) for row in met)) for i in live}
        return {var: modulus for var, modulus in found.items() if modulus > 1}

    split = min(map(moduli, live), key=lambda split: math.prod(split.values()))
    cases, var = min((box[var][1] - box[var][0] + 1, var) for var in live)
    if by_residue := cases > _RESIDUES_PER_VALUE * math.prod(split.values()):
        var, cases = next(iter(split.items()))
    if cases > _MAX_STEPS:
        raise TooIntricate("its bounds or subscripts are too intricate")
    factor, first = (int(cases), 0) if by_residue else (0, int(box[var][0]))
    forms = (_unit(width, var, factor, first + k) for k in range(int(cases)))
    return sum((with_variable(var, form) for form in forms), Fraction(0))


def _sum_over(var: int, rows: list[Row], weight: Polynomial, steps: Iterator[int]) -> Fraction:
    lowers = [_solved(row, var) for row in rows if row[var] > 0]
    uppers = [_solved(row, var) for row in rows if row[var] < 0]
    if not lowers or not uppers:
        raise TooIntricate("a loop has no bound")
    partial: Polynomial = defaultdict(Fraction)
    for powers, factor in weight.items():
        for power, coefficient in enumerate(_faulhaber(powers[var])):
            partial[(*powers[:var], power, *powers[var + 1 :])] += factor * coefficient
    total, rest = Fraction(0), [row for row in rows if not row[var]]
    for (i, low), (j, high) in itertools.product(enumerate(lowers), enumerate(uppers)):
        # A tie goes to the bound that is listed first.
        case = [_shifted(_minus(low, other), -(k < i)) for k, other in enumerate(lowers)]
        case += [_shifted(_minus(other, high), -(k < j)) for k, other in enumerate(uppers)]
        summed = _substituted(partial, var, high)
        for powers, factor in _substituted(partial, var, _shifted(low, -1)).items():
            summed[powers] -= factor
        summed = {powers: factor for powers, factor in summed.items() if factor}
        total += _sum([*rest, *case, _minus(high, low)], summed, steps)
    return total


def _box(rows: list[Row], width: int) -> list[list[float]] | None:
    """Bounds on each variable, as exact integers or infinities. None if they show that there is no point."""
    box = [[-math.inf, math.inf] for _ in range(width)]
    for row in rows * 3:
        terms = {i: entry * box[i][entry > 0] for i, entry in enumerate(row[:-1]) if entry}
        for var in terms:
            if (rest := row[-1] + sum(term for i, term in terms.items() if i != var)) != math.inf:
                if row[var] > 0:
                    box[var][0] = max(box[var][0], -(rest // row[var]))
                else:
                    box[var][1] = min(box[var][1], rest // -row[var])
                if box[var][0] > box[var][1]:
                    return None
    return box


def _true_box(rows: list[Row], live: list[int]) -> list[Row]:
    """The least and the greatest value of each variable, as rows; or none, if there is no point."""
    width = len(rows[0]) - 1
    sums = (" + ".join(f"{entry}*v{var}" for var, entry in enumerate(row[:-1])) for row in rows)
    forms = (f"{terms} + {row[-1]} >= 0" for terms, row in zip(sums, rows, strict=True))
    points = isl.Set(f"{{ [{', '.join(f'v{var}' for var in range(width))}] : {' and '.join(forms)} }}")
    bounds: list[Row] = []
    for var in () if points.is_empty() else live:
        low, high = points.dim_min_val(var), points.dim_max_val(var)
        if not (low.is_int() and high.is_int()):
            raise TooIntricate("a loop has no bound")
        bounds += [_unit(width, var, 1, -low.to_python()), _unit(width, var, -1, high.to_python())]
    return bounds


def _needed(rows: list[Row], box: list[list[float]]) -> list[Row]:
    """Replace the rows that `box` implies by the sides of the box that imply them."""

    def is_implied(row: Row) -> bool:
        return row[-1] + sum(entry * box[i][entry < 0] for i, entry in enumerate(row[:-1]) if entry) >= 0

    kept = [row for row in rows if not is_implied(row)]
    dropped = [row for row in rows if is_implied(row)]
    sides = {(var, entry > 0) for row in dropped for var, entry in enumerate(row[:-1]) if entry}
    return kept + [
        _unit(len(box), var, 1, -int(box[var][0])) if is_lower else _unit(len(box), var, -1, int(box[var][1]))
        for var, is_lower in sorted(sides)
    ]


@functools.cache
def _faulhaber(power: int) -> tuple[Fraction, ...]:
    """The coefficients of S, where S(x) - S(x - 1) = x ** power."""
    result = [Fraction(math.comb(power + 1, k) if k else 0) for k in range(power + 2)]
    for lower in range(power):
        for k, coefficient in enumerate(_faulhaber(lower)):
            result[k] -= math.comb(power + 1, lower) * coefficient
    return tuple(coefficient / (power + 1) for coefficient in result)


def _substituted(polynomial: Polynomial, var: int, form: Row) -> Polynomial:
    """`polynomial` with the affine `form` in place of variable `var`, by Horner's rule."""
    result: Polynomial = defaultdict(Fraction)
    for power in range(max((powers[var] for powers in polynomial), default=0), -1, -1):
        previous, result = result, defaultdict(Fraction)
        for powers, factor in previous.items():
            result[powers] += factor * form[-1]
            for i, coefficient in enumerate(form[:-1]):
                if coefficient:
                    result[(*powers[:i], powers[i] + 1, *powers[i + 1 :])] += factor * coefficient
        for powers, factor in polynomial.items():
            if powers[var] == power:
                result[(*powers[:var], 0, *powers[var + 1 :])] += factor
    return result
