"""A BERT-style model fine-tuned on each GLUE task, scored on the development set. About 25 minutes."""

import copy
import csv
import statistics
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from mechanisms import give_attention
from training import add_sizes, rows_of, sizes, train
from transformers import (
    AutoConfig,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)


def correlation(predicted, labels):
    """Pearson's; for two classes it is Matthews'. A constant prediction gets 0."""
    return np.corrcoef(predicted, labels)[0, 1] if predicted.std() and labels.std() else 0.0


def f1(predicted, labels):
    return 2 * (predicted * labels).sum() / max(1, predicted.sum() + labels.sum())


def accuracy(predicted, labels):
    return (predicted == labels).mean()


METRICS = {
    "CoLA": correlation, "SST-2": accuracy, "MRPC": f1, "STS-B": correlation, "RTE": accuracy,
    "QQP": f1, "MNLI": accuracy, "QNLI": accuracy,
}  # fmt: skip


def add_options(option, data):
    option(
        "--data", data / "glue", "holds TASK/train*.tsv and TASK/dev.tsv, with sentences and then a number"
    )
    option("--tasks", list(METRICS)[:5], "to run", choices=METRICS)
    option("--model", "sentence-transformers/paraphrase-MiniLM-L3-v2", "to start from")
    option("--pretrain", None, "text files: start from scratch on these instead", type=Path, nargs="+")
    option("--pretrain-steps", 120_000, "of masked-token training")
    add_sizes(option, 12, 16, 64)
    option("--context", 128, "the most tokens")
    option("--window", 16, "tokens")
    option("--tokens", 40_000, "to fine-tune on, for each task")
    option("--batch", 16, "examples in a step")
    option("--rate", 2e-4, "the highest learning rate")


def read(folder, pattern):
    path = min(folder.glob(pattern), default=folder / pattern)
    with path.open(encoding="utf-8", newline="") as file:
        _, *rows = filter(None, csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))
    texts = [row[0] if len(row) == 2 else (row[0], row[1]) for row in rows]
    return texts, torch.tensor([float(row[-1]) for row in rows])


def pretrained(options, config, tokenizer, attention, seed):
    """The weights of an encoder that has learnt to fill in masked tokens, with this attention."""
    rows = rows_of(tokenizer.backend_tokenizer, options.pretrain, options.context - 1)
    rows = F.pad(rows, (1, 0), value=tokenizer.cls_token_id)
    model = give_attention(AutoModelForMaskedLM.from_config(config), attention, options, seed)

    def loss_of(numbers):
        tokens = rows[numbers].to(options.device)
        hidden = torch.rand_like(tokens, dtype=torch.float32) < 0.15
        inputs = tokens.masked_fill(hidden, tokenizer.mask_token_id)
        return model(inputs, labels=tokens.masked_fill(~hidden, -100)).loss

    train(model, loss_of, len(rows), options.pretrain_steps, options.batch, options.rate, seed)
    return model.base_model.state_dict()


def fine_tune(model, tokenizer, task, options, seed):
    folder, is_score = options.data / task, task == "STS-B"
    (texts, labels), (unseen, wanted) = read(folder, "train*.tsv"), read(folder, "dev.tsv")

    def logits_of(batch):
        inputs = tokenizer(
            batch, padding=True, truncation=True, max_length=options.context, return_tensors="pt"
        )
        return model(**inputs.to(options.device)).logits.cpu()

    def loss_of(numbers):
        logits = logits_of([texts[number] for number in numbers])
        if is_score:
            return F.mse_loss(logits[:, 0], (labels[numbers] - labels.mean()) / labels.std())
        return F.cross_entropy(logits, labels[numbers].long())

    length = statistics.mean(min(len(ids), options.context) for ids in tokenizer(texts[:2000])["input_ids"])
    steps = max(1, round(options.tokens / length / options.batch))
    train(model, loss_of, len(texts), steps, options.batch, options.rate, seed)
    order = sorted(range(len(unseen)), key=lambda number: len(str(unseen[number])))  # Less padding.
    with torch.no_grad():
        logits = torch.cat([logits_of([unseen[i] for i in part]) for part in torch.tensor(order).split(32)])
    predicted = logits[:, 0] if is_score else logits.argmax(1)
    return 100 * float(METRICS[task](predicted.double().numpy(), wanted[order].double().numpy()))


def run(options, attention, seed):
    tokenizer, config = (
        AutoTokenizer.from_pretrained(options.model),
        AutoConfig.from_pretrained(options.model),
    )
    config.update({"attention_probs_dropout_prob": 0.0, "attention_dropout": 0.0})
    if options.pretrain:
        config.update(sizes(options) | {"max_position_embeddings": options.context + 2})
        torch.manual_seed(seed)
        weights = pretrained(options, config, tokenizer, attention, seed)
    scores = {}
    for task in options.tasks:
        torch.manual_seed(seed)
        task_config = copy.deepcopy(config)
        task_config.num_labels = {"STS-B": 1, "MNLI": 3}.get(task, 2)
        if options.pretrain:
            model = AutoModelForSequenceClassification.from_config(task_config)
            model.base_model.load_state_dict(weights, strict=False)  # The pooler is new.
        else:
            model = AutoModelForSequenceClassification.from_pretrained(
                options.model, config=task_config, use_safetensors=True, ignore_mismatched_sizes=True
            )
        model.get_input_embeddings().requires_grad_(False)
        scores[task] = fine_tune(
            give_attention(model, attention, options, seed), tokenizer, task, options, seed
        )
    return scores | {"mean": statistics.mean(scores.values())}
