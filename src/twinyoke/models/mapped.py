"""Weights that stay in their file until something asks for their values.

A captured model reads a checkpoint's matrices straight from a memory map, in the checkpoint's dtype, so it
needs no float32 copy. Until one is needed, each parameter holds a placeholder. Any torch function that could
read or change its values first turns it into an ordinary float32 parameter.
"""

import json
import mmap
import threading
import zlib
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from twinyoke.fused.packing import checksums
from twinyoke.kernels.cpu.target import host_target

FLOATS = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_HEADER_SIZE_BYTES = 8
_PROPERTIES = (
    "shape",
    "dtype",
    "device",
    "ndim",
    "requires_grad",
    "grad",
    "is_leaf",
    "is_meta",
    "is_cpu",
    "is_cuda",
)
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in (*_PROPERTIES, "layout", "nbytes", "itemsize", "_version")),
    *(
        getattr(Tensor, name)
        for name in ("size", "dim", "numel", "element_size", "is_floating_point", "is_complex")
    ),
    Tensor.requires_grad_,
    Tensor.requires_grad.__set__,  # type: ignore[attr-defined]
    Tensor.is_inference,
    torch._has_compatible_shallow_copy_type,
}
_CONVERSIONS = (Tensor.to, Tensor.float, Tensor.cpu)
_reading = threading.RLock()


def digest_of(tensor: Tensor) -> int:
    """It changes whenever the values of this contiguous tensor do."""
    target = host_target()
    assert target
    return zlib.crc32(checksums(tensor.data_ptr(), tensor.nbytes, target))


class Source:
    """One matrix of a mapped file."""

    def __init__(self, mapping: mmap.mmap, start: int, shape: list[int], dtype: torch.dtype) -> None:
        self._mapping, self._start = mapping, start
        self.tensor = torch.frombuffer(mapping, dtype=dtype, count=shape[0] * shape[1], offset=start).view(
            shape
        )
        self._digest: int | None = None

    def release(self) -> None:
        """Its pages no longer count as this process's memory, until they are read again."""
        if hasattr(mmap, "MADV_DONTNEED"):
            start = self._start - self._start % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, start, self._start + self.tensor.nbytes - start)

    def read(self) -> Tensor:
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


class MappedParameter(nn.Parameter):
    source: Source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _METADATA:
                return func(*args, **kwargs)
            # `model.to("cpu")` converts each parameter to itself, and assigns the result to its data.
            if func in _CONVERSIONS and func(*args, **kwargs) is args[0]:
                return args[0]
            if func == Tensor.data.__set__ and args[0] is args[1]:  # type: ignore[attr-defined]
                return None
        for operand in tree_leaves((args, kwargs)):
            read(operand)
        return func(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Any:
        return read(self).__deepcopy__(memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return read(self).__reduce_ex__(protocol)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def read(parameter: Any) -> Any:
    """If it is mapped, turn it into an ordinary parameter, in place."""
    with _reading:
        if type(parameter) is MappedParameter:
            with torch._C.DisableTorchFunction(), _disable_current_modes(), torch.inference_mode(False):
                parameter.data = parameter.source.read()
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]
            del parameter.source
    return parameter


def source_of(parameter: Tensor) -> Source | None:
    return parameter.source if type(parameter) is MappedParameter else None


def stored(parameter: Tensor) -> Tensor:
    """Its values where they lie, with no copy made. They must not be changed."""
    source = source_of(parameter)
    return source.tensor if source else parameter.detach()


def release(parameter: Tensor) -> None:
    if source := source_of(parameter):
        source.release()


def map_files(paths: list[Path]) -> tuple[dict[str, Tensor], dict[int, Source]]:
    """A state dict with a placeholder for each float matrix, and the sources by the placeholders' addresses.

    A placeholder is NaN, so that code which gets round `MappedParameter` cannot pass for right. Its strides
    overlap, so it takes no memory, and still show whether a view of it is transposed.
    """
    state, sources = {}, {}
    for path in paths:
        with safe_open(path, "pt") as checked, path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
            start = _HEADER_SIZE_BYTES + int.from_bytes(mapping[:_HEADER_SIZE_BYTES], "little")
            header = json.loads(mapping[_HEADER_SIZE_BYTES:start])
            for name in checked.keys():  # noqa: SIM118
                shape, dtype = header[name]["shape"], FLOATS.get(header[name]["dtype"])
                if dtype and len(shape) == 2 and min(shape) > 1:
                    numbers = torch.full((2 * shape[0] + shape[1],), torch.nan, dtype=torch.float32)
                    state[name] = numbers.as_strided(shape, (2, 1))
                    sources[numbers.data_ptr()] = Source(
                        mapping, start + header[name]["data_offsets"][0], shape, dtype
                    )
                else:
                    state[name] = checked.get_tensor(name).clone()
    return state, sources


def adopt(model: nn.Module, sources: dict[int, Source]) -> bool:
    """Make `model`'s placeholders mapped parameters. False if loading has copied or dropped any of them."""
    found = [parameter for parameter in model.parameters() if parameter.data_ptr() in sources]
    if len(found) != len(sources) or any(
        x.shape != sources[x.data_ptr()].tensor.shape or x.stride() != (2, 1) for x in found
    ):
        return False
    for parameter in found:
        parameter.source = sources[parameter.data_ptr()]  # type: ignore[attr-defined]
        parameter.__class__ = MappedParameter
    return True
