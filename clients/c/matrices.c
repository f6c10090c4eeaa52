#include "clients/c/matrices.h"

#include <math.h>

#include "clients/c/parallel.h"
#include "proto_json/triangles.h"

/* A tile and its mirror image stay in the first-level cache while one is read by columns. */
#define TILE 32
#define BYTES_PER_TASK ND_MIB
/* This is half of what the daemon allows, so that rounding cannot make the two disagree. */
#define SYMMETRY_TOLERANCE 5e-3

/* Up to TILE rows of one matrix. A pass takes their elements below the diagonal, and the mirror
 * images of those. */
typedef struct {
    char *matrix;
    int64_t n, top, bottom;
    size_t element_size;
} band;

/* Returns false to end the pass. */
typedef bool (*band_visitor)(band rows);

typedef struct {
    const numd_tensor *matrices;
    band_visitor visit;
    int64_t n, bands, bands_per_task;
    atomic_bool ended;
} pass;

static numd_status visit_bands(void *context, int thread, uint64_t task)
{
    (void)thread;
    pass *all = context;
    const int64_t n = all->n, per_matrix = nd_ceil_div(n, TILE);
    const size_t size = nd_dtype_size((nd_dtype)all->matrices->dtype);
    const int64_t first = (int64_t)task * all->bands_per_task;
    for (int64_t i = first; i < ND_MIN(first + all->bands_per_task, all->bands) && !all->ended;
         i++) {
        char *matrix = (char *)all->matrices->data + i / per_matrix * n * n * size;
        const int64_t top = i % per_matrix * TILE;
        if (!all->visit((band){matrix, n, top, ND_MIN(top + TILE, n), size})) all->ended = true;
    }
    return NUMD_OK;
}

/* Returns whether the pass came to its end. */
static bool for_each_band(const numd_tensor *matrices, int threads, band_visitor visit)
{
    const nd_spec spec = nd_spec_of(matrices);
    const int64_t n = nd_matrix_order(&spec.shape), bytes = (int64_t)nd_spec_bytes(&spec);
    if (bytes == 0) return true;
    const int64_t bands = nd_shape_count(&spec.shape) / n / n * nd_ceil_div(n, TILE);
    pass all = {matrices, visit, n, bands, nd_ceil_div(bands, nd_ceil_div(bytes, BYTES_PER_TASK))};
    nd_parallel_run(threads, nd_ceil_div(bands, all.bands_per_task), visit_bands, &all, NULL);
    return !all.ended;
}

/* It takes the band's own rows, which lie together in memory. */
static bool is_zero_above(band rows)
{
    for (int64_t i = rows.top; i < ND_MIN(rows.bottom, rows.n - 1); i++) {
        const char *above = rows.matrix + (i * rows.n + i + 1) * rows.element_size;
        if (*above || memcmp(above, above + 1, (rows.n - i - 1) * rows.element_size - 1))
            return false;
    }
    return true;
}

bool nd_is_zero_above(const numd_tensor *matrices, int threads)
{
    return for_each_band(matrices, threads, is_zero_above);
}

/* The functions that take a size are inlined with a constant for it. */
static inline double real_at(band rows, size_t size, int64_t row, int64_t column)
{
    const int64_t at = row * rows.n + column;
    return size == sizeof(float) ? ((float *)rows.matrix)[at] : ((double *)rows.matrix)[at];
}

static inline bool is_symmetric_in(band rows, size_t size)
{
    double row_limits[TILE], column_roots[TILE] = {0};
    for (int64_t i = rows.top; i < rows.bottom; i++)
        row_limits[i - rows.top] = SYMMETRY_TOLERANCE * sqrt(fabs(real_at(rows, size, i, i)));
    for (int64_t left = 0; left <= rows.top; left += TILE) {
        for (int64_t j = left; j < ND_MIN(left + TILE, rows.n); j++)
            column_roots[j - left] = sqrt(fabs(real_at(rows, size, j, j)));
        for (int64_t i = rows.top; i < rows.bottom; i++) {
            for (int64_t j = left; j < ND_MIN(left + TILE, i); j++) {
                const double gap = fabs(real_at(rows, size, i, j) - real_at(rows, size, j, i));
                if (!(gap <= row_limits[i - rows.top] * column_roots[j - left])) return false;
            }
        }
    }
    return true;
}

static bool is_symmetric(band rows)
{
    return rows.element_size == sizeof(float) ? is_symmetric_in(rows, sizeof(float))
                                              : is_symmetric_in(rows, sizeof(double));
}

bool nd_is_symmetric(const numd_tensor *matrices, int threads)
{
    return (matrices->dtype == NUMD_F32 || matrices->dtype == NUMD_F64) &&
           for_each_band(matrices, threads, is_symmetric);
}

static inline void mirror_in(band rows, size_t size)
{
    for (int64_t j = 0; j < rows.bottom; j++)
        for (int64_t i = ND_MAX(rows.top, j + 1); i < rows.bottom; i++)
            memcpy(rows.matrix + (j * rows.n + i) * size, rows.matrix + (i * rows.n + j) * size,
                   size);
}

static bool mirror(band rows)
{
    switch (rows.element_size) {
    case sizeof(float): mirror_in(rows, sizeof(float)); break;
    case sizeof(double): mirror_in(rows, sizeof(double)); break;
    default: mirror_in(rows, rows.element_size);
    }
    return true;
}

void nd_mirror_lower(const numd_tensor *matrices, int threads)
{
    for_each_band(matrices, threads, mirror);
}
