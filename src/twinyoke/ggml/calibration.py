"""The cost model's rates for the device host: our kernel and ggml's, timed in turns on this machine.

Each kind of op is timed when it is first met, for a tenth of a second on one thread, and kept in the cache.
"""

import contextlib
import functools
import hashlib
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from twinyoke.files import cache_folder, write_atomically
from twinyoke.kernels.cpu.codegen.jit import sources_digest
from twinyoke.planning.profiles import host_of, local_machine

from .bindings import Ggml
from .devices.device import Op
from .devices.host import REPACKED, Host
from .nodes import fingerprint, read_op
from .offload import Rates
from .workbench import Workbench

_TOKENS = (1, 4, 16, 64, 256)
_ROWS, _DEPTH, _KEYS = 512, 1024, 512
_ROUNDS = 4


class _Kind(NamedTuple):
    types: tuple[str, ...]
    repacked: bool = False
    head_sizes: tuple[int, ...] = ()


def operations_of(op: Op) -> float:
    """In its products. Attention counts masked keys too, which both sides skip."""
    if op.name in ("MUL_MAT", "MUL_MAT_ID"):
        return 2.0 * op.output.elements * op.input(0).shape[3]
    if op.name == "FLASH_ATTN_EXT":
        q, v = op.input(0), op.input(2)
        return 2.0 * math.prod(q.shape[:3]) * v.shape[2] * (q.shape[3] + v.shape[3])
    return 0.0


def tokens_of(op: Op) -> int:
    return op.output.shape[1 if op.name == "FLASH_ATTN_EXT" else 2]


class Race:
    def __init__(self, ggml: Ggml, host: Host) -> None:
        self._ggml, self._host = ggml, host
        self._rates = functools.cache(self._kept)

    def seconds(self, op: Op, threads: int) -> tuple[float, float]:
        """Predicted, for ggml's CPU and for us. The host must be able to run the op."""
        if op.name == "MUL_MAT":
            kind = _Kind((op.input(0).type,), op.input(0).buffer_type == REPACKED)
        else:
            k, v = op.input(1), op.input(2)
            kind = _Kind((k.type, v.type), head_sizes=(k.shape[3], v.shape[3]))
        fetched = sum(
            own.dense_bytes for own in (op.inputs[:1] if op.name == "MUL_MAT" else op.inputs[1:3]) if own
        )
        streaming = fetched / host_of(local_machine()).memory_bandwidth
        return self._rates(kind).seconds(operations_of(op), tokens_of(op), threads, streaming)

    def _kept(self, kind: _Kind) -> Rates:
        ggml, host = self._ggml, self._host
        cpu = ggml.backend_dev_description(ggml.cpu_device)
        name = repr((kind, cpu, ggml.cpu_features(), host.target, host.byte_target, sources_digest()))
        path = cache_folder() / "ggml" / f"rates-{hashlib.sha256(name.encode()).hexdigest()[:32]}.json"
        with contextlib.suppress(OSError, ValueError):
            return Rates.model_validate_json(path.read_bytes())
        rates = self._measured(kind)
        with contextlib.suppress(OSError):  # Keeping the kernels has failed too, and has said so.
            write_atomically(path, rates.model_dump_json(indent=2).encode())
        return rates

    def _measured(self, kind: _Kind) -> Rates:
        with Workbench(self._ggml) as bench:
            make = self._attention if kind.head_sizes else self._product
            least, full = make(bench, kind, True), make(bench, kind, False)
            nodes = [bench.allocated(node) for node in (least(1), *map(full, _TOKENS))]
            ops = [read_op(self._ggml, node) for node in nodes]
            calls = []
            for node in nodes:
                calls += [
                    functools.partial(bench.compute, bench.graph(node)),
                    functools.partial(self._run, node),
                ]
            cold, times = _best_times(calls)
        theirs, ours = (
            {
                tokens: operations_of(op) / max(seconds - own[0], seconds / 2)
                for tokens, op, seconds in zip(_TOKENS, ops[1:], own[1:], strict=True)
            }
            for own in (times[::2], times[1::2])
        )
        return Rates(format=1, ours=ours, ggml=theirs, call=cold[1])

    def _run(self, node: int) -> None:
        self._host.repeat(fingerprint(node), lambda: read_op(self._ggml, node), 1)

    def _product(self, bench: Workbench, kind: _Kind, is_tiny: bool) -> Callable[[int], int]:
        ggml, shape = self._ggml, (8, 256) if is_tiny else (_ROWS, _DEPTH)
        values = np.random.default_rng(0).standard_normal((1, 1, *shape), np.float32)
        weights = bench.tensor(kind.types[0], values, ggml.repacked_buffer_type() if kind.repacked else None)
        return lambda tokens: int(
            ggml.mul_mat(bench.context, weights, bench.tensor("f32", values[:, :, :tokens]))
        )

    def _attention(self, bench: Workbench, kind: _Kind, is_tiny: bool) -> Callable[[int], int]:
        random, keys = np.random.default_rng(0).standard_normal, 16 if is_tiny else _KEYS
        k, v = (
            bench.tensor(own, random((1, 1, keys, size)))
            for own, size in zip(kind.types, kind.head_sizes, strict=True)
        )

        def node(tokens: int) -> int:
            q = bench.tensor("f32", random((1, 2, tokens, kind.head_sizes[0])))
            mask = bench.tensor("f16", np.zeros((1, 1, tokens, keys)))
            return int(self._ggml.flash_attn_ext(bench.context, q, k, v, mask, 0.1, 0.0, 0.0))

        return node


def _best_times(calls: list[functools.partial[None]]) -> tuple[list[float], list[float]]:
    """After another call, and straight after itself. Python is much slower after a kernel's data."""
    best = [math.inf] * len(calls), [math.inf] * len(calls)
    for _ in range(_ROUNDS):
        for index, call in enumerate(calls):
            for own in best:
                start = time.perf_counter()
                call()
                own[index] = min(own[index], time.perf_counter() - start)
    return best
