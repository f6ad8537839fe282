"""The work of a distilling run so far, in one file that is replaced whole."""

import hashlib
import json
import time
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from twinyoke.files import write_atomically

FORMAT = 1
SAVE_SECONDS = 15.0
"""The least time between writes. They follow whole steps, so a step's own time adds to it."""


def _digest(tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(safetensors.torch.save(tensors)).hexdigest()


class Checkpoint:
    """Named tensors. A file that exists is resumed, if it was made with the same `settings`."""

    def __init__(self, path: Path | None, settings: dict[str, object]) -> None:
        self.path, self._settings = path, settings
        self.tensors: dict[str, Tensor] = {}
        self._saved = time.monotonic()
        if path and path.is_dir():
            raise ValueError(f"the checkpoint must be a file, and {path} is a folder")
        if path and path.exists():
            self._read(path)

    def _read(self, path: Path) -> None:
        advice = "delete or move it to start afresh"
        try:
            with safe_open(path, "pt") as file:
                found = json.loads((file.metadata() or {})["twinyoke"])
                version, settings = found["format"], found["settings"]
                self.tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            if version == FORMAT and found["sha256"] != _digest(self.tensors):
                raise ValueError
        except (SafetensorError, KeyError, TypeError, ValueError, OSError):
            raise ValueError(f"{path} is damaged, or is not a checkpoint of distilling: {advice}") from None
        if version != FORMAT:
            raise ValueError(f"{path} has format {version}, and this twinyoke reads {FORMAT}: upgrade it")
        for name, value in self._settings.items():
            if settings.get(name) != value:
                raise ValueError(f"the checkpoint {path} is of a run with another {name}: {advice}")

    def save(self) -> None:
        if self.path:
            tensors = {name: tensor.detach().cpu().contiguous() for name, tensor in self.tensors.items()}
            header = json.dumps({"format": FORMAT, "settings": self._settings, "sha256": _digest(tensors)})
            write_atomically(self.path, safetensors.torch.save(tensors, {"twinyoke": header}))
        self._saved = time.monotonic()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved >= SAVE_SECONDS:
            self.save()

    def remember(self, name: str, compute: Callable[[], Tensor]) -> Tensor:
        if name not in self.tensors:
            self.tensors[name] = compute()
            self.save_if_due()
        return self.tensors[name]
