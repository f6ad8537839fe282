"""Really run a C file, with each `double` a class that counts operations and marks the elements in use."""

import ctypes
import subprocess
from pathlib import Path

import numpy as np

from twinyoke.analysis.llvm.sources import compiler

_PRELUDE = """
extern "C" { long flops; double *first, *last; char *marks; }
struct Counted {
    double value;
    void mark(int how) const { if (first <= &value && &value < last) marks[&value - first] |= how; }
    double get() const { return mark(1), value; }
    Counted() = default;
    Counted(double from) : value(from) {}
    Counted(const Counted &from) : value(from.get()) {}
    Counted operator=(const Counted &from) { return value = from.get(), mark(2), Counted(value); }
};
#define BINARY(op) \\
    static Counted operator op(const Counted &a, const Counted &b) { return flops++, a.get() op b.get(); } \\
    static Counted operator op##=(Counted &a, const Counted &b) { return a = a op b; }
BINARY(+) BINARY(-) BINARY(*) BINARY(/)
static Counted sqrt(const Counted &a) { return flops++, a.get(); }
static Counted exp(const Counted &a) { return flops++, a.get(); }
#define double Counted
"""
_ROOM = 1 << 14
"""Elements for each array."""


def build(source, folder):
    """Returns a function of an entry's name, its order and its number of arrays."""
    folder = Path(folder)
    (folder / "math.h").write_text("")
    (folder / "counted.cpp").write_text(f'{_PRELUDE}extern "C" {{\n{Path(source).read_text()}\n}}\n')
    flags = [
        "-shared",
        "-fPIC",
        "-w",
        "-nostdinc",
        "-nostdlib",
        "-fno-exceptions",
        "-fno-sanitize=all",
        "-I.",
    ]
    subprocess.run([*compiler("c"), *flags, "counted.cpp", "-o", "counted.so"], cwd=folder, check=True)
    library = ctypes.CDLL(str(folder / "counted.so"))

    def run(entry, n, arrays):
        """Returns the flops, and for each array the bytes read and the bytes written."""
        memory, marks = np.ones((arrays, _ROOM)), np.zeros((arrays, _ROOM), np.uint8)
        start = memory.ctypes.data
        variables = {"flops": 0, "first": start, "last": start + memory.nbytes, "marks": marks.ctypes.data}
        for name, value in variables.items():
            ctypes.c_long.in_dll(library, name).value = value
        getattr(library, entry)(ctypes.c_long(n), *(ctypes.c_void_p(array.ctypes.data) for array in memory))
        used = [(8 * np.count_nonzero(flags & 1), 8 * np.count_nonzero(flags & 2)) for flags in marks]
        return ctypes.c_long.in_dll(library, "flops").value, used

    return run
