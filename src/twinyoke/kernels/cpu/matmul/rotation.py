"""An orthogonal transform of a whole row, which spreads its outliers over all its elements.

Applied to both sides of a product, it leaves the result unchanged, and makes both sides nearly Gaussian. A
scale for many elements then loses little. A row of m * 2^k elements, m odd, is taken as a matrix [m, 2^k].
Its rows get a Hadamard transform, and its columns a DCT-IV.
"""

import numpy as np
from numpy.typing import NDArray

from ..codegen.code import Code, Matrix, round_up
from ..codegen.values import Pointer, Value
from .microkernel import multiply, storing_in

_MOST_ODD = 45
"""The DCT takes m multiplications for each element."""
_RADIX = 8


def rotated_width(width: int) -> int:
    """The width that a row is padded to, with zeros."""
    power = 16
    while round_up(width, power) > _MOST_ODD * power:
        power *= 2
    return int(round_up(width, power))


def _power_in(width: int) -> int:
    return width & -width


def _dct(size: int) -> NDArray[np.float64]:
    middles = np.arange(size) + 0.5
    matrix: NDArray[np.float64] = np.sqrt(2 / size) * np.cos(np.pi / size * np.outer(middles, middles))
    return matrix


def rotation_matrix(width: int) -> NDArray[np.float64]:
    """The reference: `rotate` turns x into x @ this. It is symmetric."""
    hadamard = np.ones((1, 1))
    while len(hadamard) < _power_in(width):
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    return np.kron(_dct(width // len(hadamard)), hadamard).astype(np.float64)


def factors(smoothing: NDArray[np.floating]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """What activations and weights are multiplied by before `rotate`, from [..., width] smoothing constants.

    Activations are divided by the constants, and weights multiplied. Both get the Hadamard transform's norm,
    and fixed random signs, without which a row of equal values would become a single spike.
    """
    width = smoothing.shape[-1]
    signs = np.random.RandomState(0).randint(2, size=width) * 2 - 1  # NumPy never changes this stream.
    common = signs / _power_in(rotated_width(width)) ** 0.5
    return (common / smoothing).astype(np.float32), (common * smoothing).astype(np.float32)


def rotate(code: Code, x: Pointer, width: int) -> Pointer:
    """Overwrites `x`, and returns where the result is. `width` is a `rotated_width`."""
    lanes, power = code.lanes, _power_in(width)
    stride = lanes
    while stride == lanes or stride < power:
        count = min(_RADIX, power // stride)
        for block in code.range(0, width, stride * count):
            for column in code.range(block, block + stride, lanes):
                vectors = [x.load(column + i * stride, lanes) for i in range(count)]
                if stride == lanes:
                    vectors = [_within_lanes(code, vector) for vector in vectors]
                for i, vector in enumerate(_across(vectors)):
                    x[column + i * stride] = vector
        stride *= _RADIX
    if (odd := width // power) == 1:
        return x
    dct = Matrix(code.table(_dct(odd).ravel().tolist()), odd, lanes)
    source, result = Matrix(x, power, lanes), Matrix(code.scratch(width), power, lanes)
    columns = min(power, code.target.tile_columns)
    for left in code.range(0, power, columns):
        multiply(code, dct, source.offset(0, left), (odd, columns, odd), storing_in(result.offset(0, left)))
    return result.start


def _within_lanes(code: Code, x: Value) -> Value:
    distance = code.lanes
    while distance := distance // 2:
        signs = (code.lane_numbers() & distance).equals(0).select(code.vector(1.0), -1.0)
        x = x.fma(signs, x.shuffle(x, [lane ^ distance for lane in range(code.lanes)]))
    return x


def _across(vectors: list[Value]) -> list[Value]:
    if len(vectors) == 1:
        return vectors
    half = len(vectors) // 2
    pairs = list(zip(_across(vectors[:half]), _across(vectors[half:]), strict=True))
    return [a + b for a, b in pairs] + [a - b for a, b in pairs]
