/* Measures numd's transport on loopback, beside plain sockets in the same run. */
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "common/parse.h"
#include "tests/bench/transport/bench.h"
#include "tests/support/environment.h"

static const struct {
    const char *name;
    void (*run)(const bench *b);
    const char *help;
} sections[] = {
    {"latency", bench_latency, "a 4x4 factorization's round trip, beside a raw echo"},
    /* Before the other large transfers, which would raise the peak that it starts from. */
    {"huge", bench_huge, "5 GiB up and back, and the daemon's host memory"},
    {"upload", bench_upload, "one connection's upload, beside a raw socket"},
    {"striping", bench_striping, "2 GiB through libnumd, by the number of connections"},
    {"isolation", bench_isolation, "small calls beside a busy client and a stalled one"},
};

void give_up(const char *format, ...)
{
    va_list values;
    va_start(values, format);
    vfprintf(stderr, format, values);
    va_end(values);
    fputc('\n', stderr);
    exit(EXIT_FAILURE);
}

numd_client *open_client(const bench *b, const char *name)
{
    numd_client *client;
    must(numd_open(b->daemon.url, name, "", &client));
    numd_set_staging(client, false); /* It is the wire that is measured. */
    return client;
}

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

double quantile(double *values, size_t count, double fraction)
{
    qsort(values, count, sizeof *values, ascending);
    const size_t at = (size_t)(fraction * (double)count);
    return values[ND_MIN(at, count - 1)];
}

static _Noreturn void explain_usage(void)
{
    fputs("Usage: [NUMD_TEST_BACKEND=cuda] bench_transport [--shrink N] [--order N] [SECTION...]\n"
          "  --shrink N  divide the large tensors' sizes by N\n"
          "  --order N   of the busy client's matrix (16384 on CUDA, else 2048)\n"
          "Sections, all of them by default:\n",
          stderr);
    for (size_t i = 0; i < ND_COUNT(sections); i++)
        fprintf(stderr, "  %-11s %s\n", sections[i].name, sections[i].help);
    exit(2);
}

/* Returns a bit for each section that is named. */
static unsigned read_arguments(char **words, bench *b)
{
    unsigned chosen = 0;
    for (; *words; words++) {
        int64_t *number = !strcmp(*words, "--shrink")  ? &b->shrink
                          : !strcmp(*words, "--order") ? &b->order
                                                       : NULL;
        if (number) {
            words++;
            if (!*words || nd_parse_integer(*words, number).code || *number < 1) explain_usage();
            continue;
        }
        size_t i = 0;
        while (strcmp(*words, sections[i].name))
            if (++i == ND_COUNT(sections)) explain_usage();
        chosen |= 1u << i;
    }
    return chosen;
}

int main(int argc, char **argv)
{
    (void)argc;
    bench b = {.shrink = 1, .order = test_on_cuda() ? 16384 : 2048};
    const unsigned chosen = read_arguments(argv + 1, &b);
    nd_status st = test_daemon_start(&b.daemon, NULL);
    if (st.code) give_up("%s", st.message);

    setvbuf(stdout, NULL, _IOLBF, 0);
    printf("numd on the %s back end\n", test_backend());
    for (size_t i = 0; i < ND_COUNT(sections); i++) {
        if (chosen && !(chosen >> i & 1)) continue;
        putchar('\n');
        sections[i].run(&b);
    }
    st = test_daemon_stop(&b.daemon);
    if (st.code) give_up("%s", st.message);
    return 0;
}
