"""The strict device refuses what a real one would, and otherwise computes what the CPU does."""

import weakref

import numpy as np
import psutil
import pytest
import strict_device
import torch
import torch.nn.functional as F

DEVICE = strict_device.register()

MIXING = {
    "add": lambda x, host: x + host,
    "add to the host's": lambda x, host: host + x,
    "in place": lambda x, host: host.mul_(x),
    "a scalar in place": lambda x, host: host[0, 0].add_(x[0, 0]),
    "out": lambda x, host: torch.neg(x, out=host),
    "one element": lambda x, host: x * host[0, :1],
    "matmul": lambda x, host: x @ host,
    "cat": lambda x, host: torch.cat([x, host]),
    "stack of scalars": lambda x, host: torch.stack([x[0, 0], host[0, 0]]),
    "where": lambda x, host: torch.where(host > 0, x, x),
    "masked_fill": lambda x, host: x.masked_fill(host > 0, 0),
    "gather": lambda x, host: x.gather(0, host.long() * 0),
    "index_select": lambda x, host: x.index_select(0, host[0].long() * 0),
    "embedding": lambda x, host: F.embedding(host.long() * 0, x),
    "the host's by its indices": lambda x, host: host[x.long() * 0],
    "values by indices": lambda x, host: x.index_put_((torch.arange(3),), host),
    "equal": torch.equal,
    "solve": lambda x, host: torch.linalg.solve_triangular(x, host, upper=True),
}
ALLOWED = {
    "a scalar": lambda x: x * torch.tensor(2.0) + torch.tensor(1.0, dtype=torch.float64),
    "a scalar to fill with": lambda x: x.masked_fill(x > 0, torch.tensor(2.0)),
    "a number": lambda x: (x % 2).long() % 2,
    "indices": lambda x: x[torch.tensor([2, 0])],
    "a mask as an index": lambda x: x[:, torch.tensor([True, False, True])],
    "a copy": lambda x: x.copy_(torch.eye(3, dtype=torch.float64)),
    "writing to a view": lambda x: (x.T[1:].mul_(2), x)[1],
    "a result that is resized": lambda x: torch.cat([x, x], out=x.new_empty(0)),
    "conjugates": lambda x: (x * 1j).mH @ (x + 2j),
    "several results": lambda x: x.sort(1).indices,
    "a gradient": lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x)[0],
}
DOUBLES = {
    "zeros": lambda x: torch.zeros(2, dtype=torch.float64, device=DEVICE),
    "upload": lambda x: torch.from_numpy(np.ones(2)).to(DEVICE),
    "tensor": lambda x: torch.tensor(np.ones(2), device=DEVICE),
    "double": torch.Tensor.double,
    "complex": lambda x: x.to(torch.complex128),
    "sum": lambda x: x.sum(dtype=torch.float64),
    "promotion": lambda x: x.long().mul(torch.tensor(0.5, dtype=torch.float64)),
}


@pytest.mark.parametrize("name", MIXING)
def test_an_op_may_not_mix_it_with_the_host(name):
    x = torch.randn(3, 3)
    MIXING[name](x.clone(), x.clone())
    with pytest.raises(RuntimeError, match=r"on the cpu|same device"):
        MIXING[name](x.to(DEVICE), x)


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_gives_the_cpu_s_values(name):
    x = torch.randn(3, 3)
    found = ALLOWED[name](x.to(DEVICE))
    assert type(found) is torch.Tensor and found.device == DEVICE
    assert torch.equal(found.cpu(), ALLOWED[name](x))


@pytest.mark.parametrize("name", DOUBLES)
def test_it_has_no_double_precision(name):
    with pytest.raises(TypeError, match=r"has no torch\.(float64|complex128)"):
        DOUBLES[name](torch.ones(2, device=DEVICE))


@pytest.mark.parametrize("view", [torch.Tensor.numpy, np.asarray])
def test_it_has_no_numpy_view(view):
    with pytest.raises(TypeError, match="convert strict:0 device type tensor to numpy"):
        view(torch.ones(2, device=DEVICE))


def test_a_generator_of_the_host_s_is_refused():
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(2, device=DEVICE, generator=torch.Generator())


def test_its_memory_is_its_own_and_is_freed():
    host = torch.zeros(4)
    x = host.to(DEVICE)
    host += 1
    x.cpu().add_(2)
    assert x.tolist() == [0] * 4 and x[1:].data_ptr() == x.data_ptr() + 4
    memory, view = weakref.ref(x.untyped_storage().host), x[1:]
    del x
    assert view.tolist() == [0] * 3
    del view
    assert memory() is None


@pytest.mark.skipif(not psutil.LINUX, reason="it reads Linux's list of mappings")
def test_no_cpu_kernel_could_read_its_addresses():
    spans = [[int(end, 16) for end in x.addr.split("-")] for x in psutil.Process().memory_maps(False)]

    def is_mapped(x):
        return any(start <= x.data_ptr() < stop for start, stop in spans)

    assert is_mapped(torch.ones(4)) and not is_mapped(torch.ones(4, device=DEVICE))
