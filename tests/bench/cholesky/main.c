/* bench_cholesky: the CUDA factorization beside cuSOLVER's best route, in the same run. */
#include <ctype.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "kernels/common/gemm.h"
#include "tests/bench/cholesky/plot.h"
#include "tests/support/random.h"

static const char usage[] =
    "usage: bench_cholesky [--plot FILE.svg] [WORD]...\n"
    "  f32, f64, lower, upper   hold for the words after them\n"
    "  BATCHxN                  compares one shape\n"
    "  standard                 the fifteen standard shapes, and their plot; the default\n"
    "  neighbours               those with n one less and one more, against each itself\n"
    "  drawn, drawn=SEED        twenty shapes at random, with n from 130 to 20,000\n"
    "  waits=BATCHxN            how long another stream's calls take while that shape is factored\n"
    "  portable                 from here on, the kernels that cards other than Hopper use\n";

static const char *const standard_shapes[] = {
    "4096x32", "1024x64", "256x128", "64x256", "16x512", "640x512", "4x1024", "60x1024",
    "2x2048",  "8x2048",  "1x4096",  "2x4096", "1x8192", "1x16384", "1x32768"};

typedef struct {
    nd_stream *stream;
    peer_solver peer;
    nd_matrices matrices;
    const char *plot_path;
    bool ran_any;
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

/* Arithmetic counts n^3 / 3 operations a matrix. */
static void print_row(const char *shape, const nd_matrices *matrices, const comparison *c)
{
    const double operations = (double)matrices->batch * pow((double)matrices->n, 3) / 3;
    printf("%-3s %-5s %9s %9.1f %7.2f %8.1e %9.1f %8.1e %9.1f %8.1e %-9s %5.2f %5.2f\n",
           nd_dtype_name(matrices->dtype), matrices->upper ? "upper" : "lower", shape,
           1e6 * c->ours.seconds, 1e-12 * operations / c->ours.seconds, c->ours.residual,
           1e6 * c->fast.seconds, c->fast.residual, 1e6 * c->peer.seconds, c->peer.residual,
           peer_route_name(c->route), c->peer.seconds / c->ours.seconds,
           c->peer.seconds / c->fast.seconds);
    fflush(stdout);
}

static nd_status check_residual(const benchmark *bench, const char *shape, double residual)
{
    if (residual <= (bench->matrices.dtype == ND_F32 ? 2e-6 : 5e-15)) return nd_ok();
    return nd_fail(ND_INTERNAL, "the residual for %s is above what numd promises", shape);
}

static nd_status run_shape(benchmark *bench, const char *shape, comparison *out)
{
    ND_TRY(parse_shape(shape, &bench->matrices));
    ND_TRY(compare(bench->stream, &bench->peer, &bench->matrices, out));
    print_row(shape, &bench->matrices, out);
    bench->ran_any = true;
    if (!(out->fast.residual <= 1e-3))
        return nd_fail(ND_INTERNAL, "the fast residual for %s is above 1e-3", shape);
    return check_residual(bench, shape, out->ours.residual);
}

static nd_status run_standard(benchmark *bench)
{
    enum { COUNT = ND_COUNT(standard_shapes) };
    comparison results[COUNT];
    double full = 1, fast = 1, peer = 1;
    for (size_t i = 0; i < COUNT; i++) {
        ND_TRY(run_shape(bench, standard_shapes[i], &results[i]));
        full *= pow(results[i].ours.seconds, 1.0 / COUNT);
        fast *= pow(results[i].fast.seconds, 1.0 / COUNT);
        peer *= pow(results[i].peer.seconds, 1.0 / COUNT);
    }
    printf("%-19s %9.1f %26.1f %18.1f %24.2f %5.2f\n", "geometric mean", 1e6 * full, 1e6 * fast,
           1e6 * peer, peer / full, peer / fast);
    if (!bench->plot_path) return nd_ok();
    return plot_ratios(bench->plot_path, bench->stream->device->name, standard_shapes, results,
                       COUNT);
}

static nd_status run_neighbours(benchmark *bench)
{
    for (size_t i = 0; i < ND_COUNT(standard_shapes); i++) {
        result found[3];
        for (int j = 0; j < 3; j++) {
            ND_TRY(parse_shape(standard_shapes[i], &bench->matrices));
            bench->matrices.n += j - 1;
            ND_TRY(time_alone(bench->stream, &bench->peer, &bench->matrices, &found[j]));
            ND_TRY(check_residual(bench, standard_shapes[i], found[j].residual));
        }
        printf("%19s %9.1f   n - 1: %.2f times that, n + 1: %.2f\n", standard_shapes[i],
               1e6 * found[1].seconds, found[0].seconds / found[1].seconds,
               found[2].seconds / found[1].seconds);
        fflush(stdout);
    }
    bench->ran_any = true;
    return nd_ok();
}

static int64_t draw_log_uniform(test_random *random, double least, double most)
{
    return llround(least * pow(most / least, random_uniform(random)));
}

/* A batch has at most 2^27 elements, or else one matrix. */
static nd_status run_drawn(benchmark *bench, uint64_t seed)
{
    enum { COUNT = 20 };
    test_random random = {seed};
    double mean = 1, least = INFINITY;
    for (int i = 0; i < COUNT; i++) {
        const int64_t n = draw_log_uniform(&random, 130, 20000);
        const int64_t batch = draw_log_uniform(&random, 1, fmax(0x1p27 / (double)(n * n), 1));
        char shape[48];
        snprintf(shape, sizeof shape, "%" PRId64 "x%" PRId64, batch, n);
        comparison found;
        ND_TRY(run_shape(bench, shape, &found));
        const double ratio = found.peer.seconds / found.ours.seconds;
        mean *= pow(ratio, 1.0 / COUNT);
        least = fmin(least, ratio);
    }
    printf("cuSOLVER / full: geometric mean %.2f, least %.2f\n", mean, least);
    return nd_ok();
}

static nd_status run_waits(benchmark *bench, const char *shape)
{
    ND_TRY(parse_shape(shape, &bench->matrices));
    double longest;
    ND_TRY(time_beside(bench->stream, &bench->peer, &bench->matrices, &longest));
    printf("%-3s %15s   the longest call beside it took %.0f us\n",
           nd_dtype_name(bench->matrices.dtype), shape, 1e6 * longest);
    bench->ran_any = true;
    return nd_ok();
}

/* Returns what follows the prefix, or NULL if the word does not start with it. */
static const char *after(const char *word, const char *prefix)
{
    return strncmp(word, prefix, strlen(prefix)) == 0 ? word + strlen(prefix) : NULL;
}

static nd_status run_argument(benchmark *bench, const char *word)
{
    if (isdigit((unsigned char)word[0])) return run_shape(bench, word, &(comparison){0});
    if (strcmp(word, "standard") == 0) return run_standard(bench);
    if (strcmp(word, "neighbours") == 0) return run_neighbours(bench);
    if (strcmp(word, "drawn") == 0) return run_drawn(bench, 1);
    const char *value;
    if ((value = after(word, "drawn="))) {
        char *rest;
        const uint64_t seed = strtoull(value, &rest, 10);
        if (rest != value && !*rest) return run_drawn(bench, seed);
        return nd_fail(ND_BAD_ARGUMENT, "the seed '%s' is not a whole number", value);
    }
    if ((value = after(word, "waits="))) return run_waits(bench, value);
    if (strcmp(word, "portable") == 0) {
        bench->stream->device->capability = 80;
        puts("From here on, numd uses the kernels of other cards.");
        return nd_ok();
    }
    if (strcmp(word, "lower") == 0 || strcmp(word, "upper") == 0)
        bench->matrices.upper = word[0] == 'u';
    else if (strcmp(word, "f32") == 0 || strcmp(word, "f64") == 0)
        return nd_dtype_parse(word, &bench->matrices.dtype);
    else
        return nd_fail(ND_BAD_ARGUMENT, "'%s' is not a word that --help lists", word);
    return nd_ok();
}

static nd_status run_all(benchmark *bench, int argc, char **argv)
{
    ND_TRY(nd_gemm_warm_up(bench->stream, ND_GEMM_SUBTRACT));
    ND_TRY(peer_open(bench->stream, &bench->peer));
    printf("%s, microseconds; the last two columns are cuSOLVER's time over ours\n"
           "%19s %9s %7s %8s %9s %8s %9s %8s %-9s %5s %5s\n",
           bench->stream->device->name, "batch x n", "full", "TFLOP/s", "residual", "fast",
           "residual", "cuSOLVER", "residual", "method", "full", "fast");
    const bool plots = argc > 2 && strcmp(argv[1], "--plot") == 0;
    if (plots) bench->plot_path = argv[2];
    for (int i = plots ? 3 : 1; i < argc; i++)
        ND_TRY(run_argument(bench, argv[i]));
    return bench->ran_any ? nd_ok() : run_standard(bench);
}

int main(int argc, char **argv)
{
    if (argc > 1 && (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0)) {
        fputs(usage, stdout);
        return 0;
    }
    if (argc == 2 && strcmp(argv[1], "--plot") == 0) {
        fputs("bench_cholesky: --plot needs the name of a file\n", stderr);
        return 1;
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
