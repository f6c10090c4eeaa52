#include <algorithm>

#include "kernels/cholesky/cuda/stages.cuh"
#include "kernels/common/cuda/rehearsal.cuh"

namespace nd::cholesky
{
namespace
{

constexpr int64_t most_elements = int64_t{1} << 22; /* of one operand */
constexpr size_t operand_bytes = most_elements * sizeof(double);

/* The values do not matter: a and b are the same zeros, and c is more of them. */
struct rehearsal {
    const nd_device *device;
    cublasHandle_t blas;
    nd_dtype dtype;
    char *zeros;

    nd_status every_size() const
    {
        for (const int64_t batch : {1, 8, 64})
            for (const int64_t rows : {45, 128, 512, 2048, 8192})
                for (const int64_t columns : {1, 8, 64, 256, 2048})
                    for (const int64_t depth : {128, 1024})
                        ND_TRY(every_orientation(batch, rows, columns, depth));
        return nd_ok();
    }

    /* The factorization and the solves pair these as below, in one triangle or the other. */
    nd_status every_orientation(int64_t batch, int64_t rows, int64_t columns, int64_t depth) const
    {
        if (batch * std::max({rows * columns, rows * depth, depth * columns}) > most_elements)
            return nd_ok();
        for (const bool by_rows : {false, true}) {
            const view c = matrices(zeros + operand_bytes, rows, columns, by_rows);
            const view a = matrices(zeros, rows, depth, by_rows);
            const view a_turned = matrices(zeros, rows, depth, !by_rows);
            const view b = matrices(zeros, depth, columns, by_rows);
            const view b_turned = matrices(zeros, depth, columns, !by_rows);
            const bool square = batch == 1 && rows == columns;
            ND_TRY(subtract_product(device, blas, {c, a, b, batch, rows, columns, depth}));
            ND_TRY(subtract_product(device, blas, {c, a_turned, b, batch, rows, columns, depth}));
            ND_TRY(subtract_product(device, blas,
                                    {c, a, b_turned, batch, rows, columns, depth, square}));
        }
        return nd_ok();
    }

    view matrices(char *data, int64_t rows, int64_t columns, bool by_rows) const
    {
        return by_rows && columns > 1 ? packed(data, dtype, rows, columns)
                                      : packed(data, dtype, columns, rows).transposed();
    }
};

} // namespace

nd_status warm_up(nd_stream *stream)
{
    return rehearse(stream, 2 * operand_bytes, blocked_workspace,
                    [&](cublasHandle_t blas, char *zeros) {
                        const rehearsal singles{stream->device, blas, ND_F32, zeros};
                        const rehearsal doubles{stream->device, blas, ND_F64, zeros};
                        ND_TRY(singles.every_size());
                        return doubles.every_size();
                    });
}

} // namespace nd::cholesky
