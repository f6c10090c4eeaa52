/* Mapping: a tile is 32 rows of 256 elements. A warp holds four rows in registers, each lane eight
 *          adjacent elements of each. Blocks up to a row long find their absmax by shuffles, and
 *          longer ones through shared memory.
 * Traffic: x is read once, 16 bytes at a time with a whole tile in flight, and the codes are
 *          written once. One scale for the whole tensor takes a pass over x beforehand.
 * Bound:   memory from f32; from 16 bits, that and about 27 instructions an element (45 with
 *          a caller's book). */
#include "kernels/common/cuda/octet.cuh"
#include "kernels/quant/cuda/coders.cuh"

namespace nd::quant
{
namespace
{

constexpr int rows_per_warp = 4, blocks_per_processor = 4;
constexpr int octet_shift = 3, row_shift = 8, row_size = 1 << row_shift;
constexpr int rows = warps * rows_per_warp, tile_size = rows * row_size;
static_assert(row_size == warp_size * octet_size && rows <= warp_size);
static_assert(tile_size % (1 << ND_MOST_BLOCK_SHIFT) == 0);
static_assert(sizeof(nd_dynamic_book) <= ND_QUANT_WORKSPACE);

/* The row of the tile that this warp holds as its kth. */
__device__ int row_of(int k)
{
    return static_cast<int>(threadIdx.x / warp_size) * rows_per_warp + k;
}

/* A thread's elements of one tile, with zeros past the tensor's end. */
struct share {
    int first;
    octet octets[rows_per_warp];

    __device__ share(const float_array &x, int count, int tile)
        : first(tile + row_of(0) * row_size + lane() * octet_size)
    {
        if (tile + tile_size <= count) { /* no branch comes between these loads */
#pragma unroll
            for (int k = 0; k < rows_per_warp; k++)
                octets[k] = x.load(start(k), octet_size).unpack();
        } else {
#pragma unroll
            for (int k = 0; k < rows_per_warp; k++)
                octets[k] = x.load(start(k), min(count - start(k), octet_size)).unpack();
        }
    }

    __device__ int start(int k) const
    {
        return first + k * row_size;
    }

    __device__ int32_t size(int k) const
    {
        int32_t largest = 0;
        for (const float x : octets[k].at)
            largest = max(largest, nd_size_bits(x));
        return largest;
    }

    /* There must be one. */
    __device__ int first_not_finite() const
    {
        int at = 0;
#pragma unroll
        for (int k = rows_per_warp - 1; k >= 0; k--)
            for (int j = octet_size - 1; j >= 0; j--)
                if (!isfinite(octets[k].at[j])) at = k * row_size + j;
        return first + at;
    }
};

/* Gives each run of 2^shift lanes its maxima. */
template <int Count>
__device__ void max_over_lanes(int32_t (&sizes)[Count], int shift)
{
#pragma unroll 1
    for (int distance = 1; distance < 1 << shift; distance *= 2)
        for (int32_t &size : sizes)
            size = max(size, warp_shuffle_xor(size, distance));
}

/* From the sizes of a thread's octets to those of their blocks. Successive tiles alternate between
 * two arrays of row_sizes, so that one barrier is enough. */
__device__ void max_over_blocks(int32_t (&sizes)[rows_per_warp], int block_shift,
                                int32_t *row_sizes)
{
    if (block_shift <= row_shift) return max_over_lanes(sizes, block_shift - octet_shift);
    for (int k = 0; k < rows_per_warp; k++) {
        const int32_t size = warp_max(sizes[k]);
        if (lane() == 0) row_sizes[row_of(k)] = size;
    }
    __syncthreads();
    int32_t of_row[] = {row_sizes[lane() % rows]};
    max_over_lanes(of_row, block_shift - row_shift);
    for (int k = 0; k < rows_per_warp; k++)
        sizes[k] = warp_shuffle(of_row[0], row_of(k));
}

/* Writes the codes of an octet that starts at element i, as far as the tensor goes. */
template <typename Coder>
__device__ void write_codes(const Coder &coder, const nd_quantized &to, int i, const octet &x,
                            float inverse)
{
    constexpr int bits = Coder::bits, per_byte = 8 / bits, per_word = 4 * per_byte;
    uint32_t words[2] = {};
#pragma unroll
    for (int j = 0; j < octet_size; j++) {
        const int place = (j % per_word) ^ (per_byte - 1); /* a byte's high half comes first */
        words[j / per_word] += static_cast<uint32_t>(coder.code(x.at[j] * inverse)) << place * bits;
    }
    uint8_t *codes = to.codes + static_cast<unsigned>(i) / per_byte;
    const int left = static_cast<int>(to.count) - i;
    if (left < octet_size) {
#pragma unroll 1
        for (int byte = 0; byte * per_byte < left; byte++)
            codes[byte] = static_cast<uint8_t>((byte < 4 ? words[0] : words[1]) >> byte % 4 * 8);
    } else if (bits == 8) {
        *reinterpret_cast<uint2 *>(codes) = make_uint2(words[0], words[1]);
    } else {
        *reinterpret_cast<uint32_t *>(codes) = words[0];
    }
}

/* to stands for the elements of x from first on, here and below. */
template <nd_dtype Dtype, typename Coder>
__global__ void __launch_bounds__(threads, blocks_per_processor)
    encode_kernel(const void *x, int64_t first, nd_quantized to, const void *table,
                  uint64_t *first_bad)
{
    __shared__ Coder coder;
    __shared__ int32_t row_sizes[2][rows];
    coder.fill(table);
    __syncthreads();

    const int count = static_cast<int>(to.count);
    const bool blockwise = nd_is_blockwise(&to);
    const float whole_absmax = blockwise ? 0 : nd_quantized_scale(&to, 0);
    const int within_block = blockwise ? (1 << to.block_shift) - 1 : 0;
    for (int tile = blockIdx.x * tile_size, turn = 0; tile < count;
         tile += gridDim.x * tile_size, turn ^= 1) {
        const share mine({Dtype, x, first}, count, tile);
        int32_t sizes[rows_per_warp], largest = 0;
#pragma unroll
        for (int k = 0; k < rows_per_warp; k++) {
            sizes[k] = mine.size(k);
            largest = max(largest, sizes[k]);
        }
        if (!nd_size_is_finite(largest)) note_bad(first_bad, first + mine.first_not_finite());
        if (blockwise) max_over_blocks(sizes, to.block_shift, row_sizes[turn]);
#pragma unroll
        for (int k = 0; k < rows_per_warp; k++) {
            const int i = mine.start(k);
            const float absmax = blockwise ? nd_absmax_of(sizes[k]) : whole_absmax;
            if (blockwise && i < count && !(i & within_block))
                to.absmax[i >> to.block_shift] = absmax;
            write_codes(coder, to, i, mine.octets[k], nd_inverse_absmax(absmax));
        }
    }
}

/* Raises the one absmax, as an integer. */
template <nd_dtype Dtype>
__global__ void __launch_bounds__(threads)
    absmax_kernel(const void *x, int64_t first, nd_quantized to)
{
    const int count = static_cast<int>(to.count);
    int32_t largest = 0;
    for (int tile = blockIdx.x * tile_size; tile < count; tile += gridDim.x * tile_size) {
        const share mine({Dtype, x, first}, count, tile);
#pragma unroll
        for (int k = 0; k < rows_per_warp; k++)
            largest = max(largest, mine.size(k));
    }
    largest = nd_size_bits(nd_absmax_of(warp_max(largest)));
    auto *known = reinterpret_cast<int32_t *>(to.absmax);
    if (lane() == 0 && largest > __ldcg(known)) atomicMax(known, largest);
}

/* Block b of B takes tiles b, b+B... Once the card is full each has a few, which pays for filling
 * its table and still leaves many short blocks to even out the end. */
launch_shape over_tiles(const nd_stream *stream, int64_t count)
{
    constexpr int tiles_per_block = 4, blocks_to_fill_a_processor = 8;
    const int64_t tiles = nd_ceil_div(count, tile_size);
    const int64_t full = ND_MIN(tiles, stream->device->processors * blocks_to_fill_a_processor);
    return {static_cast<unsigned>(ND_MAX(nd_ceil_div(tiles, tiles_per_block), full)), threads};
}

template <auto Kernel, typename... Arguments>
nd_status launch_over(nd_stream *stream, const void *x, const nd_quantized &to,
                      Arguments... arguments)
{
    return for_chunks(to.count, elements_per_launch, [&](int64_t first, int64_t count) {
        return launch<Kernel>(stream, over_tiles(stream, count), x, first,
                              nd_quantized_part(to, first, count), arguments...);
    });
}

} // namespace

nd_status encode(nd_stream *stream, nd_dtype dtype, const void *x, const nd_quantized *to,
                 uint64_t *first_bad, void *workspace)
{
    return with_dtype(dtype, [&](auto element) {
        constexpr nd_dtype Dtype = dtype_of<decltype(element)>;
        if (to->absmax && !nd_is_blockwise(to)) {
            ND_TRY(nd_stream_fill(stream, to->absmax, 0, sizeof *to->absmax));
            ND_TRY(launch_over<absmax_kernel<Dtype>>(stream, x, *to));
        }
        if (to->format == ND_NF4)
            return launch_over<encode_kernel<Dtype, nf4_coder>>(stream, x, *to, nullptr, first_bad);
        if (to->format == ND_FP4)
            return launch_over<encode_kernel<Dtype, fp4_coder>>(stream, x, *to, nullptr, first_bad);
        if (to->values)
            return launch_over<encode_kernel<Dtype, book_coder>>(stream, x, *to, to->values,
                                                                 first_bad);
        ND_TRY(nd_stream_copy(stream, workspace, nd_dynamic_books(), sizeof(nd_dynamic_book)));
        return launch_over<encode_kernel<Dtype, dynamic_coder>>(stream, x, *to, workspace,
                                                                first_bad);
    });
}

} // namespace nd::quant
