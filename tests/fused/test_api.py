"""What `fuse` does around the kernels: fallbacks, errors, Python's semantics, packing and compiling."""

import gc
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fusing import arguments, assert_agrees, attention, check, leaky, mlp
from support import run_python

from twinyoke.fused import FusionError, FusionWarning, fuse, packing, running
from twinyoke.kernels.cpu.codegen import jit


@pytest.fixture
def launches(monkeypatch):
    """The operator of each CPU kernel that has run."""
    seen, run = [], running.run_on_cpu

    def noting(launch, *rest):
        seen.append(str(launch.operator))
        run(launch, *rest)

    monkeypatch.setattr(running, "run_on_cpu", noting)
    return seen


def with_cumsum(a, b):
    return (a @ b).relu().cumsum(-1) * 2


def test_an_op_with_no_kernel_is_named_and_the_rest_stays_fused():
    a, b = torch.randn(2, 9, 9)
    with pytest.warns(FusionWarning, match="with_cumsum runs cumsum in torch") as caught:
        assert_agrees(fuse(with_cumsum)(a, b), with_cumsum(a, b))
    assert [warning.filename for warning in caught] == [__file__]
    explanation = fuse(with_cumsum).explain(a, b)
    assert list(explanation.in_torch) == ["cumsum"] and len(explanation.kernels) == 2
    with pytest.raises(FusionError, match="cannot fuse cumsum"):
        fuse(strict=True)(with_cumsum)(a, b)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda a: (a @ a).softmax(0), "last dimension"),
        (lambda a: a.cfloat() @ a.cfloat(), "complex64"),
        (lambda a: a.long() @ a.long(), "only floats"),
        (lambda a: a.to_sparse() @ a, "dense"),
        (lambda a: (a @ a).max(-1).indices, "indices"),
        (lambda a: a @ a if (a @ a).sum() > 0 else -a, "sum"),
    ],
)
def test_each_fallback_gives_its_cause_and_torchs_result(function, cause):
    a = torch.randn(9, 9) * 3
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_agrees(fuse(function)(a), function(a))
    assert any(cause in str(warning.message) for warning in caught)


def test_autocast_and_torch_func_run_in_torch():
    args = arguments(leaky, (5,), 6, 7)
    with torch.autocast("cpu"), pytest.warns(FusionWarning, match="autocast"):
        assert torch.equal(fuse(leaky)(*args), leaky(*args))
    with pytest.warns(FusionWarning, match="torch.func"):
        assert_agrees(torch.func.jacrev(fuse(leaky))(*args), torch.func.jacrev(leaky)(*args))


@pytest.mark.parametrize(
    "function",
    [
        lambda a: (a @ a.T).relu() @ a.T,
        lambda a: a @ a.T + a,
        lambda a: F.linear(a.exp(), a, a[0]),
        lambda a: a.exp() @ a.T.double(),
        lambda a: F.layer_norm(a @ a.T, (5,)),
        lambda a: (a @ a.T).softmax(2),
        lambda a: (a @ a.T).masked_fill(a[:, :4], 0),
        lambda a: (a @ a.T).view(3, 3),
        lambda a: a.int().clamp(max=2**40),
        lambda a: torch.bmm(a + 1, a.T),
        lambda a: (a + 1).add_(a.expand(2, -1, -1)),
    ],
)
@pytest.mark.parametrize("strict", [True, False])
def test_a_misfit_raises_torchs_error_before_any_kernel(function, strict, launches):
    a = torch.randn(4, 5)
    with pytest.raises((RuntimeError, IndexError)) as expected:
        function(a)
    with pytest.raises(expected.type) as raised:
        fuse(function, strict=strict)(a)
    assert str(raised.value) == str(expected.value) and not launches


def test_closures_branches_keywords_and_containers_mean_what_they_do_in_python():
    settings = {"scale": 2.0}

    def function(a, *, weights):
        x = a @ weights["b"] * settings["scale"]
        return {"x": x.relu() if a.shape[0] > 4 else x, "rows": len(a)}

    fused, b = fuse(function, strict=True), torch.randn(6, 7)
    for rows, settings["scale"] in ((3, 2.0), (8, -0.5)):
        a = torch.randn(rows, 6)
        result = fused(a, weights={"b": b})
        assert result["rows"] == rows
        assert_agrees(result["x"], function(a, weights={"b": b})["x"])


def test_modules_methods_and_nested_functions():
    class Model(torch.nn.Sequential):
        @fuse(strict=True)
        def forward(self, x):
            return fuse(super().forward)(x) + x

    model, x = Model(torch.nn.LayerNorm(6), torch.nn.Linear(6, 6), torch.nn.ReLU(True)), torch.randn(5, 6)
    stock = torch.nn.Sequential(*model)
    check(stock, x)
    assert_agrees(model(x), stock(x) + x)


def test_changes_in_place_keep_their_order():
    def function(a, b):
        x = a @ b
        y = x * 2
        x += 1
        x.relu_()
        a.zero_()
        view = y.T
        view[0] = 5
        return x, y, a + 1

    a, b = torch.randn(2, 8, 8)
    with pytest.warns(FusionWarning, match="zero_"):
        assert_agrees(fuse(function)(a.clone(), b), function(a.clone(), b))


def test_a_result_that_is_kept_elsewhere_has_its_value():
    kept, a = [], torch.randn(5, 5)
    fuse(lambda a: kept.append(a @ a))(a)
    expected = a @ a
    a.zero_()
    assert_agrees(kept[0], expected)


def test_a_custom_autograd_function_keeps_its_gradient():
    class Reversed(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    def function(a):
        return Reversed.apply(a @ a).tanh()

    a = torch.randn(5, 5, requires_grad=True)
    with pytest.warns(FusionWarning) as caught:
        result = fuse(function)(a)
    assert any("custom autograd" in str(warning.message) for warning in caught)
    assert_agrees(torch.autograd.grad(result.sum(), a), torch.autograd.grad(function(a).sum(), a))


def test_gradients_of_gradients():
    args = [x.requires_grad_() for x in arguments(mlp, (3,), 4, 3, torch.float64)]
    assert torch.autograd.gradcheck(fuse(mlp), args) and torch.autograd.gradgradcheck(fuse(mlp), args)


@pytest.mark.parametrize(
    "change",
    [
        lambda b: b.mul_(2),
        lambda b: b.data[3, 5].add_(1),
        lambda b: b.numpy().__setitem__((-1, -1), 7),
        lambda b: b.copy_(b.flip(0)),
        lambda b: b.neg_(),
    ],
)
def test_a_weight_is_packed_once_and_again_when_it_changes(change, launches):
    fused, (a, b, bias) = fuse(leaky), arguments(leaky, (9,), 64, 48)
    for _ in range(3):
        fused(a, b, bias)
    assert launches.count("copy") == 1
    change(b)
    assert_agrees(fused(a, b, bias), leaky(a, b, bias))
    assert launches.count("copy") == 2


def test_a_linear_weight_needs_no_copy_and_a_copy_dies_with_its_weight(launches):
    a, b = torch.randn(2, 9, 9)
    fuse(F.linear)(a, b)
    assert "copy" not in launches
    gc.collect()
    before, weight = len(packing._kept), torch.randn(9, 9)
    fuse(torch.matmul)(a, weight)
    assert len(packing._kept) == before + 1
    del weight
    gc.collect()
    assert len(packing._kept) == before


def test_other_sizes_and_numbers_compile_nothing():
    fused = fuse(lambda scale, *args: mlp(*args) * scale)
    fused(2.0, *arguments(mlp, (40,), 16, 24))
    before = jit.load.cache_info().misses
    for lead, k, n in [((1,), 16, 24), ((700,), 16, 24), ((3, 5), 9, 100)]:
        fused(0.3 * k, *arguments(mlp, lead, k, n))
    assert jit.load.cache_info().misses == before


def test_explain_runs_nothing_and_counts_the_bytes(launches):
    explanation = fuse(leaky).explain(*arguments(leaky, (512,), 64, 256))
    (kernel,) = explanation.kernels
    assert kernel.stages[-1] == "matmul 64 -> 256; vector add, leaky_relu; written out"
    assert kernel.bytes_saved == 4 * 512 * 256 * 4  # Two intermediates, each written and read.
    assert 0 < kernel.predicted_seconds < 1 and not launches
    assert f"{kernel.tiles.rows} rows" in str(explanation) and "predicted time" in str(explanation)


def test_threads_can_share_a_function():
    fused, cases = fuse(leaky, strict=True), [arguments(leaky, (rows,), 30, 40) for rows in range(60, 72)]
    with ThreadPoolExecutor(4) as pool:
        for args, result in zip(cases, pool.map(lambda args: fused(*args), cases), strict=True):
            assert_agrees(result, leaky(*args))


def test_torch_compile_sees_the_plain_function():
    args = arguments(attention, (9,), 4, 9)
    assert_agrees(torch.compile(fuse(attention), backend="eager", fullgraph=True)(*args), attention(*args))


def test_attention_and_its_gradients_take_linear_memory_and_no_compiler(tmp_path):
    program = """
        import resource, torch
        from fusing import attention, fuse
        def peak_after(tokens):
            q, k, v = (torch.randn(tokens, 4, requires_grad=True) for _ in range(3))
            fuse(attention, strict=True)(q, k, v).sum().backward()
            return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        before = peak_after(3000)
        assert peak_after(12_000) - before < 12_000**2 * 4 / 3
    """
    empty = {"PATH": str(tmp_path), "TWINYOKE_CACHE": str(tmp_path)}
    run_python(program, cwd=Path(__file__).parents[1], env=os.environ | empty)
