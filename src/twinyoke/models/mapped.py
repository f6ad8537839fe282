"""Weights that stay in their file until something asks for them.

A captured model reads a checkpoint's matrices straight from a memory map, in the checkpoint's dtype, so it
needs no float32 copy. Until one is needed, each parameter holds a placeholder. A module's table of parameters
reads a parameter before it hands it out, so only code inside `unread` ever meets a placeholder.
"""

import json
import mmap
import os
import threading
import weakref
import zlib
from collections import UserDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from twinyoke.fused.packing import checksums
from twinyoke.kernels.cpu.target import host_target

_FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_HEADER_SIZE_BYTES = 8
_SOURCE = "twinyoke_source"
_reading = threading.RLock()
_is_unread: ContextVar[bool] = ContextVar("is_unread", default=False)


@contextmanager
def unread() -> Iterator[None]:
    """Inside, parameters are handed out as they are. Their values must be taken from `stored`."""
    token = _is_unread.set(True)
    try:
        yield
    finally:
        _is_unread.reset(token)


def digest_of(tensor: Tensor) -> int:
    """A checksum of a contiguous tensor."""
    target = host_target()
    assert target
    return zlib.crc32(checksums(tensor.data_ptr(), tensor.nbytes, target))


class MappedFile:
    def __init__(self, path: Path) -> None:
        self._path = path.resolve()
        with path.open("rb") as file:
            self.memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            self._opened = os.fstat(file.fileno())

    def check(self) -> None:
        """A file that is deleted or replaced keeps its contents for us. One that is written over does not."""
        with suppress(OSError):
            now, then = self._path.stat(), self._opened
            if os.path.samestat(now, then) and (now.st_size, now.st_mtime_ns) != (
                then.st_size,
                then.st_mtime_ns,
            ):
                raise ValueError(f"{self._path} was written to after the model was loaded: load it again")


class Source:
    """One matrix of a mapped file."""

    def __init__(self, file: MappedFile, start: int, shape: list[int], dtype: torch.dtype) -> None:
        self.file, self._start = file, start
        flat = torch.frombuffer(file.memory, dtype=dtype, count=shape[0] * shape[1], offset=start)
        self.tensor = flat.view(shape)
        self._digest: int | None = None

    def release(self) -> None:
        """Its pages no longer count as this process's memory, until they are read again."""
        if hasattr(mmap, "MADV_DONTNEED"):
            start = self._start - self._start % mmap.PAGESIZE
            self.file.memory.madvise(mmap.MADV_DONTNEED, start, self._start + self.tensor.nbytes - start)

    def read(self) -> Tensor:
        self.file.check()
        values = self.tensor.to(torch.float32, copy=True)
        self._digest = digest_of(values)
        self.release()
        return values

    def digest(self) -> int:
        """Of its values in float32."""
        if self._digest is None:
            self.read()
        assert self._digest is not None
        return self._digest


class _Parameters(UserDict[str, Any]):
    """A module's `_parameters`. When one is first asked for, it reads them and gives way to a dict."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.data, self._module = module._parameters, weakref.ref(module)

    def __getitem__(self, name: str) -> Any:
        if not _is_unread.get():
            self._read()
        return self.data[name]

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._read()
        return dict, (self.data,)

    def copy(self) -> Any:
        self._read()
        return self.data.copy()

    def _read(self) -> None:
        # The caller may be tracing or transforming, which must not see this.
        with _reading, _disable_current_modes(), torch._C._DisableFuncTorch(), torch.inference_mode(False):
            tracing = torch._C._get_tracing_state()
            torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
            try:
                for parameter in self.data.values():
                    if source := source_of(parameter):
                        parameter.data = source.read()
                        delattr(parameter, _SOURCE)
            finally:
                torch._C._set_tracing_state(tracing)  # type: ignore[attr-defined]
            if (module := self._module()) is not None:
                module._parameters = self.data


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The module's own table, as it is."""
    table: Any = module._parameters
    return table.data if isinstance(table, _Parameters) else table


def source_of(parameter: Tensor | None) -> Source | None:
    return getattr(parameter, _SOURCE, None)


def stored(parameter: Tensor) -> Tensor:
    """Its values where they lie, with no copy made. They must not be changed."""
    source = source_of(parameter)
    return source.tensor if source else parameter.detach()


def release(parameter: Tensor) -> None:
    if source := source_of(parameter):
        source.release()


def _header(path: Path) -> tuple[dict[str, Any], int]:
    """The entries of a valid safetensors file, and where its data starts."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(_HEADER_SIZE_BYTES), "little")))
        header.pop("__metadata__", None)
        return header, file.tell()


def byte_ranges(path: Path) -> dict[str, list[int]]:
    """Where each tensor of a valid safetensors file starts and stops."""
    header, start = _header(path)
    return {name: [start + offset for offset in entry["data_offsets"]] for name, entry in header.items()}


def map_files(paths: list[Path]) -> tuple[dict[str, Tensor], dict[int, Source]]:
    """A state dict with a placeholder for each float matrix, and the sources by the placeholders' addresses.

    A placeholder is NaN, so that it can never pass for a weight. Its strides overlap, so it takes no memory,
    and they still show whether a view of it is transposed.
    """
    state, sources = {}, {}
    for path in paths:
        with safe_open(path, "pt") as checked:
            file, (header, start) = MappedFile(path), _header(path)
            for name in checked.keys():  # noqa: SIM118
                shape, dtype = header[name]["shape"], _FLOATS.get(header[name]["dtype"])
                if dtype and len(shape) == 2 and min(shape) > 1:
                    numbers = torch.full((2 * shape[0] + shape[1],), torch.nan, dtype=torch.float32)
                    state[name] = numbers.as_strided(shape, (2, 1))
                    sources[numbers.data_ptr()] = Source(
                        file, start + header[name]["data_offsets"][0], shape, dtype
                    )
                else:
                    state[name] = checked.get_tensor(name).clone()
    return state, sources


def drop_copies(state: dict[str, Tensor], sources: dict[int, Source], tied: dict[str, str]) -> None:
    """A checkpoint may store a tied weight twice. transformers would compare two NaNs, and untie them."""
    for copy, original in tied.items():
        pair = [sources.get(state[name].data_ptr()) for name in (copy, original) if name in state]
        if len(pair) == 2 and pair[0] and pair[1]:
            if torch.equal(pair[0].tensor, pair[1].tensor):
                del state[copy]
            pair[0].release()
            pair[1].release()


def adopt(model: nn.Module, sources: dict[int, Source]) -> bool:
    """Tie `model`'s placeholders to their sources. False if loading has copied or changed any."""
    found = {
        parameter: sources[parameter.data_ptr()]
        for parameter in model.parameters()
        if parameter.data_ptr() in sources
    }
    is_whole = all((x.shape, x.stride()) == (source.tensor.shape, (2, 1)) for x, source in found.items())
    others = (x for x in (*model.parameters(), *model.buffers()) if x not in found and x.is_floating_point())
    if not is_whole or any(x.isnan().any() for x in others):
        return False
    for parameter, source in found.items():
        setattr(parameter, _SOURCE, source)
    for module in model.modules():
        if any(map(source_of, module._parameters.values())):
            module._parameters = _Parameters(module)  # type: ignore[assignment]
    return True
