/* The ways from a scaled element to its code. A coder lives in shared memory: a thread block fills
 * it together, from the table that the launch was given, and synchronizes before using it. */
#pragma once

#include "kernels/quant/cuda/tiles.cuh"

namespace nd::quant
{

/* Ascending borders as a search tree, stored level by level from node 1. So the lanes of a warp
 * meet no bank conflict in the first six levels. */
template <int Levels>
struct border_tree {
    static constexpr int leaves = 1 << Levels;
    static_assert(leaves <= threads);
    float nodes[leaves];

    template <typename Border>
    __device__ void fill(Border border)
    {
        const int node = static_cast<int>(threadIdx.x);
        if (node == 0 || node >= leaves) return;
        const int level = 31 - __clz(node);
        nodes[node] = border(((2 * node + 1) << (Levels - 1 - level)) - leaves - 1);
    }

    /* How many borders lie below z. Those of the last level lead up to the odd counts. */
    template <bool TiesToEven>
    __device__ int rank(float z) const
    {
        constexpr int step = sizeof(float);
        int at = step; /* in bytes, which saves a shift at each level */
        for (int level = 0; level < Levels; level++) {
            const float border =
                *reinterpret_cast<const float *>(reinterpret_cast<const char *>(nodes) + at);
            at += at;
            if (TiesToEven && level < Levels - 1 ? z >= border : z > border) at += step;
        }
        return (at >> 2) - leaves;
    }
};

/* Its table is the signed dynamic book. */
struct dynamic_coder {
    static constexpr int bits = 8;
    nd_dynamic_book book;

    __device__ void fill(const void *table)
    {
        for (unsigned i = threadIdx.x; i < sizeof book / sizeof(uint4); i += threads)
            reinterpret_cast<uint4 *>(&book)[i] = static_cast<const uint4 *>(table)[i];
    }

    __device__ int code(float z) const
    {
        return nd_nearest_dynamic(&book, z);
    }
};

/* Its table is a book's values. It makes nd_nearest_code's comparisons, with the borders at hand.
 */
struct book_coder {
    static constexpr int bits = 8;
    border_tree<bits> tree;

    __device__ void fill(const void *table)
    {
        const auto *values = static_cast<const float *>(table);
        tree.fill([=](int i) { return (values[i] + values[i + 1]) * 0.5f; });
    }

    __device__ int code(float z) const
    {
        return tree.rank<true>(z);
    }
};

struct nf4_coder {
    static constexpr int bits = 4;
    border_tree<bits> tree;

    __device__ void fill(const void *)
    {
        tree.fill([](int i) { return nd_nf4_border(i); });
    }

    __device__ int code(float z) const
    {
        return tree.rank<false>(z);
    }
};

struct fp4_coder {
    static constexpr int bits = 4;
    border_tree<bits - 1> tree;

    __device__ void fill(const void *)
    {
        tree.fill([](int i) { return nd_fp4_border(i); });
    }

    __device__ int code(float z) const
    {
        return nd_fp4_code(tree.rank<false>(fabsf(z)), z < 0);
    }
};

} // namespace nd::quant
