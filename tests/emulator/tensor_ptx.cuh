/* kernels/tensor_ptx.cuh, for a C++ compiler. */
#pragma once

INLINE char *shared_memory() { return block_memory; }
INLINE uint32 shared_address(const char *place) { return place - block_memory; }

template <int BYTES> INLINE void start_copy(char *to, const void *from, bool is_real) {
    begin_copy(to, from, BYTES, is_real);
}

template <int LEFT> INLINE void await_copies() { finish_copies(LEFT); }

#ifndef WGMMA_TYPES

#define group_products no_products /* products.cuh has its own */

template <bool TRANSPOSES> INLINE void load_matrices(uint32 (&to)[4], const char *row) {
    const Post *rows = exchange({{shared_address(row)}});
    int group = threadIdx.x % 32 / 4, pair = threadIdx.x % 4 * 2;
    for (int i = 0; i < 4; i++, rows += 8) {
        auto at = [&](int r, int c) -> uint32 { return ((const uint16 *)(block_memory + rows[r].words[0]))[c]; };
        to[i] = TRANSPOSES ? at(pair, group) | at(pair + 1, group) << 16 : at(group, pair) | at(group, pair + 1) << 16;
    }
}

template <bool IN_BF16, class Sum> INLINE void warp_multiply(Sum *sums, const uint32 (&a)[4], const uint32 *b) {
    emulate_mma(IN_BF16 ? "bf16" : MMA_TYPES, sums, exchange({{a[0], a[1], a[2], a[3], b[0], b[1]}}));
}

#else

template <bool IN_BF16, class Sum> INLINE void start_product(Sum (&sums)[COLUMNS / 2], uint64 a, uint64 b, int adds) {
    begin_wgmma(IN_BF16 ? "bf16" : WGMMA_TYPES, WGMMA_FLAGS, COLUMNS, sums, a, b, adds);
}

INLINE void publish_stores() {}
INLINE void open_products() {}

template <int LEFT, class Sum> INLINE void await_products(Sum (&)[COLUMNS / 2]) { finish_products(LEFT); }

#endif
