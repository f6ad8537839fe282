"""Let an `Encoder` take a call of a base model. Anything unusual is left to the model's own code."""

import functools
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from twinyoke.attention.gaps import has_gaps

from ..families import family_of, first_position
from ..packing import refuse_restarts
from .calls import array_of, check_setting
from .capture import PACKAGES
from .dispatch import Dispatcher
from .encoder import Batch, Encoder
from .graph import POSITIONS, TOKENS, TYPES, CannotCapture

_TAKEN = {TOKENS, POSITIONS, TYPES, "attention_mask", "use_cache", "return_dict"}


class Reading(NamedTuple):
    """What the head of the running call reads of its base model's last hidden state."""

    only_first: bool = False
    padding: bool = False


reading: ContextVar[Reading] = ContextVar("reading", default=Reading())  # noqa: B039


def reading_of(model: Any) -> Reading:
    """A head that is not transformers' own may read anything. So does question answering, whose span is the
    largest logits of a whole row."""
    name, config, base = type(model).__name__, model.config, model.base_model
    head = [module for part in model.children() if part is not base for module in part.modules()]
    is_foreign = any(type(x).__module__.partition(".")[0] not in PACKAGES for x in (model, *head))
    is_watched = any(x._forward_hooks or "forward" in vars(x) for x in (base, *head)) or any(
        x._forward_pre_hooks for x in head
    )
    if is_foreign or is_watched or name.endswith("ForQuestionAnswering"):
        return Reading(padding=True)
    pools = name.endswith(("ForSequenceClassification", "ForMultipleChoice")) and not family_of(config).causal
    return Reading(only_first=pools and getattr(config, "classifier_pooling", "cls") == "cls")


def run(dispatcher: Dispatcher, model: Any, inputs: dict[str, Any]) -> Any:
    check_setting(model, inputs, _TAKEN)
    config, wanted = model.config, reading.get()
    # A plan has number formats only if it was made for embedding or scoring, which need no cache.
    by_default = getattr(config, "use_cache", False) and not dispatcher.has_formats
    if family_of(config).causal and (by_default if inputs.get("use_cache") is None else inputs["use_cache"]):
        raise CannotCapture("a cache is wanted")
    engine = dispatcher.engine(model, is_brief=array_of(inputs, TOKENS).size < 256)
    assert isinstance(engine, Encoder)
    batch = batch_of(model, engine, inputs, wanted)
    dispatcher.announce(engine)
    hidden = engine.run(batch, wanted.only_first and bool(batch.mask[:, 0].all()))
    fields = {"last_hidden_state": hidden}
    if (pooler := getattr(model, "pooler", None)) is not None:
        fields["pooler_output"] = pooler(hidden)
    output = engine.output_class(**fields)
    as_dict = config.return_dict if inputs.get("return_dict") is None else inputs["return_dict"]
    return output if as_dict else output.to_tuple()


def batch_of(model: Any, engine: Encoder, inputs: dict[str, Any], wanted: Reading = Reading()) -> Batch:  # noqa: B008
    tokens, config = array_of(inputs, TOKENS), model.config
    mask, positions, types = (array_of(inputs, name) for name in ("attention_mask", POSITIONS, TYPES))
    if positions is None:
        positions = _default_positions(config, tokens)
    elif (np.diff(positions) != 1).any() and (mask is None or engine.is_causal):
        if mask is None or mask.shape != positions.shape:
            raise CannotCapture("its positions are not consecutive")
        refuse_restarts(torch.from_numpy(positions), torch.from_numpy(mask))
    mask = np.ones(tokens.shape, bool) if mask is None else mask
    given = {TOKENS: tokens, POSITIONS: positions, TYPES: np.zeros_like(tokens) if types is None else types}
    if mask.shape != tokens.shape or any(
        x.shape not in (tokens.shape, (1, tokens.shape[1])) for x in given.values()
    ):
        raise CannotCapture("its inputs differ in shape")
    given = {name: np.broadcast_to(given[name], tokens.shape) for name in engine.graph.inputs}
    if not engine.accepts(given):
        raise CannotCapture("its tokens, types or positions are out of range")
    if any(layer.heads.counts_real_tokens for layer in engine.layers) and has_gaps(torch.from_numpy(mask)):
        raise CannotCapture("it has padding between real tokens")
    # An encoder's masked tokens other than padding are still queries: ColBERT, for one, reads their results.
    is_wanted = mask | ((tokens != config.pad_token_id) & (not engine.is_causal)) | wanted.padding
    is_wanted[:, 0] |= ~is_wanted.any(1) | (not engine.is_causal)
    bounds = np.stack([is_wanted.argmax(1), tokens.shape[1] - is_wanted[:, ::-1].argmax(1)], 1)
    biases = family_of(config).distance_biases
    return Batch(given, mask, bounds, biases and functools.partial(biases, model))


def _default_positions(config: Any, tokens: NDArray[np.int64]) -> NDArray[np.int64]:
    if not (first := first_position(config)):
        return np.arange(tokens.shape[1])[None]
    is_real = tokens != first - 1
    positions: NDArray[np.int64] = is_real.cumsum(1) * is_real + (first - 1)
    return positions
