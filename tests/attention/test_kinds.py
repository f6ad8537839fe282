"""What every kind of head must give, and that one new file is enough for a new kind."""

import math
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from tiny import tiny_model

from twinyoke.attention import FeatureMap, Full, Linear, Sparse, Window, attend
from twinyoke.attention.distributed.halo import Halo
from twinyoke.attention.distributed.passes import exchanges_of
from twinyoke.attention.distributed.ranks import Ranks
from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.kinds import KINDS, Head
from twinyoke.headplan.kinds.head import Reach
from twinyoke.headplan.plan import head_to_json
from twinyoke.headplan.routes import routes_of
from twinyoke.models import apply, load, save
from twinyoke.models.costs import work_share
from twinyoke.models.saving import plan_of

EXAMPLES = [Full(), Window(5), Window(6, 2), Linear(), Linear("favor", 24, 7), Linear("elu"), Sparse(1e-3)]
LEARNED = [Window(5, 1, 4), Linear("learned", 4)]
TWO_RANKS = Ranks(None, 0, (range(20), range(20, 40)))


@dataclass(frozen=True)
class Recent(Head):
    """A kind that the product does not have: a query sees the `keys` before it, and never a later one."""

    keys: int

    kernel = "softmax"
    codes = (99,)

    def reference(self, inputs):
        return inputs.scores.where((inputs.distance >= 0) & (inputs.distance <= self.keys), -math.inf)

    def cost(self, dim, context):
        return [self.keys + 1]

    def encode(self):
        return 99, self.keys, 0

    @classmethod
    def decode(cls, code, first, second):
        return cls(first)

    def reach(self, causal, limit):
        return Reach(min(self.keys, limit), 0, 0)


class Unserved(Recent):
    kernel = "sorting"
    codes = (100,)

    def encode(self):
        return 100, self.keys, 0


@pytest.fixture
def listed(monkeypatch):
    monkeypatch.setitem(KINDS, "recent", Recent)
    monkeypatch.setitem(KINDS, "unserved", Unserved)


def qkv(tokens=40, dtype=torch.float32):
    return torch.randn(3, 1, 2, tokens, 16, dtype=dtype, generator=torch.Generator().manual_seed(0))


def weights_of(kind, causal, tokens=30):
    """[queries, keys], by the reference: values that are one-hot show each key's weight."""
    q, k, _ = qkv(tokens)
    v = torch.eye(tokens).expand(1, 2, -1, -1)
    return attend_reference(q, k, v, kind, causal=causal, feature_map=FeatureMap(2, 16, 4))[0, 0]


def test_every_kind_has_an_example_and_codes_of_its_own():
    assert {type(kind) for kind in EXAMPLES} == set(KINDS.values())
    codes = [code for kind in KINDS.values() for code in kind.codes]
    assert len(codes) == len(set(codes))


@pytest.mark.parametrize("kind", EXAMPLES + LEARNED, ids=str)
def test_a_kind_survives_its_stored_form_and_its_encoding(kind):
    fields = head_to_json(kind)
    assert KINDS[fields.pop("kind")](**fields) == kind
    assert kind.encode()[0] in kind.codes
    assert kind.decode(*kind.encode()) == kind.without_tail()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("kind", EXAMPLES, ids=str)
def test_the_reach_is_what_the_reference_sees(kind, causal):
    behind, ahead, sinks = kind.reach(causal, 30)
    j = torch.arange(30)
    i = j[:, None]
    expected = ((j >= i - behind) & (j <= i + ahead)) | ((j < sinks) & ((j <= i) | (not causal)))
    assert torch.equal(weights_of(kind, causal) > 0, expected)
    assert (weights_of(kind.with_first_key(), causal)[:, 0] > 0).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["kernels", "portable"])
@pytest.mark.parametrize("causal", [True, False])
def test_a_new_kind_runs_and_has_gradients(listed, dtype, causal):
    inputs, heads = qkv(dtype=dtype).requires_grad_(), [Recent(3), Full()]
    found, expected = (function(*inputs, heads, causal=causal) for function in (attend, attend_reference))
    torch.testing.assert_close(found, expected.to(dtype))
    torch.testing.assert_close(
        *(torch.autograd.grad(out.square().sum(), inputs) for out in (found, expected))
    )
    assert not torch.allclose(expected, attend_reference(*inputs, Full(), causal=causal), atol=0.1)


def test_a_new_kind_is_cached_and_exchanged_by_its_reach(listed):
    inputs, routes = qkv(200), routes_of([Recent(3)] * 2, 2)
    cache = KVCache(routes)
    found = torch.cat([cache.attend(*part, None, 0.25, None) for part in inputs.split(10, 3)], 2)
    torch.testing.assert_close(found, attend_reference(*inputs, Recent(3)).float())
    assert all(x.shape[2] < 100 for x in cache.tensors())
    [exchange] = exchanges_of(routes, True, 0.25, TWO_RANKS)
    assert isinstance(exchange, Halo) and exchange.behind == 3


def test_a_new_kind_is_priced_and_stored(listed, tmp_path):
    model, twin = apply(tiny_model(), Recent(7)), apply(tiny_model(), Window(8))
    assert work_share(model, plan_of(model), 256) == work_share(twin, plan_of(twin), 256) < 0.1
    save(model, tmp_path / "fast")
    assert plan_of(load(tmp_path / "fast")) == plan_of(model)


def test_a_class_that_is_not_listed_is_refused():
    class Narrow(Window):
        pass

    for heads in (Recent(3), [Full(), Narrow(3)]):
        for function in (attend, attend_reference):
            with pytest.raises(TypeError, match="heads must be Full"):
                function(*qkv(), heads)


@pytest.mark.parametrize(
    "run",
    [
        lambda heads: attend(*qkv(), heads),
        lambda heads: attend(*qkv().requires_grad_(), heads),
        lambda heads: attend(*qkv(dtype=torch.float64), heads),
        lambda heads: KVCache(routes_of(heads, 2)).attend(*qkv(), None, 1.0, None),
        lambda heads: exchanges_of(routes_of(heads, 2), True, 1.0, TWO_RANKS),
    ],
    ids=["kernels", "gradients", "portable", "cache", "ranks"],
)
def test_a_kind_with_no_kernel_is_an_error_on_every_path(listed, run):
    with pytest.raises(NotImplementedError, match=r"head 1 is Unserved\(keys=3\).*no 'sorting' kernel"):
        run([Full(), Unserved(3)])


def test_a_plan_file_loads_without_torch():
    script = (
        "import pathlib, sys; from twinyoke.headplan.plan import read_plan;"
        "print(len(read_plan(pathlib.Path(sys.argv[1]))[0].layers), 'torch' in sys.modules)"
    )
    stored = Path(__file__).parents[1] / "models" / "plan_format_1.json"
    assert subprocess.check_output([sys.executable, "-c", script, stored], text=True) == "2 False\n"
