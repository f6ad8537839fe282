"""What each rank of `test_distributed.py` runs: python rank_cases.py FOLDER RANK RANKS.

All ranks draw the same whole sequence from one seed, and pass their own shard of it.
"""

import contextlib
import datetime
import itertools
import logging
import os
import random
import sys
import time
import weakref
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from support import KINDS, TOLERANCE, assert_near, qkv
from torch.utils.checkpoint import checkpoint

from twinyoke.attention import Full, Linear, Window, attend, attend_distributed, portable
from twinyoke.attention.reference import attend_reference
from twinyoke.kernels.gpu import target

CASES = {}
GREETING = 40
"""The bytes with which a rank opens a pass."""


def case(function):
    CASES[function.__name__] = function
    return function


def lengths_of(*three):
    """Two ranks take the first and the last."""
    return three if dist.get_world_size() == 3 else (three[0], three[2])


def shard_of(x, lengths, dim=2, group=None):
    return x.split(list(lengths), dim)[dist.get_rank(group)]


def with_gradients(function, tensors, g, *arguments, **options):
    leaves = [x.detach().requires_grad_() for x in tensors]
    out = function(*leaves, *arguments, **options)
    return [out.detach(), *torch.autograd.grad(out, leaves, g.to(out.dtype))]


def check(tensors, heads, lengths, *, key_mask=None, group=None, tolerance=None, run=None, **options):
    """The output and each gradient, joined from all ranks, against the reference's."""
    q, _, v = tensors
    g = torch.randn(*q.shape[:3], v.shape[3]).to(q.dtype)
    *shards, shard_g = (shard_of(x, lengths, group=group) for x in (*tensors, g))
    shard_mask = None if key_mask is None else shard_of(key_mask, lengths, 1, group)
    if shard_mask is not None and shard_mask.all():
        shard_mask = None
    run = run or attend_distributed
    found = with_gradients(run, shards, shard_g, heads, key_mask=shard_mask, group=group, **options)
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in (shard_g, *shards)]
    everyone = [None] * len(lengths)
    dist.all_gather_object(everyone, found, group)
    out, *gradients = (torch.cat(parts, 2) for parts in zip(*everyone, strict=True))

    exact = [x.double().nan_to_num() for x in tensors]
    wanted, *slopes = with_gradients(attend_reference, exact, g, heads, key_mask=key_mask, **options)
    assert_near(out, wanted, tolerance)
    # A query that sees one key has a gradient of zero, so the three are judged together as well as apart.
    assert_near(*(torch.cat([x.flatten() for x in side]) for side in (gradients, slopes)), tolerance)
    size = torch.cat([x.flatten() for x in slopes]).norm()
    for gradient, slope in zip(gradients, slopes, strict=True):
        if slope.norm() > size / 10:
            assert_near(gradient, slope, tolerance)


@case
def each_kind_on_the_kernels():
    with mock.patch.object(portable, "run", side_effect=AssertionError("the portable path ran")):
        for kind, causal in itertools.product(KINDS, (True, False)):
            lengths = lengths_of(70, 33, 131)
            check(qkv(sum(lengths), heads=4, kv_heads=2), kind, lengths, causal=causal)


@case
def mixed_heads_in_each_dtype():
    for dtype, causal in itertools.product(TOLERANCE, (True, False)):
        lengths = lengths_of(41, 30, 27)
        q, k, v = qkv(sum(lengths), heads=10, kv_heads=2, dtype=dtype)
        check((q, k, v + 1), KINDS * 2, lengths, causal=causal)


@case
def long_shards():
    """Longer than a block of the portable path, or a task of the kernels."""
    lengths = lengths_of(1100, 300, 600)
    tensors = qkv(sum(lengths), batch=1, heads=5, kv_heads=1, dtype=torch.float64)
    g = torch.randn_like(tensors[0])
    for causal in (True, False):
        wanted = with_gradients(attend, [x.float() for x in tensors], g, KINDS, causal=causal)
        for dtype in (torch.float32, torch.float64):
            shards = [shard_of(x, lengths).to(dtype) for x in tensors]
            found = with_gradients(attend_distributed, shards, shard_of(g, lengths), KINDS, causal=causal)
            for mine, whole in zip(found, wanted, strict=True):
                assert_near(mine, shard_of(whole, lengths), TOLERANCE[torch.float32])


@case
def windows_and_sinks_that_span_ranks():
    heads = [Window(30, 1), Window(3, sinks=9), Window(1), Window(2**40, sinks=2**40)]
    for lengths, causal in itertools.product([(4, 2, 40), (40, 3, 4), (1, 1, 1)], (True, False)):
        check(qkv(sum(lengths_of(*lengths)), heads=4), heads, lengths_of(*lengths), causal=causal)


@case
def empty_shards():
    for lengths, causal in itertools.product([(0, 9, 30), (30, 0, 9), (9, 30, 0), (0, 0, 5)], (True, False)):
        check(qkv(sum(lengths_of(*lengths)), heads=5), KINDS, lengths_of(*lengths), causal=causal)
    for shape in [(2, 5, 0, 24), (0, 5, 7, 24)]:
        x = torch.zeros(shape)
        found = with_gradients(attend_distributed, (x, x, x), x, KINDS)
        assert [x.shape for x in found] == [shape] * 4


@case
def padding_that_holds_nan():
    lengths = lengths_of(20, 11, 25)
    position = torch.arange(total := sum(lengths))
    rows = [position >= 19, position >= total - 5, position < 2, position < 0, position % 7 == 3]
    for mask, causal in itertools.product([torch.stack(rows), (position < total - 4)[None]], (True, False)):
        q, k, v = qkv(total, batch=len(mask), heads=5)
        k, v = (x.masked_fill(~mask[:, None, :, None], torch.nan) for x in (k, v))
        check((q, k, v), KINDS, lengths, key_mask=mask, causal=causal)


@case
def random_problems():
    for seed in range(40):
        draw = random.Random(seed)
        lengths = [draw.choice([0, 1, draw.randrange(8), draw.randrange(70)]) for _ in lengths_of(0, 0, 0)]
        lengths[draw.randrange(len(lengths))] += 1
        windows = [Window(draw.randint(1, most), draw.choice([0, 1, 12])) for most in (6, 30, 150)]
        kinds = [Full(), *windows, Linear("elu"), Linear(features=draw.randint(17, 32), seed=seed)]
        kv_heads, batch = draw.randint(1, 3), draw.randint(1, 3)
        heads = draw.choices(kinds, k=kv_heads * draw.randint(1, 3))
        tensors = qkv(
            sum(lengths), batch=batch, heads=len(heads), kv_heads=kv_heads, dim=draw.randint(17, 32),
            value_dim=draw.randint(17, 32), dtype=draw.choice([torch.float32, torch.float64]),
        )  # fmt: skip
        if draw.random() < 0.5:  # As a model's projections leave them.
            tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
        mask = draw.choice([None, torch.rand(batch, sum(lengths)) < draw.random()])
        options = {"causal": draw.random() < 0.5, "scale": draw.choice([None, 0.3, -0.1])}
        try:
            check(tensors, heads, lengths, key_mask=mask, **options)
        except AssertionError as error:
            error.add_note(f"seed {seed}: {lengths}, {heads}, {options}")
            raise


@case
def features_beyond_the_range_of_float32():
    """Each rank's keys have weights some 2^200 times those of its neighbour's."""
    lengths = lengths_of(20, 20, 20)
    steps = torch.arange(sum(lengths))[:, None] // 20
    for rising, causal in itertools.product((True, False), repeat=2):
        q, k, v = qkv(sum(lengths), heads=1, dtype=torch.float64)
        offsets = steps if rising else steps.flip(0)
        check((q, k - 8 * offsets, v), Linear(), lengths, causal=causal)
        check((q.float(), (k - 150 * offsets).float(), v.float()), Linear("elu"), lengths, causal=causal)


@case
def later_tokens_change_nothing_earlier():
    lengths = lengths_of(30, 30, 30)
    tensors, outputs = qkv(sum(lengths), heads=5), []
    for _ in range(2):
        out = attend_distributed(*(shard_of(x, lengths) for x in tensors), KINDS)
        outputs.append(out[:, :, :10] if dist.get_rank() == len(lengths) - 1 else out)
        for x in tensors:
            x[:, :, -20:] *= 30
    assert torch.equal(*outputs)


@case
def inference_autocast_checkpointing_and_compiling():
    lengths = lengths_of(30, 9, 20)
    tensors = qkv(sum(lengths), heads=5)
    with torch.inference_mode():
        out = attend_distributed(*(shard_of(x, lengths) for x in tensors), KINDS)
    assert_near(out, shard_of(attend(*tensors, KINDS), lengths))
    with torch.autocast("cpu"):
        found = with_gradients(attend_distributed, [shard_of(x, lengths) for x in tensors], out, KINDS)
    plain = with_gradients(attend_distributed, [shard_of(x, lengths) for x in tensors], out, KINDS)
    assert all(map(torch.equal, found, plain))

    def recomputed(*arguments, **options):
        return checkpoint(attend_distributed, *arguments, use_reentrant=False, **options)

    def changed_in_place(*arguments, **options):
        return attend_distributed(*arguments, **options).mul_(2).div_(2)

    def compiled(*arguments, **options):
        return torch.compile(attend_distributed, backend="eager")(*arguments, **options)

    tensors = [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]
    for run in (recomputed, changed_in_place, compiled):
        check(tensors, KINDS, lengths, run=run)


@case
def groups_of_some_ranks():
    last = dist.get_world_size() - 1
    for members in ([last - 1, last], [last]):
        group, tensors = dist.new_group(members), qkv(23 * len(members), heads=5)
        with torch.random.fork_rng():
            if dist.get_rank() in members:
                check(tensors, KINDS, [23] * len(members), group=group, causal=False)
            else:
                with pytest.raises(TypeError, match="that this rank belongs to"):
                    attend_distributed(*tensors, KINDS, group=group)


@contextlib.contextmanager
def counting():
    """Yields the sizes of the messages that this rank hands to torch, and the bytes that each receive leaves
    it holding. Where the system counts what a process writes, nothing else may reach a socket."""
    sent, held, buffers = [], [], []
    batch, gather = dist.batch_isend_irecv, dist.all_gather

    def counted_batch(operations):
        sent.extend(op.tensor.nbytes for op in operations if op.op is dist.isend)
        buffers.extend(weakref.ref(op.tensor) for op in operations if op.op is dist.irecv)
        held.append(sum(buffer().nbytes for buffer in buffers if buffer() is not None))
        return batch(operations)

    def counted_gather(rows, row, group):
        sent.extend([row.nbytes] * (len(rows) - 1))
        return gather(rows, row, group)

    def written():
        return psutil.Process().io_counters().write_chars if sys.platform == "linux" else 0

    dist.barrier()
    before = written()
    with mock.patch.multiple(dist, batch_isend_irecv=counted_batch, all_gather=counted_gather):
        yield sent, held
    headers = 256 * (len(sent) + len(buffers) + 4)
    assert sys.platform != "linux" or sum(sent) <= written() - before <= sum(sent) + headers


def traffic(kind, tokens, causal, masked=False):
    """(bytes, messages) from all ranks, less greetings, for each pass. A token is 2 x 2 x 48 floats."""
    tensors = [x.requires_grad_() for x in qkv(tokens, heads=4, kv_heads=2)]
    mask = torch.ones(2, tokens, dtype=torch.bool) if masked else None
    attend_distributed(*tensors, kind, causal=causal, key_mask=mask).sum().backward()  # Loads the kernels.
    with counting() as (forward, _):
        out = attend_distributed(*tensors, kind, causal=causal, key_mask=mask)
    with counting() as (backward, _):
        out.sum().backward()
    others = dist.get_world_size() - 1
    totals = torch.tensor(
        [[sum(sizes) - GREETING * others, len(sizes) - others] for sizes in (forward, backward)]
    )
    dist.all_reduce(totals)
    return [tuple(total) for total in totals.tolist()]


TOKEN = 2 * 2 * 48 * 4


@case
def bytes_of_window_heads():
    links = dist.get_world_size() - 1
    pairs = links * (links + 1) // 2
    for tokens in (100, 1000):
        assert traffic(Window(33), tokens, True) == [(links * 32 * TOKEN, 2 * links)] * 2
        assert traffic(Window(33), tokens, False) == [(2 * links * 16 * TOKEN, 4 * links)] * 2
        assert traffic(Window(33, 4), tokens, True) == [(links * 36 * TOKEN, 2 * (2 * links - 1))] * 2
        wanted = [(links * 36 * TOKEN, 2 * (3 * links - 1))] * 2
        assert traffic(Window(33, 4), tokens, False) == wanted
        moved = links * 32 + pairs * 4
        wanted = [(moved * (TOKEN + 2), 3 * pairs), (moved * TOKEN, 2 * pairs)]
        assert traffic(Window(33, 4), tokens, True, masked=True) == wanted


@case
def bytes_of_linear_heads():
    for (kind, features), causal in itertools.product(
        [(Linear(features=20), 20), (Linear("elu"), 24)], (1, 0)
    ):
        messages = (dist.get_world_size() - 1) * (1 if causal else 2)
        wanted = [(messages * 2 * 2 * (24 + 2) * features * 4, messages)] * 2
        assert traffic(kind, 100, causal) == traffic(kind, 1000, causal) == wanted


@case
def bytes_of_full_heads():
    count = dist.get_world_size()
    for causal in (True, False):
        hops = count * (count - 1) // (2 if causal else 1)
        assert traffic(Full(), 100, causal) == [
            (hops * 100 * TOKEN, 8 * hops),
            (hops * 200 * TOKEN, 16 * hops),
        ]


@case
def the_ring_holds_two_quarters_of_a_shard():
    tensors = [x.requires_grad_() for x in qkv(400, heads=4, kv_heads=2)]
    with counting() as (_, held):
        out = attend_distributed(*tensors, Full(), causal=False)
    assert max(held) == 200 * TOKEN
    saved = {x.untyped_storage().data_ptr(): x.nbytes for x in out.grad_fn.saved_tensors if x is not None}
    assert sum(saved.values()) == sum(x.nbytes for x in (*tensors, out, out[..., 0]))
    with counting() as (_, held):
        out.sum().backward()
    assert max(held) <= 400 * TOKEN  # And two of gradients.


@contextlib.contextmanager
def raising_soon(error, cause):
    dist.barrier()
    begin = time.monotonic()
    with pytest.raises(error, match=cause):
        yield
    assert time.monotonic() - begin < 10


def arguments(heads=2, **sizes):
    return dict(zip("qkv", qkv(8, heads=heads, **sizes), strict=True), heads=Full())


def still_works():
    torch.manual_seed(0)
    check(qkv(sum(lengths_of(9, 9, 9)), heads=5), KINDS, lengths_of(9, 9, 9))


@case
def ranks_that_disagree_all_raise():
    last = dist.get_world_size() - 1
    for change, cause in [
        (arguments(batch=3), f"the batch size: rank 0 has 2, but rank {last} has 3"),
        (arguments(heads=4), "the number of query heads"),
        (arguments(kv_heads=1), "the number of key/value heads"),
        (arguments(dim=8), "the head size"),
        (arguments(value_dim=8), "the value size"),
        (arguments(dtype=torch.float16), "the dtype: rank 0 has torch.float32"),
        ({"heads": [Full(), Window(4)]}, r"head 1: rank 0 has Full\(\), but rank \d has Window\(size=4"),
        ({"causal": False}, "causal"),
        ({"scale": 0.5}, "scale"),
        ({"q": torch.zeros(2, 2, 8, 24, requires_grad=True)}, "whether gradients are needed"),
    ]:
        with raising_soon(ValueError, f"the ranks disagree on {cause}"):
            attend_distributed(**arguments() | (change if dist.get_rank() == last else {}))
    with raising_soon(ValueError, "seed=0.*seed=1"):
        attend_distributed(**arguments() | {"heads": Linear(seed=dist.get_rank())})
    with raising_soon(ValueError, "tokens together"):
        attend_distributed(*[torch.zeros(1).expand(1, 1, 2**28, 1)] * 3, Full())
    still_works()


@case
def bad_input_on_one_rank_raises_on_all():
    on_meta = {name: torch.zeros(2, 2, 8, 24, device="meta") for name in "qkv"}
    for number, (change, error, cause) in enumerate([
        ({"q": None}, TypeError, "q must be a dense torch tensor"),
        ({"k": torch.zeros(2, 8, 24)}, ValueError, r"must be \[batch, heads, tokens, dim\]"),
        ({"v": torch.zeros(2, 2, 8, 24).long()}, TypeError, "all the same"),
        ({"q": torch.zeros(2, 2, 5, 24)}, ValueError, "as many queries as keys"),
        ({"heads": "full"}, TypeError, "heads must be"),
        ({"heads": Window(4, tail=8)}, ValueError, "no heads with learned features"),
        ({"heads": Linear("learned", 8)}, ValueError, "no heads with learned features"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"causal": torch.ones(2)}, RuntimeError, "ambiguous"),
        ({"key_mask": torch.ones(2, 16, dtype=torch.bool)}, ValueError, r"\[2, 8\], not \[2, 16\]"),
        (on_meta, ValueError, "sends only tensors on cpu"),
    ]):  # fmt: skip
        culprit = number % dist.get_world_size()
        is_culprit = dist.get_rank() == culprit
        with raising_soon(*((error, cause) if is_culprit else (ValueError, f"on rank {culprit}: .*{cause}"))):
            attend_distributed(**arguments() | (change if is_culprit else {}))
        with raising_soon(error, cause):
            attend_distributed(**arguments() | change)
    with raising_soon(NotImplementedError, "forward mode"), torch.autograd.forward_ad.dual_level():
        attend_distributed(**arguments())
    still_works()


@case
def backward_passes_out_of_step_raise_on_all():
    is_first, x = dist.get_rank() == 0, torch.randn(2, 2, 8, 24, requires_grad=True)

    def loss(x=x):
        return attend_distributed(x, x, x, Full()).sum()

    losses = [loss(), loss()]
    with raising_soon(ValueError, "which call to differentiate"):
        losses[is_first].backward()
    total = loss()
    with raising_soon(ValueError, "rank 0 has a backward pass, but rank 1 has a forward pass"):
        (total.backward if is_first else loss)()
    total = loss()
    with raising_soon(NotImplementedError if is_first else ValueError, "no gradients of gradients"):
        torch.autograd.grad(total, x, create_graph=is_first)
    total = loss(changed := x * 1)
    if is_first:
        changed.add_(1)
    with raising_soon(RuntimeError if is_first else ValueError, "modified by an inplace operation"):
        total.backward()
    still_works()


@case
def the_gpu_kernels_under_the_interpreter():
    """They must keep the same lse as the portable sums that they are merged with."""
    if not target.HAS_TRITON or dist.get_world_size() > 2:
        return
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter

    interpreter.install()
    with mock.patch.object(target, "DEVICE_TYPE", "cpu"), mock.patch.object(portable, "run", None):
        check(qkv(24, batch=1, heads=4), KINDS[:1] + KINDS[2:], (3, 21))
        mask = torch.rand(1, 9) < 0.7
        check(qkv(9, batch=1, heads=4), KINDS[:1] + KINDS[2:], (1, 8), causal=False, key_mask=mask)


@case
def a_rank_that_exits_makes_the_others_raise():
    """The last case, for that reason."""
    dist.barrier()
    if dist.get_rank() > 0:
        with pytest.raises(RuntimeError, match="by peer"):
            attend_distributed(**arguments())


def main(folder, rank, ranks):
    logging.getLogger("twinyoke").setLevel(logging.ERROR)
    torch.set_num_threads(1)
    store = dist.FileStore(str(folder / "store"), ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=datetime.timedelta(minutes=3)
    )
    for name, function in CASES.items():
        torch.manual_seed(0)
        begin = time.monotonic()
        function()
        print(f"{name} passed in {time.monotonic() - begin:.1f} s", flush=True)
    os._exit(0)  # The group has lost a rank, and cannot be closed in order.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
