"""ALiBi: ggml's mask holds minus the distance to each key, and each head scales it by a slope of its own."""

import functools

import numpy as np
import numpy.typing as npt


@functools.lru_cache(maxsize=64)
def slopes(heads: int, max_bias: float) -> npt.NDArray[np.float32]:
    """A geometric series over the largest power of two of the heads; the rest fall between its terms."""
    whole = 1 << heads.bit_length() - 1
    steps = np.concatenate([np.arange(whole) + 1.0, np.arange(heads - whole) + 0.5])
    return np.exp2(-max(max_bias, 0.0) * steps / whole).astype(np.float32)
