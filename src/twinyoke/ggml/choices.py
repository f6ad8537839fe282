"""What a user names: a device, and the ops that it may take."""

import difflib
import importlib.util
import inspect
import re
import runpy
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from .bindings import Ggml
from .devices.device import Device
from .devices.host import Host
from .nodes import VIEWS, op_names


def open_device(ggml: Ggml, device: Device | str) -> Device:
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TypeError(f"a device is a name or an instance of twinyoke.ggml.Device, not {device!r}")
    if device.lower().endswith(".py"):
        return _from_file(Path(device))
    name, _, variant = device.strip().lower().partition(":")
    if name == "host" and variant in ("", "always"):
        return Host(ggml.team(), always=bool(variant))
    if name == "tile":
        from .devices.tile import Tile

        return Tile(variant or "bfloat16")
    if name == "tenstorrent":
        if not importlib.util.find_spec("ttl"):
            raise ValueError("the device tenstorrent needs TT-Lang: install twinyoke's extra [tenstorrent]")
        from .devices.tenstorrent import Tenstorrent

        return Tenstorrent(variant)
    from .devices.on_torch import OnTorch

    try:
        return OnTorch(device.strip().lower())
    except ValueError as error:
        cause = "" if "Expected one of" in str(error) else f" ({error})"
        raise ValueError(
            f"the device {device!r} is not host, host:always, tile, tenstorrent, a Python file, "
            f"or a torch device that works here{cause}"
        ) from None


def _from_file(path: Path) -> Device:
    if not path.is_file():
        raise ValueError(f"the device file {path} does not exist")
    module = "twinyoke_device"
    sys.path.append(str(path.resolve().parent))  # For the modules beside it.
    try:
        defined = list(filter(inspect.isclass, runpy.run_path(str(path), run_name=module).values()))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if frame.filename == str(path)]
        place = f", at line {lines[-1]}" if lines else ""
        raise ValueError(f"the device file {path} fails{place}: {type(error).__name__}: {error}") from error
    found = [cls for cls in defined if issubclass(cls, Device) and cls.__module__ == module]
    if len(found) != 1:
        raise ValueError(f"{path} must define one subclass of twinyoke.ggml.Device, and defines {len(found)}")
    if inspect.isabstract(found[0]):
        raise ValueError(
            f"{found[0].__name__} in {path} lacks {' and '.join(sorted(found[0].__abstractmethods__))}"
        )
    return found[0]()


@dataclass(frozen=True, eq=False)
class Selection:
    ops: frozenset[str]
    nodes: frozenset[tuple[str, str]] | None = None
    """If given, only these (op, tensor name)."""

    def admits(self, op: str, tensor: str) -> bool:
        return op in self.ops and (self.nodes is None or (op, tensor) in self.nodes)


def select(ggml: Ggml, only: Iterable[str] | str | None, exclude: Iterable[str] | str | None) -> Selection:
    if only is not None and exclude is not None:
        raise ValueError("give the ops to take or the ops to leave, not both")
    if only is not None:
        return Selection(_named(ggml, only))
    return Selection(op_names(ggml) - (frozenset() if exclude is None else _named(ggml, exclude)))


def _named(ggml: Ggml, names: Iterable[str] | str) -> frozenset[str]:
    known, groups = op_names(ggml), {"UNARY": ggml.unary_names, "GLU": ggml.glu_names}
    chosen: set[str] = set()
    for word in re.findall(r"[^,;\s]+", names if isinstance(names, str) else ",".join(names)):
        name = word.upper().removeprefix("GGML_OP_")
        if name in VIEWS:
            raise ValueError(
                f"{name} computes nothing, so it cannot be chosen: it follows the op that reads it"
            )
        if name not in known and name not in groups:
            near = ", ".join(difflib.get_close_matches(name, known, cutoff=0.4) or ["MUL_MAT"])
            raise ValueError(f"ggml has no op {word!r}; names are such as {near}")
        chosen.update(groups.get(name, [name]))
    return frozenset(chosen)
