"""Load the model that is to be served."""

from dataclasses import dataclass
from typing import Any

from twinyoke.models.integration import install
from twinyoke.models.loading import StoredModel, open_model
from twinyoke.models.reuse.prefixes import Prefixes
from twinyoke.models.reuse.steps import engine_of, reusable_tokens, steps_for
from twinyoke.models.search.candidates import exact_plan
from twinyoke.models.wrappers import text_config

from .prompts import Prompter
from .scheduling import Scheduler


def planned_model(stored: StoredModel, lossless: bool) -> Any:
    if not (stored.has_plan or lossless):
        raise ValueError(
            f"{stored.name} is not a converted model: convert it, or add --lossless to run it exactly"
        )
    model = open_model(stored)
    if lossless:
        install(model, exact_plan(model))
    return model


@dataclass(frozen=True)
class LanguageModel:
    scheduler: Scheduler
    prompter: Prompter
    tokenizer: Any
    """For decoding."""
    config: Any
    end_tokens: frozenset[int]
    limit: int
    """Of a prompt and its answer together: the model's own, or what fits in the cache's memory."""

    @staticmethod
    def of(model: Any, tokenizer: Any, memory: int) -> "LanguageModel":
        prefixes, config = Prefixes(steps_for(model, engine_of(model)), memory), text_config(model.config)
        if (limit := prefixes.most_tokens(reusable_tokens(config))) < 2:
            raise ValueError(
                f"the cache's memory is too small: any request needs {prefixes.steps.bytes_for(2):,} bytes"
            )
        named = model.generation_config.eos_token_id
        ends = {*(named if isinstance(named, list) else [named]), tokenizer.eos_token_id} - {None}
        prompter = Prompter(tokenizer, limit, config.vocab_size)
        return LanguageModel(Scheduler(prefixes), prompter, tokenizer, config, frozenset(ends), limit)
