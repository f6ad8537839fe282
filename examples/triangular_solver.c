/* Solves L X = B by halves, for m right-hand sides. X replaces B. Both are stored by rows.
 *
 *   twinyoke analyze examples/triangular_solver.c --set n=8192 --set m=2048 \
 *       --machine kunpeng920-ascend910 --lowest-precision float16
 */

static void substitute(long n, long m, const float *L, long ld, float *B) {
    for (long i = 0; i < n; i++) {
        for (long k = 0; k < i; k++)
            for (long j = 0; j < m; j++)
                B[i * m + j] -= L[i * ld + k] * B[k * m + j];
        for (long j = 0; j < m; j++)
            B[i * m + j] /= L[i * ld + i];
    }
}

/* B -= L X, with L of rows x depth. */
static void update(long rows, long depth, long m, const float *L, long ld, const float *X, float *B) {
    for (long i = 0; i < rows; i++)
        for (long k = 0; k < depth; k++)
            for (long j = 0; j < m; j++)
                B[i * m + j] -= L[i * ld + k] * X[k * m + j];
}

static void halves(long n, long m, const float *L, long ld, float *B) {
    if (n <= 64) {
        substitute(n, m, L, ld, B);
        return;
    }
    long h = n / 2;
    halves(h, m, L, ld, B);
    update(n - h, h, m, L + h * ld, ld, B, B + h * m);
    halves(n - h, m, L + h * ld + h, ld, B + h * m);
}

void solve(long n, long m, const float *L, float *B) {
    halves(n, m, L, n, B);
}
