/* cholesky and solve. */
#include <inttypes.h>

#include "clients/cli/commands.h"
#include "common/element.h"

#define SHOWN_LOG_DETS 10

/* A tensor as square matrices; there are none if it is not square. */
typedef struct {
    nd_dtype dtype;
    const void *data;
    int64_t count, n;
} batch;

static batch batch_of(const numd_tensor *tensor)
{
    const nd_spec spec = nd_spec_of(tensor);
    const int rank = tensor->rank;
    if (rank < 2 || tensor->shape[rank - 1] != tensor->shape[rank - 2]) return (batch){0};
    const nd_shape leading = nd_shape_prefix(&spec.shape, rank - 2);
    return (batch){spec.dtype, tensor->data, nd_shape_count(&leading), tensor->shape[rank - 1]};
}

static double entry(const batch *b, int64_t matrix, int64_t row, int64_t column)
{
    return nd_load_real(b->dtype, b->data, (matrix * b->n + row) * b->n + column);
}

/* Beside the diagonal's scale, and allowing for the rounding of a product like X'X. */
static bool mirrors_differ(const batch *b, int64_t matrix, int64_t row, int64_t column)
{
    const double below = entry(b, matrix, row, column), above = entry(b, matrix, column, row);
    if (below == above || (isnan(below) && isnan(above))) return false;
    const double tolerance = b->dtype == ND_F32                          ? 1e-5
                             : b->dtype == ND_F16 || b->dtype == ND_BF16 ? 1e-2
                                                                         : 1e-10;
    const double scale =
        sqrt(fabs(entry(b, matrix, row, row))) * sqrt(fabs(entry(b, matrix, column, column)));
    return !(fabs(below - above) <= tolerance * scale);
}

/* In bands of columns, so that the mirror images stay in cache. */
static bool find_asymmetry(const batch *b, int64_t matrix, int64_t *row, int64_t *column)
{
    enum { BAND = 16 };
    for (int64_t band = 0; band < b->n; band += BAND)
        for (*row = band; *row < b->n; ++*row)
            for (*column = band; *column < ND_MIN(band + BAND, *row); ++*column)
                if (mirrors_differ(b, matrix, *row, *column)) return true;
    return false;
}

void nd_warn_if_asymmetric(const char *operand, const numd_tensor *a, bool upper)
{
    const batch b = batch_of(a);
    for (int64_t matrix = 0, row, column; b.n > 1 && matrix < b.count; matrix++) {
        if (!find_asymmetry(&b, matrix, &row, &column)) continue;
        char which[40] = "the matrix";
        if (a->rank > 2) snprintf(which, sizeof which, "matrix %" PRId64, matrix);
        nd_warn("%s: %s is not symmetric: row %" PRId64 ", column %" PRId64
                " is %.12g, but row %" PRId64 ", column %" PRId64
                " is %.12g; only the %s triangle is read",
                operand, which, row + 1, column + 1, entry(&b, matrix, row, column), column + 1,
                row + 1, entry(&b, matrix, column, row), upper ? "upper" : "lower");
        return;
    }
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

static void warn_of_rescues(const numd_call *call)
{
    double largest = 0;
    const int64_t jittered = count_nonzero(numd_call_output(call, "jitter"), &largest);
    if (jittered)
        nd_warn("added up to %g to the diagonal of %" PRId64 " %s", largest, jittered,
                jittered == 1 ? "matrix" : "matrices");
    const int64_t failed = count_nonzero(numd_call_output(call, "info"), &largest);
    if (failed)
        nd_warn("%" PRId64 " %s not positive definite, and gave NaN", failed,
                failed == 1 ? "matrix is" : "matrices are");
}

/* Runs cholesky, or with b spd_solve, and delivers its result, which the caller then frees. */
static nd_status factorize(const nd_invocation *run, const numd_tensor *a, const numd_tensor *b,
                           numd_tensor *result)
{
    const nd_options *options = run->options;
    const char *output = b ? "x" : "factor";
    nd_warn_if_asymmetric(run->operands[0], a, options->upper);

    numd_call *call;
    ND_TRY(nd_outcome(numd_call_new(run->client, b ? "spd_solve" : "cholesky", &call)));
    numd_call_tensor(call, "a", a);
    if (b) numd_call_tensor(call, "b", b);
    if (options->upper) numd_call_text(call, "upper", "true");
    if (options->unchecked) numd_call_text(call, "check", "false");
    if (options->jitter) numd_call_text(call, "jitter", options->jitter);
    if (options->tries) numd_call_text(call, "tries", options->tries);
    if (options->precision) numd_call_text(call, "precision", options->precision);
    nd_status st = nd_outcome(numd_call_run(call));
    if (!st.code) st = nd_outcome(numd_call_take(call, output, result));
    if (!st.code) warn_of_rescues(call);
    numd_call_free(call);

    const nd_encoder_tensor view = nd_memory_tensor(output, result);
    return st.code ? st : nd_deliver(run, &view, 1);
}

static void print_log_dets(FILE *out, const numd_tensor *factor)
{
    const batch b = batch_of(factor);
    for (int64_t matrix = 0; matrix < ND_MIN(b.count, SHOWN_LOG_DETS); matrix++) {
        double sum = 0;
        for (int64_t i = 0; i < b.n; i++)
            sum += log(entry(&b, matrix, i, i));
        if (factor->rank > 2) fprintf(out, "matrix %" PRId64 ": ", matrix);
        fprintf(out, "log det %.12g\n", 2 * sum);
    }
    if (b.count > SHOWN_LOG_DETS)
        fprintf(out, "and %" PRId64 " more; the op cholesky_logdet gives them all\n",
                b.count - SHOWN_LOG_DETS);
}

nd_status nd_command_cholesky(const nd_invocation *run)
{
    numd_tensor a, factor = {0};
    nd_status st = nd_load_input(run, run->operands[0], "a", 0, &a);
    if (!st.code) st = factorize(run, &a, NULL, &factor);
    if (!st.code) print_log_dets(run->options->output ? stdout : stderr, &factor);
    numd_tensor_free(&a);
    numd_tensor_free(&factor);
    return st;
}

nd_status nd_command_solve(const nd_invocation *run)
{
    numd_tensor a, b = {0}, x = {0};
    nd_status st = nd_load_input(run, run->operands[0], "a", 0, &a);
    const int64_t n = batch_of(&a).n;
    if (!st.code) st = nd_load_input(run, run->operands[1], "b", n, &b);
    /* Text has no vectors, and one that is written on a single line can mean nothing else. */
    if (a.rank == 2 && b.rank == 2 && n > 1 && b.shape[0] == 1 && b.shape[1] == n)
        b = (numd_tensor){b.dtype, 1, {n}, b.data};
    if (!st.code) st = factorize(run, &a, &b, &x);
    numd_tensor_free(&a);
    numd_tensor_free(&b);
    numd_tensor_free(&x);
    return st;
}
