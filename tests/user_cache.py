"""What the tests take long to build, kept from one checkout to the next in the user's cache folder.

It is apart from TWINYOKE_CACHE, which CI empties. Deleting it costs only time.
"""

import fcntl
import hashlib
import shutil
from pathlib import Path

import platformdirs

VERSIONS_KEPT = 3
FINISHED = ".finished"


def cached_folder(name, inputs, build):
    """The folder that `build(folder)` fills. It runs once for each value of `inputs`: all that it depends on.

    Builds record their own path, so a folder is built in place, and counts only once it is marked finished.
    """
    versions = Path(platformdirs.user_cache_dir("twinyoke-tests"), name)
    folder = versions / hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    versions.mkdir(parents=True, exist_ok=True)
    with (versions / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / FINISHED).exists():
            _remove(folder)
            folder.mkdir()
            build(folder)
        (folder / FINISHED).touch()
        others = [path for path in versions.iterdir() if path.is_dir() and path != folder]
        for stale in sorted(others, key=_last_used, reverse=True)[VERSIONS_KEPT - 1 :]:
            _remove(stale)
    return folder


def _last_used(folder):
    mark = folder / FINISHED
    return mark.stat().st_mtime if mark.exists() else 0


def _remove(folder):
    """The mark goes first, so that a folder half removed is not taken for a finished one."""
    if folder.exists():
        (folder / FINISHED).unlink(missing_ok=True)
        shutil.rmtree(folder)
