"""`twinyoke svd`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from ..display import print_json, show
from .display import MOST_VALUES_SHOWN, print_runs, print_written
from .options import ReadOptions, RunOptions, Scheduler


def svd(
    *,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A matrix: .npy, .mtx or .csv.")],
    out: Annotated[
        Path | None,
        typer.Option(
            help="An .npz for s, u and vh. Or NAME.npy, .mtx or .csv for s, beside NAME.u.* and NAME.vh.*."
        ),
    ] = None,
    vectors: Annotated[
        bool | None, typer.Option("--vectors/--values-only", help="Default: vectors if there is --out.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Square U and Vh.")] = False,
    reading: ReadOptions,
    model: inputs.SvdModel = None,
    band: inputs.Band = None,
    depth: inputs.Depth = None,
    refinement: inputs.Strips = None,
    scheduler: Scheduler = None,
    plot: inputs.Plot = None,
    options: RunOptions,
) -> None:
    """Find the singular values of a matrix, and its vectors: A = U diag(s) Vh."""
    import numpy as np

    from twinyoke import linalg
    from twinyoke.files import replaced_together
    from twinyoke.io.matrix_files import write_results
    from twinyoke.linalg.diagnostics import RANDOM_VECTORS, numerical_rank, svd_residual

    from .files import checked_result_paths, read_finite
    from .running import connection, library_keywords, run

    if full and vectors is False:
        raise ValueError("--full asks for vectors, and --values-only for none")
    vectors = bool(out or full) if vectors is None else vectors
    paths = checked_result_paths(out, ("s", "u", "vh") if vectors else ("s",), file, options.trace, plot)
    keywords = library_keywords(options, model, refinement, bool(scheduler), band=band, depth=depth)
    skipped: list[str] = []
    with replaced_together([*paths.values(), options.trace, plot]), connection(scheduler, options.trace):
        a = read_finite(file, bool(scheduler), reading, skipped)
        shape = f"{a.shape[0]} x {a.shape[1]}"
        cluster_work = scheduler and f"svd, {shape}, {a.dtype}"
        result, report = run(lambda: linalg.svd(a, full, vectors, **keywords), options.trace, cluster_work)
        results = dict(zip(("u", "s", "vh"), result, strict=True)) if vectors else {"s": result}
        s = np.asarray(results["s"])
        rank = numerical_rank(a, s)
        report |= {"shape": a.shape, "dtype": str(a.dtype), "rank": rank, "values": s.tolist()}
        if vectors and rank:
            report["residual"] = svd_residual(a, results["u"], s, results["vh"])
        write_results(paths, results)
        if plot:
            from ..plots import plot_spectrum

            plot_spectrum(plot, f"{file.name}, {shape}", "singular value", s.tolist())
    if options.as_json:
        print_json(report | {"skipped": skipped, "out": {name: str(path) for name, path in paths.items()}})
        return
    shown = [f"{value:.8g}" for value in s]
    shown = shown if len(s) <= MOST_VALUES_SHOWN else [*shown[: MOST_VALUES_SHOWN - 2], "...", shown[-1]]
    print_runs(report)
    show(f"{shape}, numerical rank {rank}\nSingular values: {', '.join(shown)}")
    if "residual" in report:
        formula = f"|A - U S Vh| / |A|, on {RANDOM_VECTORS} random vectors"
        show(f"Relative residual {formula}: {report['residual']:.2g}")
    print_written(paths)
