/* A = L L' by halves, in place in the lower triangle. Rows are ld numbers apart.
 *
 *   twinyoke analyze examples/cholesky_recursive.c --set n=16384 \
 *       --machine kunpeng920-ascend910 --lowest-precision float16
 */
#include <math.h>

#ifndef LEAF
#define LEAF 128
#endif

/* C -= A B', with C of m x n and sums of length k. */
static void gemm(long m, long n, long k, const double *A, const double *B, double *C, long ld) {
    for (long i = 0; i < m; i++)
        for (long j = 0; j < n; j++) {
            double sum = 0;
            for (long p = 0; p < k; p++)
                sum += A[i * ld + p] * B[j * ld + p];
            C[i * ld + j] -= sum;
        }
}

/* The lower triangle of C -= A A'. */
static void syrk(long n, long k, const double *A, double *C, long ld) {
    for (long i = 0; i < n; i++)
        for (long j = 0; j <= i; j++) {
            double sum = 0;
            for (long p = 0; p < k; p++)
                sum += A[i * ld + p] * A[j * ld + p];
            C[i * ld + j] -= sum;
        }
}

static void trsm_leaf(long m, long n, const double *L, double *B, long ld) {
    for (long i = 0; i < m; i++)
        for (long j = 0; j < n; j++) {
            double sum = B[i * ld + j];
            for (long p = 0; p < j; p++)
                sum -= B[i * ld + p] * L[j * ld + p];
            B[i * ld + j] = sum / L[j * ld + j];
        }
}

/* B = B inverse(L'), with B of m x n. */
static void trsm(long m, long n, const double *L, double *B, long ld) {
    if (n <= LEAF) {
        trsm_leaf(m, n, L, B, ld);
        return;
    }
    long h = n / 2;
    trsm(m, h, L, B, ld);
    gemm(m, n - h, h, B, L + h * ld, B + h, ld);
    trsm(m, n - h, L + h * ld + h, B + h, ld);
}

static void potrf_leaf(long n, double *A, long ld) {
    for (long i = 0; i < n; i++)
        for (long j = 0; j <= i; j++) {
            double sum = A[i * ld + j];
            for (long p = 0; p < j; p++)
                sum -= A[i * ld + p] * A[j * ld + p];
            A[i * ld + j] = i == j ? sqrt(sum) : sum / A[j * ld + j];
        }
}

static void potrf(long n, double *A, long ld) {
    if (n <= LEAF) {
        potrf_leaf(n, A, ld);
        return;
    }
    long h = n / 2;
    double *below = A + h * ld;
    potrf(h, A, ld);
    trsm(n - h, h, A, below, ld);
    syrk(n - h, h, below, below + h, ld);
    potrf(n - h, below + h, ld);
}

void cholesky(long n, double *A) {
    potrf(n, A, n);
}
