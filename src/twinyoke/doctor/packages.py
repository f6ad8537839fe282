"""The packages that twinyoke needs, those that it can use, and how to install each."""

import importlib
import importlib.metadata
import shlex
from dataclasses import dataclass

from .findings import Finding, cause_of

REQUIRED = {
    "llvmlite": "llvmlite.binding",
    "matplotlib": "matplotlib",
    "numpy": "numpy",
    "pillow": "PIL.Image",
    "platformdirs": "platformdirs",
    "psutil": "psutil",
    "pydantic": "pydantic.main",
    "rich": "rich",
    "safetensors": "safetensors",
    "scipy": "scipy.linalg",
    "threadpoolctl": "threadpoolctl",
    "torch": "torch",
    "transformers": "transformers",
    "typer": "typer",
}
"""For each distribution, a module that loads its compiled parts."""


@dataclass(frozen=True)
class Piece:
    name: str
    modules: tuple[str, ...]
    serves: str
    requirements: str
    """With spaces between them."""
    extra: str | None = None
    """twinyoke's extra that lists them."""

    @property
    def advice(self) -> str:
        extra = f" (the extra [{self.extra}])" if self.extra else ""
        return f"for {self.serves}: pip install {shlex.join(self.requirements.split())}{extra}"


_CLUSTER = "dask[array,distributed]>=2025.4 zarr>=3"
CLANG = Piece("clang", ("ziglang",), "`analyze` on C and C++", "ziglang>=0.14,<0.18", "clang")
LLAMA = Piece("llama-cpp-python", ("llama_cpp",), "the `ggml` commands", "llama-cpp-python==0.3.38", "llama")
OPTIONAL = (
    Piece("triton", ("triton",), "the kernels on an NVIDIA GPU", "triton>=3.6"),
    Piece("dask", ("dask.array", "distributed"), "clusters", _CLUSTER, "cluster"),
    Piece("zarr", ("zarr",), "a cluster's chunked files", _CLUSTER, "cluster"),
    LLAMA,
    CLANG,
    Piece("numba", ("numba",), "`analyze` on Python", "numba"),
    Piece("islpy", ("islpy",), "`analyze`, except on Windows", "islpy>=2025.2"),
)


def piece_of(module: str | None) -> Piece | None:
    """The optional piece that provides a module."""
    top = (module or "").partition(".")[0]
    return next((own for own in OPTIONAL if top in (name.partition(".")[0] for name in own.modules)), None)


def version_of(distribution: str, module: str) -> str:
    """A module may come from PYTHONPATH, or from a distribution of another name, as Triton's nightlies do."""
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return str(getattr(importlib.import_module(module.partition(".")[0]), "__version__", "unknown"))


def required(name: str) -> Finding:
    try:
        importlib.import_module(REQUIRED[name])
        return Finding(name, "ok", version_of(name, REQUIRED[name]))
    except Exception as error:  # A damaged library raises every class.
        advice = f"pip install --force-reinstall {name}"
        return Finding(name, "broken", "cannot be imported", f"{cause_of(error)}; try: {advice}")


def optional(piece: Piece) -> Finding:
    if piece is CLANG:
        return _clang()
    try:
        for module in piece.modules:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        if piece_of(error.name) is not piece:
            raise
        return Finding(piece.name, "missing", "not installed", piece.advice)
    if piece is LLAMA:
        from twinyoke.ggml.bindings import in_process

        in_process()  # Refuses a llama.cpp that the backend does not know.
    return Finding(piece.name, "ok", version_of(piece.name, piece.modules[0]), f"for {piece.serves}")


def _clang() -> Finding:
    try:
        from twinyoke.analysis.llvm.sources import compiler

        command = compiler("c")
    except ModuleNotFoundError as error:
        if not (piece := piece_of(error.name)):
            raise
        return Finding(CLANG.name, "missing", "not looked for", f"`analyze` needs {piece.name} first")
    except FileNotFoundError:
        return Finding(CLANG.name, "missing", "not installed", f"{CLANG.advice}, or put clang on PATH")
    return Finding(CLANG.name, "ok", " ".join(command), f"for {CLANG.serves}")
