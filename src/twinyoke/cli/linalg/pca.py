"""`twinyoke pca`"""

from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from ..display import print_json, show, table
from .display import MOST_VALUES_SHOWN, print_runs, print_written
from .options import ReadOptions, RunOptions


def pca(
    *,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sample in each row: .npy, .mtx or .csv.")],
    components: Annotated[int | None, typer.Option("--components", "-k", help="Default: all.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="An .npz for scores, components, explained_variance and mean. "
            "Or NAME.npy, .mtx or .csv for the scores, beside NAME.components.* and so on."
        ),
    ] = None,
    reading: ReadOptions,
    model: inputs.SvdModel = None,
    plot: inputs.Plot = None,
    options: RunOptions,
) -> None:
    """Find the principal components of a table."""
    from twinyoke import linalg
    from twinyoke.files import replaced_together
    from twinyoke.io.matrix_files import write_results
    from twinyoke.linalg.diagnostics import variance_shares

    from .files import checked_result_paths, read_finite
    from .running import library_keywords, run

    names = ("scores", "components", "explained_variance", "mean")
    paths = checked_result_paths(out, names, file, options.trace, plot)
    keywords = library_keywords(options, model)
    skipped: list[str] = []
    samples = read_finite(file, on_cluster=False, reading=reading, skipped=skipped)
    with replaced_together([*paths.values(), options.trace, plot]):
        result, report = run(lambda: linalg.pca(samples, components, **keywords), options.trace)
        variances = result.explained_variance.astype("float64")
        shares, mean = variance_shares(samples, variances)
        write_results(paths, result._asdict() | {"mean": mean.astype(samples.dtype)})
        if plot:
            from ..plots import plot_spectrum

            plot_spectrum(
                plot, f"{file.name}, {len(samples)} samples", "explained variance", variances.tolist()
            )
    if options.as_json:
        report |= {
            "skipped": skipped,
            "shape": samples.shape,
            "dtype": str(samples.dtype),
            "out": {name: str(path) for name, path in paths.items()},
            "explained_variance": variances.tolist(),
            "explained_variance_ratio": shares.tolist(),
        }
        print_json(report)
        return
    rows = [
        [str(i + 1), f"{variances[i]:.6g}", f"{shares[i]:.2%}", f"{shares[: i + 1].sum():.2%}"]
        for i in range(len(shares))
        if i < MOST_VALUES_SHOWN or i == len(shares) - 1
    ]
    print_runs(report)
    show(f"{len(samples)} samples of {samples.shape[1]} features")
    show(table(["component", "variance", "share", "cumulative"], rows))
    print_written(paths)
