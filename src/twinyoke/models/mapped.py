"""Weights that stay in their file until something asks for them.

A captured model reads a checkpoint's matrices straight from a memory map, in the checkpoint's dtype, so it
needs no float32 copy. Until one is needed, each parameter holds a placeholder. A module's table of parameters
reads a parameter before it hands it out, so only code inside `unread` ever meets a placeholder.
"""

import itertools
import json
import math
import mmap
import os
import re
import threading
import weakref
import zlib
from collections import UserDict, defaultdict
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
_EXPERT = re.compile(r"(.+\.experts)\.(\d+)\.(\w+)\.weight")
_JOINED: dict[str, list[tuple[str, ...]]] = {
    "gate_up_proj": [("gate_proj", "up_proj"), ("w1", "w3")],
    "down_proj": [("down_proj",), ("w2",)],
}
"""transformers' weight of all experts, and the names that an expert's parts of it may have in a
checkpoint."""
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
    """One matrix of a mapped file, or one for each expert."""

    def __init__(self, file: MappedFile, start: int, shape: list[int], dtype: torch.dtype) -> None:
        self.files, self.shape, self._start = {file}, torch.Size(shape), start
        self._tensor = torch.frombuffer(file.memory, dtype=dtype, count=math.prod(shape), offset=start).view(
            shape
        )
        self._digest: int | None = None

    @property
    def tensor(self) -> Tensor:
        return self._tensor

    def rows(self, indices: Tensor) -> Tensor:
        return self.tensor[indices]

    def release(self) -> None:
        """Its pages no longer count as this process's memory, until they are read again."""
        if hasattr(mmap, "MADV_DONTNEED"):
            start = self._start - self._start % mmap.PAGESIZE
            for file in self.files:
                file.memory.madvise(mmap.MADV_DONTNEED, start, self._start + self.tensor.nbytes - start)

    def read(self) -> Tensor:
        for file in self.files:
            file.check()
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


class JoinedSource(Source):
    """Experts that a checkpoint stores apart. Its `tensor` is a copy, in their dtype, that is made for each
    use."""

    def __init__(self, experts: list[list[Source]]) -> None:
        self._experts, self._digest = experts, None
        self.files = {file for parts in experts for part in parts for file in part.files}
        self.shape = torch.Size(
            [len(experts), sum(part.shape[0] for part in experts[0]), experts[0][0].shape[1]]
        )

    @property
    def tensor(self) -> Tensor:
        return self.rows(torch.arange(len(self._experts), device="cpu"))

    def rows(self, indices: Tensor) -> Tensor:
        parts = [part for expert in indices.tolist() for part in self._experts[expert]]
        joined = torch.cat([part.tensor for part in parts]).view(len(indices), *self.shape[1:])
        for part in parts:
            part.release()
        return joined

    def release(self) -> None:
        """`rows` has."""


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


def stored_rows(parameter: Tensor, indices: Tensor) -> Tensor:
    """A float32 copy of those rows, or experts. No others are read."""
    source = source_of(parameter)
    return (source.rows(indices) if source else parameter.detach()[indices]).float()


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
    """A state dict with a placeholder for each float matrix, and the sources by the placeholders'
    addresses."""
    state, named = {}, {}
    for path in paths:
        with safe_open(path, "pt") as checked:
            file, (header, start) = MappedFile(path), _header(path)
            for name in checked.keys():  # noqa: SIM118
                shape, dtype = header[name]["shape"], _FLOATS.get(header[name]["dtype"])
                if dtype and len(shape) == 2 + (name.rpartition(".")[2] in _JOINED) and min(shape) > 1:
                    named[name] = Source(file, start + header[name]["data_offsets"][0], shape, dtype)
                else:
                    state[name] = checked.get_tensor(name).clone()
    _join_experts(named)
    state |= {name: _placeholder(source.shape) for name, source in named.items()}
    return state, {state[name].data_ptr(): source for name, source in named.items()}


def _strides(shape: torch.Size) -> tuple[int, ...]:
    return tuple(range(len(shape), 0, -1))


def _placeholder(shape: torch.Size) -> Tensor:
    """It is NaN, so that it can never pass for a weight. Its strides overlap, so it takes no memory, and they
    still show whether a view of it is transposed."""
    return torch.full((len(shape) * sum(shape),), torch.nan, dtype=torch.float32).as_strided(
        shape, _strides(shape)
    )


def _join_experts(sources: dict[str, Source]) -> None:
    """As transformers would, but without reading them."""
    counts: dict[str, int] = defaultdict(int)
    for found in (match for name in sources if (match := _EXPERT.fullmatch(name))):
        counts[found[1]] = max(counts[found[1]], int(found[2]) + 1)
    for (module, count), (joined, choices) in itertools.product(counts.items(), _JOINED.items()):
        for parts in choices:
            names = [[f"{module}.{expert}.{part}.weight" for part in parts] for expert in range(count)]
            found_parts = [sources.get(name) for of_expert in names for name in of_expert]
            if all(found_parts) and len({(x.shape, x.tensor.dtype) for x in found_parts if x}) == 1:
                sources[f"{module}.{joined}"] = JoinedSource(
                    [[sources.pop(name) for name in x] for x in names]
                )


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
    is_whole = all(
        (x.shape, x.stride()) == (source.shape, _strides(source.shape)) for x, source in found.items()
    )
    others = (x for x in (*model.parameters(), *model.buffers()) if x not in found and x.is_floating_point())
    if not is_whole or any(x.isnan().any() for x in others):
        return False
    for parameter, source in found.items():
        setattr(parameter, _SOURCE, source)
    for module in model.modules():
        if any(map(source_of, module._parameters.values())):
            module._parameters = _Parameters(module)  # type: ignore[assignment]
    return True
