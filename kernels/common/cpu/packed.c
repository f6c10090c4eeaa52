/* Packs x, and cuts y into tiles for a microkernel.
 *
 * Mapping: a piece is a tile of y, of up to 256 rows by 128 lines. Its sums and a stretch of its
 *          lines stay in the second-level cache. The sums are transposed into squares at the end.
 * Traffic: the weight is read once for each 256 rows, and the panels once for each tile.
 * Bound:   the microkernel; with few rows, reading the weight.
 * Order:   a sum takes its stretches in turn, so a tile's width and thread do not change it. */
#include "kernels/common/cpu/packed.h"

#include "kernels/common/cpu/vectors.h"
#include "kernels/device/thread_pool.h"

enum { TILE_ROWS = 256, TILE_LINES = 128, SIDE = ND_PACKED_SIDE };
/* Tiles are made narrower until each core has this many. */
enum { TILES_PER_CORE = 2 };

typedef struct {
    const nd_stream *stream;
    nd_packed_product product;
    int stretch_depth; /* in elements */
    int tile_lines;
    int64_t panel_pitch;
    uint32_t *panels;
} packed_job;

static int64_t words_of(const nd_microkernel *kernel, int64_t depth)
{
    const int64_t words = nd_ceil_div(depth * nd_dtype_size(kernel->dtype), sizeof(uint32_t));
    return nd_round_up(words, ND_STEP_WORDS);
}

/* Transposes words, and inverts the bits of flip in each. Both sides are multiples of 4, and the
 * pitches are in words. */
static inline void transpose(const void *from, int from_pitch, int height, int width, uint32_t flip,
                             uint32_t *to, int to_pitch)
{
    typedef uint32_t four __attribute__((vector_size(16), may_alias));
    for (int j = 0; j < width; j += 4) {
        for (int i = 0; i < height; i += 4) {
            four in[4];
            for (int r = 0; r < 4; r++)
                in[r] = ((const four *)from)[((i + r) * from_pitch + j) / 4] ^ flip;
            const four low = {in[0][0], in[1][0], in[0][1], in[1][1]};
            const four high = {in[0][2], in[1][2], in[0][3], in[1][3]};
            const four next_low = {in[2][0], in[3][0], in[2][1], in[3][1]};
            const four next_high = {in[2][2], in[3][2], in[2][3], in[3][3]};
            const four out[4] = {{low[0], low[1], next_low[0], next_low[1]},
                                 {low[2], low[3], next_low[2], next_low[3]},
                                 {high[0], high[1], next_high[0], next_high[1]},
                                 {high[2], high[3], next_high[2], next_high[3]}};
            for (int r = 0; r < 4; r++)
                *(four *)(to + (j + r) * to_pitch + i) = out[r];
        }
    }
}

/* Reads the stretch of an operand's rows that starts at part.column. It is padded with zeros to
 * whole steps, whose words are returned, and to count rows. */
static int read_padded(const packed_job *job, nd_stretch_reader *read, nd_rectangle part, int count,
                       nd_stretch *to)
{
    const nd_packed_product *product = &job->product;
    part.columns = (int)ND_MIN(product->depth - part.column, job->stretch_depth);
    read(product->job, part, to);
    const int words = (int)words_of(product->kernel, part.columns);
    const size_t filled = part.columns * nd_dtype_size(product->kernel->dtype);
    for (int i = 0; i < count; i++) {
        const size_t start = i < part.rows ? filled : 0;
        memset(to[i].bytes + start, 0, words * sizeof(uint32_t) - start);
    }
    return words;
}

static uint32_t *panel_at(const packed_job *job, int64_t row, int64_t stretch)
{
    return job->panels + row / ND_PANEL_ROWS * job->panel_pitch +
           stretch * ND_STRETCH_WORDS * ND_PANEL_ROWS;
}

ND_PER_LEVEL static void pack_stretch(const void *context, int64_t index)
{
    const packed_job *job = context;
    const nd_packed_product *product = &job->product;
    const int64_t stretches = nd_ceil_div(product->depth, job->stretch_depth);
    const int64_t row = index / stretches * ND_PANEL_ROWS, stretch = index % stretches;
    const nd_rectangle part = {row, stretch * job->stretch_depth,
                               (int)ND_MIN(product->rows - row, ND_PANEL_ROWS)};
    nd_stretch rows[ND_PANEL_ROWS];
    const int words = read_padded(job, product->read_x, part, ND_PANEL_ROWS, rows);
    transpose(rows, sizeof *rows / sizeof(uint32_t), ND_PANEL_ROWS, words, product->kernel->flip,
              panel_at(job, row, stretch), ND_PANEL_ROWS);
}

ND_PER_LEVEL static void finish_tile(const nd_packed_product *product, nd_rectangle tile,
                                     const nd_microtask *done)
{
    _Alignas(64) uint32_t square[SIDE * SIDE];
    for (int top = 0; top < tile.rows; top += SIDE) {
        for (int left = 0; left < tile.columns; left += SIDE) {
            const nd_rectangle part = {tile.row + top, tile.column + left,
                                       ND_MIN(tile.rows - top, SIDE),
                                       ND_MIN(tile.columns - left, SIDE)};
            for (int row = 0; row < part.rows; row += ND_PANEL_ROWS)
                transpose(done->sums + (top + row) * done->line_count + left * ND_PANEL_ROWS,
                          ND_PANEL_ROWS, ND_MIN(done->line_count - left, SIDE), ND_PANEL_ROWS, 0,
                          square + row * SIDE, SIDE);
            product->finish(product->job, part, square);
        }
    }
}

static void multiply_tile(const void *context, int64_t index)
{
    const packed_job *job = context;
    const nd_packed_product *product = &job->product;
    const int64_t across = nd_ceil_div(product->lines, job->tile_lines);
    const int64_t row = index / across * TILE_ROWS, line = index % across * job->tile_lines;
    const nd_rectangle tile = {row, line, (int)ND_MIN(product->rows - row, TILE_ROWS),
                               (int)ND_MIN(product->lines - line, job->tile_lines)};
    nd_stretch lines[TILE_LINES];
    _Alignas(64) uint32_t sums[TILE_ROWS * TILE_LINES];
    nd_microtask task = {lines, (int)nd_round_up(tile.columns, ND_BLOCK_LINES), tile.rows,
                         .panel_pitch = job->panel_pitch, sums};
    memset(sums, 0, nd_round_up(tile.rows, ND_PANEL_ROWS) * task.line_count * sizeof *sums);
    for (int64_t stretch = 0; stretch * job->stretch_depth < product->depth; stretch++) {
        if (nd_stream_is_cancelled(job->stream)) return;
        const nd_rectangle part = {line, stretch * job->stretch_depth, tile.columns};
        task.words = read_padded(job, product->read_weight, part, task.line_count, lines);
        task.panels = panel_at(job, row, stretch);
        product->kernel->run(&task);
    }
    finish_tile(product, tile, &task);
}

const nd_microkernel *nd_packed_kernel(nd_dtype dtype, int64_t rows, int64_t lines, int64_t depth)
{
    if (lines < ND_BLOCK_LINES || depth < ND_STEP_WORDS) return NULL;
    const nd_microkernel *kernel = nd_best_microkernel(dtype);
    return kernel && rows >= kernel->fewest_rows ? kernel : NULL;
}

size_t nd_packed_workspace(const nd_microkernel *kernel, int64_t rows, int64_t depth)
{
    return nd_round_up(rows, ND_PANEL_ROWS) * words_of(kernel, depth) * sizeof(uint32_t);
}

nd_status nd_packed_multiply(const nd_stream *stream, const nd_packed_product *product,
                             void *workspace)
{
    const int64_t words = words_of(product->kernel, product->depth);
    const int64_t down = nd_ceil_div(product->rows, TILE_ROWS);
    const size_t size = nd_dtype_size(product->kernel->dtype);
    packed_job job = {.stream = stream,
                      .product = *product,
                      .stretch_depth = (int)(ND_STRETCH_WORDS * sizeof(uint32_t) / size),
                      .tile_lines = TILE_LINES,
                      .panel_pitch = words * ND_PANEL_ROWS,
                      .panels = workspace};
    while (job.tile_lines > ND_BLOCK_LINES && down * nd_ceil_div(product->lines, job.tile_lines) <
                                                  TILES_PER_CORE * stream->device->processors)
        job.tile_lines /= 2;

    const int64_t stretches =
        nd_ceil_div(product->rows, ND_PANEL_ROWS) * nd_ceil_div(product->depth, job.stretch_depth);
    ND_TRY(nd_parallel_for(stream, stretches, 0.5 * ND_PANEL_ROWS * ND_MIN(words, ND_STRETCH_WORDS),
                           pack_stretch, &job));
    const double per_word = 0.3 + 0.02 * ND_MIN(product->rows, TILE_ROWS);
    return nd_parallel_for(stream, down * nd_ceil_div(product->lines, job.tile_lines),
                           per_word * job.tile_lines * (words + 50), multiply_tile, &job);
}
