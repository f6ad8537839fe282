"""Elementary functions as torch gives them: over the whole range, infinities and NaN included.

Each takes float32 or float64, and is within a few units in the last place.
"""

import math
from collections.abc import Sequence

from .values import F32, F64, I32, I64, Value
from .vector import LOG2_E, exp2

_LN2_HIGH = {F32: 0.693359375, F64: 0.6931471803691238}
"""Short enough that its product with any exponent is exact."""
_LN2_LOW = {F32: -2.1219444005469057e-4, F64: 1.9082149292705877e-10}
_FRACTION_BITS = {F32: 23, F64: 52}
_BIAS = {F32: 127, F64: 1023}
_BITS = {F32: I32, F64: I64}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def _split_exp(x: Value) -> tuple[Value, Value]:
    """(2^(n - 1), e^r - 1), where x = n ln 2 + r. Half the power, so that the largest n has one too."""
    real = x.element
    bias, fraction = _BIAS[real], _FRACTION_BITS[real]
    x = x.max((1 - bias) * math.log(2)).min((bias + 1.25) * math.log(2))
    # Adding this rounds to an integer and leaves it, with the exponent bias, in the lowest bits.
    shift = 1.5 * 2**fraction + bias - 1
    shifted = x.fma(LOG2_E, shift)
    n = shifted - shift
    r = n.fma(-_LN2_LOW[real], n.fma(-_LN2_HIGH[real], x))
    series = _polynomial(r, [1 / math.factorial(k) for k in range(2, 8 if real == F32 else 14)])
    return (shifted.bits_as(_BITS[real]) << fraction).bits_as(real), series.fma(r * r, r)


def exp(x: Value) -> Value:
    """A result too small to be a normal number is 0."""
    half, rest = _split_exp(x)
    return half * rest.fma(2.0, 2.0)


def expm1(x: Value) -> Value:
    half, rest = _split_exp(x)
    return half.fma(rest, half - 0.5) * 2.0


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    grown = expm1((x * 2.0).min(60.0))
    return grown / (grown + 2.0)


def log(x: Value) -> Value:
    """With x = 2^n m and m near 1, log m = 2 atanh((m - 1) / (m + 1))."""
    real = x.element
    bias, fraction = _BIAS[real], _FRACTION_BITS[real]
    is_tiny = x < 2.0 ** (1 - bias)
    bits = is_tiny.select(x * 2.0**fraction, x).bits_as(_BITS[real])
    power = (bits - x.like(math.sqrt(0.5)).bits_as(_BITS[real])).apply("ashr", fraction)
    m = (bits - (power << fraction)).bits_as(real)
    n = power.to(I32).convert("sitofp", real) - is_tiny.select(x.like(fraction), 0.0)
    s = (m - 1.0) / (m + 1.0)
    series = _polynomial(s * s, [2 / (2 * k + 1) for k in range(5 if real == F32 else 11)])
    special = x.equals(0.0).select(-math.inf, (x < 0.0).select(math.nan, x))
    return ((x > 0.0) & (x < math.inf)).select(n.fma(math.log(2), s * series), special)


def log1p(x: Value) -> Value:
    """The quotient makes up for the rounding of 1 + x."""
    rounded = x + 1.0
    return (rounded.equals(1.0) | x.equals(math.inf)).select(x, log(rounded) * (x / (rounded - 1.0)))


def _sine(x: Value, quarter_turns: int) -> Value:
    """sin(x + quarter_turns * pi / 2) for |x| < 2^30, to float32's precision. It works in float64."""
    shift = 1.5 * 2**52  # Adding it rounds to an integer.
    turns = x.to(F64).fma(1 / (2 * math.pi), quarter_turns / 4)
    fraction = turns - ((turns + shift) - shift)
    folded = (abs(fraction) > 0.25).select((fraction > 0.0).select(0.5 - fraction, -0.5 - fraction), fraction)
    angle = folded * (2 * math.pi)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)]
    return (angle * _polynomial(angle * angle, series)).to(x.element)


def sin(x: Value) -> Value:
    return _sine(x, 0)


def cos(x: Value) -> Value:
    return _sine(x, 1)


def gelu(x: Value) -> Value:
    """In float32, to an absolute error of 2e-7. It is max(x, 0) - |x| P(-|x|), for the normal distribution P.

    log2 P(-|x|) is nearly a parabola, so a minimax fit and one exponential take half the work of `erf`.
    """
    size = abs(x).min(6.0)
    fit = (-1.0, -1.15112768, -0.459001818, -0.0531052371, 7.8856945e-3, -7.11019972e-4, 2.65745212e-5)
    return (-size).fma(exp2(_polynomial(size, fit)), x.max(0.0))


def erf(x: Value) -> Value:
    """To float32's precision only: its series near 0, and formula 7.1.26 of Abramowitz and Stegun beyond."""
    terms = [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(6)]
    t = 1.0 / abs(x).fma(0.3275911, 1.0)
    tail = _polynomial(t, (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)) * t
    far = 1.0 - tail * exp(-(x * x))
    return (abs(x) < 0.5).select(x * _polynomial(x * x, terms), (x < 0.0).select(-far, far))
