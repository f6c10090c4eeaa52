#include "tests/unit/cholesky/rig.h"

#include <cblas.h>
#include <inttypes.h>
#include <limits.h>
#include <malloc.h>
#include <omp.h>
#include <stdatomic.h>
#include <stdio.h>

#include "tests/support/array.h"

/* Outputs are poisoned with a huge number, because NaN is sometimes their right value. */
enum { HUGE_BYTE = 0x7f, MOST_PRINTED = 60, MOST_STREAMS = 16 };

enum { AMPERE = 80, HOPPER = 90 };

static atomic_int complaints;
static bool is_hidden; /* that the card is a Hopper */

static const nd_cholesky_kernels *kernels(void)
{
    return nd_cholesky_for(rig_device);
}

static void describe(const rig *r, const char *what)
{
    const nd_matrices *m = &r->matrices;
    fprintf(stderr, "%s, %s, n %" PRId64 ", batch %" PRId64 ", %s: %s\n", r->label,
            nd_dtype_name(m->dtype), m->n, m->batch, m->upper ? "upper" : "lower", what);
}

void rig_require(const rig *r, nd_status st)
{
    if (!st.code) return;
    describe(r, st.message);
    _Exit(EXIT_FAILURE);
}

/* Faulting in fresh pages for every case would take longer than the cases do. */
static void keep_freed_memory(void)
{
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

void rig_configure(int argc, char **argv)
{
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    keep_freed_memory();
    openblas_set_num_threads(1); /* the references run side by side instead */
}

void rig_run_portably(void **state)
{
    if (rig_device->capability != HOPPER) skip();
    is_hidden = true;
    rig_device->capability = AMPERE;
    ((const rig_case *)*state)->run(state);
}

int rig_end_portably(void **state)
{
    (void)state;
    if (is_hidden) rig_device->capability = HOPPER;
    is_hidden = false;
    return 0;
}

rig rig_open(void)
{
    rig r = {.label = "setting up"};
    rig_require(&r, rig_device->open_stream(rig_device, &r.stream));
    return r;
}

void rig_close(rig *r)
{
    rig_require(r, nd_stream_wait(r->stream));
    rig_device->close_stream(r->stream);
}

void rig_name_case(rig *r, nd_matrices matrices, const char *format, ...)
{
    r->matrices = matrices;
    va_list values;
    va_start(values, format);
    vsnprintf(r->label, sizeof r->label, format, values);
    va_end(values);
}

bool rig_expect(const rig *r, bool holds, const char *format, ...)
{
    if (holds || complaints++ >= MOST_PRINTED) return holds;
    char what[200];
    va_list values;
    va_start(values, format);
    vsnprintf(what, sizeof what, format, values);
    va_end(values);
    describe(r, what);
    return false;
}

void rig_verdict(void)
{
    const int count = atomic_exchange(&complaints, 0);
    if (count) fail_msg("%d checks failed; the first %d are printed", count, MOST_PRINTED);
}

void rig_sweep(size_t count, void (*run)(rig *r, const void *plan, size_t index), const void *plan)
{
    atomic_size_t next = 0;
    /* The CPU back end needs the cores itself, and a sanitizer runs one kernel at a time. */
#pragma omp parallel if (test_on_cuda() && !test_small())                                          \
    num_threads(ND_MIN(omp_get_max_threads(), MOST_STREAMS))
    {
        rig r = rig_open();
        for (size_t i; (i = next++) < count;)
            run(&r, plan, i);
        rig_close(&r);
    }
}

static array poisoned(rig *r, nd_dtype dtype, int64_t count, uint8_t poison)
{
    array a = {dtype, count, r->pinned, poison};
    rig_require(r, array_reserve(r->stream, &a));
    return a;
}

static array output(rig *r, int64_t count)
{
    return poisoned(r, r->matrices.dtype, count, HUGE_BYTE);
}

static array scratch(const rig *r, size_t bytes)
{
    array a = {ND_U8, (int64_t)bytes, .poison = NAN_BYTE};
    if (bytes) rig_require(r, array_reserve(r->stream, &a));
    return a;
}

/* rows of length values each. With one_triangle, they are the rows of square matrices. */
static array input(rig *r, nd_dtype dtype, const double *values, int64_t rows, int64_t length,
                   bool one_triangle)
{
    array a = poisoned(r, dtype, rows * length, NAN_BYTE);
    a.host = zeroed(a.count, nd_dtype_size(a.dtype));
    for (int64_t row = 0; length && row < rows; row++) {
        const int64_t diagonal = row % length;
        for (int64_t j = 0, at = row * length; j < length; j++, at++) {
            const bool unread = one_triangle && (r->matrices.upper ? j < diagonal : j > diagonal);
            nd_store_real(a.dtype, a.host, at, unread ? NAN : values[at]);
        }
    }
    rig_require(r, nd_stream_copy(r->stream, a.device, a.host, array_bytes(&a)));
    return a;
}

static array triangles(rig *r, const double *values, int64_t batch)
{
    return input(r, r->matrices.dtype, values, batch * r->matrices.n, r->matrices.n, true);
}

static void end_array(rig *r, const char *name, array *a)
{
    rig_require(r, nd_stream_wait(r->stream));
    const nd_status guard = array_check_guard(r->stream, a);
    rig_expect(r, !guard.code, "%s: %s", name, guard.message);
    array_close(a);
}

/* The caller frees the result. */
static void *fetch(rig *r, const array *a)
{
    void *bytes = zeroed(a->count, nd_dtype_size(a->dtype));
    rig_require(r, nd_stream_copy(r->stream, bytes, a->device, array_bytes(a)));
    rig_require(r, nd_stream_wait(r->stream));
    return bytes;
}

static void end_input(rig *r, const char *name, array *a)
{
    void *bytes = fetch(r, a);
    rig_expect(r, !memcmp(bytes, a->host, array_bytes(a)), "%s was changed", name);
    free(bytes);
    end_array(r, name, a);
}

static double *end_output(rig *r, const char *name, array *a)
{
    void *bytes = fetch(r, a);
    double *values = zeroed(a->count, sizeof *values);
    for (int64_t i = 0; i < a->count; i++)
        values[i] = nd_load_real(a->dtype, bytes, i);
    free(bytes);
    end_array(r, name, a);
    return values;
}

static int64_t elements(const rig *r)
{
    return r->matrices.batch * r->matrices.n * r->matrices.n;
}

double *run_factor(rig *r, int options, const double *a, int32_t *info)
{
    const int64_t batch = r->matrices.batch;
    array source = triangles(r, a, batch);
    if (kernels()->needs_apart(&r->matrices)) options &= ~IN_PLACE;
    array factor = options & IN_PLACE ? source : output(r, elements(r));
    array verdicts = poisoned(r, ND_I32, batch, HUGE_BYTE);
    array failed = poisoned(r, ND_U8, 1, HUGE_BYTE);
    const nd_factor_task task = {r->matrices,   options & FAST,  source.device,
                                 factor.device, verdicts.device, failed.device};
    array workspace = scratch(r, kernels()->factor_workspace(rig_device, &task));
    rig_require(r, kernels()->factor(r->stream, &task, workspace.device));

    double *orders = end_output(r, "info", &verdicts);
    bool any_failed = false;
    for (int64_t i = 0; i < batch; i++) {
        info[i] = (int32_t)orders[i];
        any_failed |= info[i] != 0;
    }
    free(orders);
    double *flag = end_output(r, "failed", &failed);
    rig_expect(r, *flag == (any_failed ? 1 : HUGE_BYTE), "failed is %g, though %s info is set",
               *flag, any_failed ? "an" : "no");
    free(flag);
    end_array(r, "the workspace", &workspace);
    if (!(options & IN_PLACE)) end_input(r, "a", &source);
    return end_output(r, "the factor", &factor);
}

double *run_solve(rig *r, nd_solve_task task, const double *factor, const double *b)
{
    const int64_t batch = r->matrices.batch, rows = batch * r->matrices.n;
    array triangle = triangles(r, factor, task.shared_factor ? 1 : batch);
    task.matrices = r->matrices;
    array right = input(r, nd_solve_dtype(&task), b, rows, task.columns, false);
    array x = poisoned(r, right.dtype, right.count, HUGE_BYTE);
    task.factor = triangle.device;
    task.b = right.device;
    task.x = x.device;
    array workspace = scratch(r, kernels()->solve_workspace(rig_device, &task));
    rig_require(r, kernels()->solve(r->stream, &task, workspace.device));
    end_array(r, "the workspace", &workspace);
    end_input(r, "the factor", &triangle);
    end_input(r, "b", &right);
    return end_output(r, "x", &x);
}

double *run_invert(rig *r, const double *factor)
{
    array triangle = triangles(r, factor, r->matrices.batch);
    array inverse = output(r, elements(r));
    array workspace = scratch(r, kernels()->invert_workspace(rig_device, &r->matrices));
    rig_require(r, kernels()->invert(r->stream, &r->matrices, triangle.device, inverse.device,
                                     workspace.device));
    end_array(r, "the workspace", &workspace);
    end_input(r, "the factor", &triangle);
    return end_output(r, "the inverse", &inverse);
}

double *run_logdet(rig *r, const double *factor)
{
    array triangle = triangles(r, factor, r->matrices.batch);
    array logdet = output(r, r->matrices.batch);
    rig_require(r, kernels()->logdet(r->stream, &r->matrices, triangle.device, logdet.device));
    end_input(r, "the factor", &triangle);
    return end_output(r, "logdet", &logdet);
}

double *run_shift(rig *r, const double *a, double shift)
{
    array shifted =
        input(r, r->matrices.dtype, a, r->matrices.batch * r->matrices.n, r->matrices.n, false);
    rig_require(r, kernels()->shift_diagonal(r->stream, &r->matrices, shifted.device, 1, shift));
    return end_output(r, "a", &shifted);
}
