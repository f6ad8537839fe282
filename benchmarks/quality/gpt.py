"""A GPT trained from scratch, and its perplexity on other text. About 12 minutes."""

import math

import torch
from mechanisms import give_attention
from tokenizers import ByteLevelBPETokenizer
from training import add_sizes, rows_of, sizes, train
from transformers import AutoConfig, AutoModelForCausalLM


def add_options(option, data):
    folder = data / "wikitext"
    option("--train", [folder / "wiki.train.head.raw", folder / "wiki.train.more.tokens"], "text files")
    option("--test", [folder / "wiki.test.raw"], "text files")
    option("--family", "llama", "with rotary positions, or learned ones", choices=("llama", "gpt2"))
    add_sizes(option, 2, 8, 16)
    option("--vocabulary", 2048, "of the tokenizer, which is made from the training text")
    option("--context", 256, "tokens")
    option("--window", 32, "tokens")
    option("--steps", 500, "of training")
    option("--batch", 8, "contexts in a step")
    option("--rate", 4e-3, "the highest learning rate")


def run(options, attention, seed):
    maker = ByteLevelBPETokenizer()
    texts = (path.read_text("utf-8") for path in options.train)
    maker.train_from_iterator(texts, options.vocabulary, show_progress=False)
    seen, unseen = (
        rows_of(maker._tokenizer, paths, options.context) for paths in (options.train, options.test)
    )
    torch.manual_seed(seed)
    config = AutoConfig.for_model(
        options.family,
        vocab_size=maker.get_vocab_size(),
        max_position_embeddings=options.context,
        tie_word_embeddings=True,
        attn_pdrop=0.0,
        **sizes(options),
    )
    model = give_attention(AutoModelForCausalLM.from_config(config), attention, options, seed)

    def loss_of(rows):
        return model(rows.to(options.device), labels=rows.to(options.device), use_cache=False).loss

    train(
        model,
        lambda numbers: loss_of(seen[numbers]),
        len(seen),
        options.steps,
        options.batch,
        options.rate,
        seed,
    )
    with torch.no_grad():
        total = sum(loss_of(rows).item() * len(rows) for rows in unseen.split(options.batch))
    return {"perplexity": math.exp(total / len(unseen))}
