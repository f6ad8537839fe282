"""The bytes that `attend_distributed` sends between gloo ranks on loopback. About a minute."""

import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from options import parser

from twinyoke.attention import Full, Linear, Window, attend, attend_distributed

RANKS, HEADS, DIM, LENGTHS = 3, 4, 64, (1200, 12000)
KINDS = {"Window(128, sinks=4)": Window(128, sinks=4), "Linear()": Linear(), "Full()": Full()}


def counted(function, *arguments):
    """Its result, and the bytes that all ranks together hand to torch."""
    sent, batch, gather = [], dist.batch_isend_irecv, dist.all_gather

    def counted_batch(operations):
        sent.extend(transfer.tensor.nbytes for transfer in operations if transfer.op is dist.isend)
        return batch(operations)

    def counted_gather(rows, tensor, group):
        sent.append(tensor.nbytes * (len(rows) - 1))
        return gather(rows, tensor, group)

    with mock.patch.multiple(dist, batch_isend_irecv=counted_batch, all_gather=counted_gather):
        result = function(*arguments)
    dist.all_reduce(total := torch.tensor(sum(sent)))
    return result, total.item()


def measure(kind, tokens, rank):
    """(forward, backward), once the output and gradients agree with `attend`'s."""
    torch.manual_seed(0)
    whole = [torch.randn(1, HEADS, tokens, DIM, requires_grad=True) for _ in range(3)]
    shards = [x.detach().chunk(RANKS, 2)[rank].requires_grad_() for x in whole]
    out, forward = counted(attend_distributed, *shards, kind)
    gradients, backward = counted(torch.autograd.grad, out.square().sum(), shards)
    expected = attend(*whole, kind)
    wanted = [expected, *torch.autograd.grad(expected.square().sum(), whole)]
    for found, x in zip([out, *gradients], wanted, strict=True):
        assert (found - x.chunk(RANKS, 2)[rank]).norm() <= 1e-5 * x.norm()
    return forward, backward


def run(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=RANKS)
    for name, kind in KINDS.items():
        short, long = (measure(kind, tokens, rank) for tokens in LENGTHS)
        if rank == 0:
            cells = [f"{forward:,} + {backward:,}" for forward, backward in (short, long)]
            print(f"| `{name}` | {' | '.join(cells)} | {sum(long) / sum(short):.2f} |", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser(__doc__).parse_args()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    print(f"{RANKS} gloo ranks, {HEADS} causal heads of {DIM}, float32, torch {torch.__version__}.")
    print("Bytes from all ranks, forward + backward. All figures are counted.\n")
    print(f"| Heads | {LENGTHS[0]:,} tokens | {LENGTHS[1]:,} tokens | Ratio |\n|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run, [Path(folder, "store").as_uri()], RANKS)
