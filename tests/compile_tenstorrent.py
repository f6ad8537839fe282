"""Compile every Tenstorrent kernel to C++ with the vendor's compiler, `tt-lang`. It needs no card."""

import contextlib
import io
import os
import random
import sys

import torch
from tensix_cases import CASES, run

from twinyoke.devices.tenstorrent import Card
from twinyoke.kernels.tenstorrent.moving import Route, Walk


class Absent(Card):
    """Its tensors stay on the host: the compiler reads only their shapes and types."""

    def _open(self):
        return None, (8, 8)

    def _allocate(self, shape):
        return self.upload(torch.zeros(shape)).tensor


def calls(card):
    for case in CASES:
        for seed in range(16):
            yield case(random.Random(seed).randint)[:2]
    route = Route((1, 2), (2, 1), Walk((0, 0), (0, 0), (0, 1)), Walk((0, 0), (0, 0), (2, 0)))
    yield "copy", (torch.ones(64, 64), torch.ones(2, 64, 32), route)
    # At a model's sizes the queues fill a core, and the compiler checks that they fit.
    x, heads = torch.ones(2048, 4096), [torch.ones(32, 2048, 128)] * 3
    yield from [("matmul", (x, x, x[0, :2048], "gelu")), ("rms_norm", (x, 1e-5)), ("softmax", (x, x))]
    yield from [("elementwise", (x, "silu", "multiply", x)), ("transpose", (x,))]
    yield from [("window_attention", (*heads, 511, 0, 0.1)), ("linear_attention", heads)]


if __name__ == "__main__":
    if Card.is_simulated:
        sys.exit("This needs the package tt-lang, and only its simulator is installed.")
    os.environ["TTLANG_COMPILE_ONLY"] = "1"
    compiled = 0
    for card in (Absent(), Absent((2, 1))):
        for method, arguments in calls(card):
            with contextlib.redirect_stdout(io.StringIO()) as output:
                run(card, method, arguments)
        compiled += card._program.cache_info().currsize
    print(f"{compiled} programs compiled.")
