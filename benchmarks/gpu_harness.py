"""What the GPU benchmarks share."""

import platform

import torch
import transformers
import triton
from harness import median_times

from twinyoke.bench.attention import DIM, HEADS
from twinyoke.calibration.machine import calibrate
from twinyoke.planning import profiles
from twinyoke.timing import queued

DEVICE = "cuda"
BATCH = 4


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


def gpu_times(calls, rounds=7, count=10):
    """Seconds for each call, in turns. `count` are queued before each wait, as in a model, so the host's
    share counts only where the GPU has to wait for it."""
    torch.cuda.synchronize()
    batches = [queued(call, torch.cuda.synchronize, count) for call in calls]
    return [seconds / count for seconds in median_times(batches, rounds)]
