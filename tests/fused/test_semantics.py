"""A fused function's ops run later than eager torch's. Nothing that a user does in between may show it."""

import copy
import itertools
import pickle
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fusing import UNARY, assert_agrees, check, leaky
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from twinyoke.fused import FusionError, FusionWarning, fuse, running

pytestmark = pytest.mark.filterwarnings("ignore::twinyoke.fused.FusionWarning")


SCRIPT = torch.jit.CompilationUnit("""
def clear(x):
    x.zero_()

def sine(x):
    return x.sin()
""")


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


def with_operand_changed_by_a_script(a, b):
    x = a.sin()
    y = x + b
    SCRIPT.clear(x)
    return y


def with_inference_mode(a, b):
    y = a @ b
    with torch.inference_mode():
        y.cumsum(0)
    return y.mul_(2)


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
        with_operand_changed_by_a_script,
        with_inference_mode,
        lambda a, b: SCRIPT.sine(a @ b),
        lambda a, b: SCRIPT.sine(a @ b) * 2,
        lambda a, b: torch.func.grad(lambda x: (x * x * b).sum())(a @ b),
        lambda a, b: (a.T * 2).std(-1) + (b.T + a).var(-1, correction=2),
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
        lambda b: b.set_(torch.zeros(8, 8)),
        lambda b: b.set_(),
        lambda b: torch.utils.swap_tensors(b, torch.randn(8, 8)),
        lambda b: SCRIPT.clear(b),
        lambda b: SCRIPT.clear(b[2:]),
        lambda b: torch.ops.aten._native_batch_norm_legit(b + 1, None, None, b[0], b[1], True, 0.5, 0.1),
        lambda b: torch.batch_norm(torch.ones(4, 8), None, None, b[0], b[1], True, 0.5, 0.1, False),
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


@pytest.mark.parametrize("requires_grad", [True, False])
def test_swapped_tensors_are_read_as_they_were_at_each_use(requires_grad):
    def function(x, y):
        before = x * 2
        torch.utils.swap_tensors(x, y)
        return before, x * 3

    x, y = torch.randn(2, 8, 8)
    result = fuse(function)(*(z.clone().requires_grad_(requires_grad) for z in (x, y)))
    assert_agrees(result, (x * 2, y * 3))


def test_swapping_a_fused_result_is_an_error():
    with pytest.raises(RuntimeError, match="Cannot swap"):
        fuse(lambda x: torch.utils.swap_tensors(x, x * 2))(torch.ones(8, 8))


def test_an_operand_can_change_through_another_storage():
    array = np.ones((8, 8), np.float32)
    whole, part = torch.from_numpy(array), torch.from_numpy(array[1:])
    assert_agrees(fuse(lambda: (whole * 2, part.zero_())[0])(), torch.full((8, 8), 2.0))


def test_backward_leaves_what_was_made_from_a_gradient():
    def function(x):
        before = x.grad * 2
        x.sum().backward()
        return before

    x = torch.ones(8, 8, requires_grad=True)
    x.grad = torch.ones(8, 8)
    assert_agrees(fuse(function)(x), torch.full((8, 8), 2.0))


def with_dual_level(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda function, x: torch.func.grad(lambda x: function(x).sum())(x),
        lambda function, x: torch.func.vmap(function)(x),
        lambda function, x: torch.func.vmap(lambda x: function(x.add_(1)))(x),
        lambda function, x: torch.func.jvp(function, (x,), (x + 1,))[1],
        lambda function, x: torch.func.vjp(function, x)[1](x + 1)[0],
        lambda function, x: torch.func.hessian(lambda x: function(x).sum())(x[0]),
        with_dual_level,
    ],
)
def test_a_transform_inside_the_function_runs_in_torch_and_says_so(transform):
    def function(a, b):
        x, weight = a * 2, b / 4
        earlier = x + 1
        return transform(lambda x: (x @ weight.T).tanh(), x) + earlier

    a, b = torch.randn(2, 8, 8)
    with pytest.warns(FusionWarning, match="torch.func or forward mode"):
        assert_agrees(fuse(function)(a, b), function(a, b))


def test_contiguous_copies_and_view_works_where_they_do_in_eager():
    def function(x):
        a = x.T * 2
        copied, reshaped = a.contiguous(), a.reshape(-1)
        copied += 1
        reshaped += 2
        return a, copied, reshaped, (x.T * 2).T.view(-1)

    x = torch.randn(20, 35)
    assert_agrees(fuse(function)(x), function(x))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        fuse(lambda x: (x.T * 2).view(-1))(x)


STRIDED = [
    *UNARY,
    F.logsigmoid, F.gelu, F.selu, F.hardsigmoid, torch.tril, torch.clone, torch.zeros_like, torch.logical_not,
    lambda x: x**2,
    lambda x: x.to(torch.float16),
    lambda x: x.new_ones(x.shape),
    lambda x: x.masked_fill(x > 0, 1.0),
    lambda x: torch.where(x[0] > 0, x.contiguous(), x),
    lambda x: x[..., :1] + x[:1],
    lambda x: x.sum(-1),
    lambda x: x.std(-1, keepdim=True),
    lambda x: x.norm(dim=-1),
    lambda x: x.logsumexp(-1),
    lambda x: x.max(-1).values,
    lambda x: x.max(-1).indices,
    lambda x: F.normalize(x, dim=-1),
    lambda x: x @ x.mT,
    lambda x: x[0, 0] @ x.mT,
    lambda x: x @ x[0, 0, 0],
    lambda x: x[0, 0, 0] @ x.mT,
    lambda x: F.linear(x, x[0, 0], x[0, 0, :, 0]),
    lambda x: torch.einsum("bhik,bhjk->bhij", x, x[:1]),
]  # fmt: skip


@pytest.mark.filterwarnings("ignore:std")  # Of one element.
@pytest.mark.parametrize("function", STRIDED)
def test_every_op_has_eagers_strides(function):
    def strides(x):
        y = function(x)
        return [stride for size, stride in zip(y.shape, y.stride(), strict=True) if size > 1]

    for order in itertools.permutations(range(4)):
        x = torch.randn(2, 3, 4, 5).permute(order)
        for layout in (x, x[:, :1], x[..., ::2], x[:1].expand_as(x)):
            assert fuse(strides, strict=True)(layout) == strides(layout), layout.stride()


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


@pytest.mark.filterwarnings("error:Dynamo")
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
