"""The GFormer paper's GPT-Neo and ViT shapes on a GPU, with random weights: bfloat16, batch 4, one pass."""

import copy
from functools import cache, partial

import torch
import torch.nn.functional as F
from gpu_harness import BATCH, DEVICE, gpu_times
from harness import check, speed_row
from options import parser
from transformers import AttentionInterface, GPTNeoConfig, GPTNeoForCausalLM, ViTConfig, ViTModel

from twinyoke.attention import Full, Linear, Window, attend
from twinyoke.bench.attention import DIM, HEADS, MIX
from twinyoke.models import apply
from twinyoke.models.families import layers_of

LAYERS = 12
WHOLE_MODEL_TOLERANCE = 5e-2
"""Between two bfloat16 runs of 12 layers."""


def compare(work, stock, with_sdpa, ours, target, note=""):
    slow, fast, seconds = gpu_times([stock, with_sdpa, ours], 3, 2)
    speed_row(work, "stock transformers, eager", slow, seconds, target, note)
    speed_row(work, "the same with SDPA", fast, seconds, None)


@cache
def band(tokens, size):
    return torch.ones(tokens, tokens, dtype=torch.bool, device=DEVICE).tril().triu(1 - size)


def by_sdpa(q, k, v, heads, causal, scale, *_):
    """GPT-Neo's own attention: global layers are causal, and local ones take a mask."""
    mask = band(q.shape[2], heads[0].size) if isinstance(heads[0], Window) else None
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale)


def gpt_neo(length):
    config = GPTNeoConfig(
        num_layers=LAYERS,
        num_heads=HEADS,
        hidden_size=HEADS * DIM,
        attention_types=[[["global", "local"], LAYERS // 2]],
        max_position_embeddings=length,
    )
    with torch.device(DEVICE):
        stock = GPTNeoForCausalLM(config).eval().bfloat16()
    with_sdpa, ours = (apply(copy.deepcopy(stock), Full()) for _ in range(2))
    for layer in layers_of(with_sdpa):
        layer.attention.twinyoke.attend = by_sdpa
    tokens = torch.randint(config.vocab_size, (BATCH, length), device=DEVICE)
    calls = [partial(model, tokens, logits_to_keep=1, use_cache=False) for model in (stock, with_sdpa, ours)]
    for call in calls[1:]:
        check(call().logits, calls[0]().logits, WHOLE_MODEL_TOLERANCE)
    apply(ours, MIX)
    compare(f"GPT-Neo with the mix, {length} tokens", *calls, 2, "stock has no SDPA path")


def vit(rows, columns):
    """Windows alone, through transformers' AttentionInterface. `apply` would keep the class token global."""
    heads = [Window(2 * rows * columns + 2)] * HEADS

    def attention(module, q, k, v, attention_mask, **_):
        return attend(q, k, v, heads, causal=False).transpose(1, 2), None

    AttentionInterface.register("mixed", attention)
    config = ViTConfig(
        num_hidden_layers=LAYERS,
        num_attention_heads=HEADS,
        hidden_size=HEADS * DIM,
        intermediate_size=4 * HEADS * DIM,
        image_size=[16 * rows, 16 * columns],
        patch_size=16,
    )
    with torch.device(DEVICE):
        model = ViTModel(config, add_pooling_layer=False).eval().bfloat16()
    images = torch.randn(BATCH, 3, *config.image_size, dtype=torch.bfloat16, device=DEVICE)

    def run(implementation):
        model.config._attn_implementation = implementation
        return model(images).last_hidden_state

    check(run("mixed"), run("sdpa"), WHOLE_MODEL_TOLERANCE)
    heads[:] = [Window(128)] * 4 + [Linear(features=64)] * (HEADS - 4)
    work = f"ViT with 4 window and {HEADS - 4} linear heads, {rows * columns} patches"
    compare(work, *(partial(run, name) for name in ("eager", "sdpa", "mixed")), 2.2)


if __name__ == "__main__":
    parser(__doc__).parse_args()
    torch.manual_seed(0)
    with torch.no_grad():
        gpt_neo(6144)
        vit(96, 64)
