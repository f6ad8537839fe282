/* A = L L' a block of columns at a time, in place in the lower triangle.
 *
 *   twinyoke analyze examples/cholesky_blocked.c --set n=16384 \
 *       --machine kunpeng920-ascend910 --lowest-precision float16
 */
#include <math.h>

#ifndef BLOCK
#define BLOCK 256
#endif

static void potrf(long b, double *A, long ld) {
    for (long j = 0; j < b; j++) {
        for (long p = 0; p < j; p++)
            A[j * ld + j] -= A[j * ld + p] * A[j * ld + p];
        A[j * ld + j] = sqrt(A[j * ld + j]);
        for (long i = j + 1; i < b; i++) {
            for (long p = 0; p < j; p++)
                A[i * ld + j] -= A[i * ld + p] * A[j * ld + p];
            A[i * ld + j] /= A[j * ld + j];
        }
    }
}

/* B = B inverse(L'), with B of m x b. */
static void trsm(long m, long b, const double *L, double *B, long ld) {
    for (long i = 0; i < m; i++)
        for (long j = 0; j < b; j++) {
            for (long p = 0; p < j; p++)
                B[i * ld + j] -= B[i * ld + p] * L[j * ld + p];
            B[i * ld + j] /= L[j * ld + j];
        }
}

/* The lower triangle of C -= B B', with B of m x b. */
static void syrk(long m, long b, const double *B, double *C, long ld) {
    for (long i = 0; i < m; i++)
        for (long j = 0; j <= i; j++)
            for (long p = 0; p < b; p++)
                C[i * ld + j] -= B[i * ld + p] * B[j * ld + p];
}

void cholesky(long n, double *A) {
    for (long k = 0; k < n; k += BLOCK) {
        long b = n - k < BLOCK ? n - k : BLOCK, rest = n - k - b;
        double *corner = A + k * n + k, *below = corner + b * n;
        potrf(b, corner, n);
        trsm(rest, b, corner, below, n);
        syrk(rest, b, below, below + b, n);
    }
}
