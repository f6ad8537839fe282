"""Compile every Triton kernel in every tile of the tuning table, with no GPU, and describe each in JSON.

Run it with a compute capability, such as 90. It makes real calls on a driver that only names its target, so
the kernels are specialised as they are in use.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import fusing
import torch
import triton
from triton.backends.compiler import GPUTarget

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.api import attend_checked
from twinyoke.fused import fuse
from twinyoke.kernels.gpu import target
from twinyoke.kernels.gpu.attention import tiles


class Driver:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def compile_instead_of_launching(capability, found):
    target.DEVICE_TYPE = "cpu"
    triton.runtime.driver.set_active(Driver(capability))
    run = triton.JITFunction.run

    def only_compile(self, *args, grid, warmup, **options):
        found(self.__name__, args, run(self, *args, grid=grid, warmup=True, **options))

    triton.JITFunction.run = only_compile


def describe(name, args, compiled):
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    tile = args[-1]._asdict() if isinstance(args[-1], tuple) else {}
    return {
        "name": name,
        "cache_entry": str(Path(next(iter(compiled.metadata_group.values()))).parent),
        "tile": {field: constant.value for field, constant in tile.items()},
        "signature": {key: kind for key, kind in compiled.src.signature.items() if isinstance(kind, str)},
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "matrix_units": "mma" in compiled.asm["ptx"],
    }


def call(heads, dtype, dim, *, tokens=2048, options=True, causal=True):
    """Forward, backward and a decode step. The options are a key mask and a cap on scores."""
    q, k, v = (torch.empty(1, len(heads), tokens, dim, dtype=dtype, requires_grad=True) for _ in range(3))
    settings = (causal, 0.1, *((torch.ones(1, tokens, dtype=torch.bool), 30.0) if options else (None, None)))
    out = attend_checked(q, k, v, heads, *settings)
    out.backward(torch.empty_like(out))
    with torch.no_grad():
        attend_checked(q[:, :, -1:], k, v, heads, *settings)


def cases():
    """Each tile at the largest sizes that take it. The two 16-bit types differ only for linear heads."""
    softmax, mix = [Full(), Window(128)], [Full(), Window(128), Linear()]
    yield "usual", (mix, torch.bfloat16, 64), {"options": False}
    yield "usual", (mix, torch.bfloat16, 64), {"options": False, "tokens": 1234}
    yield "other", ([*mix, Linear("elu")], torch.float16, 20), {"causal": False}
    yield "other", ([Linear("elu")], torch.bfloat16, 64), {}
    for dtype, dim in itertools.product((torch.bfloat16, torch.float32), tiles.SOFTMAX["wide"][2]):
        yield "softmax", (softmax, dtype, dim), {}
        yield "softmax", (softmax, dtype, dim), {"options": False}  # Its loads are pipelined deeper.
    for dtype in tiles.DTYPES:
        yield "small linear", ([Linear()], dtype, tiles.SMALL_LINEAR), {}
        for dim, features in tiles.LARGE_LINEAR[dtype]:
            yield "large linear", ([Linear(features=features)], dtype, dim), {}


def every_op(x, bits, mask):
    bits = ((~bits << 1 >> 2) ^ bits | 3) & -bits.abs()
    y = torch.where(
        mask & (x != 0) | ~(x <= 1), x.exp().log1p().sqrt().log(), x.tanh().erf().expm1().sigmoid()
    )
    y = y.round() + y.floor().maximum(y.ceil()).minimum(-y) / bits - y.amax(-1, keepdim=True)
    wide = (y.long() & 0xFFFFFFFF) > 1_700_000_000_000
    return y.half(), y.to(torch.int8), y > 0, y.sum(-1), wide


def fused_cases():
    for function, dtype in itertools.product(fusing.PATTERNS, (torch.bfloat16, torch.float32)):
        yield function, fusing.arguments(function, (2, 256), 64, 512, dtype)
    for rows in (1, 77, 4096):
        yield fusing.leaky, fusing.arguments(fusing.leaky, (rows,), 64, 512, torch.bfloat16)
    yield fusing.attention, fusing.arguments(fusing.attention, (2, 256), 13, 512)
    yield every_op, (torch.ones(9, 40), torch.ones(40, dtype=torch.uint8), torch.ones(9, 1, dtype=torch.bool))


def main(capability):
    seen = set()

    def found(name, args, compiled):
        if compiled.hash not in seen:
            seen.add(compiled.hash)
            print(json.dumps(case | describe(name, args, compiled)), flush=True)

    compile_instead_of_launching(capability, found)
    for number, (group, arguments, options) in enumerate(cases()):
        case = {"case": number, "group": group, "dtype": str(arguments[1])}
        call(*arguments, **options)
    target.shared_bytes = lambda device: (227 if capability == 90 else 99) << 10
    for function, arguments in fused_cases():
        case = {"case": function.__name__, "group": "fused", "dtype": str(arguments[0].dtype)}
        fuse(function, strict=True)(*arguments)


if __name__ == "__main__":
    main(int(sys.argv[1]))
