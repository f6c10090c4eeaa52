/* Factorization and solves of any order, on cuBLAS. Both halve a range of the diagonal until it is
 * one block, which leaves nearly all the arithmetic in a few deep products. */
#include "kernels/cholesky/cuda/stages.cuh"

namespace nd::cholesky
{
namespace
{

/* A symmetric product pays from the first size, and is one short launch up to the second. */
constexpr int64_t narrowest_square = 1024, widest_square = 4096;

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

struct factorization {
    nd_stream *stream;
    void *workspace;
    view lower;
    int64_t batch, n;
    int32_t *info;
    uint8_t *failed;

    /* Finishes the columns from begin up to end, which all earlier ones have updated. */
    nd_status factor(int64_t begin, int64_t end) const
    {
        if (end - begin <= block_order) return factor_panel(begin, end);
        const int64_t split = middle(begin, end);
        ND_TRY(factor(begin, split));
        ND_TRY(update(begin, split, end));
        return factor(split, end);
    }

    /* Each row below the diagonal block is a right-hand side for that block's factor. */
    nd_status factor_panel(int64_t begin, int64_t end) const
    {
        const view corner = lower.from(0, begin, begin);
        const int width = static_cast<int>(end - begin);
        ND_TRY(factor_block(stream,
                            {corner, corner, batch, width, static_cast<int>(begin), info, failed}));
        if (end == n) return nd_ok();
        const view below = lower.from(0, end, begin).transposed();
        return substitute(stream, {corner, below, below, batch, width, n - end, true, false});
    }

    /* Applies the columns from begin up to split to those from split up to end, in strips. cuBLAS
     * has a symmetric product for a single matrix only; without it, a strip spills a little over
     * the diagonal. */
    nd_status update(int64_t begin, int64_t split, int64_t end) const
    {
        const bool symmetric = batch == 1 && end - split >= narrowest_square;
        const auto apply = [&](int64_t row, int64_t rows, int64_t column, int64_t columns) {
            nd_gemm_task task = product(lower.from(0, row, column), lower.from(0, row, begin),
                                        lower.from(0, column, begin).transposed(), batch, rows,
                                        columns, split - begin);
            if (symmetric && row == column) task.part = ND_LOWER_ONLY;
            return nd_gemm(stream, &task, workspace);
        };
        for (int64_t first = split; first < end;) {
            const int64_t width =
                std::min(symmetric ? widest_square : strip_width(n - first), end - first);
            const int64_t top = symmetric ? first + width : first;
            if (symmetric) ND_TRY(apply(first, width, first, width));
            if (top < n) ND_TRY(apply(top, n - top, first, width));
            first += width;
        }
        return nd_ok();
    }

    /* Narrow, to waste little, but wide enough to give every processor several tiles. */
    int64_t strip_width(int64_t rows) const
    {
        const int64_t tiles = 4 * int64_t{stream->device->processors};
        const int64_t filling = nd_ceil_div(tiles * block_order * block_order, batch * rows);
        return nd_round_up(std::max(filling, rows / 16), block_order);
    }
};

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

nd_status factor_blocked(nd_stream *stream, const nd_factor_task &task, void *workspace)
{
    const nd_matrices &matrices = task.matrices;
    const view lower = as_lower(matrices, task.factor);
    const factorization work{stream,     workspace, lower,      matrices.batch,
                             matrices.n, task.info, task.failed};
    return work.factor(0, matrices.n);
}

nd_status solve_blocked(nd_stream *stream, const systems &task, bool lower_only, void *workspace)
{
    const solver work{stream, workspace, task, lower_only};
    if (task.forward) ND_TRY(work.sweep(true, 0, task.n));
    return task.backward ? work.sweep(false, 0, task.n) : nd_ok();
}

} // namespace nd::cholesky
