"""Make sure that what a worker finds at a path is the file, or folder, that the client has there.

On a shared file system both see the same inode and times, and that settles it. Where each node has a copy,
contents are compared, so the client and each such worker read all of it once.
"""

import functools
import hashlib
import os
import threading
from pathlib import Path
from typing import NamedTuple

from distributed import get_client

_HEAD_BYTES = 1 << 16
_hashing = threading.Lock()


class Source(NamedTuple):
    path: Path
    stamp: bytes | None
    digest: bytes | None
    """Of the contents. None if every worker shared the client's file system when the work began."""

    @classmethod
    def of(cls, path: Path) -> "Source":
        """Call it on the client, before anything is read from `path`."""
        path = path.resolve()
        stamp = stamp_of(path)
        theirs = set(get_client().run(stamp_of, path).values())
        if None in theirs:
            raise _not_seen(path)
        return cls(path, stamp, None if theirs <= {stamp} else _digest_of(path, stamp))

    def check(self) -> None:
        """Call it on a worker. It raises unless the contents there are still what the client had."""
        if (stamp := stamp_of(self.path)) is None:
            raise _not_seen(self.path)
        if stamp != self.stamp:
            with _hashing:  # One thread reads it, and the others find the result in the cache.
                is_copy = self.digest is not None and _digest_of(self.path, stamp) == self.digest
            if not is_copy:
                raise ValueError(
                    f"a worker's {self.path} is not the one here, or it changed during the run: "
                    "put it on a file system that they all share, or copy it again"
                )


def stamp_of(path: Path) -> bytes | None:
    """Changes when any file is written or replaced. None if nothing is there.

    The device's number is left out, since each node numbers its mounts in its own way.
    """
    try:
        stamp = hashlib.sha256()
        if not path.is_dir():
            # Opening also makes NFS fetch the times again. Like nodes can give unlike files the same inode
            # and time, if a script writes them at once: the first bytes tell those apart.
            with path.open("rb") as file:
                stamp.update(file.read(_HEAD_BYTES))
        for name in _names_in(path):
            found = (path / name).stat()
            stamp.update(
                repr((name, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)).encode()
            )
    except (FileNotFoundError, NotADirectoryError):
        return None
    return stamp.digest()


@functools.lru_cache(maxsize=16)
def _digest_of(path: Path, stamp: bytes | None) -> bytes:
    """`stamp` is there for the cache, which must miss once the file has changed."""
    digest = hashlib.sha256()
    for name in _names_in(path):
        with (path / name).open("rb") as file:
            digest.update(os.fsencode(name) + b"\0" + hashlib.file_digest(file, "sha256").digest())
    return digest.digest()


def _names_in(path: Path) -> list[str]:
    """The files below a folder, relative to it. For a file, the one name that leads to itself."""
    if not path.is_dir():
        return ["."]
    files = (Path(folder, name) for folder, _, names in os.walk(path, followlinks=True) for name in names)
    return sorted(file.relative_to(path).as_posix() for file in files)


def _not_seen(path: Path) -> FileNotFoundError:
    return FileNotFoundError(f"a worker does not see {path}: put it on a file system that they all share")
