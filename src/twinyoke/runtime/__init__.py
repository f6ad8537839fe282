"""Run a planned program on host threads and devices, and record what happened."""

from .recording import record

__all__ = ["record"]
