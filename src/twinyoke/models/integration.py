"""Put a plan into a transformers model, and take it out again."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache

from twinyoke.headplan.growth import Growth, confine
from twinyoke.headplan.kinds import Full, Head
from twinyoke.headplan.plan import ModelPlan
from twinyoke.headplan.routes import per_head, routes_of

from . import fusing, learned, saving, subclassing
from .attending import IMPLEMENTATION, LayerPlan
from .cache import LayerHeads, claim_layer, leave_pages
from .engine import methods
from .families import FAMILIES, blocks_of, family_of, head_counts, layers_of, state_places
from .identity import Checksums
from .packing import refuse_packing
from .proof import prove
from .wrappers import is_multimodal, text_config, text_model, unwrapped, without_text_marks

_SKIPPING = "_maybe_slice_kv_shared_inputs"
Model = TypeVar("Model", bound=nn.Module)
"""A transformers model, or a `PeftModel` around one."""


def apply(model: Model, heads: Head | Sequence[Head] | Sequence[Sequence[Head]]) -> Model:
    """As `api.apply`, for a transformers model or a `PeftModel`."""
    install(inner := unwrapped(model), _plan_for(inner, heads))
    return model


def install(model: PreTrainedModel, plan: ModelPlan) -> None:
    if model.config.model_type not in FAMILIES:
        if not subclassing.stock_class(model.base_model).__module__.startswith("transformers."):
            raise ValueError(f"{type(model).__name__} is not supported: its code is not transformers' own")
        if text_config(model.config).model_type not in FAMILIES:
            prove(model.config, _make_exact_and_strict)
    _install(model, plan)


def _make_exact_and_strict(model: PreTrainedModel) -> None:
    _install(model, _plan_for(model, Full()))
    for layer in layers_of(model):
        layer.attention.twinyoke.is_strict = True


def _plan_for(model: PreTrainedModel, heads: Any) -> ModelPlan:
    return ModelPlan(_by_layer(heads, len(layers_of(model)), head_counts(model.config)[0]))


def _install(model: PreTrainedModel, plan: ModelPlan) -> None:
    layers = layers_of(model)
    _check_kinds(model, plan)
    growths, family = [growth_of(plan, layer.local_window) for layer in layers], family_of(model.config)
    if family.attention_members and any(subclassing.has_foreign_forward(x.attention) for x in layers):
        raise ValueError(
            "this model's attention has a forward of another library's: apply the plan before that"
        )
    remove(model)
    learned.attach(model, plan.learned)
    stock_implementation = text_config(model.config)._attn_implementation
    if stock_implementation == IMPLEMENTATION:  # Built from a converted model's config.
        stock_implementation = "eager"
    _set_implementation(model, IMPLEMENTATION)
    text_model(model).register_forward_pre_hook(_refuse_unsupported, with_kwargs=True)
    if state_places(model.config):
        text_model(model).register_forward_pre_hook(_leave_pages, with_kwargs=True)
    if is_multimodal(model.config):
        model.base_model.register_forward_pre_hook(_drop_text_marks, with_kwargs=True)
    if hasattr(text_model(model), _SKIPPING):
        setattr(text_model(model), _SKIPPING, _skip_no_tokens)
    if family.takes == "images":
        model.base_model.register_forward_pre_hook(_take_any_resolution, with_kwargs=True)
    for index, (layer, kinds) in enumerate(zip(layers, plan.layers, strict=True)):
        module = layer.attention
        routes = routes_of([confine(kind, layer.local_window) for kind in kinds], layer.kv_heads)
        module.register_forward_pre_hook(_pass_cache_on, with_kwargs=True)
        heads = LayerHeads(routes, growths[index], layer.local_window)
        module.twinyoke = LayerPlan(index, layer.place, plan, heads, stock_implementation, family.causal)
        if family.attention_members:
            subclassing.install(module, family.attention_members)
    for block in blocks_of(model):
        fusing.install(block)
    methods.install(model, plan)
    if plan.conversion:
        vars(model)[saving.CHECKSUMS] = Checksums(model)


def growth_of(plan: ModelPlan, local_window: int | None) -> Growth | None:
    return None if plan.grows_after is None else Growth(plan.grows_after, local_window)


def _check_kinds(model: PreTrainedModel, plan: ModelPlan) -> None:
    is_biased = family_of(model.config).distance_biases
    for index, (layer, kinds) in enumerate(zip(layers_of(model), plan.layers, strict=True)):
        if is_biased and (inexact := [kind for kind in kinds if not kind.is_exact]):
            raise ValueError(
                f"{inexact[0]} is not supported here: this model's scores have biases, so only Full() is"
            )
        shape = getattr(plan.learned.get(str(index)), "shape", None)
        for kind in (kind for kind in kinds if kind.learned_features):
            if shape != (len(kinds), layer.head_size, kind.learned_features):
                has = f"it has {shape[2]}" if shape else "they come from convert, by distilling"
                raise ValueError(f"{kind} in layer {index} needs learned features that the plan lacks: {has}")


def remove(model: PreTrainedModel) -> None:
    """Give `model` its stock attention and blocks back."""
    learned.detach(model)
    methods.remove(model)
    vars(model).pop(saving.CHECKSUMS, None)
    for block in blocks_of(model):
        subclassing.remove(block)
    plans = [(layer.attention, vars(layer.attention).pop("twinyoke", None)) for layer in layers_of(model)]
    for module, plan in plans:
        if plan:
            _unhook(module, _pass_cache_on)
            subclassing.remove(module)
    if first := plans[0][1]:
        for hook in (_refuse_unsupported, _leave_pages, _drop_text_marks, _take_any_resolution):
            _unhook(model.base_model, hook)
            _unhook(text_model(model), hook)
        vars(text_model(model)).pop(_SKIPPING, None)
        _set_implementation(model, first.stock_implementation)


def switch_to(model: PreTrainedModel, plan: ModelPlan | None) -> None:
    if plan is None:
        remove(model)
    else:
        install(model, plan)


def _unhook(module: nn.Module, hook: Callable[..., Any]) -> None:
    """Finds the hook by its function, because a hook's handle does not follow a deep copy of the model."""
    for key in [key for key, found in module._forward_pre_hooks.items() if found is hook]:
        del module._forward_pre_hooks[key], module._forward_pre_hooks_with_kwargs[key]


@contextmanager
def plan_restored(model: PreTrainedModel) -> Iterator[None]:
    """Whatever is applied inside, `model` leaves with the plan that it came with, or none."""
    plan = saving.plan_that_holds(model)
    try:
        yield
    finally:
        switch_to(model, plan)


def _by_layer(heads: Any, layers: int, query_heads: int) -> tuple[tuple[Head, ...], ...]:
    if isinstance(heads, Sequence) and any(isinstance(item, (list, tuple)) for item in heads):
        if len(heads) != layers:
            raise ValueError(f"heads has lists for {len(heads)} layers, but the model has {layers} layers")
        return tuple(per_head(item, query_heads) for item in heads)
    return (per_head(heads, query_heads),) * layers


def _set_implementation(model: PreTrainedModel, name: str) -> None:
    """Changes a copy of the config, since other models may have been built from the same object."""
    copies: dict[int, Any] = {}
    private = copy.deepcopy(shared := model.config, copies)
    text_config(private)._attn_implementation = name
    is_converted = name == IMPLEMENTATION
    private.__class__ = (
        subclassing.subclass_of(private, saving.config_members)
        if is_converted
        else subclassing.stock_class(private)
    )
    copies[id(shared)] = private
    for module in model.modules():
        if id(config := vars(module).get("config")) in copies:
            module.config = copies[id(config)]


def _refuse_unsupported(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions") or module.config.output_attentions:
        raise ValueError("output_attentions is not supported: attention weights are never formed")
    refuse_packing(module, args, kwargs, family_of(module.config).causal)


def _leave_pages(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """A hybrid's first layer may read the cache before any attention has."""
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            leave_pages(value)


def _drop_text_marks(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A multimodal processor marks the tokens of images. If there are none, the plain causal mask serves."""
    return args, without_text_marks(kwargs)


def _skip_no_tokens(hidden: Any, per_layer_inputs: Any, rope: Any, masks: Any, *_: Any, **__: Any) -> Any:
    """Gemma 4 would drop unwanted tokens before its layers that share keys. Our caches need every token."""
    return hidden, per_layer_inputs, rope, masks


def _take_any_resolution(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    is_unset = len(args) < 3 and kwargs.get("interpolate_pos_encoding") is None
    return args, {**kwargs, "interpolate_pos_encoding": True} if is_unset else kwargs


def _pass_cache_on(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """The attention function never sees the cache, but it does get the module's spare keywords."""
    implementation = module.config._attn_implementation if hasattr(module, "config") else IMPLEMENTATION
    if implementation != IMPLEMENTATION:
        raise ValueError(
            f"a converted model cannot switch to {implementation!r} attention: "
            "load the original with original=True, or call apply again"
        )
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            plan: LayerPlan = module.twinyoke
            layer = claim_layer(value, plan.place, plan.index == 0, plan.heads, kwargs.get("attention_mask"))
            return args, {**kwargs, "twinyoke_cache": layer}
    return None
