"""`twinyoke solve`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from .display import print_solution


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
    from twinyoke import linalg
    from twinyoke.io.matrix_files import check_suffix, write_matrix
    from twinyoke.linalg.diagnostics import solve_residual
    from twinyoke.linalg.operands import require_finite

    from .files import read, read_hermitian
    from .running import connection, library_options, run

    check_suffix(out)
    inputs.check_outputs([out, trace], [matrix, sides])
    options = library_options(device, device_memory, model, refinement, lowest_precision, bool(scheduler))
    with connection(scheduler, trace):
        a = read_hermitian(matrix, bool(scheduler), triangle)
        b = read(sides, bool(scheduler), height=len(a))
        if not scheduler:
            require_finite(b, str(sides))
        if b.shape == (1, len(a)):
            b = b.T  # One right-hand side, saved as a row.
        if len(b) != len(a):
            raise ValueError(f"{matrix} has {len(a)} rows, but {sides} has {len(b)}")
        cluster_work = scheduler and f"solve, n = {len(a)}"
        options |= {"lower": True, "assume_a": "pos"}
        x, report = run(lambda: linalg.solve(a, b, **options), trace, cluster_work)
        residual = solve_residual(a, b, x)
        write_matrix(out, x)
    report |= {"n": len(a), "dtype": str(x.dtype), "residual": residual, "out": str(out)}
    print_solution(report, "|b - A x| / (|A| |x|), at worst", f"the solution of shape {x.shape}", as_json)
