"""`twinyoke solve`"""

from pathlib import Path
from typing import Annotated

import typer

from . import inputs


def solve(
    matrix: inputs.MatrixFile,
    sides: Annotated[Path, typer.Argument(metavar="B", help="Right-hand sides, one in each column.")],
    out: Annotated[Path, typer.Option(help="Where to write the solution: .npy, .mtx or .csv.")],
    triangle: inputs.Triangle = None,
    device: inputs.Devices = None,
    device_memory: inputs.DeviceMemory = None,
    model: inputs.Model = None,
    refinement: inputs.Refinement = None,
    lowest_precision: inputs.LowestPrecision = None,
    trace: inputs.Trace = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Solve A X = B for a positive definite A."""
    import numpy as np

    from twinyoke import linalg
    from twinyoke.linalg.operands import require_finite

    from . import matrix_files, systems, watching

    matrix_files.check_suffix(out)
    inputs.check_outputs([out, trace], [matrix, sides])
    options = watching.options(device, device_memory, model, refinement, lowest_precision)
    a = systems.read_hermitian(matrix, triangle)
    b = matrix_files.read_matrix(sides, len(a))
    require_finite(b, str(sides))
    if b.shape == (1, len(a)):
        b = b.T  # One right-hand side, saved as a row.
    if len(b) != len(a):
        raise ValueError(f"{matrix} has {len(a)} rows, but {sides} has {len(b)}")
    x, report = watching.watch(lambda: linalg.solve(a, b, lower=True, assume_a="pos", **options), trace)
    largest = systems.largest_entry(a)
    norm = max((np.abs(row / largest).sum() for row in a), default=1.0)
    sizes = np.abs(x).max(0, initial=np.finfo(x.dtype).tiny)
    errors = (np.abs(b - a @ x) / largest / sizes).sum(0) / norm / (np.abs(x) / sizes).sum(0).clip(min=1)
    matrix_files.write_matrix(out, x)
    report |= {
        "n": len(a),
        "dtype": str(x.dtype),
        "residual": float(np.max(errors, initial=0)),
        "out": str(out),
    }
    written = f"the solution of shape {x.shape}"
    systems.print_result(report, "|b - A x| / (|A| |x|), at worst", written, as_json)
