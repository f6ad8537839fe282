"""Threads, forks and memory."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import KINDS, qkv, run_python

from twinyoke.attention import attend
from twinyoke.kernels.cpu import threads

linux = pytest.mark.skipif(sys.platform != "linux", reason="uses fork and /proc")


def test_calls_from_several_threads_at_once():
    problems = [qkv(queries, 300, heads=5) for queries in (1, 300, 2, 200)] * 10
    expected = [attend(*problem, KINDS) for problem in problems]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(lambda problem: attend(*problem, KINDS), problems), expected))


def test_the_thread_count_follows_torch(set_threads, monkeypatch):
    counts = []
    monkeypatch.setattr(threads, "run", lambda jobs, count: counts.append(count))
    for count in (1, 3):
        set_threads(count)
        attend(*qkv(9, heads=5), KINDS)
        assert set(counts) == {count}
        counts.clear()


@linux
@pytest.mark.parametrize("before_fork", ["call()", "pass"])
def test_a_forked_child_can_call(before_fork):
    run_python(f"""
        import os, signal, numpy, torch
        torch.set_num_threads(2)
        x = torch.ones(1, 3, 2000, 24) * 1  # Starts torch's OpenMP team.

        def call():
            from twinyoke.attention import Full, Linear, Window, attend
            return numpy.allclose(attend(x, x, x, [Full(), Window(9), Linear()]).numpy(), 1)

        {before_fork}
        if (child := os.fork()) == 0:
            signal.alarm(60)
            os._exit(0 if call() else 1)
        assert os.waitpid(child, 0)[1] == 0 and call()
    """)


@linux
@pytest.mark.parametrize("gradients", [False, True])
def test_memory_is_far_below_tokens_squared(gradients):
    done = run_python(
        f"""
        import re, torch
        from twinyoke.attention import Full, Linear, Window, attend

        def peak_after(tokens):
            x = torch.randn(1, 3, tokens, 24, requires_grad={gradients})
            out = attend(x, x, x, [Full(), Window(64, 4), Linear()])
            if out.requires_grad:
                out.sum().backward()
            return int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024

        print(-peak_after(300) + peak_after(20_000))
    """,
        env=os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"},
    )
    assert int(done.stdout) < 20_000**2 * 4 / (4 if gradients else 50)
