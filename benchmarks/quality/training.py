"""The loop that every run shares."""

import itertools

import torch
import transformers

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def batches(count, size, seed):
    """Numbers below `count`, shuffled anew for each epoch. The order depends on the seed alone."""
    random = torch.Generator().manual_seed(seed)
    numbers = (
        number for _ in itertools.count() for number in torch.randperm(count, generator=random).tolist()
    )
    while True:
        yield list(itertools.islice(numbers, size))


def train(model, loss_of, count, steps, batch, rate, seed):
    """AdamW, with the rate rising for a tenth of the steps and then falling to zero."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimiser = torch.optim.AdamW(weights, rate, betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimiser, steps // 10, steps)
    model.train()
    for step, numbers in enumerate(itertools.islice(batches(count, batch, seed), steps)):
        loss = loss_of(numbers)
        if not loss.isfinite():
            raise ValueError(f"the loss is not finite at step {step + 1}: lower the learning rate")
        loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.eval()


def add_sizes(option, layers, heads, head_size):
    option("--layers", layers, "of a model that is trained from scratch")
    option("--heads", heads, "the same")
    option("--head-size", head_size, "the same")


def sizes(options):
    width = options.heads * options.head_size
    return {
        "num_hidden_layers": options.layers,
        "num_attention_heads": options.heads,
        "hidden_size": width,
        "intermediate_size": 4 * width,
    }


def rows_of(tokenizer, paths, context):
    """[rows, context] of the files' tokens."""
    lines = [line for path in paths for line in path.read_text("utf-8").splitlines(True) if line.strip()]
    tokens = torch.tensor(
        [token for line in tokenizer.encode_batch(lines, False, False) for token in line.ids]
    )
    if len(tokens) < context:
        raise ValueError(f"{paths[0]} has fewer than {context} tokens")
    return tokens[: len(tokens) // context * context].view(-1, context)
