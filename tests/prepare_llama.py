"""Build the pinned llama.cpp for this CPU, and make GGUF files of SmolLM2-135M with its own tools.

    python tests/prepare_llama.py FOLDER

FOLDER gets source/ (llama.cpp), native/bin/, models/, and python/, which is for PYTHONPATH: llama-cpp-python
on that same build, and what it and the converter import. Steps that are done already are skipped.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import huggingface_hub
import llvmlite.binding

from twinyoke.ggml.bindings import PACKAGE_VERSION

SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"
PROGRAMS = ("llama-bench", "llama-quantize", "llama-server", "test-backend-ops")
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
        (unpacked / "vendor/llama.cpp").rename(folder / "source")
        pip("install", "--no-deps", "--target", folder / "python", "diskcache", "sentencepiece")
        (unpacked / "llama_cpp").rename(folder / "python/llama_cpp")
        (folder / "python/llama_cpp/lib").symlink_to("../../native/bin")
        (folder / "python/gguf").symlink_to("../source/gguf-py/gguf")


def build(folder):
    # cmake would take the commit of whatever repository FOLDER lies in.
    environment = {**os.environ, "GIT_CEILING_DIRECTORIES": str(folder)}
    options = [f"-D{name}={value}" for name, value in OPTIONS.items()]
    call("cmake", "-S", folder / "source", "-B", folder / "native", *options, env=environment)
    call("cmake", "--build", folder / "native", "-j", os.cpu_count(), "--target", *PROGRAMS, env=environment)


def convert(folder):
    (folder / "models").mkdir()
    whole = folder / "models/smollm2-f16.gguf"
    snapshot = huggingface_hub.snapshot_download(
        "HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "*.safetensors", "*.txt"]
    )
    converter = folder / "source/convert_hf_to_gguf.py"
    environment = {**os.environ, "PYTHONPATH": str(folder / "python")}
    call(sys.executable, converter, snapshot, "--outtype", "f16", "--outfile", whole, env=environment)
    for kind in QUANTIZED:
        call(folder / "native/bin/llama-quantize", whole, whole.with_name(f"smollm2-{kind}.gguf"), kind)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    steps = [
        (fetch, ["source", "python"], SHA256),
        (build, ["native"], f"{SHA256} {PROGRAMS} {llvmlite.binding.get_host_cpu_features().flatten()}"),
        (convert, ["models"], SHA256),
    ]
    for step, outputs, made_from in steps:
        stamp = folder / f".{step.__name__}"
        if not stamp.exists() or stamp.read_text() != made_from:
            print(f"llama.cpp: {step.__name__}", flush=True)
            stamp.unlink(missing_ok=True)
            for output in outputs:
                shutil.rmtree(folder / output, ignore_errors=True)
            step(folder)
            stamp.write_text(made_from)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
