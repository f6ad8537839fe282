"""Store a `PeftModel` as transformers loads one: the original weights, and the adapter's files."""

import json
from pathlib import Path
from typing import Any

from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from .subclassing import stock_class

ADAPTER_FILES = (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME)


def why_not_storable(wrapper: Any) -> str | None:
    """`wrapper` is a `PeftModel`. Loading gives one adapter, under the name "default", at its usual scale."""
    if list(wrapper.peft_config) != ["default"] or wrapper.peft_config["default"].peft_type != "LORA":
        return "only a single LoRA adapter, named 'default', can be stored with it: merge the others first"
    config = wrapper.peft_config["default"]
    if (
        config.modules_to_save
        or config.trainable_token_indices
        or config.target_parameters
        or config.layer_replication
    ):
        return "its adapter replaces whole modules or parameters: merge it first"
    if config.use_dora:
        return "transformers cannot load a DoRA adapter's files: merge it first"
    status = wrapper.get_model_status()
    if status.enabled is not True or status.merged_adapters:
        return "its adapter is disabled, or is merged but not unloaded"
    return None


def write_with_adapter(wrapper: Any, folder: Path) -> None:
    model = wrapper.get_base_model()
    weights = {
        name.replace(".base_layer.", "."): x for name, x in model.state_dict().items() if ".lora_" not in name
    }
    wrapper.save_pretrained(folder, save_embedding_layers=False)
    # PiSSA and its kin change the original weights as they start. Those are saved, so it must not happen
    # again.
    path = folder / ADAPTER_CONFIG_NAME
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"init_lora_weights": True}, indent=2))
    stock_class(model).save_pretrained(model, folder, state_dict=weights)
