#include "clients/c/stripes.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#define SMALLEST_PIECE (2 * ND_MIB)
/* An uploaded piece counts against the quota until it is applied. */
#define LARGEST_PIECE (32 * ND_MIB)

typedef struct {
    nd_piece_mover move;
    void *context;
    uint64_t end, piece;
    _Atomic uint64_t next;
    atomic_bool failed;
    nd_error failure; /* written by the thread that set failed */
} stripes;

typedef struct {
    stripes *work;
    int connection;
    pthread_t thread;
} worker;

static void *move_pieces(void *argument)
{
    const worker *self = argument;
    stripes *work = self->work;
    while (!work->failed) {
        const uint64_t offset = atomic_fetch_add(&work->next, work->piece);
        if (offset >= work->end) break;
        const uint64_t length = ND_MIN(work->piece, work->end - offset);
        if (work->move(work->context, self->connection, offset, length) &&
            !atomic_exchange(&work->failed, true))
            work->failure = *nd_last_error();
    }
    return NULL;
}

/* Returns how many threads there are, the caller's included: those that start do all the work. The
 * new threads block every signal, which belong to the application. */
static int start_workers(worker *workers, int wanted, stripes *work)
{
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int count = 1;
    for (; count < wanted; count++) {
        workers[count] = (worker){.work = work, .connection = count};
        if (pthread_create(&workers[count].thread, NULL, move_pieces, &workers[count])) break;
    }
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return count;
}

/* Whole pages, in a size that gives every connection the same number of pieces. */
static uint64_t piece_size(int64_t bytes, int connections)
{
    const int64_t rounds = ND_MAX(nd_ceil_div(bytes, connections * LARGEST_PIECE), 1);
    const uint64_t even = nd_round_up(nd_ceil_div(bytes, rounds * connections), 4 * ND_KIB);
    return ND_MAX(even, SMALLEST_PIECE);
}

numd_status nd_stripes_run(const numd_client *client, uint64_t begin, uint64_t end,
                           nd_piece_mover move, void *context)
{
    stripes work = {.move = move, .context = context, .end = end, .next = begin};
    work.piece = piece_size(end - begin, client->connections);
    const int wanted = ND_MIN(client->connections, nd_ceil_div(end - begin, work.piece));

    worker workers[ND_MAX_CONNECTIONS] = {{.work = &work}};
    const int count = start_workers(workers, wanted, &work);
    move_pieces(&workers[0]);
    for (int i = 1; i < count; i++)
        pthread_join(workers[i].thread, NULL);
    return work.failed ? nd_error_restore(&work.failure) : NUMD_OK;
}
