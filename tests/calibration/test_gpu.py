import pytest
import torch
from support import needs_cuda

from twinyoke.calibration import machine as calibration
from twinyoke.calibration.attention import gpu_attention_experiments
from twinyoke.calibration.experiments import Rates
from twinyoke.planning import plan_attention
from twinyoke.planning.head_split import HeadShape, sdpa_is_faster

pytestmark = pytest.mark.gpu


def test_the_kernels_and_sdpa_are_timed_at_the_same_sizes(triton):
    rates = Rates()
    for experiment in gpu_attention_experiments(rates, torch.zeros(1).device, heads=1, tokens=128):
        experiment.run()
    table = {
        op: by_dtype["bfloat16"]
        for op, by_dtype in rates.table("softmax", "sdpa", "linear", "chunked").items()
    }
    assert table["sdpa"].keys() < table["softmax"].keys() and table["linear"][64] > 0 < table["chunked"][64]


@needs_cuda
def test_a_calibrated_gpu_is_planned_for(monkeypatch):
    monkeypatch.setattr(calibration, "SECONDS", 1.0)
    monkeypatch.setattr(calibration, "_measure_host", lambda *_: calibration.assumed_machine().host)
    machine = calibration.calibrate(["cuda:0"])
    assert "on cuda:0" in plan_attention(heads=16, dim=64, tokens=4096, window=128, machine=machine).work
    assert "by the profile" in sdpa_is_faster(machine, "cuda:0", HeadShape(64, 4096, True, "bfloat16"))[1]
