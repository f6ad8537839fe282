"""Random programs of views, in-place ops and 0-dim tensors, against eager torch.

Every op here is exact or correctly rounded, so values must be equal, with no tolerance.
"""

import itertools
import operator
import random

import pytest
import torch
import torch.nn.functional as F

from twinyoke.fused import fuse

pytestmark = pytest.mark.filterwarnings("ignore::twinyoke.fused.FusionWarning", "ignore:Tensor.mT")

NUMBERS = [2, -3, 0.5, 0.1, 1.2345678, 2051, 65536.0]
DTYPES = [torch.float32, torch.float32, torch.float16, torch.bfloat16, torch.float64, torch.int32]
SCRIPT = torch.jit.CompilationUnit("def double(x):\n    x.mul_(2)\n")


def small_integers(x):
    """Their sums and products do not depend on the order."""
    return torch.where(x.abs() < 4, x.float().round(), 1.0)


# Each op takes two tensors and a number.
ARITHMETIC = [
    lambda x, y, n: x + y,
    lambda x, y, n: x - y,
    lambda x, y, n: x * y,
    lambda x, y, n: x / y,
    lambda x, y, n: x + n,
    lambda x, y, n: n - x,
    lambda x, y, n: n * x,
    lambda x, y, n: x / n,
    lambda x, y, n: n / x,
    lambda x, y, n: x * torch.tensor(n),
    lambda x, y, n: torch.tensor(n) * x,
    lambda x, y, n: x / torch.tensor(n, dtype=torch.float64),
    lambda x, y, n: x - torch.tensor(n),
    lambda x, y, n: torch.maximum(x, y),
    lambda x, y, n: torch.where(x > y, x, y),
    lambda x, y, n: x.masked_fill(y <= n, 2),
    lambda x, y, n: F.relu(-x),
    lambda x, y, n: x.clamp(-1, 2),
    lambda x, y, n: x.tril(),
    lambda x, y, n: x.amax(-1),
    lambda x, y, n: x.amin(-1, keepdim=True),
    lambda x, y, n: small_integers(x).sum(-1),
    lambda x, y, n: small_integers(x) @ small_integers(y),
    lambda x, y, n: torch.ones_like(x),
]
COPIES_OR_NOT = [
    lambda x, y, n: x.clone(),
    lambda x, y, n: x.contiguous(),
    lambda x, y, n: x.float(),
    lambda x, y, n: x.to(torch.float16),
    lambda x, y, n: x.double(),
    lambda x, y, n: x.flatten(),
    lambda x, y, n: x.flatten(0, 1),
    lambda x, y, n: x.reshape(-1, x.shape[-1]),
    lambda x, y, n: x.reshape(x.shape),
    lambda x, y, n: F.dropout(x, training=False),
]
VIEWS = [
    lambda x, y, n: x.mT,
    lambda x, y, n: x.t(),
    lambda x, y, n: x.transpose(0, 1),
    lambda x, y, n: x.permute(2, 0, 1),
    lambda x, y, n: x.view(-1),
    lambda x, y, n: x.view(-1, x.shape[-1]),
    lambda x, y, n: x.unsqueeze(1),
    lambda x, y, n: x.squeeze(),
    lambda x, y, n: x[0],
    lambda x, y, n: x[..., ::2],
    lambda x, y, n: x.detach(),
]
CHANGES = [
    lambda x, y, n: operator.iadd(x, 1),
    lambda x, y, n: operator.imul(x, torch.tensor(n)),
    lambda x, y, n: x.sub_(y.clone()),
    lambda x, y, n: x.mul_(x),
    lambda x, y, n: F.relu(x, inplace=True),
    lambda x, y, n: x.clamp_(max=1),
    lambda x, y, n: x.masked_fill_(y > 0, 3),
    lambda x, y, n: x.copy_(y.to(torch.float64) * 1) if x.is_floating_point() else x.zero_(),
    lambda x, y, n: torch.neg(x, out=x),
    lambda x, y, n: operator.setitem(x, 0, 2) or x,
    lambda x, y, n: x.t_(),
    lambda x, y, n: SCRIPT.double(x) or x,
]
KINDS = [ARITHMETIC, COPIES_OR_NOT, VIEWS, CHANGES]


def inputs(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    size, dtype = draw.choice([3, 4, 17]), draw.choice(DTYPES)

    def tensor(*shape, dtype=dtype):
        order = draw.sample(range(len(shape)), len(shape))
        x = (torch.randn([shape[dim] for dim in order]) * 3).to(dtype)
        return x.permute([order.index(dim) for dim in range(len(shape))])

    others = [tensor(size, size), tensor(draw.choice([1, 2]), size, size), tensor(size, 1), tensor(size)]
    return [tensor(dtype=draw.choice(DTYPES)), *others]


def run(seed, *values):
    """Each step takes earlier values, mostly recent ones. Returns some values, and the steps that raised."""
    draw, values, raised = random.Random(seed), list(values), []
    for step in range(20):
        op = draw.choice(draw.choices(KINDS, [4, 2, 2, 2])[0])
        x, y = draw.choice(values[-3:] if draw.random() < 0.6 else values), draw.choice(values)
        try:
            values.append(op(x, y, draw.choice(NUMBERS)))
        except (RuntimeError, IndexError):
            raised.append(step)
    return [x for x in values if draw.random() < 0.5], raised


def layout(x):
    """The stride of a dimension of size 1 means nothing."""
    return x.shape, [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]


def sharing(tensors):
    return [a.untyped_storage() is b.untyped_storage() for a, b in itertools.combinations(tensors, 2)]


def check_program(seed):
    ours, theirs = inputs(seed), inputs(seed)
    (results, raised), (expected, expected_raised) = fuse(run)(seed, *ours), run(seed, *theirs)
    assert raised == expected_raised
    results, expected = [*ours, *results], [*theirs, *expected]
    assert [layout(x) for x in results] == [layout(x) for x in expected]
    assert sharing(results) == sharing(expected)
    torch.testing.assert_close(results, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    check_program(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(100, 120))
def test_random_programs_on_triton(seed, triton):
    check_program(seed)
