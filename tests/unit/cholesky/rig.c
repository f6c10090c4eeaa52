#include "tests/unit/cholesky/rig.h"

#include <cblas.h>
#include <inttypes.h>
#include <limits.h>
#include <malloc.h>
#include <omp.h>
#include <stdatomic.h>
#include <stdio.h>

#include "common/element.h"

/* A run of 0xff is NaN, which spreads if it is read. Outputs get a huge number instead, because
 * NaN is sometimes their right value. */
enum { NAN_BYTE = 0xff, HUGE_BYTE = 0x7f, MOST_PRINTED = 60, MOST_STREAMS = 16 };

typedef struct {
    const char *name;
    nd_dtype dtype;
    size_t bytes;
    uint8_t poison;
    void *data;
    uint8_t *sent; /* what an input held, or NULL */
} array;

static nd_device *device;
static const nd_cholesky_kernels *kernels;
static atomic_int complaints;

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

void *zeroed(int64_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (!memory) abort();
    return memory;
}

/* Faulting in fresh pages for every case would take longer than the cases do. */
static void keep_freed_memory(void)
{
    mallopt(M_ARENA_MAX, 1);
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, INT_MAX);
}

void rig_start(int argc, char **argv)
{
    if (argc > 1) cmocka_set_test_filter(argv[1]);
    keep_freed_memory();
    openblas_set_num_threads(1); /* the references run side by side instead */
    const rig none = {.label = "opening the device"};
    rig_require(&none,
                nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &device));
    kernels = nd_cholesky_for(device);
    rig r = rig_open();
    rig_require(&r, kernels->prepare(r.stream));
    rig_close(&r);
}

int rig_stop(void **state)
{
    (void)state;
    device->close(device);
    return 0;
}

rig rig_open(void)
{
    rig r = {.label = "setting up"};
    rig_require(&r, device->open_stream(device, &r.stream));
    return r;
}

void rig_close(rig *r)
{
    rig_require(r, nd_stream_wait(r->stream));
    device->close_stream(r->stream);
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

/* Under a sanitizer an array ends where its data does, so that stray reads are caught too. */
static size_t extent(const array *a)
{
    return a->bytes + (test_small() && a->bytes ? 0 : 4096);
}

static array poisoned(rig *r, const char *name, nd_dtype dtype, int64_t count, uint8_t poison)
{
    array a = {name, dtype, count * nd_dtype_size(dtype), poison};
    rig_require(r, (r->pinned ? device->alloc_pinned : device->alloc)(device, extent(&a), &a.data));
    rig_require(r, nd_stream_fill(r->stream, a.data, poison, extent(&a)));
    return a;
}

static array output(rig *r, const char *name, int64_t count)
{
    return poisoned(r, name, r->matrices.dtype, count, HUGE_BYTE);
}

static array scratch(const rig *r, size_t bytes)
{
    rig on_device = *r;
    on_device.pinned = false;
    return bytes ? poisoned(&on_device, "the workspace", ND_U8, (int64_t)bytes, NAN_BYTE)
                 : (array){0};
}

/* rows of length values each. With one_triangle, they are the rows of square matrices. */
static array input(rig *r, const char *name, const double *values, int64_t rows, int64_t length,
                   bool one_triangle)
{
    array a = poisoned(r, name, r->matrices.dtype, rows * length, NAN_BYTE);
    a.sent = zeroed((int64_t)a.bytes, 1);
    for (int64_t row = 0; length && row < rows; row++) {
        const int64_t diagonal = row % length;
        for (int64_t j = 0, at = row * length; j < length; j++, at++) {
            const bool unread = one_triangle && (r->matrices.upper ? j < diagonal : j > diagonal);
            nd_store_real(a.dtype, a.sent, at, unread ? NAN : values[at]);
        }
    }
    rig_require(r, nd_stream_copy(r->stream, a.data, a.sent, a.bytes));
    return a;
}

static array triangles(rig *r, const char *name, const double *values, int64_t batch)
{
    return input(r, name, values, batch * r->matrices.n, r->matrices.n, true);
}

/* The array's bytes from start on, having checked the guard zone. */
static uint8_t *fetch(rig *r, const array *a, size_t start)
{
    const size_t length = extent(a) - start;
    uint8_t *bytes = zeroed((int64_t)length, 1);
    rig_require(r, nd_stream_copy(r->stream, bytes, (char *)a->data + start, length));
    rig_require(r, nd_stream_wait(r->stream));
    size_t at = a->bytes - start;
    while (at < length && bytes[at] == a->poison)
        at++;
    rig_expect(r, at == length, "byte %zu past the end of %s was written", start + at - a->bytes,
               a->name);
    return bytes;
}

static void release(const rig *r, array *a)
{
    (r->pinned ? device->free_pinned : device->free)(device, a->data);
    free(a->sent);
}

static void end_input(rig *r, array *a)
{
    uint8_t *bytes = fetch(r, a, 0);
    rig_expect(r, !memcmp(bytes, a->sent, a->bytes), "%s was changed", a->name);
    free(bytes);
    release(r, a);
}

static void end_scratch(rig *r, array *a)
{
    if (!a->data) return;
    free(fetch(r, a, a->bytes));
    device->free(device, a->data);
}

static double *end_output(rig *r, array *a)
{
    const int64_t count = (int64_t)(a->bytes / nd_dtype_size(a->dtype));
    uint8_t *bytes = fetch(r, a, 0);
    double *values = zeroed(count, sizeof *values);
    for (int64_t i = 0; i < count; i++)
        values[i] = nd_load_real(a->dtype, bytes, i);
    free(bytes);
    release(r, a);
    return values;
}

static int64_t elements(const rig *r)
{
    return r->matrices.batch * r->matrices.n * r->matrices.n;
}

double *run_factor(rig *r, int options, const double *a, int32_t *info)
{
    const int64_t batch = r->matrices.batch;
    array source = triangles(r, "a", a, batch);
    array factor = options & IN_PLACE ? source : output(r, "the factor", elements(r));
    array verdicts = poisoned(r, "info", ND_I32, batch, HUGE_BYTE);
    const nd_factor_task task = {r->matrices, options & FAST, source.data, factor.data,
                                 verdicts.data};
    array workspace = scratch(r, kernels->factor_workspace(device, &task));
    rig_require(r, kernels->factor(r->stream, &task, workspace.data));

    double *orders = end_output(r, &verdicts);
    for (int64_t i = 0; i < batch; i++)
        info[i] = (int32_t)orders[i];
    free(orders);
    end_scratch(r, &workspace);
    if (!(options & IN_PLACE)) end_input(r, &source);
    return end_output(r, &factor);
}

double *run_solve(rig *r, nd_solve_task task, const double *factor, const double *b)
{
    const int64_t batch = r->matrices.batch, rows = batch * r->matrices.n;
    array triangle = triangles(r, "the factor", factor, task.shared_factor ? 1 : batch);
    array right = input(r, "b", b, rows, task.columns, false);
    array x = output(r, "x", rows * task.columns);
    task.matrices = r->matrices;
    task.factor = triangle.data;
    task.b = right.data;
    task.x = x.data;
    array workspace = scratch(r, kernels->solve_workspace(device, &task));
    rig_require(r, kernels->solve(r->stream, &task, workspace.data));
    end_scratch(r, &workspace);
    end_input(r, &triangle);
    end_input(r, &right);
    return end_output(r, &x);
}

double *run_invert(rig *r, const double *factor)
{
    array triangle = triangles(r, "the factor", factor, r->matrices.batch);
    array inverse = output(r, "the inverse", elements(r));
    array workspace = scratch(r, kernels->invert_workspace(device, &r->matrices));
    rig_require(
        r, kernels->invert(r->stream, &r->matrices, triangle.data, inverse.data, workspace.data));
    end_scratch(r, &workspace);
    end_input(r, &triangle);
    return end_output(r, &inverse);
}

double *run_logdet(rig *r, const double *factor)
{
    array triangle = triangles(r, "the factor", factor, r->matrices.batch);
    array logdet = output(r, "logdet", r->matrices.batch);
    rig_require(r, kernels->logdet(r->stream, &r->matrices, triangle.data, logdet.data));
    end_input(r, &triangle);
    return end_output(r, &logdet);
}

double *run_shift(rig *r, const double *a, double shift)
{
    array shifted = input(r, "a", a, r->matrices.batch * r->matrices.n, r->matrices.n, false);
    rig_require(r, kernels->shift_diagonal(r->stream, &r->matrices, shifted.data, 1, shift));
    return end_output(r, &shifted);
}
