"""Fused results against eager torch, on each set of kernels."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from fusing import PATTERNS, arguments, assert_agrees, attention, check, leaky, mlp, random_expression

from twinyoke.fused import costs, fuse
from twinyoke.fused.tiling import TileSizes

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", PATTERNS)
def test_each_pattern_is_one_kernel(function, dtype):
    for lead, k, n in [((1,), 5, 3), ((63,), 61, 131), ((2, 3, 33), 32, 64), ((130,), 17, 2)]:
        check(function, *arguments(function, lead, k, n, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("seed", range(30))
def test_random_expressions(seed, dtype):
    function, args = random_expression(seed + (1000 if dtype == torch.bfloat16 else 0), dtype)
    # The norm of a constant row is 0, where torch leaves the rounding of values near 1.
    check(function, *args, kernels=None, least=0.1)


@pytest.mark.parametrize("function", PATTERNS)
def test_float16(function):
    check(function, *arguments(function, (2, 19), 21, 35, torch.float16))


@pytest.mark.parametrize("function", PATTERNS)
def test_float64(function, kernels):
    args = arguments(function, (2, 19), 21, 35, torch.float64)
    if kernels == "host":
        check(function, *args)
    else:
        with pytest.warns(UserWarning, match="no float64"):
            assert_agrees(fuse(function)(*args), function(*args))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "tiles", [TileSizes(32, 16, 32, 1), TileSizes(96, 48, 64, 3), TileSizes(256, 384, 1024, 2)]
)
def test_any_tiles_give_the_same(tiles, dtype, monkeypatch, kernels):
    if kernels == "triton":
        pytest.skip("its tiles come from a table")
    monkeypatch.setattr(
        costs, "host_tiles", lambda operator, *_: tiles if operator.divides else tiles._replace(parts=1)
    )
    for function in PATTERNS:
        check(function, *arguments(function, (2, 101), 135, 203, dtype))


SPECIAL = [
    0.0,
    1e-30,
    1e-6,
    0.24,
    0.49,
    0.5,
    1.0,
    1.5,
    2.5,
    3.0,
    6.0,
    19.0,
    21.0,
    80.0,
    88.7,
    89.0,
    200.0,
    1e30,
]
FUNCTIONS = {
    "primitives": [torch.exp, torch.expm1, torch.log, torch.log1p, torch.tanh, torch.sigmoid, torch.erf],
    "roots": [torch.sqrt, torch.rsqrt, torch.reciprocal, torch.floor, torch.ceil, torch.round, torch.neg],
    "powers": [lambda x, power=power: x**power for power in (1, 2, 3, 5, -1, -2, 0.5, -0.5, 1.7, -0.3)],
    "bent": [F.relu, F.relu6, F.leaky_relu, F.hardtanh, F.hardsigmoid, F.hardswish, lambda x: x.clamp(-1, 3)],
    "smooth": [F.silu, F.elu, F.selu, F.celu, F.softplus, F.mish, F.logsigmoid, F.softsign],
}  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("group", FUNCTIONS)
def test_functions_over_their_whole_range(group, dtype, kernels):
    if dtype == torch.float64 and kernels == "triton":
        pytest.skip("they have no float64")
    x = torch.tensor([*SPECIAL, math.inf, math.nan, *(torch.rand(300) * 30).tolist()], dtype=dtype)
    x = torch.stack([x, -x])
    functions = [
        function for function in FUNCTIONS[group] if dtype == torch.float32 or function is not torch.erf
    ]
    results = fuse(lambda x: [function(x) for function in functions], strict=True)(x)
    for function, result in zip(functions, results, strict=True):
        # A power is exp(y log x), which multiplies the logarithm's rounding by up to 100.
        ulps = 200 if group == "powers" else 30
        tolerances = {
            "rtol": ulps * torch.finfo(dtype).eps,
            "atol": 1e-36 if dtype == torch.float32 else 1e-300,
        }
        torch.testing.assert_close(result, function(x), equal_nan=True, **tolerances)


def test_gelu():
    x = torch.linspace(-9, 9, 400).view(2, 200)
    check(lambda x: (F.gelu(x), F.gelu(x, approximate="tanh")), x, slack=0.02)


@pytest.mark.parametrize("keepdim", [True, False])
def test_reductions(keepdim):
    def function(a, b):
        x = a @ b
        reductions = (
            torch.sum,
            torch.mean,
            torch.amax,
            torch.amin,
            torch.var,
            torch.std,
            torch.logsumexp,
            torch.norm,
        )
        return [reduce(x, dim=-1, keepdim=keepdim) for reduce in reductions] + [x.max(-1, keepdim).values]

    a = torch.randn(2, 21, 9)
    a[0, 3, 1], a[1, 2, 0] = math.nan, math.inf
    check(function, a, torch.randn(9, 70))


@pytest.mark.parametrize(
    ("scale", "shift"), [(1, 1e6), (1e20, 0), (1e-25, 0), (1e18, 1e24), (5e37, 0), (0, 12345.678), (0, 3e38)]
)
def test_a_spread_is_right_at_any_size_and_offset(scale, shift):
    def function(x):
        return x.std(-1), x.var(-1)

    x = torch.randn(5, 768) * scale + shift
    torch.testing.assert_close(fuse(function, strict=True)(x), function(x), rtol=2e-6, atol=0)


def test_layer_norm_is_right_at_any_offset():
    function = fuse(lambda x: F.layer_norm(x, (768,)), strict=True)
    constants = torch.tensor([12345.678, -0.1, 7654321.0, 1.2345e15, 3.21e30])
    assert not function(constants[:, None].repeat(1, 768)).any()
    x = torch.randn(5, 768) + torch.tensor([0, 1e2, 1e4, 1e6, -1e7])[:, None]
    assert_agrees(function(x), F.layer_norm(x.double(), (768,)).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_scalars_are_rounded_to_16_bits_only_where_torch_rounds_them(dtype):
    def function(x, scalar):
        return x * scalar, scalar * x, x / scalar, scalar / x, x + scalar, scalar - x, x.clone().mul_(scalar)

    x = (torch.randn(3, 40) / 10).to(dtype)
    numbers = [65536.0, 1e-9, 1.2345678]
    for scalar in (*numbers, *map(torch.tensor, numbers), torch.tensor(70001), torch.tensor([70001])):
        results = fuse(function, strict=True)(x, scalar)
        torch.testing.assert_close(results, function(x, scalar), rtol=0, atol=0, equal_nan=True)


def test_numbers_keep_all_their_bits():
    def function(x):
        return x & 0xFFFFFFFF, x > 1_700_000_000_000, x.masked_fill(x > 0, 1e10 + 1)

    check(function, torch.randint(-(2**42), 2**42, (3, 40)))


def test_float32_and_float64_keep_their_own_precision_in_one_kernel(kernels):
    if kernels == "triton":
        pytest.skip("they have no float64")

    def mixed(x, y):
        h = x @ x.T
        return x == 0.1, (x + 1e8 - 1e8).double() + y, (h == h.amax(-1, keepdim=True)).float().sum(-1)

    x, y = torch.randn(9, 9), 2.0**30 + torch.arange(81, dtype=torch.float64).view(9, 9)
    x[0, 0] = 0.1
    check(mixed, x, y)
    check(lambda y: y > 2.0**30 + 3, y)
    check(lambda y: y.long(), y)


def test_results_are_written_with_eagers_strides():
    for order in itertools.permutations(range(3)):
        x = torch.randn(18, 35, 33).permute(order)
        result = fuse(lambda x: x * 2, strict=True)(x)
        assert result.stride() == x.stride() and torch.equal(result, x * 2)


def test_a_long_sum_keeps_its_precision(kernels):
    x = torch.rand(3, 300_000 if kernels == "host" else 3000) + 100
    torch.testing.assert_close(fuse(lambda x: x.sum(-1))(x), x.double().sum(-1).float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_integers_wrap_as_in_torch(dtype):
    def function(x, y):
        bits = (x >> 3, x << 2, x & y, x | 5, x ^ y, ~x)
        return (*bits, x + y, x - 100, x * y, -x, x.abs(), x < y, x.to(torch.int8), x.float(), x.bool())

    limits = torch.iinfo(dtype)
    check(function, *torch.randint(limits.min, limits.max, (2, 18, 35), dtype=dtype))


def test_masks_and_casts():
    def function(a, b, mask, positions):
        x = a @ b
        near = (positions[:, None] - positions).abs() <= 3
        chosen = torch.where(near & ~mask | (x > 1), x, 0.0)
        return chosen.bfloat16(), (x * 10).round().clamp(-128, 127).to(torch.int8), x * mask, x.tril(-1) != 0

    a, b = torch.randint(-4, 5, (2, 37, 37)) / 4
    check(function, a, b, torch.rand(37) < 0.3, torch.arange(37))


@pytest.mark.parametrize(
    ("left", "right"),
    [((7,), (7,)), ((7,), (7, 5)), ((4, 7), (7,)), ((7,), (3, 7, 5)), ((3, 1, 7), (7, 5)), ((4, 1), (1, 5)),
     ((2, 1, 4, 7), (3, 7, 5)), ((4, 7), (2, 3, 7, 1)), ((2, 3, 1, 2, 4, 7), (3, 2, 1, 7, 5))],
)  # fmt: skip
def test_matmul_takes_every_rank(left, right):
    check(lambda a, b: a @ b, torch.randn(left), torch.randn(right))
    check(lambda a, b: (a @ b).relu() + 1, torch.randn(left), torch.randn(right), kernels=None)


def test_other_spellings_of_a_product():
    def function(a, b, c):
        batched = torch.baddbmm(c, a, b, alpha=0.5) + torch.bmm(a, b) + torch.einsum("bik,bkj->bij", a, b)
        return batched + torch.einsum("...ik,...jk->...ij", a, b.mT), torch.addmm(c, a[0], b[0]) + a[1].mm(
            b[1]
        )

    check(function, torch.randn(2, 9, 6), torch.randn(2, 6, 5), torch.randn(5), kernels=2)


def test_empty_tensors():
    for m, k, n in [(0, 4, 3), (5, 0, 3), (5, 4, 0)]:
        check(leaky, torch.randn(m, k), torch.randn(k, n), torch.randn(n), kernels=None)


def test_expanded_and_offset_operands():
    q = torch.randn(2, 50, 6, 8).transpose(1, 2).unflatten(1, (2, 3))[..., 1:, :]
    k, v = (torch.randn(2, 2, 1, 49, 8).expand(-1, -1, 3, -1, -1) for _ in range(2))
    check(attention, q, k, v)
    x, *weights = arguments(mlp, (1,), 20, 30)
    check(mlp, x.expand(40, -1), *weights)


def test_attention_with_rows_that_see_nothing_or_all_equally():
    def function(q, k, v, mask):
        return (q @ k.mT + mask).softmax(-1) @ v

    mask = torch.zeros(6, 450)
    mask[0], mask[1], mask[2, :400], mask[3, 7], mask[4, 440] = (
        -math.inf,
        -3.4e38,
        -math.inf,
        math.nan,
        math.inf,
    )
    check(function, torch.randn(6, 8), torch.randn(450, 8), torch.randn(450, 150), mask)


def test_products_of_results_take_several_kernels():
    a, b, c = torch.randn(3, 20, 20)
    check(lambda a, b, c: a @ (b @ c).relu(), a, b, c, kernels=2)
    check(lambda a, b, c: a @ c + a[:1] @ b, a, b, c, kernels=2)
    check(lambda a, b: F.silu((a @ b).chunk(2, -1)[0]), a, b, kernels=2)


def test_leading_dimensions_can_be_reshaped_within_a_kernel():
    def function(x, shift, a, b):
        x = x @ a + shift
        hidden = (x.view(-1, 8) @ b).view(2, 3, 5, 8).relu().flatten(0, 1).reshape(30, 8)
        return x + (hidden @ a).unflatten(0, (6, 5))

    x, a, b = torch.randn(5, 6, 8).transpose(0, 1), *(torch.randn(8, 8, requires_grad=True) for _ in range(2))
    check(function, x, torch.randn(1, 1, 8), a, b)
    check(function, x, torch.randn(5, 8), a, b, kernels=2)
    gradients = [
        torch.autograd.grad(variant(x, 1, a, b).sum(), (a, b)) for variant in (fuse(function), function)
    ]
    assert_agrees(*gradients)


def test_viewed_projections_share_a_kernel():
    def function(x, *weights):
        q, k, v = ((F.rms_norm(x, (12,)) @ weight).view(2, 9, 3, 4).transpose(1, 2) for weight in weights)
        return attention(q, k, v)

    check(function, torch.randn(2, 9, 12), *torch.randn(3, 12, 12), kernels=2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("function", PATTERNS)
def test_gradients(function, dtype, monkeypatch):
    monkeypatch.setattr("twinyoke.fused.gradients.BLOCK_ELEMENTS", 1)
    args = [x.requires_grad_(x.is_floating_point()) for x in arguments(function, (2, 37), 12, 20, dtype)]
    result, expected = fuse(function, strict=True)(*args), function(*args)
    given, wanted = torch.randn_like(expected), [x for x in args if x.requires_grad]
    assert_agrees(torch.autograd.grad(result, wanted, given), torch.autograd.grad(expected, wanted, given))
