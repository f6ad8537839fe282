"""Texts, pairs of texts, or images; the batches made of them; and a model's outputs for those."""

import copy
import dataclasses
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..families import family_of, token_limit
from ..wrappers import text_config, text_model
from .sample import encode

Example: TypeAlias = str | tuple[str, str] | os.PathLike[str] | Image.Image
Batch: TypeAlias = dict[str, Tensor]


def _in_rgb(image: Image.Image) -> Image.Image:
    """Pillow's `convert` would clip greys of more than 8 bits to white."""
    if image.mode in ("I", "F"):
        raise ValueError("its 32-bit pixels have no known range: save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def open_image(source: Any) -> Image.Image:
    """In RGB, and upright."""
    if isinstance(source, Image.Image):
        return _in_rgb(source)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"an image must be a Pillow image or a path, not {type(source).__name__}")
    try:
        with Image.open(source) as image:
            return _in_rgb(ImageOps.exif_transpose(image))
    except Exception as error:  # Pillow's decoders raise exceptions of many classes.
        raise ValueError(f"the image {source} cannot be read: {error}") from None


@dataclass(frozen=True)
class Feeder:
    """Turns examples into a model's inputs."""

    processor: Any
    config: Any
    limit: int | None = None
    """Texts are cut to this many tokens; by default, the model's limit."""

    def __post_init__(self) -> None:
        # A tokenizer remembers the padding and truncation of its last call, and saves them.
        object.__setattr__(self, "processor", copy.deepcopy(self.processor))

    @property
    def takes_images(self) -> bool:
        return family_of(self.config).takes == "images"

    @property
    def most_tokens(self) -> int:
        return self.limit or token_limit(self.config)

    @property
    def can_pad(self) -> bool:
        """A decoder's head finds each text's last token by the config's padding token."""
        if self.takes_images:
            return True
        padding, expected = self.processor.pad_token_id, text_config(self.config).pad_token_id
        return padding is not None and (padding == expected or not family_of(self.config).causal)

    def cut_to(self, tokens: int) -> "Feeder":
        return self if self.takes_images else dataclasses.replace(self, limit=min(tokens, self.most_tokens))

    def tokens_of(self, text: str) -> list[int]:
        """Up to the limit, and without special tokens."""
        return encode(self.processor, text)[: self.most_tokens]

    def text_of(self, tokens: list[int]) -> str:
        return str(
            self.processor.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def batch(self, examples: Sequence[Example], are_queries: bool = False) -> Batch:
        if self.takes_images:
            return dict(self.processor([open_image(example) for example in examples], return_tensors="pt"))
        for example in examples:
            texts = example if isinstance(example, tuple) and len(example) == 2 else [example]
            if not all(isinstance(text, str) for text in texts):
                raise TypeError("a text model's examples must be strings, or tuples of two")
        special = self.processor.num_special_tokens_to_add(isinstance(examples[0], tuple))
        if self.most_tokens <= special:
            raise ValueError(
                f"a context of {self.most_tokens} leaves no room beside the {special} special tokens"
            )
        return self._tokenized(examples, are_queries)

    def _tokenized(self, examples: Sequence[Example], are_queries: bool) -> Batch:
        options = {"padding": len(examples) > 1, "padding_side": "right", "split_special_tokens": True}
        limits = {"truncation": True, "max_length": self.most_tokens}
        return dict(self.processor(list(examples), return_tensors="pt", **options, **limits))

    def lengths(self, examples: Sequence[Example]) -> list[int]:
        """In tokens, after cutting. A processor gives all images one size."""
        if self.takes_images:
            return [self.tokens(examples[:1])] * len(examples) if examples else []
        return [self.tokens([example]) for example in examples]

    def tokens(self, examples: Sequence[Example]) -> int:
        """The longest example's length. All are read, so a damaged one is found before the work starts."""
        return max(self._tokens(self.batch([example])) for example in examples)

    def _tokens(self, batch: Batch) -> int:
        if not self.takes_images:
            if not (count := batch["input_ids"].shape[1]):
                raise ValueError("an example is empty")
            return count
        height, width = (side // int(self.config.patch_size) for side in batch["pixel_values"].shape[2:])
        return 1 + height * width

    def logits(self, model: Any, batch: Batch) -> Tensor:
        found: Tensor = _call(model, batch).logits.float()
        return found

    def hidden_states(self, model: Any, batch: Batch) -> Tensor:
        found: Tensor = _call(text_model(model), batch).last_hidden_state.float()
        return found

    def embeddings(self, model: Any, batch: Batch) -> Tensor:
        """[batch, poolings, size]. A bare model does not say how it is pooled, so both usual ways are given:
        the mean over the tokens; and an encoder's first token, or a decoder's last."""
        hidden = self.hidden_states(model, batch)
        mask = batch.get("attention_mask", torch.ones(hidden.shape[:2])).to(hidden)
        counts = mask.sum(1, keepdim=True)
        places = counts[:, 0].long() - 1 if family_of(self.config).causal else 0
        return torch.stack(
            [(hidden * mask[..., None]).sum(1) / counts, hidden[range(len(hidden)), places]], 1
        )


def _call(model: Any, batch: Batch) -> Any:
    inputs: dict[str, Any] = {name: tensor.to(model.device) for name, tensor in batch.items()}
    if "pixel_values" in batch:
        inputs["interpolate_pos_encoding"] = True
    elif family_of(model.config).causal:
        inputs["use_cache"] = False
    return model(**inputs, return_dict=True)


def deal(count: int, wanted: Sequence[int], least: int) -> Iterator[list[int]]:
    """Disjoint sets of numbers below `count`, drawn at random: of the sizes `wanted`, or in proportion."""
    if count < least:
        raise ValueError(f"there are {count} examples, and at least {least} are needed")
    numbers = random.Random(0).sample(range(count), min(count, sum(wanted)))
    for index in range(len(wanted)):
        first, stop = (len(numbers) * sum(wanted[:end]) // sum(wanted) for end in (index, index + 1))
        yield numbers[first:stop]


def resized(processor: Any, config: Any, side: int) -> Any:
    """An image processor for squares of `side` pixels. One that crops keeps the same share of the image."""
    if side % config.patch_size:
        raise ValueError(f"--image-size must be a multiple of the model's patches of {config.patch_size}")
    settings, square = processor.to_dict() | {"do_resize": True}, {"height": side, "width": side}
    if not settings.get("do_center_crop"):
        return type(processor).from_dict(settings | {"size": square})
    scale = side / settings["crop_size"]["height"]
    size = {name: round(scale * pixels) for name, pixels in settings["size"].items() if pixels}
    return type(processor).from_dict(settings | {"size": size, "crop_size": square})
