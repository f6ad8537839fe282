"""`twinyoke cholesky`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs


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
    import numpy as np

    from twinyoke import linalg

    from .. import matrix_files
    from . import cluster, systems, watching

    matrix_files.check_suffix(out)
    inputs.check_outputs([out, trace], [file])
    options = watching.options(device, device_memory, model, refinement, lowest_precision, bool(scheduler))
    with cluster.connected(scheduler, trace):
        a = systems.read_hermitian(file, triangle, bool(scheduler))
        remote = scheduler and f"cholesky, n = {len(a)}, {a.dtype}"
        factor, report = watching.watch(lambda: linalg.cholesky(a, lower=True, **options), trace, remote)
        # Random vectors give the Frobenius norms to a few percent, at a tiny share of the cost of L L^H.
        vectors = np.random.default_rng(0).standard_normal((len(a), 32)) / np.sqrt(systems.largest_entry(a))
        vectors = vectors.astype(a.real.dtype)
        image, ours = np.asarray(a @ vectors), np.asarray(factor @ np.asarray(factor.T @ vectors).conj())
        size = np.abs(image).max(initial=0) or 1
        residual = float(np.linalg.norm((image - ours) / size) / (np.linalg.norm(image / size) or 1))
        matrix_files.write_matrix(out, factor if lower else factor.conj().T)
    report |= {"n": len(a), "dtype": str(a.dtype), "lower": lower, "residual": residual, "out": str(out)}
    written = "the lower factor L" if lower else "the upper factor L^H"
    systems.print_result(report, "|A - L L^H| / |A|, on 32 random vectors", written, as_json)
