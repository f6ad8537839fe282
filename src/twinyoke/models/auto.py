"""Teach transformers' Auto classes to load a converted folder with its plan. See `marking.py`."""

from typing import Any

import transformers

from .marking import CONFIG_CLASSES, MODEL_TYPE, ConvertedConfig, stock_config
from .storage import load_as

_TASKS = (
    *("", "ForCausalLM", "ForMaskedLM", "ForPreTraining", "ForNextSentencePrediction", "ForTextEncoding"),
    *("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice"),
    *("ForImageClassification", "ForMaskedImageModeling"),
)


def _loader(auto_class: Any, converted: Any) -> type:
    """It stands where the Auto class expects a model's class."""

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
            """New weights have no plan."""
            return auto_class.from_config(stock_config(config), **options)

    return ConvertedModel


def register() -> None:
    transformers.AutoConfig.register(MODEL_TYPE, ConvertedConfig, exist_ok=True)
    for auto_class in (getattr(transformers, f"AutoModel{task}") for task in _TASKS):
        for model_type, converted in CONFIG_CLASSES.items():
            if transformers.CONFIG_MAPPING[model_type] in auto_class._model_mapping:
                auto_class.register(converted, _loader(auto_class, converted), exist_ok=True)
