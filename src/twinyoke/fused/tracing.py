"""Follow a function's torch calls as it runs. Those that have a rule are deferred; all else runs in torch.

The function runs anew on each call, so its closures, globals and branches mean what they do in eager torch.
A graph traced once would keep their first values.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils._pytree import tree_map_only

from .arguments import tensors_in, with_values
from .changes import EXPOSING, Aliases, changes_a_tensor, copy_operands, is_plain
from .deferred import Deferred
from .lowering import Launch, lower
from .nodes import NAMES, BadOperands, NeedsMemory, Node, Shape, Unfusable, leaf, regrouped, transposed
from .rules import RULES
from .rules.registry import ALIASING, IN_PLACE, NEEDS_DEVICE, Extreme, Squeezed
from .running import why_no_kernels, why_not_in, why_transformed
from .strides import contiguous_strides, result_strides
from .unseen import unwatched, watching

MAX_DEPTH = 160
"""A longer chain of ops is cut into several kernels, which keeps compiling quick."""

_ABOUT_SHAPES = {
    "shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "dtype", "device", "layout",
    "is_cuda", "is_cpu", "is_meta", "is_nested", "is_sparse", "is_floating_point", "is_complex", "itemsize",
    "element_size", "result_type", "stride", "is_contiguous",
}  # fmt: skip
_LAYOUT_QUERIES = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device")),
    *(getattr(Tensor, name) for name in ("size", "dim", "stride", "is_contiguous")),
}
_NO_ARITHMETIC = {
    "T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", "movedim", "view", "view_as", "reshape",
    "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as", "broadcast_to",
    "__getitem__", "narrow", "select", "chunk", "split", "unbind", "diagonal", "contiguous", "detach", "data",
    "new_empty", "new_tensor", "empty_like", "as_tensor", "requires_grad",
}  # fmt: skip
"""These run in torch with no warning."""
_COPY_IF_STRIDED = {"reshape", "flatten"}
_RESHAPES = {"view", "unflatten", "squeeze", "unsqueeze", *_COPY_IF_STRIDED}
_VIEWS = {"T", "mT", "t", "transpose", "swapaxes", "swapdims", "permute", *_RESHAPES}
"""Ops that can be deferred along with their operand, as long as they make no copy."""


class OpaqueGradient(BaseException):
    """A custom autograd function, TorchScript or torch.func took a deferred tensor, without its history."""


def current_trace() -> "Trace | None":
    return next((mode for mode in _get_current_function_mode_stack() if isinstance(mode, Trace)), None)


def _is_in_compiled_function() -> bool:
    """Under a dispatch mode Dynamo skips frames, but would compile those that run once the mode is lifted."""
    return torch.compiler.is_compiling() or torch._C._dynamo.eval_frame.get_eval_frame_callback() is not None


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def name_of(function: Any) -> str:
    name: str = getattr(function, "__name__", str(function))
    return function.__self__.__name__ if name == "__get__" else name


def _as_python(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic) else x


def _swaps_last_two(name: str, rank: int, dims: Sequence[Any]) -> bool:
    if name in ("transpose", "swapaxes", "swapdims"):
        are_integers = all(type(dim) is int for dim in dims)
        return rank > 1 and are_integers and sorted(d - rank if d >= 0 else d for d in dims) == [-2, -1]
    return not dims and (rank > 1 if name == "mT" else rank == 2 and name in ("T", "t"))


class Trace(TorchFunctionMode):
    def __init__(self, run: Callable[[Launch], list[Tensor]], refuse: Callable[[str, str], object]) -> None:
        """`refuse` is told each op that is about to run in torch, and why."""
        super().__init__()
        self.run, self.refuse = run, refuse
        self.has_changed_a_tensor = self.has_failed = self._has_lost_a_gradient = False
        self._with_gradients, self._hooks = torch.is_grad_enabled(), _saving_hooks()
        self._in_inference, self._aliases = torch.is_inference_mode_enabled(), Aliases()
        self._made: list[weakref.ref[Deferred]] = []
        self._deferred: list[weakref.ref[Deferred]] = []
        self._regrouped: dict[tuple[Node, Shape], Node] = {}

    def follow(self, function: Callable[[], Any]) -> Any:
        """Call `function` under this trace."""
        with watching(self._prepare_unseen), self:
            result = function()
        if self._has_lost_a_gradient:
            raise OpaqueGradient
        return result

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _LAYOUT_QUERIES and not self._is_in_autograd_function():
            x = _computed(args[0])  # Most calls ask these, so they take a short cut.
            if type(x) in (Deferred, Tensor, torch.nn.Parameter):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(x, *args[1:], **kwargs or {})
        if _is_in_compiled_function():  # Dynamo must not follow us.
            return torch.compiler.disable(unwatched)(self._handle, function, types, args, kwargs or {})
        try:
            return unwatched(self._handle, function, types, args, kwargs or {})
        except Exception:
            self.has_failed = True
            raise

    def _handle(self, function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = name_of(function)
        if self._has_lost_a_gradient:
            raise OpaqueGradient
        if self._is_in_autograd_function():
            self._check_gradients(tensors_in((args, kwargs)))
        if name in _ABOUT_SHAPES and all(kind is Deferred for kind in types):
            with torch._C.DisableTorchFunctionSubclass():
                if not any(isinstance(x, Deferred) and x.result is not None for x in args):
                    return function(*args, **kwargs)
        reason = "no kernel has it"
        try:
            if function in RULES:
                return self._defer(function, name, args, kwargs)
            if args and isinstance(args[0], Deferred) and args[0].result is None and not kwargs:
                result = self._defer_view(function, name, args[0], args[1:])
                if result is not None:
                    return result
        except Unfusable as error:
            reason = str(error)
            if isinstance(error, BadOperands):
                _let_torch_raise(function, args, kwargs)
        return self._run_in_torch(function, name, args, kwargs, reason)

    def finish(self) -> None:
        """Compute every deferred tensor that is still referenced."""
        self.compute(self._alive())

    def rehearse(self, run: Callable[[Launch], list[Tensor]]) -> None:
        """A dry run of `finish`: pass the remaining launches to `run`, and leave the tensors deferred."""
        alive, real = self._alive(), self.run
        states, self.run = [dict(vars(x)) for x in alive], run
        self.compute(alive)
        for x, state in zip(alive, states, strict=True):
            x.__dict__ = state
        self.run, self._deferred = real, list(map(weakref.ref, alive))

    def release(self) -> None:
        """Compute every deferred tensor that is still referenced, and make it an ordinary tensor."""
        self.finish()
        survivors = _referents(self._made)
        self._made, self._deferred = [], []
        with torch.set_grad_enabled(self._with_gradients):
            for x in survivors:
                x.become_plain()

    def _alive(self) -> list[Deferred]:
        alive = [x for x in _referents(self._deferred) if x.result is None]
        self._deferred = list(map(weakref.ref, alive))
        return alive

    def compute(self, wanted: Sequence[Deferred]) -> None:
        """Compute `wanted`. Tensors with the same leading dimensions share one kernel."""
        if self._is_in_autograd_function():
            self._check_gradients(wanted)
        self._regrouped.clear()
        groups: dict[object, dict[int, Deferred]] = {}
        # A tensor with a live view will be needed, so it joins a kernel that has the same rows.
        viewed = [x for x in self._alive() if x.is_view and not x.is_transpose]
        for number, x in enumerate([*wanted, *viewed]):
            base = x if x.source is None else x.source
            if base.node and x.result is None:
                leading = base.node.shape[:-1]
                while leading[:1] == (1,):
                    leading = leading[1:]
                if number < len(wanted) or (base.place, leading) in groups:
                    groups.setdefault((base.place, leading), {})[id(base)] = base
        with self._as_on_entry():
            for group in sorted((list(members.values()) for members in groups.values()), key=_least_depth):
                roots, strides = [x.node for x in group if x.node], [x.strides for x in group]
                results = self.run(lower(roots, group[0].place, strides))
                for x, result in zip(group, results, strict=True):
                    x.node, x.result = None, result
            for x in wanted:
                if x.source is not None and x.result is None:
                    x.result, x.source = x.finish(x.source.value()), None

    @contextlib.contextmanager
    def _as_on_entry(self) -> Iterator[None]:
        """Restore the modes and hooks of the trace's start, so that `checkpoint` sees no earlier op."""
        with torch._C.DisableTorchFunction(), contextlib.ExitStack() as stack:
            if torch._C._are_functorch_transforms_active():
                stack.enter_context(temporarily_clear_interpreter_stack())
            if torch.is_inference_mode_enabled() != self._in_inference:
                stack.enter_context(torch.inference_mode(self._in_inference))
            if _saving_hooks() != self._hooks:
                hooks = self._hooks or (Tensor.detach, lambda x: x)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            with torch.set_grad_enabled(self._with_gradients):
                yield

    def _new(self, shape: Shape, strides: Shape, like: Node | None, device: torch.device) -> Deferred:
        """A deferred tensor with the type of `like`, or int64 indices if that is None."""
        dtype, needs_gradient = (like.dtype, like.requires_grad) if like else (torch.int64, False)
        made = Deferred.like(shape, strides, dtype, device, needs_gradient and self._with_gradients)
        made.compute = self.compute
        self._made.append(weakref.ref(made))
        self._deferred.append(self._made[-1])
        return made

    def _wrap(self, result: Node | Squeezed, device: torch.device, strides: Shape | None = None) -> Deferred:
        """It is contiguous, unless `strides` are given."""
        shape = _shape_of(result)
        strides = strides or contiguous_strides(shape)
        if isinstance(result, Node):
            made = self._new(shape, strides, result, device)
            made.node = result
            return made
        node, dim = result
        made, place = self._new(shape, strides, node, device), len(node.shape) + dim
        made.source = self._wrap(node, device, (*strides[:place], 1, *strides[place:]))
        made.finish, made.is_view = lambda x: x.squeeze(dim), True
        return made

    def _node(self, x: Tensor) -> Node:
        if isinstance(x, Deferred):
            if x.node and x.node.depth < MAX_DEPTH:
                return x.node
            if x.is_transpose and x.source is not None and x.source.node and x.source.node.is_pointwise:
                return transposed(x.source.node)
            if x.keeps_order and x.source is not None and (node := x.source.node) and node.depth < MAX_DEPTH:
                with torch._C.DisableTorchFunctionSubclass():
                    shape = tuple(x.shape)
                if min(len(shape), len(node.shape)) > 1 and shape[-1] == node.width:
                    with contextlib.suppress(NeedsMemory), self._as_on_entry():
                        return regrouped(node, node.shape[:-1], shape[:-1], self._regrouped)
            x = x.value()
        if not is_plain(x) or x.is_neg():
            raise Unfusable("the kernels take only plain, dense tensors")
        if x.dtype not in NAMES:
            raise Unfusable(f"there are no kernels for {x.dtype}")
        return leaf(self._aliases.of(x))

    def _defer_view(self, function: Any, name: str, x: Deferred, args: Sequence[Any]) -> Any:
        """The result of a view op on `x`, without computing `x`; or None if `x` must be computed first."""
        source = x if x.source is None else x.source
        if not source.node or not (x.node or x.is_view) or why_transformed():
            return None
        if name == "requires_grad":
            return self._with_gradients and source.node.requires_grad
        with torch._C.DisableTorchFunctionSubclass():
            is_contiguous = x.is_contiguous()
        if name == "contiguous" and not args and (is_contiguous or x.node):
            return x if is_contiguous else self._wrap(source.node, source.place)
        is_view = name in _VIEWS and (x.node or x.keeps_order or name not in _COPY_IF_STRIDED)
        if not is_view or tensors_in(args) or any(isinstance(arg, torch.dtype) for arg in args):
            return None
        before = (lambda value: value) if x.node else x.finish

        def view(value: Tensor) -> Tensor:
            return function(before(value), *args)  # type: ignore[no-any-return]

        whole = torch.empty_strided(source.node.shape, source.strides, device="meta")
        viewed = view(whole)
        shape = tuple(viewed.shape)
        if not is_contiguous and viewed.untyped_storage() is not whole.untyped_storage():  # It is a copy.
            return self._defer_view(function, name, self._wrap(x.node, x.place), args) if x.node else None
        if x.node and shape == x.node.shape and name == "flatten":
            return x
        made = self._new(shape, viewed.stride(), source.node, source.place)
        made.source, made.finish, made.is_view = source, view, True
        made.keeps_order = name in _RESHAPES and (x.node is not None or x.keeps_order)
        made.is_transpose = x.node is not None and _swaps_last_two(name, len(shape), args)
        return made

    def _device(self, tensors: list[Tensor], kwargs: dict[str, Any]) -> torch.device:
        devices = {x.place if isinstance(x, Deferred) else x.device for x in tensors}
        if len(devices) > 1:
            raise BadOperands("its operands are on several devices")
        device = devices.pop() if devices else torch.empty(0, device=kwargs.get("device")).device
        if reason := why_no_kernels(device):
            raise Unfusable(reason)
        return device

    def _defer(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        rule, options = RULES[function], {key: value for key, value in kwargs.items() if key != "inplace"}
        tensors = [x for x in (*args, *options.values()) if isinstance(x, Tensor)]
        device = self._device(tensors, kwargs)
        if self._with_gradients and _saving_hooks() != self._hooks:
            raise Unfusable("it is under checkpoint, or other hooks on saved tensors")
        in_place = function in IN_PLACE or bool(kwargs.get("inplace"))
        if "out" in options and options.pop("out") is not None:
            raise Unfusable("it writes to a tensor")
        nodes = {id(x): self._node(x) for x in tensors}
        if in_place and not (isinstance(args[0], Deferred) and args[0].node):
            raise Unfusable("it changes a tensor that is in memory")
        if in_place and any(isinstance(x, Deferred) and x.source is args[0] for x in tensors):
            raise Unfusable("it changes a tensor whose view it reads")
        if any(0 in node.shape for node in nodes.values()):
            raise Unfusable("")
        if torch.is_grad_enabled() != self._with_gradients and (
            self._is_in_autograd_function() or any(node.requires_grad for node in nodes.values())
        ):
            raise Unfusable("gradients are switched on or off around it")
        operands = [nodes.get(id(x), _as_python(x)) for x in args]
        if rule in NEEDS_DEVICE:
            operands.insert(0, device)
        try:
            result = rule(*operands, **{key: nodes.get(id(x), x) for key, x in options.items()})
            whole = result.values if isinstance(result, Extreme) else result
            node = whole.node if isinstance(whole, Squeezed) else whole
            for operand in nodes.values():
                if operand.has_product and node.has_product and operand.rows < node.rows:
                    raise NeedsMemory(operand)  # Broadcasting would repeat its product for each row.
        except NeedsMemory as need:
            self.compute([x for x in tensors if nodes[id(x)] is need.node and isinstance(x, Deferred)])
            return self._defer(function, name, args, kwargs)
        except (TypeError, AttributeError) as error:  # Arguments that the rule's signature does not foresee.
            raise BadOperands("it is not fused with these arguments") from error

        if reason := why_not_in(device, {node.dtype, *(operand.dtype for operand in nodes.values())}):
            raise Unfusable(reason)
        if isinstance(result, Extreme) and node.requires_grad and self._with_gradients:
            raise Unfusable("its gradient needs the indices, which no kernel finds; amax and amin fuse")
        if rule in ALIASING and tensors and node is nodes[id(tensors[0])]:
            return tensors[0]
        node.call = node.call or (name.strip("_") if node.args else None)
        if in_place:
            if (node.shape, node.dtype) != (args[0].node.shape, args[0].node.dtype):
                raise BadOperands("its result has another shape or type than the tensor that it changes")
            args[0].node = node
            args[0].hides_gradient = node.requires_grad and self._with_gradients
            return args[0]
        with torch._C.DisableTorchFunctionSubclass():
            layouts = [_computed(x) for x in args], {key: _computed(x) for key, x in options.items()}
            made = self._wrap(whole, device, result_strides(function, name, *layouts, _shape_of(whole)))
        if isinstance(result, Extreme):
            source = self._wrap(nodes[id(tensors[0])], device)
            return self._with_indices(made, source, name, isinstance(whole, Node))
        return made

    def _with_indices(self, values: Deferred, source: Deferred, name: str, keepdim: bool) -> Any:
        def find(x: Tensor) -> Tensor:
            self.refuse(name, "no kernel finds its indices")
            return getattr(x, name)(-1, keepdim).indices  # type: ignore[no-any-return]

        assert source.node
        shape = source.node.shape[:-1] + ((1,) if keepdim else ())
        indices = self._new(shape, contiguous_strides(shape), None, source.place)
        indices.source, indices.finish = source, find
        return getattr(torch.return_types, name)((values, indices))

    def _is_in_autograd_function(self) -> bool:
        return self._with_gradients and not (
            torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
        )

    def _check_gradients(self, operands: Sequence[Any]) -> None:
        if any(isinstance(x, Deferred) and x.hides_gradient for x in operands):
            raise OpaqueGradient

    def _run_in_torch(self, function: Any, name: str, args: Any, kwargs: dict[str, Any], reason: str) -> Any:
        tensors = tensors_in((args, kwargs))
        if tensors and reason and name not in _NO_ARITHMETIC and name not in _ABOUT_SHAPES:
            self.refuse(name, reason)
        if torch._C._are_functorch_transforms_active():
            wrapped = [_unwrapped(x) for x in tensors if not isinstance(x, Deferred)]
            self._check_gradients(wrapped)
            self.compute([x for x in wrapped if isinstance(x, Deferred)])
        args, kwargs = self._prepare(function, name, args, kwargs, tensors)
        return function(*args, **kwargs)

    def _prepare_unseen(self, op: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        tensors = tensors_in((args, kwargs))
        if torch.is_grad_enabled() and any(isinstance(x, Deferred) and x.hides_gradient for x in tensors):
            self._has_lost_a_gradient = True  # TorchScript would turn an exception into its own.
        return self._prepare(op, name_of(op), args, kwargs, tensors)

    def _prepare(
        self, function: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> tuple[Any, dict[str, Any]]:
        """Compute the operands of an op that torch will run, and shield expressions from what it changes."""
        deferred = [x for x in tensors if isinstance(x, Deferred)]
        if deferred:
            self.compute(deferred)
            args, kwargs, tensors = with_values((args, kwargs, tensors))
        changes = bool(tensors) and changes_a_tensor(function, name, kwargs)
        accumulates = name == "backward"  # It adds to `.grad` tensors that are not among its arguments.
        self.has_changed_a_tensor |= accumulates or (changes and name != "requires_grad_")
        if changes or accumulates or name in EXPOSING:
            self._aliases.forget()
            # Views are taken now, since an op such as t_ changes the shape that they start from.
            self.compute([x for x in self._alive() if _is_view_of_result(x)])
            if not accumulates and all(map(is_plain, tensors)):
                with self._as_on_entry():
                    copy_operands([x.node for x in self._alive() if x.node], tensors)
            else:
                self.finish()
        return args, kwargs


def _shape_of(result: Node | Squeezed) -> Shape:
    if isinstance(result, Node):
        return result.shape
    return (*result.node.shape[: result.dim], *result.node.shape[result.dim :][1:])


def _computed(x: Any) -> Any:
    """A deferred tensor's result if it has one, since an op such as t_ may have changed its layout."""
    return x.result if isinstance(x, Deferred) and x.result is not None else x


def _unwrapped(x: Tensor) -> Tensor:
    """The tensor inside the wrappers of torch.func's transforms."""
    while torch._C._functorch.is_functorch_wrapped_tensor(x):
        x = torch._C._functorch.get_unwrapped(x)
    return x


def _referents(references: list[weakref.ref[Deferred]]) -> list[Deferred]:
    return [tensor for reference in references if (tensor := reference()) is not None]


def _is_view_of_result(x: Deferred) -> bool:
    return x.is_view and x.source is not None and x.source.result is not None


def _least_depth(group: list[Deferred]) -> int:
    return min(x.node.depth for x in group if x.node)


def _let_torch_raise(function: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Call `function` on dummies that take no memory, so that torch raises before any kernel runs."""

    def stand_in(x: Tensor) -> Tensor:
        if type(x) is not Deferred and (x.layout != torch.strided or x.is_nested):
            return x
        with torch._C.DisableTorchFunctionSubclass():
            shape, dtype, device = x.shape, x.dtype, x.device
        ones = torch.ones((), dtype=dtype, device=device).expand(shape)
        return ones.clone() if x is changed or math.prod(shape) < 2 else ones

    changed = args[0] if args and changes_a_tensor(function, name_of(function), kwargs) else None
    args, kwargs = tree_map_only(Tensor, stand_in, (args, kwargs))
    try:
        function(*args, **kwargs)
    except Exception as error:
        raise error from None
