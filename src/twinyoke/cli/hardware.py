"""The device and dtype that a command runs a model in."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

if TYPE_CHECKING:
    import torch

DeviceName = Annotated[
    str | None,
    typer.Option(
        "--device",
        metavar="NAME",
        help="A torch device, such as cpu or cuda:1.",
        show_default="a GPU, if any",
    ),
]
DTypeName = Annotated[
    str | None,
    typer.Option(
        "--dtype",
        metavar="NAME",
        help="float32, bfloat16 or float16.",
        show_default="16 bits on a GPU, float32 elsewhere",
    ),
]

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


class Hardware(NamedTuple):
    device: torch.device
    dtype: torch.dtype


def choose_hardware(device: str | None, dtype: str | None, config: Any) -> Hardware:
    """`config` is that of the model to run, if there is one."""
    import torch

    from twinyoke.devices.torch_device import usable_device

    place = usable_device(default_device() if device is None else device.lower())
    if dtype is None:
        # Every CPU multiplies float32 quickly. GPUs that lack bfloat16 overflow in float16 on many models.
        if place.type != "cuda":
            return Hardware(place, torch.float32)
        if config and config.dtype == torch.float16:
            return Hardware(place, torch.float16)
        return Hardware(
            place, torch.bfloat16 if torch.cuda.get_device_capability(place)[0] >= 8 else torch.float32
        )
    name = _DTYPES.get(dtype.lower(), dtype.lower())
    if name not in _DTYPES.values():
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES.values())}, not {dtype!r}")
    return Hardware(place, getattr(torch, name))


def default_device() -> str:
    """CUDA alone, since on other accelerators a converted model has only the slow portable path."""
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
