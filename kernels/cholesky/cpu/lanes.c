/* Small matrices, a group at a time with one in each lane of a vector.
 *
 * Mapping: a group's triangles are interleaved on the stack, worked on there and written back.
 *          Spare lanes of the last group repeat its last matrix and are not written.
 * Bound:   the interleaving, which moves single elements. So f32 is worked on in f64 at little
 *          cost, and needs it: in f32, log det of a tiny matrix can be off by over 1e-6 n.
 * Order:   lanes never interact, so a matrix's bits do not depend on its neighbours or place. */
#include "kernels/cholesky/cpu/variants.h"
#include "kernels/common/cpu/vectors.h"

/* fma brings 256-bit vectors with it, which a group fills. */
#define PER_PROCESSOR ND_CLONED_FOR("fma")

enum { ROWS_AT_ONCE = 4 };

typedef double lanes __attribute__((vector_size(ND_LANES * sizeof(double))));

typedef struct {
    nd_dtype dtype; /* of the arrays that gather and scatter move */
    int n;
    int down, across; /* the steps through a stored triangle that walk it as a lower one */
    int64_t first;    /* in the batch */
    int count;        /* lanes that hold a matrix of their own */
    lanes *lower;     /* the triangles, row after row */
} group;

typedef lanes triangles[ND_LANES_MAX_N * (ND_LANES_MAX_N + 1) / 2];

static inline lanes *row_of(const group *g, int i)
{
    return g->lower + i * (i + 1) / 2;
}

/* Reads length elements, step apart, of each of the group's arrays, which are stride apart. */
static inline void gather(const group *g, const void *source, int64_t stride, int64_t start,
                          int64_t step, int length, lanes *out)
{
    int64_t at[ND_LANES];
    for (int lane = 0; lane < ND_LANES; lane++)
        at[lane] = (g->first + ND_MIN(lane, g->count - 1)) * stride + start;
    const float *singles = source;
    const double *doubles = source;
    for (int64_t i = 0, k = 0; i < length; i++, k += step) {
        lanes value = {0};
        for (int lane = 0; lane < ND_LANES; lane++)
            value[lane] = g->dtype == ND_F32 ? singles[at[lane] + k] : doubles[at[lane] + k];
        out[i] = value;
    }
}

/* The other way. */
static inline void scatter(const group *g, void *target, int64_t stride, int64_t start,
                           int64_t step, int length, const lanes *values)
{
    for (int lane = 0; lane < g->count; lane++) {
        const int64_t at = (g->first + lane) * stride + start;
        if (g->dtype == ND_F32)
            for (int i = 0; i < length; i++)
                ((float *)target)[at + i * step] = (float)values[i][lane];
        else
            for (int i = 0; i < length; i++)
                ((double *)target)[at + i * step] = values[i][lane];
    }
}

static inline group load_group(const nd_matrices *matrices, int64_t index, const void *source,
                               bool shared, lanes *lower)
{
    const int n = (int)matrices->n;
    const group g = {.dtype = matrices->dtype,
                     .n = n,
                     .down = matrices->upper ? 1 : n,
                     .across = matrices->upper ? n : 1,
                     .first = index * ND_LANES,
                     .count = (int)ND_MIN(matrices->batch - index * ND_LANES, ND_LANES),
                     .lower = lower};
    for (int i = 0; i < n; i++)
        gather(&g, source, shared ? 0 : n * n, i * g.down, g.across, i + 1, row_of(&g, i));
    return g;
}

/* Finishes column j in rows first onward, several together so that their sums overlap. */
static inline void eliminate(const group *g, int j, int first, int rows, const lanes *scale)
{
    const lanes *pivot_row = row_of(g, j);
    lanes sums[ROWS_AT_ONCE] = {{0}};
    for (int k = 0; k < j; k++)
        for (int r = 0; r < rows; r++)
            sums[r] += row_of(g, first + r)[k] * pivot_row[k];
    for (int r = 0; r < rows; r++)
        row_of(g, first + r)[j] = (row_of(g, first + r)[j] - sums[r]) * *scale;
}

/* A lane carries on past a bad pivot, whose root stays on the diagonal as evidence. */
static inline void factor_lanes(const group *g)
{
    const lanes one = (lanes){0} + 1;
    for (int j = 0; j < g->n; j++) {
        eliminate(g, j, j, 1, &one);
        lanes *pivot = &row_of(g, j)[j];
        for (int lane = 0; lane < ND_LANES; lane++)
            (*pivot)[lane] = sqrt((*pivot)[lane]);
        const lanes scale = one / *pivot;
        int i = j + 1;
        for (; i + ROWS_AT_ONCE <= g->n; i += ROWS_AT_ONCE)
            eliminate(g, j, i, ROWS_AT_ONCE, &scale);
        for (; i < g->n; i++)
            eliminate(g, j, i, 1, &scale);
    }
}

/* x = L^-1 x, for the part of L and x from row and column first on. */
static inline void solve_forward(const group *g, int first, lanes *x)
{
    for (int i = first; i < g->n; i++) {
        const lanes *row = row_of(g, i);
        lanes rest = x[i];
        for (int k = first; k < i; k++)
            rest -= row[k] * x[k];
        x[i] = rest / row[i];
    }
}

/* The same for L^-T. */
static inline void solve_backward(const group *g, int first, lanes *x)
{
    for (int i = g->n - 1; i >= first; i--) {
        const lanes *row = row_of(g, i);
        const lanes solved = x[i] /= row[i];
        for (int k = first; k < i; k++)
            x[k] -= row[k] * solved;
    }
}

PER_PROCESSOR void nd_factor_in_lanes(const void *job, int64_t index)
{
    const nd_factor_task *task = job;
    triangles lower;
    const group g = load_group(&task->matrices, index, task->a, false, lower);
    factor_lanes(&g);
    const size_t bytes = g.n * g.n * nd_dtype_size(g.dtype);
    memset((char *)task->factor + g.first * bytes, 0, g.count * bytes);
    for (int i = 0; i < g.n; i++)
        scatter(&g, task->factor, g.n * g.n, i * g.down, g.across, i + 1, row_of(&g, i));
    for (int lane = 0; lane < g.count; lane++) {
        int good = 0;
        while (good < g.n && nd_is_good_root(row_of(&g, good)[good][lane]))
            good++;
        nd_record_info(task, g.first + lane, good == g.n ? 0 : good + 1);
        if (good < g.n) nd_fill_with_nan(task, (g.first + lane) * g.n * g.n, g.n * g.n);
    }
}

PER_PROCESSOR void nd_solve_in_lanes(const void *job, int64_t index)
{
    const nd_solve_task *task = job;
    const int64_t columns = task->columns;
    triangles lower;
    lanes x[ND_LANES_MAX_N];
    group g = load_group(&task->matrices, index, task->factor, task->shared_factor, lower);
    g.dtype = nd_solve_dtype(task);
    for (int64_t column = 0; column < columns; column++) {
        gather(&g, task->b, g.n * columns, column, columns, g.n, x);
        if (nd_solves_forward(task)) solve_forward(&g, 0, x);
        if (nd_solves_backward(task)) solve_backward(&g, 0, x);
        scatter(&g, task->x, g.n * columns, column, columns, g.n, x);
    }
}

/* From its diagonal down, a column of the inverse depends only on the factor from there on. */
PER_PROCESSOR void nd_invert_in_lanes(const void *job, int64_t index)
{
    const nd_factors_task *task = job;
    triangles lower;
    lanes x[ND_LANES_MAX_N];
    const group g = load_group(&task->matrices, index, task->factor, false, lower);
    for (int j = 0; j < g.n; j++) {
        for (int i = j; i < g.n; i++)
            x[i] = (lanes){0} + (double)(i == j);
        solve_forward(&g, j, x);
        solve_backward(&g, j, x);
        scatter(&g, task->result, g.n * g.n, j * g.n + j, g.n, g.n - j, x + j);
        scatter(&g, task->result, g.n * g.n, j * g.n + j, 1, g.n - j, x + j);
    }
}
