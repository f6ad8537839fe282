import doctest
import logging

import pytest
import torch
from support import KINDS, assert_near, qkv

from twinyoke.attention import Full, Linear, Window, api, attend, portable
from twinyoke.attention.encoding import encode
from twinyoke.attention.reference import attend_reference


def test_the_docstring_example():
    assert doctest.testmod(api) == (0, 4)


@pytest.mark.parametrize(
    ("shapes", "cause"),
    [
        ([(2, 5, 8)] * 3, r"must be \[batch, heads, tokens, dim\]: q is \[2, 5, 8\]"),
        ([(1, 2, 5, 8), (2, 2, 5, 8), (2, 2, 5, 8)], "batch size"),
        ([(1, 2, 5, 8), (1, 2, 5, 8), (1, 2, 6, 8)], "k and v differ"),
        ([(1, 2, 5, 8), (1, 2, 5, 4), (1, 2, 5, 8)], "same head size"),
        ([(1, 3, 5, 8), (1, 2, 5, 8), (1, 2, 5, 8)], "multiple"),
        ([(1, 2, 6, 8), (1, 2, 5, 8), (1, 2, 5, 8)], "more queries than keys"),
        ([(1, 1, 2**28 + 1, 8)] * 3, "more than 268435456 tokens"),
    ],
)
def test_shapes_that_do_not_fit(shapes, cause):
    with pytest.raises(ValueError, match=cause):
        attend(*(torch.zeros(1).expand(shape) for shape in shapes), Full())


@pytest.mark.parametrize(
    ("change", "error", "cause"),
    [
        ({"heads": [Full()]}, ValueError, "1 kinds, but there are 2"),
        ({"heads": Full}, TypeError, "heads must be"),
        ({"heads": "full"}, TypeError, "heads must be"),
        ({"key_mask": torch.ones(2, 5)}, TypeError, "boolean"),
        ({"key_mask": torch.ones(2, 1, 5, 5, dtype=torch.bool)}, ValueError, r"\[2, 5\], not \[2, 1, 5, 5\]"),
        ({"key_mask": torch.ones(2, 5, dtype=torch.bool, device="meta")}, ValueError, "on meta"),
        ({"scale": float("nan")}, ValueError, "finite"),
        ({"k": torch.zeros(2, 2, 5, 24).half()}, TypeError, "all the same"),
        ({"k": torch.zeros(2, 2, 5, 24, device="meta")}, ValueError, "one device"),
        ({"q": [1.0]}, TypeError, "q must be a dense torch tensor"),
    ],
)
def test_bad_arguments(change, error, cause):
    with pytest.raises(error, match=cause):
        attend(**dict(zip("qkv", qkv(5), strict=True), heads=Full()) | change)


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: Window(0), ValueError, "size must be at least 1"),
        (lambda: Window(2.5), TypeError, "size must be an integer"),
        (lambda: Window(4, sinks=-1), ValueError, "sinks"),
        (lambda: Linear("relu"), ValueError, "feature_map"),
        (lambda: Linear(features=0), ValueError, "features"),
        (lambda: Linear("elu", features=8), ValueError, "leave features unset"),
        (lambda: Linear(seed=-1), ValueError, "seed"),
    ],
)
def test_bad_heads(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


def test_the_portable_path_says_once_why_it_runs(caplog):
    portable.announce.cache_clear()
    q, k, v = qkv(5)
    with caplog.at_level(logging.WARNING, "twinyoke"):
        attend(q, k, v, Full())
        attend(q.requires_grad_(), k, v, [Full(), Linear()]).sum().backward()
        assert "portable" not in caplog.text
        for _ in range(2):
            attend(q.double(), k.double(), v.double(), Full())
    assert caplog.text.count("no kernels for torch.float64") == 1


def test_the_portable_path_needs_no_values_and_no_cpu_tensor():
    """Tensors on the meta device have no values, and cannot be mixed with those of another."""
    q, k, v = (x.to("meta").requires_grad_() for x in qkv(300, heads=5))
    out = attend(q, k, v, KINDS, key_mask=torch.ones(2, 300, dtype=torch.bool, device="meta"))
    assert (out.shape, out.device.type) == (q.shape, "meta")


def test_compiled_without_a_graph_break_at_several_lengths():
    compiled = torch.compile(
        lambda q, k, v: attend(q * 2, k, v, KINDS).sin(), fullgraph=True, backend="aot_eager"
    )
    for tokens in (9, 40, 77):
        q, k, v = qkv(tokens, heads=5)
        assert_near(compiled(q, k, v), attend(q * 2, k, v, KINDS).sin())


def test_compiled_gradients():
    inputs = [x.requires_grad_() for x in qkv(300, heads=3)]

    def loss(q, k, v):
        return attend(q, k, v, [Full(), Window(9, 2), Linear()]).square().sum()

    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    for ours, expected in zip(
        *(torch.autograd.grad(f(*inputs), inputs) for f in (compiled, loss)), strict=True
    ):
        assert_near(ours, expected)


def test_the_operator_describes_itself_truthfully():
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(9, heads=5))
    results = torch.library.opcheck(
        torch.ops.twinyoke.attend, (q, k, v, encode(KINDS), True, 0.2, None, None)
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("kind", KINDS, ids=repr)
def test_torch_func_gradients_in_both_modes(kind):
    q, k, v = qkv(300, batch=1, dim=8)
    direction = torch.randn_like(q)

    def loss(attention, q):
        return attention(q, k, v, kind).square().sum()

    expected = torch.func.grad(lambda q: loss(attend_reference, q))(q)
    assert_near(torch.func.grad(lambda q: loss(attend, q))(q), expected)
    slope = torch.func.jvp(lambda q: loss(attend, q), (q,), (direction,))[1]
    assert float(slope) == pytest.approx(float((expected * direction).sum()), rel=1e-3)
