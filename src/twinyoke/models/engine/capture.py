"""Make an engine for a model and a plan, or say why there can be none."""

from typing import Any

import torch

from twinyoke.headplan.formats import INT8_ATTENTION, PRODUCT_FORMATS
from twinyoke.headplan.plan import ModelPlan
from twinyoke.kernels.cpu.target import host_int8_target, host_target

from ..cache import cache_argument
from ..families import family_of, layers_of
from ..fusing import watched_part
from ..mapped import source_of, unread
from .checking import check
from .encoder import Encoder
from .graph import CannotCapture, Graph
from .products import Packed
from .running import Engine
from .tracing import trace

PACKAGES = ("torch", "transformers", "twinyoke", "peft")


@unread()
def graph_of(model: Any) -> Graph:
    """`model` is the `captured_part` of a model with a plan, in evaluation mode."""
    if family_of(model.config).takes != "text":
        raise CannotCapture("it takes images")
    if host_target() is None:
        raise CannotCapture("there are no kernels for this CPU")
    for name, weight in model.named_parameters():
        if weight.device.type != "cpu":
            raise CannotCapture(f"its weights are on {weight.device}")
        if weight.dtype != torch.float32:
            raise CannotCapture(f"it computes in {str(weight.dtype).removeprefix('torch.')}, not in float32")
        if type(weight) not in (torch.Tensor, torch.nn.Parameter):
            raise CannotCapture(f"{name} is a {type(weight).__name__}")
    if name := watched_part(model):
        raise CannotCapture(f"{name} has hooks, is wrapped or is compiled")
    for name, module in model.named_modules():
        if (
            type(module).__module__.partition(".")[0] not in PACKAGES
        ):  # It may have effects that a trace misses.
            raise CannotCapture(
                f"{name or 'it'} is a {type(module).__name__}, which is not one of transformers' classes"
            )
    for file in {file for source in map(source_of, model.parameters()) if source for file in source.files}:
        file.check()
    return trace(model)


@unread()
def capture(model: Any, plan: ModelPlan, packed: Packed | None = None) -> Engine | Encoder:
    """`plan` need not be the one that `model` has. `packed` keeps int8 weights between captures."""
    if plan.learned or any(kind.has_state for kinds in plan.layers for kind in kinds):
        raise CannotCapture("its plan has linear heads or learned weights")
    graph, target = graph_of(model), host_int8_target() if plan.formats else host_target()
    if target is None:
        raise CannotCapture("this CPU has no instructions that multiply bytes")
    names = {node.name for node in graph.products} | {node.name for node in graph.attentions}
    if hasattr(model, "peft_config") and plan.formats.keys() - names:
        raise CannotCapture("its adapters are not those that were active when its budget was checked")
    _check_formats(graph, plan)
    arguments = (
        graph,
        plan,
        layers_of(model),
        family_of(model.config).causal,
        target,
        {} if packed is None else packed,
    )
    engine = Engine(*arguments) if graph.is_language_model else Encoder(*arguments)
    engine.output_class, engine.cache_key = type(check(model, engine)), cache_argument(model)
    return engine


def _check_formats(graph: Graph, plan: ModelPlan) -> None:
    allowed: dict[str, Any] = {
        node.name: (PRODUCT_FORMATS, (node.depth,)) for node in graph.roundable_products
    }
    allowed |= {node.name: ([INT8_ATTENTION], node.k.shape) for node in graph.roundable_attentions}
    for name, number_format in plan.formats.items():
        if name not in allowed:
            raise ValueError(
                f"the plan gives a format to {name}, which is neither attention nor the first of a product"
            )
        formats, shape = allowed[name]
        if number_format not in formats:
            raise ValueError(
                f"the plan gives {name} the format {number_format}, but it takes {' or '.join(formats)}"
            )
        if name in plan.smoothing and plan.smoothing[name].shape != shape:
            raise ValueError(f"the plan's smoothing constants for {name} are another model's")
