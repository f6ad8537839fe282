"""A fused function's ops run later than eager torch's. Nothing that a user does in between may show it."""

import copy
import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusing import assert_agrees, check, leaky
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from twinyoke.fused import FusionError, FusionWarning, fuse, running

pytestmark = pytest.mark.filterwarnings("ignore::twinyoke.fused.FusionWarning")


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, gradient: -gradient)


class Unread(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: torch.zeros(()))
    backward = staticmethod(lambda ctx, gradient: torch.ones(8, 8))


def with_hook(a, b):
    h = a @ b
    y = h.tanh()
    h.register_hook(lambda gradient: gradient * 3)
    return y


def with_inner_gradient(a, b):
    x = a * 2
    y = (x @ b).tanh()
    return torch.autograd.grad(y, x, a.detach(), create_graph=True)[0]


def with_changed_operand(a, b):
    x = a.sin()
    y = x + b
    x.zero_()
    return y


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: checkpoint(lambda x: x.exp().sin(), a, use_reentrant=False) @ b,
        lambda a, b: checkpoint(lambda x: (x @ b).tanh().sin(), (a @ b).tanh(), use_reentrant=False) * 2,
        lambda a, b: checkpoint(lambda x: x.tanh(), a @ b, use_reentrant=False) * 2,
        lambda a, b: Reversed.apply(a @ b).tanh(),
        lambda a, b: (a * 0 + b.round()).max(-1).values,
        lambda a, b: (a.round().detach() + a - a.detach() + b * 0).min(-1).values,
        with_hook,
        with_inner_gradient,
        with_changed_operand,
    ],
)
def test_gradients_are_eagers(function):
    args = [torch.randn(8, 8, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    result, expected = (
        torch.autograd.grad(variant(*args).sum(), args) for variant in (fuse(function), function)
    )
    assert_agrees(result, expected)


def test_a_gradient_that_cannot_be_passed_on_is_an_error():
    a = torch.randn(8, 8, requires_grad=True)
    with pytest.raises(RuntimeError, match="custom autograd function"):
        fuse(lambda a: Unread.apply(a @ a) + a.sum())(a).backward()


def test_results_of_one_kernel_have_graphs_of_their_own():
    def function(a, u, v):
        return (h := a @ u), a @ v, h.tanh()

    a, u, v = (torch.randn(8, 8, requires_grad=True) for _ in range(3))
    assert len(fuse(function).explain(a, u, v).kernels) == 1
    h, q, y = fuse(function)(a, u, v)
    h.retain_grad()
    y.sum().backward()
    assert v.grad is None
    assert_agrees(h.grad, 1 - y.detach() ** 2)
    q.sum().backward()
    assert_agrees(v.grad, a.detach().T @ torch.ones(8, 8))


def test_a_result_inside_any_object_is_a_plain_tensor():
    a = torch.randn(5, 5, requires_grad=True)
    y = fuse(lambda a: types.SimpleNamespace(y=a @ a))(a).y
    assert_agrees(y, a @ a)
    assert_agrees(torch.autograd.grad(Reversed.apply(y).sum(), a), torch.autograd.grad(-(a @ a).sum(), a))


def test_what_was_stored_is_computed_after_an_exception_and_after_explain():
    def function(a, stop):
        kept.append(a @ a)
        if stop:
            raise StopIteration
        return kept[-1].relu()

    kept, a = [], torch.randn(5, 5)
    with pytest.raises(StopIteration):
        fuse(function)(a, True)
    assert len(fuse(function).explain(a, False).kernels) == 1
    expected = a @ a
    a.zero_()
    assert_agrees(kept, [expected, expected])


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.numpy().fill(0),
        lambda b: np.asarray(b).fill(0),
        lambda b: b.untyped_storage().resize_(0),
        lambda b: b[1:].zero_(),
        lambda b: setattr(b, "data", b.flip(0)),
        lambda b: F.embedding(torch.arange(8), b, max_norm=0.1),
        lambda b: F.batch_norm(torch.ones(4, 8), b[0], b[1], training=True),
    ],
)
def test_an_operand_can_change_after_its_use(change):
    def function(a, b):
        y = a @ b
        change(b)
        return y

    a, b = torch.randn(2, 8, 8)
    assert_agrees(fuse(function)(a, b.clone()), a @ b)


def test_a_shape_that_changes_in_place_leaves_views_alone():
    def function(a, b):
        y = a @ b
        same, transposed = y.view(y.shape), y.T
        same.unsqueeze_(0)
        y.t_()
        return y, same, transposed

    args = torch.randn(3, 4), torch.randn(4, 5)
    assert_agrees(fuse(function)(*args), function(*args))


def test_an_operand_that_was_freed_unseen_is_an_error():
    a = torch.randn(8, 8)
    storage = a.untyped_storage()
    with pytest.raises(RuntimeError, match="has been freed"):
        fuse(lambda a: [a @ a, storage.resize_(0)])(a)


def test_a_change_in_place_writes_no_scores_out(monkeypatch):
    def function(x, w):
        scores = (x @ w) @ x.T + x.new_full((90, 90), -1e9).triu(1)
        weights = scores.softmax(-1)
        x += weights @ x
        return x

    sizes, run = [], running.run_on_cpu
    monkeypatch.setattr(running, "run_on_cpu", lambda *args: sizes.extend(args[0].shapes) or run(*args))
    x, w = torch.randn(90, 4), torch.randn(4, 4)
    assert_agrees(fuse(function)(x.clone(), w), function(x.clone(), w))
    assert sizes and (90, 90) not in sizes


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (a @ a).cpu().to(a.device, non_blocking=True) * np.float32(2),
        lambda a: a @ a + torch.ones_like(a, device=a.device) + a.new_ones(8) + a.new_zeros((1, 8)),
        lambda a: a @ a + (a @ a).new_ones(3, 8, 8).mean(-1, keepdim=True)[0] + a.new_ones(()),
        lambda a: torch.linalg.norm(a @ a, dim=-1) + torch.linalg.vector_norm(a, dim=-1),
        lambda a: F.softplus(a.abs() * 0 + 3e38, beta=2),
    ],
)
def test_everyday_spellings_fuse(function):
    check(function, torch.randn(8, 8), kernels=None)


def test_a_dispatch_mode_sees_every_op():
    a, b = torch.randn(2, 8, 8)
    with pytest.warns(FusionWarning, match="dispatch mode"):
        graph = make_fx(lambda a: fuse(leaky)(a, a, a[0]))(a)
    assert_agrees(graph(b), leaky(b, b, b[0]))


def test_a_compiled_function_can_be_called(capfd):
    inner, a = torch.compile(lambda x: (x @ x).tanh(), backend="eager"), torch.randn(8, 8)
    assert_agrees(fuse(lambda a: inner(a * 2) + a)(a), inner(a * 2) + a)
    assert "Traceback" not in capfd.readouterr().err


def test_an_inner_function_stays_strict():
    inner = fuse(lambda a: a.cumsum(-1), strict=True)
    with pytest.raises(FusionError, match="cumsum"):
        fuse(lambda a: inner(a @ a))(torch.randn(8, 8))


@fuse
def squared(a):
    return a @ a


class Layer(torch.nn.Linear):
    @fuse
    def forward(self, x):
        return super().forward(x).relu()


def test_a_fused_function_binds_copies_and_pickles():
    x, layer = torch.randn(8, 8), torch.nn.Linear(8, 8)
    assert len(Layer(8, 8).forward.explain(x).kernels) == 1
    assert pickle.loads(pickle.dumps(squared)) is squared
    assert_agrees(pickle.loads(pickle.dumps(fuse(layer)))(x), layer(x))
    expected, layer.forward = layer(x), fuse(layer.forward)
    twin = copy.deepcopy(layer)
    layer.weight.data.zero_()
    assert_agrees(twin(x), expected)
