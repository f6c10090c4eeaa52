/* The tiled variant's kernels for Hopper, on TMA and wgmma. */
#include "kernels/cholesky/cuda/tiled/route.cuh"
#include "kernels/common/cuda/sm90a.cuh"

namespace nd::cholesky
{
namespace
{

/* wgmma has no f64, so this is all that f64 gains. */
template <typename Format>
struct tma_product : portable_product<Format> {
    using copy = copy_by_tma;
    static constexpr int capability = hopper_capability;
    /* Two blocks of the flow fill a processor. */
    static constexpr size_t flow_bytes = 112 * ND_KIB, wide_bytes = 192 * ND_KIB;
};

template <int Parts>
struct wgmma_product : tma_product<halves<Parts>> {
    using format = halves<Parts>;
    static constexpr bool reads_like_copies = true;

    template <int Strips>
    __device__ __forceinline__ static void accumulate(sums<format, Strips> &sum, const uint4 *left,
                                                      const uint4 *right)
    {
        const uint64_t a = ptx::describe(left, chunk_pitch), b = ptx::describe(right, chunk_pitch);
        const auto multiply = [&](auto &to, int left_part, int right_part, bool adds) {
#pragma unroll
            for (int strip = 0; strip < chunk_strips<format>; strip++)
                ptx::wgmma(to, a + offset(strip, left_part), b + offset(strip, right_part),
                           adds || strip > 0);
        };
        if constexpr (Parts == 1) {
            ptx::run_wgmmas<true>(sum.at, [&] { multiply(sum.at, 0, 0, true); });
        } else {
            /* As in halves::multiply, but the tensor cores sum a whole chunk. */
            fragment<float> terms[Strips];
            ptx::run_wgmmas<false>(terms, [&] {
                multiply(terms, 1, 0, false);
                multiply(terms, 0, 1, true);
                multiply(terms, 0, 0, true);
            });
#pragma unroll
            for (int i = 0; i < 8 * Strips; i++)
                sum[i] += terms[i / 8][i / 4 % 2][i % 4];
        }
    }

    __device__ static int offset(int strip, int part)
    {
        return strip * strip_pitch<format> + format::place(0, 2 * part);
    }
};

} // namespace

const tiled_route hopper_route{stages_of<wgmma_product<1>>, stages_of<wgmma_product<2>>,
                               stages_of<tma_product<doubles>>};

} // namespace nd::cholesky
