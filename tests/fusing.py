"""Functions to fuse, and how their results are judged."""

import math
import random

import torch
import torch.nn.functional as F

from twinyoke.fused import fuse

TOLERANCE = {torch.float64: 1e-11, torch.float32: 3e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def leaky(a, b, bias):
    return F.leaky_relu(a @ b + bias, 0.01)


def mlp(x, scale, gate, up, down):
    normed = F.rms_norm(x, x.shape[-1:], scale, 1e-6)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def attention(q, k, v):
    future = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
    return scores.masked_fill(future, -math.inf).softmax(-1) @ v


def dequantised(x, weight, zero, scale):
    return x @ (((weight >> 4) - zero).to(x.dtype) * scale).T


def residual_norm(x, weight, residual, scale, shift):
    return F.layer_norm(F.linear(x, weight) + residual, residual.shape[-1:], scale, shift)


def arguments(function, lead, k, n, dtype=torch.float32):
    def new(*shape):
        return (torch.randn(shape) / (math.sqrt(shape[-1]) if len(shape) == 2 else 1)).to(dtype)

    x = torch.randn(*lead, k).to(dtype)
    if function is dequantised:
        bytes_ = torch.randint(256, (n, k), dtype=torch.uint8)
        return x, bytes_, torch.full((n, 1), 8, dtype=torch.int8), new(n, 1)
    return {
        leaky: lambda: (x, new(k, n), new(n)),
        mlp: lambda: (x, new(k), new(n, k), new(n, k), new(k, n)),
        attention: lambda: (x, new(*lead[:-1], n, k), new(*lead[:-1], n, k + 3)),
        residual_norm: lambda: (x, new(n, k), new(*lead, n), new(n), new(n)),
    }[function]()


PATTERNS = [leaky, mlp, attention, dequantised, residual_norm]


def assert_agrees(result, expected, slack=1.0, least=0.0):
    """NaN and infinities must match. The tolerance scales with max(largest expected value, `least`)."""
    if isinstance(expected, (tuple, list)):
        assert type(result) is type(expected)
        for part, expected_part in zip(result, expected, strict=True):
            assert_agrees(part, expected_part, slack, least)
        return
    assert type(result) is torch.Tensor
    if not expected.is_floating_point():
        torch.testing.assert_close(result, expected)
        return
    size = float(expected.detach().nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0.0
    size = max(size, least)
    torch.testing.assert_close(
        result, expected, rtol=0, atol=slack * TOLERANCE[expected.dtype] * size, equal_nan=True
    )


def check(function, *args, kernels=1, **tolerance):
    fused = fuse(function, strict=True)
    assert_agrees(fused(*args), function(*args), **tolerance)
    assert kernels is None or len(fused.explain(*args).kernels) == kernels


UNARY = [
    F.relu, F.silu, torch.tanh, torch.sigmoid, F.elu, F.softplus, F.mish, F.hardswish, F.relu6, F.softsign,
    torch.abs, torch.neg, torch.square,
    lambda x: F.leaky_relu(x, 0.2),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: x.clamp(-1, 2),
    lambda x: 1 - x * 0.5,
    lambda x: x.double().to(x.dtype) if x.dtype == torch.float64 else x.float().to(x.dtype),
    lambda x: (x.abs() + 1).rsqrt(),
    lambda x: (x * x + 1).log(),
    lambda x: x.softmax(-1),
    lambda x: x.log_softmax(-1),
    lambda x: x - x.mean(-1, keepdim=True) * 0.5,
    lambda x: x + x.amax(-1, keepdim=True),
    lambda x: F.layer_norm(x, x.shape[-1:], eps=0.5),
    lambda x: F.rms_norm(x, x.shape[-1:], eps=0.5),
]  # fmt: skip
BINARY = [torch.add, torch.sub, torch.mul, torch.maximum, lambda x, y: x / (y.abs() + 1)]


def random_expression(seed, dtype, largest=70):
    """A function and its arguments, of random shapes and strides. Half of them hold NaN and infinities."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    is_odd = draw.random() < 0.5

    def size():
        return draw.choice([1, 2, 16, 32, draw.randint(3, largest), draw.randint(3, largest)])

    def tensor(*shape, scale=1.0, odd=False):
        x = torch.randn(shape) * scale
        if odd and is_odd:
            x.view(-1)[draw.randrange(x.numel())] = draw.choice([math.nan, math.inf, -math.inf])
        x, how = x.to(dtype), draw.randrange(4)
        if how == 1 and x.ndim > 1:
            x = x.mT.contiguous().mT
        elif how == 2:
            x = x.repeat_interleave(2, -1)[..., ::2]
        args.append(x)
        return len(args) - 1

    def broadcastable_shape(width):
        shape = [*lead, width][draw.randint(0, len(lead)) :]
        return [length if draw.random() < 0.7 else 1 for length in shape]

    args, steps = [], []
    lead = [draw.randint(1, 3) for _ in range(draw.randrange(3))] + [size()]
    widths = [size()]
    tensor(*lead, widths[0], odd=True)
    kinds = ["product", *draw.choices(["unary", "binary", "mask", "again", "product"], [4, 3, 1, 2, 1], k=6)]
    draw.shuffle(kinds)
    for kind in kinds:
        width = widths[-1]
        if kind == "product":
            batch = lead[:-1] if draw.random() < 0.3 else []
            width = size()
            steps.append((torch.matmul, "args", tensor(*batch, widths[-1], width, scale=widths[-1] ** -0.5)))
        elif kind == "binary":
            steps.append((draw.choice(BINARY), "args", tensor(*broadcastable_shape(width), odd=True)))
        elif kind == "mask":
            steps.append(
                (lambda x, y: x.masked_fill(y > 0.5, -2.0), "args", tensor(*broadcastable_shape(width)))
            )
        elif kind == "again":
            earlier = draw.choice([i for i, columns in enumerate(widths) if columns in (1, width)])
            steps.append((lambda x, y: x + y * 0.5, "values", earlier))
        else:
            op = draw.choice(UNARY)
            steps.append((lambda x, _, op=op: op(x), "args", 0))
        widths.append(width)
    also = draw.randrange(1, len(widths))

    def function(*args):
        known = {"args": args, "values": [args[0]]}
        for op, source, number in steps:
            known["values"].append(op(known["values"][-1], known[source][number]))
        return known["values"][-1], known["values"][also]

    return function, args
