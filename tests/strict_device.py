"""A torch device named "strict", which refuses what CUDA or mps would refuse, and computes on the CPU.

- An op may not mix its tensors with the host's, apart from copies, scalars and indices, as on CUDA.
- It has no float64 and no complex128, as mps has none.
- Its tensors have no NumPy view, and reading from their addresses is a segmentation fault.
- It has only what torch asks of every backend: no autocast, no generators and no memory statistics.

Its tensors are plain `torch.Tensor`s, so code cannot tell them from a real device's by their class. Each
storage keeps a host storage, and an op runs its CPU kernel on host tensors of the same layout over those.

A Python exception in a backward pass aborts the process, as torch then calls the Python device guard.

`register` cannot be undone, and makes this torch's current accelerator. So only the processes that
`strict/test_strict.py` starts may call it.
"""

import functools
from numbers import Number

import torch
from torch import Tensor
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "strict"
LACKS = {torch.float64, torch.complex128}
_UNMAPPED = 1 << 55
"""Added to the host's address. No process has memory there."""
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_LAYOUT_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "set_"}
_LAYOUT_ONLY |= {"is_set_to"}
"""Their CPU kernels touch no element, so they serve any device."""
_GENERIC = ("copy_", "convolution", "convolution_backward")
"""They have one kernel for all devices, which would ask this one for ops that the CPU lacks."""
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKE_A_SCALAR = {"fill_", "masked_fill_", "index_fill_", *_INDEXING}
"""Besides elementwise ops, these take a host tensor with no dimensions as their value."""


@functools.cache
def register():
    _setup_privateuseone_for_python_backend(NAME)
    # Autograd's thread for the device would call the Python device guard while the interpreter exits.
    torch.autograd.set_multithreading_enabled(False)
    register.library = library = torch.library.Library("aten", "IMPL")  # Its kernels last as long as it does.
    with_cpu_kernels = torch._C._dispatch_get_registrations_for_dispatch_key("CPU")
    names = [name.removeprefix("aten::") for name in with_cpu_kernels if name.startswith("aten::")]
    for name in {*names, *_GENERIC}:
        library.impl(name, functools.partial(_kernel, name), "PrivateUse1")
    torch.UntypedStorage.clone = functools.partialmethod(_clone_storage, torch.UntypedStorage.clone)
    return torch.device(NAME, 0)


def _clone_storage(storage, clone):
    """For `copy.deepcopy`. torch would ask the device's allocator, which only C++ can register."""
    return _storage_over(storage.host.clone()) if storage.device.type == NAME else clone(storage)


@functools.cache
def _op(name):
    packet, _, overload = name.partition(".")
    return packet, getattr(getattr(torch.ops.aten, packet), overload or "default")


def _kernel(name, /, *args, **kwargs):
    packet, op = _op(name)
    if packet in _LAYOUT_ONLY:
        return op.redispatch(_CPU, *args, **kwargs)
    if packet != "copy_":
        _refuse_host_operands(packet, op, args, kwargs)
    if not torch._C._should_allow_numbers_as_tensors(packet):
        args = _numbers_as_tensors(op, args)
    originals = {}
    host_args, host_kwargs = (
        _on_host(args, originals),
        {key: _on_host(x, originals) for key, x in kwargs.items()},
    )
    if packet == "histc":  # transformers counts on CUDA's, which takes integers.
        result = op(host_args[0].float(), *host_args[1:], **host_kwargs).to(args[0].dtype)
    else:
        result = op(*host_args, **host_kwargs)
    return args[0] if packet == "copy_" else _on_device(result, originals)


def _numbers_as_tensors(op, args):
    """torch passes the 2 of `x % 2` as a tensor. Python is given a number, which few ops take back."""
    return [
        torch.tensor(x, dtype=torch.result_type(next(filter(torch.is_tensor, args)), x), device="cpu")
        if isinstance(x, Number) and isinstance(formal.type, torch.TensorType)
        else x
        for x, formal in zip(args, op._schema.arguments, strict=False)
    ]


def _on_host(x, originals):
    """An argument for the CPU's kernel. `originals` gets each of the device's tensors, by its twin's id."""
    if isinstance(x, list | tuple):
        return [_on_host(item, originals) for item in x]
    if isinstance(x, Tensor) and not x.is_cpu:
        originals[id(twin := _host_twin(x))] = x
        return twin
    return torch.device("cpu") if isinstance(x, torch.device) else x


def _on_device(x, originals):
    """A result of the CPU's kernel: a new tensor, or an argument that it wrote to and may have resized."""
    if isinstance(x, list | tuple):
        return type(x)(_on_device(item, originals) for item in x)
    if not isinstance(x, Tensor):
        return x
    if (original := originals.get(id(x))) is None:
        return _placed(torch._C._acc.create_empty_tensor((0,), x.dtype), x)
    return original if (original.shape, original.stride()) == (x.shape, x.stride()) else _placed(original, x)


def _refuse_host_operands(packet, op, args, kwargs):
    for place, formal in enumerate(op._schema.arguments):
        given = args[place] if place < len(args) else kwargs.get(formal.name)
        if isinstance(given, torch.Generator):
            raise RuntimeError(f"{op} expected a generator on {NAME}, but found one on {given.device}")
        if packet in _INDEXING and formal.name == "indices":
            continue
        is_written = formal.alias_info and formal.alias_info.is_write
        takes_scalar = torch.Tag.pointwise in op.tags or (packet in _TAKE_A_SCALAR and place > 0)
        for x in given if isinstance(given, list | tuple) else [given]:
            if isinstance(x, Tensor) and x.is_cpu and (x.ndim or is_written or not takes_scalar):
                raise RuntimeError(
                    f"{op} expected all tensors on {NAME}, but its {formal.name}, of shape "
                    f"{list(x.shape)}, is on the cpu"
                )


def _refuse_dtype(x):
    if x.dtype in LACKS:
        raise TypeError(f"the device {NAME} has no {x.dtype}")


def _host_twin(x):
    """A host tensor over the memory of the device's tensor `x`."""
    _refuse_dtype(x)
    twin = torch.empty(0, dtype=x.dtype, device="cpu")
    twin.set_(x.untyped_storage().host, x.storage_offset(), x.shape, x.stride())
    torch._C._set_conj(twin, x.is_conj())
    torch._C._set_neg(twin, x.is_neg())
    return twin


def _storage_over(host):
    storage = torch._C._construct_storage_from_data_pointer(
        host.data_ptr() + _UNMAPPED, torch.device(NAME, 0), host.nbytes()
    )
    storage.host = host
    return storage


def _placed(x, twin):
    """Give the device's tensor `x` the memory and the layout of the host tensor `twin`."""
    _refuse_dtype(twin)
    storage = _storage_over(twin.untyped_storage())
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(
        _CPU, x, storage, twin.storage_offset(), twin.shape, twin.stride()
    )
    return x
