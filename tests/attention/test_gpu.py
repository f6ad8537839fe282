"""What only the GPU path promises. Its results are tested with every other path's."""

import logging
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from support import KINDS, assert_near, needs_cuda, qkv, run_python
from torch.utils._python_dispatch import TorchDispatchMode

from twinyoke.attention import Full, Linear, Window, attend, sdpa
from twinyoke.attention.encoding import encode, problem_of
from twinyoke.attention.kv_cache import KVCache
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.routes import routes_of
from twinyoke.kernels.gpu import target
from twinyoke.kernels.gpu.attention import tiles
from twinyoke.planning import profiles
from twinyoke.planning.machine import Accelerator

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton")]

MIX = [Window(128), Linear(), Linear(), Window(128)]


def as_in_a_model(tensors):
    return [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors]


def gradients(function, inputs):
    return torch.autograd.grad(function(*inputs).square().sum(), inputs)


def assert_all_near(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert_near(ours, theirs)


@pytest.fixture
def jobs(monkeypatch):
    """For each pass, the kernels of each of the jobs that it runs side by side."""
    from twinyoke.attention.gpu import passes

    seen, run = [], passes.side_by_side

    def record(device, jobs):
        seen.append([[launch.func.kernel.__name__ for launch in job] for job in jobs])
        run(device, jobs)

    monkeypatch.setattr(passes, "side_by_side", record)
    return seen


def test_unlike_heads_run_side_by_side(jobs):
    gradients(lambda *x: attend(*x, MIX), [x.requires_grad_() for x in qkv(600, batch=1, heads=4)])
    assert jobs == [
        [["summarise", "sweep"], ["forward"]],
        [["summarise", "sweep"], ["summarise", "sweep"], ["key_gradients"], ["query_gradients"]],
    ]


def test_a_decode_step_is_one_launch_for_each_kind(jobs):
    kv_cache = KVCache(routes_of(MIX, 4))
    for tokens in (40, 1):
        kv_cache.attend(*qkv(tokens, heads=4), None, 1.0, None)
    assert jobs[1:] == [[["sweep"]], [["decode"]]]


def test_a_long_decode_step_is_shared_out(jobs):
    attend(*qkv(1, 2000, batch=1), Full())
    assert jobs == [[["decode", "merge"]]]


def test_decode_steps_share_their_launches_and_each_reads_its_own_keys():
    from twinyoke.attention.gpu import passes

    q, k, v = qkv(1, 1100, batch=1)
    passes.groups.cache_clear()
    for keys in (1024, 1025, 1100):
        step = q, k[:, :, :keys], v[:, :, :keys]
        assert_near(attend(*step, Full()), attend_reference(*step, Full()))
    assert passes.groups.cache_info().misses == 1


def test_a_prepared_launch_takes_tensors_at_any_address():
    padded = qkv(40, heads=4, dim=80, dtype=torch.bfloat16)
    for first in (0, 8, 1, 0):
        tensors = [x[..., first : first + 64] for x in padded]
        assert_near(attend(*tensors, MIX), attend_reference(*tensors, MIX))


@pytest.mark.parametrize("kind", [Linear("elu"), Linear()], ids=str)
@pytest.mark.parametrize("spike", [330, 500, 700])
def test_a_key_far_above_the_rest_ends_a_chunk_and_changes_no_earlier_result(spike, kind):
    """Its segment takes the checked loop, where it took the pipelined one before."""
    q, k, v = qkv(768, batch=1, heads=1, dim=64, dtype=torch.bfloat16)
    usual, k = k, k - 60 if kind.feature_map == "elu" else k + 4
    before = attend(q, k, v, kind)
    k[:, :, spike] = usual[:, :, spike]
    after = attend(q, k, v, kind)
    assert_near(after, attend_reference(q, k, v, kind))
    assert torch.equal(after[:, :, :spike], before[:, :, :spike])


def test_every_row_is_written_after_an_infinite_key():
    from twinyoke.attention.gpu import passes

    problem = problem_of(*qkv(100, batch=1, heads=1, dim=32), encode([Linear("elu")]), True, 1.0, None, None)
    problem.k[0, 0, 5] = torch.inf
    problem.out.fill_(12345)
    passes.forward(problem)
    assert not (problem.out == 12345).any()


def test_torch_only_allocates_so_nothing_is_copied_or_waited_for(monkeypatch):
    from twinyoke.attention.gpu import passes

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            called.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    tensors, called = as_in_a_model(qkv(600, heads=5)), set()
    problem = problem_of(*tensors, encode(KINDS), True, 0.2, torch.rand(2, 600) > 0.2, None)
    g = torch.randn_like(problem.out)
    # The interpreter handles its arguments with torch ops of its own.
    monkeypatch.setattr(type(passes.row_dots), "run", lambda *_, **__: None)
    passes.forward(problem)
    with Record():
        passes.backward(problem, passes.forward(problem, for_backward=True), g)
    assert "new_empty" in called and called <= {"new_empty", "empty_like", "slice", "alias", "transpose"}


@pytest.mark.parametrize("kv_heads", [1, 5])
def test_the_operators_describe_themselves_truthfully(kv_heads):
    inputs = [x.requires_grad_() for x in as_in_a_model(qkv(20, heads=5, kv_heads=kv_heads))]
    settings = (encode(KINDS), True, 0.2, None, None)
    out, lse = torch.ops.twinyoke.attend_for_backward(*inputs, *settings)
    plain = [out.detach(), None, *(x.detach() for x in (out, lse, *inputs))]
    for operator, tensors in [("attend_for_backward", inputs), ("attend_backward", plain)]:
        results = torch.library.opcheck(getattr(torch.ops.twinyoke, operator), (*tensors, *settings))
        assert set(results.values()) == {"SUCCESS"}


def test_compiled_gradients_take_the_kernels_with_no_graph_break(jobs):
    compiled = torch.compile(lambda *x: attend(*x, KINDS), fullgraph=True, backend="aot_eager")
    for tokens in (20, 33):
        inputs = [x.requires_grad_() for x in qkv(tokens, heads=5)]
        assert_all_near(
            gradients(compiled, inputs), gradients(lambda *x: attend_reference(*x, KINDS), inputs)
        )
    assert len(jobs) == 4


def second_derivative(attention, x, heads):
    (slope,) = torch.autograd.grad(attention(x, x, x, heads).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), x)[0]


def test_gradients_of_gradients(triton):
    x = qkv(20, heads=5)[0].requires_grad_()
    assert_near(second_derivative(attend, x, KINDS), second_derivative(attend_reference, x, KINDS))
    assert triton == ["gradients of gradients are needed"]


def test_torch_func(triton):
    q, k, v = qkv(20, heads=5)
    ours, expected = (
        torch.func.grad(lambda q, f=f: f(q, k, v, KINDS).square().sum())(q)
        for f in (attend, attend_reference)
    )
    assert_near(ours, expected)
    assert "torch.func" in triton[0]


@pytest.mark.parametrize(
    ("kind", "dim", "cause"),
    [
        (Window(9), 257, "head sizes up to 256"),
        (Linear(), 130, "a head size of 128 with 128 features"),
        (Linear(features=129), 24, "a head size of 128 with 128 features"),
    ],
)
def test_sizes_past_the_kernels_take_the_portable_path(kind, dim, cause, triton, jobs, monkeypatch):
    monkeypatch.setattr(target, "shared_bytes", lambda device: 227 << 10)
    q, k, v = qkv(30, dim=dim)
    assert_near(attend(q, k, v, kind), attend_reference(q, k, v, kind))
    assert cause in triton[0] and not jobs


def test_favor_takes_the_portable_path_where_it_does_not_compile(triton, jobs, monkeypatch):
    monkeypatch.setattr(target, "compiles_favor", lambda device: False)
    for kind in (Linear(), Linear("elu")):
        attend(*qkv(9), kind)
    assert len(triton) == len(jobs) == 1 and "does not compile" in triton[0]


def test_a_gpu_with_little_shared_memory_takes_only_small_linear_heads():
    assert tiles.why_no_linear_tile(torch.bfloat16, 64, 64, 99 << 10) is None
    assert "64 with 64 features" in tiles.why_no_linear_tile(torch.bfloat16, 64, 65, 99 << 10)


def test_without_triton_the_portable_path_says_so_once():
    done = run_python("""
        import sys
        sys.modules["triton"] = None
        import torch
        from twinyoke.attention import Linear, Window, attend
        from twinyoke.kernels.gpu import target

        target.DEVICE_TYPE = "cuda" if torch.cuda.is_available() else "cpu"
        x = torch.ones(1, 2, 30, 8, device=target.DEVICE_TYPE)
        for _ in range(2):
            assert attend(x, x, x, [Window(4), Linear()]).allclose(x)
    """)
    assert done.stderr.count("portable path, because Triton is not installed") == 1


def test_a_triton_that_cannot_build_its_driver_is_a_reason_for_the_portable_path(monkeypatch):
    import triton

    failure = RuntimeError("Failed to find C compiler.\nSet CC.")
    monkeypatch.setattr(triton.runtime, "driver", Mock(**{"active.get_current_target.side_effect": failure}))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: Mock(major=9))
    monkeypatch.setattr(target, "DEVICE_TYPE", "cuda")
    monkeypatch.setattr(target, "_why_no_driver", target._why_no_driver.__wrapped__)
    assert target.why_no_kernels(torch.device("cuda")).endswith("headers (Failed to find C compiler.)")


@pytest.fixture
def sdpa_calls(monkeypatch):
    """The CPU's fused SDPA stands in for the GPU's."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(sdpa, "_is_fused", lambda problem: True)
    calls, stock = [], F.scaled_dot_product_attention
    monkeypatch.setattr(
        F, "scaled_dot_product_attention", lambda *x, **kw: calls.append(1) or stock(*x, **kw)
    )
    return calls


@pytest.mark.parametrize(
    ("queries", "heads", "options", "taken"),
    [
        (40, Full(), {}, True),
        (30, Full(), {"causal": False}, True),
        (30, Full(), {}, False),
        (1, Full(), {"causal": False}, False),
        (40, Full(), {"scale": -1.0}, False),
        (40, Full(), {"key_mask": True}, False),
        (40, [Full()] * 3 + [Window(9)], {}, False),
    ],
)
def test_sdpa_runs_what_it_can(queries, heads, options, taken, sdpa_calls):
    q, k, v = as_in_a_model(qkv(queries, 40, heads=4, kv_heads=2, dim=64, dtype=torch.bfloat16))
    options = {"key_mask": torch.rand(2, 40) > 0.3} if "key_mask" in options else options
    out = attend(q, k, v, heads, **options)
    assert_near(out, attend_reference(q, k, v, heads, **options))
    assert len(sdpa_calls) == taken and out.transpose(1, 2).is_contiguous()


def test_without_triton_full_heads_take_sdpa_and_say_why(sdpa_calls, monkeypatch, caplog):
    monkeypatch.setattr(target, "HAS_TRITON", False)
    sdpa._announce.cache_clear()
    with caplog.at_level(logging.INFO, "twinyoke"):
        attend(*qkv(40, dim=64, dtype=torch.bfloat16), Full())
    assert sdpa_calls and "run on SDPA, because Triton is not installed" in caplog.text


def test_sdpa_is_given_no_unaligned_view(sdpa_calls):
    q, k, v = qkv(40, dim=64, dtype=torch.bfloat16)
    k = F.pad(k, (1, 7))[..., 1:65]
    assert_near(attend(q, k, v, Full()), attend_reference(q, k, v, Full()))
    assert not sdpa_calls


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_sdpa_fills_a_cache_and_has_first_and_second_derivatives(sdpa_calls, dtype):
    inputs = [x.requires_grad_() for x in qkv(40, dim=64, dtype=dtype)]
    kv_cache = KVCache(routes_of([Full()] * 2, 2))
    ours = gradients(lambda *x: kv_cache.attend(*x, None, 0.125, None), inputs)
    assert_all_near(ours, gradients(lambda *x: attend_reference(*x, Full()), inputs))
    # As both q and k, a larger x would attend almost wholly to itself.
    assert_near(*(second_derivative(f, inputs[0] / 2, Full()) for f in (attend, attend_reference)))
    assert len(sdpa_calls) == 2


@pytest.mark.parametrize(("ours", "taken"), [(1e14, True), (4e14, False)])
def test_the_profile_decides_between_sdpa_and_the_kernel(ours, taken, sdpa_calls, profile_path, caplog):
    q, k, v = qkv(40, dim=64, dtype=torch.bfloat16)
    rates = {"softmax": {"bfloat16": ours}, "sdpa": {"bfloat16": 2e14}}
    card = Accelerator(
        name=str(q.device),
        memory_bytes=1e9,
        memory_bandwidth=1e18,
        link={"bandwidth": 1e9, "latency": 0.0},
        engines=[{"name": "compute", "kind": "matrix", "rates": rates}],
    )
    machine = profiles.assumed_machine().model_copy(update={"format": 2, "accelerators": (card,)})
    profiles.write_profile(machine, profile_path)
    sdpa._announce.cache_clear()
    with caplog.at_level(logging.INFO, "twinyoke"):
        assert_near(attend(q, k, v, Full()), attend_reference(q, k, v, Full()))
    assert len(sdpa_calls) == taken
    assert f"run on {'SDPA' if taken else 'Triton kernels'}, because that is the faster" in caplog.text


def with_gradients(inputs, mask):
    out = attend(*inputs, KINDS, key_mask=mask)
    return out.detach(), *torch.autograd.grad(out.square().sum(), inputs)


def long_problem():
    inputs = [x.requires_grad_() for x in qkv(3000, heads=5, dim=64, dtype=torch.bfloat16)]
    return inputs, torch.rand(2, 3000) > 0.1


@needs_cuda
def test_a_cuda_graph_captures_both_passes():
    (inputs, mask), (others, other_mask) = long_problem(), long_problem()
    expected, graph = with_gradients(others, other_mask), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = with_gradients(inputs, mask)
    for old, new in zip((*inputs, mask), (*others, other_mask), strict=True):
        old.detach().copy_(new.detach())
    graph.replay()
    assert all(map(torch.equal, captured, expected))


@needs_cuda
def test_torch_compile_records_a_graph_of_heads_that_it_has_not_met():
    heads, tensors = [Window(77), Linear(seed=77)], qkv(300, dim=64, dtype=torch.bfloat16)
    compiled = torch.compile(lambda *x: attend(*x, heads) * 2, mode="reduce-overhead")
    for _ in range(3):
        assert_near(compiled(*tensors), attend_reference(*tensors, heads) * 2)


@needs_cuda
def test_the_host_never_waits():
    problem = long_problem()
    expected = with_gradients(*problem)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = with_gradients(*problem)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, found, expected))


@needs_cuda
def test_threads_on_streams_of_their_own():
    problems = [qkv(queries, 3000, heads=5, dim=64, dtype=torch.bfloat16) for queries in (1, 3000) * 8]
    expected = [attend(*problem, KINDS) for problem in problems]
    torch.cuda.synchronize()

    def run(problem):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)  # So that a launch which did not wait for the copies reads none.
            return attend(*(x.clone() for x in problem), KINDS).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, problems), (x.cpu() for x in expected)))


@needs_cuda
def test_a_tensor_left_on_the_host_is_refused():
    q, k, v = qkv(9)
    with pytest.raises(ValueError, match="one device"):
        attend(q, k.cpu(), v, Full())
    with pytest.raises(ValueError, match="key_mask is on cpu"):
        attend(q, k, v, Full(), key_mask=torch.ones(2, 9, dtype=torch.bool, device="cpu"))
