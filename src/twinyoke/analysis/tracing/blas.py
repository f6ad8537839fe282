"""BLAS and LAPACK, through their C and Fortran interfaces, as loops over the elements that they use.

Operations are those of the unblocked algorithm, to its leading terms.
"""

import re
from collections.abc import Callable, Sequence
from typing import TypeAlias

from twinyoke.planning.machine import OpClass

from ..llvm.syntax import Type
from ..polytopes import affine
from ..polytopes.affine import Integer
from .arithmetic import offset_by, times
from .memory import cell_at
from .recorder import Recorder
from .values import Opaque, Pointer, Real, Value, opaque

_NAME = re.compile(r"(?:scipy_)?(cblas_|LAPACKE_)?([sdcz])([a-z0-9]+?)(?:_work)?(?:_|_64_?|64_)?")
_PRECISIONS = {"s": ("float32", 4), "d": ("float64", 8), "c": ("float32", 8), "z": ("float64", 16)}
_CBLAS = {
    101: "R", 102: "C",  # layout
    111: "N", 112: "T", 113: "T",  # transpose
    121: "U", 122: "L",  # uplo
    131: "N", 132: "U",  # diag
    141: "L", 142: "R",  # side
}  # fmt: skip
_LETTERS = ("layout", "ta", "tb", "uplo", "side", "diag", "jobu", "jobv")
_SIZES = ("m", "n", "k", "lda", "ldb", "ldc", "incx", "incy")
I, J, K = map(affine.symbol, ("x0", "x1", "x2"))  # noqa: E741
Range: TypeAlias = tuple[Integer, Integer]


class _BlasCall:
    def __init__(self, recorder: Recorder, letter: str, values: dict[str, Value]) -> None:
        self.recorder, self.values = recorder, values
        self.precision, self.itemsize = _PRECISIONS[letter]
        self.real_operations = 4 if letter in "cz" else 1

    def size(self, name: str) -> Integer:
        value = self.values[name]
        assert isinstance(value, Integer)
        return value

    def has(self, name: str, letters: str) -> bool:
        return str(self.values.get(name)) in letters

    def operate(self, *ranges: Range, kinds: Sequence[str] = ("multiply", "add"), number: int = 1) -> None:
        span = self.recorder.span(*((f"x{axis}", low, high) for axis, (low, high) in enumerate(ranges)))
        for kind in kinds:
            span.operations[kind, self.precision] = number * (1 if kind == "sqrt" else self.real_operations)

    def matrix(self, name: str, rows: Integer, columns: Integer, use: str = "r", half: bool = False) -> None:
        """Record a matrix's accesses. `use` is "r", "w" or "rw". If `half`, only the triangle `uplo`."""
        ends = (0, affine.add(I, 1)) if self.has("uplo", "L") else (I, columns)
        start, end = ends if half else (0, columns)
        span = self.recorder.span(("x0", 0, rows), ("x1", start, end))
        major, minor = (I, J) if self.has("layout", "R") else (J, I)
        index = offset_by(times(major, self.values[f"ld{name}"], self.recorder.inputs.strides), minor)
        for letter in use:
            address = offset_by(self.values[name], times(index, self.itemsize, set()))
            self.recorder.touch(address, self.itemsize, letter == "w", True, span)

    def operand(self, name: str, rows: Integer, columns: Integer, transposed: str) -> None:
        self.matrix(name, *((rows, columns) if self.has(transposed, "N") else (columns, rows)))

    def vector(self, name: str, length: Integer, use: str = "r", itemsize: int = 0) -> None:
        span, stride = self.recorder.span(("x0", 0, length)), self.values.get(f"inc{name}", 1)
        index = times(I, abs(stride) if isinstance(stride, int) else stride, self.recorder.inputs.strides)
        for letter in use:
            address = offset_by(self.values[name], times(index, itemsize or self.itemsize, set()))
            self.recorder.touch(address, itemsize or self.itemsize, letter == "w", True, span)

    def result(self, name: str, rows: Integer, columns: Integer, half: bool = False) -> None:
        beta = self.values["beta"]
        self.matrix(name, rows, columns, "w" if isinstance(beta, Real) and beta.constant == 0 else "rw", half)
        for access in self.recorder.node.items[-1].accesses:  # type: ignore[union-attr]
            access.accumulates = isinstance(beta, Real) and beta.constant == 1


def _gemm(call: _BlasCall) -> None:
    m, n, k = map(call.size, "mnk")
    call.operand("a", m, k, "ta")
    call.operand("b", k, n, "tb")
    call.result("c", m, n)
    call.operate((0, m), (0, n), (0, k))


def _symm(call: _BlasCall) -> None:
    m, n = map(call.size, "mn")
    side = m if call.has("side", "L") else n
    call.matrix("a", side, side, half=True)
    call.matrix("b", m, n)
    call.result("c", m, n)
    call.operate((0, m), (0, n), (0, side))


def _syrk(call: _BlasCall) -> None:
    n, k = map(call.size, "nk")
    for name in (names := [name for name in "ab" if name in call.values]):
        call.operand(name, n, k, "ta")
    call.result("c", n, n, half=True)
    call.operate((0, n), (0, affine.add(I, 1)), (0, k), number=len(names))


def _substitute(call: _BlasCall, side: Integer, count: Integer, last: str = "divide") -> None:
    call.operate((0, side), (0, I), (0, count))
    if not call.has("diag", "U"):
        call.operate((0, side), (0, count), kinds=[last])


def _trsm(call: _BlasCall, last: str = "divide") -> None:
    m, n = map(call.size, "mn")
    side, count = (m, n) if call.has("side", "L") else (n, m)
    call.matrix("a", side, side, half=True)
    call.matrix("b", m, n, "rw")
    _substitute(call, side, count, last)


def _trsv(call: _BlasCall) -> None:
    call.matrix("a", n := call.size("n"), n, half=True)
    call.vector("x", n, "rw")
    _substitute(call, n, 1)


def _gemv(call: _BlasCall) -> None:
    m, n = map(call.size, "mn")
    call.matrix("a", m, n, "r" if "beta" in call.values else "rw")
    is_plain = call.has("ta", "N")
    call.vector("x", n if is_plain else m)
    call.vector("y", m if is_plain else n, "rw" if "beta" in call.values else "r")
    call.operate((0, m), (0, n))


def _vectors(x: str, y: str, *kinds: str) -> Callable[[_BlasCall], None]:
    def routine(call: _BlasCall) -> None:
        for name, use in (("x", x), ("y", y)):
            if use:
                call.vector(name, call.size("n"), use)
        call.operate((0, call.size("n")), kinds=kinds)

    return routine


def _potrf(call: _BlasCall) -> None:
    call.matrix("a", n := call.size("n"), n, "rw", half=True)
    call.operate((0, n), (0, affine.add(I, 1)), (0, J))
    call.operate((0, n), (0, I), kinds=["divide"])
    call.operate((0, n), kinds=["sqrt"])
    if "b" in call.values:
        _solve(call)


def _trailing(call: _BlasCall, number: int) -> None:
    """Each step of an elimination updates all that is below and to the right of its pivot."""
    n = call.size("n")
    call.matrix("a", m := call.size("m") if "m" in call.values else n, n, "rw")
    call.operate((0, n), (affine.add(I, 1), m), (affine.add(I, 1), n), number=number)
    call.operate((0, n), (affine.add(I, 1), m), kinds=["divide"])


def _getrf(call: _BlasCall) -> None:
    _trailing(call, 1)
    if "b" in call.values:
        _solve(call)


def _solve(call: _BlasCall) -> None:
    n, count = map(call.size, "nk")
    call.matrix("a", n, n, half="uplo" in call.values)
    call.matrix("b", n, count, "rw")
    _substitute(call, n, count)
    _substitute(call, n, count)


def _svd(call: _BlasCall) -> None:
    """Counted by its reduction to a bidiagonal, as the profiles' rates are."""
    m, n = map(call.size, "mn")
    _trailing(call, 4)
    real_size = call.itemsize // 2 if call.real_operations > 1 else call.itemsize
    call.vector("s", short := affine.least(m, n), "w", real_size)
    jobs = {"b": "jobu", "c": "jobv" if "jobv" in call.values else "jobu"}
    for name, job in jobs.items():
        if call.has(job, "AS"):
            u_columns, vt_rows = (m, n) if call.has(job, "A") else (short, short)
            call.matrix(name, *((m, u_columns) if name == "b" else (vt_rows, n)), "w")
    if all(call.has(job, "N") for job in jobs.values()):
        call.recorder.node.op = "lapack_svdvals"


_TRIANGLES = "side uplo ta diag m n alpha a lda b ldb"
_ROUTINES: dict[str, tuple[OpClass, str, Callable[[_BlasCall], None]]] = {
    "gemm": ("matmul", "ta tb m n k alpha a lda b ldb beta c ldc", _gemm),
    "symm": ("matmul", "side uplo m n alpha a lda b ldb beta c ldc", _symm),
    "syrk": ("matmul", "uplo ta n k alpha a lda beta c ldc", _syrk),
    "syr2k": ("matmul", "uplo ta n k alpha a lda b ldb beta c ldc", _syrk),
    "trmm": ("matmul", _TRIANGLES, lambda call: _trsm(call, "multiply")),
    "gemv": ("matmul", "ta m n alpha a lda x incx beta y incy", _gemv),
    "ger": ("matmul", "m n alpha x incx y incy a lda", _gemv),
    "trsm": ("triangular", _TRIANGLES, _trsm),
    "trsv": ("triangular", "uplo ta diag n a lda x incx", _trsv),
    "axpy": ("elementwise", "n alpha x incx y incy", _vectors("r", "rw", "multiply", "add")),
    "dot": ("elementwise", "n x incx y incy", _vectors("r", "r", "multiply", "add")),
    "nrm2": ("elementwise", "n x incx", _vectors("r", "", "multiply", "add")),
    "asum": ("elementwise", "n x incx", _vectors("r", "", "add")),
    "scal": ("elementwise", "n alpha x incx", _vectors("rw", "", "multiply")),
    "copy": ("elementwise", "n x incx y incy", _vectors("r", "w")),
    "swap": ("elementwise", "n x incx y incy", _vectors("rw", "rw")),
    "potrf": ("factor", "uplo n a lda info", _potrf),
    "posv": ("factor", "uplo n k a lda b ldb info", _potrf),
    "potrs": ("triangular", "uplo n k a lda b ldb info", _solve),
    "getrf": ("factor", "m n a lda pivots info", _getrf),
    "gesv": ("factor", "n k a lda pivots b ldb info", _getrf),
    "getrs": ("triangular", "ta n k a lda pivots b ldb info", _solve),
    "geqrf": ("lapack_qr", "m n a lda", lambda call: _trailing(call, 2)),
    "gesvd": ("lapack_svd", "jobu jobv m n a lda s b ldb c ldc", _svd),
    "gesdd": ("lapack_svd", "jobu m n a lda s b ldb c ldc", _svd),
}
_SAME = {"hemm": "symm", "herk": "syrk", "her2k": "syr2k"}
_NUMBA = {
    "numba_xxgemm": ("gemm", "kind ta tb m n k alpha a lda b ldb beta c ldc"),
    "numba_xxgemv": ("gemv", "kind ta m n alpha a lda x beta y"),
    "numba_xxdot": ("dot", "kind conjugate n x y"),
    "numba_xxnrm2": ("nrm2", "kind n x incx"),
    "numba_xxpotrf": ("potrf", "kind uplo n a lda"),
    "numba_xgesv": ("gesv", "kind n k a lda pivots b ldb"),
    "numba_ez_gesdd": ("gesdd", "kind jobu m n a lda s b ldb c ldc"),
}


def _is_query(recorder: Recorder, routine: str, rest: Sequence[Value]) -> bool:
    """A call with lwork = -1 only asks how much workspace it would need."""
    position = {"geqrf": 2, "gesvd": 1, "gesdd": 1}.get(routine, len(rest))
    lwork = rest[position] if position < len(rest) else None
    if isinstance(lwork, Pointer):
        size = 8 if lwork.array.size == 8 else 4
        lwork = recorder.load(lwork, Type("int", f"int{8 * size}", size))
    return isinstance(lwork, int) and lwork == -1


def _linalg_call(routine: str, call: _BlasCall) -> str:
    """The equivalent `twinyoke.linalg` call without its closing bracket, or "" if there is none."""
    lower, alpha = f"lower={call.has('uplo', 'L')}", call.values.get("alpha")
    if routine in ("trsm", "trsv") and not call.has("side", "R"):
        b = "alpha * b" if isinstance(alpha, Real) and alpha.constant != 1 else "b"
        trans = "" if call.has("ta", "N") else ', trans="T"'
        diagonal = ", unit_diagonal=True" if call.has("diag", "U") else ""
        return f"solve_triangular(a, {b}, {lower}{trans}{diagonal}"
    if routine in ("gesvd", "gesdd"):
        svd = "svd(a, False" if call.has("jobu", "S") else "svd(a"
        return "svdvals(a" if call.recorder.node.op == "lapack_svdvals" else svd
    return {"potrf": f"cholesky(a, {lower}", "posv": f'solve(a, b, {lower}, assume_a="pos"'}.get(routine, "")


def record_routine(recorder: Recorder, name: str, arguments: Sequence[Value]) -> bool:
    """Record a BLAS or LAPACK call, assuming it succeeds. False if its name, sizes or options are unknown."""
    if name in _NUMBA and isinstance(arguments[0], int):
        (routine, names), interface, letter = _NUMBA[name], "numba", chr(arguments[0])
    elif (found := _NAME.fullmatch(name)) and (routine := _SAME.get(found[3], found[3])) in _ROUTINES:
        interface, letter, names = found[1] or "", found[2], _ROUTINES[routine][1]
        has_layout = interface and _ROUTINES[routine][0] != "elementwise"
        names = "layout " + names.removesuffix(" info") if has_layout else names
    else:
        return False
    values = dict(zip(names.split(), arguments, strict=False))
    if len(values) < len(names.split()):
        return False
    if _is_query(recorder, routine, arguments[len(values) :]) and interface != "numba":
        return True
    for key in values.keys() & {*_LETTERS, *_SIZES}:
        value = values[key]
        if isinstance(value, Pointer):  # Fortran passes everything by address.
            size = 1 if key in _LETTERS else 8 if "64" in name[-3:] or value.array.size == 8 else 4
            value = recorder.load(value, Type("int", f"int{8 * size}", size))
        allowed = int if key in _LETTERS else Integer | Opaque if key[:2] == "ld" else Integer
        if not isinstance(value, allowed):
            recorder.require(opaque(value))
            return False
        if key in _LETTERS and isinstance(value, int):
            is_enum = interface == "cblas_" or key == "layout"
            value = _CBLAS.get(value, "?") if is_enum else chr(value % 256).upper()
        values[key] = value
    if isinstance(beta := values.get("beta"), Pointer) and isinstance(beta.offset, int):
        real = Type("float", size=_PRECISIONS[letter][1])
        values["beta"] = recorder.memory.load(beta.array, beta.offset, real, recorder.guard)
    node = recorder.new_node("routine", name if interface != "numba" else letter + routine)
    node.op = _ROUTINES[routine][0]
    recorder.node.items.append(node)
    with recorder.inside(node):
        recorder.report_branches()
        _ROUTINES[routine][2](call := _BlasCall(recorder, letter, values))
        node.call = _linalg_call(routine, call)
    if isinstance(info := values.get("info"), Pointer):
        recorder.memory.store(cell_at(info, info.array.size or 4), recorder.guard, 0)
    if isinstance(pivots := values.get("pivots"), Pointer):
        recorder.memory.forget([(pivots.array, None, 0)], recorder.guard)
    return True
