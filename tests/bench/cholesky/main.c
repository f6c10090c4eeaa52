/* bench_cholesky: the CUDA factorization beside cuSOLVER's best route, in the same run. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tests/bench/cholesky/measure.h"

static const char usage[] =
    "usage: bench_cholesky [f32 | f64 | lower | upper | BATCHxN]...\n"
    "A dtype or triangle holds for the shapes after it. With no shape, a standard list runs.\n";

static const char *const standard_shapes[] = {
    "100000x6", "20000x17", "4096x32", "4096x50", "1024x64", "256x128",
    "64x256",   "16x512",   "640x512", "4x1024",  "60x1024", "2x2048",
    "8x2048",   "1x4096",   "2x4096",  "1x8192",  "1x16384", "1x32768"};

typedef struct {
    nd_stream *stream;
    peer_solver peer;
    nd_matrices matrices;
    int shapes;
    double log_ratios;
} benchmark;

static nd_status parse_shape(const char *text, nd_matrices *matrices)
{
    char *rest;
    const int64_t batch = strtoll(text, &rest, 10);
    const int64_t n = *rest == 'x' ? strtoll(rest + 1, &rest, 10) : 0;
    if (*rest || batch < 1 || n < 1)
        return nd_fail(ND_BAD_ARGUMENT, "'%s' is not a shape such as 4096x32", text);
    if (batch > INT32_MAX / n / n)
        return nd_fail(ND_TOO_LARGE, "%s has 2^31 elements or more", text);
    matrices->batch = batch;
    matrices->n = n;
    return nd_ok();
}

/* Bandwidth counts each matrix read and written whole, and arithmetic n^3 / 3 operations. */
static void print_row(const char *shape, const nd_matrices *matrices, const comparison *c)
{
    const double n = (double)matrices->n, rate = (double)matrices->batch * n * n / c->ours.seconds;
    printf("%-5s %-5s %10s %10.1f %6.0f %7.2f %10.1f %-9s %6.2f %9.1e %9.1e\n",
           nd_dtype_name(matrices->dtype), matrices->upper ? "upper" : "lower", shape,
           1e6 * c->ours.seconds, 2e-9 * rate * (double)nd_dtype_size(matrices->dtype),
           1e-12 * rate * n / 3, 1e6 * c->peer.seconds, peer_route_name(c->route),
           c->peer.seconds / c->ours.seconds, c->ours.residual, c->peer.residual);
    fflush(stdout);
}

static nd_status run_shape(benchmark *bench, const char *shape)
{
    comparison c;
    ND_TRY(parse_shape(shape, &bench->matrices));
    ND_TRY(compare(bench->stream, &bench->peer, &bench->matrices, &c));
    print_row(shape, &bench->matrices, &c);
    bench->shapes++;
    bench->log_ratios += log(c.peer.seconds / c.ours.seconds);
    if (c.ours.residual <= (bench->matrices.dtype == ND_F32 ? 2e-6 : 5e-15)) return nd_ok();
    return nd_fail(ND_INTERNAL, "the residual for %s is above what numd promises", shape);
}

static nd_status run_argument(benchmark *bench, const char *word)
{
    if (isdigit((unsigned char)word[0])) return run_shape(bench, word);
    if (strcmp(word, "lower") == 0 || strcmp(word, "upper") == 0)
        bench->matrices.upper = word[0] == 'u';
    else if (strcmp(word, "f32") == 0 || strcmp(word, "f64") == 0)
        return nd_dtype_parse(word, &bench->matrices.dtype);
    else
        return nd_fail(ND_BAD_ARGUMENT, "'%s' is not a dtype, triangle or shape; see --help", word);
    return nd_ok();
}

static nd_status run_all(benchmark *bench, int argc, char **argv)
{
    ND_TRY(nd_cholesky_cuda.prepare(bench->stream));
    ND_TRY(peer_open(bench->stream, &bench->peer));
    printf("%s\n%-11s %10s %10s %6s %7s %10s %-9s %6s %9s %9s\n", bench->stream->device->name, "",
           "batch x n", "numd us", "GB/s", "TFLOP/s", "cuSOLVER", "route", "ratio", "residual",
           "cuSOLVER");
    for (int i = 1; i < argc; i++)
        ND_TRY(run_argument(bench, argv[i]));
    if (bench->shapes == 0) {
        for (size_t i = 0; i < ND_COUNT(standard_shapes); i++)
            ND_TRY(run_shape(bench, standard_shapes[i]));
    }
    printf("geometric mean of the ratios: %.2f\n", exp(bench->log_ratios / bench->shapes));
    return nd_ok();
}

int main(int argc, char **argv)
{
    if (argc > 1 && strcmp(argv[1], "--help") == 0) {
        fputs(usage, stdout);
        return 0;
    }
    nd_device *device = NULL;
    benchmark bench = {.matrices.dtype = ND_F32};
    nd_status st = nd_device_open(ND_BACKEND_CUDA, 0, &device);
    if (!st.code) st = device->open_stream(device, &bench.stream);
    if (!st.code) st = run_all(&bench, argc, argv);

    peer_close(&bench.peer);
    if (bench.stream) device->close_stream(bench.stream);
    if (device) device->close(device);
    if (st.code) fprintf(stderr, "bench_cholesky: %s\n", st.message);
    return st.code ? 1 : 0;
}
