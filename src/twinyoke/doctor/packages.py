"""The packages that twinyoke needs, those that it can use, and how to install each."""

import importlib
import importlib.metadata
import shlex
from dataclasses import dataclass

from .findings import Finding, cause_of

REQUIRED = {
    "huggingface-hub": "huggingface_hub",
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
class Package:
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
_SERVE = "fastapi>=0.115 prometheus-client>=0.20 pydantic>=2.8 transformers>=5.27 uvicorn>=0.30"
CLANG = Package("clang", ("ziglang",), "`analyze` on C and C++", "ziglang>=0.14,<0.18", "clang")
LLAMA = Package(
    "llama-cpp-python", ("llama_cpp",), "the `ggml` commands", "llama-cpp-python==0.3.38", "llama"
)
OPTIONAL = (
    Package("triton", ("triton",), "the kernels on an NVIDIA GPU", "triton>=3.6"),
    Package("dask", ("dask.array", "distributed"), "clusters", _CLUSTER, "cluster"),
    Package("zarr", ("zarr",), "a cluster's chunked files", _CLUSTER, "cluster"),
    Package("fastapi", ("fastapi",), "`serve`", _SERVE, "serve"),
    Package("prometheus-client", ("prometheus_client",), "`serve`", _SERVE, "serve"),
    Package("uvicorn", ("uvicorn",), "`serve`", _SERVE, "serve"),
    Package(
        "sentence-transformers",
        ("sentence_transformers",),
        "its models' pooling and prompts",
        "sentence-transformers>=6.3",
        "sentence-transformers",
    ),
    LLAMA,
    Package("tt-lang-sim", ("ttl",), "Tenstorrent's kernels", "tt-lang-sim==1.1.6", "tenstorrent"),
    CLANG,
    Package("numba", ("numba",), "`analyze` on Python", "numba"),
    Package("islpy", ("islpy",), "`analyze`, except on Windows", "islpy>=2025.2"),
)


def package_of(module: str | None) -> Package | None:
    """The optional package that provides a module."""
    top = (module or "").partition(".")[0]
    providers = {name.partition(".")[0]: package for package in OPTIONAL for name in package.modules}
    return providers.get(top)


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
    except Exception as error:  # A damaged library can raise anything.
        advice = f"pip install --force-reinstall {name}"
        return Finding(name, "broken", "cannot be imported", f"{cause_of(error)}; try: {advice}")


def optional(package: Package) -> Finding:
    if package is CLANG:
        return _clang()
    try:
        for module in package.modules:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        if package_of(error.name) is not package:
            raise
        return Finding(package.name, "missing", "not installed", package.advice)
    if package is LLAMA:
        from twinyoke.ggml.bindings import in_process

        in_process()  # Refuses a llama.cpp that the backend does not know.
    return Finding(package.name, "ok", version_of(package.name, package.modules[0]), f"for {package.serves}")


def _clang() -> Finding:
    try:
        from twinyoke.analysis.llvm.sources import compiler

        command = compiler("c")
    except ModuleNotFoundError as error:
        if not (package := package_of(error.name)):
            raise
        return Finding(CLANG.name, "missing", "not looked for", f"`analyze` needs {package.name} first")
    except FileNotFoundError:
        return Finding(CLANG.name, "missing", "not installed", f"{CLANG.advice}, or put clang on PATH")
    return Finding(CLANG.name, "ok", " ".join(command), f"for {CLANG.serves}")
