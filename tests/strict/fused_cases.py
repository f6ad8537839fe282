"""`fuse` has no kernels for the strict device, so it runs torch's ops and says so."""

import pytest
import strict_device
import torch
import torch.nn.functional as F
from support import assert_near

from twinyoke.fused import FusionError, FusionWarning, fuse

DEVICE = strict_device.register()


def block(x, weight):
    hidden = F.silu(F.rms_norm(x, x.shape[-1:]) @ weight) * torch.tensor(0.5)
    hidden += 1
    return (hidden @ weight.T).softmax(-1)


def operands(device="cpu"):
    torch.manual_seed(0)
    return [torch.randn(shape).to(device).requires_grad_() for shape in ((2, 63, 60), (60, 35))]


def test_results_and_gradients_are_torch_s():
    ours, theirs = operands(DEVICE), operands()
    with pytest.warns(FusionWarning) as caught:
        found = fuse(block)(*ours)
    assert any("there are no kernels for strict devices" in str(x.message) for x in caught)
    assert_near(found.cpu(), expected := block(*theirs))
    gradients = (torch.autograd.grad(y[..., 0].sum(), x) for y, x in ((found, ours), (expected, theirs)))
    for gradient, right in zip(*gradients, strict=True):
        assert_near(gradient.cpu(), right)


def test_strict_and_explain_name_the_device():
    with pytest.raises(FusionError, match="no kernels for strict devices"):
        fuse(block, strict=True)(*operands(DEVICE))
    assert "no kernels for strict devices" in str(fuse(block).explain(*operands(DEVICE)))


def test_work_on_the_host_still_fuses_beside_the_device_s():
    def across(x, weight):
        return (x.cpu() @ weight).relu().to(x.device) * x[..., :1]

    x, weight = operands()
    with pytest.warns(FusionWarning):
        assert_near(fuse(across)(x.to(DEVICE), weight).cpu(), across(x, weight))
        assert len(fuse(across).explain(x.to(DEVICE), weight).kernels) == 1


@pytest.mark.parametrize("function", [torch.matmul, lambda x, weight: (weight * 2)[:, 0] + x])
@pytest.mark.filterwarnings("ignore::twinyoke.fused.FusionWarning")
def test_mixed_devices_fail_as_in_torch(function):
    x, weight = operands()
    for pair in ((x.to(DEVICE), weight), (x, weight.to(DEVICE))):
        with pytest.raises(RuntimeError, match="on the cpu"):
            fuse(function)(*pair)
