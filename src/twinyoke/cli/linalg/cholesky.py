"""`twinyoke cholesky`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from .display import print_solution
from .options import MatrixFile, ReadOptions, RunOptions, Scheduler, Triangle


def cholesky(
    *,
    file: MatrixFile,
    out: Annotated[Path, typer.Option(help="Where to write the factor: .npy, .mtx or .csv.")],
    lower: Annotated[
        bool, typer.Option("--lower/--upper", help="Write L with A = L L^H, or U = L^H.")
    ] = True,
    triangle: Triangle = None,
    reading: ReadOptions,
    model: inputs.Model = None,
    refinement: inputs.Refinement = None,
    scheduler: Scheduler = None,
    options: RunOptions,
) -> None:
    """Factor a positive definite matrix."""
    from twinyoke import linalg
    from twinyoke.files import replaced_together
    from twinyoke.io.matrix_files import check_suffix, write_matrix
    from twinyoke.linalg.diagnostics import RANDOM_VECTORS, cholesky_residual

    from .files import read_hermitian
    from .running import connection, library_keywords, run

    check_suffix(out)
    inputs.check_outputs([out, options.trace], [file])
    keywords = library_keywords(options, model, refinement, bool(scheduler))
    skipped: list[str] = []
    with replaced_together([out, options.trace]), connection(scheduler, options.trace):
        a = read_hermitian(file, bool(scheduler), triangle, reading, skipped)
        cluster_work = scheduler and f"cholesky, n = {len(a)}, {a.dtype}"
        factor, report = run(lambda: linalg.cholesky(a, lower=True, **keywords), options.trace, cluster_work)
        residual = cholesky_residual(a, factor)
        write_matrix(out, factor if lower else factor.conj().T)
    report |= {"n": len(a), "dtype": str(a.dtype), "lower": lower, "residual": residual, "out": str(out)}
    written = "the lower factor L" if lower else "the upper factor L^H"
    print_solution(
        report | {"skipped": skipped},
        f"|A - L L^H| / |A|, on {RANDOM_VECTORS} random vectors",
        written,
        options.as_json,
    )
