"""Describe a launch's arithmetic and memory traffic to the cost model in `tiling.py`."""

import functools
import math
from collections.abc import Sequence
from typing import cast

import torch

from twinyoke.kernels.operator import PRODUCTS, TENSORS, LaunchLayout, Operator, Sweep
from twinyoke.planning.cost import Work
from twinyoke.planning.machine import DType, Host, Machine, Processor
from twinyoke.planning.placement import Places
from twinyoke.planning.profiles import assumed_machine, host_of, local_machine
from twinyoke.planning.program import HOST

from .nodes import NAMES, Node
from .tiling import Fusable, SweepWork, TileSizes, best_tiles

_OPERATIONS = {"cast": 0, "div": 4, "sqrt": 4, "attend": 18} | dict.fromkeys(
    ("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"), 20
)
"""Vector operations that an op takes, if not 1."""
_MOVE_OPERATIONS = 6
"""Vector operations to load or store one element."""


def _item_bytes(dtype: str) -> int:
    return int(getattr(torch, dtype).itemsize)


def _weights_of(operator: Operator, product: int) -> list[int]:
    return operator.named(["weight"], operator.needed([operator.ops[product].args[1]]))


def _sweep_work(operator: Operator, widths: Sequence[int], sweep: Sweep) -> SweepWork:
    ops, width = operator.ops, widths[sweep.along]
    computed = [i for i in sweep.ops if ops[i].wide and i not in sweep.loads]
    products, attends = operator.named(["product"], computed), operator.named(["attend"], sweep.folds)
    moved = [*operator.named(["input"], computed), *(operator.outputs[place] for place in sweep.stores)]
    weights = sum(
        widths[i] * widths[weight] * _item_bytes(ops[weight].dtype)
        for i in (*products, *attends)
        for weight in _weights_of(operator, i)
    )
    operations = sum(_OPERATIONS.get(ops[i].name, 1) for i in (*computed, *sweep.folds))
    return SweepWork(
        width,
        tuple(widths[ops[i].args[0]] for i in products),
        operations + _MOVE_OPERATIONS * len(moved),
        tuple(widths[i] for i in attends),
        width * sum(_item_bytes(ops[i].dtype) for i in moved),
        weights,
        sweep.divides,
    )


def describe(operator: Operator, layout: LaunchLayout) -> Fusable:
    ops, widths = operator.ops, layout.widths
    dtypes = [ops[ops[i].args[1]].dtype for i in operator.named(PRODUCTS)]
    dtype = "float64" if operator.is_double else max(dtypes, key=_item_bytes, default="float32")
    kept = {i for sweep in operator.sweeps for i in (*sweep.keeps, *sweep.lefts)}
    kept.update(operator.named(["attend"]))
    heights = {weight: widths[i] for i in operator.named(PRODUCTS) for weight in _weights_of(operator, i)}
    tensors = [(i, layout.strides[int(ops[i].value)]) for i in operator.named(TENSORS)]
    total = 0
    for i, strides in (*tensors, *zip(operator.outputs, layout.strides[len(tensors) :], strict=True)):
        sizes = (*layout.batch, heights.get(i, layout.rows), widths[i])
        elements = math.prod(size for size, stride in zip(sizes, strides, strict=True) if stride)
        total += _item_bytes(ops[i].dtype) * elements
    return Fusable(
        cast(DType, dtype),
        math.prod(layout.batch),
        layout.rows,
        tuple(_sweep_work(operator, widths, sweep) for sweep in operator.sweeps),
        sum(widths[i] for i in kept) * max(4, _item_bytes(dtype)),
        total,
        operator.divides,
    )


def separate_ops(roots: Sequence[Node]) -> list[tuple[str, Work]]:
    """The torch calls that `roots` came from, as they would run in eager torch."""
    found: dict[Node, tuple[str, Work]] = {}

    def visit(call: Node) -> None:
        inner, waiting = {call: None}, list(call.args)
        operands: dict[Node, None] = {}
        while waiting:
            node = waiting.pop()
            if node.call or node.name == "input":
                operands[node] = None
            elif node.args and node not in inner:
                inner[node] = None
                waiting += node.args
        products = [node for node in inner if node.name in PRODUCTS]
        for node in products:
            if node.name == "attend":  # Its softmax was left out of the expression.
                softmax = Node("exp", node.args[1].dtype, node.args[0].shape, [node.args[0]])
                softmax.call = "softmax"
                operands = {node: None for node in operands if node.shape != softmax.shape} | {softmax: None}
        for node in reversed(operands):
            if node.call and node not in found:
                visit(node)
        moved = sum(node.rows * node.width * node.dtype.itemsize for node in (call, *operands))
        if products:
            (matmul,), (left, right) = products, products[0].args
            dtype = cast(DType, NAMES[right.dtype])
            work = Work("eager", dtype, 2 * matmul.rows * matmul.width * left.width, matmul.rows, moved)
        else:
            operations = sum(node.rows * node.width * _OPERATIONS.get(node.name, 1) for node in inner)
            dtype = "float64" if call.dtype == torch.float64 else "float32"
            work = Work("elementwise", dtype, operations, 1, moved)
        found[call] = (call.call or "copy", work)

    for root in roots:
        if root not in found:
            visit(root)
    return list(found.values())


def host(machine: Machine, threads: int) -> Host:
    """The machine's host on `threads` cores, or the assumed host if it has no float32 matmul rate."""
    usable = machine if _can_multiply(host_of(machine), "float32") else assumed_machine()
    return host_of(usable).with_units(threads)


def accelerator(machine: Machine, device: torch.device) -> Processor | None:
    """None if the profile does not describe the device."""
    return next((card for card in machine.accelerators if card.name == str(device)), None)


def _can_multiply(processor: Host, dtype: DType) -> bool:
    return Places(processor, ()).can(HOST, Work("fused", dtype, 1, 1))


def host_for(machine: Machine, work: Fusable, threads: int) -> tuple[Host, Fusable]:
    """Work in a type that the host has no rate for is priced as float32."""
    processor = host(machine, threads)
    return processor, work if _can_multiply(processor, work.dtype) else work._replace(dtype="float32")


def host_tiles(operator: Operator, layout: LaunchLayout, threads: int) -> TileSizes:
    return _host_tiles(operator, layout, threads, local_machine())


@functools.lru_cache(maxsize=1024)
def _host_tiles(operator: Operator, layout: LaunchLayout, threads: int, machine: Machine) -> TileSizes:
    return best_tiles(*host_for(machine, describe(operator, layout), threads))
