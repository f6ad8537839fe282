"""Time the tuning table's bfloat16 tiles for a head size of 64 against their neighbours."""

from functools import partial

import torch
from gpu_harness import gpu_times, qkv
from harness import check, speed_row
from options import parser

from twinyoke.attention import Linear, Window, attend
from twinyoke.attention.gpu import passes
from twinyoke.kernels.gpu.attention.tiles import LINEAR, SOFTMAX


def forward(heads, tensors):
    with torch.no_grad():
        return attend(*tensors, heads)


def backward(heads, tensors):
    return sum(torch.autograd.grad(attend(*tensors, heads), tensors, tensors[0].detach()))


def compare(name, table, key, call, others):
    def run(tile):
        if table[key] != tile:
            table[key] = tile
            passes.groups.cache_clear()  # Its launches hold the old tile.
        return call()

    tiles = [table[key], *(tile for tile in others if tile != table[key])]
    for tile in tiles[1:]:
        check(run(tile), run(tiles[0]), 1e-2)
    times = gpu_times([partial(run, tile) for tile in tiles], 3, 5)
    run(tiles[0])
    seconds, best = min(zip(times[1:], tiles[1:], strict=True))
    speed_row(f"The tile {tiles[0]} of {name}", f"its best neighbour, {best}", seconds, times[0], None)


def main(tokens):
    tensors = qkv(tokens, requires_grad=True)
    for name, run, kind, others in [
        ("narrow", forward, Window(128), [(64, 64, 4, 3), (64, 32, 4, 3), (128, 64, 8, 2), (64, 64, 4, 1)]),
        ("wide", forward, Window(tokens), [(128, 64, 8, 3), (64, 64, 4, 3), (128, 128, 8, 2)]),
        ("queries", backward, Window(128), [(64, 64, 4, 3), (64, 32, 4, 3)]),
        ("keys", backward, Window(128), [(64, 64, 4, 3), (32, 64, 4, 3)]),
    ]:
        compare(f'SOFTMAX["{name}"]', SOFTMAX[name][2], 64, partial(run, kind, tensors), others)
    for name, run, others in [
        ("summarise", forward, [(64, 4, 2), (64, 4, 3), (128, 4, 2)]),
        ("forward", forward, [(32, 4, 2), (64, 4, 1), (64, 4, 2)]),
        ("backward", backward, [(32, 4, 1), (32, 4, 2), (64, 4, 1)]),
    ]:
        compare(f'LINEAR["{name}"]', LINEAR[name], torch.bfloat16, partial(run, Linear(), tensors), others)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    main(16_384)
