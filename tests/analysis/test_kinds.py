"""Nests that look like a product, a solve or a factorisation, and what they really are."""

import pytest

HEAD = """#include <math.h>
#define FOR(i, low, high) for (int i = low; i < high; i++)
void f(int n, double a[n][n], double b[n][n], double c[n][n], double w[n][n][n], double *v) {"""
CUBE = "FOR(i, 0, n) FOR(j, 0, n) FOR(k, 0, n)"


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (f"{CUBE} c[i][j] += a[i][k] * v[k] * b[k][j] / 3;", "matmul"),
        (f"{CUBE} c[i][j] += (a[k][i] - v[i]) * (a[k][j] - v[j]);", "matmul"),
        (
            "FOR(i, 0, n) { FOR(j, 0, n) { v[j] = 0; FOR(k, 0, n) v[j] += a[i][k] * b[k][j]; }"
            "FOR(j, 0, n) a[i][j] = v[j]; }",
            "matmul",
        ),
        (f"{CUBE} c[i][j] += a[i][k] * b[k][j] * (1 + w[i][j][k]);", "vector"),
        (f"{CUBE} c[i][j] += a[i][k] * b[k][j] / (1 + i + j + k);", "vector"),
        (f"{CUBE} c[i][j] = fmax(c[i][j] + a[i][k] * b[k][j], 0);", "vector"),
        (f"{CUBE} c[i][j] += w[i][j][k] * b[i][k];", "vector"),
        (
            "FOR(i, 0, n) FOR(j, 0, n) { double s = 0;"
            "FOR(k, 0, n) { s += a[i][k] * b[k][j]; if (s < 0) s = 0; } c[i][j] = s; }",
            "vector",
        ),
        (
            "FOR(i, 0, n) FOR(j, 0, n) { FOR(k, 0, i) b[i][j] += a[i][k] * b[k][j];"
            "b[i][j] = tanh(b[i][j]); }",
            "triangular",
        ),
    ],
)
def test_the_kind_is_right_and_no_call_is_offered(body, kind, analyzed):
    result = analyzed(HEAD + body + "}", n=200)
    assert result.tasks[0].kind == kind and not any(task.call for task in result.tasks)
