"""A backend for llama.cpp: our CPU kernels, any torch device, or a device of your own."""

from .devices.device import Device, Op
from .registration import register

__all__ = ["Device", "Op", "register"]
