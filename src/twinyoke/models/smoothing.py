"""The file of a plan's smoothing constants. `headplan.formats` says what they are."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from twinyoke.headplan.plan import ModelPlan

SMOOTHING_FILE = "twinyoke.smoothing"
"""A safetensors file. Named *.safetensors, other programs would load it as part of the model."""


def write_smoothing(plan: ModelPlan, folder: Path) -> str | None:
    """Returns the file's SHA-256, if there is anything to write."""
    if not plan.smoothing:
        return None
    (folder / SMOOTHING_FILE).write_bytes(content := safetensors.numpy.save(dict(plan.smoothing)))
    return hashlib.sha256(content).hexdigest()


def read_smoothing(folder: Path, digest: str) -> Mapping[str, Any]:
    path = folder / SMOOTHING_FILE
    if not path.is_file():
        raise FileNotFoundError(
            f"the plan in {folder} has smoothing constants, but {SMOOTHING_FILE} is missing"
        )
    if hashlib.sha256(content := path.read_bytes()).hexdigest() != digest:
        raise ValueError(f"{path} is damaged, or belongs to another plan")
    constants = safetensors.numpy.load(content)
    if bad := [name for name, x in constants.items() if not (np.isfinite(x) & (x > 0)).all()]:
        raise ValueError(f"{path} is not valid: the constants of {bad[0]} are not all positive and finite")
    return constants
