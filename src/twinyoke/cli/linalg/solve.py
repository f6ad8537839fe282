"""`twinyoke solve`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs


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
    scheduler: inputs.Scheduler = None,
    trace: inputs.Trace = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Solve A X = B for a positive definite A."""
    import numpy as np

    from twinyoke import linalg
    from twinyoke.linalg.operands import require_finite

    from .. import matrix_files
    from . import cluster, systems, watching

    matrix_files.check_suffix(out)
    inputs.check_outputs([out, trace], [matrix, sides])
    options = watching.options(device, device_memory, model, refinement, lowest_precision, bool(scheduler))
    with cluster.connected(scheduler, trace):
        a = systems.read_hermitian(matrix, triangle, bool(scheduler))
        b = matrix_files.reader(bool(scheduler))(sides, len(a))
        if not scheduler:
            require_finite(b, str(sides))
        if b.shape == (1, len(a)):
            b = b.T  # One right-hand side, saved as a row.
        if len(b) != len(a):
            raise ValueError(f"{matrix} has {len(a)} rows, but {sides} has {len(b)}")
        remote = scheduler and f"solve, n = {len(a)}"
        x, report = watching.watch(
            lambda: linalg.solve(a, b, lower=True, assume_a="pos", **options), trace, remote
        )
        largest, step = systems.largest_entry(a), max(1, len(a) if scheduler else 64)
        rows = (a[top : top + step] for top in range(0, len(a), step))
        norm = max((float(np.abs(own / largest).sum(1).max()) for own in rows), default=1.0)
        sizes = np.maximum(np.asarray(np.abs(x).max(0)) if len(x) else 0, np.finfo(x.dtype).tiny)
        errors = np.asarray((np.abs(b - a @ x) / largest / sizes).sum(0)) / norm
        errors /= np.asarray((np.abs(x) / sizes).sum(0)).clip(min=1)
        matrix_files.write_matrix(out, x)
    report |= {
        "n": len(a),
        "dtype": str(x.dtype),
        "residual": float(np.max(errors, initial=0)),
        "out": str(out),
    }
    written = f"the solution of shape {x.shape}"
    systems.print_result(report, "|b - A x| / (|A| |x|), at worst", written, as_json)
