"""Smoothing constants for int8, and the KL that each product and each attention would lose in it.

Rounding adds noise that is nearly independent from element to element, with a variance of step^2 / 12.
Rotated rows are nearly Gaussian, so the step is a fixed share of the row's RMS. With g as in
`sensitivity.py`, the KL is half the sum of those variances times g^2. That needs only each product's input
and the gradients at its two ends, so it adds nothing to speak of to the backward pass. Attention is simply
run again on rounded operands.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from twinyoke.kernels.cpu.matmul import quantize, rotation

from ..attending import attend_layer
from ..engine import experts
from ..engine.dispatch import captured_part
from ..engine.graph import Attention, ExpertProduct, Graph, Product, Projection
from ..evaluate.running import final_hidden, logits_of
from ..evaluate.sample import Sample
from ..families import layers_of
from .sensitivity import Attended

_WEIGHT_NOISE, _ACTIVATION_NOISE = (1 / (12 * steps**2) for steps in (45, 35))
"""As a share of a row's mean square. `quantize.py`'s limits leave about that many steps in one RMS."""
_BF16_NOISE = 2 * 2.7e-6
"""As a share of an element's square; doubled, for weights that may need rounding too."""
_WITH_ROUNDED_WEIGHTS = 1.5
"""Rounding the attention weights adds about half to the error of rounding queries, keys and values."""
_SAMPLED_ROWS, _SAMPLED_EXPERTS = 1024, 8
_FLOOR = 0.25
"""A channel that is quiet in calibration may not stay so. This share of a typical mean square is added."""

Smoothing = dict[str, NDArray[np.float32]]


def _rows(projection: Projection) -> Tensor:
    """[outputs, inputs]. For experts, some of them, one after another."""
    weight = projection.weight.detach()
    weight = weight[:: -(-len(weight) // _SAMPLED_EXPERTS)] if weight.ndim == 3 else weight
    return (weight.mT if projection.transposed else weight).flatten(0, -2)


def _mean_squares(x: Tensor) -> Tensor:
    """Over the rows of [..., rows, channels]. Large ones, such as the first token's, count as typical."""
    squares = x.detach().square()
    means = torch.ones_like(squares[..., :1, :])
    for _ in range(2):  # The second time, no single channel decides a row's size.
        sizes = (squares / means).nan_to_num().sum(-1, keepdim=True)
        weights = (sizes.median(-2, keepdim=True).values / sizes).clamp(max=1).nan_to_num()
        means = (squares * weights).mean(-2, keepdim=True)
    return means[..., 0, :]


def _with_floor(squares: Tensor, other_side: Tensor) -> Tensor:
    """A channel that meets an outlier on the other side is quiet by design, so it gets a lower floor."""
    typical, typical_product = (x.median(-1, keepdim=True).values for x in (squares, squares * other_side))
    return squares + _FLOOR * torch.fmin(typical, typical_product / other_side)


def _balance(divided: Tensor, multiplied: Tensor) -> NDArray[np.float32]:
    """From each channel's mean squares: the constants that minimise the product of both sides' energies."""
    a, b = (x.maximum(1e-12 * x.median(-1, keepdim=True).values) for x in (divided, multiplied))
    logs = ((a / b).log() / 4).nan_to_num(0, 0, 0)  # It is NaN if most channels are zero.
    constants: NDArray[np.float32] = (logs - logs.mean(-1, keepdim=True)).exp().float().numpy()
    return constants


@contextmanager
def _watching(
    model: Any, graph: Graph, hook: Callable[[Product, Projection, Tensor, Tensor], None]
) -> Iterator[None]:
    """`hook` gets the input and the output of each projection that runs with gradients on."""

    def watcher(product: Product, projection: Projection) -> Callable[..., None]:
        return lambda _, args, output: (
            hook(product, projection, args[0], output) if torch.is_grad_enabled() else None
        )

    with ExitStack() as hooks:
        for product in graph.roundable_products:
            if isinstance(product, ExpertProduct):
                name, _, key = product.name.rpartition(".")
                attributes = vars(captured_part(model).get_submodule(name))
                attributes.setdefault(experts.WATCHER, {})[key] = watcher(product, product.projections[0])
                hooks.callback(attributes.pop, experts.WATCHER, None)
                continue
            for projection in product.projections:
                module = captured_part(model).get_submodule(projection.name)
                hooks.enter_context(module.register_forward_hook(watcher(product, projection)))
        yield


def calibrate(model: Any, graph: Graph, samples: Sequence[Sample]) -> Smoothing:
    """For a language model."""

    def run() -> None:
        for sample in samples:
            hidden = final_hidden(model, sample)
            logits_of(model, hidden[:: max(1, len(hidden) // 128)])

    return calibrate_on(model, graph, run)


def calibrate_on(model: Any, graph: Graph, run: Callable[[], None]) -> Smoothing:
    """`model` has a plan and frozen weights. `run` calls it on one sequence at a time, without padding."""
    inputs: dict[str, Any] = {}

    def add(name: str, squares: Tensor) -> None:
        inputs[name] = inputs.get(name, 0) + squares.double()

    def watch(product: Product, projection: Projection, x: Tensor, _: Tensor) -> None:
        if projection.name == product.name:
            add(product.name, _mean_squares(x.flatten(0, -2)))

    def recorder(node: Attention) -> Callable[..., Tensor]:
        def attend(q: Tensor, k: Tensor, *others: Any) -> Tensor:
            both = torch.stack(
                [_mean_squares(q[0]).unflatten(0, (k.shape[1], -1)).mean(1), _mean_squares(k[0])]
            )
            # At other positions, RoPE turns each channel into the one half a head away.
            add((node.lender or node).name, both + both.roll(both.shape[-1] // 2, -1))
            return attend_layer(q, k, *others)

        return attend

    plans = [layer.attention.twinyoke for layer in layers_of(model)]
    try:
        for plan, node in zip(plans, graph.attentions, strict=True):
            plan.attend = recorder(node)
        with _watching(model, graph, watch), torch.enable_grad():
            run()
    finally:
        for plan in plans:
            plan.attend = attend_layer
    smoothing = {}
    for node in graph.roundable_attentions:
        queries, keys = inputs[node.name]
        smoothing[node.name] = _balance(_with_floor(queries, keys), _with_floor(keys, queries))
    for product in graph.roundable_products:
        matrices = [_rows(x) for x in product.projections]
        step = -(-sum(map(len, matrices)) // _SAMPLED_ROWS)
        columns = _mean_squares(torch.cat([rows[::step] for rows in matrices]))
        smoothing[product.name] = _balance(_with_floor(inputs[product.name], columns), columns.double())
    return smoothing


def _rounded(x: Tensor, factors: Any, side: quantize.Side) -> Tensor:
    """What the kernels' rounding makes of [..., tokens, head size]. With no `factors` it is not rotated."""
    size, width = x.shape[-1], rotation.rotated_width(x.shape[-1])
    if factors is None:
        matrix = torch.eye(size, width)
    else:
        matrix = torch.from_numpy(factors[..., None] * rotation.rotation_matrix(width)[:size]).float()
    rotated = x @ matrix
    scale = torch.from_numpy(quantize.reference_scale(rotated.numpy(), side)).clamp(min=quantize.TINY)
    # The matrix's rows are orthogonal.
    return (rotated / scale).round() * scale @ (matrix / matrix.square().sum(-1, keepdim=True)).mT


class Rounding:
    """Sums sensitivities while `sensitivity.sensitivity` runs on some samples."""

    def __init__(self, model: Any, graph: Graph, smoothing: Smoothing) -> None:
        self._model, self._graph, self._smoothing = model, graph, smoothing
        self._places = {product: number for number, product in enumerate(graph.roundable_products)}
        self._row_energies = {
            projection.name: (_rows(projection) * torch.from_numpy(smoothing[product.name]))
            .square_()
            .mean(1)
            .view(-1, projection.outputs)
            .mean(0)
            for product in graph.roundable_products
            for projection in product.projections
        }
        self.products = torch.zeros(len(graph.roundable_products), 3, dtype=torch.float64)
        """For each product: from bfloat16, from its weights in int8, and from its input in int8."""
        self.attentions = torch.zeros(len(graph.attentions), dtype=torch.float64)
        self._weight = 0.0

    @contextmanager
    def summing(self, weight: float) -> Iterator[None]:
        """`weight` multiplies what is added meanwhile."""
        self._weight = weight
        with _watching(self._model, self._graph, self._watch):
            yield

    def _watch(self, product: Product, projection: Projection, x: Tensor, output: Tensor) -> None:
        if not output.requires_grad:
            return
        sums, smoothing = (
            self.products[self._places[product]],
            torch.from_numpy(self._smoothing[product.name]),
        )
        inputs = x.detach()  # A hook that held `x` itself would keep the block's graph alive.
        energies = (inputs / smoothing).square_().sum(-1)

        def at_output(gradient: Tensor) -> None:
            variance = (gradient.square() @ self._row_energies[projection.name] * energies).sum()
            sums[1] += self._weight * _WEIGHT_NOISE * float(variance) / 2

        def at_input(gradient: Tensor) -> None:
            variance = ((gradient * smoothing).square_().mean(-1) * energies).sum()
            sums[0] += self._weight * _BF16_NOISE * float((gradient * inputs).square_().sum()) / 2
            sums[2] += self._weight * _ACTIVATION_NOISE * float(variance) / 2

        output.register_hook(at_output)
        if projection.name == product.name:
            x.register_hook(at_input)

    def add_attention(self, attended: Attended) -> None:
        layer, q, k, v = attended[:4]
        node = self._graph.attentions[layer]
        for_queries, for_keys = rotation.factors(self._smoothing[(node.lender or node).name])
        q = _rounded(q, for_queries.repeat(q.shape[1] // k.shape[1], 0), quantize.ACTIVATIONS)
        k, v = _rounded(k, for_keys, quantize.WEIGHTS), _rounded(v, None, quantize.VALUES)
        self.attentions[layer] += self._weight * _WITH_ROUNDED_WEIGHTS * attended.total_for(q, k, v)
