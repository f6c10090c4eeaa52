/* Round trips of a small call: on an idle daemon, and beside clients that could hold it up. */
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/transport/bench.h"

enum { WARM_UP = 200, MOST_SAMPLES = 100000, MOST_FACTORIZATIONS = 4096 };

static double small_matrix[] = {4, 1, 0, 0, 1, 4, 1, 0, 0, 1, 4, 1, 0, 0, 1, 4};

static void print_heading(const char *title)
{
    printf("%-44s %10s %10s %10s %8s\n", title, "median", "p99", "max", "calls");
}

static void time_round_trips(const char *label, double seconds, void (*trip)(void *), void *context)
{
    static double samples[MOST_SAMPLES];
    const double warm = nd_now() + seconds / 4;
    for (int i = 0; i < WARM_UP && nd_now() < warm; i++)
        trip(context);
    size_t count = 0;
    const double end = nd_now() + seconds;
    do {
        const double start = nd_now();
        trip(context);
        samples[count++] = 1e6 * (nd_now() - start);
    } while (count < MOST_SAMPLES && nd_now() < end);
    const double median = quantile(samples, count, 0.5), p99 = quantile(samples, count, 0.99);
    printf("  %-42s %10.1f %10.1f %10.1f %8zu\n", label, median, p99, samples[count - 1], count);
}

/* A 4x4 factorization, ready to send on a kept connection. */
typedef struct {
    int socket;
    nd_text request;
    size_t reply_length;
    raw_peer *peer;
} small_call;

static small_call prepare(const bench *b, const char *type, const void *body, size_t length)
{
    small_call call = {connect_to(b->daemon.port)};
    add_http_head(&call.request, "POST /v1/ops/cholesky", "small", type, length);
    nd_text_append(&call.request, body, length);
    return call;
}

static small_call prepare_json(const bench *b)
{
    const char *body = "{\"a\": [[4, 1, 0, 0], [1, 4, 1, 0], [0, 1, 4, 1], [0, 0, 1, 4]]}";
    return prepare(b, "application/json", body, strlen(body));
}

static small_call prepare_npy(const bench *b)
{
    char body[128 + sizeof small_matrix] = "\x93NUMPY\1\0\x76";
    snprintf(body + 10, 119, "%-117s\n",
             "{'descr': '<f8', 'fortran_order': False, 'shape': (4, 4)}");
    memcpy(body + 128, small_matrix, sizeof small_matrix);
    return prepare(b, "application/x-npy", body, sizeof body);
}

static void release(small_call *call)
{
    close(call->socket);
    nd_text_free(&call->request);
}

static void trip_by_socket(void *context)
{
    small_call *call = context;
    send_all(call->socket, call->request.data, call->request.length);
    call->reply_length = await_http_reply(call->socket);
}

static void trip_to_peer(void *context)
{
    const small_call *call = context;
    raw_peer_exchange(call->peer, call->request.data);
}

static void trip_by_library(void *client)
{
    numd_tensor factor;
    must(numd_cholesky(client, &(numd_tensor){NUMD_F64, 2, {4, 4}, small_matrix}, &factor));
    if (*(double *)factor.data != 2) give_up("the factor is wrong");
    numd_tensor_free(&factor);
}

void bench_latency(const bench *b)
{
    const double seconds = 0.3;
    small_call json = prepare_json(b), npy = prepare_npy(b);
    numd_client *client = open_client(b, "small");
    print_heading("Round trip of a 4x4 factorization, us");
    time_round_trips("JSON on a socket", seconds, trip_by_socket, &json);
    time_round_trips(".npy on a socket", seconds, trip_by_socket, &npy);
    time_round_trips("libnumd", seconds, trip_by_library, client);

    json.peer = raw_peer_start(json.request.length, json.reply_length);
    time_round_trips("raw echo of as many bytes as JSON", seconds, trip_to_peer, &json);
    raw_peer_stop(json.peer);
    numd_close(client);
    release(&json);
    release(&npy);
}

typedef struct {
    numd_call *call;
    atomic_bool stop;
    double seconds[MOST_FACTORIZATIONS];
    size_t count;
} busy_client;

static void *keep_factoring(void *argument)
{
    busy_client *busy = argument;
    do {
        const double start = nd_now();
        must(numd_call_run(busy->call));
        if (busy->count < MOST_FACTORIZATIONS) busy->seconds[busy->count++] = nd_now() - start;
    } while (!busy->stop);
    return NULL;
}

/* Stores a matrix that a dominant diagonal makes positive definite, and factors it once. */
static numd_call *prepare_large_call(numd_client *client, int64_t n)
{
    numd_tensor matrix = {NUMD_F32, 2, {n, n}};
    must(numd_tensor_alloc(&matrix));
#pragma omp parallel for
    for (int64_t row = 0; row < n; row++)
        for (int64_t column = 0; column < n; column++)
            ((float *)matrix.data)[row * n + column] = row == column ? (float)n : 0.5f;
    must(numd_put(client, "a", &matrix));
    numd_tensor_free(&matrix);

    numd_call *call;
    must(numd_call_new(client, "cholesky", &call));
    numd_call_buffer(call, "a", "a");
    numd_call_store(call, "factor", "factor");
    must(numd_call_run(call));
    return call;
}

/* Returns a socket that has sent part of a body. */
static int stall_an_upload(const bench *b)
{
    static char part[5 * ND_MIB];
    nd_text head = {0};
    add_http_head(&head, "PUT /v1/buffers/t?dtype=u8&shape=67108864", "stalled",
                  "application/octet-stream", 64 * ND_MIB);
    const int socket = connect_to(b->daemon.port);
    send_all(socket, head.data, head.length);
    send_all(socket, part, sizeof part);
    nd_text_free(&head);
    return socket;
}

void bench_isolation(const bench *b)
{
    numd_client *client = open_client(b, "busy");
    busy_client busy = {prepare_large_call(client, b->order)};
    small_call json = prepare_json(b);
    print_heading("A third client's 4x4 factorization, us");
    time_round_trips("alone", 0.5, trip_by_socket, &json);

    const int stalled = stall_an_upload(b);
    time_round_trips("beside a stalled upload", 0.3, trip_by_socket, &json);
    pthread_t thread;
    if (pthread_create(&thread, NULL, keep_factoring, &busy)) give_up("cannot start a thread");
    time_round_trips("beside that and large factorizations", 1.5, trip_by_socket, &json);
    busy.stop = true;
    pthread_join(thread, NULL);
    printf("  meanwhile %zu factorizations of order %" PRId64 " took a median of %.1f ms\n",
           busy.count, b->order, 1e3 * quantile(busy.seconds, busy.count, 0.5));

    close(stalled);
    release(&json);
    numd_call_free(busy.call);
    must(numd_delete(client, "a"));
    must(numd_delete(client, "factor"));
    numd_close(client);
}
