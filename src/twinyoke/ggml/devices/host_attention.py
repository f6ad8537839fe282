"""FLASH_ATTN_EXT on the device `host`."""

from collections.abc import Callable, Sequence

import numpy as np

from twinyoke.kernels.cpu.attention import decode, masked_decode, softmax
from twinyoke.kernels.cpu.attention.mask import NOTE_WORDS, Arguments, Mask, MaskedKeys, Survey
from twinyoke.kernels.cpu.attention.operands import ABSENT, Operands, Sizes
from twinyoke.kernels.cpu.attention.skipping import cutoff_word
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.rows import RowType, Strided
from twinyoke.kernels.cpu.target import Target
from twinyoke.kernels.cpu.threads import Job, token_span

from .alibi import slopes
from .device import FLOATS, Op, Tensor

_CACHES: dict[str, RowType] = {**FLOATS, "q8_0": "q8_0"}
_MAX_HEAD = 576
_MAX_SPAN = 512


def refuses(op: Op) -> str | None:
    k, v, mask = op.input(1), op.input(2), op.inputs[3]
    if unread := sorted({k.type, v.type} - _CACHES.keys()):
        return f"there is no kernel for a {unread[0]} cache"
    if op.inputs[5]:
        return "it picks its keys from the cache by a list"
    if k.shape[:2] != v.shape[:2] or (mask and mask.type != "f16"):
        return "its keys and values are shared differently, or its mask is not f16"
    return f"its heads are wider than {_MAX_HEAD}" if max(k.shape[3], v.shape[3]) > _MAX_HEAD else None


def jobs(
    op: Op, target: Target, count: int, workspace: Callable[[int], int], thresholds: Sequence[float]
) -> list[Job]:
    """`thresholds` has one for each head, or none."""
    q, k, v, (mask, sinks) = op.input(0), op.input(1), op.input(2), op.inputs[3:5]
    (batch, heads, queries, dim), (kv_batch, kv_heads, keys, _) = q.shape, k.shape
    sizes = Sizes(_CACHES[k.type], Sizes.padded(dim), Sizes.padded(v.shape[3]))
    variant = _CACHES[v.type], bool(op.options["softcap"]), any(thresholds)
    mask_batch, mask_heads = mask.shape[:2] if mask else (1, 1)
    tiles = mask_batch * mask_heads * -(-queries // target.tile_columns)
    is_step = queries <= decode.MAX_QUERIES
    notes = 0 if is_step else workspace(8 * NOTE_WORDS * tiles * -(-keys // MaskedKeys.block_size(target)))
    values = (_strided(mask) if mask else ABSENT)._replace(columns=keys)
    surveyed = Mask(values, mask_batch, mask_heads, queries, notes)
    out, factors = _strided(op.output), slopes(heads, op.options["max_bias"])
    out = out._replace(head_stride=out.row_stride, row_stride=out.head_stride)  # It lies [query, head].
    operands = Operands(_strided(q), _strided(k), _strided(v), out, queries, keys)
    scoring = softmax.Scoring(op.options["scale"], op.options["softcap"], 0)
    cutoffs = np.array([cutoff_word(threshold) for threshold in thresholds or [0] * heads], np.int64)
    tables = factors.ctypes.data, sinks.address if sinks else 0, cutoffs.ctypes.data
    masking = Arguments(surveyed, *tables, heads, heads // kv_heads, batch // kv_batch)
    if is_step:
        rows = masked_decode.tile_rows(queries * heads // kv_heads)
        source = masked_decode.MaskedDecode(sizes.dtype, dim, v.shape[3], *variant, rows)
        job = masked_decode.job(source, target, operands, scoring, masking, batch, count, workspace)
        return [job._replace(keep=(job.keep, factors, cutoffs))]
    span = token_span(queries, target.tile_columns, _MAX_SPAN, batch * heads, 3 * count)
    kernel = jit.load(softmax.Softmax(MaskedKeys, sizes, *variant), target)
    arguments = softmax.Arguments(operands, scoring, span), masking
    return [
        Job(jit.load(Survey(), target), tiles, surveyed),
        Job(kernel, batch * heads * -(-queries // span), arguments, (factors, cutoffs)),
    ]


def _strided(tensor: Tensor) -> Strided:
    unit = tensor.block_bytes if tensor.block == 1 else 1
    batch, head, row, column = (stride // unit for stride in tensor.strides)
    return Strided(tensor.address, batch, head, row, column, tensor.shape[3])
