#include "clients/cli/warnings.h"

#include <inttypes.h>

#include "clients/cli/commands.h"

#define warn_about(name, format, ...)                                                              \
    nd_warn("%s%s" format, (name) ? (name) : "", (name) ? ": " : "", __VA_ARGS__)

/* Whether they differ by more than the rounding of a product like X'X. */
static bool mirrors_differ(const nd_batch *b, int64_t matrix, int64_t row, int64_t column)
{
    const double gap =
        fabs(nd_batch_entry(b, matrix, row, column) - nd_batch_entry(b, matrix, column, row));
    const double tolerance = b->dtype == ND_F32             ? 1e-5
                             : nd_dtype_size(b->dtype) == 2 ? 1e-2
                                                            : 1e-10;
    return gap > 0 && gap > tolerance * sqrt(nd_batch_entry(b, matrix, row, row) *
                                             nd_batch_entry(b, matrix, column, column));
}

/* In bands of columns, so that the mirror images stay in cache. */
static bool find_asymmetry(const nd_batch *b, int64_t matrix, int64_t *row, int64_t *column)
{
    enum { BAND = 16 };
    for (int64_t band = 0; band < b->n; band += BAND)
        for (*row = band; *row < b->n; ++*row)
            for (*column = band; *column < ND_MIN(band + BAND, *row); ++*column)
                if (mirrors_differ(b, matrix, *row, *column)) return true;
    return false;
}

static void *search_all(void *argument)
{
    const nd_asymmetry_search *search = argument;
    for (nd_asymmetry *item = search->items; item < search->items + search->count; item++) {
        const nd_batch b = item->matrices;
        for (int64_t matrix = 0, row, column; b.n > 1 && matrix < b.count && !item->found; matrix++)
            if (find_asymmetry(&b, matrix, &row, &column))
                *item = (nd_asymmetry){item->name, b, true, matrix, row, column};
    }
    return NULL;
}

void nd_begin_asymmetry_search(nd_asymmetry_search *search)
{
    search->has_thread =
        search->count && !pthread_create(&search->thread, NULL, search_all, search);
}

/* The daemon takes a lower triangle, and a slight asymmetry, as meant. In a file they may as well
 * be a factor in place of its matrix, and a typing error. */
void nd_end_asymmetry_search(nd_asymmetry_search *search, bool succeeded, const char *remedy)
{
    if (search->has_thread)
        pthread_join(search->thread, NULL);
    else if (succeeded)
        search_all(search);
    for (const nd_asymmetry *at = search->items; at < search->items + search->count; at++)
        if (succeeded && at->found)
            warn_about(
                at->name,
                "element [%" PRId64 ", %" PRId64 "] is %.12g, but was read as its mirror image, "
                "%.12g; if the lower triangle stands for a symmetric matrix, %s",
                at->column, at->row, nd_batch_entry(&at->matrices, at->matrix, at->column, at->row),
                nd_batch_entry(&at->matrices, at->matrix, at->row, at->column), remedy);
}

/* How many of an output's values are not 0, and the largest. */
static int64_t count_nonzero(const numd_tensor *output, double *largest)
{
    if (!output) return 0;
    const nd_spec spec = nd_spec_of(output);
    int64_t nonzero = 0;
    for (int64_t i = nd_shape_count(&spec.shape); i-- > 0;) {
        const double value = nd_load_real(spec.dtype, output->data, i);
        nonzero += value != 0;
        *largest = fmax(*largest, value);
    }
    return nonzero;
}

void nd_warn_of_rescues(const char *name, const numd_tensor *jitter, const numd_tensor *info)
{
    double largest = 0;
    const int64_t jittered = count_nonzero(jitter, &largest);
    if (jittered)
        warn_about(name, "added up to %g to the diagonal of %" PRId64 " %s", largest, jittered,
                   jittered == 1 ? "matrix" : "matrices");
    const int64_t failed = count_nonzero(info, &largest);
    if (failed)
        warn_about(name, "%" PRId64 " %s not positive definite, and gave NaN", failed,
                   failed == 1 ? "matrix is" : "matrices are");
}
