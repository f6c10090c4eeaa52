/* A sparse matrix times a dense one, with every sum in the order that the triples were given.
 *
 * Mapping: triples that are out of order are merge-sorted by row, a thread placing one triple in
 *          each pass. Then a thread sums one element of y, and its neighbours the next columns.
 *          Each chunk of 512 triples that lies within one row is summed beforehand by threads of
 *          its own, so that one long row still fills the card.
 * Traffic: a row of b for each triple, from the caches if b is small. With b transposed each
 *          element is a sector of its own.
 * Bound:   loads: a triple's and b's, for each multiply-add. */
#include "kernels/common/workspace.h"
#include "kernels/matmul/cuda/variants.cuh"

namespace nd::matmul
{
namespace
{

constexpr int64_t chunk_size = 512, most_partials = int64_t{1} << 24;
constexpr int64_t search_cost = 32, sector_cost = 8; /* in loads */

/* ---- Taking triples ---- */

__device__ void take_triple(const nd_triples_task *task, int64_t i)
{
    const int found = nd_take_triple(task, i);
    if (found >> ND_BAD_ROW & 1) note_bad(task->findings[ND_BAD_ROW], i);
    if (found >> ND_BAD_COLUMN & 1) note_bad(task->findings[ND_BAD_COLUMN], i);
}

__device__ void check_order(const nd_triples_task *task, int64_t i)
{
    if (nd_triple_is_out_of_order(task->triples, i)) note_bad(task->findings[ND_OUT_OF_ORDER], i);
}

/* ---- Sorting ---- */

/* The first of an ordered run that is in row or a later one, or else end. */
__device__ int64_t first_from_row(const nd_triple *triples, int64_t begin, int64_t end, int64_t row)
{
    while (begin < end) {
        const int64_t middle = begin + (end - begin) / 2;
        if (triples[middle].row < row)
            begin = middle + 1;
        else
            end = middle;
    }
    return begin;
}

/* Merges pairs of ordered runs, whose length is a power of two. In a tie the left run is first. */
__device__ void merge_triple(const nd_spmm_task *task, nd_triple *to, int64_t run, int64_t i)
{
    const nd_triple *const from = task->triples;
    const bool on_right = i & run;
    const int64_t other = min((i & -run) ^ run, task->count), end = min(other + run, task->count);
    to[(i & ~run) + first_from_row(from, other, end, from[i].row + on_right) - other] = from[i];
}

__device__ void find_start(const nd_spmm_task *task, int64_t *starts, int64_t row)
{
    starts[row] = first_from_row(task->triples, 0, task->count, row);
}

/* ---- Multiplying ---- */

/* The columns of y that the workspace has room for at once. */
struct panel {
    nd_spmm_task task;
    int64_t first, width;
    nd_triple *spare; /* for sorting */
    int64_t *starts;  /* of each row, and then the end */
    float *partials;  /* [chunks, width] */

    template <nd_dtype B>
    __device__ float sum(int64_t begin, int64_t end, int64_t column) const
    {
        float total = 0;
#pragma unroll 4
        for (const nd_triple *each = task.triples + begin; each < task.triples + end; each++)
            total =
                fmaf(each->value, nd_spmm_factor(&task, B, each->column, first + column), total);
        return total;
    }
};

template <nd_dtype B>
__device__ void sum_chunk(const panel *part, int64_t i)
{
    const int64_t begin = i / part->width * chunk_size, end = begin + chunk_size;
    if (part->task.triples[begin].row == part->task.triples[end - 1].row)
        part->partials[i] = part->sum<B>(begin, end, i % part->width);
}

template <nd_dtype B>
__device__ void sum_row(const panel *part, int64_t i)
{
    const int64_t row = i / part->width, column = i % part->width, end = part->starts[row + 1];
    int64_t at = min(nd_round_up(part->starts[row], chunk_size), end);
    float total = part->sum<B>(part->starts[row], at, column);
    for (; at + chunk_size <= end; at += chunk_size)
        total += part->partials[at / chunk_size * part->width + column];
    nd_spmm_finish(&part->task, row, part->first + column, total + part->sum<B>(at, end, column));
}

panel lay_out(const nd_spmm_task &task, nd_workspace *room)
{
    const int64_t chunks = task.count / chunk_size;
    const int64_t fitting = nd_round_up(most_partials / (chunks + 1) + 1, warp_size);
    panel out{task, 0, std::min(task.columns, fitting)};
    out.spare = ND_TAKE(room, nd_triple, task.ordered ? 0 : task.count);
    out.starts = ND_TAKE(room, int64_t, task.rows + 1);
    const int64_t partials = chunks * out.width;
    out.partials = ND_TAKE(room, float, partials);
    return out;
}

template <nd_dtype B>
nd_status multiply(nd_stream *stream, panel part)
{
    const nd_spmm_task &task = part.task;
    const int64_t chunks = task.count / chunk_size, per_triple = task.transposed ? sector_cost : 1;
    const int64_t per_row = std::min(task.count, 2 * chunk_size) * per_triple;
    return for_chunks(task.columns, part.width, [&](int64_t first, int64_t width) {
        part.first = first, part.width = width;
        ND_TRY(launch_items<sum_chunk<B>>(stream, chunks * width,
                                          per_launch(chunk_size * per_triple), part));
        return launch_items<sum_row<B>>(stream, task.rows * width, per_launch(per_row), part);
    });
}

} // namespace

nd_status take_triples(nd_stream *stream, const nd_triples_task *task)
{
    ND_TRY(launch_items<take_triple>(stream, task->count, per_launch(3 * sector_cost), *task));
    return launch_items<check_order>(stream, task->count, per_launch(sector_cost), *task);
}

size_t spmm_workspace(const nd_spmm_task *task)
{
    nd_workspace room{};
    lay_out(*task, &room);
    return room.bytes;
}

nd_status spmm(nd_stream *stream, const nd_spmm_task *task, void *workspace)
{
    nd_workspace room{static_cast<char *>(workspace)};
    panel part = lay_out(*task, &room);
    const int64_t searches = per_launch(search_cost);
    for (int64_t run = 1; run < task->count && !task->ordered; run *= 2) {
        ND_TRY(
            launch_items<merge_triple>(stream, task->count, searches, part.task, part.spare, run));
        std::swap(part.task.triples, part.spare);
    }
    ND_TRY(launch_items<find_start>(stream, task->rows + 1, searches, part.task, part.starts));
    return with_dtype<int8_t, __half, __nv_bfloat16, float>(task->b_dtype, [&](auto element) {
        return multiply<dtype_of<decltype(element)>>(stream, part);
    });
}

} // namespace nd::matmul
