"""What cannot be known, and what cannot be read."""

import importlib.util
import shutil

import pytest

from twinyoke.analysis import analyze
from twinyoke.analysis.llvm.sources import MAX_IR_BYTES

SCALE = "void f(int n, double *x) { for (int i = 0; i < n; i++) x[i] *= 2; }"


@pytest.mark.parametrize(
    ("line", "what", "option", "flops"),
    [
        ("while (x[0] > 1e-9) x[0] /= 2;", "depends on data", "loop:4", 10 + 7),
        ("x[0] = step(x[0]);", "through a pointer", "call:4", 10 + 7),
        ("for (int i = 0; i < 3; i++) outside(x);", "external function outside", "call:outside", 10 + 3 * 7),
        ("for (int i = 0; i < starts[n / 2]; i++) x[0] += 1;", "", "starts[5]", 10 + 7),
    ],
)
def test_a_count_that_cannot_be_known_names_its_line_and_option(line, what, option, flops, analyzed):
    text = f"""void outside(double *);
        void f(int n, double *x, int *starts, double (*step)(double)) {{
            for (int i = 0; i < n; i++) x[i] *= 2;
            {line}
        }}"""
    if what:
        result = analyzed(text, n=10)
        (unknown,) = result.unknowns
        assert (result.total.flops, result.total.counted_flops, result.exact) == (None, 10, False)
        assert unknown.line == 4 and what in unknown.what and unknown.option.startswith(f"--set {option}=")
    else:
        with pytest.raises(ValueError, match=r"--set starts\[5\]=N"):
            analyzed(text, n=10)
    supplied = analyzed(text, options={"values": {option: 7}}, n=10)
    assert supplied.total.flops == flops and not supplied.unknowns


def test_a_branch_on_data_counts_at_its_most_until_its_share_is_given(analyzed):
    text = "void f(int n, double *x) { for (int i = 0; i < n; i++)\nif (x[i] > 0) x[i] *= 2; }"
    result = analyzed(text, n=100)
    assert result.total.flops == 100 and not result.exact
    assert [(unknown.line, unknown.counted) for unknown in result.unknowns] == [(2, "at its most")]
    assert analyzed(text, options={"values": {"branch:2": 0.25}}, n=100).total.flops == 25


def test_a_sparse_product_is_counted_once_its_rows_and_sizes_are_given(analyzed):
    text = """void f(int n, int *row, int *column, double *a, double *x, double *y) {
        for (int i = 0; i < n; i++)
            for (int k = row[i]; k < row[i + 1]; k++) y[i] += a[k] * x[column[k]];
    }"""
    assert analyzed(text, n=100).total.flops is None
    values = {"loop:3": 5, "bytes:a": 4000, "bytes:column": 2000, "bytes:x": 800}
    result = analyzed(text, options={"values": values}, n=100)
    assert result.total.flops == 1000 and result.total.bytes_read == 404 + 2000 + 4000 + 800 + 800
    assert not result.unknowns


def test_recursion_on_data_is_unknown(analyzed):
    result = analyzed("double f(double x) { return x < 1 ? x : f(x / 2) + 1; }")
    assert result.total.flops is None and any("recurs on data" in unknown.what for unknown in result.unknowns)


@pytest.mark.parametrize(
    ("text", "values", "message"),
    [
        (SCALE, {}, "depend on n: give --set n=N"),
        (SCALE, {"N": 4}, r"--set n=N \(N was set, and is not used\)"),
        (SCALE, {"n": 2.5}, "whole number"),
        (SCALE, {"n": "many"}, "must be a number"),
        (SCALE, {"n": 2**40}, "32 bits"),
        (SCALE, {"n": 1, "lop:3": 1}, "before a colon"),
        ("void f(void) { undeclared = 1; }", {}, r"program.c:1:16: error: .*undeclared"),
        ("", {}, "defines no function"),
        ("void f(void) {} void g(void) {}", {}, "--entry .*: f, g"),
        (
            "struct s { int n; }; void f(struct s *m, float *x) { for (int i = 0; i < m->n; i++) x[i]++; }",
            {},
            "m.n",
        ),
    ],
)
def test_bad_input_names_its_cause(text, values, message, analyzed):
    with pytest.raises(ValueError, match=message):
        analyzed(text, **values)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.ll", b"define void @f( {", "LLVM cannot read"),
        ("a.ll", b"BC\xc0\xde", "bitcode"),
        ("a.ll", b";" * (MAX_IR_BYTES + 1), "limit of 16 MB"),
        ("a.f90", b"end", "is not C, C"),
        ("a.py", b"1 / 0", "raised ZeroDivisionError"),
        ("a.py", b"def f(): pass", "numba.njit"),
    ],
    ids=range(6),
)
def test_a_bad_file_names_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        analyze(tmp_path / name)


@pytest.mark.parametrize("name", ["-o x.c", "$(touch made).c", "a; touch made; b.c", "@made.c"])
def test_nothing_is_run_whatever_the_file_is_called(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_text(
        '#include <stdlib.h>\n__attribute__((constructor)) void g(void) { system("touch made"); }\n' + SCALE
    )
    assert analyze(name, entry="f", values={"n": 3}).total.flops == 3
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_without_a_compiler_it_says_how_to_get_one(analyzed, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(FileNotFoundError, match="pip install ziglang"):
        analyzed(SCALE, n=3)


def test_a_setting_that_is_not_needed_is_noted(analyzed):
    assert "--set m was not needed" in analyzed(SCALE, n=3, m=4).notes


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("if (x[i] < 0) exit(0);", "loop:3"),
        ("if (x[i] < 0) x[i] = 0;", "branch:4"),
        ('if (x[i] < 0) puts("negative");', "branch:4"),
        ("if (x[i] < 0) exit(1);", None),
    ],
)
def test_only_a_check_that_ends_in_an_error_is_taken_to_pass(line, option, analyzed):
    text = "void exit(int); int puts(const char *);\nvoid f(int n, float *x) {\nfor (int i = 0; i < n; i++)\n"
    result = analyzed(f"{text}{line}\n}}", n=9)
    options = [unknown.option.split()[1].partition("=")[0] for unknown in result.unknowns]
    assert options == ([option] if option else [])


def test_sizes_that_the_program_refuses_are_an_error(analyzed):
    with pytest.raises(ValueError, match="stops with an error at line 2"):
        analyzed("void exit(int);\nvoid f(int n) { if (n > 9) exit(1); }", n=10)


def test_recursion_over_indices_is_refused_past_its_limit(analyzed):
    text = """static float sum(float *x, int low, int high) {
        return high - low == 1 ? x[low] : sum(x, low, (low + high) / 2) + sum(x, (low + high) / 2, high);
    }
    float f(int n, float *x) { return sum(x, 0, n); }"""
    assert analyzed(text, options={"refinement": 2}, n=100).total.flops == 99
    with pytest.raises(ValueError, match="pass addresses and lengths"):
        analyzed(text, n=10**6)
