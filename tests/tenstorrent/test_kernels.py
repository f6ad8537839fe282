"""The simulator raises on a deadlock, and on a block that is misused or never released."""

import math
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from tensix_cases import CASES, run

from twinyoke.attention import Window, attend
from twinyoke.devices.tenstorrent import Card
from twinyoke.kernels.tenstorrent.language import ttnn
from twinyoke.planning.cost import CannotRun
from twinyoke.planning.tensix import TILE_BYTES

pytestmark = pytest.mark.filterwarnings("error")  # Too many queues, or too large, is only a warning.


class Poisoned(Card):
    """A result starts as NaN, so a tile that is not written shows."""

    def _allocate(self, shape):
        return self.upload(torch.full(shape, math.nan)).tensor


@pytest.fixture
def events():
    from ttl.sim.context import get_context
    from ttl.sim.trace import set_tracing

    set_tracing(frozenset({"copy"}))
    get_context().trace_events.clear()
    yield get_context().trace_events
    set_tracing(frozenset())


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.parametrize("case", CASES)
def test_a_kernel_matches_its_reference_and_its_plan(case, seed, events):
    torch.manual_seed(seed)
    card = Poisoned([None, (1, 1), (3, 2), (2, 1)][seed % 4])
    method, arguments, expected = case(random.Random(seed).randint)
    out = run(card, method, arguments)
    actual = card.download(out)
    torch.testing.assert_close(actual, expected.reshape(out.shape), atol=2e-5, rtol=1e-4)
    assert ttnn.to_torch(out.tensor).count_nonzero() == actual.count_nonzero(), "the padding is not zero"
    assert sum(event.data["tiles"] for event in events if event.event == "copy_end") == card.predicted.total()


@pytest.mark.parametrize("case", CASES)
def test_the_planner_knows_the_size_of_the_queues(case, monkeypatch):
    from twinyoke.kernels.tenstorrent.language import ttl

    card, make, queues, plans = Card((2, 1)), ttl.make_dataflow_buffer_like, [], []
    monkeypatch.setattr(
        ttl, "make_dataflow_buffer_like", lambda *a, **k: queues.append(make(*a, **k)) or queues[-1]
    )
    launch = card._launch
    monkeypatch.setattr(card, "_launch", lambda *a: plans.append(a[1]) or launch(*a))
    run(card, *case(random.Random(3).randint)[:2])
    assert {queue.block_count for queue in queues} == {2}
    assert sum(math.prod(queue.shape) for queue in queues) == plans[0].queued


def test_a_large_product_reuses_its_blocks_and_fits_in_a_core():
    planner = Card().planner
    blocks = planner.matmul(1, 128, 128, 128, False)
    assert (
        blocks.items >= planner.cores == 64
        and blocks.moved < 0.3 * planner.matmul(128 * 128, 1, 1, 128, False).moved
    )
    assert 2 * blocks.queued * TILE_BYTES <= planner.core_bytes == 1336 * 1024
    assert planner.matmul(1, 1, 128, 128, False).items >= 64


def test_a_window_is_the_one_that_attend_computes():
    q, k, v = torch.randn(3, 1, 2, 100, 32, generator=torch.Generator().manual_seed(0))
    card = Card()
    out = card.download(run(card, "window_attention", (q, k, v, 39, 0, 32**-0.5)))
    torch.testing.assert_close(out, attend(q, k, v, heads=Window(40, sinks=0), causal=True))


@pytest.mark.parametrize(
    ("method", "shapes", "rest", "cause"),
    [
        ("matmul", [(3, 40), (5, 41)], (), "do not match"),
        ("matmul", [(3, 40), (5, 40), (6,)], (), "the bias"),
        ("matmul", [(3, 40), (5, 40)], (None, "step"), "'step'"),
        ("softmax", [(3, 40), (2, 40)], (), "the mask"),
        ("rope", [(3, 40), (3, 20), (3, 20), (20, 20)], (), "the tables"),
        ("linear_attention", [(3, 5, 8), (2, 5, 8), (2, 5, 8)], (), "do not match"),
        ("window_attention", [(5, 8)] * 3, (-1, 0, 1.0), "-1 tokens"),
        ("elementwise", [(3, 8)], ("relu", "subtract", torch.ones(3, 8)), "'subtract'"),
        ("elementwise", [(3, 8)], ("relu", "multiply", torch.ones(3, 8), 2.0), "no scale"),
        ("transpose", [(0, 8)], (), "some elements"),
    ],
)
def test_operands_that_do_not_match_are_refused(method, shapes, rest, cause):
    with pytest.raises(ValueError, match=cause):
        run(Card(), method, (*map(torch.ones, shapes), *rest))


def test_what_does_not_fit_the_chip_is_refused():
    with pytest.raises(ValueError, match="no grid of 9 x 1"):
        Card((9, 1))
    with pytest.raises(CannotRun, match="1336 KiB"):
        run(Card(), "linear_attention", torch.ones(3, 1, 4096))


def test_cards_in_two_threads_and_an_operand_given_twice():
    def square(x):
        card = Card((2, 1))
        stack = card.upload(x)
        return card.download(card.elementwise(stack, "identity", "multiply", stack))

    inputs = torch.randn(12, 1, 1, 100, 100)
    with ThreadPoolExecutor(2) as pool:
        assert torch.equal(torch.stack(list(pool.map(square, inputs))), inputs * inputs)


def test_loading_the_simulator_leaves_torch_as_it_was():
    code = "import torch, twinyoke.devices.tenstorrent; print(torch.bfloat16, torch.float16)"
    assert (
        subprocess.check_output([sys.executable, "-c", code], text=True) == "torch.bfloat16 torch.float16\n"
    )
