"""What heads cost: in attention scores, and in predicted time."""

import contextlib
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from transformers import PreTrainedModel

from twinyoke.devices.torch_device import calibrated_for
from twinyoke.headplan.growth import Growth, Run, confine
from twinyoke.headplan.kinds import Full, Head
from twinyoke.headplan.plan import ModelPlan
from twinyoke.planning.cost import CannotRun, Work, price
from twinyoke.planning.head_split import HeadShape, scores
from twinyoke.planning.machine import DType, Processor
from twinyoke.planning.profiles import assumed_machine, host_of, local_machine

from .families import family_of, head_counts, layers_of
from .integration import growth_of


def _by_layer(model: PreTrainedModel, kinds: Sequence[Sequence[Head]]) -> list[list[Head]]:
    pairs = zip(layers_of(model), kinds, strict=True)
    return [[confine(kind, layer.local_window) for kind in heads] for layer, heads in pairs]


def _runs(kinds: Sequence[Head], context: int, causal: bool, growth: Growth | None) -> list[Run]:
    if growth is None:
        return [Run(0, context, tuple(kinds))]
    if causal:
        return growth.runs(kinds, 0, context)
    return [Run(0, context, tuple(growth.bidirectional(kind, context) for kind in kinds))]


def _scores(model: PreTrainedModel, plan: ModelPlan, context: int) -> NDArray[np.float64]:
    """[layers, heads]"""
    causal = family_of(model.config).causal

    def count(kind: Head, size: int, tokens: int) -> int:
        widths = kind.cost(size, context) if tokens else []
        return sum(scores(tokens, width, causal) for width in widths)

    rows = []
    for layer, kinds in zip(layers_of(model), _by_layer(model, plan.layers), strict=True):
        runs = _runs(kinds, context, causal, growth_of(plan, layer.local_window))
        size = layer.head_size
        by_run = [
            [count(kind, size, run.stop) - count(kind, size, run.start) for kind in run.kinds] for run in runs
        ]
        rows.append(np.sum(by_run, 0))
    return np.array(rows, np.float64)


def head_scores(model: PreTrainedModel, options: Sequence[Head], context: int) -> NDArray[np.float64]:
    """[layers, options]"""
    return _scores(model, ModelPlan((tuple(options),) * len(layers_of(model))), context)


def work_share(model: PreTrainedModel, plan: ModelPlan, context: int) -> float:
    """The plan's attention scores, as a share of the original's. Windows count as they have grown."""
    original = ModelPlan(tuple((Full(),) * len(layer) for layer in plan.layers))
    return float(_scores(model, plan, context).sum() / _scores(model, original, context).sum())


def host_seconds(work: Work) -> float:
    """Predicted, on one core. A CPU without rates for the work gets assumed ones."""
    try:
        return price(host_of(local_machine()), work).seconds
    except CannotRun:
        return price(host_of(assumed_machine()), work).seconds


def head_seconds(model: PreTrainedModel, options: Sequence[Head], context: int) -> NDArray[np.float64]:
    """Predicted, as [layers, options]. A short window costs more for each score than a long one."""
    config, layers = model.config, _by_layer(model, [options] * len(layers_of(model)))

    sizes = [layer.head_size for layer in layers_of(model)]

    def costs(processor: Processor, dtype: DType, count: int) -> NDArray[np.float64]:
        def seconds(kind: Head, size: int) -> float:
            shape = HeadShape(size, context, family_of(config).causal, dtype)
            widths = kind.cost(shape.dim, context)
            return sum(price(processor, shape.window(count, width)).seconds for width in widths) / count

        return np.array(
            [[seconds(kind, size) for kind in heads] for heads, size in zip(layers, sizes, strict=True)]
        )

    # Only ratios matter, so an uncalibrated GPU, or a CPU without kernels, uses substitute rates.
    for processor in calibrated_for(model.device).accelerators:
        if processor.name == str(model.device):
            with contextlib.suppress(CannotRun):  # One launch serves a whole layer's heads.
                return costs(processor, "bfloat16", head_counts(config)[0])
    try:
        return costs(host_of(local_machine()), "float32", 1)
    except CannotRun:
        return costs(host_of(assumed_machine()), "float32", 1)
