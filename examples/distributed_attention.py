"""Attention over a sequence that is split across processes, checked against `attend` on the whole of it.

torchrun --standalone --local-addr=127.0.0.1 --nproc-per-node=2 examples/distributed_attention.py
"""

import torch
import torch.distributed as dist

from twinyoke.attention import Full, Linear, Window, attend, attend_distributed

TOKENS, DIM = 2001, 32
HEADS = [Full(), Window(128, sinks=4), Linear(), Linear()]


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    shard = slice(TOKENS * rank // ranks, TOKENS * (rank + 1) // ranks)

    # Every rank draws the same whole sequence, but only for the check below.
    torch.manual_seed(0)
    whole = [torch.randn(1, heads, TOKENS, DIM, requires_grad=True) for heads in (4, 2, 2)]
    q, k, v = (x.detach()[:, :, shard].requires_grad_() for x in whole)

    out = attend_distributed(q, k, v, HEADS)
    out.square().sum().backward()  # k and v also get the gradients of the other ranks' losses.

    expected = attend(*whole, HEADS)
    expected.square().sum().backward()
    pairs = zip((out, q.grad, k.grad, v.grad), (expected, *(x.grad for x in whole)), strict=True)
    errors = torch.stack([(found - x[:, :, shard]).norm() / x[:, :, shard].norm() for found, x in pairs])
    error = errors.max().item()
    dist.destroy_process_group()
    if not error < 1e-5:
        raise SystemExit(f"rank {rank} is off by {error:.0e}")
    print(f"rank {rank} agrees with attend on tokens {shard.start} to {shard.stop - 1}, within {error:.0e}")


if __name__ == "__main__":
    main()
