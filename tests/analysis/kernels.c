/* Kernels of the PolyBench kind. Each takes an order n and up to five arrays of n * n numbers. */
#include <math.h>

void gemm(int n, double *A, double *B, double *C) {
    double alpha = 1.5, beta = 1.2;
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < n; j++)
            C[i * n + j] *= beta;
        for (int k = 0; k < n; k++)
            for (int j = 0; j < n; j++)
                C[i * n + j] += alpha * A[i * n + k] * B[k * n + j];
    }
}

void two_mm(int n, double A[n][n], double B[n][n], double C[n][n], double D[n][n], double T[n][n]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++) {
            T[i][j] = 0.0;
            for (int k = 0; k < n; k++)
                T[i][j] += 1.5 * A[i][k] * B[k][j];
        }
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++) {
            D[i][j] *= 1.2;
            for (int k = 0; k < n; k++)
                D[i][j] += T[i][k] * C[k][j];
        }
}

void syrk(int n, double A[n][n], double C[n][n]) {
    for (int i = 0; i < n; i++) {
        for (int j = 0; j <= i; j++)
            C[i][j] *= 1.2;
        for (int k = 0; k < n; k++)
            for (int j = 0; j <= i; j++)
                C[i][j] += 1.5 * A[i][k] * A[j][k];
    }
}

void trmm(int n, double A[n][n], double B[n][n]) {
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++) {
            for (int k = i + 1; k < n; k++)
                B[i][j] += A[k][i] * B[k][j];
            B[i][j] = 1.5 * B[i][j];
        }
}

void trsm(int n, double *L, double *B) {
    for (int i = 0; i < n; i++) {
        for (int k = 0; k < i; k++)
            for (int j = 0; j < n; j++)
                B[i * n + j] -= L[i * n + k] * B[k * n + j];
        for (int j = 0; j < n; j++)
            B[i * n + j] /= L[i * n + i];
    }
}

void cholesky(int n, double A[n][n]) {
    for (int i = 0; i < n; i++) {
        for (int j = 0; j < i; j++) {
            for (int k = 0; k < j; k++)
                A[i][j] -= A[i][k] * A[j][k];
            A[i][j] /= A[j][j];
        }
        for (int k = 0; k < i; k++)
            A[i][i] -= A[i][k] * A[i][k];
        A[i][i] = sqrt(A[i][i]);
    }
}

void lu(int n, double *A) {
    for (int k = 0; k < n; k++)
        for (int i = k + 1; i < n; i++) {
            double factor = A[i * n + k] / A[k * n + k];
            A[i * n + k] = factor;
            for (int j = k + 1; j < n; j++)
                A[i * n + j] -= factor * A[k * n + j];
        }
}

void jacobi_2d(int n, double A[n][n], double B[n][n]) {
    for (int t = 0; t < 20; t++) {
        for (int i = 1; i < n - 1; i++)
            for (int j = 1; j < n - 1; j++)
                B[i][j] = 0.2 * (A[i][j] + A[i][j - 1] + A[i][j + 1] + A[i + 1][j] + A[i - 1][j]);
        for (int i = 1; i < n - 1; i++)
            for (int j = 1; j < n - 1; j++)
                A[i][j] = 0.2 * (B[i][j] + B[i][j - 1] + B[i][j + 1] + B[i + 1][j] + B[i - 1][j]);
    }
}

void seidel_2d(int n, double *A) {
    for (int t = 0; t < 10; t++)
        for (int i = 1; i <= n - 2; i++)
            for (int j = 1; j <= n - 2; j++) {
                double *p = A + i * n + j;
                *p = (p[-n - 1] + p[-n] + p[-n + 1] + p[-1] + p[0] + p[1] + p[n - 1] + p[n] + p[n + 1]) / 9.0;
            }
}

void covariance(int n, double data[n][n], double cov[n][n], double *mean) {
    for (int j = 0; j < n; j++) {
        mean[j] = 0.0;
        for (int i = 0; i < n; i++)
            mean[j] += data[i][j];
        mean[j] /= n;
    }
    for (int i = 0; i < n; i++)
        for (int j = 0; j < n; j++)
            data[i][j] -= mean[j];
    for (int i = 0; i < n; i++)
        for (int j = i; j < n; j++) {
            double sum = 0.0;
            for (int k = 0; k < n; k++)
                sum += data[k][i] * data[k][j];
            cov[j][i] = cov[i][j] = sum / (n - 1);
        }
}

void atax(int n, double *A, double *x, double *y) {
    for (int j = 0; j < n; j++)
        y[j] = 0.0;
    for (int i = 0; i < n; i++) {
        double sum = 0.0;
        for (int j = 0; j < n; j++)
            sum += A[i * n + j] * x[j];
        for (int j = 0; j < n; j++)
            y[j] += A[i * n + j] * sum;
    }
}

void gram_schmidt(int n, double A[n][n], double R[n][n], double Q[n][n]) {
    for (int k = 0; k < n; k++) {
        double norm = 0.0;
        for (int i = 0; i < n; i++)
            norm += A[i][k] * A[i][k];
        R[k][k] = sqrt(norm);
        for (int i = 0; i < n; i++)
            Q[i][k] = A[i][k] / R[k][k];
        for (int j = k + 1; j < n; j++) {
            R[k][j] = 0.0;
            for (int i = 0; i < n; i++)
                R[k][j] += Q[i][k] * A[i][j];
            for (int i = 0; i < n; i++)
                A[i][j] = A[i][j] - Q[i][k] * R[k][j];
        }
    }
}

void softmax(int n, double *X, double *Y) {
    for (int i = 0; i < n; i++) {
        double sum = 0.0;
        for (int j = 0; j < n; j++) {
            Y[i * n + j] = exp(X[i * n + j] * 0.001);
            sum += Y[i * n + j];
        }
        for (int j = n - 1; j >= 0; j--)
            Y[i * n + j] /= sum;
    }
}

void tiled_gemm(int n, double *A, double *B, double *C) {
    for (int ii = 0; ii < n; ii += 16)
        for (int kk = 0; kk < n; kk += 16)
            for (int i = ii; i < (ii + 16 < n ? ii + 16 : n); i++)
                for (int k = kk; k < kk + 16 && k < n; k++)
                    for (int j = 0; j < n; j++)
                        C[i * n + j] += A[i * n + k] * B[k * n + j];
}
