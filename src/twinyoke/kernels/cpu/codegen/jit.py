"""Compile a kernel for this CPU, and keep its machine code on disk."""

import ctypes
import functools
import hashlib
import logging
import os
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import llvmlite
import llvmlite.binding as llvm

from twinyoke.files import cache_folder, write_atomically

from ..target import Target
from .code import Code

log = logging.getLogger("twinyoke")

# LLVM is not thread-safe, and a child forked in the middle of a compilation would inherit a held lock.
_compiling = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
    )


class Source(Protocol):
    """A frozen dataclass of all that a kernel is specialised on. Its repr names it on disk and in logs."""

    def emit(self, code: Code) -> None: ...

    def __hash__(self) -> int: ...


@dataclass(frozen=True)
class Kernel:
    address: int
    scratch_bytes: int
    engine: llvm.ExecutionEngine
    """Owns the memory at `address`."""


@functools.cache
def load(source: Source, target: Target) -> Kernel:
    """The compiled kernel: from memory, from disk, or made now."""
    with _compiling:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        triple = llvm.get_process_triple()
        cpu = llvm.get_host_cpu_name()
        name = repr((source, target, triple, cpu, llvmlite.__version__, sources_digest()))
        path = cache_folder() / "kernels" / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.bin"
        machine_code = _read(path)
        if machine_code is None:
            _announce_compiling()
            log.info("twinyoke: compiling %s for %s", source, target.name)
            machine_code = compile_object(source, target, triple)
            _write(path, machine_code)
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target, triple))
        engine.add_object_file(llvm.ObjectFileRef.from_data(machine_code))
        engine.finalize_object()
        scratch_bytes = ctypes.CFUNCTYPE(ctypes.c_int64)(engine.get_function_address("scratch_bytes"))()
        return Kernel(engine.get_function_address("kernel"), scratch_bytes, engine)


@functools.cache
def _announce_compiling() -> None:
    log.warning("twinyoke: compiling kernels for this CPU as they are needed; each is compiled only once")


def compile_object(source: Source, target: Target, triple: str) -> bytes:
    code = Code(target)
    source.emit(code)
    machine = _machine(target, triple)
    module = llvm.parse_assembly(code.finish())
    module.triple, module.data_layout = triple, str(machine.target_data)
    module.verify()
    # Kernels arrive vectorised and unrolled; more of either only costs compile time.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


def _machine(target: Target, triple: str) -> llvm.TargetMachine:
    features = ",".join(f"+{feature}" for feature in target.features)
    # Windows objects must be ELF for the JIT to load them; `jit=True` sees to that.
    return llvm.Target.from_triple(triple).create_target_machine(features=features, opt=2, jit=True)


@functools.cache
def sources_digest() -> str:
    """Any kernel may depend on any file in `kernels/cpu`, so all of them go into the name of its code."""
    here = Path(__file__).parents[1]
    files = [*sorted(here.rglob("*.py")), *sorted(here.parent.glob("*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _read(path: Path) -> bytes | None:
    """The stored code, unless it is missing or fails its checksum: damaged code must never run."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, machine_code = stored[:32], stored[32:]
    return machine_code if hashlib.sha256(machine_code).digest() == checksum else None


def _write(path: Path, machine_code: bytes) -> None:
    try:
        write_atomically(path, hashlib.sha256(machine_code).digest() + machine_code)
    except OSError as error:
        log.warning(
            "twinyoke: cannot keep compiled code (%s); set TWINYOKE_CACHE to a writable folder", error
        )
