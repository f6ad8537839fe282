"""A hybrid and a mixture of experts in int8 with random weights, against transformers and llama.cpp.

It keeps the models in FOLDER, and takes llama.cpp from `make llama`. Random weights say little about quality:
the KL that is printed only shows that the result is right.
"""

import dataclasses
import os
import statistics
import subprocess
import sys
from pathlib import Path

import torch
from harness import duration, speed_row, start
from options import parser
from peer_engines import DECODED, LlamaBench
from transformers import AutoConfig, AutoModelForCausalLM

from twinyoke.attention import Full
from twinyoke.models import apply, load, save
from twinyoke.models.cache import cache_argument
from twinyoke.models.engine.capture import graph_of
from twinyoke.models.integration import install
from twinyoke.models.saving import plan_of
from twinyoke.timing import stopwatch

LLAMA = Path(__file__).resolve().parents[1] / "build/llama"
TOKENS = 4096
_COMMON = {"hidden_size": 1024, "num_hidden_layers": 24, "tie_word_embeddings": True}
SHAPES = {
    "qwen3_5_text": _COMMON
    | {"vocab_size": 248320, "intermediate_size": 3584, "num_attention_heads": 8, "num_key_value_heads": 2}
    | {"head_dim": 256, "linear_num_key_heads": 16, "linear_num_value_heads": 16},
    "qwen3_moe": _COMMON
    | {"vocab_size": 49152, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 64}
    | {"num_experts": 32, "num_experts_per_tok": 8, "moe_intermediate_size": 512, "norm_topk_prob": True},
}
NAMES = {"qwen3_5_text": "Qwen3.5-0.8B's shape", "qwen3_moe": "8 of 32 experts, 1.3B"}
TARGETS = {"qwen3_5_text": (4, 4), "qwen3_moe": (3, 4)}
_TO_GGUF = """
import runpy, sys
sys.path.insert(0, sys.argv.pop(1))
from conversion import base, qwen
def no_vocabulary(self):
    self._set_vocab_none()
    self.gguf_writer.add_vocab_size(self.hparams["vocab_size"])
for kind in vars(qwen).values():
    if isinstance(kind, type) and issubclass(kind, base.TextModel):
        kind.set_vocab = no_vocabulary
runpy.run_path(sys.path[0] + "/convert_hf_to_gguf.py", run_name="__main__")
"""


def prepare(model_type, folder):
    """The converted model, and a GGUF file without a vocabulary."""
    if not (folder / "int8").exists():
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(model_type, **SHAPES[model_type]), dtype=torch.bfloat16
        )
        model.eval().save_pretrained(folder / "stock")
        graph = graph_of(apply(model.float(), Full()))
        formats = {node.name: "w8a8" for node in graph.roundable_products}
        formats |= {node.name: "int8" for node in graph.roundable_attentions}
        install(model.bfloat16(), dataclasses.replace(plan_of(model), formats=formats))
        save(model, folder / "int8")
    if not (gguf := folder / "q8_0.gguf").exists():
        options = ["--no-mtp"] * (model_type == "qwen3_5_text") + ["--outtype", "q8_0", "--outfile", gguf]
        command = sys.executable, "-c", _TO_GGUF, LLAMA / "source", folder / "stock", *options
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(LLAMA / "python")}, check=True)
    return load(folder / "int8"), gguf


@torch.no_grad()
def run(model, tokens):
    """The seconds of the prefill and of a decode step, and the log probabilities of the steps."""
    name, elapsed = cache_argument(model), stopwatch()
    cache, prefill = model(tokens[None], logits_to_keep=1)[name], elapsed()
    logits = [model(token.view(1, 1), **{name: cache}).logits[0, 0] for token in tokens[:DECODED]]
    return prefill, (elapsed() - prefill) / DECODED, torch.stack(logits).float().log_softmax(1)


def compare(model_type, folder, others, rounds):
    ours, gguf = prepare(model_type, folder / model_type)
    peers = [LlamaBench("llama.cpp", f"{LLAMA}/native/bin/llama-bench", gguf)]
    peers += [LlamaBench(*other.split("=", 1), gguf) for other in others]
    stock, narrow = (
        AutoModelForCausalLM.from_pretrained(folder / model_type / "stock", dtype=x)
        for x in ("float32", "bfloat16")
    )
    tokens, times = torch.randint(stock.config.vocab_size, (TOKENS,)), {}
    run(ours, tokens[:300])
    for _ in range(rounds):
        results = {"ours": run(ours, tokens), "transformers": run(stock, tokens)}
        # Its prefill is slow without bfloat16 instructions, so it decodes after a short one, which favours
        # it.
        results["transformers, bfloat16"] = torch.inf, run(narrow, tokens[:DECODED])[1]
        for name, result in (results | {peer.name: peer.run(tokens) for peer in peers}).items():
            times.setdefault(name, []).append(result[:2])
    kl = torch.kl_div(results["ours"][2], results["transformers"][2], 2, log_target=True) / DECODED
    for phase, work in enumerate((f"prefill of {TOKENS}", "decode")):
        medians = {name: statistics.median(x[phase] for x in runs) for name, runs in times.items()}
        seconds, best = medians.pop("ours"), min(("transformers", "transformers, bfloat16"), key=medians.get)
        note = f"KL {kl:.4f}; in float32, {duration(medians['transformers'])}"
        speed_row(
            f"{NAMES[model_type]}: {work}", best, medians[best], seconds, TARGETS[model_type][phase], note
        )
        for peer in peers:
            speed_row("", f"{peer.name}, Q8_0", medians[peer.name], seconds, None)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("folder", type=Path)
    arguments.add_argument("--only", choices=SHAPES)
    arguments.add_argument(
        "--peer", action="append", default=[], metavar="NAME=COMMAND", help="another llama-bench"
    )
    arguments.add_argument("--rounds", type=int, default=3)
    options = arguments.parse_args()
    start()
    for model_type in [options.only] if options.only else SHAPES:
        compare(model_type, options.folder, options.peer, options.rounds)
