"""matmul + bias + LeakyReLU with both stages written out. The vector stage is in NumPy."""

import numpy as np
import torch
import torch.nn.functional as F

from twinyoke.fused import matmul_tiles, pipeline
from twinyoke.runtime import record

a, b, bias = torch.randn(1024, 256), torch.randn(256, 640), torch.randn(640)
out = torch.empty(1024, 640)


def matrix(tile, queue):
    buffer = queue.allocate(tile)
    tile.multiply(buffer)
    queue.enqueue(buffer)


def vector(tile, queue):
    buffer = queue.dequeue()
    x = buffer.numpy()
    x += bias.numpy()[tile.columns]
    np.maximum(x, 0.01 * x, out=out.numpy()[tile.rows, tile.columns])
    queue.free(buffer)


with record() as recording:
    pipeline(matmul_tiles(a, b), matrix=matrix, vector=vector)
torch.testing.assert_close(out, F.leaky_relu(a @ b + bias, 0.01), rtol=0, atol=1e-3)
recording.save_trace("matmul_leaky_relu.trace.json")
print(f"{recording.runs[0].plan}; open matmul_leaky_relu.trace.json in Perfetto to see the stages overlap")
