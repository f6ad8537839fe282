"""Any torch device as an accelerator. torch is imported only when one is made."""

from __future__ import annotations

import functools
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from twinyoke.arrays import Array
from twinyoke.planning.hardware import this_cpu
from twinyoke.planning.machine import Accelerator, DType, Engine, Link, Machine, Rate
from twinyoke.planning.profiles import local_machine
from twinyoke.planning.report import check_count

from . import products
from .device import NotPositiveDefinite

if TYPE_CHECKING:
    import torch

DTYPES: tuple[DType, ...] = ("float64", "float32", "complex128", "complex64")
_USABLE_SHARE = 0.8
"""Of free memory, for tiles. The rest is for torch's workspaces and its allocator's rounding."""
_first_calls = threading.Lock()


def present() -> list[str]:
    """The accelerators that torch sees."""
    import torch

    kind = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return [f"{kind.type}:{index}" for index in range(torch.accelerator.device_count())] if kind else []


def usable_device(device: str | torch.device) -> torch.device:
    """Test the device by copying a tensor back from it, and return it with its index."""
    import torch

    try:
        probe = torch.zeros(1, device=device)
        probe.cpu()
    except (RuntimeError, AssertionError, ImportError, TypeError) as error:
        raise ValueError(f"torch cannot use the device {device!r}: {str(error).splitlines()[0]}") from None
    return probe.device


def hardware_of(device: torch.device) -> str | None:
    """The device's model, where torch tells it."""
    import torch

    if device.type == "cpu":
        return this_cpu()
    module = torch.get_device_module(device)
    return str(module.get_device_name(device)) if hasattr(module, "get_device_name") else None


def calibrated_for(device: torch.device) -> Machine:
    """This machine's profile. If its rates for `device` were measured on another model, it has no devices."""
    return _checked(local_machine(), device)


@functools.lru_cache(maxsize=64)
def _checked(machine: Machine, device: torch.device) -> Machine:
    measured = next((card.hardware for card in machine.accelerators if card.name == str(device)), None)
    if measured is None or measured == (found := hardware_of(device)):
        return machine
    message = "twinyoke: planning %s with assumed rates until you run `twinyoke calibrate`: it is %s, not %s"
    logging.getLogger("twinyoke").warning(message, device, found, measured)
    return machine.model_copy(update={"accelerators": ()})


class TorchDevice:
    """A torch device whose tiles take at most `memory_bytes`; by default, 80% of what is free.

    "cpu" gets buffers and a separate queue like any other, which is useful for testing.
    """

    def __init__(self, device: str | torch.device, *, memory_bytes: int | None = None) -> None:
        if memory_bytes is not None:
            check_count("memory_bytes", memory_bytes, 1, 2**62)
        self._device = usable_device(device)
        self._memory_bytes = memory_bytes
        self._local = threading.local()

    def __repr__(self) -> str:
        return f"TorchDevice({str(self._device)!r}, memory_bytes={self._memory_bytes})"

    def _named(self) -> tuple[str, int | None]:
        """What another process needs to make the same."""
        return str(self._device), self._memory_bytes

    def _profile(self) -> Accelerator:
        """Calibrated if it has been, and assumed if not; with the memory that it has now."""
        name = str(self._device)
        known = [profile for profile in calibrated_for(self._device).accelerators if profile.name == name]
        profile = known[0] if known else assumed_profile(self._device)
        room = self._memory_bytes or self._free_bytes() or profile.memory_bytes
        return profile.model_copy(update={"memory_bytes": room})

    def _free_bytes(self) -> int | None:
        import torch

        module = torch.get_device_module(self._device)
        if not hasattr(module, "mem_get_info"):
            return None
        cached = module.memory_reserved(self._device) - module.memory_allocated(self._device)
        free = int(_USABLE_SHARE * (module.mem_get_info(self._device)[0] + cached))
        # Coarse, so that a plan stays valid, and cached, as a few bytes come and go.
        granule = 1 << max(0, free.bit_length() - 5)
        return max(1, free // granule * granule)

    @contextmanager
    def _queue(self) -> Iterator[None]:
        """Each of the runtime's threads has a stream, so transfers overlap compute.

        A step ends only when its stream is empty. So no buffer is read early or freed in use.
        """
        import torch

        if not hasattr(self._local, "stream"):
            self._local.stream = torch.Stream(self._device)
        stream = self._local.stream
        if self._device.type == "cpu":
            yield
            return
        with stream:
            try:
                yield
            finally:
                stream.synchronize()

    def _staging(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        """Pinned on CUDA, which copies from pageable memory in series. torch reuses these buffers."""
        import torch

        return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=self._device.type == "cuda")

    def _upload(self, tile: Array) -> torch.Tensor:
        import torch

        staging = self._staging(tile.shape, getattr(torch, tile.dtype.name))
        np.copyto(staging.numpy(), tile)
        if tile.dtype.name not in abilities(self._device)["matmul"]:
            # Rounding the tile to fit would lose its range, and the digits of a merge's differences.
            _warn_of_host_tiles(self._device, tile.dtype.name)
            return staging
        with self._queue():
            return staging.to(self._device, non_blocking=True)

    def _download(self, buffer: torch.Tensor, tile: Array) -> None:
        staging = self._staging(tile.shape, buffer.dtype)
        with self._queue():
            staging.copy_(buffer, non_blocking=True)
        np.copyto(tile, staging.numpy())

    def _compute(self, op: str, tiles: list[Any], options: dict[str, Any], precision: str | None) -> None:
        if tiles[0].device != self._device:  # A device with no complex types multiplies pairs of reals.
            precision = precision or str(tiles[0].dtype.to_real()).removeprefix("torch.")
        with self._queue():
            if op == "update":
                _update(*tiles, precision=precision, device=self._device, **options)
            elif op == "unchase":
                _unchase(_algebra(precision, self._device), *tiles, **options)
            elif op in products.OPERATIONS:
                products.OPERATIONS[op](_algebra(precision, self._device), *tiles, **options)
            else:
                (_solve if op == "solve" else _factor)(*tiles, **options)


class Attached:
    """The runtime's side of a TorchDevice, kept apart so that the public class has no methods."""

    def __init__(self, device: TorchDevice) -> None:
        abilities(device._device)  # It makes the first calls of torch.linalg, before any thread of ours can.
        self.profile = device._profile()
        self.upload, self.download, self.compute = device._upload, device._download, device._compute


@functools.cache
def _warn_of_host_tiles(device: torch.device, dtype: str) -> None:
    logging.getLogger("twinyoke").warning(
        "twinyoke: %s has no %s, so tiles stay on the host and only the operands of products go there; "
        "predicted times leave those copies out",
        device,
        dtype,
    )


def _update(
    c: torch.Tensor,
    a: torch.Tensor,
    b: torch.Tensor,
    *,
    triangle: bool,
    precision: str | None,
    device: torch.device,
) -> None:
    """c -= a b^H. Given a `precision`, `device` multiplies in it, and the tiles may be on the host."""
    import torch

    if precision is None:
        c.addmm_(a, b.mH, alpha=-1)
    elif c.is_complex():
        # The trick of host.update: two real products of the same depth, side by side.
        pairs = torch.view_as_real(torch.stack([b, b * 1j], 1)).flatten(2).flatten(0, 1)
        real_c, real_a = (torch.view_as_real(tile).flatten(1) for tile in (c, a))
        _update(real_c, real_a, pairs, triangle=False, precision=precision, device=device)
    else:
        # Rows of length 1 keep every sum within [-1, 1], so that float16 cannot overflow.
        (left, left_lengths), (right, right_lengths) = _unit_rows(a), _unit_rows(b)
        low = getattr(torch, precision)
        product = left.to(low).to(device) @ right.to(low).to(device).T
        c.sub_(product.to(c.device).to(c.dtype) * left_lengths * right_lengths.T)
    if triangle:
        c.tril_()


def _unit_rows(a: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    import torch

    largest = a.abs().amax(1, keepdim=True).clamp_min(torch.finfo(a.dtype).tiny)
    lengths = (a / largest).norm(dim=1, keepdim=True).clamp_min(1.0) * largest
    return a / lengths, lengths


def _algebra(precision: str | None, device: torch.device) -> products.Algebra:
    def subtract(c: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
        if c.numel() and b.numel():
            _update(c, a.resolve_conj(), b.mH, triangle=False, precision=precision, device=device)

    return products.Algebra(lambda like, *shape: like.new_zeros(shape), subtract)


def _unchase(
    algebra: products.Algebra, x: torch.Tensor, *chunks: torch.Tensor, first: int, size: int, band: int
) -> None:
    first += sum(map(len, chunks))
    for chunk in reversed(chunks):
        first -= len(chunk)
        _unchase_one(algebra, x, chunk, first, size, band)


def _unchase_one(
    algebra: products.Algebra, x: torch.Tensor, chunk: torch.Tensor, first: int, size: int, band: int
) -> None:
    """As on the host, but with diamonds as high as the band is wide, and their empty corners multiplied."""
    import torch

    for top in reversed(range(0, len(chunk), band)):
        steps = chunk[top : top + band].unflatten(1, (-1, band)).transpose(0, 1)
        height = steps.shape[1]
        # Padding each row, and reading them back one shorter, moves each one place right of the last.
        v = torch.nn.functional.pad(steps, (0, height)).flatten(1)[:, :-height].unflatten(1, (height, -1))
        weighted = torch.linalg.solve_triangular(v @ v.mH, v, upper=False, unitriangular=True)
        for step, left in enumerate(range(first + top + 1, size, band)):
            window = x[:, left : min(size, left + v.shape[2])]
            used = slice(window.shape[1])
            algebra.subtract(window, -algebra.negated(window, v[step, :, used].mH), weighted[step, :, used])


def _solve(x: torch.Tensor, t: torch.Tensor, *, lower: bool, unit: bool = False) -> None:
    import torch

    x.copy_(torch.linalg.solve_triangular(t.mH, x, upper=lower, left=False, unitriangular=unit))


def _factor(a: torch.Tensor, *, offset: int) -> None:
    import torch

    factor, info = torch.linalg.cholesky_ex(a)
    if minor := int(info):
        raise NotPositiveDefinite(offset + minor)
    a.copy_(factor)


def abilities(device: torch.device) -> dict[str, tuple[DType, ...]]:
    """The types in which a device does each op class, found by trying: mps, for one, has no float64.

    One thread tries at a time. torch loads CUDA's linear algebra at its first use, and if two threads get
    there at once, one fails with "lazy wrapper should be called at most once".
    """
    with _first_calls:
        return _tried_abilities(device)


@functools.cache
def _tried_abilities(device: torch.device) -> dict[str, tuple[DType, ...]]:
    import torch

    def works(op: str, dtype: DType) -> bool:
        try:
            a, b = (torch.eye(2, dtype=getattr(torch, dtype), device=device) for _ in range(2))
            if op == "matmul":
                _update(a, b, b, triangle=True, precision=None, device=device)
            elif op == "triangular":
                _solve(a, b, lower=True)
            else:
                _factor(a, offset=0)
        except (RuntimeError, TypeError):
            return False
        return True

    ops = ("matmul", "triangular", "factor")
    return {op: tuple(dtype for dtype in DTYPES if works(op, dtype)) for op in ops}


@functools.cache
def assumed_profile(device: torch.device) -> Accelerator:
    """A modest GPU, or one core. `twinyoke calibrate` replaces it with measurements."""
    on_host = device.type == "cpu"
    single, double = (8e10, 4e10) if on_host else (1e13, 5e11)
    shares = {"matmul": 1.0, "triangular": 0.3, "factor": 0.1}

    def rate(op: str, dtype: DType) -> Rate:
        peak = double if dtype in ("float64", "complex128") else single
        return {256 if on_host else 2048: shares[op] * peak}

    rates = {
        op: {dtype: rate(op, dtype) for dtype in dtypes} for op, dtypes in abilities(device).items() if dtypes
    }
    link = Link(bandwidth=4e9 if on_host else 1e10, latency=5e-5, streams=1 if on_host else 4)
    return profile_of(str(device), 4e9, 2e10 if on_host else 3e11, link, 5e-5, rates)


def profile_of(name: str, memory: float, speed: float, link: Link, launch: float, rates: Any) -> Accelerator:
    """A device with one engine, and `memory` bytes that it reads at `speed` bytes a second."""
    engine = Engine(name="compute", kind="matrix", launch=launch, rates=rates)
    return Accelerator(name=name, memory_bytes=memory, memory_bandwidth=speed, link=link, engines=(engine,))
