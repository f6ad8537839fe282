"""Calls of each Tenstorrent kernel, with their references, for the simulator and for the compiler.

A case takes `draw(low, high)`, which chooses a size. It gives a method of `Card`, its arguments and
the right result.
"""

import math

import torch

from twinyoke.kernels.tenstorrent import (
    elementwise,
    linear_attention,
    matmul,
    rms_norm,
    rope,
    softmax,
    window_attention,
)


def pick(draw, options):
    return list(options)[draw(0, len(options) - 1)]


def product(draw):
    a, b, rows, columns, depth = draw(1, 2), draw(1, 2), draw(1, 130), draw(1, 130), draw(1, 200)
    x, weights = torch.randn(a * draw(1, 2), b * draw(1, 2), rows, depth), torch.randn(a, b, columns, depth)
    arguments = (
        x,
        weights / depth**0.5,
        pick(draw, [None, torch.randn(columns)]),
        pick(draw, matmul.ACTIVATIONS),
    )
    return "matmul", arguments, matmul.reference(*arguments)


def gated(draw):
    a, b, rows, columns = draw(1, 2), draw(1, 2), draw(1, 70), draw(1, 200)
    x, combine = (
        3 * torch.randn(a * draw(1, 2), b * draw(1, 2), rows, columns),
        pick(draw, [None, "add", "multiply"]),
    )
    other = torch.randn(a, b, pick(draw, [1, rows]), columns) if combine else None
    arguments = x, pick(draw, elementwise.FUNCTIONS), combine, other, 1.0 if combine == "multiply" else -1.3
    return "elementwise", arguments, elementwise.reference(*arguments)


def norm(draw):
    arguments = (
        torch.randn(draw(1, 3), draw(1, 70), pick(draw, [draw(1, 200), 2200])),
        pick(draw, [0.0, 1e-5, 10.0]),
    )
    return "rms_norm", arguments, rms_norm.reference(*arguments)


def masked_softmax(draw):
    a, b, rows, columns = draw(1, 2), draw(1, 2), draw(1, 40), pick(draw, [draw(1, 200), 800])
    x = torch.randn(a, b * draw(1, 2), rows, columns) * 10 + pick(draw, [0, -300, 300])
    mask = torch.randn(a, b, rows + draw(0, 40), columns)
    mask[mask < 0] = mask[:, :, 1::3] = mask[:, :, 2::3, : columns // 2] = -math.inf
    arguments = x, pick(draw, [None, mask]), 0.5
    return "softmax", arguments, softmax.reference(*arguments)


def rotation(draw):
    rows, (heads, size) = draw(1, 70), pick(draw, [(1, draw(1, 100)), (3, 32), (2, 64)])
    arguments = (
        torch.randn(draw(1, 2), rows, heads * size),
        *torch.randn(2, rows, size),
        torch.randn(size, size) / 8,
    )
    return "rope", arguments, rope.reference(*arguments)


def heads(draw):
    batch, shared, tokens, size = draw(1, 2), draw(1, 2), draw(1, 260), draw(1, 70)
    q, k = torch.randn(batch, shared * draw(1, 2), tokens, size), torch.randn(batch, shared, tokens, size)
    return q, k, torch.randn(batch, shared, tokens, draw(1, 70))


def window(draw):
    arguments = *heads(draw), draw(0, 100), pick(draw, [0, draw(1, 70)]), 0.3
    return "window_attention", arguments, window_attention.reference(*arguments)


def linear(draw):
    q, k, v = heads(draw)
    return "linear_attention", (q.exp(), k.exp(), v), linear_attention.reference(q.exp(), k.exp(), v)


def transposed(draw):
    x = torch.randn(draw(1, 3), draw(1, 100), draw(1, 200))
    return "transpose", (x,), x.mT


CASES = [product, gated, norm, masked_softmax, rotation, window, linear, transposed]


def run(card, method, arguments):
    return getattr(card, method)(*[card.upload(x) if torch.is_tensor(x) else x for x in arguments])
