"""What a classifier is converted on: texts, pairs of texts, or images; and the batches made of them."""

import copy
import os
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from PIL import Image, ImageOps
from torch import Tensor

from ..families import family_of, token_limit

Example: TypeAlias = str | tuple[str, str] | os.PathLike[str] | Image.Image
Batch: TypeAlias = dict[str, Tensor]
_BATCH_TOKENS = 2048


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

    def batch(self, examples: Sequence[Example]) -> Batch:
        if self.takes_images:
            return dict(self.processor([open_image(example) for example in examples], return_tensors="pt"))
        if not all(
            isinstance(example, str) or (isinstance(example, tuple) and len(example) == 2)
            for example in examples
        ):
            raise TypeError("a text classifier's examples must be strings, or tuples of two")
        limit = self.limit or token_limit(self.config)
        if limit <= (special := self.processor.num_special_tokens_to_add(isinstance(examples[0], tuple))):
            raise ValueError(f"a context of {limit} leaves no room beside the {special} special tokens")
        options = {"padding": True, "padding_side": "right", "truncation": True, "max_length": limit}
        return dict(self.processor(list(examples), return_tensors="pt", split_special_tokens=True, **options))

    def tokens(self, examples: Sequence[Example]) -> int:
        """The longest example's length. All are read, so a damaged one is found before the work starts."""
        return max(self._tokens(self.batch([example])) for example in examples)

    def _tokens(self, batch: Batch) -> int:
        if not self.takes_images:
            return batch["input_ids"].shape[1]
        height, width = (side // int(self.config.patch_size) for side in batch["pixel_values"].shape[2:])
        return 1 + height * width

    def batches(self, examples: Sequence[Example], tokens: int) -> list[Sequence[Example]]:
        size = max(1, _BATCH_TOKENS // tokens)
        return [examples[first : first + size] for first in range(0, len(examples), size)]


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
