/* Large tensors up and down. GB is 10^9 bytes. */
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

#include "common/parse.h"
#include "tests/bench/transport/bench.h"
#include "tests/support/environment.h"

/* No two words are alike, so a piece in the wrong place shows. */
static uint64_t word_at(int64_t i)
{
    return (uint64_t)(i + 1) * 0x9e3779b97f4a7c15;
}

static numd_tensor patterned(uint64_t bytes)
{
    numd_tensor tensor = {NUMD_I64, 1, {(int64_t)(bytes / sizeof(uint64_t))}};
    must(numd_tensor_alloc(&tensor));
#pragma omp parallel for
    for (int64_t i = 0; i < tensor.shape[0]; i++)
        ((uint64_t *)tensor.data)[i] = word_at(i);
    return tensor;
}

static void verify(const numd_tensor *tensor, uint64_t bytes)
{
    int64_t wrong = 0;
#pragma omp parallel for reduction(+ : wrong)
    for (int64_t i = 0; i < tensor->shape[0]; i++)
        wrong += ((const uint64_t *)tensor->data)[i] != word_at(i);
    if (wrong || tensor->shape[0] != (int64_t)(bytes / sizeof(uint64_t)))
        give_up("the tensor came back changed, in %" PRId64 " words", wrong);
}

static double rate_since(double start, const numd_tensor *tensor)
{
    return 1e-9 * (double)numd_tensor_bytes(tensor) / (nd_now() - start);
}

static double rate_of_put(numd_client *client, const numd_tensor *tensor)
{
    const double start = nd_now();
    must(numd_put(client, "t", tensor));
    return rate_since(start, tensor);
}

/* Into new memory, whose page faults are part of the cost. */
static double rate_of_get(numd_client *client, uint64_t bytes)
{
    numd_tensor copy;
    const double start = nd_now();
    must(numd_get(client, "t", &copy));
    const double rate = rate_since(start, &copy);
    verify(&copy, bytes);
    numd_tensor_free(&copy);
    return rate;
}

void bench_upload(const bench *b)
{
    enum { REPEATS = 7 };
    numd_tensor tensor = patterned(256 * ND_MIB / b->shrink);
    const uint64_t bytes = numd_tensor_bytes(&tensor);
    char target[80];
    snprintf(target, sizeof target, "PUT /v1/buffers/t?dtype=i64&shape=%" PRId64, tensor.shape[0]);
    nd_text head = {0};
    add_http_head(&head, target, "bulk", "application/octet-stream", bytes);
    const int socket = connect_to(b->daemon.port);
    raw_peer *peer = raw_peer_start(bytes, 1);
    numd_client *client = open_client(b, "bulk");
    must(numd_set_connections(client, 1));

    double raw[REPEATS], http[REPEATS], library[REPEATS];
    for (int i = 0; i < REPEATS; i++) {
        double start = nd_now();
        raw_peer_exchange(peer, tensor.data);
        raw[i] = rate_since(start, &tensor);
        start = nd_now();
        send_all(socket, head.data, head.length);
        send_all(socket, tensor.data, bytes);
        await_http_reply(socket);
        http[i] = rate_since(start, &tensor);
        library[i] = rate_of_put(client, &tensor);
    }
    const double peer_rate = quantile(raw, REPEATS, 0.5);
    printf("Upload of %s on one connection, median of %d\n", nd_size_show(bytes).text, REPEATS);
    const char *labels[] = {"raw TCP", "HTTP on a socket", "libnumd"};
    double *rates[] = {raw, http, library};
    for (size_t i = 0; i < ND_COUNT(rates); i++) {
        const double rate = quantile(rates[i], REPEATS, 0.5);
        printf("  %-20s %6.2f GB/s %5.0f%%\n", labels[i], rate, 100 * rate / peer_rate);
    }

    must(numd_delete(client, "t"));
    numd_close(client);
    raw_peer_stop(peer);
    close(socket);
    nd_text_free(&head);
    numd_tensor_free(&tensor);
}

void bench_striping(const bench *b)
{
    enum { REPEATS = 3 };
    static const int connections[] = {4, 8, 12};
    const uint64_t bytes = 2 * ND_GIB / b->shrink;
    numd_tensor tensor = patterned(bytes);
    numd_client *client = open_client(b, "bulk");
    printf("libnumd with %s, GB/s: put and get are medians of %d\n  %11s %8s %8s %9s\n",
           nd_size_show(bytes).text, REPEATS, "connections", "put", "get", "get_into");
    for (size_t c = 0; c < ND_COUNT(connections); c++) {
        must(numd_set_connections(client, connections[c]));
        double up[REPEATS], down[REPEATS];
        for (int i = 0; i < REPEATS; i++) {
            up[i] = rate_of_put(client, &tensor);
            down[i] = rate_of_get(client, bytes);
        }
        const double start = nd_now();
        must(numd_get_into(client, "t", &tensor));
        const double into = rate_since(start, &tensor);
        printf("  %11d %8.2f %8.2f %9.2f\n", connections[c], quantile(up, REPEATS, 0.5),
               quantile(down, REPEATS, 0.5), into);
    }
    must(numd_delete(client, "t"));
    numd_close(client);
    numd_tensor_free(&tensor);
}

typedef struct {
    const test_daemon *daemon;
    double next_look;
    uint64_t peak;
} memory_watch;

/* Not every kernel keeps a high-water mark, so this samples the resident size as well. */
static int watch_memory(void *context, uint64_t done, uint64_t total)
{
    memory_watch *watch = context;
    if (nd_now() < watch->next_look && done < total) return 0;
    watch->next_look = nd_now() + 0.02;
    const uint64_t resident = test_daemon_memory(watch->daemon, "VmRSS");
    watch->peak = ND_MAX(watch->peak, resident);
    return 0;
}

void bench_huge(const bench *b)
{
    const uint64_t bytes = 5 * ND_GIB / b->shrink;
    numd_tensor tensor = patterned(bytes);
    numd_client *client = open_client(b, "bulk");
    const uint64_t before = test_daemon_memory(&b->daemon, "VmRSS");
    memory_watch watch = {.daemon = &b->daemon, .peak = before};
    numd_set_progress(client, watch_memory, &watch);

    const double up = rate_of_put(client, &tensor);
    numd_tensor_free(&tensor);
    const double down = rate_of_get(client, bytes);
    const uint64_t mark = test_daemon_memory(&b->daemon, "VmHWM");
    printf("%s went up at %.2f GB/s and came back intact at %.2f GB/s\n", nd_size_show(bytes).text,
           up, down);
    printf("  the daemon's host memory peaked %s above its %s%s\n",
           nd_size_show(ND_MAX(watch.peak, mark) - before).text, nd_size_show(before).text,
           test_on_cuda() ? "" : " (on the CPU back end, that includes the tensor)");
    must(numd_delete(client, "t"));
    numd_close(client);
}
