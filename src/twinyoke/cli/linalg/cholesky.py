"""`twinyoke cholesky`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from .display import print_solution


def cholesky(
    file: inputs.MatrixFile,
    out: Annotated[Path, typer.Option(help="Where to write the factor: .npy, .mtx or .csv.")],
    lower: Annotated[
        bool, typer.Option("--lower/--upper", help="Write L with A = L L^H, or U = L^H.")
    ] = True,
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
    """Factor a positive definite matrix."""
    from twinyoke import linalg
    from twinyoke.io.matrix_files import check_suffix, write_matrix
    from twinyoke.linalg.diagnostics import RANDOM_VECTORS, cholesky_residual

    from .files import read_hermitian
    from .running import connection, library_options, run

    check_suffix(out)
    inputs.check_outputs([out, trace], [file])
    options = library_options(device, device_memory, model, refinement, lowest_precision, bool(scheduler))
    with connection(scheduler, trace):
        a = read_hermitian(file, bool(scheduler), triangle)
        cluster_work = scheduler and f"cholesky, n = {len(a)}, {a.dtype}"
        factor, report = run(lambda: linalg.cholesky(a, lower=True, **options), trace, cluster_work)
        residual = cholesky_residual(a, factor)
        write_matrix(out, factor if lower else factor.conj().T)
    report |= {"n": len(a), "dtype": str(a.dtype), "lower": lower, "residual": residual, "out": str(out)}
    written = "the lower factor L" if lower else "the upper factor L^H"
    print_solution(report, f"|A - L L^H| / |A|, on {RANDOM_VECTORS} random vectors", written, as_json)
