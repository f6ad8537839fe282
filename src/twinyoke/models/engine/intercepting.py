"""Run a converted model's own `forward`, with its products, embeddings and attention handed to a subclass."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers import DynamicCache
from transformers.pytorch_utils import Conv1D

from ..cache import Past, PlannedLayer, cache_argument
from ..families import layers_of
from ..subclassing import stock_class
from .graph import CannotCapture, Projection

aten = torch.ops.aten


class _Layer(PlannedLayer):
    """As a cache layer it receives a layer's queries, keys and values, and the model needs no change."""

    def __init__(self, interceptor: "Interceptor", plan: Any, past: Past) -> None:
        super().__init__(plan.index, plan.heads, past)
        self._interceptor = interceptor

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        scale: float,
        softcap: float | None,
        *_: Any,
    ) -> Tensor:
        with _disable_current_modes():
            return self._interceptor.attention(self.index, q, k, v, scale, softcap)


class Interceptor(TorchDispatchMode, ABC):
    """It reads no matrix of weights, so it runs inside `mapped.unread`."""

    def __init__(self, model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.model = model
        self.cache_key = cache_argument(model)

    @abstractmethod
    def product(self, x: Tensor, projection: Projection) -> Tensor: ...

    @abstractmethod
    def embedding(self, table: Tensor, indices: Tensor) -> Tensor: ...

    @abstractmethod
    def attention(
        self, index: int, q: Tensor, k: Tensor, v: Tensor, scale: float, softcap: float | None
    ) -> Tensor: ...

    @abstractmethod
    def other(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Any other aten op."""

    def run(self, tokens: Tensor, positions: Tensor) -> Any:
        cache, mask, past = DynamicCache(), torch.ones_like(tokens), Past()
        cache.layers = [_Layer(self, layer.attention.twinyoke, past) for layer in layers_of(self.model)]
        inputs = {
            "input_ids": tokens,
            "position_ids": positions,
            "attention_mask": mask,
            self.cache_key: cache,
        }
        with torch.no_grad():
            modules = list(self.model.named_modules())
            self._tables = {x.weight.data_ptr(): x.weight for _, x in modules if isinstance(x, nn.Embedding)}
            self._projections: dict[int, Projection] = {}
            for name, module in reversed(modules):
                if isinstance(module, nn.Linear | Conv1D):
                    projection = Projection(name, module.weight, isinstance(module, Conv1D))
                    self._projections[module.weight.data_ptr()] = projection
            with self:
                return stock_class(self.model).forward(self.model, **inputs, use_cache=True, return_dict=True)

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
