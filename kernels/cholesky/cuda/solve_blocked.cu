/* Solves of any order, on cuBLAS. They halve a range of the diagonal until it is one block, which
 * leaves nearly all the arithmetic in a few deep products. */
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

/* Splits a range near its middle, on a block boundary. */
int64_t middle(int64_t begin, int64_t end)
{
    return begin + nd_round_up((end - begin) / 2, block_order);
}

nd_view for_gemm(const view &v)
{
    const auto pitch = static_cast<int>(std::max(v.row_stride, v.column_stride));
    return {v.dtype, v.row_stride == 1, pitch, v.data, v.matrix_stride};
}

/* c -= a b */
nd_gemm_task product(const view &c, const view &a, const view &b, int64_t batch, int64_t rows,
                     int64_t columns, int64_t depth)
{
    return {ND_GEMM_SUBTRACT, for_gemm(c), for_gemm(a), for_gemm(b), batch, rows, columns, depth};
}

struct solver {
    nd_stream *stream;
    void *workspace;
    const systems &task;
    bool lower_only;

    /* Finishes the rows of x from begin up to end, which all rows solved before have updated. */
    nd_status sweep(bool forward, int64_t begin, int64_t end) const
    {
        if (end - begin <= block_order) {
            const view x = task.x.from(0, begin, 0);
            return substitute(stream, {task.lower.from(0, begin, begin), x, x, task.batch,
                                       end - begin, columns_above(end), forward, !forward});
        }
        const int64_t split = middle(begin, end);
        ND_TRY(forward ? sweep(forward, begin, split) : sweep(forward, split, end));
        const nd_gemm_task update = coupling(forward, begin, split, end);
        ND_TRY(nd_gemm(stream, &update, workspace));
        return forward ? sweep(forward, split, end) : sweep(forward, begin, split);
    }

    /* What the half that is solved takes from the other. */
    nd_gemm_task coupling(bool forward, int64_t begin, int64_t split, int64_t end) const
    {
        const view link = task.lower.from(0, split, begin);
        const view top = task.x.from(0, begin, 0), bottom = task.x.from(0, split, 0);
        const int64_t columns = columns_above(split);
        if (forward)
            return product(bottom, link, top, task.batch, end - split, columns, split - begin);
        return product(top, link.transposed(), bottom, task.batch, split - begin, columns,
                       end - split);
    }

    /* The columns that matter in the rows above this one. */
    int64_t columns_above(int64_t row) const
    {
        return lower_only ? row : task.columns;
    }
};

} // namespace

nd_status solve_blocked(nd_stream *stream, const systems &task, bool lower_only, void *workspace)
{
    const solver work{stream, workspace, task, lower_only};
    if (task.forward) ND_TRY(work.sweep(true, 0, task.n));
    return task.backward ? work.sweep(false, 0, task.n) : nd_ok();
}

} // namespace nd::cholesky
