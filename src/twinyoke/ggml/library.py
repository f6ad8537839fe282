"""Build the small library through which stock llama.cpp programs load the backend."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from twinyoke.files import cache_folder, temporary_sibling


def build_library() -> Path:
    """It is tied to this Python environment, and is built once for each."""
    if os.name != "posix":
        raise ValueError("the library needs Linux or macOS; elsewhere use twinyoke.ggml.register")
    paths = {"LIBPYTHON": _libpython(), "EXECUTABLE": sys.executable}
    source = "".join(f"#define {name} {_literal(path)}\n" for name, path in paths.items())
    source += (Path(__file__).parent / "loader.c").read_text(encoding="utf-8")
    digest = hashlib.sha256(f"{platform.machine()}\n{source}".encode()).hexdigest()[:16]
    path = cache_folder().absolute() / "ggml" / digest / "libggml-twinyoke.so"
    if path.is_file():
        return path
    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    if not shutil.which(compiler[0]):
        raise ValueError(f"the C compiler {compiler[0]!r} was not found: install one, or name it in CC")
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = temporary_sibling(path)
    try:
        command = [*compiler, "-shared", "-fPIC", "-O1", "-x", "c", "-", "-o", str(temporary), "-ldl"]
        result = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace")
        if result.returncode or not temporary.is_file():
            lines = result.stderr.splitlines() or [f"status {result.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[0])
            raise ValueError(f"the C compiler {compiler[0]!r} failed: {cause}")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    return path


def _libpython() -> str:
    """Builds that link Python statically, such as Debian's and conda's, often ship the library as well."""
    version = sysconfig.get_config_var("LDVERSION")
    folders = [sysconfig.get_config_var("LIBDIR") or "", Path(sys.base_prefix) / "lib"]
    folders.append(Path(folders[0]) / (sysconfig.get_config_var("MULTIARCH") or ""))
    for folder in folders:
        for suffix in ("so.1.0", "so", "dylib"):
            if (path := Path(folder) / f"libpython{version}.{suffix}").is_file():
                return str(path)
    raise ValueError(
        f"this Python has no shared libpython{version} in {folders[0]}: "
        "install it, or use a Python built with --enable-shared"
    )


def _literal(path: str) -> str:
    """A C string in which no byte can be read as code."""
    return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(path)) + '"'
