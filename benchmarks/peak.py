"""The CPU's peak rate, measured in the same turns as the work that is held against it."""

from dataclasses import dataclass

from harness import THREADS, median_times

from twinyoke.kernels.cpu import threads
from twinyoke.kernels.cpu.codegen import jit
from twinyoke.kernels.cpu.codegen.values import F32, I32
from twinyoke.kernels.cpu.matmul.microkernel import multiply
from twinyoke.kernels.cpu.target import host_target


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
