"""Find where a device's results diverge from those of ggml's CPU.

Three runs: the device with every op and transfer checked, the device as it really runs, and ggml's CPU alone.
Checking copies tensors, which can hide a fault at the boundary. So if the real run is wrong, the set of
offloaded ops is bisected as well, with nothing watched.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from twinyoke.arrays import Array

from .choices import Selection
from .devices.host import Host
from .model import BATCH, Model
from .report import observe
from .runners import Runner
from .watching import CheckLog, Finding, WatchedDevice, WatchedHost, error_of

PROMPT = (
    "The harbour lay still under a grey sky. At six the first boat came in, low in the water, and the crew "
    "began to carry 42 boxes of fish up the steps. Nobody spoke until the last one was counted."
)
LOGIT_LIMIT = 0.15
"""A relative error. Rounding the activations differently gives a third of it, for SmolLM2 in Q4_K_M."""
_DECODED, _TILE = 2, 32


@dataclass(frozen=True)
class Bisection:
    ops: list[str]
    """Offloading these kinds of op is enough to diverge, and leaving out any one of them is not."""
    op: str
    tensor: str
    """With ops offloaded in order, this one is the first to make the logits diverge."""
    error_before: float
    error_after: float


@dataclass(frozen=True)
class Diff:
    device: str
    emulated: bool
    simulated: bool
    tokens: int
    offloaded: int
    checks: int
    unchecked: list[str]
    """Ops that the model and the device both have, and that never ran there."""
    logit_error: float
    logit_limit: float
    diverges: bool
    finding: Finding | None
    """The first fault; or, if there is none, the largest difference."""
    bisection: Bisection | None


def _batches(tokens: Sequence[int]) -> list[Sequence[int]]:
    """Whole tiles of tokens, a ragged rest, and decode steps: a device may take only some of these."""
    prompt = len(tokens) - _DECODED
    bounds = sorted({0, prompt - prompt % _TILE, *range(prompt, len(tokens) + 1)})
    return [tokens[first:stop] for first, stop in itertools.pairwise(bounds)]


def _logits(model: Model, tokens: Sequence[int], flash: bool | None) -> Array:
    """With each row's mean subtracted, since softmax ignores it."""
    with model.context(len(tokens), flash=flash) as context:
        logits = np.concatenate([context.feed(part, every=True) for part in _batches(tokens)])
    with np.errstate(all="ignore"):
        centred: Array = logits - logits.mean(1, keepdims=True)
    return centred


def _watch(load: Callable[[Runner], Model], runner: Runner, prompt: str) -> tuple[list[int], CheckLog]:
    ggml, device, selection = runner.ggml, runner.device, runner.selection
    watched: WatchedHost | WatchedDevice
    if isinstance(device, Host):
        watched = WatchedHost(ggml, device, selection)
    else:
        watched = WatchedDevice(ggml, device, selection)
    with load(watched) as model:
        tokens = model.encode(prompt)
        if not _DECODED < len(tokens) <= BATCH:
            raise ValueError(f"the prompt must have {_DECODED + 1} to {BATCH} tokens, and has {len(tokens)}")
        _logits(model, tokens, None)
        if isinstance(watched, WatchedDevice):
            watched.memory.try_every_layout()
    return tokens, watched.log


def diff(
    path: Path,
    runner: Runner,
    prompt: str = PROMPT,
    *,
    layers: int | None = None,
    threads: int | None = None,
    progress: Callable[[str], None] = lambda _: None,
) -> Diff:
    load, device = functools.partial(Model, path, layers=layers, threads=threads), runner.device
    with load(None):  # So that a damaged file is refused before any progress is shown.
        progress("Checking every op and transfer")
    tokens, log = _watch(load, runner, prompt)

    progress("Running the device unwatched, and ggml's CPU")
    with load(runner) as model:
        batches = {len(part): part for part in _batches(tokens)}.values()
        seen = [node for part in batches for node in observe(model, part, every=True, passes=1)[0]]
        flash = any(node.op.name == "FLASH_ATTN_EXT" for node in seen)
        offloaded = {node.key for node in seen if node.is_offloaded}
        nodes = [key for key in dict.fromkeys(node.key for node in seen) if key in offloaded]
        chosen_ops, runner.selection = runner.selection.ops, Selection(frozenset())
        with load(None) as plain:
            expected = _logits(plain, tokens, flash)
        if not np.isfinite(expected).all():
            raise ValueError(
                f"{path} gives logits that are not finite on ggml's CPU too: the file is damaged"
            )

        @functools.cache
        def error_with(chosen: frozenset[tuple[str, str]] | None) -> float:
            runner.selection = Selection(chosen_ops, chosen)
            return error_of(_logits(model, tokens, flash), expected)

        error, bisection = error_with(None), None
        # If it is wrong with no op offloaded, the weights or the cache do not survive the trip.
        if error > LOGIT_LIMIT and nodes and error_with(frozenset()) <= LOGIT_LIMIT:
            progress(f"Bisecting {len(nodes)} offloaded ops")
            bisection = _bisect(nodes, error_with)
        runner.selection = Selection(chosen_ops)

    offered = {node.op.name for node in seen} & set(device.ops) & chosen_ops
    return Diff(
        device.name,
        device.emulated,
        device.simulated,
        len(tokens),
        len(nodes),
        log.checked,
        sorted(offered - {name for name, _ in nodes}),
        error,
        LOGIT_LIMIT,
        bool(log.fault) or error > LOGIT_LIMIT,
        log.fault or (_unwatched(bisection, error) if error > LOGIT_LIMIT else log.worst),
        bisection,
    )


def _bisect(
    nodes: list[tuple[str, str]], error_with: Callable[[frozenset[tuple[str, str]]], float]
) -> Bisection:
    def prefix(count: int) -> float:
        return error_with(frozenset(nodes[:count]))

    count = 1 + bisect.bisect(range(1, len(nodes)), False, key=lambda length: prefix(length) > LOGIT_LIMIT)
    # Drop halves, then quarters and so on, for as long as the rest still diverges.
    kinds = list(dict.fromkeys(name for name, _ in nodes))
    size = len(kinds)
    while size > 1:
        size = math.ceil(size / 2)
        for part in [kinds[first : first + size] for first in range(0, len(kinds), size)]:
            rest = [kind for kind in kinds if kind not in part]
            if rest and error_with(frozenset(node for node in nodes if node[0] in rest)) > LOGIT_LIMIT:
                kinds = rest
    return Bisection(kinds, *nodes[count - 1], prefix(count - 1), prefix(count))


def _unwatched(bisection: Bisection | None, error: float) -> Finding:
    """For wrong logits with no wrong op. Rounding error grows gradually, so a jump at one op is a fault."""
    if bisection is None:
        return Finding(
            "boundary", "the logits", None, error, LOGIT_LIMIT, "they are wrong with no op offloaded"
        )
    place = bisection.tensor, bisection.op, bisection.error_after, LOGIT_LIMIT
    if bisection.error_after < 2 * bisection.error_before:
        return Finding(
            "rounding", *place, "every op is right to within rounding, which adds up to too much here"
        )
    return Finding(
        "boundary",
        *place,
        "every op and transfer is right while watched, so a value changes between its making and its use: "
        "perhaps an upload keeps the host's array, or two results share memory",
    )
