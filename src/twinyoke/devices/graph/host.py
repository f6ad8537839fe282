"""Our CPU kernels as a device. It works on ggml's own memory, so nothing is ever uploaded."""

import platform
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import numpy.typing as npt

from twinyoke.kernels.cpu import jit
from twinyoke.kernels.cpu.attention import masked
from twinyoke.kernels.cpu.attention.operands import Sizes
from twinyoke.kernels.cpu.attention.softmax import Scoring
from twinyoke.kernels.cpu.code import round_up
from twinyoke.kernels.cpu.replay import Replayer
from twinyoke.kernels.cpu.rows import DType, Strided
from twinyoke.kernels.cpu.target import host_byte_target, host_target
from twinyoke.kernels.cpu.threads import Job, Team
from twinyoke.kernels.cpu.weights import integer
from twinyoke.kernels.cpu.weights.floating import FloatProduct
from twinyoke.kernels.cpu.weights.formats import FORMATS, INTERLEAVED
from twinyoke.kernels.cpu.weights.panels import MAX_SPAN, Product, Stack

from .alibi import slopes
from .device import Device, Op, Tensor

REPACKED = "CPU_REPACK"
"""The buffer type in which ggml interleaves the rows of some weights."""
_FLOATS: dict[str, DType] = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
_MAX_HEAD = 576
_TASKS_PER_THREAD = 3


class Host(Device):
    """It takes addresses from the op, and writes the result where the op says."""

    name = "host"
    ops = frozenset({"MUL_MAT", "FLASH_ATTN_EXT"})

    def __init__(self, team: Team | None = None, *, always: bool = False) -> None:
        """With `always`, it takes whatever it can run, and the cost model is not asked."""
        target = host_target()
        if target is None:
            raise ValueError("the device host needs a CPU with AVX2 or NEON")
        self.target, self.byte_target, self.always = target, host_byte_target(), always
        self._team = team
        self._idle: list[Replayer] = []

    def refuses(self, op: Op) -> str | None:
        if not all(tensor.has_dense_rows for tensor in (*op.inputs, op.output) if tensor):
            return "its rows are not contiguous"
        if op.input(op.name == "MUL_MAT").type != "f32":
            return "its activations are not f32"
        return self._refuses_product(op) if op.name == "MUL_MAT" else _refuses_attention(op)

    def _refuses_product(self, op: Op) -> str | None:
        weights = op.input(0)
        if op.options["hint"]:
            return "ggml has a fast transform for this matrix"
        if weights.type in _FLOATS:
            return None
        if weights.type not in FORMATS:
            return f"there is no kernel for {weights.type} weights"
        if self.byte_target is None:
            return "this CPU has no instruction for dot products of bytes"
        if weights.buffer_type == REPACKED and (weights.type not in INTERLEAVED or not _is_x86()):
            return f"ggml has repacked these {weights.type} weights in a layout that no kernel reads"
        return None

    def upload(self, array: npt.NDArray[Any], tensor: Tensor) -> npt.NDArray[Any]:
        return array

    def download(self, value: npt.NDArray[Any], into: npt.NDArray[Any]) -> None:
        np.copyto(into, value)

    def run(self, op: Op, inputs: list[Any]) -> None:
        self.repeat(op[:3] + tuple(op.options.items()), lambda: op, 1)

    def repeat(self, key: Hashable, read: Callable[[], Op], count: int) -> None:
        """Run an op on `count` threads. Reading and planning it take longer than a small product, so they
        are skipped for a key that has been seen."""

        def plan(workspace: Callable[[int], int]) -> list[Job]:
            op = read()
            return (self._multiply if op.name == "MUL_MAT" else self._attend)(op, count, workspace)

        try:
            replayer = self._idle.pop()
        except IndexError:
            replayer = Replayer(self._team)
        replayer.run((key, count), plan, count)
        self._idle.append(replayer)

    def _multiply(self, op: Op, count: int, workspace: Callable[[int], int]) -> list[Job]:
        weights, x = op.input(0), op.input(1)
        (outer, inner, tokens, depth), rows = x.shape, weights.shape[2]

        def product(kernel: jit.Kernel, height: int, width: int, activations: Stack) -> Job:
            panels = outer * inner * -(-rows // width)
            span = _span(tokens, height, MAX_SPAN, panels, count)
            sharing = outer // weights.shape[0], inner // weights.shape[1]
            stacks = _stack(weights), activations, _stack(op.output)
            return Job(
                kernel,
                panels * -(-tokens // span),
                Product(*stacks, inner, *sharing, rows, tokens, depth, span),
            )

        if weights.type in _FLOATS:
            height, vectors = self.target.long_tile
            kernel = jit.load(FloatProduct(_FLOATS[weights.type]), self.target)
            return [product(kernel, height, vectors * self.target.lanes, _stack(x))]
        target = self.byte_target
        assert target
        quantize = integer.Quantize(weights.type)
        tiles, size = -(-tokens // target.tile_rows), quantize.tile_bytes(depth, target)
        quantized = Stack(workspace(outer * inner * tiles * size), inner * tiles * size, tiles * size, size)
        arguments = integer.Quantizing(_stack(x), quantized.address, inner, tokens, depth)
        kernel = jit.load(integer.IntegerProduct(weights.type, weights.buffer_type == REPACKED), target)
        return [
            Job(jit.load(quantize, target), outer * inner * tiles, arguments),
            product(kernel, target.tile_rows, target.tile_columns, quantized),
        ]

    def _attend(self, op: Op, count: int, workspace: Callable[[int], int]) -> list[Job]:
        q, k, v, (mask, sinks) = op.input(0), op.input(1), op.input(2), op.inputs[3:5]
        (batch, heads, queries, dim), keys, width = q.shape, k.shape[2], self.target.tile_columns
        sizes = Sizes(_FLOATS[k.type], Sizes.padded(dim), Sizes.padded(v.shape[3]))
        kernel = jit.load(masked.Masked(sizes, _FLOATS[v.type], bool(op.options["softcap"])), self.target)
        mask_batch, mask_heads = mask.shape[:2] if mask else (1, 1)
        tiles = mask_batch * mask_heads * -(-queries // width)
        notes = workspace(8 * masked.NOTE_WORDS * tiles * -(-keys // masked.key_block(self.target)))
        values = (_strided(mask) if mask else Strided(0, 0, 0, 0, 0, 0))._replace(columns=keys)
        surveyed = masked.Mask(values, mask_batch, mask_heads, queries, notes)
        out, factors = _strided(op.output), slopes(heads, op.options["max_bias"])
        span = _span(queries, width, masked.MAX_SPAN, batch * heads, 3 * count)
        arguments = masked.Arguments(
            _strided(q),
            _strided(k),
            _strided(v),
            out._replace(head_step=out.row_step, row_step=out.head_step),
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
            Job(jit.load(masked.Survey(), self.target), tiles, surveyed),
            Job(kernel, batch * heads * -(-queries // span), arguments, factors),
        ]


def _is_x86() -> bool:
    return platform.machine().lower() in ("x86_64", "amd64")


def _refuses_attention(op: Op) -> str | None:
    k, v, mask = op.input(1), op.input(2), op.inputs[3]
    if unread := sorted({k.type, v.type} - _FLOATS.keys()):
        return f"there is no kernel for a {unread[0]} cache"
    if op.inputs[5]:
        return "it picks its keys from the cache by a list"
    if k.shape[:2] != v.shape[:2] or (mask and mask.type != "f16"):
        return "its keys and values are shared differently, or its mask is not f16"
    return f"its heads are wider than {_MAX_HEAD}" if max(k.shape[3], v.shape[3]) > _MAX_HEAD else None


def _span(tokens: int, tile: int, most: int, pieces: int, count: int) -> int:
    """Tokens in a task. Each task repacks its operand, so they are cut only to give every thread work."""
    wanted = -(-_TASKS_PER_THREAD * count // pieces) if count > 1 else 1
    spans = max(-(-tokens // most), min(wanted, tokens // 64))
    return int(round_up(-(-tokens // spans), tile))


def _stack(tensor: Tensor) -> Stack:
    return Stack(tensor.address, *tensor.strides[:3])


def _strided(tensor: Tensor) -> Strided:
    batch, head, row, column = (step // tensor.block_bytes for step in tensor.strides)
    return Strided(tensor.address, batch, head, row, column, tensor.shape[3])
