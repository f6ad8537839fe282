"""Predicted against measured times, and the plan chosen against every other. About 7 minutes.

It calibrates into a temporary cache first. No size here is one that calibration runs.
"""

import os
import statistics
import sys
import tempfile
from functools import partial

import threadpoolctl
import torch
from cholesky import checked_cholesky, positive_definite
from harness import THREADS, duration, median_times, row, start, verdict, warm_times
from options import parser

from twinyoke import linalg
from twinyoke.attention import Linear, Window, attend
from twinyoke.calibration.machine import calibrate
from twinyoke.planning import Plan, plan_attention, plan_cholesky
from twinyoke.planning.profiles import local_machine, local_profile_path, write_profile
from twinyoke.timing import rest, seconds_of


def error_row(work, pairs):
    errors = [abs(predicted / measured - 1) for predicted, measured in pairs]
    median = statistics.median(errors)
    goal = verdict("at most 15%", median > 0.15)
    note = f"{len(errors)} cases; the worst is {max(errors):.0%}"
    row(f"Error of predictions: {work}", "measured time", "", "", f"median {median:.1%}", goal, note)


def choice_row(work, best_name, best, chosen_name, chosen):
    excess, goal = f"{chosen / best - 1:+.1%}", verdict("within 10%", chosen > 1.1 * best)
    row(work, f"the best: {best_name}", duration(best), duration(chosen), excess, goal, chosen_name)


def attention(verbose):
    """Yields each case's (slowdown, work, best windows, their time, chosen windows, their time)."""
    pairs = []
    for heads, dim, tokens, window, causal in [
        (16, 64, 4096, 128, True),
        (16, 64, 3000, 512, False),
        (12, 64, 10_000, 48, True),
        (8, 128, 6000, 200, True),
        (24, 32, 1500, 100, False),
        (6, 96, 5000, 1000, True),
        (16, 64, 700, 32, False),
    ]:
        report = plan_attention(heads=heads, dim=dim, tokens=tokens, window=window, causal=causal)
        q, k, v = torch.randn(3, 1, heads, tokens, dim)
        mixes = [
            [Window(window)] * split.window_heads + [Linear()] * split.linear_heads
            for split in report.candidates
        ]
        times = median_times([partial(attend, q, k, v, mix, causal=causal) for mix in mixes], 7)
        pairs += [(split.seconds, measured) for split, measured in zip(report.candidates, times, strict=True)]
        chosen = report.chosen.window_heads
        if verbose:
            print(report.work, [f"{p / m:.2f}" for p, m in pairs[-len(times) :]], file=sys.stderr)
        yield (
            times[chosen] / min(times),
            report.work,
            times.index(min(times)),
            min(times),
            chosen,
            times[chosen],
        )
    error_row("attention", pairs)


def cholesky(verbose):
    pairs = []
    for n in (150, 350, 700, 1100, 1700, 3000, 5000):
        a = positive_definite(n)
        ours, chosen = checked_cholesky(a)
        # Tiles of under 48 lose by so much that they would only take up time.
        candidates = [option for option in plan_cholesky(n).candidates if option.refinement <= n // 48]
        plans = [Plan(model=option.model, refinement=option.refinement) for option in candidates]
        calls = [partial(linalg.cholesky, a, plan=plan) for plan in plans]
        rounds = 15 if n < 1500 else 5 if n < 4000 else 3
        # LAPACK's threads spin for a while after a call, so it is timed apart.
        times = warm_times(calls[:1], rounds)
        rest(0.3)
        times += warm_times(calls[1:], rounds)
        pairs += [(option.seconds, measured) for option, measured in zip(candidates, times, strict=True)]
        if verbose:
            for option, measured in zip(candidates, times, strict=True):
                print(
                    n,
                    option.model,
                    option.refinement,
                    duration(option.seconds),
                    duration(measured),
                    file=sys.stderr,
                )
        # The least of many noisy times is too low, so the five quickest run again, in turns with the choice.
        finalists = sorted(range(len(calls)), key=times.__getitem__)[:5]
        *finals, free = warm_times([*(calls[i] for i in finalists), ours], 3 * rounds)
        best = candidates[finalists[finals.index(min(finals))]]
        name = "one LAPACK call" if best.model == "lapack" else f"{best.model}, refinement {best.refinement}"
        choice_row(f"The plan chosen, n = {n}", name, min(finals), chosen, free)
    error_row("Cholesky, every model and refinement", pairs)


def main(verbose):
    threadpoolctl.threadpool_limits(THREADS)
    start()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TWINYOKE_CACHE"] = cache
        seconds = seconds_of(lambda: write_profile(calibrate([]), local_profile_path()))
        row("Calibrating", "", "", duration(seconds), "", "under a minute", "compiling included")
        local_machine.cache_clear()
        _, work, best_heads, best, chosen_heads, chosen = max(attention(verbose))
        choice_row(
            f"The split chosen, at worst: {work}",
            f"{best_heads} windows",
            best,
            f"{chosen_heads} windows",
            chosen,
        )
        cholesky(verbose)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("-v", action="store_true", help="print every case to stderr")
    main(arguments.parse_args().v)
