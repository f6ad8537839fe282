"""matmul + bias + LeakyReLU as one generated kernel."""

import torch
import torch.nn.functional as F

from twinyoke.fused import fuse


@fuse(strict=True)
def matmul_leaky(a, b, bias):
    return F.leaky_relu(a @ b + bias, 0.01)


a, b, bias = torch.randn(1024, 256), torch.randn(256, 640), torch.randn(640)
torch.testing.assert_close(matmul_leaky(a, b, bias), F.leaky_relu(a @ b + bias, 0.01), rtol=0, atol=1e-3)
print(matmul_leaky.explain(a, b, bias))
