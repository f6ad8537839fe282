"""How much more memory this process may take.

A container, a batch job or a service has a limit in its Linux control group. The system's own figure of free
memory ignores it, and a process that passes it is killed without an error.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

_PROCESS = Path("/proc/self")
_FILES = {
    "cgroup2": ("memory.max", "memory.current", ""),
    "cgroup": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
"""For each version's file system: the limit, the usage, and the prefix of the totals in memory.stat."""


def free_bytes() -> int:
    """The least of what the system has free, and what this process's group and those above it have left."""
    free = int(psutil.virtual_memory().available)
    for kind, folder in _groups():
        with contextlib.suppress(OSError, ValueError):  # It has no limit: the file is missing, or says "max".
            free = min(free, _left_in(folder, *_FILES[kind]))
    return max(0, free)


def _left_in(folder: Path, limit: str, usage: str, prefix: str) -> int:
    left = int((folder / limit).read_bytes()) - int((folder / usage).read_bytes())
    # The usage includes cached files, which the kernel drops before it kills anything.
    counts = (line.partition(" ") for line in _lines(folder / "memory.stat"))
    cached = (f"{prefix}active_file", f"{prefix}inactive_file")
    return left + sum(int(count) for name, _, count in counts if name in cached)


def _groups() -> Iterator[tuple[str, Path]]:
    """The file system and the folder of each group whose limit binds this process."""
    own = {}
    for line in _lines(_PROCESS / "cgroup"):
        _, controllers, group = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(group)
    for line in _lines(_PROCESS / "mountinfo"):
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind in own and (kind == "cgroup2" or "memory" in options.split(",")):
            # A container's mount shows only the groups below `root`.
            root, point = map(_unescaped, mount.split(" ")[3:5])
            if own[kind].is_relative_to(root):
                group_path = own[kind].relative_to(root)
                yield from ((kind, point / level) for level in (group_path, *group_path.parents))


def _lines(path: Path) -> list[str]:
    try:
        return [os.fsdecode(line) for line in path.read_bytes().splitlines()]
    except OSError:  # This is not Linux, or a sandbox hides it.
        return []


def _unescaped(path: str) -> Path:
    """mountinfo writes spaces and backslashes in octal."""
    return Path(re.sub(r"\\([0-7]{3})", lambda found: chr(int(found[1], 8)), path))
