"""Profiles for the device `host`: ggml's kernel and ours, timed in turns on this machine.

Each kind of op is timed when it is first met, for a tenth of a second on one thread. In its profile, ggml's
CPU backend is the host, and our kernel is an accelerator. The rates are by the number of tokens.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from twinyoke.kernels.cpu.codegen.jit import sources_digest
from twinyoke.planning.machine import FORMAT, Machine
from twinyoke.planning.profiles import cached_profile, host_of, local_machine
from twinyoke.timing import in_turns, seconds_of

from .bindings import Ggml
from .costs import kernel_seconds, work_of
from .devices.device import Op
from .devices.host import REPACKED, Host
from .nodes import fingerprint, read_op
from .workbench import Workbench

_TOKENS = (1, 4, 16, 64, 256)
_ROWS, _DEPTH, _KEYS = 512, 1024, 512
_ROUNDS = 4


class _OpKind(NamedTuple):
    types: tuple[str, ...]
    repacked: bool = False
    head_sizes: tuple[int, ...] = ()


class HostCalibration:
    def __init__(self, ggml: Ggml, host: Host) -> None:
        self._ggml, self._host = ggml, host
        self._profile = cache(self._load_profile)

    def seconds(self, op: Op, threads: int) -> tuple[float, float]:
        """Predicted, for ggml's CPU and for us. The host must be able to run the op."""
        if op.name == "MUL_MAT":
            kind = _OpKind((op.input(0).type,), op.input(0).buffer_type == REPACKED)
        else:
            k, v = op.input(1), op.input(2)
            kind = _OpKind((k.type, v.type), head_sizes=(k.shape[3], v.shape[3]))
        return kernel_seconds(self._profile(kind), op, threads)

    def _load_profile(self, kind: _OpKind) -> Machine:
        ggml, host = self._ggml, self._host
        their_build = ggml.backend_dev_description(ggml.cpu_device), ggml.cpu_features()
        our_build = host.target, host.byte_target, sources_digest()
        bandwidth = host_of(local_machine()).memory_bandwidth
        return cached_profile((kind, their_build, our_build, bandwidth), lambda: self._measure(kind))

    def _measure(self, kind: _OpKind) -> Machine:
        """The first node is tiny, so that its time is a call's overhead."""
        with Workbench(self._ggml) as bench:
            make = self._attention if kind.head_sizes else self._product
            tiny, full = make(bench, kind, True), make(bench, kind, False)
            nodes = [bench.allocated(node) for node in (tiny(1), *map(full, _TOKENS))]
            operations = [work_of(read_op(self._ggml, node)).operations for node in nodes[1:]]
            pairs = [(partial(bench.compute, bench.graph(node)), partial(self._run, node)) for node in nodes]
            cold, warm = _best_times([call for pair in pairs for call in pair])

        def rates(overhead: float, *times: float) -> dict[int, float]:
            runs = zip(_TOKENS, operations, times, strict=True)
            return {tokens: count / max(seconds - overhead, seconds / 2) for tokens, count, seconds in runs}

        return kernel_profile(repr(kind), rates(*warm[::2]), rates(*warm[1::2]), call=cold[1])

    def _run(self, node: int) -> None:
        self._host.repeat(fingerprint(node), lambda: read_op(self._ggml, node), 1)

    def _product(self, bench: Workbench, kind: _OpKind, is_tiny: bool) -> Callable[[int], int]:
        ggml, shape = self._ggml, (8, 256) if is_tiny else (_ROWS, _DEPTH)
        values = np.random.default_rng(0).standard_normal((1, 1, *shape), np.float32)
        weights = bench.tensor(kind.types[0], values, ggml.repacked_buffer_type() if kind.repacked else None)
        return lambda tokens: int(
            ggml.mul_mat(bench.context, weights, bench.tensor("f32", values[:, :, :tokens]))
        )

    def _attention(self, bench: Workbench, kind: _OpKind, is_tiny: bool) -> Callable[[int], int]:
        random, keys = np.random.default_rng(0).standard_normal, 16 if is_tiny else _KEYS
        k, v = (
            bench.tensor(type_name, random((1, 1, keys, size)))
            for type_name, size in zip(kind.types, kind.head_sizes, strict=True)
        )

        def node(tokens: int) -> int:
            q = bench.tensor("f32", random((1, 2, tokens, kind.head_sizes[0])))
            mask = bench.tensor("f16", np.zeros((1, 1, tokens, keys)))
            return int(self._ggml.flash_attn_ext(bench.context, q, k, v, mask, 0.1, 0.0, 0.0))

        return node


def kernel_profile(name: str, theirs: dict[int, float], ours: dict[int, float], call: float) -> Machine:
    """`call` is the seconds in Python for an op. Leaving ggml's split is assumed to take as long again."""
    local = host_of(local_machine())
    memory = {"memory_bytes": local.memory_bytes, "memory_bandwidth": local.memory_bandwidth}

    def processor(name: str, rates: dict[int, float], launch: float) -> dict[str, Any]:
        engine = {"name": "core", "kind": "matrix", "launch": launch, "rates": {"matmul": {"float32": rates}}}
        return {"name": name, "engines": [engine], **memory}

    link = {"bandwidth": local.memory_bandwidth, "latency": call}
    return Machine.model_validate(
        {
            "format": FORMAT,
            "name": name,
            "source": f"Measured on one thread. The memory is that of the {local_machine().name} profile.",
            "host": processor("ggml", theirs, 0.0),
            "accelerators": [processor("twinyoke", ours, call) | {"link": link}],
        }
    )


def _best_times(calls: Sequence[Callable[[], None]]) -> tuple[list[float], list[float]]:
    """(cold, warm): after another call, whose data has evicted Python's from the caches, and after itself."""
    samples = in_turns([partial(seconds_of, call) for call in calls for _ in range(2)], _ROUNDS)
    best = [min(times) for times in samples]
    return best[::2], best[1::2]
