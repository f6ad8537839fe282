"""FLASH_ATTN_EXT on the device `host`."""

from collections.abc import Callable

from twinyoke.kernels.cpu.attention import softmax
from twinyoke.kernels.cpu.attention.mask import NOTE_WORDS, Arguments, Mask, MaskedKeys, Survey
from twinyoke.kernels.cpu.attention.operands import ABSENT, Operands, Sizes
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.rows import Strided
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job, token_span

from .alibi import slopes
from .device import FLOATS, Op, Tensor

_MAX_HEAD = 576
_MAX_SPAN = 512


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
    source = softmax.Softmax(MaskedKeys, sizes, FLOATS[v.type], bool(op.options["softcap"]))
    mask_batch, mask_heads = mask.shape[:2] if mask else (1, 1)
    tiles = mask_batch * mask_heads * -(-queries // width)
    notes = workspace(8 * NOTE_WORDS * tiles * -(-keys // MaskedKeys.block_size(target)))
    values = (_strided(mask) if mask else ABSENT)._replace(columns=keys)
    surveyed = Mask(values, mask_batch, mask_heads, queries, notes)
    out, factors = _strided(op.output), slopes(heads, op.options["max_bias"])
    out = out._replace(head_stride=out.row_stride, row_stride=out.head_stride)  # It lies [query, head].
    operands = Operands(_strided(q), _strided(k), _strided(v), out, queries, keys)
    span = token_span(queries, width, _MAX_SPAN, batch * heads, 3 * count)
    sharing = heads // k.shape[1], batch // k.shape[0]
    arguments = (
        softmax.Arguments(operands, softmax.Scoring(op.options["scale"], op.options["softcap"], 0), span),
        Arguments(surveyed, factors.ctypes.data, sinks.address if sinks else 0, heads, *sharing),
    )
    return [
        Job(jit.load(Survey(), target), tiles, surveyed),
        Job(jit.load(source, target), batch * heads * -(-queries // span), arguments, factors),
    ]


def _strided(tensor: Tensor) -> Strided:
    batch, head, row, column = (stride // tensor.block_bytes for stride in tensor.strides)
    return Strided(tensor.address, batch, head, row, column, tensor.shape[3])
