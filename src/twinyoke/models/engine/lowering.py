"""Cut a graph into stages: each product and each `Mixing` node, after a row program that makes its input.

A value is computed in the first row program that needs it. It is inlined if it is used once, element by
element; otherwise it goes to scratch, or to a buffer if a later stage reads it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from twinyoke.attention.cpu.forward import DTYPES
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.matmul.int8 import activation_words, block_size
from twinyoke.kernels.cpu.matmul.rotation import rotated_width
from twinyoke.kernels.cpu.step import rows
from twinyoke.kernels.cpu.step.pages import Append
from twinyoke.kernels.cpu.target import Target

from ..mapped import stored
from .graph import (
    Attention,
    CannotCapture,
    Computed,
    Embedding,
    ExpertProduct,
    Input,
    Mixing,
    Node,
    Part,
    Product,
    Recurrence,
    Shared,
    TopK,
    View,
    contiguous_strides,
)
from .pages import CacheLayout
from .products import Int8Weights, Weights
from .stages import OUTPUT, TOKEN_PLACES, Buffer, Constant, KernelStage, RowStage, Stage

_LARGEST_STRIDE = 16
"""A vector of strided elements is loaded with all that lies between them."""


def lower(
    nodes: list[Node],
    given: Mapping[View, str],
    result: View,
    weights: Weights,
    cache: CacheLayout,
    target: Target,
) -> list[Stage]:
    """The stages that write `result` to the output. `given` names the values that are inputs."""
    lowering = _Lowering(given, weights, cache, target)
    end = Computed(result.size, [Part(None, (result,), result.shape, 0, contiguous_strides(result.shape))])
    roots = lowering.plan(nodes, end)
    output = Buffer(result.size, OUTPUT)
    if isinstance(result.node, Product) and result == result.node.whole():
        lowering.buffers[result.node] = output
        roots.pop()
    else:
        lowering.buffers[end] = output
    for root in roots:
        lowering.add(root)
    return lowering.stages


class _Lowering:
    def __init__(
        self, given: Mapping[View, str], weights: Weights, cache: CacheLayout, target: Target
    ) -> None:
        self.weights, self.cache, self.target = weights, cache, target
        self.buffers: dict[Node, Buffer] = {
            view.node: Buffer(view.size, name) for view, name in given.items()
        }
        self.stages: list[Stage] = []
        self.readers: dict[Node, list[Node]] = defaultdict(list)
        self.root_of: dict[Node, Node] = {}
        """The product, attention or end that each node is first computed for."""

    def plan(self, nodes: list[Node], end: Node) -> list[Node]:
        """The products and attentions that `end` needs, in order, and then `end`."""
        self.readers[end] = []
        for node in (end, *reversed(nodes)):
            if node in self.readers and node not in self.buffers:
                for view in node.reads():
                    self.readers[view.node].append(node)
        roots = [node for node in nodes if node in self.readers and isinstance(node, Product | Mixing)] + [
            end
        ]
        for root in roots:
            pending = [root]
            while pending:
                if (node := pending.pop()) not in self.root_of and node not in self.buffers:
                    self.root_of[node] = root
                    pending += [view.node for view in node.reads()]
        return roots

    def add(self, root: Node) -> None:
        program = _Program(self, root)
        if isinstance(root, Product):
            x = self._product_input(program, root)
        elif isinstance(root, Attention):
            x = self._queries(program, root)
        elif isinstance(root, Recurrence):
            x = self._row_of(program, root.operands)
        else:
            program.compute(root, program.slot(self.buffers[root]))
            self.stages += program.stages()
            return
        choices = self._row_of(program, [root.choices]) if isinstance(root, ExpertProduct) else None
        out = self.buffers.setdefault(root, Buffer.of_floats(root.size))
        self.stages += [*program.stages(), KernelStage(root, x, out, choices)]

    def _row_of(self, program: _Program, views: list[View]) -> Buffer:
        """A buffer that has the views one after another."""
        if len(views) == 1 and (node := views[0].node) in self.buffers and views[0] == node.whole():
            return self.buffers[node]
        row, offset = Buffer.of_floats(sum(view.size for view in views)), 0
        for view in views:
            program.padded(view, (1, *view.shape)[-1], program.slot(row), offset=offset)
            offset += view.size
        return row

    def _product_input(self, program: _Program, product: Product) -> Buffer:
        weights, view, depth = self.weights[product], product.x, product.depth
        if not isinstance(weights, Int8Weights):
            return self._row_of(program, [view])
        width, count = rotated_width(depth), view.size // depth
        block = block_size(width)
        x = Buffer(count * weights.passes * activation_words(self.target, width, block))
        scaled = program.padded(view, width, program.scratch(count * width), weights.factors)
        program.steps.append(rows.Quantize(scaled, count, width, block, weights.passes, program.slot(x)))
        return x

    def _queries(self, program: _Program, attention: Attention) -> Buffer:
        """The program also writes the keys and values to the cache."""
        layer = self.cache.layers[attention.layer]
        page, heads, kv_heads = layer.shape.format, layer.shape.heads, layer.shape.kv_heads
        queries = Buffer.of_floats(heads * page.query_words(self.target))
        if page.is_int8:
            factors = layer.query_factors.repeat(layer.shape.group, 0)
            scaled = program.padded(attention.q, page.dim, program.scratch(heads * page.dim), factors)
            program.steps.append(rows.Quantize(scaled, heads, page.dim, page.dim, 1, program.slot(queries)))
        else:
            program.padded(attention.q, page.dim, program.slot(queries))
        if attention.lender:
            return queries
        key_factors = layer.key_factors if page.is_int8 else None
        keys = program.padded(attention.k, page.dim, program.scratch(kv_heads * page.dim), key_factors)
        values = program.padded(attention.v, page.dim, program.scratch(kv_heads * page.dim))
        token = program.slot(Buffer(0, TOKEN_PLACES))
        program.steps.append(
            Append(page, kv_heads, keys, values, token, program.array(self.cache.homes[attention.layer]))
        )
        return queries


class _Program:
    """One row program, as it is built."""

    def __init__(self, lowering: _Lowering, root: Node) -> None:
        self._lowering, self._root = lowering, root
        self.steps: list[rows.Step] = []
        self._slots: list[Buffer | Constant | int] = []
        self._slot_of: dict[Node, int] = {}

    def stages(self) -> list[Stage]:
        if not self.steps:
            return []
        sizes = tuple(slot if isinstance(slot, int) else None for slot in self._slots)
        kernel = jit.load(rows.RowProgram(sizes, tuple(self.steps)), self._lowering.target)
        return [RowStage(kernel, [slot for slot in self._slots if not isinstance(slot, int)])]

    def slot(self, memory: Buffer | Constant | int) -> int:
        self._slots.append(memory)
        return len(self._slots) - 1

    def scratch(self, floats: int) -> int:
        return self.slot(int(floats))

    def array(self, array: Any) -> int:
        array = np.ascontiguousarray(array)
        return self.slot(Constant(array.ctypes.data, array))

    def padded(self, view: View, width: int, slot: int, factors: Any = None, offset: int = 0) -> int:
        """Copy a view, times `factors` that broadcast to it, into rows padded to `width`. Returns `slot`."""
        groups, columns = (1, 1, *view.shape)[-2:]
        value = self._value(view)
        if factors is not None:
            place = rows.Place(self.array(factors), 0, columns if groups > 1 and factors.ndim > 1 else 0)
            value = rows.Apply("mul", (value, place))
        self.steps.append(rows.Loop(groups, columns, value, rows.Place(slot, offset, width)))
        if columns < width:
            self.steps.append(
                rows.Loop(groups, width - columns, 0.0, rows.Place(slot, offset + columns, width))
            )
        return slot

    def compute(self, node: Node, slot: int) -> None:
        if isinstance(node, Embedding):
            table = stored(node.table)
            if not table.is_contiguous():
                raise CannotCapture("an embedding is not contiguous")
            source = self.slot(Constant(table.data_ptr(), table))
            indices, count = (
                rows.Place(self._slot_holding(node.indices.node), node.indices.offset),
                node.indices.size,
            )
            self.steps.append(
                rows.Lookup(source, indices, count, DTYPES[table.dtype], node.size // count, slot)
            )
            return
        if isinstance(node, TopK):
            scores = self.padded(node.x, node.x.size, self.scratch(node.x.size))
            self.steps.append(rows.Largest(scores, node.x.size, node.size // 2, slot))
            return
        assert isinstance(node, Computed)
        for part in node.parts:
            groups, width = (1, 1, *part.shape)[-2:]
            into = _place(slot, part.offset, part.shape, part.strides)
            self.steps.append(rows.Loop(groups, width, self._apply(part), into, part.reduction))

    def _apply(self, part: Part) -> rows.Expression:
        operands = tuple(self._value(x) if isinstance(x, View) else x for x in part.operands)
        return rows.Apply(part.function, operands) if part.function else operands[0]

    def _value(self, view: View) -> rows.Expression:
        node, lowering = view.node, self._lowering
        if isinstance(node, Computed) and node not in lowering.buffers and len(lowering.readers[node]) == 1:
            part, *others = node.parts
            is_alike = view.shape in (part.shape, (1, *part.shape)) and view.is_contiguous
            if is_alike and not (others or part.reduction or view.offset):
                return self._apply(part)
        return _place(self._slot_holding(node), view.offset, view.shape, view.strides)

    def _slot_holding(self, node: Node) -> int:
        """The node is computed if this is its first use."""
        lowering = self._lowering
        if node not in self._slot_of:
            if node in lowering.buffers:
                slot = self.slot(lowering.buffers[node])
            elif isinstance(node, Shared):
                slot = self.slot(Constant(node.tensor.data_ptr(), node.tensor))
            elif isinstance(node, Input):
                raise CannotCapture(f"its output layer reads the input {node.name!r}")
            else:
                if any(lowering.root_of[reader] is not self._root for reader in lowering.readers[node]):
                    slot = self.slot(lowering.buffers.setdefault(node, Buffer.of_floats(node.size)))
                else:
                    slot = self.scratch(node.size)
                self.compute(node, slot)
            self._slot_of[node] = slot
        return self._slot_of[node]


def _place(slot: int, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> rows.Place:
    (groups, width), (group_stride, stride) = (1, 1, *shape)[-2:], (0, 0, *strides)[-2:]
    if stride > _LARGEST_STRIDE and width > 1:
        raise CannotCapture(f"it reads elements that lie {stride} apart")
    return rows.Place(slot, offset, group_stride if groups > 1 else 0, stride if width > 1 else 1)
