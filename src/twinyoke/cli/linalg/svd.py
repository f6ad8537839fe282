"""`twinyoke svd`"""

import json
from pathlib import Path
from typing import Annotated

import typer

from .. import inputs


def svd(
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
    header: inputs.Header = None,
    index: inputs.Index = False,
    device: inputs.Devices = None,
    device_memory: inputs.DeviceMemory = None,
    model: inputs.SvdModel = None,
    band: inputs.Band = None,
    depth: inputs.Depth = None,
    refinement: inputs.Strips = None,
    lowest_precision: inputs.LowestPrecision = None,
    scheduler: inputs.Scheduler = None,
    plot: Annotated[Path | None, typer.Option(help="Plot the values to a .png, .svg or .pdf file.")] = None,
    trace: inputs.Trace = None,
    as_json: inputs.AsJson = False,
) -> None:
    """Find the singular values of a matrix, and its vectors: A = U diag(s) Vh."""
    import numpy as np

    from twinyoke import linalg

    from . import cluster, spectra, watching

    if full and vectors is False:
        raise ValueError("--full asks for vectors, and --values-only for none")
    vectors = bool(out or full) if vectors is None else vectors
    names = ("s", "u", "vh") if vectors else ("s",)
    inputs.check_plot(plot)
    paths = spectra.output_paths(out, names, [plot, trace], file)
    options = watching.options(
        device, device_memory, model, refinement, lowest_precision, bool(scheduler), band=band, depth=depth
    )
    with cluster.connected(scheduler, trace):
        a = spectra.read_finite(file, header, index, bool(scheduler))
        remote = scheduler and f"svd, {a.shape[0]} x {a.shape[1]}, {a.dtype}"
        result, report = watching.watch(lambda: linalg.svd(a, full, vectors, **options), trace, remote)
        results = dict(zip(("u", "s", "vh"), result, strict=True)) if vectors else {"s": result}
        s, lines = np.asarray(results["s"]), []
        rank = int(np.count_nonzero(s > s.max(initial=0) * (max(a.shape) * np.finfo(a.dtype).eps)))
        report |= {"shape": a.shape, "dtype": str(a.dtype), "rank": rank, "values": s.tolist()}
        if vectors and rank:
            # Random vectors give the Frobenius norms to a few percent. Their scale keeps both ends in range.
            root = np.sqrt(s[0])
            probes = np.random.default_rng(0).standard_normal((a.shape[1], 32)).astype(s.dtype) / root
            image = np.asarray(a @ probes) / root
            right = (s / root)[:, None] * np.asarray(results["vh"][: len(s)] @ probes)
            ours = np.asarray(results["u"][:, : len(s)] @ right)
            report["residual"] = float(np.linalg.norm(image - ours) / np.linalg.norm(image))
            lines.append(
                f"Relative residual |A - U S Vh| / |A|, on 32 random vectors: {report['residual']:.2g}"
            )
        spectra.write_results(paths, results)
    if plot:
        from ..plots import plot_spectrum

        plot_spectrum(plot, f"{file.name}, {a.shape[0]} x {a.shape[1]}", "singular value", s.tolist())
    if as_json:
        print(json.dumps(report | {"out": {name: str(path) for name, path in paths.items()}}))
        return
    shown = [f"{own:.8g}" for own in s]
    shown = shown if len(s) <= spectra.SHOWN else [*shown[: spectra.SHOWN - 2], "...", shown[-1]]
    summary = [f"{a.shape[0]} x {a.shape[1]}, numerical rank {rank}", f"Singular values: {', '.join(shown)}"]
    watching.print_runs(report).print("\n".join([*summary, *lines, *spectra.written(paths)]))
