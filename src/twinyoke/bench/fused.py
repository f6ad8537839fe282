"""`fuse` against eager torch, and against torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.fused import fuse

from .setting import Setting, relative_error
from .timing import Contender, Race

_WIDTH, _HIDDEN = 576, 1536


def _leaky(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(F.linear(x, weight, bias))


def _mlp(x: Tensor, scale: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def races(setting: Setting) -> Iterator[Race]:
    def race(work: str, function: Callable[..., Tensor], *tensors: Tensor) -> Race:
        error = partial(relative_error, expected=function(*(own.cpu().double() for own in tensors)))
        peers = [Contender("eager torch", partial(function, *tensors), error)]
        if setting.torch_compile:
            compiled = torch.compile(function, dynamic=False)
            peers.append(Contender("torch.compile", partial(compiled, *tensors), error))
        ours = Contender("twinyoke", partial(fuse(function), *tensors), error)
        return Race(work, ours, peers, setting.tolerance)

    tokens = setting.sizes.tokens // 2
    x, scale = setting.random(tokens, _WIDTH), setting.random(_WIDTH)
    gate, up = setting.random(2, _HIDDEN, _WIDTH, scale=_WIDTH**-0.5)
    down = setting.random(_WIDTH, _HIDDEN, scale=_HIDDEN**-0.5)
    yield race(f"matmul + LeakyReLU, {tokens} rows", _leaky, x, up, setting.random(_HIDDEN))
    yield race(f"Llama MLP, {tokens} tokens", _mlp, x, scale, gate, up, down)
    yield race("Llama MLP, 1 token", _mlp, x[:1], scale, gate, up, down)
