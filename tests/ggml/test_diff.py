import faulty_devices
import pytest
from with_llama import smollm2

from twinyoke.ggml.diff import diff
from twinyoke.ggml.registration import open_runner

pytestmark = pytest.mark.llama


@pytest.mark.parametrize("device", ["host:always", "cpu", "tile", "tile:bfloat8_b"])
@pytest.mark.parametrize("family", ["llama", "gemma", "qwen2"])
def test_a_sound_device_shows_only_rounding(tiny, family, device):
    result = diff(tiny(family, "q4_0"), open_runner(device))
    assert not result.diverges and result.finding.kind == "rounding" and result.bisection is None
    assert result.checks >= result.offloaded > 0


@pytest.mark.parametrize(("kind", "device"), [("q4_k_m", "host:always"), ("q8_0", "tile")])
def test_a_real_model_shows_only_rounding(kind, device):
    result = diff(smollm2(kind), open_runner(device))
    assert not result.diverges and result.offloaded


def located(path, device, **selection):
    result = diff(path, open_runner(device, **selection))
    assert result.diverges
    return result


def test_a_view_that_is_transposed_again_on_download(tiny):
    found = located(tiny(), faulty_devices.TransposesAgain()).finding
    assert found.kind == "download" and "transposed" in found.detail


def test_a_permuted_tensor_that_is_uploaded_as_if_contiguous(tiny):
    result = located(tiny(), faulty_devices.UploadsAsContiguous(), exclude="ROPE")
    assert result.finding.kind == "upload" and "permuted on the host" in result.finding.detail
    assert "Qcur-0" in result.finding.tensor and result.bisection


def test_padding_that_enters_a_sum(tiny):
    result = located(tiny(width=72), faulty_devices.SumsItsPadding("RMS_NORM"))
    assert (result.finding.kind, result.finding.op, result.finding.tensor) == ("op", "RMS_NORM", "norm-0")
    assert "would pad" in result.finding.detail and result.bisection.ops == ["RMS_NORM"]


def test_padding_that_enters_a_softmax(tiny):
    found = located(tiny(experts=4), faulty_devices.SumsItsPadding("SOFT_MAX")).finding
    assert (found.kind, found.op, found.tensor) == ("op", "SOFT_MAX", "ffn_moe_probs-0")
    assert "would pad" in found.detail


def test_a_write_in_place_to_what_the_host_owns(tiny):
    found = located(tiny(), faulty_devices.WritesToTheHost()).finding
    assert (found.kind, found.op) == ("overwrite", "RMS_NORM") and "the host owns" in found.detail


def test_a_fault_that_no_single_op_shows_is_bisected(tiny):
    result = located(tiny(), faulty_devices.SharesItsResults())
    assert result.finding.kind == "boundary" and "MUL_MAT" in result.bisection.ops
    assert result.bisection.error_before < result.logit_limit < result.bisection.error_after


def test_a_device_that_takes_only_whole_tiles_is_checked_on_them(tiny):
    assert located(tiny(), faulty_devices.NegatesWholeTiles()).finding.op == "MUL_MAT"
    assert "MUL_MAT" in diff(tiny(), open_runner(faulty_devices.NegatesWholeTiles()), "a few").unchecked


def test_a_round_trip_does_not_tell_which_way_is_wrong(tiny):
    result = located(tiny(), faulty_devices.DownloadsNothing())
    assert result.finding.kind == "transfer" and result.bisection is None
