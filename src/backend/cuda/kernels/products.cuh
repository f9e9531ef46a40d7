/* Multiplies two tiles. Each warp has 16 rows of the result, with all of its columns: sums[4 j + 2 i + e] is in row
 * 8 i + lane / 4 and column 8 j + 2 (lane % 4) + e. */
#pragma once

#include "tiles.cuh"

using Sums = Result[COLUMNS / 2];

constexpr int SLICES = 4; /* of a stage's depth; an instruction takes one */

#ifdef WGMMA_TYPES

/* Its fields are the address, the distance of two blocks of transposed lines, that of two times eight rows, and the
 * kind of swizzle. */
template <class Side> INLINE uint64 descriptor(const char *tile, int line, int slice) {
    constexpr uint64 FIELDS =
        uint64(TRANSPOSED_LINES * ROW_BYTES / 16) << 16 | uint64(8 * ROW_BYTES / 16) << 32 | 1ull << 62;
    int skipped = line * ROW_BYTES + slice * (Tile<Side>::IS_TRANSPOSED ? 16 * ROW_BYTES : ROW_BYTES / SLICES);
    return FIELDS | (shared_address(tile) + skipped) / 16;
}

INLINE void multiply_tiles(Sums &sums, const char *a, const char *b, bool adds) {
    int first_row = threadIdx.x / 128 * 64;
    UNROLL for (int slice = 0; slice < SLICES; slice++)
        start_product(sums, descriptor<Left>(a, first_row, slice), descriptor<Right>(b, 0, slice), adds || slice);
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

INLINE void multiply_tiles(Sums &sums, const char *a, const char *b, bool adds) {
    UNROLL for (Result &sum : sums) sum = adds ? sum : 0;
    UNROLL for (int slice = 0; slice < SLICES; slice++) {
        uint32 left[4], right[4];
        load_fragments<Left>(left, a, threadIdx.x / 32 * 16, slice);
        UNROLL for (int column = 0; column < COLUMNS; column += 16) {
            load_fragments<Right>(right, b, column, slice);
            warp_multiply(sums + column / 2, left, right);
            warp_multiply(sums + column / 2 + 4, left, right + 2);
        }
    }
}

#endif

/* A split product starts from zero, with its small terms: tensor cores truncate what they add to. */
INLINE void start_stage(Sums &sums, const char *a, const char *b, bool adds) {
    open_products();
    if (PRECISION == SPLIT) {
        multiply_tiles(sums, a + Tile<Left>::PART_BYTES, b, false);
        multiply_tiles(sums, a, b + Tile<Right>::PART_BYTES, true);
    }
    multiply_tiles(sums, a, b, adds || PRECISION == SPLIT);
    group_products();
}
