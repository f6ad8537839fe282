"""A strict reader of Matrix Market files.

`scipy.io.mmread` will not do: it cuts a value at its first odd character, pads a short file with zeros, and
can crash on a last line with no newline.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from twinyoke.arrays import Array, check_size

from .text import open_text

_VALUES = {"pattern": 0, "real": 1, "double": 1, "integer": 1, "complex": 2}
"""For each field, how many numbers make one value."""
_MIRRORS: dict[str, Callable[[Array], Array]] = {
    "symmetric": np.positive, "hermitian": np.conjugate, "skew-symmetric": np.negative,
}  # fmt: skip


def read_matrix_market(path: Path, size: int) -> Array:
    """`size` is the file's length in bytes, unpacked."""
    with open_text(path, errors="replace") as file:  # Comments come in any encoding.
        lines = (line.lower() for line in file if line.strip())
        sparse, field, symmetry = _banner(next(lines, ""))
        lines = (line for line in lines if not line.lstrip().startswith("%"))
        sizes = next(lines, "").split()
        if len(sizes) != 2 + sparse or not all(map(str.isdecimal, sizes)):
            raise ValueError(f"its size line must hold {2 + sparse} whole numbers")
        rows, columns = shape = int(sizes[0]), int(sizes[1])
        mirror, skew = _MIRRORS.get(symmetry), symmetry == "skew-symmetric"
        if mirror and rows != columns:
            raise ValueError(f"it is {symmetry}, but not square: {rows} x {columns}")
        stored = rows * (rows + 1) // 2 - skew * rows if mirror else rows * columns
        count, width = int(sizes[2]) if sparse else stored, 2 * sparse + _VALUES[field]
        if 2 * count * width > size and sparse:
            raise ValueError(f"it is too short for the {count:,} entries in its header")
        check_size(shape, 8 * (rows * columns * (2 if field == "complex" else 1) + count * width))
        table = _entries(lines, count, width)

    values = np.ones(count) if field == "pattern" else table[:, 2 * sparse]
    if field == "complex":
        values = np.ascontiguousarray(table[:, -2:]).view(np.complex128)[:, 0]
    if sparse:
        return _scattered(shape, table[:, :2], values, mirror)
    if not mirror:
        return values.reshape(shape, order="F")
    matrix = np.zeros(shape, values.dtype)
    for j in range(rows):
        column, values = np.split(values, [rows - j - skew])
        matrix[j, j + skew :] = mirror(column)
        matrix[j + skew :, j] = column
    return matrix


def _banner(line: str) -> tuple[bool, str, str]:
    """Whether the file is sparse, its field, and its symmetry."""
    match line.strip().lstrip("%").split():
        case ["matrixmarket", "matrix", "array" | "coordinate" as layout, field, symmetry]:
            sparse = layout == "coordinate"
            if field in _VALUES and symmetry in ("general", *_MIRRORS) and (sparse or field != "pattern"):
                return sparse, field, symmetry
    raise ValueError(
        f"it starts with {line.strip()[:80]!r}, "
        "not a banner like '%%MatrixMarket matrix array real general' in UTF-8"
    )


def _entries(lines: Iterator[str], count: int, width: int) -> Array:
    lines = (line.replace("d", "e") for line in lines)  # Fortran's exponents.
    table = np.empty((0, width))
    if first := next(lines, None):
        table = np.loadtxt(itertools.chain([first], lines), comments="%", ndmin=2)
    if table.shape[1] != width:
        raise ValueError(f"its entries have {table.shape[1]} numbers each, and its banner asks for {width}")
    if len(table) != count:
        raise ValueError(f"it holds {len(table):,} entries, and its header asks for {count:,}")
    return table


def _scattered(
    shape: tuple[int, int], places: Array, values: Array, mirror: Callable[[Array], Array] | None
) -> Array:
    """Repeated entries add up. An entry and its mirror image may both be listed, if they agree."""
    if not (inside := (places >= 1) & (places <= shape) & (places == np.floor(places))).all():
        row, column = places[inside.all(1).argmin()]
        raise ValueError(f"it has an entry at row {row:g}, column {column:g}, in a matrix of shape {shape}")
    i, j = places.T.astype(np.intp) - 1
    matrix = np.zeros(shape, values.dtype)
    with np.errstate(all="ignore"):
        np.add.at(matrix, (i, j), values)
    if mirror:
        off = (i != j) & (matrix[i, j] != 0)
        i, j = i[off], j[off]
        images = mirror(matrix[i, j])
        if (differ := (matrix[j, i] != 0) & (matrix[j, i] != images)).any():
            row, column = i[differ][0] + 1, j[differ][0] + 1
            raise ValueError(
                f"entries ({row}, {column}) and ({column}, {row}) break the symmetry in its banner"
            )
        matrix[j, i] = images
    return matrix
