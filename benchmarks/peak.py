"""The CPU's peak rate, measured in the same turns as the work that is held against it."""

from dataclasses import dataclass

import numpy as np
from harness import THREADS, median_times

from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.values import F32, I16, I32, Variable
from twinyoke.kernels.cpu.matmul.dots import add_dots, keep_order
from twinyoke.kernels.cpu.matmul.microkernel import multiply
from twinyoke.kernels.cpu.target import host_int8_target, host_target


@dataclass(frozen=True)
class Peak:
    """The microkernel alone, on zeros in the first-level cache."""

    paired: bool
    size: int = 48
    repeats: int = 1000

    def emit(self, code):
        a, b = (code.matrix(self.size, 64, I32 if self.paired else F32) for _ in range(2))
        c = code.matrix(self.size, 64)
        for _ in code.tasks():
            for i in code.range(0, self.size * 64):
                a.start[i] = b.start[i] = 0
            for _ in code.range(0, self.repeats):
                multiply(code, a, b, (self.size, 64, self.size), lambda i, j, x: c.__setitem__((i, j), x))


@dataclass(frozen=True)
class BytePeak:
    """The instruction that multiplies bytes, on registers. Without VNNI its sums are never widened."""

    sums: int = 12
    repeats: int = 1 << 20

    def emit(self, code):
        memory = code.scratch(self.sums * code.lanes, I32)
        kind = I16 if code.target.byte_dot == "vpmaddubsw" else I32
        for _ in code.tasks():
            operand = memory.load(0, code.lanes)
            totals = [
                Variable(memory.load(i * code.lanes, code.lanes).regrouped(kind)) for i in range(self.sums)
            ]
            for _ in code.range(0, self.repeats):
                for total in totals:
                    total.set(add_dots(code.target, total.get(), keep_order(operand), operand))
            for i, total in enumerate(totals):
                memory[i * code.lanes] = total.regrouped(I32)


@dataclass(frozen=True)
class Read:
    """A task reads a word of each cache line of its piece."""

    piece: int = 1 << 24

    def emit(self, code):
        start, total = code.pointer(code.word(), I32), code.scratch(1, I32)
        for task in code.tasks():
            mixed = Variable(total[0])
            for word in code.range(task * (self.piece // 4), (task + 1) * (self.piece // 4), 16):
                (start + (word + 1024)).prefetch()
                mixed.set(mixed + start[word])
            total[0] = mixed


def byte_limits():
    """Products of bytes a second, and bytes read from memory a second."""
    peak, read, target, tasks = BytePeak(), Read(), host_int8_target(), 32
    memory = np.ones(tasks * read.piece, np.uint8)
    jobs = [threads.Job(jit.load(source, target), tasks, (memory.ctypes.data,)) for source in (peak, read)]
    multiplying, reading = median_times([lambda job=job: threads.run([job], THREADS) for job in jobs], 7)
    return tasks * peak.repeats * peak.sums * 4 * target.lanes / multiplying, memory.size / reading


def against(baselines, ours, useful_flop, paired=False, rounds=15):
    """Seconds for the baselines and for ours, and our share of the microkernel's rate in the same turns."""
    peak, tasks = Peak(paired), 16
    job = threads.Job(jit.load(peak, host_target()), tasks, ())
    *theirs, seconds, peak_seconds = median_times(
        [*baselines, ours, lambda: threads.run([job], THREADS)], rounds
    )
    peak_rate = tasks * peak.repeats * 2 * peak.size**2 * 64 * (1 + paired) / peak_seconds
    rate = useful_flop / seconds
    return theirs, seconds, f"{rate / 1e9:.0f} GFLOP/s, {rate / peak_rate:.0%} of peak"
