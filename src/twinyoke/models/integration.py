"""Put a plan into a transformers model, and take it out again."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import handle_torch_function
from transformers import AttentionInterface, AttentionMaskInterface, GenerationMixin, PreTrainedModel
from transformers.cache_utils import Cache

from twinyoke.attention.api import attend_checked, check_scale, check_tensors
from twinyoke.attention.gaps import attend_without_gaps, has_gaps, pick_heads
from twinyoke.attention.learned import FeatureMap
from twinyoke.attention.runs import attend_runs
from twinyoke.fused.tracing import current_trace
from twinyoke.headplan.growth import Growth, confine
from twinyoke.headplan.kinds import Full, Head
from twinyoke.headplan.plan import ModelPlan
from twinyoke.headplan.routes import per_head, routes_of
from twinyoke.kernels.gpu.target import is_capturing

from . import fusing, learned, saving, subclassing
from .cache import LayerHeads, PlannedLayer, claim_layer
from .engine import methods
from .families import FAMILIES, family_of, head_counts, head_size, layers_of
from .identity import Checksums
from .packing import refuse_packing
from .proof import prove

IMPLEMENTATION = "twinyoke"
_DROPOUTS = ("attention_dropout", "attention_probs_dropout_prob", "attn_pdrop")
_UNDERSTOOD = {"is_causal", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"}
"""Keywords of the attention function that are checked elsewhere, or mean nothing to it."""
_NOT_COMPUTED = {"s_aux", "sinks", "position_bias", "indices", "block_indices", "head_mask"}
"""Keywords that change the result of transformers' own attention functions."""
_IS_UNBROKEN = "twinyoke_is_unbroken"
"""An attribute of a padding mask: it is known to have no padding between real tokens."""

Model = TypeVar("Model", bound=PreTrainedModel)


def attend_layer(
    q: Tensor, k: Tensor, v: Tensor, heads: Sequence[Head],
    causal: bool, scale: float, mask: Tensor | None, softcap: float | None,
    feature_map: FeatureMap | None = None,
) -> Tensor:  # fmt: skip
    """In an encoder the class token stays global: every window has it as a sink, and it attends exactly."""
    if causal or all(kind.is_exact for kind in heads):
        return attend_checked(q, k, v, heads, causal, scale, mask, softcap, feature_map)
    heads = [kind.with_first_key() for kind in heads]
    out = attend_checked(q, k, v, heads, False, scale, mask, softcap, feature_map)
    out = out.clone() if out.requires_grad else out  # The backward pass needs it unmodified.
    out[:, :, :1] = attend_checked(q[:, :, :1], k, v, [Full()] * len(heads), False, scale, mask, softcap)
    return out


@dataclass
class LayerPlan:
    """Kept on each attention module as `twinyoke`."""

    index: int
    whole: ModelPlan
    heads: LayerHeads
    """As they run, after `confine`."""
    stock_implementation: str
    causal: bool
    is_strict: bool = False
    """Whether every keyword must be understood, as in the proof. Tools pass some that stock ignores."""
    attend: Callable[..., Tensor] = attend_layer
    """Serves calls without a cache. Scoring and distilling replace it, to see the inputs.

    Past `growth.after` tokens a decoder calls it for each run of queries, with fewer queries than keys.
    """


def apply(model: Model, heads: Head | Sequence[Head] | Sequence[Sequence[Head]]) -> Model:
    """Make `model` attend with `heads`, in place, and return it. Any earlier plan is replaced.

    `heads` is one kind for every head, a list with one kind for each head of a layer, or one such list
    for each layer. In a layer that is local by design, `Full()` means that layer's own window.
    """
    install(model, _plan_for(model, heads))
    return model


def install(model: PreTrainedModel, plan: ModelPlan) -> None:
    if model.config.model_type not in FAMILIES:
        if not subclassing.stock_class(model.base_model).__module__.startswith("transformers."):
            raise ValueError(f"{type(model).__name__} is not supported: its code is not transformers' own")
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
    _, kv_heads = head_counts(model.config)
    _check_feature_maps(model.config, plan)
    growths, family = [growth_of(plan, layer.local_window) for layer in layers], family_of(model.config)
    if family.attention_members and any(subclassing.has_foreign_forward(x.attention) for x in layers):
        raise ValueError(
            "this model's attention has a forward of another library's: apply the plan before that"
        )
    remove(model)
    learned.attach(model, plan.learned)
    stock_implementation = model.config._attn_implementation
    if stock_implementation == IMPLEMENTATION:  # Built from a converted model's config.
        stock_implementation = "eager"
    _set_implementation(model, IMPLEMENTATION)
    model.base_model.register_forward_pre_hook(_refuse_unsupported, with_kwargs=True)
    if family.takes == "images":
        model.base_model.register_forward_pre_hook(_take_any_resolution, with_kwargs=True)
    for index, (layer, kinds) in enumerate(zip(layers, plan.layers, strict=True)):
        module = layer.attention
        routes = routes_of([confine(kind, layer.local_window) for kind in kinds], kv_heads)
        module.register_forward_pre_hook(_pass_cache_on, with_kwargs=True)
        heads = LayerHeads(routes, growths[index], layer.local_window)
        module.twinyoke = LayerPlan(index, plan, heads, stock_implementation, family.causal)
        fusing.install(layer.block)
        if family.attention_members:
            subclassing.install(module, family.attention_members)
    if family.causal and isinstance(model, GenerationMixin):
        methods.install(model, plan)
    else:
        subclassing.install(model, saving.members)
    if plan.conversion:
        vars(model)[saving.CHECKSUMS] = Checksums(model)


def growth_of(plan: ModelPlan, local_window: int | None) -> Growth | None:
    return None if plan.grows_after is None else Growth(plan.grows_after, local_window)


def _check_feature_maps(config: Any, plan: ModelPlan) -> None:
    for index, kinds in enumerate(plan.layers):
        shape = getattr(plan.learned.get(str(index)), "shape", None)
        for kind in (kind for kind in kinds if kind.learned_features):
            if shape != (len(kinds), head_size(config), kind.learned_features):
                has = f"it has {shape[2]}" if shape else "they come from convert, by distilling"
                raise ValueError(f"{kind} in layer {index} needs learned features that the plan lacks: {has}")


def remove(model: PreTrainedModel) -> None:
    """Give `model` its stock attention and blocks back."""
    learned.detach(model)
    methods.remove(model)
    vars(model).pop(saving.CHECKSUMS, None)
    for layer in layers_of(model):
        subclassing.remove(layer.block)
    plans = [(layer.attention, vars(layer.attention).pop("twinyoke", None)) for layer in layers_of(model)]
    for module, plan in plans:
        if plan:
            _unhook(module, _pass_cache_on)
            subclassing.remove(module)
    if first := plans[0][1]:
        _unhook(model.base_model, _refuse_unsupported)
        _unhook(model.base_model, _take_any_resolution)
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
    shared, private = model.config, copy.deepcopy(model.config)
    private._attn_implementation = name
    is_converted = name == IMPLEMENTATION
    private.__class__ = (
        subclassing.subclass_of(private, saving.config_members)
        if is_converted
        else subclassing.stock_class(private)
    )
    for module in model.modules():
        if getattr(module, "config", None) is shared:
            module.config = private  # type: ignore[assignment]


def _refuse_unsupported(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if kwargs.get("output_attentions") or module.config.output_attentions:
        raise ValueError("output_attentions is not supported: attention weights are never formed")
    refuse_packing(module, args, kwargs, family_of(module.config).causal)


def _take_any_resolution(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    is_unset = len(args) < 3 and kwargs.get("interpolate_pos_encoding") is None
    return args, {**kwargs, "interpolate_pos_encoding": True} if is_unset else kwargs


def _pass_cache_on(
    module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """The attention function never sees the cache, but it does get the module's spare keywords."""
    if (implementation := module.config._attn_implementation) != IMPLEMENTATION:
        raise ValueError(
            f"a converted model cannot switch to {implementation!r} attention: "
            "load the original with original=True, or call apply again"
        )
    for value in (*args, *kwargs.values()):
        if isinstance(value, Cache):
            plan: LayerPlan = module.twinyoke
            layer = claim_layer(value, plan.index, plan.heads, kwargs.get("attention_mask"))
            return args, {**kwargs, "twinyoke_cache": layer}
    return None


def _key_mask(
    attention_mask: Tensor | None = None, allow_is_causal_skip: bool = True, **kwargs: Any
) -> Tensor | None:
    """Returns the padding mask unchanged. The kernels apply causality and windows."""
    refusal = (
        "a converted model takes only a [batch, tokens] padding mask and the default DynamicCache: "
        "packed sequences, custom mask functions and static caches are not supported"
    )
    tracing = torch.compiler.is_compiling() or is_capturing()
    is_plain = allow_is_causal_skip or kwargs.get("allow_is_bidirectional_skip")
    if kwargs.get("local_size") not in (None, getattr(kwargs.get("config"), "sliding_window", None)):
        raise ValueError("attention in chunks is not supported")
    if kwargs.get("use_vmap") or not (is_plain or tracing):
        raise ValueError(refusal)
    if not is_plain:
        # While tracing, transformers must assume packing. There is none if each token sees the one before.
        rows = torch.arange(kwargs["batch_size"], device=kwargs["device"])[:, None]
        later = torch.arange(1, kwargs["q_length"], device=kwargs["device"])[None]
        torch._assert_async(kwargs["mask_function"](rows, 0, later, later - 1).all(), refusal)
    if attention_mask is None or (not tracing and attention_mask.all()):
        return None
    if not tracing:  # Once for all layers, since it makes a GPU wait.
        attention_mask = attention_mask.view_as(attention_mask)
        vars(attention_mask)[_IS_UNBROKEN] = not has_gaps(attention_mask)
    return attention_mask


def _attend_uncached(
    plan: LayerPlan, q: Tensor, k: Tensor, v: Tensor,
    scale: float, mask: Tensor | None, softcap: float | None, feature_map: FeatureMap | None,
) -> Tensor:  # fmt: skip
    def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
        kinds, growth, tokens = [route.kind for route in plan.heads.routes], plan.heads.growth, k.shape[2]
        if growth is not None and tokens > growth.after:
            if plan.causal:
                runs = growth.runs(kinds, 0, tokens)
                return attend_runs(plan.attend, q, k, v, runs, scale, mask, softcap, feature_map)
            # `tokens` includes padding, because counting the real tokens would wait for the device.
            kinds = [growth.bidirectional(kind, tokens) for kind in kinds]
        return plan.attend(q, k, v, kinds, plan.causal, scale, mask, softcap, feature_map)

    if mask is None or getattr(mask, _IS_UNBROKEN, False) or not plan.heads.counts_real_tokens:
        return attend(q, k, v, mask)
    out = attend_without_gaps(attend, q, k, v, mask)
    by_position = plan.heads.by_position
    return pick_heads(by_position, attend(q, k, v, mask), out) if any(by_position) else out


def _attention(
    module: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    twinyoke_cache: PlannedLayer | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if not torch.compiler.is_compiling() and current_trace():  # To a fused block, all of this is one op.
        kwargs.update(scaling=scaling, dropout=dropout, softcap=softcap, twinyoke_cache=twinyoke_cache)
        return handle_torch_function(_attention, (q, k, v), module, q, k, v, attention_mask, **kwargs)
    if not hasattr(module, "twinyoke"):
        raise ValueError(
            "this model was built from a converted model's config, but has no plan: call apply on it, "
            "or build it with another attn_implementation"
        )
    if dropout:
        settings = [name for name in _DROPOUTS if hasattr(module.config, name)] or _DROPOUTS
        setting = max(settings, key=lambda name: getattr(module.config, name, 0) or 0)
        raise ValueError(
            f"attention dropout is not supported: to train, load the model with {setting}=0.0; "
            "otherwise call model.eval()"
        )
    plan: LayerPlan = module.twinyoke
    if plan.causal and kwargs.get("is_causal") is False:
        raise ValueError("a decoder with bidirectional attention is not supported")
    for name, value in kwargs.items():
        is_unknown = name not in _UNDERSTOOD if plan.is_strict else name in _NOT_COMPUTED
        if is_unknown and value is not None and value is not False:
            raise ValueError(
                f"attention was given the keyword {name}, which a converted model does not understand"
            )
    if (q.shape[1], k.shape[1]) != (len(plan.heads.routes), plan.heads.routes[-1].kv_head + 1):
        raise ValueError(
            f"attention has {q.shape[1]} heads on {k.shape[1]} key/value heads, unlike its config"
        )
    past = twinyoke_cache.get_seq_length() if twinyoke_cache else 0
    expected = (q.shape[0], past + q.shape[2])
    if attention_mask is not None and tuple(attention_mask.shape) != expected:
        raise ValueError(
            f"an attention mask of shape {list(attention_mask.shape)} is not supported: a converted model "
            f"takes a padding mask of [batch, cached + new tokens] = {list(expected)}"
        )
    if q.dtype != v.dtype:  # Under autocast, rotary embeddings return float32.
        q, k = q.to(v.dtype), k.to(v.dtype)
    check_tensors(q, k, v, None if attention_mask is None else attention_mask[:, past:], plan.causal)
    scale, feature_map = check_scale(scaling, q.shape[3]), learned.feature_map_of(module)
    if twinyoke_cache:
        out = twinyoke_cache.attend(q, k, v, attention_mask, scale, softcap, feature_map)
    else:
        out = _attend_uncached(plan, q, k, v, scale, attention_mask, softcap, feature_map)
    return out.transpose(1, 2), None


# At import, so that a converted model also works in a process that it is sent to.
AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _key_mask)
