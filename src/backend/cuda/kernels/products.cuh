/* Multiplies two tiles. Each warp has 16 rows of the result, with all of its columns: sums[4 j + 2 i + e] is in row
 * 8 i + lane / 4 and column 8 j + 2 (lane % 4) + e. */
#pragma once

#include "tiles.cuh"

using Sums = Result[COLUMNS / 2];

constexpr int SLICES = 4; /* of a stage's depth; an instruction takes one */

#ifdef WGMMA_TYPES

/* Its fields count 16 bytes: the address, the distance of two blocks of transposed lines, and that of two times eight
 * rows. The last is the kind of swizzle. */
template <class Side> INLINE uint64 descriptor(const char *tile, int slice) {
    constexpr uint32 LEADING = TRANSPOSED_LINES * ROW_BYTES / 16 << 16, REST = 8 * ROW_BYTES / 16 | 1 << 30;
    constexpr uint32 SLICE = (Tile<Side>::IS_TRANSPOSED ? 16 * ROW_BYTES : ROW_BYTES / SLICES) / 16;
    return uint64(REST) << 32 | (shared_address(tile) / 16 + LEADING + slice * SLICE);
}

template <bool IN_BF16> INLINE void multiply_slice(Sums &sums, const char *a, const char *b, int slice, bool adds) {
    a += ROWS > 64 ? threadIdx.x / 128 * 64 * ROW_BYTES : 0;
    start_product<IN_BF16>(sums, descriptor<Left>(a, slice), descriptor<Right>(b, slice), adds);
}

#else

INLINE void publish_stores() {}
INLINE void open_products() {}
INLINE void group_products() {}
template <int LEFT> INLINE void await_products(Sums &) {}

/* 16 lines by a slice. The left operand's matrices go down the lines first, and the right one's along the depth. */
template <class Side> INLINE void load_fragments(uint32 (&to)[4], const char *tile, int line, int slice) {
    using T = Tile<Side>;
    int row = threadIdx.x % 8, matrix = threadIdx.x / 8 % 4;
    line += (Side::IS_LEFT ? matrix % 2 : matrix / 2) * 8;
    int depth = (2 * slice + (Side::IS_LEFT ? matrix / 2 : matrix % 2)) * (16 / T::SIZE);
    load_matrices<T::IS_TRANSPOSED>(
        to, tile + (T::IS_TRANSPOSED ? T::place(line, depth + row) : T::place(line + row, depth)));
}

template <bool IN_BF16> INLINE void multiply_slice(Sums &sums, const char *a, const char *b, int slice, bool adds) {
    uint32 left[4], right[4];
    UNROLL for (Result &sum : sums) sum = adds ? sum : 0;
    load_fragments<Left>(left, a, threadIdx.x / 32 * 16, slice);
    UNROLL for (int column = 0; column < COLUMNS; column += 16) {
        load_fragments<Right>(right, b, column, slice);
        warp_multiply<IN_BF16>(sums + column / 2, left, right);
        warp_multiply<IN_BF16>(sums + column / 2 + 4, left, right + 2);
    }
}

#endif

constexpr int STEPS = PRECISION == SPLIT ? 2 * SLICES : SLICES;

/* A warp stalls on a product until the tensor cores have room, and on a load until the memory pipe has: so it takes
 * turns between them. A split product starts from zero, with its small terms, since tensor cores truncate what they
 * add to. */
template <class Meanwhile> INLINE void start_stage(Sums &sums, const char *a, const char *b, Meanwhile meanwhile) {
    open_products();
    UNROLL for (int step = 0; step < STEPS; step++) {
        if (step < STEPS - SLICES)
            multiply_slice<PRECISION == SPLIT>(sums, a + Tile<Left>::PART_BYTES, b + Tile<Right>::PART_BYTES, step,
                                               step);
        else
            multiply_slice<false>(sums, a, b, step % SLICES, true);
        if (step == STEPS - 1) group_products();
        meanwhile(step);
    }
}
