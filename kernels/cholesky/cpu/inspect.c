/* Looks for elements that violate a property. A piece is a band of a matrix's rows, from the
 * diagonal on, taken in square tiles so that their mirror images stay in the cache. */
#include "kernels/cholesky/cpu/variants.h"
#include "kernels/cholesky/properties.h"
#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"

enum { TILE = 32 };

typedef struct {
    int64_t matrix, top, bottom, left, right;
} tile;

static inline bool may_violate(const nd_inspect_task *task, nd_dtype dtype, nd_property property,
                               int64_t matrix, int64_t row, int64_t column)
{
    const int64_t n = task->matrices.n;
    const int64_t above = (matrix * n + row) * n + column, below = (matrix * n + column) * n + row;
    const float *singles = task->data;
    const double *doubles = task->data;
    return dtype == ND_F32 ? ND_MAY_VIOLATE(property, singles[above], singles[below])
                           : ND_MAY_VIOLATE(property, doubles[above], doubles[below]);
}

/* With constants for dtype and property, the inner loop has no branch. */
static inline bool is_suspect_as(const nd_inspect_task *task, nd_dtype dtype, nd_property property,
                                 tile part)
{
    int suspects = 0;
    for (int64_t row = part.top; row < part.bottom; row++) {
        const int64_t left = ND_MAX(part.left, row + (property != ND_FINITE));
        for (int64_t column = left; column < part.right; column++)
            suspects += may_violate(task, dtype, property, part.matrix, row, column);
    }
    return suspects > 0;
}

static inline bool is_suspect_in(const nd_inspect_task *task, nd_dtype dtype, tile part)
{
    switch (task->property) {
    case ND_FINITE: return is_suspect_as(task, dtype, ND_FINITE, part);
    case ND_SYMMETRIC: return is_suspect_as(task, dtype, ND_SYMMETRIC, part);
    case ND_ZERO_ABOVE: return is_suspect_as(task, dtype, ND_ZERO_ABOVE, part);
    default: return is_suspect_as(task, dtype, ND_TRIANGULAR, part);
    }
}

ND_PER_LEVEL static bool is_suspect(const nd_inspect_task *task, tile part)
{
    return task->matrices.dtype == ND_F32 ? is_suspect_in(task, ND_F32, part)
                                          : is_suspect_in(task, ND_F64, part);
}

static uint64_t first_violation(const nd_inspect_task *task, tile part)
{
    uint64_t first = ND_NO_VIOLATION;
    for (int64_t row = part.top; row < part.bottom; row++) {
        for (int64_t column = ND_MAX(part.left, row); column < part.right; column++) {
            if (!may_violate(task, task->matrices.dtype, task->property, part.matrix, row, column))
                continue;
            const uint64_t found = nd_find_violation(task, part.matrix, row, column);
            first = ND_MIN(first, found);
        }
    }
    return first;
}

static void inspect_band(const void *job, int64_t index)
{
    const nd_inspect_task *task = job;
    const int64_t n = task->matrices.n, bands = nd_ceil_div(n, TILE);
    const int64_t matrix = index / bands, top = index % bands * TILE;
    if (task->only && !task->only[matrix]) return;

    uint64_t first = ND_NO_VIOLATION;
    for (int64_t left = top; left < n && (task->first || first == ND_NO_VIOLATION); left += TILE) {
        const tile part = {matrix, top, ND_MIN(top + TILE, n), left, ND_MIN(left + TILE, n)};
        if (!is_suspect(task, part)) continue;
        const uint64_t found = first_violation(task, part);
        first = ND_MIN(first, found);
    }
    if (first == ND_NO_VIOLATION) return;
    if (task->alarm) __atomic_store_n(task->alarm, 1, __ATOMIC_RELAXED);
    if (task->marks) __atomic_store_n(task->marks + matrix, 1, __ATOMIC_RELAXED);
    if (task->first) ND_LOWER_ATOMICALLY(task->first, first);
}

nd_status nd_cpu_inspect(nd_stream *stream, const nd_inspect_task *task)
{
    const int64_t n = task->matrices.n;
    return nd_parallel_for(stream, task->matrices.batch * nd_ceil_div(n, TILE),
                           10 + (double)(n * ND_MIN(n, TILE)) / 2, inspect_band, task);
}
