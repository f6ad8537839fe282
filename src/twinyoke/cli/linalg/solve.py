"""`twinyoke solve`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from .display import print_solution
from .options import MatrixFile, ReadOptions, RunOptions, Scheduler, Triangle, table_option


def solve(
    *,
    matrix: MatrixFile,
    sides: Annotated[Path, typer.Argument(metavar="B", help="Right-hand sides, one in each column.")],
    out: Annotated[Path, typer.Option(help="Where to write the solution: .npy, .mtx or .csv.")],
    triangle: Triangle = None,
    reading: ReadOptions,
    b_header: Annotated[bool | None, table_option("As --header, for B.")] = None,
    b_index: Annotated[bool | None, table_option("As --index, for B.")] = None,
    b_decimal: Annotated[str | None, table_option("As --decimal, for B.", metavar="MARK")] = None,
    b_separator: Annotated[str | None, table_option("As --separator, for B.", metavar="NAME")] = None,
    b_skip_line: Annotated[
        list[int] | None, table_option("As --skip-line, for B.", metavar="N", min=1)
    ] = None,
    b_skip_column: Annotated[
        list[str] | None, table_option("As --skip-column, for B.", metavar="NAME")
    ] = None,
    model: inputs.Model = None,
    refinement: inputs.Refinement = None,
    scheduler: Scheduler = None,
    options: RunOptions,
) -> None:
    """Solve A X = B for a positive definite A."""
    from twinyoke import linalg
    from twinyoke.files import replaced_together
    from twinyoke.io.matrix_files import check_suffix, write_matrix
    from twinyoke.linalg.diagnostics import solve_residual

    from .files import read_hermitian, read_right_sides
    from .running import connection, library_keywords, run

    check_suffix(out)
    inputs.check_outputs([out, options.trace], [matrix, sides])
    keywords = library_keywords(options, model, refinement, bool(scheduler))
    b_reading = ReadOptions(
        b_header,
        b_index,
        reading.comments,
        reading.skip_totals,
        b_decimal,
        b_separator,
        b_skip_line,
        b_skip_column,
    )
    skipped: list[str] = []
    with replaced_together([out, options.trace]), connection(scheduler, options.trace):
        a = read_hermitian(matrix, bool(scheduler), triangle, reading, skipped)
        b = read_right_sides(sides, bool(scheduler), len(a), matrix, b_reading, skipped)
        cluster_work = scheduler and f"solve, n = {len(a)}"
        keywords |= {"lower": True, "assume_a": "pos"}
        x, report = run(lambda: linalg.solve(a, b, **keywords), options.trace, cluster_work)
        residual = solve_residual(a, b, x)
        write_matrix(out, x)
    report |= {"n": len(a), "dtype": str(x.dtype), "residual": residual, "out": str(out)}
    written = f"the solution of shape {x.shape}"
    print_solution(report | {"skipped": skipped}, "|b - A x| / (|A| |x|), at worst", written, options.as_json)
