"""Put the backend beside llama-cpp-python, in this process."""

from collections.abc import Iterable
from typing import Self

from .backend import Backend
from .bindings import in_process
from .choices import open_device, select
from .devices.device import Device
from .runners import Runner, runner_for


class Registration:
    """Lasts until `close`, or the end of a `with` block. Models made meanwhile keep the device."""

    def __init__(self, runner: Runner) -> None:
        self._backend = Backend(runner)
        self._is_open = True
        runner.ggml.backend_register(self._backend.registry)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self._backend.ggml.backend_unload(self._backend.registry)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open_runner(
    device: Device | str, only: Iterable[str] | str | None = None, exclude: Iterable[str] | str | None = None
) -> Runner:
    ggml = in_process()
    selection = select(ggml, only, exclude)
    return runner_for(ggml, open_device(ggml, device), selection)


def register(
    device: Device | str = "host",
    *,
    only: Iterable[str] | str | None = None,
    exclude: Iterable[str] | str | None = None,
) -> Registration:
    """Offer a device to every model that llama-cpp-python loads from now on.

    `device` is "host", "tile", a torch device's name, the path of a Python file, or a `Device`. It takes
    `only` the ops named, or all but those to `exclude`.
    """
    return Registration(open_runner(device, only, exclude))
