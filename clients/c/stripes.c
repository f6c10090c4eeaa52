#include "clients/c/stripes.h"

#include "clients/c/parallel.h"

#define SMALLEST_PIECE (2 * ND_MIB)
/* An uploaded piece counts against the quota until it is applied. */
#define LARGEST_PIECE (32 * ND_MIB)

typedef struct {
    nd_piece_mover move;
    void *context;
    uint64_t begin, end, piece;
} stripes;

static numd_status move_piece(void *context, int connection, uint64_t index)
{
    const stripes *work = context;
    const uint64_t offset = work->begin + index * work->piece;
    return work->move(work->context, connection, offset, ND_MIN(work->piece, work->end - offset));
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
    stripes work = {move, context, begin, end, piece_size(end - begin, client->connections)};
    return nd_parallel_run(client->connections, nd_ceil_div(end - begin, work.piece), move_piece,
                           &work, NULL);
}
