"""What the GPU benchmarks share."""

import platform

import torch
import transformers
import triton
from harness import in_turns

from twinyoke.attention import Linear, Window
from twinyoke.calibration.machine import calibrate
from twinyoke.planning import profiles

DEVICE = "cuda"
BATCH, HEADS, DIM = 4, 16, 64
MIX = [Window(128)] * 3 + [Linear(features=64)] * 13


def describe():
    return (
        f"{torch.cuda.get_device_name()}, Python {platform.python_version()}, torch {torch.__version__}, "
        f"Triton {triton.__version__}, transformers {transformers.__version__}. All figures are measured."
    )


def use_fresh_profile():
    """It is written to the cache, so point TWINYOKE_CACHE elsewhere first."""
    profiles.write_profile(calibrate([DEVICE]), profiles.local_profile_path())
    profiles.local_machine.cache_clear()


def qkv(tokens, **options):
    torch.manual_seed(0)
    shape = (BATCH, HEADS, tokens, DIM)
    return [torch.randn(shape, dtype=torch.bfloat16, device=DEVICE, **options) for _ in range(3)]


def gpu_times(calls, rounds=7, queued=10):
    """Seconds for each call, in turns. Several are queued before each wait, as in a model, so the host's
    share counts only where the GPU has to wait for it."""

    def several(call):
        for _ in range(queued):
            call()
        torch.cuda.synchronize()

    torch.cuda.synchronize()
    return [own / queued for own in in_turns([lambda call=call: several(call) for call in calls], rounds)]
