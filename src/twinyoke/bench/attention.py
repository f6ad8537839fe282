"""`attend` against SDPA, and against compiled flex_attention."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from twinyoke.attention import Full, Linear, Window, attend
from twinyoke.attention.reference import attend_reference
from twinyoke.headplan.kinds import Head

from .comparison import Benchmark, Implementation
from .setting import Setting, relative_error

HEADS, DIM, WINDOW = 16, 64, 128
MIX: list[Head] = [*[Window(WINDOW)] * 3, *[Linear(features=64)] * 13]
"""The GFormer paper's mix of heads."""
_CHECKED_ROWS = 4

_Heads = Head | Sequence[Head]
_Error = Callable[[Tensor], float]


def benchmarks(setting: Setting) -> Iterator[Benchmark]:
    tokens = setting.sizes.tokens
    q, k, v = setting.random(3, 1, HEADS, tokens, DIM)

    def benchmark(work: str, heads: _Heads, error: _Error, *baselines: Implementation) -> Benchmark:
        ours = Implementation("twinyoke", partial(attend, q, k, v, heads), error)
        return Benchmark(f"{work}, {tokens} tokens", ours, list(baselines), setting.tolerance)

    causal, full = partial(causal_sdpa, q, k, v), _error(q, k, v, Full())
    yield benchmark("causal attention", Full(), full, Implementation("SDPA", causal, full))

    windowed = _error(q, k, v, Window(WINDOW))
    baselines = [Implementation("SDPA in blocks", _sdpa_in_blocks(q, k, v), windowed)]
    if setting.torch_compile:
        flex = partial(flex_window(tokens, q.device), q, k, v)
        baselines.append(Implementation("flex_attention", flex, windowed))
    yield benchmark(f"window of {WINDOW}", Window(WINDOW), windowed, *baselines)

    mixed = _error(q, k, v, MIX)
    yield benchmark("3 window + 13 linear heads", MIX, mixed, Implementation("full SDPA", causal, full))

    last = q[:, :, -1:]
    error = partial(relative_error, expected=attend_reference(last.cpu(), k.cpu(), v.cpu(), Full()))
    yield Benchmark(
        f"one query, {tokens} keys",
        Implementation("twinyoke", partial(attend, last, k, v, Full()), error),
        [Implementation("SDPA", partial(causal_sdpa, last, k, v), error)],
        setting.tolerance,
    )


def _error(q: Tensor, k: Tensor, v: Tensor, heads: _Heads) -> _Error:
    """It checks a few rows in two places, since the whole reference would take longer than the timing."""
    spans = [slice(stop - _CHECKED_ROWS, stop) for stop in (q.shape[2] // 4, q.shape[2])]
    q, k, v = q.cpu(), k.cpu(), v.cpu()
    rows = [
        attend_reference(q[:, :, span], k[:, :, : span.stop], v[:, :, : span.stop], heads) for span in spans
    ]
    return lambda out: relative_error(torch.cat([out[:, :, span] for span in spans], 2), torch.cat(rows, 2))


def _in_window(i: Tensor, j: Tensor) -> Tensor:
    return (j <= i) & (i - j < WINDOW)


def _sdpa_in_blocks(q: Tensor, k: Tensor, v: Tensor) -> Callable[[], Tensor]:
    """Each block of queries gets only the keys near it, which is far faster than one large mask."""
    positions, blocks = torch.arange(q.shape[2], device=q.device), []
    for start in range(0, q.shape[2], WINDOW):
        rows, keys = slice(start, start + WINDOW), slice(max(0, start - WINDOW), start + WINDOW)
        mask = _in_window(positions[rows, None], positions[keys])
        blocks.append((q[:, :, rows], k[:, :, keys], v[:, :, keys], mask))
    return lambda: torch.cat([F.scaled_dot_product_attention(*block) for block in blocks], 2)


def causal_sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """A single query is the last, and sees every key. SDPA's causal mask would take it for the first."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1)


def flex_window(tokens: int, device: torch.device | str, block: int = 128) -> Callable[..., object]:
    """Compiled flex_attention over the window, as a function of q, k and v. The default block is torch's."""
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, i, j: _in_window(i, j), None, None, tokens, tokens, device, block)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=mask)
