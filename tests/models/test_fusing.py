import copy
import gc
import weakref

import pytest
import torch
from support import assert_near
from tiny import CONFIGS, random_tokens, tiny_model
from torch.utils.flop_counter import FlopCounterMode

from twinyoke.attention import Full, Window
from twinyoke.fused import packing, running
from twinyoke.fused.catalogue import mlp_seconds
from twinyoke.models import apply, fusing, load, save
from twinyoke.models.engine import dispatch
from twinyoke.models.engine.graph import CannotCapture
from twinyoke.models.integration import remove
from twinyoke.planning.machine import Accelerator
from twinyoke.planning.profiles import assumed_machine
from twinyoke.runtime import record


@pytest.fixture(autouse=True)
def _uncaptured(monkeypatch):
    """Blocks are fused in the calls that the captured model does not take."""

    def refuse(*_):
        raise CannotCapture("the test says so")

    monkeypatch.setattr(dispatch, "capture", refuse)


@pytest.fixture
def products(monkeypatch):
    """Blocks are fused at any size. It lists how many products each kernel that has some had."""
    counts, run = [], running.run

    def counting(launch, **options):
        counts.extend(filter(None, [len(launch.operator.named(["product"]))]))
        return run(launch, **options)

    monkeypatch.setattr(running, "run", counting)
    monkeypatch.setattr(fusing, "_plan", lambda *_: (True, "the test says so"))
    with torch.no_grad():
        yield counts


@pytest.mark.parametrize("family", CONFIGS)
def test_a_blocks_products_share_kernels_and_give_the_original_results(family, products):
    """Qwen3 norms each head of a projection before it asks for the next."""
    model, tokens = tiny_model(family), random_tokens(2, 37)
    mask = torch.ones_like(tokens)
    mask[0, :5] = 0
    options = {"attention_mask": mask, "output_hidden_states": True}
    expected, kept = model(tokens, **options), len(packing._kept)
    result = apply(model, Full())(tokens, **options)
    assert_near(result.logits[mask == 1], expected.logits[mask == 1])
    for ours, theirs in zip(result.hidden_states, expected.hidden_states, strict=True):
        assert type(ours) is torch.Tensor
        assert_near(ours[mask == 1], theirs[mask == 1])
    assert products == {"gpt2": [1, 3], "gpt_neo": [3, 3], "qwen3": [1, 1, 1, 4]}.get(family, [3, 4]) * 2
    assert len(packing._kept) <= kept


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_on_triton(triton, products, dtype):
    model, tokens = tiny_model(num_hidden_layers=1).to(dtype), random_tokens(1, 21)
    expected = model(tokens).logits
    assert_near(apply(model, Full())(tokens).logits, expected, 1e-5 if dtype == torch.float32 else 3e-2)
    assert products == [3, 4]


def test_generation_is_the_same(products):
    model, tokens = tiny_model(), random_tokens(2, 20)
    expected = model.generate(tokens, max_new_tokens=6, do_sample=False)
    assert torch.equal(apply(model, Full()).generate(tokens, max_new_tokens=6, do_sample=False), expected)
    assert products


def test_hooks_and_changed_weights_take_effect(products):
    model, tokens, seen = tiny_model(), random_tokens(1, 20), []
    mlp = model.model.layers[0].mlp
    mlp.up_proj.register_forward_hook(lambda module, args, result: seen.append(result) or result * 2)
    stock = copy.deepcopy(model)
    apply(model, Full())(tokens)
    for variant in (stock, model):
        variant.model.layers[0].mlp.gate_proj.weight.data.neg_()
    assert_near(model(tokens).logits, stock(tokens).logits)
    assert_near(seen[1], seen[2])


@pytest.mark.parametrize(
    "watch",
    [
        lambda part: part.register_forward_hook(lambda *_: None),
        lambda part: part.register_forward_pre_hook(lambda *_: None),
        lambda part: setattr(part, "forward", part.forward),
        lambda part: part.compile(backend="eager", fullgraph=True),
    ],
)
def test_a_block_with_a_watched_part_runs_as_stock_and_says_so(watch, products):
    model, tokens = tiny_model(), random_tokens(1, 20)
    expected = model(tokens).logits
    watch(model.model.layers[0].mlp)
    with record() as recording:
        assert_near(apply(model, Full())(tokens).logits, expected)
    assert products == [3, 4] and any("not fused, because mlp has hooks" in note for note in recording.notes)


def test_a_flop_counter_sees_the_products(products):
    with FlopCounterMode(display=False) as counter:
        apply(tiny_model(), Full())(random_tokens(1, 20))
    assert counter.get_total_flops() and not products


def test_a_device_is_charged_for_the_hosts_tracing():
    rates = {"fused": {"float32": 1e14}, "eager": {"float32": 1e14}, "elementwise": {"float32": 1e13}}
    engine = {"name": "cores", "kind": "matrix", "rates": rates}
    card = Accelerator(
        name="cuda:0",
        memory_bytes=8e10,
        memory_bandwidth=3e12,
        engines=[engine],
        link={"bandwidth": 1e10, "latency": 1e-5},
    )
    machine = assumed_machine().model_copy(update={"accelerators": (card,)})
    fused, separate = mlp_seconds((2048, 576, 1536), torch.float32, torch.device("cuda:0"), 2, machine, 60)
    assert fused > 60 * machine.host.dispatch > separate


def test_copies_fuse_and_the_original_does_not(products, tmp_path):
    model, tokens = tiny_model(), random_tokens(1, 20)
    block, expected = type(model.model.layers[0]), model(tokens).logits
    save(copy.deepcopy(apply(model, Full())), tmp_path / "out")
    assert_near(load(tmp_path / "out", original=True)(tokens).logits, expected)
    assert not products
    for variant in (load(tmp_path / "out"), copy.deepcopy(model)):
        assert_near(variant(tokens).logits, expected)
    assert products == [3, 4] * 4
    remove(model)
    assert type(model.model.layers[0]) is block


def test_no_intermediate_waits_for_the_garbage_collector(products, monkeypatch):
    model, results, make = apply(tiny_model(), Full()), [], running.empty_results

    def watching(launch):
        made = make(launch)
        results.extend(weakref.ref(x.untyped_storage()) for x in made)
        return made

    monkeypatch.setattr(running, "empty_results", watching)
    gc.disable()
    try:
        model(random_tokens(1, 20), use_cache=False)
        assert results and not [result for result in results if result() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("tokens", "gradients", "note"),
    [(512, False, "are fused"), (1, False, "not fused, because for 1 token"), (8, True, "gradients")],
)
def test_the_plan_decides_and_says_why(tokens, gradients, note):
    model = apply(tiny_model(hidden_size=576, intermediate_size=1536, num_hidden_layers=1), Window(8))
    with record() as recording, torch.set_grad_enabled(gradients):
        model(random_tokens(4 if tokens > 8 else 1, tokens))
    assert any(note in noted for noted in recording.notes)
