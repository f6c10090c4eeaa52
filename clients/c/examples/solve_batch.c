/* Factor once, solve many times: sends a batch of matrices to the daemon at NUMD_URL, leaves their
 * factors there, solves with them, and checks the answer. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include <numd.h>

enum { BATCH = 1000, N = 32 };

static double a[BATCH][N][N], b[BATCH][N];

/* Covariances of exponentially correlated points, each matrix with a length scale of its own. */
static void make_problem(void)
{
    for (int m = 0; m < BATCH; m++) {
        for (int i = 0; i < N; i++) {
            b[m][i] = sin(m + i);
            for (int j = 0; j < N; j++)
                a[m][i][j] = exp(-abs(i - j) / (1 + m / 100.0));
        }
    }
}

/* |A x - b| / |b| over the whole batch. */
static double residual(const double *x)
{
    double error = 0, size = 0;
    for (int m = 0; m < BATCH; m++) {
        for (int i = 0; i < N; i++) {
            double difference = -b[m][i];
            for (int j = 0; j < N; j++)
                difference += a[m][i][j] * x[m * N + j];
            error += difference * difference;
            size += b[m][i] * b[m][i];
        }
    }
    return sqrt(error / size);
}

static numd_status factor(numd_client *client)
{
    numd_call *call;
    numd_status status = numd_call_new(client, "cholesky", &call);
    if (status) return status;
    numd_call_tensor(call, "a", &(numd_tensor){NUMD_F64, 3, {BATCH, N, N}, a});
    numd_call_store(call, "factor", "demo/L");
    status = numd_call_run(call);
    numd_call_free(call);
    return status;
}

static numd_status solve(numd_client *client, numd_tensor *x)
{
    numd_call *call;
    numd_status status = numd_call_new(client, "cholesky_solve", &call);
    if (status) return status;
    numd_call_buffer(call, "factor", "demo/L");
    numd_call_tensor(call, "b", &(numd_tensor){NUMD_F64, 2, {BATCH, N}, b});
    status = numd_call_run(call);
    if (!status) status = numd_call_take(call, "x", x);
    numd_call_free(call);
    return status;
}

int main(void)
{
    make_problem();
    numd_client *client;
    numd_tensor x = {0};
    numd_status status = numd_open(NULL, NULL, NULL, &client);
    if (!status) status = factor(client);
    if (!status) status = solve(client, &x);
    if (!status) status = numd_delete(client, "demo/L");

    const double found = x.data ? residual(x.data) : NAN;
    if (status)
        fprintf(stderr, "solve_batch: %s\n", numd_error_message());
    else
        printf("solved %d systems of order %d; residual |Ax - b| / |b| = %.1e\n", BATCH, N, found);
    numd_tensor_free(&x);
    numd_close(client);
    return !status && found < 1e-12 ? EXIT_SUCCESS : EXIT_FAILURE;
}
