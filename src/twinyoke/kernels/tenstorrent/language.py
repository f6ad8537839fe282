"""TT-Lang as its compiler takes it, from whichever of the vendor's two packages is installed.

Each core runs a reader, a compute and a writer thread, joined by queues of blocks of 32 x 32 tiles. The
compiler reads the threads' source, so they call no helper, and capture only numbers, tensors and queues.
Tensors are indexed in tiles. Every kernel's work is cut into `items`, which are dealt to the cores in turn.

A tensor is a stack of float32 matrices, one below the other, each padded with zeros to whole tiles. Given
finite operands, every kernel leaves its result's padding zero, so that padding adds nothing to a later sum.
The compiler has no `where`, so kernels multiply by `real_rows`, a column of ones, and add `key_padding`, a
row that is -inf in the padding.

A float32 queue can feed only one of a core's engines: the matrix engine (products, reductions, broadcasts and
transposes) or the vector engine (the rest). A value that both need is stored in two queues. The matrix engine
rounds what it reads to 10 bits of mantissa, so running sums stay with the vector engine.

The simulator's package lacks the file that prints its errors. So a fault in a kernel shows as a missing
`diagnostics.py`, with the real cause above it in the traceback.
"""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import ttl as _installed

Grid: TypeAlias = tuple[int, int]
Operation: TypeAlias = Callable[..., None]

FLOOR = -3e38
"""Where a running maximum starts. It is finite, so that a masked score minus it is -inf and not NaN."""
TINY = 1e-37
"""The least that a divisor may be, so that a row of padding gives 0 and not 0 / 0."""
IS_SIMULATED = not hasattr(_installed, "operation")


def _simulator() -> tuple[Any, Any]:
    """Three of its functions take other arguments than the compiler's, and get the compiler's here."""
    from ttl import sim

    # Importing it makes torch.bfloat16 and torch.float16 mean float32 in the whole process. This undoes it.
    sim.ttnn.set_disable_float32_promotion(True)

    def reduce(function: Any, block: Any, *, dims: list[int]) -> Any:
        shape = [1 if axis in dims else extent for axis, extent in enumerate(block.shape)]
        return function(block, dims, shape)

    def fill(value: float, *, shape: tuple[int, int], dtype: Any) -> Any:
        block = sim.ttl.block.fill(0.0, shape)
        tensor = block.to_tensor().to_torch()
        tensor.data = tensor.new_full(tensor.shape, value, dtype=dtype)
        return block

    language = copy.copy(sim.ttl)
    language.math, language.block = copy.copy(language.math), copy.copy(language.block)
    language.math.reduce_sum = partial(reduce, language.math.reduce_sum)
    language.math.reduce_max = partial(reduce, language.math.reduce_max)
    language.block.fill = fill
    return language, sim.ttnn


ttl, ttnn = _simulator() if IS_SIMULATED else (_installed, importlib.import_module("ttnn"))


def operation(grid: Grid) -> Callable[[Operation], Operation]:
    """In float32. By default registers hold bfloat16, and elementwise sums go to the matrix engine."""
    options = {} if IS_SIMULATED else {"options": "--no-ttl-fpu-binary-ops"}
    decorator: Callable[[Operation], Operation] = ttl.operation(grid=grid, fp32_dest_acc_en=True, **options)
    return decorator


def queue(like: Any, rows: int, columns: int) -> Any:
    """It holds two blocks, so that one thread fills a block while another works on the last."""
    if IS_SIMULATED:  # The compiler takes only the type from `like`, but the simulator wants a whole block.
        like = ttnn.empty((32 * rows, 32 * columns), dtype=like.dtype)
    return ttl.make_dataflow_buffer_like(like, shape=(rows, columns), block_count=2)
