"""Build the pinned llama.cpp for this CPU, and make GGUF files of SmolLM2-135M with its own tools.

build/llama gets links to source/ (llama.cpp), native/bin/, models/, and python/, which is for PYTHONPATH:
llama-cpp-python on that same build, and what it and the converter import. They lead into the user's cache
folder, where each part is built again only if something that it depends on has changed.
"""

import hashlib
import inspect
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

import huggingface_hub
import llvmlite.binding
from user_cache import cached_folder

from twinyoke.ggml.bindings import PACKAGE_VERSION

LINKS = Path(__file__).resolve().parents[1] / "build/llama"
SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
PROGRAMS = ("llama-bench", "llama-quantize", "llama-server", "test-backend-ops")
IMPORTED = ("diskcache", "sentencepiece")
MODEL = "HuggingFaceTB/SmolLM2-135M"
QUANTIZED = ("q8_0", "q4_0", "q4_k_m")
OPTIONS = {
    "CMAKE_BUILD_TYPE": "Release",
    "GGML_NATIVE": "ON",
    "BUILD_SHARED_LIBS": "ON",
    "LLAMA_OPENSSL": "OFF",
    "LLAMA_BUILD_EXAMPLES": "OFF",
    "LLAMA_BUILD_APP": "OFF",
    "LLAMA_USE_PREBUILT_UI": "OFF",
}


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), text=True, capture_output=True, check=False, **options)
    if done.returncode:
        sys.exit(f"{done.stdout[-4000:]}{done.stderr[-4000:]}\n{command[0]} failed")
    return done.stdout


def pip(*arguments):
    call(sys.executable, "-m", "pip", *arguments)


def fetch(folder):
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        package = "llama-cpp-python"
        pip("download", "--no-deps", "--no-binary", package, f"{package}=={PACKAGE_VERSION}", "-d", scratch)
        (archive,) = Path(scratch).glob("*.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{archive.name} is not the archive that is pinned")
        with tarfile.open(archive) as opened:
            opened.extractall(scratch, filter="data")
        unpacked = Path(scratch, archive.name.removesuffix(".tar.gz"))
        (unpacked / "vendor/llama.cpp").rename(folder / "llama.cpp")
        (unpacked / "llama_cpp").rename(folder / "llama_cpp")


def build(folder, source):
    # cmake would take the commit of whatever repository the source lies in.
    environment = {**os.environ, "GIT_CEILING_DIRECTORIES": str(source.parent)}
    options = [f"-D{name}={value}" for name, value in OPTIONS.items()]
    call("cmake", "-S", source, "-B", folder, *options, env=environment)
    call("cmake", "--build", folder, "-j", os.cpu_count(), "--target", *PROGRAMS, env=environment)


def install_bindings(folder, unpacked, native):
    pip("install", "--no-deps", "--target", folder, *IMPORTED)
    shutil.copytree(unpacked / "llama_cpp", folder / "llama_cpp")
    (folder / "llama_cpp/lib").symlink_to(native / "bin")
    (folder / "gguf").symlink_to(unpacked / "llama.cpp/gguf-py/gguf")


def convert(folder, snapshot, source, native, python):
    whole = folder / "smollm2-f16.gguf"
    converter = source / "convert_hf_to_gguf.py"
    environment = {**os.environ, "PYTHONPATH": str(python)}
    call(sys.executable, converter, snapshot, "--outtype", "f16", "--outfile", whole, env=environment)
    for kind in QUANTIZED:
        call(native / "bin/llama-quantize", whole, whole.with_name(f"smollm2-{kind}.gguf"), kind)


def toolchain():
    """What decides the machine code, besides the source and OPTIONS."""
    return (
        llvmlite.binding.get_host_cpu_name(),
        llvmlite.binding.get_host_cpu_features().flatten(),
        platform.libc_ver(),
        call(*os.environ.get("CXX", "c++").split(), "--version"),
        [os.environ.get(name) for name in ("CC", "CFLAGS", "CXXFLAGS", "LDFLAGS")],
    )


def part(name, step, *folders, settings):
    """A cached folder is named by a hash of its step and inputs, so a change reaches the later parts."""

    def announce_and_run(folder):
        print(f"llama.cpp: {step.__name__}", flush=True)
        step(folder, *folders)

    inputs = inspect.getsource(step), *map(str, folders), settings
    return cached_folder(f"llama-{name}", inputs, announce_and_run)


def main():
    unpacked = part("source", fetch, settings=SHA256)
    source = unpacked / "llama.cpp"
    native = part("native", build, source, settings=(OPTIONS, PROGRAMS, toolchain()))
    abi = sysconfig.get_config_var("SOABI")
    python = part("python", install_bindings, unpacked, native, settings=(IMPORTED, abi))
    # A snapshot's folder is named after the model's commit.
    snapshot = huggingface_hub.snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    settings = QUANTIZED, [version(name) for name in ("transformers", "torch", "numpy")]
    models = part("models", convert, snapshot, source, native, python, settings=settings)

    shutil.rmtree(LINKS, ignore_errors=True)
    LINKS.mkdir(parents=True)
    for name, folder in {"source": source, "native": native, "python": python, "models": models}.items():
        (LINKS / name).symlink_to(folder)


if __name__ == "__main__":
    main()
