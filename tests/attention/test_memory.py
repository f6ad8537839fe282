import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import KINDS, assert_near, qkv

from twinyoke.attention import Full, Linear, Window
from twinyoke.attention.heads import routes_of
from twinyoke.attention.memory import Memory
from twinyoke.attention.reference import attend_reference

pytestmark = pytest.mark.usefixtures("kernels")

SCALE = 24**-0.5


def feed(memory, tensors, portions, mask=None):
    outputs = []
    for count in portions:
        place = slice(memory.tokens, memory.tokens + count)
        own_mask = None if mask is None or mask[:, place].all() else mask[:, place]
        outputs.append(memory.attend(*(x[:, :, place] for x in tensors), own_mask, SCALE, None))
    return torch.cat(outputs, 2)


@settings(max_examples=60)
@given(
    heads=st.lists(st.sampled_from([*KINDS, Window(1), Window(2, 9)]), min_size=6, max_size=6),
    kv_heads=st.sampled_from([1, 3, 6]),
    portions=st.lists(st.sampled_from([1, 1, 3, 5, 40, 110]), min_size=2, max_size=6),
    padding=st.sampled_from([0, 2, 105]),
    holes=st.booleans(),
    dtype=st.sampled_from([torch.float32, torch.float64]),
)
def test_any_portions_equal_all_at_once(heads, kv_heads, portions, padding, holes, dtype):
    tensors = qkv(sum(portions), heads=6, kv_heads=kv_heads, dtype=dtype)
    mask = torch.rand(2, sum(portions)) >= 0.2 * holes
    mask[0, :padding] = False
    out = feed(Memory(routes_of(heads, kv_heads)), tensors, portions, mask)
    assert_near(out, attend_reference(*tensors, heads, key_mask=mask))


def test_a_long_portion_continues_a_state():
    tensors = qkv(1400, batch=1, heads=2, kv_heads=1)
    out = feed(Memory(routes_of([Linear()] * 2, 1)), tensors, [600, 799, 1])
    assert_near(out, attend_reference(*tensors, Linear()))


def test_each_group_keeps_only_what_it_needs():
    def stored(heads, portions):
        memory = Memory(routes_of(heads, 2))
        feed(memory, qkv(sum(portions), batch=1, heads=4, kv_heads=2), portions)
        return sum(x.nbytes for x in memory.tensors())

    token, state = 2 * 24 * 4, 26 * 24 * 4
    windows = [Window(100, 4), Window(10), Linear(), Linear()]
    assert stored(windows, [1000]) == stored(windows, [200] + [1] * 70) == (4 + 99 + 64) * token + state
    assert stored([Full(), *windows[1:]], [3200]) == 3300 * token + state


def test_kernels_and_the_portable_path_continue_each_other():
    tensors = [x.requires_grad_() for x in qkv(30, heads=5)]
    memory, outputs = Memory(routes_of(KINDS, 5)), []
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            outputs.append(feed(memory, tensors, [6]))
    assert_near(torch.cat(outputs, 2), attend_reference(*tensors, KINDS))


def test_gradients_flow_through_the_past():
    tensors = [x.requires_grad_() for x in qkv(130, heads=5)]
    out = feed(Memory(routes_of(KINDS, 5)), tensors, [100, 20, 5, 5])
    ours, expected = (
        torch.autograd.grad(x.square().sum(), tensors) for x in (out, attend_reference(*tensors, KINDS))
    )
    for gradient, reference in zip(ours, expected, strict=True):
        assert_near(gradient, reference)


def test_taking_tokens_back():
    heads, tensors = [Window(7, 2), Full()], qkv(200)
    memory = Memory(routes_of(heads, 2))
    feed(memory, tensors, [200])
    with pytest.raises(ValueError, match="cannot take back 33 tokens"):
        memory.forget(33)
    memory.forget(32)
    assert_near(feed(memory, tensors, [32]), attend_reference(*tensors, heads)[:, :, -32:])

    memory = Memory(routes_of([Linear()] * 2, 2))
    feed(memory, tensors, [5])
    with pytest.raises(ValueError, match="Linear"):
        memory.forget(1)


def test_tokens_of_another_batch_are_refused():
    memory = Memory(routes_of(KINDS, 5))
    feed(memory, qkv(5, heads=5), [5])
    with pytest.raises(ValueError, match="the cache was filled with"):
        feed(memory, qkv(9, batch=3, heads=5), [1])
