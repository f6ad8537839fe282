"""Run a converted model's own `forward`, with its products, embeddings and attention handed to a subclass."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers.pytorch_utils import Conv1D

from ..mapped import parameters_of
from .graph import CannotCapture, Projection

aten = torch.ops.aten
_current: ContextVar[Interceptor | None] = ContextVar("interceptor", default=None)


def current_interceptor() -> Interceptor | None:
    return None if torch.compiler.is_compiling() else _current.get()


class Scoring(NamedTuple):
    """How a layer makes its attention weights from q . k."""

    scale: float
    softcap: float | None
    sink_logits: Tensor | None
    biases: Tensor | None


class Interceptor(TorchDispatchMode, ABC):
    """It reads no matrix of weights, so it runs inside `mapped.unread`."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model = model
        self.names = {module: name for name, module in model.named_modules()}
        self._tables: dict[int, Tensor] = {}
        self._projections: dict[int, Projection] = {}
        for module, name in reversed(self.names.items()):
            weight: Any = parameters_of(module).get("weight")
            if isinstance(module, nn.Embedding):
                self._tables[weight.data_ptr()] = weight
            elif weight is not None and weight.ndim == 2:  # A router is not an `nn.Linear`.
                self._projections[weight.data_ptr()] = Projection(name, weight, isinstance(module, Conv1D))

    @abstractmethod
    def product(self, x: Tensor, projection: Projection) -> Tensor: ...

    @abstractmethod
    def embedding(self, table: Tensor, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def attention(self, index: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor: ...

    @abstractmethod
    def experts(self, module: Any, x: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Stands in for the `forward` of a module of `experts.py`."""

    @abstractmethod
    def mixer(self, module: Any, x: Tensor, run_stock: Callable[[], Tensor]) -> Tensor:
        """Stands in for the `forward` of a module of `mixers.py`."""

    @abstractmethod
    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any other aten op."""

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, scoring: Scoring) -> Tensor:
        with _disable_current_modes():
            return self.attention(index, q, k, v, scoring)

    def run(self, forward: Callable[..., Any], inputs: dict[str, Tensor]) -> Any:
        """`inputs` are [batch, tokens]."""
        mask, token = torch.ones_like(inputs["input_ids"]), _current.set(self)
        options = {"attention_mask": mask, "use_cache": False, "return_dict": True}
        try:
            with torch.no_grad(), self:
                return forward(**inputs, **options)
        finally:
            _current.reset(token)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode, ops such as `linear` and `reshape` arrive before they are broken down.
        if func.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        if func is aten.embedding.default and args[0].data_ptr() in self._tables:
            return self.embedding(self._tables[args[0].data_ptr()], args[1])
        if (
            func in (aten.mm.default, aten.addmm.default)
            and not kwargs
            and (found := self._projection(args[-1]))
        ):
            result = self.product(args[-2], found)
            return result if func is aten.mm.default else self.other(aten.add.Tensor, (result, args[0]), {})
        return self.other(func, args, kwargs)

    def _projection(self, right: Tensor) -> Projection | None:
        if (found := self._projections.get(right.data_ptr())) is None:
            return None
        expected = found.weight if found.transposed else found.weight.T
        if (right.shape, right.stride()) != (expected.shape, expected.stride()):
            raise CannotCapture(f"only a part of the weight of {found.name} is used")
        return found
