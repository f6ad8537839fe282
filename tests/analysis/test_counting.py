import itertools

import islpy as isl
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from twinyoke.analysis.polytopes.counting import TooIntricate, count

ROW = st.tuples(*[st.integers(-3, 3)] * 3, st.integers(-12, 12), st.sampled_from([0, 0, 0, 1, 2, 3, 5]))


def holds(point, row):
    value = sum(a * b for a, b in zip((*point, 1), row[:4], strict=True))
    return value >= 0 if row[4] == 0 else value == 0 if row[4] == 1 else value % row[4] == 0


def written(row):
    value = "({}*i + {}*j + {}*k + {})".format(*row)
    return value + (" >= 0" if row[4] == 0 else " = 0" if row[4] == 1 else f" mod {row[4]} = 0")


@settings(max_examples=150, phases=[Phase.generate])
@given(st.lists(st.lists(ROW, min_size=1, max_size=3), min_size=1, max_size=2))
def test_counts_equal_enumeration(parts):
    text = " or ".join("(" + " and ".join(map(written, rows)) + ")" for rows in parts)
    points = isl.Set(f"[i] -> {{ [j, k] : -4 <= i, j, k <= 8 and ({text}) }}")
    cube = itertools.product(range(-4, 9), repeat=3)
    expected = sum(any(all(holds(point, row) for row in rows) for rows in parts) for point in cube)
    assert count(points, ["i"]) == expected


@pytest.mark.parametrize("n", [1, 1000, 10**9 + 7, 10**15])
def test_large_sets_are_exact(n):
    assert count(isl.Set(f"{{ [i, j, k] : 0 <= k < j < i < {n} }}")) == n * (n - 1) * (n - 2) // 6
    tiles = f"{{ [a, b, i, j] : 0 <= j <= i < {n} and 48a <= i < 48a + 48 and 64b <= j < 64b + 64 }}"
    assert count(isl.Set(tiles)) == n * (n + 1) // 2
    assert count(isl.Set(f"{{ [i, j] : 0 <= 2j <= i < {2 * n} }}")) == n * (n + 1)


def test_an_unbounded_set_is_refused():
    with pytest.raises(TooIntricate, match="no bound"):
        count(isl.Set("{ [i] : i >= 0 }"))
