/* cholesky and solve. */
#include <inttypes.h>
#include <pthread.h>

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

/* Whether they differ by more than the rounding of a product like X'X. */
static bool mirrors_differ(const batch *b, int64_t matrix, int64_t row, int64_t column)
{
    const double gap = fabs(entry(b, matrix, row, column) - entry(b, matrix, column, row));
    const double tolerance = b->dtype == ND_F32             ? 1e-5
                             : nd_dtype_size(b->dtype) == 2 ? 1e-2
                                                            : 1e-10;
    return gap > 0 &&
           gap > tolerance * sqrt(entry(b, matrix, row, row) * entry(b, matrix, column, column));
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

/* The first element below a diagonal that differs from its mirror image. */
typedef struct {
    batch matrices;
    bool found;
    int64_t matrix, row, column;
} asymmetry;

/* This takes about as long as the call and its output, so it runs on a thread beside them. */
static void *search_batch(void *argument)
{
    asymmetry *out = argument;
    const batch b = out->matrices;
    for (int64_t matrix = 0, row, column; b.n > 1 && matrix < b.count && !out->found; matrix++)
        if (find_asymmetry(&b, matrix, &row, &column))
            *out = (asymmetry){b, true, matrix, row, column};
    return NULL;
}

/* The daemon takes a lower triangle, and a slight asymmetry, as meant. In a file they may as well
 * be a factor in place of its matrix, and a typing error. */
static void warn_of_mirroring(const asymmetry *at)
{
    nd_warn("element [%" PRId64 ", %" PRId64 "] is %.12g, but was read as its mirror image, "
            "%.12g; if the lower triangle stands for a symmetric matrix, say --lower",
            at->column, at->row, entry(&at->matrices, at->matrix, at->column, at->row),
            entry(&at->matrices, at->matrix, at->row, at->column));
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

/* The daemon's remedies name an op's arguments, for which these commands have options. */
static nd_status with_options_named(nd_status st)
{
    static const char *const wordings[][2] = {
        {"upper=true", "--upper"},
        {"upper=false", "--lower"},
        {"check=false gives info for each matrix", "--no-check gives NaN for such a matrix"},
        {"check=false", "--no-check"},
        {"jitter may", "--jitter may"},
    };
    for (size_t i = 0; i < ND_COUNT(wordings); i++) {
        const char *at = strstr(st.message, wordings[i][0]);
        if (at)
            st = nd_fail(st.code, "%.*s%s%s", (int)(at - st.message), st.message, wordings[i][1],
                         at + strlen(wordings[i][0]));
    }
    return st;
}

/* Runs cholesky, or spd_solve if it solves, and delivers the result, which the caller then frees.
 */
static nd_status factorize(const nd_invocation *run, const nd_system *system, bool solves,
                           numd_tensor *result)
{
    const char *output = solves ? "x" : "factor";
    numd_call *call;
    ND_TRY(nd_outcome(numd_call_new(run->client, solves ? "spd_solve" : "cholesky", &call)));
    numd_call_tensor(call, "a", &system->matrix);
    if (solves) numd_call_tensor(call, "b", &system->b);
    nd_add_factoring_options(run->options, call);
    nd_status st = with_options_named(nd_outcome(numd_call_run(call)));
    if (!st.code) st = nd_outcome(numd_call_take(call, output, result));
    if (!st.code) warn_of_rescues(call);
    numd_call_free(call);

    const nd_encoder_tensor view = nd_memory_tensor(output, result);
    return st.code ? st : nd_deliver(run, &view, 1, &system->labels);
}

static nd_status factorize_and_warn(const nd_invocation *run, const nd_system *system, bool solves,
                                    numd_tensor *result)
{
    if (run->options->upper) return factorize(run, system, solves, result);
    asymmetry first = {batch_of(&system->matrix)};
    pthread_t searcher;
    const bool beside = !pthread_create(&searcher, NULL, search_batch, &first);
    const nd_status st = factorize(run, system, solves, result);
    if (beside)
        pthread_join(searcher, NULL);
    else
        search_batch(&first);
    if (!st.code && first.found) warn_of_mirroring(&first);
    return st;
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
    nd_system system;
    numd_tensor factor = {0};
    nd_status st = nd_system_load(run, "a", run->operands[0], NULL, &system);
    if (!st.code) st = factorize_and_warn(run, &system, false, &factor);
    if (!st.code) print_log_dets(run->options->output ? stdout : stderr, &factor);
    nd_system_free(&system);
    numd_tensor_free(&factor);
    return st;
}

nd_status nd_command_solve(const nd_invocation *run)
{
    nd_system system;
    numd_tensor x = {0};
    nd_status st = nd_system_load(run, "a", run->operands[0], run->operands[1], &system);
    if (!st.code) st = factorize_and_warn(run, &system, true, &x);
    nd_system_free(&system);
    numd_tensor_free(&x);
    return st;
}
