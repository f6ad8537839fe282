"""`fuse` against eager torch, and against torch.compile."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.fused import fuse

from .comparison import Benchmark, Implementation
from .setting import Setting, relative_error

_WIDTH, _HIDDEN = 576, 1536


def _leaky(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.leaky_relu(F.linear(x, weight, bias))


def _llama_mlp(x: Tensor, scale: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    normed = scale * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-5))
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def benchmarks(setting: Setting) -> Iterator[Benchmark]:
    def benchmark(work: str, function: Callable[..., Tensor], *tensors: Tensor) -> Benchmark:
        error = partial(relative_error, expected=function(*(tensor.cpu().double() for tensor in tensors)))
        baselines = [Implementation("eager torch", partial(function, *tensors), error)]
        if setting.torch_compile:
            compiled = torch.compile(function, dynamic=False)
            baselines.append(Implementation("torch.compile", partial(compiled, *tensors), error))
        ours = Implementation("twinyoke", partial(fuse(function), *tensors), error)
        return Benchmark(work, ours, baselines, setting.tolerance)

    tokens = setting.sizes.tokens // 2
    x, scale = setting.random(tokens, _WIDTH), setting.random(_WIDTH)
    gate, up = setting.random(2, _HIDDEN, _WIDTH, scale=_WIDTH**-0.5)
    down = setting.random(_WIDTH, _HIDDEN, scale=_HIDDEN**-0.5)
    yield benchmark(f"matmul + LeakyReLU, {tokens} rows", _leaky, x, up, setting.random(_HIDDEN))
    yield benchmark(f"Llama MLP, {tokens} tokens", _llama_mlp, x, scale, gate, up, down)
    yield benchmark("Llama MLP, 1 token", _llama_mlp, x[:1], scale, gate, up, down)
