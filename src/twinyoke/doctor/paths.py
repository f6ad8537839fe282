"""The path that each operator takes for a typical call. Its own dispatch decides, and no kernel runs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

from .findings import Finding, Status

if TYPE_CHECKING:
    import torch

_TOKENS, _DIM, _ORDER = 1024, 64, 4000


def attention(device: str) -> Iterator[Finding]:
    """Kinds of head and dtypes that take the same path, for the same reason, share a finding."""
    import torch

    answers: dict[tuple[str, str | None], dict[str, list[str]]] = {}
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for kind, answer in _attention_paths(torch.device(device), dtype):
            answers.setdefault(answer, {}).setdefault(kind, []).append(str(dtype).removeprefix("torch."))
    for (path, reason), calls in answers.items():
        alike: dict[str, list[str]] = {}
        for kind, dtypes in calls.items():
            alike.setdefault(", ".join(dtypes), []).append(kind)
        covered = "; ".join(f"{', '.join(kinds)} heads in {dtypes}" for dtypes, kinds in alike.items())
        why = f"{covered}: {reason}" if reason else covered
        if "Sparse" in calls and (reason or torch.device(device).type != "cpu"):
            why += ". Sparse runs as Full, since only the CPU's kernels skip keys"
        yield Finding(f"attend on {device}", "slow" if path == "portable" else "ok", path, why)


def _attention_paths(
    device: torch.device, dtype: torch.dtype
) -> Iterator[tuple[str, tuple[str, str | None]]]:
    import torch

    from twinyoke.attention import Full, Linear, Sparse, Window, dispatch, sdpa
    from twinyoke.attention.encoding import encode, problem_of

    q = torch.empty(1, 1, _TOKENS, _DIM, device=device, dtype=dtype)
    for kind in (Full(), Sparse(1e-3), Window(128), Linear()):
        problem = problem_of(q, q, q, encode([kind]), True, 1.0, None, None)
        reason = dispatch.why_no_kernels(problem)
        path = "portable" if reason else f"{dispatch.path_name(device)} kernels"
        if sdpa.can_run(problem) and sdpa.should_run(problem, reason):
            path, reason = "torch's SDPA", reason or "it is expected to be faster here"
        yield type(kind).__name__, (path, reason)


def fused(device: str) -> Finding:
    import torch

    from twinyoke.fused import fuse

    x, weight = torch.zeros(_TOKENS, _DIM, device=device), torch.zeros(_DIM, _DIM, device=device)
    explanation = fuse(lambda x, weight: torch.relu(x @ weight.T)).explain(x, weight)
    if reasons := dict.fromkeys(explanation.in_torch.values()):
        return Finding(f"fuse on {device}", "slow", "torch, op by op", "; ".join(reasons))
    path = f"{explanation.kernels[0].path} kernels"
    return Finding(f"fuse on {device}", "ok", path, "a matmul with its ReLU, in float32")


def cholesky() -> Finding:
    from twinyoke.devices.host import has_kernels
    from twinyoke.linalg.running import Setup
    from twinyoke.planning.linalg.tilings import Factorization

    decision = Setup(None, None).decide(Factorization(_ORDER, "float64"))
    if decision.choice.model != "lapack" and not has_kernels():
        return Finding(
            "cholesky", "slow", str(decision.choice), "with no kernels, tiles go to NumPy and SciPy"
        )
    return Finding("cholesky", "ok", str(decision.choice), _planned(decision.notes))


def svd(vectors: bool) -> Finding:
    from twinyoke.linalg.running import Setup
    from twinyoke.linalg.singular.routes import route_for
    from twinyoke.planning.linalg.svd.shapes import SvdShape

    count = _ORDER if vectors else 0
    shape = SvdShape(_ORDER, _ORDER, "float64", count, count)
    route = route_for(shape, Setup(None, None).resources)
    choice = (route.lapack or next(iter(route.programs.values()))[0]).choice
    status: Status = "slow" if route.lapack and route.notes else "ok"
    path = str(choice) if route.lapack else f"two stages: {choice}"
    return Finding("svd" if vectors else "svdvals", status, path, _planned(route.notes))


def _planned(notes: tuple[str, ...]) -> str:
    return "; ".join(notes) or f"predicted to be fastest for n = {_ORDER} in float64"


def ggml() -> Finding:
    from twinyoke.ggml.devices.host import Host
    from twinyoke.kernels.cpu.target import host_target

    if not host_target():
        return Finding("ggml host", "slow", "ggml's own CPU backend", "this CPU can run no kernel target")
    host = Host()
    quantized = f"{host.byte_target.name} kernels" if host.byte_target else "ggml's own"
    ops = " and ".join(sorted(host.ops))
    why = f"{ops}, where they are faster than ggml's; for quantized weights, {quantized}"
    return Finding("ggml host", "ok", f"{host.target.name} kernels", why)
