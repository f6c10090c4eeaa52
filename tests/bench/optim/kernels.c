/* Times optimizer steps at the kernels' interface, beside a copy on the same device.
 *
 *   NUMD_TEST_BACKEND=cuda bench_optim [MODEL [PART OF A CASE'S NAME]]
 *
 * GB/s counts each array once for each pass that must read or write it. */
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "common/element.h"
#include "kernels/optim/first_order/first_order.h"
#include "tests/support/environment.h"
#include "tests/support/random.h"

enum { MOST_TENSORS = 300, PATTERN = 1 << 20, WARM_UPS = 2, REPEATS = 9, ALIGNMENT = 256 };
enum { STEPS_BEFORE = 1000 }; /* the first steps round 8-bit state more simply */

typedef struct {
    const char *name;
    int64_t layers, width, vocabulary; /* without layers, it is one square matrix */
} model;

static const model models[] = {
    {"gpt2-medium", 24, 1024, 50257}, {"distilgpt2", 6, 768, 50257}, {"matrix", 0, 16384}};

typedef struct {
    const char *name;
    nd_algorithm algorithm;
    nd_dtype dtype;
    nd_state_kind kind;
    bool check, master;
    bool wide; /* some gradients in each block are far smaller than the rest */
} bench_case;

static const bench_case cases[] = {
    {"adamw f32 fp32", ND_ADAMW, ND_F32, ND_STATE_FP32},
    {"adamw f32 fp32 check", ND_ADAMW, ND_F32, ND_STATE_FP32, .check = true},
    {"adamw bf16 fp32", ND_ADAMW, ND_BF16, ND_STATE_FP32},
    {"adamw bf16 fp32 master check", ND_ADAMW, ND_BF16, ND_STATE_FP32, true, true},
    {"adamw f32 blockwise8", ND_ADAMW, ND_F32, ND_STATE_BLOCKWISE8},
    {"adamw f32 blockwise8 wide", ND_ADAMW, ND_F32, ND_STATE_BLOCKWISE8, .wide = true},
    {"adamw bf16 blockwise8", ND_ADAMW, ND_BF16, ND_STATE_BLOCKWISE8},
    {"adamw f32 static8", ND_ADAMW, ND_F32, ND_STATE_STATIC8},
    {"lamb f32 fp32", ND_LAMB, ND_F32, ND_STATE_FP32},
    {"lion f32 blockwise8", ND_LION, ND_F32, ND_STATE_BLOCKWISE8},
};

static nd_device *device;
static nd_stream *stream;

static void require(nd_status st)
{
    if (!st.code) return;
    fprintf(stderr, "bench_optim: %s\n", st.message);
    exit(EXIT_FAILURE);
}

static size_t list_sizes(const model *m, int64_t *sizes)
{
    const int64_t w = m->width, positions = 1024;
    const int64_t ends[] = {m->vocabulary * w, positions * w, w, w};
    const int64_t layer[] = {w, w, 3 * w * w, 3 * w, w * w,     w,
                             w, w, 4 * w * w, 4 * w, 4 * w * w, w};
    sizes[0] = w * w;
    if (!m->layers) return 1;
    memcpy(sizes, ends, sizeof ends);
    for (int i = 0; i < m->layers; i++)
        memcpy(sizes + ND_COUNT(ends) + i * ND_COUNT(layer), layer, sizeof layer);
    return ND_COUNT(ends) + m->layers * ND_COUNT(layer);
}

/* All of a case's arrays are cut from one allocation. */
typedef struct {
    char *base;
    size_t used;
    void *pattern; /* PATTERN random values of the case's dtype, on the device */
} arena;

static void *take(arena *a, size_t bytes)
{
    void *memory = a->base + a->used;
    a->used += nd_round_up((int64_t)bytes, ALIGNMENT);
    require(nd_stream_fill(stream, memory, 0, bytes));
    return memory;
}

static void *take_random(arena *a, nd_dtype dtype, int64_t count)
{
    const size_t size = nd_dtype_size(dtype);
    char *memory = take(a, count * size);
    for (int64_t at = 0; at < count; at += PATTERN)
        require(nd_stream_copy(stream, memory + at * size, a->pattern,
                               ND_MIN(count - at, PATTERN) * size));
    return memory;
}

static void draw_pattern(arena *a, const bench_case *c)
{
    static float values[PATTERN];
    test_random random = {1};
    for (int i = 0; i < PATTERN; i++) {
        const double x = random_normal(&random);
        nd_store_real(c->dtype, values, i, 0.02 * (c->wide ? x * x * x : x + copysign(0.5, x)));
    }
    a->pattern = take(a, sizeof values);
    require(nd_stream_copy(stream, a->pattern, values, sizeof values));
}

static nd_step_tensor make_tensor(arena *a, const bench_case *c, const nd_first_order_hyper *hyper,
                                  int64_t count)
{
    enum { LEAST_FOR_CODES = 4096 };
    nd_step_tensor t = {.count = count,
                        .step = STEPS_BEFORE,
                        .hyper = hyper,
                        .dtype = c->dtype,
                        .grad_dtype = c->dtype,
                        .kind = count < LEAST_FOR_CODES ? ND_STATE_FP32 : c->kind};
    t.param = take_random(a, c->dtype, count);
    t.grad = take_random(a, c->dtype, count);
    if (c->master) t.master = take(a, count * sizeof(float));
    for (int i = 0; nd_state_arrays_in_use(c->algorithm, hyper) >> i; i++) {
        t.arrays[i] = take(a, count * (t.kind == ND_STATE_FP32 ? sizeof(float) : 1));
        t.arrays[ND_SCALES + i] = take(a, nd_ceil_div(count, ND_STATE_BLOCK) * sizeof(float));
    }
    return t;
}

static double traffic(const bench_case *c, const nd_step_tensor *t)
{
    const size_t grad = nd_dtype_size(t->grad_dtype);
    size_t kept = nd_dtype_size(t->dtype) + (t->master ? sizeof(float) : 0);
    for (int i = 0; i < ND_MAX_STATE_ARRAYS && t->arrays[i]; i++)
        kept += t->kind == ND_STATE_FP32 ? sizeof(float) : 1;
    const nd_first_order_hyper *hyper = t->hyper;
    const bool has_dry_run = t->kind == ND_STATE_STATIC8 || hyper->max_unorm > 0;
    return (double)t->count *
           (double)(grad * (1 + c->check + has_dry_run) + kept * (2 + has_dry_run));
}

static int ascending(const void *a, const void *b)
{
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void report(const char *name, double *seconds, double bytes)
{
    qsort(seconds + WARM_UPS, REPEATS, sizeof *seconds, ascending);
    const double median = seconds[WARM_UPS + REPEATS / 2];
    printf("  %-30s %9.3f ms %7.0f GB/s\n", name, median * 1e3, bytes / median * 1e-9);
}

static void time_copy(char *memory, size_t bytes)
{
    enum { COPIES = 4 }; /* that share a wait */
    double seconds[WARM_UPS + REPEATS];
    require(nd_stream_fill(stream, memory, 1, bytes));
    for (size_t i = 0; i < ND_COUNT(seconds); i++) {
        const double start = nd_now();
        for (int k = 0; k < COPIES; k++)
            require(nd_stream_copy(stream, memory + bytes, memory, bytes));
        require(nd_stream_wait(stream));
        seconds[i] = (nd_now() - start) / COPIES;
    }
    report("copy", seconds, 2.0 * (double)bytes);
}

static void time_case(const bench_case *c, arena a, const int64_t *sizes, size_t count)
{
    const nd_first_order_hyper hyper = {.lr = 1e-3,
                                        .betas = {0.9, 0.999},
                                        .eps = 1e-8,
                                        .weight_decay = 0.01,
                                        .decoupled_weight_decay = c->algorithm == ND_ADAMW,
                                        .max_unorm = c->algorithm == ND_LAMB,
                                        .percentile_clipping = 100};
    static nd_step_tensor tensors[MOST_TENSORS];
    double bytes = 0, seconds[WARM_UPS + REPEATS];
    draw_pattern(&a, c);
    for (size_t i = 0; i < count; i++) {
        tensors[i] = make_tensor(&a, c, &hyper, sizes[i]);
        bytes += traffic(c, &tensors[i]);
    }
    const nd_step_task task = {
        c->algorithm,    tensors,           count,
        .grad_scale = 1, .check = c->check, .verdict = take(&a, sizeof(nd_step_verdict))};
    void *workspace = take(&a, nd_first_order_for(device)->workspace(device, &task));
    for (size_t i = 0; i < ND_COUNT(seconds); i++) {
        for (size_t k = 0; k < count; k++)
            tensors[k].step++;
        nd_step_verdict verdict;
        const double start = nd_now();
        require(nd_first_order_for(device)->step(stream, &task, workspace));
        require(nd_stream_wait(stream));
        seconds[i] = nd_now() - start;
        require(nd_stream_copy(stream, &verdict, task.verdict, sizeof verdict));
        require(nd_stream_wait(stream));
        if (c->check && verdict.refused) require(nd_fail(ND_INTERNAL, "the step was refused"));
    }
    report(c->name, seconds, bytes);
}

static void time_model(const model *m, const char *wanted)
{
    enum { MOST_BYTES_AN_ELEMENT = 17 };
    int64_t sizes[MOST_TENSORS], elements = 0;
    const size_t count = list_sizes(m, sizes);
    for (size_t i = 0; i < count; i++)
        elements += sizes[i];
    printf("%s on %s: %zu tensors, %.0fM elements\n", m->name, device->name, count,
           (double)elements * 1e-6);
    void *memory;
    require(device->alloc(device, elements * MOST_BYTES_AN_ELEMENT, &memory));
    time_copy(memory, elements * sizeof(double));
    for (size_t i = 0; i < ND_COUNT(cases); i++)
        if (strstr(cases[i].name, wanted)) time_case(&cases[i], (arena){memory}, sizes, count);
    device->free(device, memory);
}

int main(int argc, char **argv)
{
    const char *name = argc > 1 ? argv[1] : test_on_cuda() ? "gpt2-medium" : "distilgpt2";
    const model *m = models;
    while (strcmp(m->name, name))
        if (++m == models + ND_COUNT(models))
            require(nd_fail(ND_BAD_ARGUMENT, "the models are gpt2-medium, distilgpt2 and matrix"));
    require(nd_device_open(test_on_cuda() ? ND_BACKEND_CUDA : ND_BACKEND_CPU, 0, &device));
    require(device->open_stream(device, &stream));
    time_model(m, argc > 2 ? argv[2] : "");
    device->close_stream(stream);
    device->close(device);
    return 0;
}
