"""Put the backend beside llama-cpp-python, in this process."""

import os
from collections.abc import Iterable
from contextlib import ExitStack

from .backend import Backend
from .bindings import Ggml, in_process
from .choices import open_device, select
from .devices.device import Device
from .devices.host import Host
from .plan import GgufPlan
from .runners import DeviceRunner, HostRunner, Runner


class Registration(ExitStack):
    """Lasts until `close`, or the end of a `with` block. Models made meanwhile keep the device."""

    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self.backend = Backend(runner)
        runner.ggml.backend_register(self.backend.registry)
        self.callback(runner.ggml.backend_unload, self.backend.registry)


def open_runner(
    device: Device | str,
    only: Iterable[str] | str | None = None,
    exclude: Iterable[str] | str | None = None,
    ggml: Ggml | None = None,
    plan: str | os.PathLike[str] | None = None,
) -> Runner:
    """`ggml` is by default the one in llama-cpp-python."""
    ggml = ggml or in_process()
    selection, device = select(ggml, only, exclude), open_device(ggml, device)
    if isinstance(device, Host):
        if plan is not None and "FLASH_ATTN_EXT" not in selection.ops:
            raise ValueError("a plan applies to FLASH_ATTN_EXT, which is not among the ops chosen")
        return HostRunner(ggml, device, selection, None if plan is None else GgufPlan(plan))
    if plan is not None:
        raise ValueError(f"a plan is for the device host; {device.name} attends exactly")
    return DeviceRunner(ggml, device, selection)


def register(
    device: Device | str = "host",
    *,
    only: Iterable[str] | str | None = None,
    exclude: Iterable[str] | str | None = None,
    plan: str | os.PathLike[str] | None = None,
) -> Registration:
    """Offer a device to every model that llama-cpp-python loads from now on.

    `device` is "host", "tile", "tenstorrent", a torch device's name, the path of a Python file, or a
    `Device`. It takes `only` the ops named, or all but those to `exclude`. `plan` is the folder of the same
    model, converted: "host" then skips keys in its sparse heads.
    """
    return Registration(open_runner(device, only, exclude, plan=plan))
