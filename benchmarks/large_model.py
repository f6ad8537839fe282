"""Generate with random weights of Llama-3-8B's shape, all in int8, and report the peak memory.

It writes 16 GB to FOLDER, which must be new. All layers have the same weights, so there is no figure for
quality.
"""

import json
from pathlib import Path

import torch
from harness import duration, in_new_process, row, start, verdict
from options import parser
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, LlamaConfig

from twinyoke.attention import Full
from twinyoke.headplan.plan import PLAN_FILE, Digests, ModelPlan, plan_text
from twinyoke.models.identity import identity_of

LAYERS = 32
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
PRODUCTS = ("self_attn.q_proj", "self_attn.o_proj", "mlp.gate_proj", "mlp.down_proj")
_GENERATE = """
import torch
from twinyoke.models import load
elapsed, tokens = stopwatch(), torch.ones(1, 64, dtype=torch.long)
model = load(sys.argv[1])
model.generate(tokens[:, :1], max_new_tokens=1)
print(elapsed())
assert model.generate(tokens, max_new_tokens=8, min_new_tokens=8).shape == (1, 72)
print(memory("VmHWM"))
"""


def write(folder):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(
            LlamaConfig(**SHAPE, num_hidden_layers=1), dtype=torch.bfloat16
        )
    pool = (0.02 * torch.randn(2**20)).bfloat16()
    for weight in model.to_empty(device="cpu").requires_grad_(False).parameters():
        weight.copy_(
            pool.repeat(-(-weight.numel() // len(pool)))[: weight.numel()].view_as(weight)
            + (weight.ndim == 1)
        )
    state, files = model.state_dict(), {}
    shards = [{name: x for name, x in state.items() if ".layers." not in name}]
    shards += [
        {name.replace(".0.", f".{i}."): x for name, x in state.items() if ".layers." in name}
        for i in range(LAYERS)
    ]
    folder.mkdir(parents=True)
    for number, shard in enumerate(shards):
        save_file(shard, folder / f"model-{number}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(shard, f"model-{number}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    LlamaConfig(**SHAPE, num_hidden_layers=LAYERS, dtype="bfloat16").save_pretrained(folder)
    formats = {f"model.layers.{i}.{name}": "w8a8" for i in range(LAYERS) for name in PRODUCTS} | {
        "lm_head": "w8a8"
    }
    formats |= {f"model.layers.{i}.self_attn": "int8" for i in range(LAYERS)}
    plan = ModelPlan(((Full(),) * model.config.num_attention_heads,) * LAYERS, formats=formats)
    identity = identity_of(model).model_copy(update={"layers": LAYERS})
    (folder / PLAN_FILE).write_text(plan_text(plan, identity, Digests()))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("folder", type=Path)
    path = arguments.parse_args().folder
    start()
    write(path)
    seconds, peak = in_new_process(_GENERATE, path)
    note = f"{duration(seconds)} to load and give a first token"
    row(
        "Llama-3-8B's shape: peak memory",
        "",
        "",
        f"{peak / 1e9:.1f} GB",
        "",
        verdict("12 GB", peak > 12e9),
        note,
    )
