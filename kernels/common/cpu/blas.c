#include "kernels/common/cpu/blas.h"

#include <cblas.h>
#include <omp.h>
#include <pthread.h>
#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

/* LAPACK has no header without LAPACKE. Fortran takes a string's length as a last argument. */
void spotrf_(const char *triangle, const blasint *n, float *a, const blasint *pitch, blasint *info,
             size_t triangle_length);
void dpotrf_(const char *triangle, const blasint *n, double *a, const blasint *pitch, blasint *info,
             size_t triangle_length);

/* Every call borrows a buffer from a fixed table, and OpenBLAS ends the process when that runs
 * out. So a semaphore counts the calls that may still start. */
static sem_t permits;

/* The table has two buffers for each thread that the library was built for, and its own pool may
 * hold half. A build without threads names no such number, and is not safe for two callers. */
static unsigned permit_count(void)
{
    static const char key[] = "MAX_THREADS=";
    const char *setting = strstr(openblas_get_config(), key);
    return setting ? (unsigned)strtoul(setting + strlen(key), NULL, 10) : 1;
}

static void set_up(void)
{
    /* Its own threads would serve one caller at a time, and their number changes the bits. */
    openblas_set_num_threads(1);
    sem_init(&permits, 0, permit_count());
}

static void acquire(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, set_up);
    /* A build on OpenMP forgets what set_up told it, and asks for the calling thread's count. */
    if (openblas_get_parallel() == OPENBLAS_OPENMP) omp_set_num_threads(1);
    while (sem_wait(&permits)) /* only a signal makes it fail */
        continue;
}

static void release(void)
{
    sem_post(&permits);
}

static enum CBLAS_ORDER order_of(nd_view view)
{
    return view.by_columns ? CblasColMajor : CblasRowMajor;
}

/* What gives an operand, when its memory is read in the result's order. */
static enum CBLAS_TRANSPOSE read_as(nd_view operand, nd_view result)
{
    return operand.by_columns == result.by_columns ? CblasNoTrans : CblasTrans;
}

int nd_blas_factor(int n, nd_view a)
{
    const char *triangle = a.by_columns ? "L" : "U";
    const blasint order = n, pitch = a.pitch;
    blasint info = 0;
    acquire();
    if (a.dtype == ND_F32)
        spotrf_(triangle, &order, a.data, &pitch, &info, 1);
    else
        dpotrf_(triangle, &order, a.data, &pitch, &info, 1);
    release();
    return (int)info;
}

void nd_blas_solve(int n, int columns, nd_view l, bool transposed, nd_view x)
{
    /* Read in x's order, a lower triangle in the other order is its upper transpose. */
    const bool flipped = l.by_columns != x.by_columns;
    const enum CBLAS_ORDER order = order_of(x);
    const enum CBLAS_UPLO triangle = flipped ? CblasUpper : CblasLower;
    const enum CBLAS_TRANSPOSE op = transposed != flipped ? CblasTrans : CblasNoTrans;
    const int step = x.by_columns ? 1 : x.pitch;
    acquire();
    if (columns == 1 && x.dtype == ND_F32)
        cblas_strsv(order, triangle, op, CblasNonUnit, n, l.data, l.pitch, x.data, step);
    else if (columns == 1)
        cblas_dtrsv(order, triangle, op, CblasNonUnit, n, l.data, l.pitch, x.data, step);
    else if (x.dtype == ND_F32)
        cblas_strsm(order, CblasLeft, triangle, op, CblasNonUnit, n, columns, 1, l.data, l.pitch,
                    x.data, x.pitch);
    else
        cblas_dtrsm(order, CblasLeft, triangle, op, CblasNonUnit, n, columns, 1, l.data, l.pitch,
                    x.data, x.pitch);
    release();
}

void nd_blas_subtract_product(int rows, int columns, int depth, nd_view a, nd_view b, nd_view c)
{
    const enum CBLAS_TRANSPOSE op_a = read_as(a, c), op_b = read_as(nd_view_transposed(b), c);
    acquire();
    if (c.dtype == ND_F32)
        cblas_sgemm(order_of(c), op_a, op_b, rows, columns, depth, -1, a.data, a.pitch, b.data,
                    b.pitch, 1, c.data, c.pitch);
    else
        cblas_dgemm(order_of(c), op_a, op_b, rows, columns, depth, -1, a.data, a.pitch, b.data,
                    b.pitch, 1, c.data, c.pitch);
    release();
}

void nd_blas_subtract_square(int n, int depth, nd_view a, nd_view c)
{
    acquire();
    if (c.dtype == ND_F32)
        cblas_ssyrk(order_of(c), CblasLower, read_as(a, c), n, depth, -1, a.data, a.pitch, 1,
                    c.data, c.pitch);
    else
        cblas_dsyrk(order_of(c), CblasLower, read_as(a, c), n, depth, -1, a.data, a.pitch, 1,
                    c.data, c.pitch);
    release();
}
