"""The GFormer paper's GPT-Neo shape with its mix of heads, on random weights. About 4 minutes."""

import copy

import torch
from harness import check, median_times, speed_row, start
from options import parser
from transformers import GPTNeoConfig, GPTNeoForCausalLM

from twinyoke.attention import Full
from twinyoke.bench.attention import MIX
from twinyoke.models import apply

TOKENS = 6144


@torch.no_grad()
def main():
    start()
    config = GPTNeoConfig(
        num_layers=12,
        num_heads=16,
        hidden_size=1024,
        attention_types=[[["global", "local"], 6]],
        max_position_embeddings=TOKENS,
    )
    stock = GPTNeoForCausalLM(config).eval()
    tokens = torch.randint(config.vocab_size, (1, TOKENS))
    ours = apply(copy.deepcopy(stock), Full())
    check(ours(tokens[:, :600]).logits, stock(tokens[:, :600]).logits, 1e-5)
    apply(ours, MIX)
    ours(tokens[:, :600])
    times = median_times(
        [lambda model=model: model(tokens, logits_to_keep=1) for model in (stock, ours)], 2, False
    )
    speed_row("GPT-Neo with the mix, 6144 tokens", "stock transformers", *times, 2, "stock has no SDPA path")


if __name__ == "__main__":
    parser(__doc__).parse_args()
    main()
