"""Where tiles live and operations run."""

from .torch_device import TorchDevice

__all__ = ["TorchDevice"]
