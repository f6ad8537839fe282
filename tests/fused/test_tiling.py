import pytest
from hypothesis import given
from hypothesis import strategies as st

from twinyoke.fused.tiling import Fusable, SweepWork, best_tiles, fused_schedule, fused_seconds, tilings
from twinyoke.planning import load_machine

ASCEND = load_machine("kunpeng920-ascend910").accelerators[0]
HOST = load_machine("assumed").host


def product(rows, depth, width, operations=8, dtype="float16"):
    stage = SweepWork(width, (depth,), operations, (), 2 * width, 2 * width * depth, True)
    return Fusable(dtype, 1, rows, (SweepWork(depth, (), 6, (), 2 * depth), stage), 4 * depth, 0, True)


def with_buffers(processor, size):
    engines = tuple(engine.model_copy(update={"buffer_bytes": size}) for engine in processor.engines)
    return processor.model_copy(update={"engines": engines})


@given(st.integers(1, 50_000), st.integers(1, 3000), st.integers(1, 3000), st.integers(0, 200), st.booleans())
def test_the_closed_form_is_what_the_simulator_gives(rows, depth, width, operations, on_host):
    processor = HOST if on_host else ASCEND
    work = product(rows, depth, width, operations, "float32" if on_host else "float16")
    tiles = best_tiles(processor, work)
    expected = fused_schedule(processor, work, tiles, 3).seconds
    assert fused_seconds(processor, work, tiles, 3) == pytest.approx(expected)


@pytest.mark.parametrize("size", [1 << 16, 1 << 18, 1 << 20])
def test_two_tiles_fit_each_buffer(size):
    for tiles in tilings(with_buffers(ASCEND, size), product(8192, 4096, 4096)):
        assert 2 * tiles.rows * tiles.columns * 4 <= size and 2 * tiles.rows * tiles.depth * 2 <= size


def test_a_larger_cache_gives_larger_tiles():
    work = product(8192, 2048, 2048, dtype="float32")
    small, large = (best_tiles(with_buffers(HOST, size), work) for size in (1 << 17, 1 << 22))
    assert small.rows * small.columns * small.depth < large.rows * large.columns * large.depth


def test_few_rows_are_shared_among_the_cores_by_columns():
    assert best_tiles(HOST, product(8, 2048, 2048, dtype="float32")).parts == 2


def test_the_stages_overlap_only_on_engines_of_their_own():
    for processor, dtype in ((ASCEND, "float16"), (HOST, "float32")):
        work = product(8192, 512, 4096, dtype=dtype)
        schedule = fused_schedule(processor, work, best_tiles(processor, work), 0)
        busy = sum(slot.end - slot.start for slot in schedule.slots)
        assert (busy > 1.1 * schedule.seconds) == (processor is ASCEND)
