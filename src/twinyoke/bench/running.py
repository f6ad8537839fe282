"""Run families of races."""

import importlib
import itertools
from collections.abc import Callable, Sequence

import torch

from . import timing
from .setting import Setting


def run_races(
    families: Sequence[str], setting: Setting, rounds: int, progress: Callable[[str, int, int], None]
) -> list[timing.Result]:
    """`families` name modules of `races`."""

    def wait() -> None:
        if setting.device.type != "cpu":
            torch.accelerator.synchronize(setting.device)

    def run(race: timing.Race) -> timing.Result:
        done = itertools.count()

        def step() -> None:
            progress(race.work, next(done), rounds + 1)

        step()
        return timing.run(race, rounds, wait, step)

    torch.manual_seed(0)
    with torch.no_grad():
        modules = (importlib.import_module(f"{__package__}.{name}") for name in families)
        return [run(race) for module in modules for race in module.races(setting)]
