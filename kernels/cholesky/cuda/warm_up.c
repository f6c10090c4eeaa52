/* cuBLAS picks a kernel by size, alignment and orientation, and loads it at first use, which can
 * stall every stream. Rehearsing a spread of tasks moves that to start-up. */
#include "kernels/cholesky/cuda/warm_up.h"

#include "kernels/cholesky/cholesky.h"

#define MOST_COLUMNS 64

static const struct {
    int64_t batch, n;
} shapes[] = {{1, 2048}, {1, 515}, {4, 1024}, {64, 256}, {16, 301}};

/* The values do not matter, so one allocation of zeros holds every operand. */
static nd_status rehearse(nd_stream *stream, nd_matrices matrices)
{
    nd_device *device = stream->device;
    const nd_cholesky_kernels *kernels = &nd_cholesky_cuda;
    const int64_t column = matrices.batch * matrices.n * (int64_t)nd_dtype_size(matrices.dtype);
    const size_t square = (size_t)nd_round_up(column * matrices.n, 256);
    const size_t sides = (size_t)nd_round_up(column * MOST_COLUMNS, 256);
    nd_factor_task factor = {.matrices = matrices};
    nd_solve_task solve = {
        .matrices = matrices, .kind = ND_SOLVE_CHOLESKY, .columns = MOST_COLUMNS};
    const size_t scratch = ND_MAX(kernels->factor_workspace(device, &factor),
                                  kernels->solve_workspace(device, &solve));

    void *memory;
    ND_TRY(device->alloc(device, square + 2 * sides + scratch, &memory));
    char *b = (char *)memory + square, *x = b + sides, *workspace = x + sides;
    solve.factor = factor.a = factor.factor = memory;
    factor.info = (int32_t *)x;
    solve.b = b;
    solve.x = x;

    nd_status st = nd_stream_fill(stream, memory, 0, square + sides);
    if (!st.code) st = kernels->factor(stream, &factor, workspace);
    for (; !st.code && solve.columns > 0; solve.columns /= 8)
        st = kernels->solve(stream, &solve, workspace);
    const nd_status waited = nd_stream_wait(stream);
    device->free(device, memory);
    return st.code ? st : waited;
}

nd_status nd_cholesky_cuda_warm_up(nd_stream *stream)
{
    for (size_t i = 0; i < ND_COUNT(shapes); i++) {
        for (int upper = 0; upper < 2; upper++) {
            ND_TRY(rehearse(stream, (nd_matrices){ND_F32, shapes[i].batch, shapes[i].n, upper}));
            ND_TRY(rehearse(stream, (nd_matrices){ND_F64, shapes[i].batch, shapes[i].n, upper}));
        }
    }
    return nd_ok();
}
