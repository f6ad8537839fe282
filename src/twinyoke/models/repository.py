"""A model's files, in a folder or on the Hub."""

import json
import os
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from transformers.utils import CONFIG_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import cached_file

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_SIDE_FOLDERS = ("[0-9]_*", "[0-9][0-9]_*", "additional_chat_templates")
"""sentence-transformers numbers the folders of its modules."""
_WEIGHT_SUFFIXES = (
    *(
        ".safetensors",
        ".index.json",
        ".bin",
        ".pt",
        ".pth",
        ".ckpt",
        ".checkpoint",
        ".pkl",
        ".h5",
        ".msgpack",
    ),
    *(".ot", ".onnx", ".onnx_data", ".gguf", ".tflite"),
)
"""Beside the config, these hold the weights in some format, or a trainer's state."""


def _is_side_file(name: str) -> bool:
    first, *others = name.split("/")
    if others:
        return any(fnmatchcase(first, pattern) for pattern in _SIDE_FOLDERS) and "/." not in name
    return not name.startswith((".", "twinyoke.", "twinyoke_")) and not name.endswith(_WEIGHT_SUFFIXES)


def is_path(name: str | os.PathLike[str]) -> bool:
    """Whether it cannot be meant as the name of a model on the Hub."""
    return (
        not isinstance(name, str) or Path(name).exists() or Path(name).is_absolute() or name.startswith(".")
    )


class Repository:
    """Files on the Hub are fetched when they are asked for, all from one commit, and then lie in `folder`.

    transformers is only ever given that folder. Given a name that has no safetensors, it would post the name
    to a conversion service, and load weights from an unmerged pull request.
    """

    def __init__(self, name: str | os.PathLike[str], **hub_options: Any) -> None:
        self.name, subfolder = os.fspath(name), hub_options.get("subfolder") or ""
        self.hub_options: dict[str, Any] = {}
        """Empty for a folder."""
        self.folder = Path(name, subfolder)
        if not is_path(name):
            try:
                self.folder = Path(str(cached_file(self.name, CONFIG_NAME, **hub_options))).parent
            except OSError as error:
                cause = " ".join(str(error).split())
                raise FileNotFoundError(
                    f"there is no folder {name}, and as a model's name: {cause}"
                ) from None
            commit = (self.folder / CONFIG_NAME).parents[len(Path(subfolder).parts)].name
            self.hub_options = hub_options | {"revision": commit}

    def file(self, name: str) -> Path | None:
        if self.hub_options:
            optional = {f"_raise_exceptions_for_{x}": False for x in ("missing_entries", "connection_errors")}
            cached_file(self.name, name, **self.hub_options, **optional)
        return self.folder / name if (self.folder / name).is_file() else None

    def weight_files(self, config: Any = None) -> list[Path]:
        """The safetensors files, after their index if there is one. Pickles can run code, so none counts."""
        named = getattr(config, "transformers_weights", None)
        names = [named] if named else [SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME]
        first = next(filter(None, (self._weight_file(name) for name in names)), None)
        if first is None:
            raise FileNotFoundError(
                f"{self.name} has no weights in safetensors, and pickles are never loaded"
            )
        if first.suffix != ".json":
            return [first]
        try:
            shards = sorted(set(json.loads(first.read_bytes())["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"the weights of {self.name} are damaged: {first.name} lists no files") from None
        if missing := [name for name in shards if not self._weight_file(name)]:
            raise FileNotFoundError(f"{self.name} lacks the weights in {missing[0]}")
        return [first, *(self.folder / name for name in shards)]

    def _weight_file(self, name: str) -> Path | None:
        is_inside = not Path(name).is_absolute() and ".." not in Path(name).parts
        return self.file(name) if is_inside and name.endswith((".safetensors", ".index.json")) else None

    def side_files(self) -> tuple[list[Path], list[str]]:
        """The config, the tokenizer, a licence and the like; and the names of what else the folder holds.

        Other folders often hold a user's data, logs or checkpoints, which must not be published by accident.
        """
        if self.hub_options:
            # With no match at all it would print a warning.
            wanted = [CONFIG_NAME, *(f"{pattern}/*" for pattern in _SIDE_FOLDERS)]
            snapshot_download(self.name, allow_patterns=wanted, **self.hub_options)
            unwanted = ["*/*", ".*", *(f"*{suffix}" for suffix in _WEIGHT_SUFFIXES)]
            snapshot_download(self.name, ignore_patterns=unwanted, **self.hub_options)
        found, others = [], []
        for entry in sorted(self.folder.iterdir()):
            is_side_folder = entry.is_dir() and _is_side_file(f"{entry.name}/file")
            paths = sorted(entry.rglob("*")) if is_side_folder else [entry]
            names = ((path, path.relative_to(self.folder).as_posix()) for path in paths if path.is_file())
            kept = [path for path, name in names if _is_side_file(name)]
            found += kept
            if not kept and not entry.name.startswith((".", "twinyoke")):
                others.append(entry.name)
        return found, others

    def links_elsewhere(self, path: Path) -> bool:
        """In the Hub's cache every file is a link, to its own contents."""
        is_cached = self.hub_options or "snapshots" in self.folder.absolute().parts[-3:-1]
        return not is_cached and not path.resolve().is_relative_to(self.folder.resolve())
