#include "kernels/optim/microadam/cpu/codec.h"

#include "kernels/common/cpu/clones.h"
#include "kernels/device/thread_pool.h"
#include "kernels/optim/microadam/cpu/stretch.h"

/* Rough nanoseconds for one pass over a tile. */
#define TILE_COST (0.5 * ND_TILE)

typedef struct {
    nd_dtype dtype;
    const void *x;
    const nd_minmax4 *to;
    nd_range *ranges;
    uint64_t *first_bad;
} encoding;

/* length if there is none. */
static int first_misfit(const float *values, int length)
{
    int first = length;
    for (int i = 0; i < length; i++) {
        const int at = nd_fits_bf16(values[i]) ? length : i;
        first = ND_MIN(first, at);
    }
    return first;
}

ND_PER_LEVEL static void range_tile(const void *context, int64_t piece)
{
    const encoding *job = context;
    const nd_stretch tile = nd_tile_of(job->to->count, piece);
    float room[ND_TILE];
    const float *values = nd_widen(job->dtype, job->x, tile.start, tile.length, room);
    const int misfit = first_misfit(values, tile.length);
    if (misfit < tile.length) ND_LOWER_ATOMICALLY(job->first_bad, tile.start + misfit);
    nd_widen_ranges(job->to, job->ranges, tile, values);
}

/* Nothing is being decoded from lo and hi, so they need not wait for a third pass. */
ND_PER_LEVEL static void encode_tile(const void *context, int64_t piece)
{
    const encoding *job = context;
    const nd_stretch tile = nd_tile_of(job->to->count, piece);
    float room[ND_TILE];
    nd_write_codes(job->to, job->ranges, tile,
                   nd_widen(job->dtype, job->x, tile.start, tile.length, room));
    nd_commit_ranges(job->to, job->ranges, tile, 0, 1);
}

nd_status nd_minmax4_encode_cpu(nd_stream *stream, nd_dtype dtype, const void *x,
                                const nd_minmax4 *to, uint64_t *first_bad, void *workspace)
{
    const encoding job = {dtype, x, to, workspace, first_bad};
    const int64_t tiles = nd_ceil_div(to->count, ND_TILE);
    ND_TRY(nd_stream_fill(stream, job.ranges, ND_EMPTY_RANGE_BYTE,
                          nd_minmax4_blocks(to) * sizeof *job.ranges));
    ND_TRY(nd_parallel_for(stream, tiles, TILE_COST, range_tile, &job));
    return nd_parallel_for(stream, tiles, TILE_COST, encode_tile, &job);
}

typedef struct {
    const nd_minmax4 *from;
    float alpha;
    nd_dtype dtype;
    const void *addend;
    void *y;
} decoding;

ND_PER_LEVEL static void decode_tile(const void *context, int64_t piece)
{
    const decoding *job = context;
    const nd_stretch tile = nd_tile_of(job->from->count, piece);
    float values[ND_TILE] = {0}, room[ND_TILE];
    nd_decode_stretch(job->from, tile, job->alpha, job->dtype, values);
    if (job->addend) {
        const float *addend = nd_widen(job->dtype, job->addend, tile.start, tile.length, room);
        for (int i = 0; i < tile.length; i++)
            values[i] += addend[i];
    }
    nd_store_all(job->dtype, job->y, tile, values);
}

nd_status nd_minmax4_decode_cpu(nd_stream *stream, const nd_minmax4 *from, float alpha,
                                nd_dtype dtype, const void *addend, void *y)
{
    const decoding job = {from, alpha, dtype, addend, y};
    return nd_parallel_for(stream, nd_ceil_div(from->count, ND_TILE), TILE_COST, decode_tile, &job);
}
