/* Scores n samples of d features: standardise, two dense layers, softmax, then a moving average over time.
 *
 *   twinyoke analyze examples/pipeline.c --set n=8192 --set d=1024 \
 *       --machine kunpeng920-ascend910 --lowest-precision float16
 */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

static void standardise(long n, long d, const float *x, const float *mean, const float *scale, float *y) {
    for (long i = 0; i < n; i++)
        for (long j = 0; j < d; j++)
            y[i * d + j] = (x[i * d + j] - mean[j]) * scale[j];
}

static void dense(long n, long d, const float *x, const float *weight, float *y) {
    for (long i = 0; i < n; i++)
        for (long j = 0; j < d; j++) {
            float sum = 0;
            for (long k = 0; k < d; k++)
                sum += x[i * d + k] * weight[j * d + k];
            y[i * d + j] = sum;
        }
}

static void relu(long count, float *x) {
    for (long i = 0; i < count; i++)
        x[i] = fmaxf(x[i], 0);
}

static void softmax(long n, long d, float *x) {
    for (long i = 0; i < n; i++) {
        float *row = x + i * d, top = row[0], sum = 0;
        for (long j = 1; j < d; j++)
            top = fmaxf(top, row[j]);
        for (long j = 0; j < d; j++)
            sum += row[j] = expf(row[j] - top);
        for (long j = 0; j < d; j++)
            row[j] /= sum;
    }
}

static void smooth(long n, long d, const float *x, float *score) {
    float average = 0;
    for (long i = 0; i < n; i++)
        score[i] = average = 0.9f * average + 0.1f * x[i * d];
}

void pipeline(long n, long d, const float *samples, const float *mean, const float *scale,
              const float *first, const float *second, float *score) {
    float *a = malloc(n * d * sizeof *a), *b = malloc(n * d * sizeof *b);
    standardise(n, d, samples, mean, scale, a);
    dense(n, d, a, first, b);
    relu(n * d, b);
    dense(n, d, b, second, a);
    softmax(n, d, a);
    smooth(n, d, a, score);
    printf("last score: %g\n", score[n - 1]);
    free(a);
    free(b);
}
