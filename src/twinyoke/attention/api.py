"""`attend`: check the arguments once, then run them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from twinyoke.headplan.kinds import Head
from twinyoke.headplan.kinds.head import MAX_TOKENS
from twinyoke.headplan.routes import per_head, routes_of

from .dispatch import needs_gradients, solve, trace
from .encoding import SCHEMA, encode, problem_of
from .learned import FeatureMap, attend_learned, check_feature_map
from .problem import Problem, empty_output
from .sink_logits import attend_with_sinks

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Head | Sequence[Head],
    *,
    causal: bool = True,
    scale: float | None = None,
    key_mask: Tensor | None = None,
    feature_map: FeatureMap | None = None,
) -> Tensor:
    """Attention in which each head is `Full()`, `Sparse(...)`, `Window(...)` or `Linear(...)`.

    Args:
        q: [batch, heads, queries, dim]. With fewer queries than keys, they are the last positions.
        k: [batch, kv_heads, keys, dim], where kv_heads divides heads.
        v: [batch, kv_heads, keys, value_dim].
        heads: one kind for all query heads, or one for each.
        causal: whether a query is kept from seeing later keys.
        scale: the factor on q . k, by default 1 / sqrt(dim).
        key_mask: boolean [batch, keys], True for real tokens. A query that sees no key gives zeros.
        feature_map: the weights for windows with a tail and for "learned" linear heads.

    Returns:
        [batch, heads, queries, value_dim], in q's dtype.

    >>> from twinyoke.attention import Window
    >>> q = k = torch.zeros(1, 1, 3, 1)
    >>> v = torch.tensor([1.0, 0.0, 0.0]).view(1, 1, 3, 1)
    >>> attend(q, k, v, Window(2)).flatten().tolist()
    [1.0, 0.5, 0.0]
    """
    check_tensors(q, k, v, key_mask, causal)
    kinds = per_head(heads, q.shape[1])
    scale = check_scale(scale, q.shape[3])
    return attend_checked(q, k, v, kinds, bool(causal), scale, key_mask, None, feature_map)


def check_scale(scale: float | None, dim: int) -> float:
    if scale is None:
        scale = dim**-0.5
    elif not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return float(scale)


def check_tensors(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, causal: bool) -> None:
    """Kernels take raw pointers, and rely on everything that is checked here."""
    for name, x in (("q", q), ("k", k), ("v", v)):
        if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
            raise TypeError(f"{name} must be a dense torch tensor, not {_describe(x)}")
    if q.dtype not in _FLOATS or not q.dtype == k.dtype == v.dtype:
        raise TypeError(
            "q, k and v must all be float32, bfloat16, float16 or float64, and all the same, "
            f"not {q.dtype}, {k.dtype} and {v.dtype}"
        )
    if not q.device == k.device == v.device:
        raise ValueError(f"q, k and v must be on one device, not {q.device}, {k.device} and {v.device}")
    if fault := _shape_fault(q, k, v, causal):
        raise ValueError(f"{fault}: q is {list(q.shape)}, k is {list(k.shape)}, v is {list(v.shape)}")
    if key_mask is None:
        return
    if not isinstance(key_mask, Tensor) or key_mask.dtype != torch.bool or key_mask.layout != torch.strided:
        raise TypeError(f"key_mask must be a boolean tensor, True for real tokens, not {_describe(key_mask)}")
    if key_mask.shape != (k.shape[0], k.shape[2]):
        raise ValueError(
            f"key_mask must be [batch, keys] = {[k.shape[0], k.shape[2]]}, not {list(key_mask.shape)}"
        )
    if key_mask.device != q.device:
        raise ValueError(f"key_mask is on {key_mask.device}, but q is on {q.device}")


def _describe(x: object) -> str:
    if not isinstance(x, Tensor):
        return type(x).__name__
    return f"a {'nested' if x.is_nested else x.layout} tensor of {x.dtype}"


def _shape_fault(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
    if not q.ndim == k.ndim == v.ndim == 4:
        return "q, k and v must be [batch, heads, tokens, dim]"
    if q.shape[0] != k.shape[0]:
        return "q and k differ in batch size"
    if k.shape[:3] != v.shape[:3]:
        return "k and v differ in batch size, heads or tokens"
    if q.shape[3] != k.shape[3] or q.shape[3] == 0:
        return "q and k must have the same head size, of at least 1"
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        return "the number of query heads must be a multiple of the number of key/value heads"
    if q.shape[2] > k.shape[2] and (causal or k.shape[2] == 0):
        return "there are more queries than keys"
    if max(q.shape[2], k.shape[2]) > MAX_TOKENS:
        return f"there are more than {MAX_TOKENS} tokens"
    return None


def attend_checked(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    heads: Sequence[Head],
    causal: bool,
    scale: float,
    key_mask: Tensor | None,
    softcap: float | None,
    feature_map: FeatureMap | None = None,
    sink_logits: Tensor | None = None,
) -> Tensor:
    if sink_logits is not None:
        solve_all = (
            torch.compiler.disable(attend_with_sinks) if torch.compiler.is_compiling() else attend_with_sinks
        )
        problem = Problem(
            q, k, v, empty_output(q, v), routes_of(heads, k.shape[1]), causal, scale, key_mask, softcap
        )
        return solve_all(problem, sink_logits)
    if any(kind.learned_features for kind in heads):
        checked = check_feature_map(feature_map, heads, q, causal)
        run = torch.compiler.disable(attend_learned) if torch.compiler.is_compiling() else attend_learned
        return run(q, k, v, heads, causal, scale, key_mask, softcap, checked)
    if not needs_gradients(q, k, v):
        out: Tensor = torch.ops.twinyoke.attend(q, k, v, encode(heads), causal, scale, key_mask, softcap)
        return out
    routes = routes_of(heads, k.shape[1])
    problem = Problem(q, k, v, empty_output(q, v), routes, causal, scale, key_mask, softcap)
    (trace if torch.compiler.is_compiling() else solve)(problem)
    return problem.out


def _operator(*arguments: Any) -> Tensor:
    problem = problem_of(*arguments)
    solve(problem)
    return problem.out


# Not torch.library.custom_op: its first call imports torch's compiler, which takes seconds.
torch.library.define("twinyoke::attend", f"({SCHEMA}) -> Tensor")
torch.library.impl("twinyoke::attend", "default", _operator)
torch.library.register_fake("twinyoke::attend", lambda q, k, v, *_: empty_output(q, v))
