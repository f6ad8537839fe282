"""Read a C, C++ or LLVM IR file as a module. It is compiled to text, and never run."""

import importlib.util
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .module import Function, Module, NoSuchFunction

MAX_IR_BYTES = 16 << 20
MAX_SECONDS = 60
LANGUAGES = {".c": "c", ".h": "c", **dict.fromkeys((".C", ".cc", ".cpp", ".cxx", ".c++", ".hpp"), "c++")}
_FLAGS = (
    "-S", "-emit-llvm", "-O0", "-g", "-fstandalone-debug", "-fno-discard-value-names", "-fno-sanitize=all",
    "-fno-stack-protector",
)  # fmt: skip


def read_entry(path: Path, entry: str | None, include: Sequence[str], define: Sequence[str]) -> Function:
    language = LANGUAGES.get(path.suffix) or LANGUAGES.get(path.suffix.lower())
    if not language and path.suffix.lower() != ".ll":
        raise ValueError(
            f"{path} is not C, C++, LLVM IR or Python: its name must end in .c, .cpp, .ll or .py"
        )
    check_size(path, str(path))
    if not language:
        if include or define:
            raise ValueError(f"-I and -D are for C and C++, and {path} is LLVM IR")
        return module_of(path.read_bytes(), str(path)).entry(entry)
    if not all(value.strip() for value in (*include, *define)):
        raise ValueError("-I and -D each need a value")
    # Absolute paths, so that no name is taken for an option.
    flags = [*(f"-I{Path(folder).absolute()}" for folder in include), *(f"-D{macro}" for macro in define)]
    try:
        return module_of(_compile(path, language, flags), str(path)).entry(entry)
    except NoSuchFunction:
        if language != "c":
            raise
        # clang leaves out a static function that nothing calls.
        return module_of(_compile(path, language, [*flags, "-femit-all-decls"]), str(path)).entry(entry)


def compiler(language: str) -> list[str]:
    if clang := shutil.which("clang"):
        return [clang]
    if zig := importlib.util.find_spec("ziglang"):
        return [str(Path(str(zig.origin)).with_name("zig")), "cc" if language == "c" else "c++"]
    raise FileNotFoundError(
        "C and C++ need clang: put it on PATH, or run `pip install ziglang`, which holds it"
    )


def _compile(path: Path, language: str, flags: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out.ll"
        command = [*compiler(language), *_FLAGS, *flags, "-o", str(out), "-x", language, str(path.absolute())]
        _run(command, b"", f"clang cannot compile {path}")
        check_size(out, f"the IR of {path}")
        return out.read_bytes()


def module_of(ir: bytes, name: str) -> Module:
    if ir.startswith(b"BC\xc0\xde"):
        raise ValueError(f"{name} is bitcode: turn it into text with llvm-dis, or compile it with -S")
    if b"\0" in ir:
        raise ValueError(f"{name} is not UTF-8 text (it holds zero bytes); save it as UTF-8")
    program = [sys.executable, "-P", str(Path(__file__).with_name("prepare.py"))]
    return Module(_run(program, ir, f"LLVM cannot read {name}").decode())


def check_size(path: Path, name: str) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{name} is not a file")
    if path.stat().st_size > MAX_IR_BYTES:
        raise ValueError(f"{name} is larger than the limit of {MAX_IR_BYTES >> 20} MB")


def _run(command: list[str], stdin: bytes, failure: str) -> bytes:
    try:
        done = subprocess.run(command, input=stdin, capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise ValueError(f"{failure} within {MAX_SECONDS} s") from None
    if done.returncode:
        raise ValueError(f"{failure}:\n{done.stderr.decode(errors='replace').strip()}")
    return done.stdout
