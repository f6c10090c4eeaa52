/* OpenBLAS ends the process when more threads are inside it than it has buffers for. Here each of
 * several hundred clients solves for longer than a time slice, so that nearly all are in at once.
 */
#include <pthread.h>

#include "tests/unit/cholesky/rig.h"

enum { CLIENTS = 700, ROUNDS = 3, N = 768, COLUMNS = 64 };

typedef struct {
    pthread_barrier_t start;
    nd_solve_task task; /* twice the identity, and ones */
} crowd;

static void *solve_as_client(void *shared)
{
    crowd *all = shared;
    nd_solve_task task = all->task;
    rig r = rig_open();
    rig_name_case(&r, task.matrices, "a solve in a crowd");
    void *memory;
    rig_require(&r, r.stream->device->alloc(r.stream->device, sizeof(float[N][COLUMNS]), &memory));
    const float *x = task.x = memory;
    pthread_barrier_wait(&all->start);
    for (int round = 0; round < ROUNDS; round++)
        rig_require(&r, nd_cholesky_cpu.solve(r.stream, &task, NULL));
    int wrong = 0;
    for (int i = 0; i < N * COLUMNS; i++)
        wrong += x[i] != 0.25f;
    rig_expect(&r, !wrong, "%d elements are wrong", wrong);
    r.stream->device->free(r.stream->device, memory);
    rig_close(&r);
    return NULL;
}

static void hundreds_of_clients_at_once(void **state)
{
    (void)state;
    static _Alignas(256) float factor[N * N], b[N * COLUMNS];
    for (int i = 0; i < N; i++)
        factor[i * N + i] = 2;
    for (int i = 0; i < N * COLUMNS; i++)
        b[i] = 1;
    crowd all = {.task = {{ND_F32, 1, N}, ND_SOLVE_CHOLESKY, COLUMNS, .factor = factor, .b = b}};
    pthread_t threads[CLIENTS];
    pthread_barrier_init(&all.start, NULL, CLIENTS);
    for (int i = 0; i < CLIENTS; i++)
        assert_int_equal(pthread_create(&threads[i], NULL, solve_as_client, &all), 0);
    for (int i = 0; i < CLIENTS; i++)
        pthread_join(threads[i], NULL);
    pthread_barrier_destroy(&all.start);
    rig_verdict();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(hundreds_of_clients_at_once)};
    if (test_on_cuda() || test_small()) return 77;
    rig_configure(argc, argv);
    return cmocka_run_group_tests(tests, rig_start_with_cholesky, rig_stop);
}
