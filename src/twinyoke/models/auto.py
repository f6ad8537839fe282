"""Teach transformers' Auto classes to load a converted folder with its plan. See `marking.py`."""

import functools
import logging
from typing import Any

import transformers

from twinyoke.runtime import recording

from .families import family_of, names_a_causal_lm
from .marking import ADVICE, MODEL_TYPE, marked, stock_config, unmarked
from .storage import load_as
from .wrappers import is_multimodal

_TASKS = (
    *("", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction", "ForTextEncoding"),
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"),
    *("ForImageClassification", "ForMaskedImageModeling", "ForImageTextToText", "ForMultimodalLM"),
)


def _loader(auto_class: Any, converted: Any) -> type:
    """What `auto_class` is told is the model's class. It only loads."""

    class ConvertedModel:
        config_class = converted

        @staticmethod
        def from_pretrained(name: Any, **options: Any) -> Any:
            for key in ("dtype", "torch_dtype"):
                if options.get(key) == "auto":  # The default of most tools. Int8 needs float32.
                    del options[key]
            return load_as(auto_class, name, options)

        @staticmethod
        def _from_config(config: Any, **options: Any) -> Any:
            recording.note(
                "a model that is built from a config has no plan: use from_pretrained", logging.WARNING
            )
            return auto_class.from_config(stock_config(config), **options)

    return ConvertedModel


class ConvertedConfig(transformers.PreTrainedConfig):
    """It reads a marked file as a subclass of the original's config, so that tools find its settings."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        settings = unmarked(config_dict)
        result = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings, **kwargs)
        config: Any = result[0] if isinstance(result, tuple) else result
        changes: dict[str, Any] = {"transformers_weights": ADVICE}
        if family_of(config).causal and names_a_causal_lm(config):  # `transformers serve` loads this class.
            changes["architectures"] = [
                f"AutoModelFor{'ImageTextToText' if is_multimodal(config) else 'CausalLM'}"
            ]
        original = {key: value for key, value in vars(config).items() if key in changes}
        vars(config).update(changes, twinyoke=original)
        stock: Any = type(config)
        config.__class__ = _config_class(stock)
        return result


def _blank_config(stock: Any) -> Any:
    return object.__new__(_config_class(stock))


@functools.cache
def _config_class(stock: Any) -> Any:
    """The Auto classes go by a config's class, and they learn this one here."""
    members = {
        "twinyoke_stock": stock,
        "to_diff_dict": lambda config: marked(stock_config(config).to_diff_dict()),  # For `save_pretrained`.
        "__reduce_ex__": lambda config, _: (_blank_config, (stock,), vars(config)),
        "__module__": __name__,
    }
    converted = type(f"Converted{stock.__name__}", (stock,), members)
    for auto_class in (getattr(transformers, f"AutoModel{task}") for task in _TASKS):
        if stock in auto_class._model_mapping:
            auto_class.register(converted, _loader(auto_class, converted), exist_ok=True)
    return converted


def register() -> None:
    transformers.AutoConfig.register(MODEL_TYPE, ConvertedConfig, exist_ok=True)
