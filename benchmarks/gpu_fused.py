"""`fuse` on a GPU against eager torch, in bfloat16."""

from functools import partial

import torch
from fused import MatmulLeaky, Mlp
from gpu_harness import DEVICE, gpu_times
from harness import check, speed_row
from options import parser

from twinyoke.fused import fuse


@torch.no_grad()
def against_eager(work, module, *shape):
    module, x = module.to(DEVICE, torch.bfloat16), torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)
    calls = [partial(function, x) for function in (module, fuse(module, strict=True))]
    check(calls[1](), calls[0](), 1e-2)
    speed_row(f"{work}, {shape[0]:,} rows", "eager", *gpu_times(calls), None)


def main(rows):
    torch.manual_seed(0)
    against_eager("matmul + bias + LeakyReLU", MatmulLeaky(256, 4096), rows, 256)
    against_eager("Llama MLP with its norm", Mlp(576, 1536), rows, 576)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    main(65_536)
