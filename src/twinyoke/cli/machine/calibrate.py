"""`twinyoke calibrate`"""

from pathlib import Path
from typing import Annotated

import typer

from ..display import note, progress_bars, show, table
from ..inputs import AsJson, check_outputs


def calibrate(
    out: Annotated[Path | None, typer.Option(help="Write the profile here instead of to the cache.")] = None,
    device: Annotated[
        list[str] | None, typer.Option(help="A torch device to measure; repeatable. Default: every GPU.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure this machine's engines, in under a minute, so that plans fit it."""
    from twinyoke.calibration import machine as calibration
    from twinyoke.planning.cost import rate_at
    from twinyoke.planning.profiles import (
        local_machine,
        local_profile_path,
        write_local_profile,
        write_profile,
    )

    path = out or local_profile_path()
    check_outputs([path], [])
    with progress_bars() as progress:
        machine = calibration.calibrate(device, progress)
    if out:
        write_profile(machine, out)
        local_machine.cache_clear()  # `out` may be the file in the cache.
    else:
        write_local_profile(machine)
    if as_json:
        print(machine.model_dump_json())
    else:
        rows = []
        for processor in machine.processors:
            for engine in processor.engines:
                for op, rates in engine.rates.items():
                    cells = (f"{dtype} {rate_at(rate, 1e9) / 1e9:.3g}" for dtype, rate in rates.items())
                    rows.append([processor.name, engine.name, op, ", ".join(cells)])
        columns = ["processor", "engine", "op class", "10^9 operations a second, at the largest size"]
        show(machine.source, table(columns, rows))
        for processor in machine.processors:
            show(f"{processor.name}: memory {processor.memory_bandwidth / 1e9:.3g} GB/s")
        for accelerator in machine.accelerators:
            show(f"{accelerator.name}: link {accelerator.link.bandwidth / 1e9:.3g} GB/s")
    note(f"Saved the profile to {path}")
