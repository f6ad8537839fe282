"""FLASH_ATTN_EXT on the device `host`."""

from collections.abc import Callable

from twinyoke.kernels.cpu.attention import masked
from twinyoke.kernels.cpu.attention.operands import Sizes
from twinyoke.kernels.cpu.attention.softmax import Scoring
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.rows import Strided
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job, token_span

from .alibi import slopes
from .device import FLOATS, Op, Tensor

_MAX_HEAD = 576


def refuses(op: Op) -> str | None:
    k, v, mask = op.input(1), op.input(2), op.inputs[3]
    if unread := sorted({k.type, v.type} - FLOATS.keys()):
        return f"there is no kernel for a {unread[0]} cache"
    if op.inputs[5]:
        return "it picks its keys from the cache by a list"
    if k.shape[:2] != v.shape[:2] or (mask and mask.type != "f16"):
        return "its keys and values are shared differently, or its mask is not f16"
    return f"its heads are wider than {_MAX_HEAD}" if max(k.shape[3], v.shape[3]) > _MAX_HEAD else None


def jobs(op: Op, target: Target, count: int, workspace: Callable[[int], int]) -> list[Job]:
    q, k, v, (mask, sinks) = op.input(0), op.input(1), op.input(2), op.inputs[3:5]
    (batch, heads, queries, dim), keys, width = q.shape, k.shape[2], target.tile_columns
    sizes = Sizes(FLOATS[k.type], Sizes.padded(dim), Sizes.padded(v.shape[3]))
    kernel = jit.load(masked.Masked(sizes, FLOATS[v.type], bool(op.options["softcap"])), target)
    mask_batch, mask_heads = mask.shape[:2] if mask else (1, 1)
    tiles = mask_batch * mask_heads * -(-queries // width)
    notes = workspace(8 * masked.NOTE_WORDS * tiles * -(-keys // masked.key_block(target)))
    values = (_strided(mask) if mask else Strided(0, 0, 0, 0, 0, 0))._replace(columns=keys)
    surveyed = masked.Mask(values, mask_batch, mask_heads, queries, notes)
    out, factors = _strided(op.output), slopes(heads, op.options["max_bias"])
    span = token_span(queries, width, masked.MAX_SPAN, batch * heads, 3 * count)
    arguments = masked.Arguments(
        _strided(q),
        _strided(k),
        _strided(v),
        out._replace(head_stride=out.row_stride, row_stride=out.head_stride),
        surveyed,
        Scoring(op.options["scale"], op.options["softcap"], 0),
        factors.ctypes.data,
        sinks.address if sinks else 0,
        heads,
        heads // k.shape[1],
        batch // k.shape[0],
        span,
    )
    return [
        Job(jit.load(masked.Survey(), target), tiles, surveyed),
        Job(kernel, batch * heads * -(-queries // span), arguments, factors),
    ]


def _strided(tensor: Tensor) -> Strided:
    batch, head, row, column = (step // tensor.block_bytes for step in tensor.strides)
    return Strided(tensor.address, batch, head, row, column, tensor.shape[3])
