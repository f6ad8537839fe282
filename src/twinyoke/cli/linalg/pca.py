"""`twinyoke pca`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from .. import inputs
from ..display import table


def pca(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A sample in each row: .npy, .mtx or .csv.")],
    components: Annotated[int | None, typer.Option("--components", "-k", help="Default: all.")] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            help="An .npz for scores, components, explained_variance and mean. "
            "Or NAME.npy, .mtx or .csv for the scores, beside NAME.components.* and so on."
        ),
    ] = None,
    header: inputs.Header = None,
    index: inputs.Index = False,
    device: inputs.Devices = None,
    device_memory: inputs.DeviceMemory = None,
    model: inputs.SvdModel = None,
    lowest_precision: inputs.LowestPrecision = None,
    plot: Annotated[
        Path | None, typer.Option(help="Plot the variances to a .png, .svg or .pdf file.")
    ] = None,
    trace: inputs.Trace = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Find the principal components of a table."""
    import numpy as np

    from twinyoke import linalg

    from . import spectra, watching

    inputs.check_plot(plot)
    names = ("scores", "components", "explained_variance", "mean")
    paths = spectra.output_paths(out, names, [plot, trace], file)
    options = watching.options(device, device_memory, model, None, lowest_precision)
    x = spectra.read_finite(file, header, index)
    result, report = watching.watch(lambda: linalg.pca(x, components, **options), trace)
    wide, variances = np.promote_types(x.dtype, np.float64), result.explained_variance.astype(np.float64)
    mean, unit = x.mean(0, wide), np.sqrt(variances[0]) or 1.0
    blocks = np.array_split(x, 1 + x.size // 2**20)
    total = sum(np.sum(np.abs((block - mean) / unit) ** 2) for block in blocks) / (len(x) - 1)
    shares = variances / unit**2 / (total or 1)
    spectra.write_results(paths, result._asdict() | {"mean": mean.astype(x.dtype)})
    if plot:
        from ..plots import plot_spectrum

        plot_spectrum(plot, f"{file.name}, {len(x)} samples", "explained variance", variances.tolist())
    if as_json:
        report |= {
            "shape": x.shape,
            "dtype": str(x.dtype),
            "out": {name: str(own) for name, own in paths.items()},
        }
        print(
            json.dumps(
                report
                | {"explained_variance": variances.tolist(), "explained_variance_ratio": shares.tolist()}
            )
        )
        return
    rows = [
        [
            str(number + 1),
            f"{variances[number]:.6g}",
            f"{shares[number]:.2%}",
            f"{shares[: number + 1].sum():.2%}",
        ]
        for number in range(len(shares))
        if number < spectra.SHOWN or number == len(shares) - 1
    ]
    console = watching.print_runs(report)
    console.print(f"{len(x)} samples of {x.shape[1]} features")
    console.print(table(["component", "variance", "share", "cumulative"], rows), soft_wrap=False)
    for line in spectra.written(paths):
        console.print(line)
