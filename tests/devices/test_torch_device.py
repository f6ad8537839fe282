import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from matrices import factor_ratio, positive_definite

from twinyoke import linalg
from twinyoke.devices import TorchDevice, torch_device
from twinyoke.planning import profiles


def calibrated(path, hardware=None):
    card = torch_device.assumed_profile(torch.device("cpu"))
    card = card.model_copy(update={"hardware": hardware, "memory_bandwidth": 123.0})
    profiles.write_profile(profiles.assumed_machine().model_copy(update={"accelerators": (card,)}), path)


@pytest.mark.parametrize("is_calibrated", [False, True])
def test_two_threads_never_make_the_first_call_of_torch_linalg_at_once(
    is_calibrated, profile_path, monkeypatch
):
    """As on CUDA, the first call here loads a library, and another call in the meantime fails."""
    if is_calibrated:
        calibrated(profile_path)
    loading, loaded, clashes = threading.Lock(), threading.Event(), []

    def lazily(function):
        def call(*args, **kwargs):
            if not loaded.is_set():
                if not loading.acquire(blocking=False):
                    clashes.append(function)
                    raise RuntimeError("lazy wrapper should be called at most once")
                time.sleep(0.5)
                loaded.set()
            return function(*args, **kwargs)

        return call

    for name in ("cholesky_ex", "solve_triangular"):
        monkeypatch.setattr(torch.linalg, name, lazily(getattr(torch.linalg, name)))
    for value in vars(torch_device).values():
        getattr(value, "cache_clear", bool)()

    def factor(_):
        device = torch_device.Attached(TorchDevice("cpu"))
        device.compute("factor", [torch.eye(3)], {"offset": 0}, None)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(factor, range(2)))
    assert not clashes


@pytest.mark.parametrize("hardware", [None, "this", "another card"])
def test_a_device_s_rates_serve_only_the_model_that_they_were_measured_on(hardware, profile_path, caplog):
    calibrated(
        profile_path, torch_device.hardware_of(torch.device("cpu")) if hardware == "this" else hardware
    )
    is_used = TorchDevice("cpu")._profile().memory_bandwidth == 123
    assert is_used == (hardware != "another card") == ("another card" not in caplog.text)
    a = positive_definite(50)
    assert factor_ratio(a, linalg.cholesky(a, True, devices=["cpu"], plan="overlap")) < 30
