"""The number formats that a plan may give a model's parts. They apply on a CPU, in the captured model.

A format is given to a module by name. Projections that read the same input, such as those for queries, keys
and values, are one product and go by the first one's name.

An int8 format may have smoothing constants, which move outliers from one side of a product to the other and
leave the exact result unchanged. A product has one for each input: inputs are divided by it, and weights
multiplied. Attention has [key/value heads, head size]: queries are divided, and keys multiplied.
"""

from typing import Literal, TypeAlias

Format: TypeAlias = Literal["bf16", "w8a16", "w8a8", "int8"]

BF16: Format = "bf16"
"""A product whose two sides are rounded to bfloat16. Where that would be no faster, it runs exactly."""
PASSES: dict[Format, int] = {"w8a16": 2, "w8a8": 1}
"""The int8 formats of a product. Weights have 8 bits, and activations 8 for each pass over the weights."""
PRODUCT_FORMATS = (BF16, *PASSES)
INT8_ATTENTION: Format = "int8"
"""Queries, keys, values and attention weights have 8 bits, and so has the KV cache."""
