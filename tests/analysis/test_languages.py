"""Programs as people write them, in C, C++ and LLVM IR."""

import shutil
import subprocess

import pytest

from twinyoke.analysis import analyze
from twinyoke.analysis.llvm.sources import compiler

N = 48
PRODUCT = "for (int i = 0; i < n; i++) for (int j = 0; j < n; j++) for (int k = 0; k < n; k++)"
PRODUCTS = {
    "rows": f"""void f(int n, double **a, double **b, double **c)
        {{ {PRODUCT} c[i][j] += a[i][k] * b[k][j]; }}""",
    "globals": f"""enum {{ n = {N} }}; static double a[n][n], b[n][n], c[n][n];
        int main(void) {{ {PRODUCT} c[i][j] += a[i][k] * b[k][j]; }}""",
    "helper": f"""static double *at(double *m, int n, int i, int j) {{ return m + i + j * n; }}
        void f(int n, double *a, double *b, double *c)
        {{ {PRODUCT} *at(c, n, i, j) += *at(a, n, i, k) * *at(b, n, k, j); }}""",
    "pointers": """#include <stddef.h>
        void f(size_t n, const double *a, const double *b, double *restrict c) {
            for (const double *end = a + n * n; a != end; c += n) {
                const double *q = b;
                for (size_t k = n; k--; a++, q += n) {
                    size_t j = 0;
                    do c[j] += *a * q[j]; while (++j < n);
                }
            }
        }""",
    "struct": f"""typedef struct {{ int n; double *data; }} matrix;
        void g(matrix *a, matrix *b, matrix *c)
        {{ int n = a->n; {PRODUCT} c->data[i * n + j] += a->data[i * n + k] * b->data[k * n + j]; }}
        void f(int n, double *a, double *b, double *c)
        {{ matrix x = {{n, a}}, y = {{n, b}}, z = {{n, c}}; g(&x, &y, &z); }}""",
    "cblas": """void cblas_dgemm(int, int, int, int, int, int, double, double *, int, double *, int, double,
            double *, int);
        void f(int n, double *a, double *b, double *c)
        { cblas_dgemm(101, 111, 112, n, n, n, 1, a, n, b, n, 1, c, n); }""",
    "fortran": """void dgemm_(char *, char *, int *, int *, int *, double *, double *, int *, double *, int *,
            double *, double *, int *);
        void f(int n, double *a, double *b, double *c)
        { double one = 1; dgemm_("N", "t", &n, &n, &n, &one, a, &n, b, &n, &one, c, &n); }""",
    "vectors.cpp": f"""#include <vector>
        void f(int n, const std::vector<double> &a, const std::vector<double> &b, std::vector<double> &c)
        {{ {PRODUCT} c[i * n + j] += a[i * n + k] * b[k * n + j]; }}""",
    "class.cpp": f"""template <class T> struct View {{
            T *data; int n;
            T &operator()(int i, int j) {{ return data[i * n + j]; }}
        }};
        namespace blas {{ void f(int n, double *a, double *b, double *c) {{
            View<double> x{{a, n}}, y{{b, n}}, z{{c, n}};
            auto step = [&](int i, int j, int k) {{ z(i, j) += x(i, k) * y(k, j); }};
            {PRODUCT} step(i, j, k);
        }} }}""",
}


@pytest.fixture(params=["as found", "zig"])
def _either_compiler(request, monkeypatch):
    if request.param == "zig":
        monkeypatch.setattr(shutil, "which", lambda _: None)


@pytest.mark.usefixtures("_either_compiler")
@pytest.mark.parametrize("style", PRODUCTS)
def test_a_product_is_found_in_any_style(style, analyzed):
    result = analyzed(PRODUCTS[style], ".cpp" if "." in style else ".c", n=N)
    assert result.total.flops == 2 * N**3 and result.exact
    assert result.tasks[0].kind == "matmul"
    assert result.total.bytes_written == 8 * N * N
    assert result.total.bytes_read == 3 * 8 * N * (N + (style == "rows"))


@pytest.mark.parametrize("flags", ["-O0", "-O0 -g", "-O1", "-O1 -g", "-O2"])
def test_ir_is_read_with_or_without_optimising(flags, tmp_path):
    source, ir = tmp_path / "a.c", tmp_path / "a.ll"
    source.write_text(
        f"void f(int n, double *restrict a, double *restrict b, double *restrict c)"
        f"{{ {PRODUCT} c[i * n + j] += a[i * n + k] * b[k * n + j]; }}"
    )
    flags = [*flags.split(), "-fno-discard-value-names", "-fno-sanitize=all"]
    subprocess.run([*compiler("c"), "-S", "-emit-llvm", *flags, source, "-o", ir], check=True)
    result = analyze(ir, values={"n": 51})
    assert (result.total.flops, result.total.bytes_written) == (2 * 51**3, 8 * 51**2)
    assert result.tasks[0].kind == "matmul"


def test_includes_and_macros_are_passed_on(analyzed, tmp_path):
    (folder := tmp_path / "my headers").mkdir()
    (folder / "kind.h").write_text("typedef float real;\n")
    text = '#include "kind.h"\nvoid f(real *x) { for (int i = 0; i < SIZE; i++) x[i] *= x[i]; }'
    result = analyzed(text, options={"include": [folder], "define": ["SIZE=3 * 5"]})
    assert result.total.operations == {"float32": {"multiply": 15}} and result.total.bytes_read == 60


def test_swapped_buffers_and_a_doubling_loop_are_followed(analyzed):
    result = analyzed(
        """void f(int n, double *a, double *b) {
            for (int t = 0; t < 5; t++) {
                for (int i = 1; i < n; i++) b[i] = a[i - 1] + a[i];
                double *spare = a; a = b; b = spare;
            }
            for (int step = 1; step < n; step *= 2)
                for (int i = 0; i + step < n; i += 2 * step) a[i] += a[i + step];
        }""",
        n=1000,
    )
    assert result.total.flops == 5 * 999 + 999 and result.exact
    assert [loop.passes for loop in result.loops] == [5, 5 * 999, 10, 999]


LAPACK = """
int LAPACKE_dpotrf(int, char, int, double *, int);
int LAPACKE_dgesdd(int, char, int, int, double *, int, double *, double *, int, double *, int);
void cblas_strsm(int, int, int, int, int, int, int, float, float *, int, float *, int);
void factor(int n, double *a) { LAPACKE_dpotrf(101, 'L', n, a, n); }
void solve(int n, float *l, float *b) { cblas_strsm(101, 141, 122, 111, 131, n, 7, 1, l, n, b, 7); }
void whole(int n, double *a, double *s, double *u, double *v)
{ LAPACKE_dgesdd(101, 'A', n, n, a, n, s, u, n, v, n); }
void values(int n, double *a, double *s) { LAPACKE_dgesdd(101, 'N', n, n, a, n, s, 0, n, 0, n); }
"""


@pytest.mark.parametrize(
    ("entry", "kind", "flops", "call"),
    [
        ("factor", "factor", 1 / 3, "cholesky(a, lower=True)"),
        ("solve", "triangular", 7 / 500, "solve_triangular(a, b, lower=True)"),
        ("whole", "svd", 8 / 3, "svd(a)"),
        ("values", "svd", 8 / 3, "svdvals(a)"),
    ],
)
def test_a_routine_is_counted_and_its_call_is_given(entry, kind, flops, call, analyzed):
    result = analyzed(LAPACK, options={"entry": entry}, n=500)
    assert result.total.flops == pytest.approx(flops * 500**3, rel=0.01)
    expected = [(kind, None), (kind, f"twinyoke.linalg.{call}")]
    assert [(task.kind, task.call) for task in result.tasks] == expected


@pytest.mark.parametrize(
    ("call", "ours"),
    [
        ("LAPACKE_dpotrf(101, 'U', n, a, n)", "cholesky(a, lower=False)"),
        ("LAPACKE_dposv(101, 'L', n, 2, a, n, b, 2)", 'solve(a, b, lower=True, assume_a="pos")'),
        (
            "cblas_dtrsm(101, 141, 121, 112, 132, n, n, 2.0, a, n, b, n)",
            'solve_triangular(a, alpha * b, lower=False, trans="T", unit_diagonal=True)',
        ),
        ("cblas_dtrsm(101, 142, 121, 111, 131, n, n, 1.0, a, n, b, n)", None),
    ],
)
def test_a_routines_options_are_in_its_call(call, ours, analyzed):
    result = analyzed(
        f"int {call.partition('(')[0]}(); void f(int n, double *a, double *b) {{ {call}; }}", n=99
    )
    expected = [f"twinyoke.linalg.{ours}"] if ours else []
    assert [task.call for task in result.tasks if task.call] == expected


@pytest.mark.parametrize(
    ("text", "suffix", "operations"),
    [
        (
            """void dgeqrf_(int *, int *, double *, int *, double *, double *, int *, int *);
            void f(int n, double *a) { int lwork = -1, info; double size;
                dgeqrf_(&n, &n, a, &n, a, &size, &lwork, &info); }""",
            ".c",
            {},
        ),
        (
            "void f(int n, unsigned *x) { unsigned h = x[n / 2] + (unsigned)*(float *)x; "
            "for (int i = 0; i < n; i++) h = h * 31 ^ 7; *x = h; }",
            ".c",
            {"float32": {"convert": 1}, "int32": {"integer": 1 + 2 * 600}},
        ),
        (
            "void f(int n, float *x) { for (int i = 0; i < n; i++) if ((unsigned char)i == 0) x[i]++; }",
            ".c",
            {"float32": {"add": 3}},
        ),
        (
            """struct m { int rows, columns; float *x; };
            static struct m made(int n, float *x) { struct m matrix = {n, 2, x}; return matrix; }
            void f(int n, float *x) { struct m a = made(n, x);
                for (int i = 0; i < a.rows; i++) a.x[i]++; }""",
            ".c",
            {"float32": {"add": 600}},
        ),
        (
            """struct Step { virtual float of(float x) { return x + 1; } };
            void f(int n, float *x) { Step step; for (int i = 0; i < n; i++) x[i] = step.of(x[i]); }""",
            ".cpp",
            {"float32": {"add": 600}},
        ),
    ],
    ids=["a workspace query", "integers", "a byte wraps", "a struct by value", "a virtual table"],
)
def test_less_usual_code_is_counted(text, suffix, operations, analyzed):
    result = analyzed(text, suffix, n=600)
    assert result.total.operations == operations and result.exact
