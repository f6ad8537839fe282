"""Integers that are piecewise affine in loop counters. A counter is an isl parameter.

Integers are unbounded: a program is taken not to overflow.
"""

import functools
from collections.abc import Iterable
from typing import TypeAlias

import islpy as isl

Integer: TypeAlias = int | isl.PwAff
PARAM, DIM = isl.dim_type.param, isl.dim_type.set
ALWAYS, NEVER = isl.Set("{ : }"), isl.Set("{ : false }")


@functools.cache
def symbol(name: str) -> isl.PwAff:
    return isl.PwAff(f"[{name}] -> {{ [({name})] }}")


@functools.lru_cache(4096)
def _constant(value: int) -> isl.PwAff:
    return isl.PwAff(f"{{ [({value})] }}")


def as_pw_aff(value: Integer) -> isl.PwAff:
    return _constant(value) if isinstance(value, int) else value


def as_val(value: int) -> isl.Val:
    return isl.Val(str(value))


def folded(value: isl.PwAff) -> Integer:
    """`value` as an int if it is constant, and otherwise unchanged."""
    if value.is_cst():
        found = {aff.get_constant_val().to_python() for _, aff in value.get_pieces()}
        if len(found) < 2:
            return int(min(found, default=0))
    return value


def gist(value: Integer, domain: isl.Set) -> Integer:
    """The simplest expression that equals `value` on `domain`."""
    if isinstance(value, int) or is_simple(value):
        return value
    return folded(value.intersect_params(domain).coalesce().gist_params(domain).coalesce())


def is_simple(value: isl.PwAff) -> bool:
    return value.isa_aff() and not value.as_aff().dim(isl.dim_type.div)


def add(a: Integer, b: Integer) -> Integer:
    return a + b if isinstance(a, int) and isinstance(b, int) else folded(as_pw_aff(a).add(as_pw_aff(b)))


def scale(a: Integer, factor: int) -> Integer:
    return a * factor if isinstance(a, int) else folded(a.scale_val(as_val(factor)))


def subtract(a: Integer, b: Integer) -> Integer:
    return add(a, scale(b, -1))


def floor_divide(a: Integer, divisor: int) -> Integer:
    """`divisor` must be positive."""
    return a // divisor if isinstance(a, int) else folded(a.scale_down_val(as_val(divisor)).floor())


def modulo(a: Integer, divisor: int) -> Integer:
    return subtract(a, scale(floor_divide(a, divisor), divisor))


def least(a: Integer, b: Integer) -> Integer:
    return min(a, b) if isinstance(a, int) and isinstance(b, int) else folded(as_pw_aff(a).min(as_pw_aff(b)))


def greatest(a: Integer, b: Integer) -> Integer:
    return scale(least(scale(a, -1), scale(b, -1)), -1)


def less(a: Integer, b: Integer) -> isl.Set:
    if isinstance(a, int) and isinstance(b, int):
        return ALWAYS if a < b else NEVER
    return as_pw_aff(a).lt_set(as_pw_aff(b))


def equal(a: Integer, b: Integer) -> isl.Set:
    if isinstance(a, int) and isinstance(b, int):
        return ALWAYS if a == b else NEVER
    return as_pw_aff(a).eq_set(as_pw_aff(b))


def between(low: Integer, value: Integer, high: Integer) -> isl.Set:
    """low <= value < high"""
    return less(subtract(low, 1), value).intersect(less(value, high))


def union(sets: Iterable[isl.Set]) -> isl.Set:
    return functools.reduce(isl.Set.union, sets, NEVER).coalesce()


def piecewise(pieces: Iterable[tuple[isl.Set, Integer]]) -> isl.PwAff:
    """The function that has each value on its set. The sets must be disjoint."""
    parts = (as_pw_aff(value).intersect_params(domain) for domain, value in pieces)
    return functools.reduce(isl.PwAff.union_add, parts).coalesce()


def involves(value: Integer | isl.Set, name: str) -> bool:
    if isinstance(value, int):
        return False
    position = value.get_space().find_dim_by_name(PARAM, name)
    return position >= 0 and value.involves_dims(PARAM, position, 1)


def symbols(value: Integer | isl.Set) -> frozenset[str]:
    names = () if isinstance(value, int) else value.get_var_names_not_none(PARAM)
    return frozenset(name for name in names if involves(value, name))


def project(points: isl.Set, name: str) -> isl.Set:
    """Project out the counter `name`: the union of `points` over all its values."""
    position = points.find_dim_by_name(PARAM, name)
    return points if position < 0 else points.project_out(PARAM, position, 1)


def rename(points: isl.Set, name: str, new: str) -> isl.Set:
    position = points.find_dim_by_name(PARAM, name)
    return points if position < 0 else points.set_dim_name(PARAM, position, new)


def values_of(domain: isl.Set, name: str) -> isl.Set:
    """The values that the counter `name` takes in `domain`, as a set of one dimension."""
    domain = isl.Set.from_params(domain.intersect(equal(symbol(name), symbol(name))))
    return domain.move_dims(DIM, 0, PARAM, domain.find_dim_by_name(PARAM, name), 1)


def substitute(value: Integer, name: str, by: Integer) -> Integer:
    if not involves(value, name):
        return value
    pairs = equal(symbol("result"), value).intersect(equal(symbol(name), by))
    return folded(values_of(project(pairs, name), "result").dim_min(0).coalesce())


def extremes(value: Integer, domain: isl.Set) -> tuple[int, int] | None:
    """The minimum and maximum of `value` on `domain`. None if it is unbounded or `domain` is empty."""
    if isinstance(value, int):
        return value, value
    inside = value.intersect_params(domain)
    low, high = inside.min_val(), inside.max_val()
    return (low.to_python(), high.to_python()) if low.is_int() and high.is_int() else None


def slopes(value: Integer) -> dict[str, int]:
    """Each counter's coefficient in the piece with most counters; 1 if it appears only inside a floor."""
    if isinstance(value, int) or value.is_empty():
        return {}
    pieces = (piece for _, piece in value.get_pieces())
    aff = max(pieces, key=lambda piece: len(symbols(isl.PwAff.from_aff(piece))))
    coefficients = {
        name: int(aff.get_coefficient_val(PARAM, position).floor().to_python())
        for position, name in enumerate(aff.get_var_names_not_none(PARAM))
    }
    return {name: coefficients.get(name) or 1 for name in sorted(symbols(value))}
