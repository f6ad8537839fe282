"""A ViT trained with each attention, and its top-1 accuracy on other images. About 7 minutes.

With --test it learns the labels from scratch. Without, half of the images are held out, and the last layers
of a pretrained ViT learn its own outputs on the rest: with one image of a class, labels teach nothing about
the other classes.
"""

import functools
from pathlib import Path

import torch
import torch.nn.functional as F
from mechanisms import give_attention
from training import add_sizes, sizes, train
from transformers import AutoConfig, AutoImageProcessor, AutoModelForImageClassification

from twinyoke.io.labelled import read_images
from twinyoke.models.evaluate.examples import Feeder
from twinyoke.models.families import layers_of


def add_options(option, data):
    option("--train", data / "images", "a folder, labelled as for `twinyoke evaluate`")
    option("--test", None, "another such folder", type=Path)
    option(
        "--model", "google/vit-base-patch16-224", "to start from; with --test, only its classes and patches"
    )
    option("--last", 3, "layers of the pretrained model that get the attention, and are trained")
    add_sizes(option, 12, 16, 64)
    option("--size", 128, "pixels of a side")
    option("--window", 16, "patches")
    option("--steps", 30, "of training")
    option("--batch", 6, "images in a step")
    option("--rate", 1e-4, "the highest learning rate")


def labelled(folder, config):
    paths, labels = read_images(folder, config)
    if labels is None:
        raise ValueError(f"some images in {folder} are not named for a class")
    return list(zip(paths, labels, strict=True))


def logits_of(model, size, name, images):
    return feeder(name, size).logits(model, feeder(name, size).batch([path for path, _ in images]))


@functools.cache
def feeder(name, size):
    processor = AutoImageProcessor.from_pretrained(name, size={"height": size, "width": size})
    return Feeder(processor, AutoConfig.from_pretrained(name))


@torch.no_grad()
def all_logits(model, size, name, images):
    return torch.cat([logits_of(model, size, name, images[i : i + 16]) for i in range(0, len(images), 16)])


@functools.cache
def original_predictions(name, size, device, images):
    model = AutoModelForImageClassification.from_pretrained(name, use_safetensors=True).to(device)
    return all_logits(model, size, name, images).softmax(1)


def run(options, attention, seed):
    name, size, config = options.model, options.size, AutoConfig.from_pretrained(options.model)
    seen = labelled(options.train, config)
    torch.manual_seed(seed)
    if options.test:
        config.update(sizes(options) | {"image_size": size})
        unseen = labelled(options.test, config)
        targets = torch.tensor([label for _, label in seen], device=options.device)
        model = give_attention(AutoModelForImageClassification.from_config(config), attention, options, seed)
    else:
        seen, unseen = seen[::2], seen[1::2]
        targets = original_predictions(name, size, options.device, tuple(seen))
        model = AutoModelForImageClassification.from_pretrained(name, use_safetensors=True)
        give_attention(model, attention, options, seed, options.last).requires_grad_(False)
        for layer in layers_of(model)[-options.last :]:
            layer.block.requires_grad_(True)

    def loss_of(numbers):
        return F.cross_entropy(logits_of(model, size, name, [seen[i] for i in numbers]), targets[numbers])

    train(model, loss_of, len(seen), options.steps, options.batch, options.rate, seed)
    predicted = all_logits(model, size, name, unseen).argmax(1).tolist()
    right = sum(guess == label for guess, (_, label) in zip(predicted, unseen, strict=True))
    return {"top-1": 100 * right / len(unseen)}
