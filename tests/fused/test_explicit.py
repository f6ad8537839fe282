import json
import threading

import pytest
import torch
from fusing import assert_agrees
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.fused import Queue, QueueError, matmul_tiles, pipeline
from twinyoke.runtime import record


def tiles(count=6):
    return matmul_tiles(torch.randn(4 * count, 5), torch.randn(5, 4), shape=(4, 4))


def discard(tile, queue):
    queue.free(queue.dequeue())


def produce(tile, queue):
    queue.enqueue(queue.allocate(tile))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("m", "k", "n", "shape", "depth"),
    [(70, 33, 45, (32, 16), 2), (5, 3, 4, (1, 1), 1), (300, 9, 700, None, 3), (4, 0, 3, None, 2),
     (0, 3, 3, None, 2), (3, 1, 17, (2, 16), 2)],
)  # fmt: skip
def test_the_tiles_make_the_product_in_no_more_buffers_than_the_depth(m, k, n, shape, depth, dtype):
    a, b = torch.randn(m, k).to(dtype), torch.randn(k, n).to(dtype)
    out, addresses = torch.full((m, n), torch.nan, dtype=dtype), set()

    def vector(tile, queue):
        buffer = queue.dequeue()
        out[tile.rows, tile.columns] = buffer
        addresses.add(buffer.data_ptr())
        queue.free(buffer)

    pipeline(matmul_tiles(a, b, shape=shape), vector=vector, depth=depth)
    assert_agrees(out, a @ b)
    assert len(addresses) <= depth


def test_the_stages_overlap_and_the_trace_shows_it(tmp_path):
    all_tiles, meeting = tiles(2), threading.Barrier(2, timeout=60)

    def matrix(tile, queue):
        produce(tile, queue)
        if tile is all_tiles[1]:
            meeting.wait()

    def vector(tile, queue):
        if tile is all_tiles[0]:
            meeting.wait()
        discard(tile, queue)

    with record() as recording:
        pipeline(all_tiles, matrix=matrix, vector=vector)
    assert recording.runs[0].steps == {"matrix stage": 2, "vector stage": 2}
    recording.save_trace(tmp_path / "trace.json")
    events = [
        event for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"] if "dur" in event
    ]
    measured = sorted(
        (event for event in events if event["pid"] == events[0]["pid"]), key=lambda event: event["ts"]
    )
    first, second = measured[1:3]
    assert first["tid"] != second["tid"] and second["ts"] < first["ts"] + first["dur"]


def twice(stage):
    return lambda tile, queue: [stage(tile, queue) for _ in range(2)]


@pytest.mark.parametrize(
    ("matrix", "vector", "message"),
    [
        (lambda tile, queue: None, discard, "matrix stage must allocate and then enqueue"),
        (lambda tile, queue: queue.allocate(tile), discard, "its calls were: allocate$"),
        (lambda tile, queue: [queue.allocate(tile) for _ in range(3)], discard, "all 2 buffers are in use"),
        (lambda tile, queue: queue.enqueue(torch.empty(4, 4)), discard, "not one of this queue's"),
        (lambda tile, queue: queue.free(queue.allocate(tile)), discard, "allocated, and must be dequeued"),
        (produce, lambda tile, queue: None, "vector stage must dequeue and then free"),
        (produce, lambda tile, queue: queue.dequeue(), "its calls were: dequeue$"),
        (produce, lambda tile, queue: [queue.dequeue() for _ in range(3)], "empty"),
        (produce, lambda tile, queue: [*map(queue.free, [queue.dequeue()] * 2)], "free already"),
        (twice(produce), twice(discard), "one buffer for each tile"),
    ],
)
def test_misuse_raises_and_leaves_no_thread(matrix, vector, message):
    before = threading.active_count()
    with pytest.raises(QueueError, match=message):
        pipeline(tiles(), matrix=matrix, vector=vector)
    assert threading.active_count() == before


@pytest.mark.parametrize("stage", ["matrix", "vector"])
def test_a_stages_own_error_comes_through(stage):
    with pytest.raises(ZeroDivisionError):
        pipeline(tiles(), **{"vector": discard, stage: lambda tile, queue: 1 / 0})


@given(st.lists(st.integers(0, 3), max_size=30), st.integers(1, 3))
def test_any_order_of_calls_is_served_first_in_first_out_or_refused(calls, depth):
    queue, (tile,), held = Queue(depth), tiles(1), [[], [], []]
    for call in calls:
        source = held[call - 1] if call else [tile] * (sum(map(len, held)) < depth)
        method = [queue.allocate, queue.enqueue, lambda _: queue.dequeue(), queue.free][call]
        if not source:
            with pytest.raises(QueueError):
                method(tile if call == 0 else torch.empty(4, 4))
            continue
        item = source.pop(0)
        result = method(item)
        assert call != 2 or result is item
        if call < 3:
            held[call].append(result if call == 0 else item)


def test_bad_arguments():
    a = torch.randn(4, 5)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        matmul_tiles(a, a)
    with pytest.raises(ValueError, match="no gradients"):
        matmul_tiles(a.clone().requires_grad_(), a.T)
    with pytest.raises(ValueError, match="a tile's rows"):
        matmul_tiles(a, a.T, shape=(0, 4))
    with pytest.raises(ValueError, match=r"shape \[4, 4\]"):
        matmul_tiles(a, a.T)[0].multiply(torch.empty(2, 2))
    with pytest.raises(ValueError, match="depth"):
        pipeline(tiles(), vector=discard, depth=0)
