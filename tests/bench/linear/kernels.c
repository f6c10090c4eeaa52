/* Times a bf16 linear layer at the kernels' interface.
 *
 *   bench_linear cpu|cuda ROWS OUTPUTS DEPTH ROTATED_BYTES CALLS
 *
 * Prints the median microseconds a call with an NF4 weight in blocks of 64, and with a dense one.
 * So many calls share a wait, and take turns among copies of the weight that fill so many bytes. */
#include <stdio.h>
#include <stdlib.h>

#include "common/clock.h"
#include "kernels/matmul/matmul.h"
#include "tests/support/random.h"

enum { PATTERN = 1 << 20, REPEATS = 9, BLOCK_SHIFT = 6 };

static nd_device *device;
static nd_stream *stream;

static void require(nd_status st)
{
    if (!st.code) return;
    fprintf(stderr, "bench_linear: %s\n", st.message);
    exit(EXIT_FAILURE);
}

/* Kept until the process ends. */
static void *take(size_t bytes)
{
    void *memory;
    require(device->alloc(device, ND_MAX(bytes, 1), &memory));
    return memory;
}

static void *take_random(int64_t count)
{
    static uint16_t values[PATTERN];
    test_random random = {1};
    for (int i = 0; i < PATTERN; i++)
        nd_store_real(ND_BF16, values, i, random_normal(&random));
    uint16_t *memory = take(count * sizeof *memory);
    for (int64_t at = 0; at < count; at += PATTERN)
        require(nd_stream_copy(stream, memory + at, values,
                               ND_MIN(count - at, PATTERN) * sizeof *memory));
    return memory;
}

static nd_quantized quantize(const void *weight, int64_t count)
{
    nd_quantized packed = {ND_NF4, BLOCK_SHIFT, count};
    packed.codes = take(nd_quantized_bytes(&packed));
    packed.absmax = take(nd_quantized_blocks(&packed) * sizeof(float));
    require(nd_quant_for(device)->encode(stream, ND_BF16, weight, &packed, take(sizeof(uint64_t)),
                                         take(ND_QUANT_WORKSPACE)));
    return packed;
}

static int ascending(const void *a, const void *b)
{
    const double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double microseconds_each(const nd_linear_task *tasks, int64_t copies, int64_t calls)
{
    const nd_matmul_kernels *kernels = nd_matmul_for(device);
    void *workspace = take(kernels->linear_workspace(device, tasks));
    double seconds[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        require(nd_stream_wait(stream));
        const double start = nd_now();
        for (int64_t call = 0; call < calls; call++)
            require(kernels->linear(stream, &tasks[call % copies], workspace));
        require(nd_stream_wait(stream));
        seconds[i] = nd_now() - start;
    }
    qsort(seconds, REPEATS, sizeof *seconds, ascending);
    return 1e6 * seconds[REPEATS / 2] / (double)calls;
}

static double time_layer(nd_linear_task layer, bool packs, int64_t rotated_bytes, int64_t calls)
{
    const int64_t count = layer.outputs * layer.depth;
    const int64_t copies = nd_ceil_div(rotated_bytes, packs ? nd_ceil_div(count, 2) : 2 * count);
    const void *weight = packs ? take_random(count) : NULL;
    nd_linear_task *tasks = calloc(copies, sizeof *tasks);
    if (!tasks) require(nd_no_host_memory());
    for (int64_t i = 0; i < copies; i++) {
        tasks[i] = layer;
        if (packs)
            tasks[i].packed = quantize(weight, count);
        else
            tasks[i].dense = take_random(count);
    }
    const double each = microseconds_each(tasks, copies, calls);
    free(tasks);
    return each;
}

int main(int argc, char **argv)
{
    enum { ROWS, OUTPUTS, DEPTH, ROTATED_BYTES, CALLS, SIZES };
    int64_t sizes[SIZES];
    for (int i = 0; i < SIZES; i++)
        if (argc != SIZES + 2 || (sizes[i] = strtoll(argv[i + 2], NULL, 10)) < 1)
            require(nd_fail(ND_BAD_ARGUMENT, "give a back end and five sizes above 0"));
    require(nd_device_open(strcmp(argv[1], "cuda") ? ND_BACKEND_CPU : ND_BACKEND_CUDA, 0, &device));
    require(device->open_stream(device, &stream));
    const nd_linear_task layer = {sizes[ROWS],
                                  sizes[OUTPUTS],
                                  sizes[DEPTH],
                                  ND_BF16,
                                  take_random(sizes[ROWS] * sizes[DEPTH]),
                                  .y = take(sizes[ROWS] * sizes[OUTPUTS] * sizeof(uint16_t))};
    printf("%.1f\n", time_layer(layer, true, sizes[ROTATED_BYTES], sizes[CALLS]));
    printf("%.1f\n", time_layer(layer, false, sizes[ROTATED_BYTES], sizes[CALLS]));
    return 0;
}
